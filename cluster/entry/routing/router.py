"""Chooses the model and the adapters that answer a request."""

import json
import time
from dataclasses import dataclass

from cluster.adapters.patterns import Patterns
from cluster.control.catalog import Catalog
from cluster.entry.preprocessor import Preprocessor
from cluster.entry.routing.ranking import weigh
from cluster.entry.routing.scorer import Scorer
from cluster.protocol.errors import Busy, InvalidRequest, RequestError, Unavailable
from cluster.protocol.events import Routing
from cluster.protocol.infill import Infill
from cluster.protocol.request import Chat, Options, Prompt, Request
from cluster.text.language_cache import LanguageCache
from engines.batch import LoraWeight, Mix
from engines.errors import ModelError
from topology.state import Adapter, Model


@dataclass(frozen=True)
class Selection:
    """Who answers a request."""

    model: str  # the base, as `Catalog.find` takes it
    name: str  # for the reply
    mix: Mix = ()
    options: Options = Options()  # the adapter's, for what the request leaves out
    routing: Routing | None = None


class Router:
    def __init__(
        self, catalog: Catalog, languages: LanguageCache, preprocessor: Preprocessor, scorer: Scorer
    ) -> None:
        self._catalog = catalog
        self._languages = languages
        self._preprocessor = preprocessor
        self._scorer = scorer
        self._patterns = Patterns()

    async def choose(self, request: Request) -> Selection:
        start = time.perf_counter()
        adapter = self._catalog.find_adapter(request.model)
        if adapter:
            return self._alone(request, adapter)
        model = self._catalog.find(request.model)
        base = request.model or model.name  # the default may change while this waits
        candidates = self._candidates(request, model)
        if not candidates:
            return Selection(base, model.name)
        weights = await self._weights(request, model, list(candidates.values()))
        best = next(iter(weights), None)
        return Selection(
            model=base,
            name=model.name,
            # In one order, so that the same mix gives the same bits and shares cached pages.
            mix=tuple(LoraWeight(candidates[name].key, weight) for name, weight in sorted(weights.items())),
            options=_options(candidates[best]) if best else Options(),
            routing=Routing(tuple(weights.items()), time.perf_counter() - start),
        )

    def _alone(self, request: Request, adapter: Adapter) -> Selection:
        """Selects the adapter that the request names as its `model`."""
        if request.experts is not None and set(map(self._catalog.find_adapter, request.experts)) != {adapter}:
            raise InvalidRequest(
                f"`model` names the adapter {adapter.name}, which answers alone. "
                f"To use `experts`, name its base, {adapter.model}.",
                "experts",
            )
        return Selection(adapter.model, adapter.name, (LoraWeight(adapter.key, 1.0),), _options(adapter))

    def _candidates(self, request: Request, model: Model) -> dict[str, Adapter]:
        """Returns the adapters that the request's `experts` names, or else those of the experts file."""
        own = {adapter.name: adapter for adapter in self._catalog.adapters() if adapter.model == model.name}
        if request.experts is None:
            return {name: adapter for name, adapter in own.items() if adapter.routed}
        named = {}
        for name in dict.fromkeys(request.experts):
            adapter = self._catalog.find_adapter(name)
            if not (adapter and adapter.name in own):
                known = ", ".join(sorted(own)) or "none"
                raise InvalidRequest(
                    f"{model.name} has no adapter {name[:200]!r}. It has: {known}.", "experts"
                )
            named[adapter.name] = adapter
        return named

    async def _weights(self, request: Request, model: Model, adapters: list[Adapter]) -> dict[str, float]:
        """Returns the chosen adapters' weights by name, the best first. With none, the base answers alone."""
        top = request.top_experts
        named = request.experts is not None
        if top < 1:
            raise InvalidRequest("`top_experts` must be at least 1", "top_experts")
        with_examples = [adapter for adapter in adapters if adapter.examples]
        comparable = len(adapters) > 1 and len(with_examples) == len(adapters)
        if named and top >= len(adapters) and not comparable:
            return {adapter.name: 1 / len(adapters) for adapter in adapters}

        texts = [await self._text(prompt, model) for prompt in request.prompts]
        matched = await self._patterns.matching(adapters, texts)
        settled_by_pattern = top == 1 and len(matched) == 1
        scores: dict[str, float] = {}
        if len(with_examples) == 1:
            scores = {with_examples[0].name: 0}
        elif with_examples and not settled_by_pattern:
            try:
                scores = await self._scores(with_examples, texts)
            except (Unavailable, Busy):
                if not matched:  # otherwise patterns have given an answer, which examples would only refine
                    raise
        if named and not (matched or scores):
            raise InvalidRequest(
                "none of `experts` has examples or a matching pattern, so there is no way to choose. "
                f"Name one, or mix them equally with `top_experts`: {len(adapters)}.",
                "experts",
            )
        return weigh(matched, scores, top)

    async def _scores(self, adapters: list[Adapter], texts: list[str]) -> dict[str, float]:
        try:
            return await self._scorer.scores(adapters, texts)
        except Busy:
            raise
        except RequestError as error:
            raise Unavailable(
                f"the prompt can't be routed by its experts' examples: {str(error).rstrip('.')}. "
                "Meanwhile, name an adapter as `model`, or send `experts`: [] for the base model."
            ) from None

    async def _text(self, prompt: Prompt, model: Model) -> str:
        """Returns the text to route by.

        Of a chat that is what the user said last, so that a round of tool calls stays with one adapter.
        """
        if isinstance(prompt, Chat):
            said = [message for message in prompt.messages if message.content.strip()]
            said = [message for message in said if message.role == "user"] or said
            return said[-1].content if said else ""
        if isinstance(prompt, str):
            return prompt
        if isinstance(prompt, Infill):
            return prompt.prefix + prompt.suffix

        try:
            language = await self._languages.load(model)
        except (ModelError, OSError) as error:
            raise Unavailable(f"this node can't read {model.name}: {error}") from None
        # The entry node refuses unknown tokens, in its own words.
        return await self._preprocessor.decode_known(prompt[: model.max_context], language)


def _options(adapter: Adapter) -> Options:
    """Reads the adapter's sampling options, passing over any that only a newer node knows."""
    given = json.loads(adapter.sampling or "{}")
    return Options(**{name: given.get(name) for name in vars(Options())})
