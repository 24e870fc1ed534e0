"""The cluster's aliases. One ends when the node whose flag made it starts again without that flag."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from topology.state import Alias, NodeId, NodeState


@dataclass
class _Heard:
    incarnation: str
    may_be_echo: bool  # a node of protocol 1 announces every alias that it has ever heard


class Aliases:
    """Holds this node's own aliases, and those that each peer last announced.

    A node announces its own and, so that they outlast their node, those of the peers that it has lost.
    """

    def __init__(self) -> None:
        self._own: dict[str, Alias] = {}
        self._heard: dict[tuple[NodeId, Alias], _Heard] = {}  # the oldest first
        self._ended: set[Alias] = set()  # by their owners, so that their echoes don't count
        self.by_name: dict[str, Alias] = {}

    def add_own(self, aliases: Iterable[Alias]) -> None:
        for alias in aliases:
            self._own.setdefault(alias.name, alias)
        self._choose()

    def end(self, aliases: Iterable[Alias]) -> None:
        self._ended.update(aliases)
        self._choose()

    def hear(self, state: NodeState) -> None:
        for node, alias in list(self._heard):
            if node == state.id and alias not in state.aliases:
                self._drop(alias, state)
        for alias in state.aliases:
            self._heard[state.id, alias] = _Heard(state.incarnation, may_be_echo=state.protocol < 2)
        self._choose()

    def to_announce(self, live: Collection[NodeId]) -> tuple[Alias, ...]:
        """Returns what this node announces, and forgets what lost nodes only repeated."""
        self._prune(live)
        names = {*self._own, *(alias.name for node, alias in self._ranked() if node not in live)}
        return tuple(alias for alias in self.by_name.values() if alias.name in names)

    def _drop(self, alias: Alias, state: NodeState) -> None:
        """Forgets a peer's alias. If that peer brought the name, what others passed on goes with it."""
        first, *later = (key for key in self._heard if key[1].name == alias.name)
        heard = self._heard.pop((state.id, alias))
        if first != (state.id, alias):
            return
        has_restarted = heard.incarnation != state.incarnation  # or else it had only stood in for the owner
        for node, repeated in later:
            if has_restarted and repeated == alias and self._heard[node, repeated].may_be_echo:
                self._ended.add(alias)
            if not state.reaches(node) and all(each.name != alias.name for each in state.aliases):
                del self._heard[node, repeated]

    def _prune(self, live: Collection[NodeId]) -> None:
        """Of the lost nodes that announced a name, keeps the first, and the one whose meaning is strongest."""
        first = {alias.name: (node, alias) for node, alias in reversed(self._heard) if node not in live}
        strongest = {alias.name: (node, alias) for node, alias in self._ranked() if node not in live}
        kept = {*first.values(), *strongest.values()}
        self._heard = {key: heard for key, heard in self._heard.items() if key[0] in live or key in kept}

    def _ranked(self) -> list[tuple[NodeId, Alias]]:
        """Returns the meanings that count, the weakest first: possible echoes, and then the others by age."""
        echoes = [
            key for key, heard in self._heard.items() if heard.may_be_echo and key[1] not in self._ended
        ]
        return echoes + [key for key, heard in self._heard.items() if not heard.may_be_echo]

    def _choose(self) -> None:
        self.by_name = {alias.name: alias for _, alias in self._ranked()} | self._own
