"""Which stored weights nothing needs any more."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from topology.state import NodeState


def leftovers(nodes: Sequence[NodeState], drafts: Iterable[str]) -> dict[str, frozenset[str]]:
    """The models whose stores the first node may prune, each with the revisions that must stay.

    `drafts` names those that have been a draft: no record outlives their use.
    """
    holdings = [holding for node in nodes for holding in node.holdings]
    listed = [model for model in nodes[0].models if not model.removed]
    wanted = defaultdict[str, set[str]](set)
    for model in (*listed, *(holding.plan.model for holding in holdings)):
        for each in (model, *model.drafts):
            wanted[each.name].add(each.revision)
    # An old revision stays until the new one has shown that it runs.
    proven = {(holding.plan.model.name, holding.plan.model.revision) for holding in holdings if holding.ready}
    unproven = {model.name for model in listed if (model.name, model.revision) not in proven}
    names = {*drafts, *(model.name for model in nodes[0].models)} - unproven
    return {name: frozenset(wanted[name]) for name in names}
