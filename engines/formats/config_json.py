"""Typed access to a JSON object of config.json."""

from collections.abc import Mapping
from typing import Any

from engines.errors import Declined, ModelError


class ConfigJson:
    """Reads settings, and raises ModelError for one of the wrong type. A null counts as absent."""

    def __init__(self, values: Any, what: str = "config.json") -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{what} must be an object, not {values!r}")
        self.values = values

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value < 2**31:
            raise ModelError(f"config.json: {key} must be a whole number from {least} up, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive number. It may be zero only where that is the default."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not (0 < value < 1e30 or value == default):
            raise ModelError(f"config.json: {key} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise ModelError(f"config.json: {key} must be true or false, not {value!r}")
        return value

    def items(self, key: str, count: int, default: list[Any] | None = None) -> list[Any]:
        value = self.get(key, default)
        if not isinstance(value, list) or len(value) < count:
            raise ModelError(f"config.json: {key} must be a list of {count} items")
        return value[:count]

    def require(self, key: str, *allowed: Any) -> None:
        if self.get(key, allowed[0]) not in allowed:
            raise Declined(f"config.json: {key} = {self.get(key)!r} is not implemented")
