"""Turns texts into a sentence model's vectors."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cluster.budget.memory import charge
from cluster.control.catalog import Catalog
from cluster.entry.dispatcher import Dispatcher
from cluster.entry.preprocessor import Preprocessor
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import Busy, InvalidRequest, RequestError, Unavailable, UnknownModel
from cluster.protocol.job import Job, Sampling
from cluster.tasks import stop_all
from cluster.text.language_cache import LanguageCache
from cluster.text.sentences import SentenceReader
from engines.errors import ModelError
from engines.sentence.recipe import read_recipe
from topology.state import Model

SUGGESTED_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXTRA_JOBS = 32  # at the head, from this node, beyond one for each request. They fill its frames.
BUSY_SECONDS = 0.05
NUMBER_BYTES = 72  # of a vector, with its place in the reply

Vector = tuple[float, ...]


@dataclass(frozen=True)
class Embeddings:
    model: str
    vectors: tuple[Vector, ...]  # each of length 1
    tokens: int

    @property
    def size(self) -> int:
        """The bytes of the vectors, as f32."""
        return 4 * sum(map(len, self.vectors))


class Embedder:
    def __init__(
        self,
        roster: Roster,
        catalog: Catalog,
        repository: ModelRepository,
        languages: LanguageCache,
        preprocessor: Preprocessor,
        dispatcher: Dispatcher,
    ) -> None:
        self._roster = roster
        self._catalog = catalog
        self._repository = repository
        self._languages = languages
        self._preprocessor = preprocessor
        self._dispatcher = dispatcher
        self._extra_jobs = asyncio.Semaphore(EXTRA_JOBS)
        self._readers: dict[str, tuple[str, SentenceReader]] = {}  # by model, each with its revision

    def first_model(self) -> Model | None:
        return next((model for model in self._catalog.models() if model.embeds), None)

    async def settled(self, name: str) -> Model:
        """Returns that sentence model, or the first for an empty name, once its settings are known."""
        first = self.first_model()
        remedy = f"Name {first.name}" if first else f"Add one with `ringlet load {SUGGESTED_MODEL}`"
        model = self._catalog.find(name) if name else first
        if not model:
            raise UnknownModel(f"the cluster has no sentence model. {remedy}.", "model")
        if not model.embeds:
            raise InvalidRequest(
                f"{model.name} is not a sentence model, so it can't embed. {remedy}.", "model"
            )
        model = await self._dispatcher.settled(model.name)
        self._catalog.find(name or model.name)  # only now is its precision known
        return model

    async def embed(
        self,
        model: str,
        inputs: Sequence[str | tuple[int, ...]],
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> Embeddings:
        """Embeds texts or lists of tokens. An empty `model` is the first sentence model.

        Without `truncate`, an input that is too long raises ContextExceeded.
        """
        found = await self.settled(model)
        reader = await self._reader(found)
        prompts = await self._preprocessor.sentences(inputs, reader, found.context, truncate)
        vectors = await self._vectors(found, prompts, dimensions)
        return Embeddings(found.name, vectors, tokens=sum(map(len, prompts)))

    async def _reader(self, model: Model) -> SentenceReader:
        def open_reader() -> SentenceReader:
            return SentenceReader(self._languages.open(model), read_recipe(self._repository.files(model)))

        revision, reader = self._readers.get(model.name, ("", None))
        if reader is None or revision != model.revision:
            try:
                reader = await self._repository.run(open_reader)
            except (ModelError, OSError) as error:
                raise Unavailable(f"node {self._roster.name} can't read {model.name}: {error}") from None
            self._readers[model.name] = model.revision, reader
        return reader

    async def _vectors(
        self, model: Model, prompts: list[tuple[int, ...]], dimensions: int | None
    ) -> tuple[Vector, ...]:
        """Runs a job for each prompt, several at once.

        A request always has one job at the head, so a short one never queues here behind a long one.
        """
        todo = deque(enumerate(prompts))
        done = dict[int, Vector]()

        async def work(turn: contextlib.AbstractAsyncContextManager[None]) -> None:
            while todo:
                async with turn:
                    if not todo:
                        return
                    index, tokens = todo.popleft()
                    try:
                        done[index] = _unit(await self._vector(model, tokens), dimensions)
                    except Busy:
                        if index == 0:  # once that one is in, the request has begun, and the rest wait
                            raise
                        todo.appendleft((index, tokens))
                        await asyncio.sleep(BUSY_SECONDS)
                    else:
                        if len(done) == 1:  # the first vector tells the size of all
                            charge(NUMBER_BYTES * len(done[index]) * len(prompts))

        workers = [asyncio.create_task(work(contextlib.nullcontext()))]
        workers += [asyncio.create_task(work(self._extra_jobs)) for _ in prompts[1 : 1 + EXTRA_JOBS]]
        try:
            for worker in asyncio.as_completed(workers):
                await worker
                if len(done) == len(prompts):  # the others may be waiting for a turn that they don't need
                    break
        finally:
            await stop_all(workers)
        return tuple(done[index] for index in range(len(prompts)))

    async def _vector(self, model: Model, tokens: tuple[int, ...]) -> Vector:
        job = Job(tokens, max_tokens=1, stop_tokens=(), sampling=Sampling())
        async with contextlib.aclosing(self._dispatcher.tokens(model, job)) as results:
            (result,) = [token async for token in results]
        return result.vector


def _unit(vector: Vector, dimensions: int | None) -> Vector:
    if dimensions is not None and not 0 < dimensions <= len(vector):
        raise InvalidRequest(f"`dimensions` must be from 1 to this model's {len(vector)}", "dimensions")
    values = np.array(vector[:dimensions])
    length = np.linalg.norm(values)
    if not np.isfinite(length):
        raise RequestError("the model's output is not a number")
    return tuple((values / (length or 1)).astype(np.float32).tolist())
