"""The node that a client called. It turns text into tokens and back, and holds the request's state."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Concatenate, TypeVar

from cluster.budget.memory import charge
from cluster.control.catalog import Catalog
from cluster.entry.answer import Answer
from cluster.entry.dispatcher import Dispatcher
from cluster.entry.embedding import what_it_serves
from cluster.entry.preprocessor import Preprocessor
from cluster.entry.prompts import Prepared
from cluster.entry.routing.router import Router
from cluster.peers.roster import Roster
from cluster.protocol.errors import Busy, InvalidRequest, TooLarge, Unavailable
from cluster.protocol.events import Answers, Event
from cluster.protocol.images import ImageFile
from cluster.protocol.job import Biases, Job, Sampling
from cluster.protocol.preset import with_messages, with_preset
from cluster.protocol.request import Chat, Options, Prompt, Request
from cluster.text.language import Language
from cluster.text.language_cache import LanguageCache
from cluster.text.sampling import with_defaults
from engines.capabilities import MAX_SLOTS
from engines.errors import ModelError
from topology.state import Model

T = TypeVar("T")

MAX_JOBS = MAX_SLOTS  # of one request, at once. More could only fill the head's queue.

# What an answer takes of the requests' memory.
JOB_TOKEN_BYTES = 32  # for each token of a running job's prompt
ANSWER_TOKEN_BYTES = 200
LOGPROB_BYTES = 500  # with its place in the reply
ECHO_BYTES = 12  # for each character
CHARGED_TOKENS = 64  # at a time


class EntryNode:
    def __init__(
        self,
        roster: Roster,
        catalog: Catalog,
        languages: LanguageCache,
        preprocessor: Preprocessor,
        dispatcher: Dispatcher,
        router: Router,
    ) -> None:
        self._roster = roster
        self._catalog = catalog
        self._languages = languages
        self._preprocessor = preprocessor
        self._dispatcher = dispatcher
        self._router = router

    async def answer(self, request: Request) -> Answers:
        """Prepares a stream of events for each answer. A fault in the request raises before any work is queued."""
        selection = await self._router.choose(request)
        found = self._catalog.find(selection.model)
        if found.embeds:
            raise InvalidRequest(f"{found.name} writes no text: {what_it_serves(found)}", "model")
        request = with_preset(request, found.preset)
        model, language = await self._open(selection.model)
        given = with_defaults(request.options.over(selection.options), language.sampling, request.defaults)
        given = given.over(Options(seed=secrets.randbits(64)))
        settings = {name: value for name, value in vars(given).items() if value is not None}
        limit = settings.pop("max_tokens", model.context)
        if request.min_tokens > limit:
            raise InvalidRequest(
                f"`min_tokens` is more than the answer's limit of {limit} tokens", "min_tokens"
            )
        prompts = await self._preprocessor.prepare(request, language, model.context, limit > 0)
        settings["biases"] = Biases.of(request.biases)
        scores_prompt = request.echo and request.logprobs is not None
        job_slots = asyncio.Semaphore(MAX_JOBS)
        charge(_jobs_bytes(request, prompts, scores_prompt))
        request_id = secrets.randbits(64)
        streams = []
        for asked, prompt in zip(request.prompts, prompts, strict=True):
            image_files = _image_files(asked) if prompt.images else ()
            # Only a stop token can follow a grammar's end.
            endless = request.ignore_eos and not prompt.grammar
            for sample in range(request.samples):
                job = Job(
                    tokens=prompt.tokens,
                    max_tokens=min(model.context - len(prompt.tokens), limit),
                    stop_tokens=request.stop_tokens + (() if endless else prompt.stop_tokens),
                    min_tokens=request.min_tokens,
                    sampling=Sampling(**settings | {"seed": (settings["seed"] + sample) % 2**64}),
                    grammar=prompt.grammar,
                    logprobs=request.logprobs is not None,
                    alternatives=request.logprobs or 0,
                    score_from=1 if scores_prompt and len(prompt.tokens) > 1 else 0,
                    mix=selection.mix,
                    request=request_id,
                    images=prompt.images,
                    image_files=image_files,
                )
                answer = Answer(request, prompt, language.tokenizer)
                streams.append(self._events(model, job, answer, job_slots))
        return Answers(selection.name, tuple(prompt.tokens for prompt in prompts), streams, selection.routing)

    async def tokenize(self, model: str, prompt: Chat | str) -> tuple[int, ...]:
        """Tokenizes as `answer` would, except that an empty prompt or one beyond the context is no fault."""
        found, language = await self._open(model)
        return await self._preprocessor.tokenize(with_messages(prompt, found.preset), language)

    async def decode(self, model: str, tokens: Sequence[int]) -> str:
        _, language = await self._open(model)
        return await self._preprocessor.decode(tokens, language)

    async def spell(
        self, model: str, param: str, function: Callable[Concatenate[Language, ...], T], *arguments: object
    ) -> T:
        """Calls a function of `spelling.py` on the request's field `param`."""
        _, language = await self._open(model)
        return await self._preprocessor.spell(param, function, language, *arguments)

    async def language(self, model: str) -> Language:
        """Reads the model's text files. It loads no weights."""
        return await self._language(self._catalog.find(model))

    async def template(self, model: str) -> str:
        """Returns the source of the model's chat template, or "" if it has none. It loads no weights."""
        language = await self._language(self._catalog.find(model))
        return language.template.source

    async def _open(self, name: str) -> tuple[Model, Language]:
        model = await self._dispatcher.settled(self._catalog.find(name).name)
        self._catalog.find(name)  # only now is its precision known
        return model, await self._language(model)

    async def _language(self, model: Model) -> Language:
        try:
            return await self._languages.load(model)
        except (ModelError, OSError) as error:
            raise Unavailable(f"node {self._roster.name} can't read {model.name}: {error}") from None

    async def _events(
        self, model: Model, job: Job, answer: Answer, job_slots: asyncio.Semaphore
    ) -> AsyncGenerator[Event, None]:
        if job.max_tokens or job.score_from:
            async with job_slots, contextlib.aclosing(self._dispatcher.tokens(model, job)) as tokens:
                async for token in tokens:
                    if token.position % CHARGED_TOKENS == 0 and token.position >= len(job.tokens):
                        _charge_answer(job)
                    for event in answer.add(token):
                        yield event
                    if answer.over:
                        break
        for event in answer.end():
            yield event


def _image_files(prompt: Prompt) -> tuple[ImageFile, ...]:
    """Returns each of the prompt's files once."""
    images = prompt.images if isinstance(prompt, Chat) else []
    return tuple(dict.fromkeys(ImageFile(image.digest, image.data) for image in images))


def _charge_answer(job: Job) -> None:
    """Charges for an answer's next tokens. Plain text is small, and never ends an answer."""
    with contextlib.suppress(Busy, TooLarge):
        charge(CHARGED_TOKENS * ANSWER_TOKEN_BYTES, begun=True)
    if job.logprobs:
        charge(CHARGED_TOKENS * LOGPROB_BYTES * (1 + job.alternatives), begun=True)


def _jobs_bytes(request: Request, prompts: list[Prepared], scores_prompt: bool) -> int:
    """Estimates the memory of a request's jobs before their first token."""
    lengths = sorted([len(prompt.tokens) for prompt in prompts] * request.samples, reverse=True)
    size = JOB_TOKEN_BYTES * sum(lengths[:MAX_JOBS])
    size += ECHO_BYTES * request.samples * sum(len(prompt.text) for prompt in prompts)
    if scores_prompt:
        size += LOGPROB_BYTES * (1 + (request.logprobs or 0)) * sum(lengths)
    return size
