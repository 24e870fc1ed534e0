"""`/metrics`. A node reports only its own part, so that sums over the nodes count nothing twice."""

from collections.abc import Callable, Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from cluster.api.dialect import TEXT, Route, get
from cluster.control.snapshot import Snapshot
from topology.state import DeploymentStatus, Device, StageReport

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

# A name that ends in _total is a counter. Those of a plan start again with the next plan.
HEADS: dict[str, tuple[str, Callable[[DeploymentStatus], float]]] = {
    "running_requests": (
        "Requests that have pages",
        lambda head: max(0, head.active_requests - head.waiting),
    ),
    "waiting_requests": ("Requests in the queue", lambda head: head.waiting),
    "pages": ("KV pages", lambda head: head.plan.pages),
    "used_pages": ("KV pages of running requests", lambda head: head.pages_used),
    "cached_pages": ("KV pages that only the prefix cache holds", lambda head: head.pages_cached),
    "guesses_total": ("Draft tokens that were sent round the ring", lambda head: head.draft_tokens),
    "accepted_guesses_total": ("Draft tokens that were accepted", lambda head: head.accepted),
}
STAGES: dict[str, tuple[str, Callable[[StageReport], float]]] = {
    "stage_busy_seconds_total": ("Time spent computing", lambda stage: stage.busy_seconds),
    "stage_frames_total": ("Frames run", lambda stage: stage.frames),
    "expert_hits_total": ("Offloaded experts that were in the cache", lambda stage: stage.expert_hits),
    "expert_misses_total": ("Offloaded experts that had to be read", lambda stage: stage.expert_misses),
}
DEVICES: dict[str, tuple[str, Callable[[Device], float]]] = {
    "memory_budget_bytes": ("A device's budget", lambda device: device.budget),
    "memory_used_bytes": ("What plans hold of it", lambda device: device.used),
}


class MetricsRoutes(Collector):
    def __init__(self, snapshot: Snapshot, registry: CollectorRegistry) -> None:
        self._snapshot = snapshot
        self._registry = registry
        registry.register(self)

    def routes(self) -> list[Route]:
        return [get("/metrics", self._serve, "This node's figures, for Prometheus", TEXT)]

    def collect(self) -> Iterator[Metric]:
        own, *peers = self._snapshot()
        yield GaugeMetricFamily("ringlet_nodes", "Live nodes that this one sees, with itself", 1 + len(peers))
        heads = {(each.plan.model.name,): each for each in own.deployments if each.plan.head == own.id}
        for name, (text, of_head) in HEADS.items():
            yield _family(name, text, ["model"], {key: of_head(head) for key, head in heads.items()})
        stages = {
            (deployment.plan.model.name, str(stage.index)): stage
            for deployment in own.deployments
            for stage in deployment.stages
        }
        for name, (text, of_stage) in STAGES.items():
            yield _family(name, text, ["model", "stage"], {key: of_stage(r) for key, r in stages.items()})
        for name, (text, of_device) in DEVICES.items():
            yield _family(name, text, ["device"], {(d.name,): of_device(d) for d in own.devices})

    async def _serve(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": TEXT_FORMAT})


def _family(name: str, text: str, labels: list[str], values: dict[tuple[str, ...], float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"ringlet_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
