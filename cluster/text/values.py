"""JSON that a model or a client wrote, and which may be anything."""

import ast
import json
from typing import Any, NoReturn


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def parse(text: str) -> Any:
    """Parses strict JSON whose strings are valid Unicode, and raises ValueError for anything else."""
    try:
        value = json.loads(text, parse_constant=_refuse)
        json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def parse_literal(text: str) -> Any:
    """Parses JSON or a literal of Python. Templates print earlier calls' values as Python does, and models follow."""
    try:
        value = parse(text)
    except ValueError:
        try:
            value = parse(json.dumps(ast.literal_eval(text.strip())))
        except (SyntaxError, TypeError, RecursionError, MemoryError):  # the last is its parser's full stack
            raise ValueError("not a literal") from None
    json.dumps(value, allow_nan=False)  # 1e999 parses as infinity
    return value


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_object(text: str) -> dict[str, Any] | None:
    try:
        value = parse(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
