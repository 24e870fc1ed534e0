"""Typed access to a GGUF file's key-value pairs."""

import reprlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from engines.errors import ModelError

LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings as stored, each behind its length. Only a node that tokenizes decodes it."""

    count: int
    data: bytes = field(repr=False)

    def decode(self) -> list[str]:
        texts = []
        data = self.data
        unpack = LENGTH.unpack_from
        end = 0
        for _ in range(self.count):
            start = end + LENGTH.size
            end = start + unpack(data, end)[0]
            texts.append(data[start:end].decode("utf-8", "replace"))
        return texts


Value = bool | int | float | str | Strings | np.ndarray[Any, Any]


class Metadata:
    """The keys under one prefix. A key that is absent and has no default is an error."""

    def __init__(self, values: Mapping[str, Value], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self._values, f"{self._prefix}{prefix}.")

    def unread(self) -> list[str]:
        keys = (key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix))
        return [key for key in keys if key not in self._asked]

    def refuse(self, key: str, why: str = "is not implemented") -> NoReturn:
        if key not in self:
            raise ModelError(f"the GGUF file has no {self._prefix}{key}")
        value = reprlib.repr(self._values[self._prefix + key])
        raise ModelError(f"the GGUF file's {self._prefix}{key} = {value} {why}")

    def get(self, key: str, default: Value | None = None) -> Value | None:
        self._asked.add(key)
        return self._values.get(self._prefix + key, default)

    def require(self, key: str, *allowed: float) -> None:
        value = self.get(key, allowed[0])
        if not isinstance(value, int | float) or value not in allowed:
            self.refuse(key)

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if isinstance(value, np.ndarray) and len(value):  # one for each layer
            if (value != value[0]).any():
                self.refuse(key, "differs between layers, which is not implemented")
            value = value[0].item()
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"must be a whole number from {least} to {most}")
        return value

    def counts(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Reads a number for each layer. The file lists them, or gives one for all."""
        if not isinstance(self.get(key), np.ndarray):
            return [self.count(key, default)] * layers
        values = self.numbers(key, layers)
        if not all(type(value) is int and 0 < value < 2**31 for value in values):
            self.refuse(key, "must be a list of whole numbers from 1 up")
        return [int(value) for value in values]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            self.refuse(key, "must be a positive number")
        return float(value)

    def optional_number(self, key: str, default: float | None = None) -> float | None:
        """Returns None if the key is absent or zero, which switches the setting off."""
        value = self.get(key, default)
        if value is None or (isinstance(value, int | float) and value == 0):
            return None
        return self.number(key, default)

    def number_or_zero(self, key: str) -> float:
        """Reads a key that must be there, though zero switches its setting off."""
        if key not in self:
            self.refuse(key)
        return self.optional_number(key) or 0.0

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "must be true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.refuse(key, "must be a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self.get(key)
        if not isinstance(value, Strings):
            self.refuse(key, "must be a list of strings")
        return value.decode()

    def numbers(self, key: str, length: int) -> list[float]:
        value = self.get(key)
        if not isinstance(value, np.ndarray) or len(value) != length or not np.isfinite(value).all():
            self.refuse(key, f"must be a list of {length} numbers")
        return list(value.tolist())
