"""What adapters take of a device's memory."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from topology.state import Adapter, AdapterStatus, Model, NodeState, Plan


def held_bytes(adapter: Adapter, model: Model) -> int:
    """The adapter's bytes in one layer, at the model's precision."""
    return replace(model, adapter_bytes=adapter.layer_bytes).adapter_room


def with_adapters(nodes: Sequence[NodeState], model: Model) -> Model:
    """The model, with room in each layer for the adapters that any node lists or still uses."""
    known = (adapter for node in nodes for adapter in (*node.adapters, *node.leases))
    own = (adapter for adapter in known if adapter.model == model.name and not adapter.removed)
    sizes = {adapter.key: adapter.layer_bytes for adapter in own}
    return replace(model, adapter_bytes=sum(sizes.values()))


def unreserved_bytes(plan: Plan, index: int, adapter_statuses: Iterable[AdapterStatus]) -> int:
    """What a stage's adapters take beyond its own `memory`, which counts those known when it was planned."""
    held = sum(
        status.memory for status in adapter_statuses if status.plan == plan.id and status.stage == index
    )
    return max(0, held - plan.model.adapter_room * len(plan.stages[index].layers))
