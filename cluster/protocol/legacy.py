"""Nodes of protocol 1, and the models file, name a backend by the flag `on_core`."""

from typing import Any


def backend_of(on_core: bool) -> str:
    return "core" if on_core else "torch"


def with_both_names(value: Any) -> Any:
    """Copies plain data, so that each record with `backend` or `on_core` has the other too."""
    if isinstance(value, list | tuple):
        return [with_both_names(item) for item in value]
    if not isinstance(value, dict):
        return value
    record = {name: with_both_names(field) for name, field in value.items()}
    if "backend" in record:
        record["on_core"] = record["backend"] == "core"
    elif "on_core" in record:
        record["backend"] = backend_of(record["on_core"])
    return record
