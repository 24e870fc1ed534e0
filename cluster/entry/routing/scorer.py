"""How well a prompt suits each expert, by the sentence embeddings of their examples."""

import asyncio
import logging
import time
from collections.abc import Sequence

import numpy as np

from cluster.entry.embedding import SUGGESTED_MODEL, Embedder
from cluster.entry.routing.ranking import Classifier, Vectors
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import Unavailable
from cluster.tasks import wait_at_most
from engines.errors import ModelError
from topology.reconcile import deployments
from topology.state import Adapter, Model

log = logging.getLogger(__name__)

END_CHARACTERS = 300  # from each end of a long prompt. A question stands before or after what was pasted.
RETRY_SECONDS = 30

Lessons = dict[str, tuple[str, ...]]  # each expert's texts, in the order of their names


class Scorer:
    def __init__(self, roster: Roster, repository: ModelRepository, embedder: Embedder) -> None:
        self._roster = roster
        self._repository = repository
        self._embedder = embedder
        self._fitted: dict[
            str, tuple[str, Lessons, Classifier]
        ] = {}  # by base, with the sentence model's weights
        self._fitting = asyncio.Lock()
        self._adding = asyncio.Lock()
        self._cannot_add = ""
        self._add_after = 0.0

    async def of(self, experts: Sequence[Adapter], texts: Sequence[str]) -> dict[str, float]:
        """For two or more experts of one base, all with examples. Several texts count as their mean."""
        base = experts[0].model
        lessons = _lessons([*self._roster.catalog.adapters(), *experts], base)
        model = await self._model()
        classifier = await self._classifier(base, lessons, model)
        scores = classifier.scores((await self._embed(model, texts)).mean(axis=0))
        return {expert.name: scores[expert.name] for expert in experts}

    async def keep_warm(self) -> None:
        """So that no request waits for a download, or for the examples."""
        logged = ""
        while True:
            changed = self._roster.changed.next()
            try:
                for base, lessons in self._cold().items():
                    await self._classifier(base, lessons, await self._model())
            except Exception as error:  # whatever it is, the node itself is well
                if logged != (logged := str(error)):
                    log.warning("Prompts can't be routed by their experts' examples yet: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await wait_at_most(changed, RETRY_SECONDS)

    def _cold(self) -> dict[str, Lessons]:
        catalog = self._roster.catalog
        model = self._embedder.first_model()
        if model is None and any(known.name == SUGGESTED_MODEL for known in catalog.records()):
            return {}  # the user removed it, and only a request brings it back
        adapters = catalog.adapters()
        weights = model.weights if model else ""
        cold = {
            base: lessons
            for base in {adapter.model for adapter in adapters}
            if len(lessons := _lessons(adapters, base)) > 1 and not self._has(base, lessons, weights)
        }
        # The base goes first: the sentence model must take neither its bandwidth nor its memory.
        ready = {h.plan.model.name for h in deployments(self._roster.nodes()) if h.ready} if cold else set()
        return {base: lessons for base, lessons in cold.items() if base in ready}

    def _has(self, base: str, lessons: Lessons, weights: str) -> bool:
        return self._fitted.get(base, ())[:2] == (weights, lessons)

    async def _model(self) -> Model:
        if not self._embedder.first_model():
            async with self._adding:
                if not self._embedder.first_model():
                    await self._add_model()
        return await self._embedder.settled("")

    async def _add_model(self) -> None:
        """A failure stands for a while, or each request would wait for a hub that is out of reach."""
        if time.monotonic() >= self._add_after:
            try:
                model = await self._repository.run(self._repository.describe, SUGGESTED_MODEL)
            except (ModelError, OSError) as error:
                self._cannot_add = str(error)
                self._add_after = time.monotonic() + RETRY_SECONDS
            else:
                if not self._embedder.first_model():  # a peer may have been quicker
                    self._roster.catalog.add(model, afresh=False)
        if not self._embedder.first_model():
            raise Unavailable(f"{self._cannot_add}. Add any sentence model with `ringlet load NAME`")

    async def _classifier(self, base: str, lessons: Lessons, model: Model) -> Classifier:
        if not self._has(base, lessons, model.weights):
            async with self._fitting:
                if not self._has(base, lessons, model.weights):
                    vectors = {name: await self._embed(model, texts) for name, texts in lessons.items()}
                    self._fitted[base] = model.weights, lessons, await asyncio.to_thread(Classifier, vectors)
                    log.info("Routing among %s with %s", ", ".join(lessons), model.name)
        return self._fitted[base][2]

    async def _embed(self, model: Model, texts: Sequence[str]) -> Vectors:
        embeddings = await self._embedder.embed(model.name, [_ends(text) for text in texts], truncate=True)
        return np.array(embeddings.vectors)


def _lessons(adapters: Sequence[Adapter], base: str) -> Lessons:
    """A name counts as an example. One that says the subject helps, and one that doesn't does no harm."""
    taught = {a.name: (a.name, *a.examples) for a in adapters if a.model == base and a.examples}
    return dict(sorted(taught.items()))


def _ends(text: str) -> str:
    return text if len(text) <= 2 * END_CHARACTERS else f"{text[:END_CHARACTERS]} {text[-END_CHARACTERS:]}"
