"""Scores how well a prompt suits each adapter, by the sentence embeddings of their examples."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from cluster.entry.embedding import SUGGESTED_MODEL, Embedder
from cluster.entry.routing.ranking import Classifier, Vectors
from cluster.protocol.caller import require_admin
from cluster.protocol.errors import Unavailable
from cluster.tasks import Signal, wait_at_most
from engines.errors import ModelError
from topology.reconcile import deployments
from topology.state import Adapter, Model

log = logging.getLogger(__name__)

END_CHARACTERS = 300  # from each end of a long prompt. A question stands before or after what was pasted.
RETRY_SECONDS = 30

Examples = dict[str, tuple[str, ...]]  # each adapter's texts, in the order of their names


@dataclass(frozen=True)
class _FittedClassifier:
    sentence_weights: str  # of the model that embedded the examples
    examples: Examples
    classifier: Classifier


class Scorer:
    def __init__(
        self,
        catalog: Catalog,
        snapshot: Snapshot,
        changed: Signal,
        embedder: Embedder,
        describe: Callable[[str], Awaitable[Model]],
    ) -> None:
        """`describe` makes the record of the sentence model that it adds when the cluster has none."""
        self._catalog = catalog
        self._snapshot = snapshot
        self._changed = changed
        self._embedder = embedder
        self._describe = describe
        self._fitted: dict[str, _FittedClassifier] = {}  # by base model
        self._fitting = asyncio.Lock()
        self._adding = asyncio.Lock()
        self._add_error = ""
        self._add_after = 0.0

    async def scores(self, adapters: Sequence[Adapter], texts: Sequence[str]) -> dict[str, float]:
        """Scores two or more adapters of one base, all with examples. Several texts count as their mean."""
        base = adapters[0].model
        examples = _examples([*self._catalog.adapters(), *adapters], base)
        model = await self._sentence_model()
        classifier = await self._classifier(base, examples, model)
        vectors = await self._embed(model, texts)
        scores = classifier.scores(vectors.mean(axis=0))
        return {adapter.name: scores[adapter.name] for adapter in adapters}

    async def run(self) -> None:
        """Fits the classifiers ahead of time, so that no request waits for a download or for the examples."""
        logged = ""
        while True:
            changed = self._changed.next()
            try:
                for base, examples in self._due().items():
                    await self._classifier(base, examples, await self._sentence_model())
            except Exception as error:  # whatever it is, the node itself is well
                if str(error) != logged:
                    log.warning("Prompts can't be routed by their adapters' examples yet: %s", error)
                logged = str(error)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await wait_at_most(changed, RETRY_SECONDS)

    def _due(self) -> dict[str, Examples]:
        """Returns the examples of each running base model whose classifier is missing or out of date."""
        model = self._embedder.first_model()
        if model is None and self._catalog.model_list.get(SUGGESTED_MODEL):
            return {}  # the user removed it, and only a request brings it back
        adapters = self._catalog.adapters()
        due = {}
        for base in {adapter.model for adapter in adapters}:
            examples = _examples(adapters, base)
            if len(examples) < 2 or (model and self._is_fitted(base, examples, model)):
                continue
            # The base goes first: the sentence model must take neither its bandwidth nor its memory.
            if any(deployment.ready for deployment in deployments(self._snapshot(), base)):
                due[base] = examples
        return due

    def _is_fitted(self, base: str, examples: Examples, model: Model) -> bool:
        fitted = self._fitted.get(base)
        return fitted is not None and fitted.sentence_weights == model.weights and fitted.examples == examples

    async def _sentence_model(self) -> Model:
        if not self._embedder.first_model():
            async with self._adding:
                if not self._embedder.first_model():
                    await self._add_sentence_model()
        return await self._embedder.settled("")

    async def _add_sentence_model(self) -> None:
        """Adds the suggested model. A failure stands for a while, or each request would wait for the hub."""
        if self._catalog.model_list.get(SUGGESTED_MODEL):
            require_admin(f"bring back {SUGGESTED_MODEL}, which routing needs")
        if time.monotonic() >= self._add_after:
            try:
                model = await self._describe(SUGGESTED_MODEL)
            except (ModelError, OSError) as error:
                self._add_error = str(error)
                self._add_after = time.monotonic() + RETRY_SECONDS
            else:
                if not self._embedder.first_model():  # a peer may have been quicker
                    self._catalog.add(model, afresh=False)
        if not self._embedder.first_model():
            raise Unavailable(f"{self._add_error}. Add any sentence model with `ringlet load NAME`")

    async def _classifier(self, base: str, examples: Examples, model: Model) -> Classifier:
        if not self._is_fitted(base, examples, model):
            async with self._fitting:
                if not self._is_fitted(base, examples, model):
                    vectors = {name: await self._embed(model, texts) for name, texts in examples.items()}
                    classifier = await asyncio.to_thread(Classifier, vectors)
                    self._fitted[base] = _FittedClassifier(model.weights, examples, classifier)
                    log.info("Routing among %s with %s", ", ".join(examples), model.name)
        return self._fitted[base].classifier

    async def _embed(self, model: Model, texts: Sequence[str]) -> Vectors:
        embeddings = await self._embedder.embed(model.name, [_ends(text) for text in texts], truncate=True)
        return np.array(embeddings.vectors)


def _examples(adapters: Sequence[Adapter], base: str) -> Examples:
    """Gathers the examples of the base's adapters, with each one's name as one more.

    A name that says the subject helps, and one that doesn't does no harm.
    """
    examples = {a.name: (a.name, *a.examples) for a in adapters if a.model == base and a.examples}
    return dict(sorted(examples.items()))


def _ends(text: str) -> str:
    return text if len(text) <= 2 * END_CHARACTERS else f"{text[:END_CHARACTERS]} {text[-END_CHARACTERS:]}"
