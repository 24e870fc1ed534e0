"""This node's copy of one of the lists of `topology.wanted`."""

from collections.abc import Callable, Iterable
from typing import Generic

from topology import wanted
from topology.wanted import Record


class VersionedList(Generic[Record]):
    """Holds the models' or the adapters' records by name, and calls `on_change` after each change."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._records: dict[str, Record] = {}
        self._on_change = on_change

    def records(self) -> tuple[Record, ...]:
        """Returns every record, even those marked as removed, in the order that their names arrived."""
        return tuple(self._records.values())

    def get(self, name: str) -> Record | None:
        return self._records.get(name)

    def satisfies(self, record: Record) -> bool:
        return wanted.satisfies(self._records, record)

    def merge(self, heard: Iterable[Record]) -> None:
        self._set(wanted.merge(self._records, heard))

    def amend(self, record: Record) -> None:
        self._set(wanted.amend(self._records, record))

    def publish(self, record: Record) -> None:
        self._set(wanted.publish(self._records, record))

    def withdraw(self, *records: Record) -> None:
        remaining = self._records
        for record in records:
            remaining = wanted.withdraw(remaining, record)
        self._set(remaining)

    def _set(self, records: dict[str, Record]) -> None:
        if records != self._records:
            self._records = records
            self._on_change()
