"""A record of the cluster's that a node keeps over a restart."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from cluster.config.storage import damaged, read_record, sweep, write_record
from cluster.protocol.legacy import with_both_names

T = TypeVar("T")


class StateFile(Generic[T]):
    """A JSON file that holds one frozen dataclass. `empty` is its value while there is no file."""

    def __init__(self, path: Path, version: int, empty: T) -> None:
        self._path = path
        self._version = version
        self._codec = TypeAdapter(type(empty))
        self._is_written = True
        sweep(path.parent)
        lists = {name: list for name, value in vars(empty).items() if value == ()}  # the rest are optional
        record = read_record(path, version, cluster=str, **lists)
        self._cluster = record["cluster"] if record else ""
        self.value = empty
        if record:
            try:
                self.value = self._codec.validate_python(with_both_names(record))
            except ValidationError:
                raise damaged(path) from None

    def adopt(self, cluster: str, carry_over: Callable[[T], T]) -> None:
        """Ties the file to the cluster key with that fingerprint. `carry_over` adapts a value of another key's."""
        if cluster != self._cluster:
            self._is_written = not self._cluster  # there is no file until there is something to keep
            self._cluster = cluster
            self.value = carry_over(self.value)

    async def save(self, value: T) -> None:
        """Writes the value if it has changed, or if the last write failed."""
        if value != self.value or not self._is_written:
            self._is_written = False
            self.value = value
            await asyncio.to_thread(self._write, value)
            self._is_written = True

    def _write(self, value: T) -> None:
        fields = with_both_names(self._codec.dump_python(value))
        write_record(self._path, self._version, cluster=self._cluster, **fields)
