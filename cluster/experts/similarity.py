"""How near a prompt is to each expert's examples, by a sentence model."""

import asyncio
import logging
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cluster.errors import Unavailable
from cluster.models.library import Library
from cluster.peers.roster import Roster
from cluster.pipeline.embedding import SUGGESTED_MODEL, Embedder
from cluster.tasks import wait_at_most
from engines.errors import ModelError
from topology.reconcile import deployments
from topology.state import Adapter, Model

log = logging.getLogger(__name__)

END_CHARACTERS = 300  # from each end of a long prompt. A question stands before or after what was pasted.
RETRY_SECONDS = 30

Vectors = NDArray[np.float32]  # [texts, dimensions]


class Similarity:
    def __init__(self, roster: Roster, library: Library, embedder: Embedder) -> None:
        self._roster, self._library, self._embedder = roster, library, embedder
        self._examples: dict[
            tuple[str, tuple[str, ...]], Vectors
        ] = {}  # by the model's weights and the texts
        self._embedding, self._adding = asyncio.Lock(), asyncio.Lock()
        self._cannot_add, self._add_after = "", 0.0

    async def of(self, experts: Sequence[Adapter], texts: Sequence[str]) -> dict[str, float]:
        """Each one's cosine between a text and its nearest example, averaged over the texts."""
        model = await self._model()
        examples = {expert.name: await self._vectors_of(expert, model) for expert in experts}
        prompts = await self._embed(model, [_ends(text) for text in texts])
        # einsum keeps to this thread, where BLAS would wake others.
        return {name: float(np.einsum("pd,ed->pe", prompts, v).max(1).mean()) for name, v in examples.items()}

    async def keep_warm(self) -> None:
        """So that no request waits for a download, or for the examples."""
        logged = ""
        while True:
            changed = self._roster.changed.next()
            try:
                if experts := self._cold():
                    model = await self._model()
                    for expert in experts:
                        await self._vectors_of(expert, model)
                    log.info("Routing among %s with %s", ", ".join(e.name for e in experts), model.name)
            except Exception as error:  # whatever it is, the node itself is well
                if logged != (logged := str(error)):
                    log.warning("Prompts can't be routed by their experts' examples yet: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await wait_at_most(changed, RETRY_SECONDS)

    def _cold(self) -> list[Adapter]:
        catalog, model = self._roster.catalog, self._embedder.first_model()
        if model is None and any(known.name == SUGGESTED_MODEL for known in catalog.records()):
            return []  # the user removed it, and only a request brings it back
        weights = model.weights if model else ""
        cold = [a for a in catalog.adapters() if a.examples and (weights, a.examples) not in self._examples]
        # The base goes first: the sentence model must take neither its bandwidth nor its memory.
        ready = {h.plan.model.name for h in deployments(self._roster.nodes()) if h.ready} if cold else set()
        return [adapter for adapter in cold if adapter.model in ready]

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
                model = await self._library.run(self._library.describe, SUGGESTED_MODEL)
            except (ModelError, OSError) as error:
                self._cannot_add, self._add_after = str(error), time.monotonic() + RETRY_SECONDS
            else:
                if not self._embedder.first_model():  # a peer may have been quicker
                    self._roster.catalog.add(model, afresh=False)
        if not self._embedder.first_model():
            raise Unavailable(f"{self._cannot_add}. Add any sentence model with `ringlet load NAME`")

    async def _vectors_of(self, expert: Adapter, model: Model) -> Vectors:
        if (key := (model.weights, expert.examples)) not in self._examples:
            async with self._embedding:
                if key not in self._examples:
                    vectors = await self._embed(model, [_ends(text) for text in expert.examples])
                    live = {(model.weights, adapter.examples) for adapter in self._roster.catalog.adapters()}
                    self._examples = {k: v for k, v in self._examples.items() if k in live} | {key: vectors}
        return self._examples[key]

    async def _embed(self, model: Model, texts: Sequence[str]) -> Vectors:
        embeddings = await self._embedder.embed(model.name, texts, truncate=True)
        return np.array(embeddings.vectors, dtype=np.float32)


def _ends(text: str) -> str:
    return text if len(text) <= 2 * END_CHARACTERS else f"{text[:END_CHARACTERS]} {text[-END_CHARACTERS:]}"
