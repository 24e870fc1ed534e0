"""Snapshots for the pure planner."""

from dataclasses import replace

from topology.layers import pack_layers
from topology.placement import offers
from topology.state import (
    Cost,
    DeploymentStatus,
    Device,
    LayerCost,
    LoadOptions,
    Model,
    NodeState,
    PeerLink,
    Speed,
    StoredLayers,
)

MIB = 1 << 20
BITS = {"f32": 32, "bf16": 16, "q8": 8, "q4": 4}


def model(layers=24, precision="q4", context=1024, layer=40 * MIB, head=100 * MIB, page=16 << 10, **fields):
    """The sizes are those at q4. Off the C core a layer is a quarter larger."""
    costs = tuple(
        Cost(name, backend, layer * bits * (4 if backend == "core" else 5) // 16, head * bits // 4, page, MIB)
        for name, bits in BITS.items()
        for backend in ("core", "torch")
    )
    fields = {"ask": LoadOptions(), "max_context": 32768, "own_precision": "bf16", "revision": "r", **fields}
    return Model(
        name="m",
        folder="",
        files=(),
        engine="native",
        layers=layers,
        costs=costs,
        precision=precision,
        context=context,
        **fields,
    )


def mixture(**fields):
    """At q4: a head of 100 MiB, and 24 layers of 40 MiB, nine tenths of which is 36 experts."""
    dense = model(**fields)
    costs = (replace(c, experts=c.layer * 9 // 10, least_cache=c.layer // 10) for c in dense.costs)
    return replace(dense, costs=tuple(costs))


def uneven(layers, head=100 * MIB, working=MIB, context=1024, **fields):
    """A q4 model with these `LayerCost`s, one for each layer. Off the C core their weights are a quarter larger."""
    costs = []
    for backend, quarters in (("core", 4), ("torch", 5)):
        real = [replace(layer, weights=layer.weights * quarters // 4) for layer in layers]
        largest = max(layer.weights for layer in real)
        cost = Cost(
            precision="q4",
            backend=backend,
            layer=largest,
            head=head,
            page=max(layer.page for layer in real),
            working=working + sum(layer.state for layer in real),
            layer_read=sum(layer.read for layer in real) // len(real),
            experts=largest - max(layer.weights - layer.experts for layer in real),
            least_cache=max(layer.experts for layer in real) // 8,
        )
        costs.append(pack_layers(cost, real))
    return replace(model(len(layers), context=context, **fields), costs=tuple(costs))


def hybrid(**fields):
    """A model in the proportions of Nemotron 3 Nano at 8.5 bits a weight: 34 GB in 52 layers of three kinds."""
    kinds = {
        "M": LayerCost(1, weights=41_000_000, state=17_000_000, read=41_000_000),  # Mamba
        "E": LayerCost(1, weights=1_379_000_000, read=85_000_000, experts=1_357_000_000),  # a mixture
        "*": LayerCost(1, weights=25_000_000, page=16 << 10, read=25_000_000),  # attention
    }
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    fields = {"head": 749_000_000, "working": 200_000_000, "context": 8192, **fields}
    return uneven([kinds[letter] for letter in pattern], **fields)


def nodes(*budgets):
    """Nodes n0, n1 and so on, which all reach each other. A budget is in MiB, or a tuple of devices."""
    ids = [f"n{index}" for index in range(len(budgets))]
    return [
        NodeState(
            id=own,
            incarnation="1",
            name=own,
            devices=budget if isinstance(budget, tuple) else (Device("cpu", int(budget * MIB)),),
            peers=tuple(PeerLink(other, ()) for other in ids if other != own),
            follows="n0",
        )
        for own, budget in zip(ids, budgets, strict=True)
    ]


def speed(gigabytes):
    """A device that reads that many a second."""
    return Speed(*[gigabytes * 1e9] * 3, prompt=6e9 * gigabytes, layer_seconds=0.003 / gigabytes)


def timed(states, speeds=30, round_trip=lambda one, other: 0.0005):
    """The same nodes, once they have measured. `speeds` are in GB/s, and `round_trip` takes two indexes."""
    speeds = speeds if isinstance(speeds, list | tuple) else [speeds] * len(states)
    index = {node.id: i for i, node in enumerate(states)}
    return [
        replace(
            node,
            devices=tuple(d if d.speed.q4 else replace(d, speed=speed(own)) for d in node.devices),
            peers=tuple(replace(p, round_trip=round_trip(index[node.id], index[p.id])) for p in node.peers),
        )
        for node, own in zip(states, speeds, strict=True)
    ]


def offered(*budgets):
    return offers(nodes(*budgets), "m")


def stocked(states, wanted=None):
    """The same nodes, once each has every layer on disk."""
    wanted = wanted or model()
    stock = (StoredLayers(wanted.weights, tuple(range(wanted.layers))),)
    return [replace(node, stock=stock) for node in states]


def running(states, plan, active=0):
    """The same nodes, once they hold the plan."""

    def hold(node):
        used = {stage.device: stage.memory for stage in plan.holders if stage.node == node.id}
        devices = tuple(replace(d, used=d.used + used.get(d.name, 0)) for d in node.devices)
        return replace(
            node, devices=devices, deployments=(*node.deployments, DeploymentStatus(plan, (), True, active))
        )

    return [hold(node) if node.id in plan.nodes else node for node in states]
