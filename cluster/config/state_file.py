"""A record of the cluster's that a node keeps over a restart."""

import asyncio
import logging
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from cluster.config.storage import damaged, read_record, write_record
from cluster.protocol.legacy import with_both_names

log = logging.getLogger(__name__)

T = TypeVar("T")


class StateFile(Generic[T]):
    """A JSON file that holds one frozen dataclass. `empty` is its value while there is no file."""

    def __init__(self, path: Path, version: int, empty: T) -> None:
        self._path = path
        self._version = version
        self._empty = empty
        self._codec = TypeAdapter(type(empty))
        record = read_record(path, version, cluster=str, **dict.fromkeys(vars(empty), list))
        self._cluster = record["cluster"] if record else ""
        self.value = empty
        if record:
            try:
                self.value = self._codec.validate_python(with_both_names(record))
            except ValidationError:
                raise damaged(path) from None

    def adopt(self, cluster: str) -> None:
        """Ties the file to the cluster key with that fingerprint, and forgets what was saved under another."""
        if cluster != self._cluster:
            self._cluster = cluster
            self.value = self._empty

    async def save(self, value: T) -> None:
        """Writes the value if it has changed. A failure to write is only logged."""
        if value != self.value:
            self.value = value
            await asyncio.to_thread(self._write, value)

    def _write(self, value: T) -> None:
        fields = with_both_names(self._codec.dump_python(value))
        try:
            write_record(self._path, self._version, cluster=self._cluster, **fields)
        except OSError as error:
            log.warning("A change won't outlast a restart: can't write %s: %s", self._path, error.strerror)
