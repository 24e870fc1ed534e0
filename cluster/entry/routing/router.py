"""Chooses the model and the adapters that answer a request."""

import contextlib
import json
import time
from dataclasses import dataclass

from cluster.adapters.patterns import Patterns
from cluster.entry.embedding import Embedder
from cluster.entry.routing.ranking import weigh
from cluster.entry.routing.scorer import Scorer
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import Busy, InvalidRequest, RequestError, Unavailable
from cluster.protocol.events import Routing
from cluster.protocol.request import Chat, Options, Prompt, Request
from engines.batch import LoraWeight, Mix
from engines.errors import ModelError
from topology.state import Adapter, Model


@dataclass(frozen=True)
class Route:
    model: str  # the base, as `Catalog.find` takes it
    name: str  # for the reply
    mix: Mix = ()
    options: Options = Options()  # the expert's, for what the request leaves out
    routing: Routing | None = None


class Router:
    def __init__(self, roster: Roster, repository: ModelRepository, embedder: Embedder) -> None:
        self._catalog = roster.catalog
        self._repository = repository
        self._patterns = Patterns()
        self._scorer = Scorer(roster, repository, embedder)

    async def run(self) -> None:
        """Keeps the examples' embeddings ready."""
        await self._scorer.keep_warm()

    async def choose(self, request: Request) -> Route:
        start = time.perf_counter()
        adapter = self._adapter(request.model)
        if adapter:
            if request.experts is not None and {*map(self._adapter, request.experts)} != {adapter}:
                raise InvalidRequest(
                    f"`model` names the adapter {adapter.name}, which answers alone. "
                    f"To use `experts`, name its base, {adapter.model}.",
                    "experts",
                )
            return Route(adapter.model, adapter.name, (LoraWeight(adapter.key, 1.0),), _options(adapter))
        model = self._catalog.find(request.model)
        base = request.model or model.name  # the default may change while this waits
        experts = self._candidates(request, model)
        if not experts:
            return Route(base, model.name)
        weights = await self._weights(request, model, list(experts.values()))
        # In one order, so that the same mix gives the same bits and shares cached pages.
        mix = tuple(LoraWeight(experts[name].key, weight) for name, weight in sorted(weights.items()))
        options = _options(experts[next(iter(weights))]) if weights else Options()
        return Route(
            base, model.name, mix, options, Routing((*weights.items(),), time.perf_counter() - start)
        )

    def _adapter(self, name: str) -> Adapter | None:
        name = next((alias.model for alias in self._catalog.aliases() if alias.name == name), name)
        return next((adapter for adapter in self._catalog.adapters() if adapter.name == name), None)

    def _candidates(self, request: Request, model: Model) -> dict[str, Adapter]:
        own = {adapter.name: adapter for adapter in self._catalog.adapters() if adapter.model == model.name}
        if request.experts is None:
            return {name: adapter for name, adapter in own.items() if adapter.routed}
        named = {}
        for name in dict.fromkeys(request.experts):
            adapter = self._adapter(name)
            if not (adapter and adapter.name in own):
                known = ", ".join(sorted(own)) or "none"
                raise InvalidRequest(
                    f"{model.name} has no adapter {name[:200]!r}. It has: {known}.", "experts"
                )
            named[adapter.name] = adapter
        return named

    async def _weights(self, request: Request, model: Model, experts: list[Adapter]) -> dict[str, float]:
        """By name, the best first. An empty result is the base model alone."""
        top = request.top_experts
        named = request.experts is not None
        if top < 1:
            raise InvalidRequest("`top_experts` must be at least 1", "top_experts")
        rated = [expert for expert in experts if expert.examples]
        if named and top >= len(experts) and (len(experts) == 1 or len(rated) < len(experts)):
            return {
                expert.name: 1 / len(experts) for expert in experts
            }  # all are wanted, and can't be compared

        texts = [await self._text(prompt, model) for prompt in request.prompts]
        matched = await self._patterns.matching(experts, texts)
        scores: dict[str, float] = {}
        if len(rated) == 1:
            scores = {rated[0].name: 0}
        elif rated and not len(matched) == top == 1:
            # Patterns have already given an answer, which examples would only refine.
            with contextlib.suppress(Unavailable, Busy) if matched else contextlib.nullcontext():
                scores = await self._scores(rated, texts)
        if named and not (matched or scores):
            raise InvalidRequest(
                "none of `experts` has examples or a matching pattern, so there is no way to choose. "
                f"Name one, or mix them equally with `top_experts`: {len(experts)}.",
                "experts",
            )
        return weigh(matched, scores, top)

    async def _scores(self, experts: list[Adapter], texts: list[str]) -> dict[str, float]:
        try:
            return await self._scorer.of(experts, texts)
        except Busy:
            raise
        except RequestError as error:
            raise Unavailable(
                f"the prompt can't be routed by its experts' examples: {str(error).rstrip('.')}. "
                "Meanwhile, name an adapter as `model`, or send `experts`: [] for the base model."
            ) from None

    async def _text(self, prompt: Prompt, model: Model) -> str:
        """Of a chat, what the user said last: so a round of tool calls stays with one expert."""
        if isinstance(prompt, Chat):
            said = [message for message in prompt.messages if message.content.strip()]
            said = [message for message in said if message.role == "user"] or said
            return said[-1].content if said else ""
        if isinstance(prompt, str):
            return prompt

        def decode() -> str:
            language = self._repository.language(model)
            known = [token for token in prompt[: model.max_context] if 0 <= token < language.vocab_size]
            return language.tokenizer.decode(known)  # the entry refuses the others, in its own words

        try:
            return await self._repository.run(decode)
        except (ModelError, OSError) as error:
            raise Unavailable(f"this node can't read {model.name}: {error}") from None


def _options(adapter: Adapter) -> Options:
    """A newer node's record may have fields that this one doesn't know."""
    given = json.loads(adapter.sampling or "{}")
    return Options(**{name: given.get(name) for name in vars(Options())})
