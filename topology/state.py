"""What nodes tell each other. proto/ringlet.proto has a message for each class, field for field."""

from dataclasses import dataclass, replace
from typing import NewType

from topology.access_tokens import AccessToken, AccessTokenUsage

NodeId = NewType("NodeId", str)
PlanId = NewType("PlanId", str)

IDLE = "idle"  # a model that was unloaded for this cause may be loaded again by a guest's request

PAGE_TOKENS = 16

# A new field needs no new protocol: older nodes pass over it. Raise PROTOCOL when a node must behave
# differently, and OLDEST_PROTOCOL only when the old behaviour can no longer be served.
# Protocol 2 plans by each layer's own cost, sends the catalog only when its digest differs, and sends
# only the new pages of a page table.
PROTOCOL = 2
OLDEST_PROTOCOL = 1

# Values of `Model.engine`. The second is the native engine, with a model that protocol 1 runs on the first.
# It is said in that field because an older node passes on no newer one.
TRANSFORMERS_ENGINE = "transformers"
NEWLY_NATIVE_ENGINE = "native-2"
# Two more, for the sentence models that protocol 1 doesn't have.
NEW_SENTENCE_ENGINE = "sentence-2"
RERANKER_ENGINE = "reranker"
# The precision at which every type of a GGUF keeps its own size. Only a file with a type that protocol 1 holds
# as q8 has costs at it.
COMPACT_GGUF = "gguf2"
# Follows a precision's name in the costs of KV in q8, which a record has beside its others once that is asked for.
Q8_KV_MARK = "+kv8"
# Its costs stand in where a record has none for a backend: in an older record, or where they would be the same.
FALLBACK_BACKEND = "torch"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Speed:
    """A device's speed, as its node measured it. It is all zero from a node that doesn't measure."""

    # Bytes of weights a second, for one token.
    q4: float = 0
    q8: float = 0
    dense: float = 0
    prompt: float = 0  # the same at q4, for each token of a long prefill chunk
    layer_seconds: float = 0  # what a layer takes beside reading its weights


@dataclass(frozen=True)
class Device:
    name: str
    budget: int
    used: int = 0
    backend: str = "core"
    spare: bool = False  # the host's RAM behind an accelerator: used only when a model needs it
    pool: str = ""  # devices of different nodes with the same pool are the same physical memory
    fixed: bool = False  # the user set the budget
    kernels: str = ""
    speed: Speed = Speed()

    @property
    def accelerator(self) -> bool:
        return self.name != "cpu"


@dataclass(frozen=True)
class LayerCost:
    """The bytes of each of `count` consecutive layers that are alike."""

    count: int
    weights: int
    page: int = 0  # for each page of the KV pool; 0 in a layer that keeps no KV
    state: int = 0  # what it keeps however long the context is: recurrent states
    read: int = 0  # the weights that one token reads
    experts: int = 0  # the weights that can stay on disk
    window: int = 0  # the positions that it reads, if not all; see windows.py
    may_start: bool = False  # a stage may start with it, although the model is `unsplittable`


@dataclass(frozen=True)
class Cost:
    """A model's bytes at one precision, on one backend. The planner reads it through `layers.sizes_of`.

    `layer`, `page`, `layer_read` and `experts` describe one layer that stands for them all. They are planned by
    if `layers` is empty, and beside a node of protocol 1.
    """

    precision: str
    backend: str
    layer: int  # the largest layer's weights or, in a model that can't be split, the mean
    head: int
    page: int  # one page of KV for one layer, chosen in the same way
    working: int  # a stage's working space, and the `state` of all the model's layers
    layer_read: int = 0  # the weights that one token reads in an average layer
    head_read: int = 0
    experts: int = 0  # the bytes that `layer` loses when the experts stay on disk
    least_cache: int = 0  # what a stage then needs for the experts in use
    layers: tuple[LayerCost, ...] = ()  # none if the fields above say it all, or after protocol 1
    order: tuple[int, ...] = ()  # indexes into `layers`, if runs recur. Without it, each comes once in turn.
    encoder: int = 0  # the image encoder and its working space, on the head
    context_working: int = 0  # the part of `working` that `max_context` takes. A shorter one takes its share.


@dataclass(frozen=True)
class File:
    name: str
    size: int


@dataclass(frozen=True)
class LoadOptions:
    """What the user asked of a model. An empty precision or a zero context leaves it to the cluster."""

    precision: str = ""
    context: int = 0
    placement: str = "auto"
    draft: str = ""  # "ngram", "off" or a model's name; empty is "ngram"
    template: str = ""  # a chat template in place of the model's own
    kv: str = ""  # "f16" or "q8"; empty is "f16"
    replicas: str = ""  # "auto" or a number; empty is "auto"
    split: str = ""  # "layers" or "tensors"; empty leaves it to the planner


@dataclass(frozen=True)
class Portion:
    """Weights that a group divides in the same way."""

    units: int  # the heads, panels or experts that are dealt out; 0 if each member holds them whole
    weights: float  # as a fraction of all the layers' weights
    read: float  # as a fraction of those that one token reads
    has_state: bool = False  # KV or a recurrent state is divided with them
    chosen: int = 0  # of experts, how many one token reads


@dataclass(frozen=True)
class Division:
    """How a group would divide a model, or why none can. An older record says neither."""

    refusal: str = ""
    portions: tuple[Portion, ...] = ()
    exchanges: float = 0  # in an average layer
    values: float = 0  # that those gather for one row
    vocabulary: int = 0


@dataclass(frozen=True)
class Model:
    """A model that the cluster knows."""

    name: str
    folder: str  # empty for a model on the hub
    revision: str
    files: tuple[File, ...]
    engine: str
    layers: int
    max_context: int
    own_precision: str
    costs: tuple[Cost, ...]
    ask: LoadOptions = LoadOptions()
    rank: int = 0  # the lowest is the cluster's default
    version: int = 0  # of this record: the highest wins
    # Settled before the first placement, and kept by every later plan.
    precision: str = ""
    context: int = 0
    unsplittable: str = ""  # why its layers stay together, but for those that `may_start` a stage
    unloaded: bool = False  # until a request or the user asks for it again
    removed: bool = False  # the record stays, so that a node that was away deletes its weights too
    embeds: bool = False  # a sentence model
    drafts: tuple["Model", ...] = ()  # the one that `ask.draft` names. `costs` count it with the head.
    adapter_bytes: int = 0  # in a plan: the sum of `layer_bytes` over the adapters that it has room for
    gets_images: bool = False  # one has come for a plan with no room for the encoder, so room outranks speed
    unload_cause: str = ""  # IDLE, or empty if someone asked for it
    holds_encoder: bool = False  # in a plan: the head has room for `Cost.encoder`
    carried: int = 0  # the sum of its versions under earlier cluster keys
    # A GGUF's image encoder, if it has one. As a record of its own, it changes neither `files` nor `revision`.
    mmproj: tuple["Model", ...] = ()
    # For Ollama's dialect.
    copies: tuple[str, ...] = ()  # further names
    unlisted: bool = False  # its copies are listed in place of its own name
    keep_alive: float = 0  # the idle seconds after which it is unloaded; see idling.py
    preset: str = ""  # what its Modelfile gives a request, as JSON
    division: Division = Division()

    @property
    def settled(self) -> bool:
        return self.context > 0

    @property
    def reranks(self) -> bool:
        """Whether it is a sentence model that gives a score for a pair of texts, in place of a vector for one."""
        return self.engine == RERANKER_ENGINE

    @property
    def kv(self) -> str:
        return self.ask.kv or "f16"

    @property
    def replicas(self) -> int:
        """How many times it is asked to run, or 0 if the requests decide."""
        return int(self.ask.replicas) if self.ask.replicas.isdecimal() else 0

    @property
    def adapter_room(self) -> int:
        """The bytes that each layer keeps for adapters."""
        return self.adapter_bytes * (2 if self.precision == "f32" else 1)

    @property
    def companions(self) -> tuple["Model", ...]:
        """The records inside it, each of which has files and stored parts of its own."""
        return (*self.drafts, *self.mmproj)

    @property
    def has_encoder(self) -> bool:
        return any(cost.encoder for cost in self.costs)

    @property
    def mmproj_revision(self) -> str:
        return self.mmproj[0].revision if self.mmproj else ""

    @property
    def unplanned(self) -> "Model":
        """The record without the room that a plan has made."""
        return replace(self, adapter_bytes=0, holds_encoder=False)

    @property
    def precisions(self) -> list[str]:
        """The precisions that it can be loaded at."""
        return list(dict.fromkeys(cost.precision.removesuffix(Q8_KV_MARK) for cost in self.costs))

    def cost(self, backend: str) -> Cost:
        """Its recorded cost at its precision and that of its KV, which has no room for adapters."""
        precision = self.precision + Q8_KV_MARK if self.kv == "q8" else self.precision
        for name in (backend, FALLBACK_BACKEND):
            for cost in self.costs:
                if cost.precision == precision and cost.backend == name:
                    return cost
        raise LookupError(f"{self.name} has no cost at {precision} on {backend}")

    @property
    def weights(self) -> str:
        """The key of its stored weights."""
        key = f"{self.name} {self.revision} {self.precision}"
        return f"{key} {self.engine}" if self.engine == NEWLY_NATIVE_ENGINE else key

    def runs_on(self, node: "NodeState") -> bool:
        """Whether the node has the engine that this record names, and can hold its parts and its KV."""
        new_engine = self.engine in (NEWLY_NATIVE_ENGINE, NEW_SENTENCE_ENGINE, RERANKER_ENGINE)
        return node.protocol >= 2 or not (self.fails_on_protocol_1 or new_engine)

    @property
    def fails_on_protocol_1(self) -> bool:
        """Whether such a node refuses it by itself, since it sees a precision that it doesn't know."""
        return (self.precision or self.ask.precision) == COMPACT_GGUF or self.kv == "q8"

    def serves_like(self, other: "Model") -> bool:
        """Whether a request that began on one of the two can go on with the other."""
        return (self.weights, self.context, self.kv) == (other.weights, other.context, other.kv)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that the cluster knows."""

    name: str
    model: str  # its base
    source: str  # a repository on the hub, or a folder
    folder: str  # empty on the hub
    revision: str
    files: tuple[File, ...]
    layer_bytes: int = 0  # in memory at 16 bits a weight, for the largest layer
    version: int = 0  # of this record: the highest wins
    removed: bool = False
    # From an `--experts` file.
    routed: bool = False  # a request for the base model may go to it
    examples: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    sampling: str = ""  # a JSON object, with the fields of `request.Options`
    layers: tuple[int, ...] = ()  # those that it adapts
    carried: int = 0  # as in Model

    @property
    def key(self) -> str:
        """The key of its weights."""
        return f"{self.name} {self.revision}"


def adapter_name(key: str) -> str:
    return key.rpartition(" ")[0]


@dataclass(frozen=True)
class Alias:
    name: str
    model: str


@dataclass(frozen=True)
class Member:
    """One node of a stage that is a group."""

    node: NodeId
    incarnation: str
    device: str
    share: int  # of each matrix, as a part of the sum over the members
    memory: int


@dataclass(frozen=True)
class StagePlan:
    node: NodeId
    incarnation: str
    device: str
    start: int
    end: int
    memory: int  # weights, KV and working space
    expert_cache: int = 0  # of `memory`. If there is one, the experts stay on disk behind it.
    members: tuple[Member, ...] = ()  # of a group. The first is its leader, which the fields above describe.

    @property
    def layers(self) -> range:
        return range(self.start, self.end)

    @property
    def key(self) -> tuple[NodeId, str]:
        """Identifies its device in the cluster."""
        return self.node, self.device

    @property
    def holders(self) -> tuple["StagePlan", ...]:
        """The stage as each of its devices holds it."""
        each = (
            replace(self, node=m.node, incarnation=m.incarnation, device=m.device, memory=m.memory)
            for m in self.members
        )
        return tuple(each) or (self,)


@dataclass(frozen=True)
class Plan:
    id: PlanId
    model: Model
    stages: tuple[StagePlan, ...]  # in ring order, the head first
    pages: int
    frame_tokens: int
    reason: str
    offered: str  # a digest of the devices that the planner could choose from
    window_room: int = 0  # windowed layers' pages for each context; 0 if they use the main pool
    cause: str = ""  # why it replaced a plan that worked, in words that can follow "because"
    replica: int = (
        0  # orders a model's deployments, the oldest first. A plan keeps that of the one it replaces.
    )

    @property
    def head(self) -> NodeId:
        return self.stages[0].node

    @property
    def reduced(self) -> bool:
        """Whether its pages hold less than one full context."""
        return self.pages * PAGE_TOKENS < self.model.context

    @property
    def offloaded(self) -> bool:
        return any(stage.expert_cache for stage in self.stages)

    @property
    def nodes(self) -> list[NodeId]:
        return list(dict.fromkeys(holder.node for holder in self.holders))

    @property
    def holders(self) -> list[StagePlan]:
        """Each single stage, and each group once for each of its members."""
        return [holder for stage in self.stages for holder in stage.holders]

    @property
    def has_groups(self) -> bool:
        return any(stage.members for stage in self.stages)


@dataclass(frozen=True)
class StageReport:
    index: int
    loaded: float = 0  # from 0 to 1
    frames: int = 0
    busy_seconds: float = 0
    age_seconds: float = 0
    token_seconds: float = 0  # lately, for a frame of one token; 0 before the first
    expert_hits: int = 0
    expert_misses: int = 0


@dataclass(frozen=True)
class DeploymentStatus:
    """A node's part in a plan. Only the head fills in the fields after `stages`."""

    plan: Plan
    stages: tuple[StageReport, ...] = ()
    ready: bool = False
    active_requests: int = 0
    pages_used: int = 0
    pages_cached: int = 0
    idle_seconds: float = 0
    waiting: int = 0  # requests that have no slot or pages yet
    lap_seconds: float = 0  # lately, for one token alone in the ring, without draft tokens
    draft_tokens: int = 0
    accepted: int = 0  # of the draft tokens


@dataclass(frozen=True)
class AdapterStatus:
    """One adapter on one stage."""

    plan: PlanId
    stage: int
    adapter: str  # its key
    memory: int = 0
    ready: bool = False
    fault: str = ""


@dataclass(frozen=True)
class ModelProblem:
    model: str
    text: str
    standby: bool = False  # it would fit in place of other models, so a request for it can wait
    version: int = 0  # of the model's record, if a coordinator reports it


@dataclass(frozen=True)
class StoredLayers:
    """The layers of a model that a node has on disk, ready to load. Layer 0 includes the head."""

    weights: str
    layers: tuple[int, ...]


@dataclass(frozen=True)
class LinkSpeed:
    """What a group's exchanges take between two nodes. It is all zero until it is measured."""

    delay: float = 0  # the seconds in which both ends swap a small message
    bandwidth: float = 0  # bytes a second, each way
    blocked: bool = False  # the group port can't be reached


@dataclass(frozen=True)
class LapTime:
    """What one token has really taken, alone and at a short context."""

    layout: str  # see corrections.py
    seconds: float


@dataclass(frozen=True)
class PeerLink:
    id: NodeId
    addresses: tuple[str, ...]
    round_trip: float = 0  # in seconds; 0 until it is measured
    speed: LinkSpeed = LinkSpeed()  # only at the end with the lower id


@dataclass(frozen=True)
class NodeState:
    id: NodeId
    incarnation: str  # new at each start
    serial: int = 0  # orders the states of one incarnation
    name: str = ""
    version: str = ""
    addresses: tuple[str, ...] = ()
    devices: tuple[Device, ...] = ()
    peers: tuple[PeerLink, ...] = ()  # those that it can reach
    follows: NodeId = NodeId("")  # its coordinator
    models: tuple[Model, ...] = ()
    deployments: tuple[DeploymentStatus, ...] = ()
    stock: tuple[StoredLayers, ...] = ()
    failures: tuple[ModelProblem, ...] = ()  # models that it could not load, and won't try again yet
    unplaced: tuple[ModelProblem, ...] = ()  # from a coordinator: why a model has no plan
    awaited: tuple[str, ...] = ()  # models that its clients are asking for
    doubts: tuple[NodeId, ...] = ()  # peers that have only just come, or that keep leaving
    protocol: int = PROTOCOL
    oldest_protocol: int = OLDEST_PROTOCOL  # that it can work with
    disk_free: int = 0
    warnings: tuple[str, ...] = ()  # what it knows to be wrong with itself
    adapters: tuple[Adapter, ...] = ()
    aliases: tuple[Alias, ...] = ()
    leases: tuple[Adapter, ...] = ()  # those that its clients' answers use, even if they have been unloaded
    adapter_statuses: tuple[AdapterStatus, ...] = ()
    stored_adapters: tuple[str, ...] = ()  # the revisions of the adapters that are whole on its disk
    group_port: int = 0  # 0 on a node that knows no groups
    lap_times: tuple[LapTime, ...] = ()  # of plans that it has headed
    draining: bool = False  # it is handing over its layers; see draining.py
    idle_unload: float = 0  # the seconds of its `--idle-unload`; 0 for never
    access_tokens: tuple[AccessToken, ...] = ()
    access_token_usage: tuple[AccessTokenUsage, ...] = ()

    def reaches(self, other: NodeId) -> bool:
        return other == self.id or any(peer.id == other for peer in self.peers)
