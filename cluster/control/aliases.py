"""The cluster's aliases. One ends when the node whose flag made it starts again without that flag."""

from collections.abc import Collection, Iterable

from topology.state import Alias, NodeId, NodeState


class Aliases:
    """Holds this node's own aliases, and those that each peer last announced.

    A node announces its own and, so that they outlast their node, those of the peers that it has lost.
    """

    def __init__(self) -> None:
        self._own: dict[str, Alias] = {}
        self._heard: list[tuple[NodeId, Alias]] = []  # the oldest first
        self.by_name: dict[str, Alias] = {}

    def add_own(self, aliases: Iterable[Alias]) -> None:
        for alias in aliases:
            self._own.setdefault(alias.name, alias)
        self.by_name = self._choose()

    def hear(self, state: NodeState) -> None:
        before = [alias for node, alias in self._heard if node == state.id]
        if set(before) == set(state.aliases):
            return
        first_from = {alias.name: node for node, alias in reversed(self._heard)}
        brought = {name for name, node in first_from.items() if node == state.id}
        dropped = brought - {alias.name for alias in state.aliases}

        def stays(node: NodeId, alias: Alias) -> bool:
            if node == state.id:
                return alias in state.aliases
            return alias.name not in dropped or state.reaches(node)  # a lost node only passed it on

        self._heard = [(node, alias) for node, alias in self._heard if stays(node, alias)]
        self._heard += [(state.id, alias) for alias in state.aliases if alias not in before]
        self.by_name = self._choose()

    def to_announce(self, live: Collection[NodeId]) -> tuple[Alias, ...]:
        names = {*self._own, *(alias.name for node, alias in self._heard if node not in live)}
        return tuple(alias for alias in self.by_name.values() if alias.name in names)

    def _choose(self) -> dict[str, Alias]:
        """Gives each name one meaning: this node's own, or else the newest."""
        return {alias.name: alias for _, alias in self._heard} | self._own
