"""Runs sentence models: texts become vectors, and a query's documents get scores."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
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
from cluster.text.pairs import PairReader, Pairs
from cluster.text.sentences import SentenceReader
from engines.errors import ModelError
from engines.sentence.recipe import read_recipe
from topology.state import Model

SUGGESTED_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SUGGESTED_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EXTRA_JOBS = 32  # at the head, from this node, beyond one for each request. They fill its frames.
BUSY_SECONDS = 0.05
NUMBER_BYTES = 72  # of a vector, with its place in the reply

Vector = tuple[float, ...]
Reader = SentenceReader | PairReader


@dataclass(frozen=True)
class Embeddings:
    model: str
    vectors: tuple[Vector, ...]  # each of length 1
    tokens: int

    @property
    def size(self) -> int:
        """The bytes of the vectors, as f32."""
        return 4 * sum(map(len, self.vectors))


@dataclass(frozen=True)
class Scores:
    model: str
    scores: tuple[float, ...]  # in the documents' order
    tokens: int


def what_it_serves(model: Model) -> str:
    """Says, for an error, what kind of model it is and which route takes it."""
    if model.reranks:
        return "it is a reranker, and serves /v1/rerank"
    if model.embeds:
        return "it is an embedding model, and serves /v1/embeddings"
    return "it writes text, and serves /v1/chat/completions and /v1/completions"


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
        # By model, each with the revision and the chat template that it was made for.
        self._readers: dict[str, tuple[tuple[str, str], Reader]] = {}

    def first_model(self, reranks: bool = False) -> Model | None:
        """Returns the first embedding model or, with `reranks`, the first reranker."""
        models = self._catalog.models()
        return next((model for model in models if model.embeds and model.reranks == reranks), None)

    async def settled(self, name: str, reranks: bool = False) -> Model:
        """Returns that embedding model or reranker, or the first for an empty name, once its settings are known."""
        first = self.first_model(reranks)
        suggested = SUGGESTED_RERANKER if reranks else SUGGESTED_MODEL
        remedy = f"Name {first.name}" if first else f"Add one with `ringlet load {suggested}`"
        model = self._catalog.find(name) if name else first
        if not model:
            kind = "reranker" if reranks else "embedding model"
            raise UnknownModel(f"the cluster has no {kind}. {remedy}.", "model")
        if not model.embeds or model.reranks != reranks:
            verb = "rerank" if reranks else "embed"
            raise InvalidRequest(f"{model.name} can't {verb}: {what_it_serves(model)}. {remedy}.", "model")
        model = await self._dispatcher.settled(model.name)
        self._catalog.find(name or model.name)  # only now is its precision known
        return model

    async def embed(
        self,
        model: str,
        inputs: Sequence[str | tuple[int, ...]],
        truncate: bool = False,
        dimensions: int | None = None,
        max_tokens: int | None = None,
        prompt_name: str = "",
    ) -> Embeddings:
        """Embeds texts or lists of tokens. An empty `model` is the first embedding model.

        An input beyond `max_tokens` or the model's context is cut with `truncate`, or else raises ContextExceeded.
        """
        found = await self.settled(model)
        reader = await self._reader(found)
        assert isinstance(reader, SentenceReader)
        context = min(found.context, max_tokens or found.context)
        prompt = reader.prompt(prompt_name)
        prompts = await self._preprocessor.sentences(inputs, reader, context, truncate, prompt)
        vectors = await self._vectors(found, prompts, lambda vector: _unit(vector, dimensions))
        return Embeddings(found.name, vectors, tokens=sum(map(len, prompts)))

    async def rerank(self, model: str, pairs: Pairs) -> Scores:
        """Scores each document against the query. An empty `model` is the first reranker."""
        found = await self.settled(model, reranks=True)
        reader = await self._reader(found)
        assert isinstance(reader, PairReader)
        prompts = await self._preprocessor.pairs(pairs, reader, found.context)
        vectors = await self._vectors(found, prompts, _finite)
        return Scores(found.name, tuple(score for (score,) in vectors), tokens=sum(map(len, prompts)))

    async def _reader(self, model: Model) -> Reader:
        def open_reader() -> Reader:
            language = self._languages.open(model)
            recipe = read_recipe(self._repository.files(model))
            if model.reranks:
                return PairReader(language, recipe, template_was_given=bool(model.ask.template))
            return SentenceReader(language, recipe)

        wanted = (model.revision, model.ask.template)
        made_for, reader = self._readers.get(model.name, (None, None))
        if reader is None or made_for != wanted:
            try:
                reader = await self._repository.run(open_reader)
            except (ModelError, OSError) as error:
                raise Unavailable(f"node {self._roster.name} can't read {model.name}: {error}") from None
            self._readers[model.name] = wanted, reader
        return reader

    async def _vectors(
        self, model: Model, prompts: list[tuple[int, ...]], finish: Callable[[Vector], Vector]
    ) -> tuple[Vector, ...]:
        """Runs a job for each prompt, several at once, and passes each result through `finish`.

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
                        done[index] = finish(await self._vector(model, tokens))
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


def _finite(vector: Vector) -> Vector:
    if not all(map(math.isfinite, vector)):
        raise RequestError("the model's output is not a number")
    return vector


def _unit(vector: Vector, dimensions: int | None) -> Vector:
    if dimensions is not None and not 0 < dimensions <= len(vector):
        raise InvalidRequest(f"`dimensions` must be from 1 to this model's {len(vector)}", "dimensions")
    values = np.array(_finite(vector[:dimensions]))
    length = np.linalg.norm(values)
    return tuple((values / (length or 1)).astype(np.float32).tolist())
