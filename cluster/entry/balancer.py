"""Chooses a replica for each job: the one that has its prefix, or else the one with the shortest queue."""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence

from cluster.protocol.job import Job
from topology.state import DeploymentStatus, NodeId, NodeState, Plan, PlanId

LEAST_PREFIX_TOKENS = 32  # each so many of a prefix outweigh one request in the queue
LONGEST_DETOUR = (
    16  # requests. No prefix outweighs more, or one system prompt would leave the other replicas idle.
)
PREFIX_GROWTH = 16  # each prefix that is remembered is longer than the last by one part in so many
MAX_PREFIXES = 1 << 15

Prefixes = list[tuple[int, int]]  # the length and the hash of each, the shortest first


def prefixes_of(model: str, job: Job) -> Prefixes:
    """Hashes some of the job's prefixes: about a hundred, for the longest prompts. A collision costs only time."""
    prefixes = []
    digest = hash((model, job.mix))
    start = 0
    end = LEAST_PREFIX_TOKENS
    while end <= len(job.tokens):
        digest = hash((digest, job.tokens[start:end]))
        prefixes.append((end, digest))
        start = end
        end += max(LEAST_PREFIX_TOKENS, end // PREFIX_GROWTH)
    return prefixes


def suited(
    ready: Sequence[DeploymentStatus], job: Job, nodes: Sequence[NodeState]
) -> Sequence[DeploymentStatus]:
    """Narrows the replicas to those with room for the job's images and with its adapters, if there are any such."""
    if job.images:
        ready = [each for each in ready if each.plan.model.holds_encoder] or ready
    if job.mix:
        statuses = (status for node in nodes for status in node.adapter_statuses)
        stages = Counter((status.plan, status.adapter) for status in statuses if status.ready)

        def has_adapters(plan: Plan) -> bool:
            return all(stages[plan.id, weight.adapter] == len(plan.holders) for weight in job.mix)

        ready = [each for each in ready if has_adapters(each.plan)] or ready
    return ready


class Balancer:
    """It knows only the prefixes that this node has sent. A head fetches any other from its peers' stores."""

    def __init__(self) -> None:
        self._jobs = Counter[PlanId]()  # this node's, which are under way
        self._sent = OrderedDict[tuple[NodeId, int], None]()  # by head and hash, the oldest first

    def choose(self, ready: Sequence[DeploymentStatus], prefixes: Prefixes) -> Plan:
        """A tie goes to the first, so that a light load lets the other replicas end."""
        cached = {each.plan.id: self._cached_tokens(each.plan, prefixes) for each in ready}
        longest = max(cached.values())

        def cost(replica: DeploymentStatus) -> tuple[float, int, int]:
            own_jobs = self._jobs[replica.plan.id]
            queue = max(own_jobs, replica.active_requests)  # the head's count may be a heartbeat old
            uncached = longest - cached[replica.plan.id]
            return queue + min(LONGEST_DETOUR, uncached / LEAST_PREFIX_TOKENS), uncached, own_jobs

        return min(ready, key=cost).plan

    @contextlib.contextmanager
    def sending(self, plan: Plan, prefixes: Prefixes) -> Iterator[None]:
        """Counts a job in the plan's queue until the block ends, and remembers where its prefixes went."""
        for _, digest in reversed(prefixes):  # the shortest are forgotten last
            self._sent[plan.head, digest] = None
            self._sent.move_to_end((plan.head, digest))
        while len(self._sent) > MAX_PREFIXES:
            self._sent.popitem(last=False)
        self._jobs[plan.id] += 1
        try:
            yield
        finally:
            self._jobs -= Counter([plan.id])

    def _cached_tokens(self, plan: Plan, prefixes: Prefixes) -> int:
        return max((length for length, digest in prefixes if (plan.head, digest) in self._sent), default=0)
