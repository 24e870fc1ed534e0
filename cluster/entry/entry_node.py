"""The node that a client called. It turns text into tokens and back, and holds the request's state."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Sequence

from cluster.entry.answer import Answer
from cluster.entry.dispatcher import Dispatcher
from cluster.entry.prompts import check_tokens, prepare, tokenize
from cluster.entry.routing.router import Router
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import InvalidRequest, Unavailable
from cluster.protocol.events import Answers, Event
from cluster.protocol.job import Bias, Job, Sampling
from cluster.protocol.request import Chat, Options, Request
from cluster.text.language import Language
from engines.capabilities import MAX_SLOTS
from engines.errors import ModelError
from topology.state import Model

MAX_JOBS = MAX_SLOTS  # of one request, at once. More could only fill the head's queue.


class EntryNode:
    def __init__(
        self, roster: Roster, repository: ModelRepository, dispatcher: Dispatcher, router: Router
    ) -> None:
        self._roster = roster
        self._repository = repository
        self._dispatcher = dispatcher
        self._router = router

    async def answer(self, request: Request) -> Answers:
        """Raises here for a fault in the request itself, before any work is queued."""
        route = await self._router.choose(request)
        found = self._roster.catalog.find(route.model)
        if found.embeds:
            raise InvalidRequest(
                f"{found.name} is a sentence model, which writes no text; use it with /v1/embeddings", "model"
            )
        model, language = await self._open(route.model)
        given = (
            request.options.over(route.options)
            .over(request.defaults)
            .over(Options(seed=secrets.randbits(64)))
        )
        settings = {name: value for name, value in vars(given).items() if value is not None}
        limit = settings.pop("max_tokens", model.context)
        settings["biases"] = tuple(Bias(*bias) for bias in sorted(request.biases.items()))
        prompts = await asyncio.to_thread(prepare, request, language, model.context, limit > 0)
        scores = request.echo and request.logprobs is not None
        places = asyncio.Semaphore(MAX_JOBS)
        streams = []
        for prompt in prompts:
            # Only a stop token can follow a grammar's end.
            endless = request.ignore_eos and not prompt.grammar
            for sample in range(request.samples):
                job = Job(
                    tokens=prompt.tokens,
                    max_tokens=min(model.context - len(prompt.tokens), limit),
                    stop_tokens=() if endless else language.tokenizer.stop_tokens,
                    sampling=Sampling(**settings | {"seed": (settings["seed"] + sample) % 2**64}),
                    grammar=prompt.grammar,
                    logprobs=request.logprobs is not None,
                    alternatives=request.logprobs or 0,
                    score_from=int(scores and len(prompt.tokens) > 1),
                    mix=route.mix,
                )
                streams.append(self._events(model, job, Answer(request, prompt, language.tokenizer), places))
        return Answers(route.name, tuple(prompt.tokens for prompt in prompts), streams, route.routing)

    async def tokenize(self, model: str, prompt: Chat | str) -> tuple[int, ...]:
        """As `answer` would, but an empty prompt or one beyond the context is no fault."""
        return await asyncio.to_thread(tokenize, prompt, (await self._open(model))[1])

    async def decode(self, model: str, tokens: Sequence[int]) -> str:
        _, language = await self._open(model)
        check_tokens(tokens, language, "tokens")
        return await asyncio.to_thread(language.tokenizer.decode, tokens)

    async def template(self, model: str) -> str:
        """The source of the model's chat template; empty if it has none. It loads no weights."""
        return (await self._language(self._roster.catalog.find(model))).template.source

    async def _open(self, name: str) -> tuple[Model, Language]:
        model = await self._dispatcher.settled(self._roster.catalog.find(name).name)
        self._roster.catalog.find(name)  # only now is its precision known
        return model, await self._language(model)

    async def _language(self, model: Model) -> Language:
        repository = self._repository
        try:
            return repository.opened_language(model) or await repository.run(repository.language, model)
        except (ModelError, OSError) as error:
            raise Unavailable(f"node {self._roster.name} can't read {model.name}: {error}") from None

    async def _events(
        self, model: Model, job: Job, answer: Answer, places: asyncio.Semaphore
    ) -> AsyncGenerator[Event, None]:
        if job.max_tokens or job.score_from:
            async with places, contextlib.aclosing(self._dispatcher.tokens(model, job)) as tokens:
                async for token in tokens:
                    for event in answer.add(token):
                        yield event
                    if answer.over:
                        break
        for event in answer.end():
            yield event
