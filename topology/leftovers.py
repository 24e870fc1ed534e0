"""Which stored weights nothing needs any more."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from topology.state import NodeState


def leftovers(nodes: Sequence[NodeState], companions: Iterable[tuple[str, str]]) -> dict[str, frozenset[str]]:
    """The models whose stores the first node may prune, each with the revisions that must stay.

    `companions` pairs the names of a model and of a draft or mmproj that it has had: no record outlives their use.
    """
    deployments = [deployment for node in nodes for deployment in node.deployments]
    listed = [model for model in nodes[0].models if not model.removed]
    wanted = defaultdict[str, set[str]](set)
    for model in (*listed, *(deployment.plan.model for deployment in deployments)):
        for each in (model, *model.companions):
            wanted[each.name].add(each.revision)
    # What a model had before stays until it has shown that it runs without.
    proven = {
        (deployment.plan.model.name, deployment.plan.model.revision)
        for deployment in deployments
        if deployment.ready
    }
    unproven = {model.name for model in listed if (model.name, model.revision) not in proven}
    names = {model.name for model in nodes[0].models} - unproven
    names |= {companion for owner, companion in companions if owner in names} - unproven
    return {name: frozenset(wanted[name]) for name in names}
