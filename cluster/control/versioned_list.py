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

    def meet(self, heard: Iterable[Record]) -> None:
        """Merges the first copy that is heard from a peer, whose removals may be older than this node's key."""
        self.merge(wanted.sparing_carried(self._records, heard))

    def edit(self, record: Record) -> None:
        """Changes a record and keeps its version, so that any later one that a peer has still wins."""
        self._set({**self._records, record.name: record})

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
