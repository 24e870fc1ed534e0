"""The node that a client called. It turns text into tokens and back, and holds the request's state."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Sequence

from cluster.errors import ContextExceeded, InvalidRequest, Unavailable
from cluster.experts.router import Router
from cluster.models.language import Language
from cluster.models.library import Library
from cluster.models.tokenizer import Detokenizer
from cluster.peers.roster import Roster
from cluster.pipeline.attempts import Attempts
from cluster.pipeline.events import Answers, Done, Event, Text
from cluster.pipeline.job import Job, Sampling
from cluster.pipeline.request import Chat, Options, Prompt, Request
from cluster.pipeline.stops import StopFilter
from engines.errors import ModelError
from topology.state import Model


class Entry:
    def __init__(self, roster: Roster, library: Library, attempts: Attempts, router: Router) -> None:
        self._roster, self._library, self._attempts, self._router = roster, library, attempts, router

    async def answer(self, request: Request) -> Answers:
        """Raises here for a fault in the request itself, before any work is queued."""
        route = await self._router.choose(request)
        model, language = await self._open(route.model)
        given = (
            request.options.over(route.options)
            .over(request.defaults)
            .over(Options(seed=secrets.randbits(64)))
        )
        settings = {name: value for name, value in vars(given).items() if value is not None}
        limit = settings.pop("max_tokens", model.context)
        prompts, streams = [], []
        for prompt in request.prompts:
            prompts.append(tokens := await asyncio.to_thread(_tokenize, prompt, language, model.context))
            continues = language.continues_prompt and not isinstance(prompt, Chat)
            for sample in range(request.samples):
                job = Job(
                    tokens=tokens,
                    max_tokens=min(model.context - len(tokens), limit),
                    stop_tokens=() if request.ignore_eos else language.tokenizer.stop_tokens,
                    sampling=Sampling(**settings | {"seed": (settings["seed"] + sample) % 2**64}),
                    mix=route.mix,
                )
                detokenizer = Detokenizer(language.tokenizer, tokens if continues else ())
                streams.append(self._events(model, job, detokenizer, StopFilter(request.stop)))
        return Answers(route.name, tuple(prompts), streams, route.routing)

    async def tokenize(self, model: str, prompt: Chat | str) -> tuple[int, ...]:
        """As `answer` would, but an empty prompt or one beyond the context is no fault."""
        return await asyncio.to_thread(_tokenize, prompt, (await self._open(model))[1], 2**31)

    async def decode(self, model: str, tokens: Sequence[int]) -> str:
        return (await self._open(model))[1].tokenizer.decode(tokens)

    async def template(self, model: str) -> str:
        """The source of the model's chat template; empty if it has none. It loads no weights."""
        return (
            await self._library.run(self._library.language, self._roster.catalog.find(model))
        ).template.source

    async def _open(self, name: str) -> tuple[Model, Language]:
        library, model = self._library, await self._attempts.settled(self._roster.catalog.find(name).name)
        self._roster.catalog.find(name)  # only now is its precision known
        try:
            return model, library.opened_language(model) or await library.run(library.language, model)
        except (ModelError, OSError) as error:
            raise Unavailable(f"node {self._roster.name} can't read {model.name}: {error}") from None

    async def _events(
        self, model: Model, job: Job, detokenizer: Detokenizer, stops: StopFilter
    ) -> AsyncGenerator[Event, None]:
        count, cached, reason = 0, 0, "length"
        if job.max_tokens:
            async with contextlib.aclosing(self._attempts.tokens(model, job)) as tokens:
                async for token in tokens:
                    count, cached, reason = count + 1, cached if count else token.cached, token.finish
                    text = "" if token.finish == "stop" else stops.add(detokenizer.add(token.id))
                    if text or count == 1:  # the first shows that the answer has begun
                        yield Text(text)
                    if stops.stopped:
                        break
        if text := stops.add(detokenizer.flush()) + stops.flush():
            yield Text(text)
        yield Done("stop" if stops.stopped or reason == "stop" else "length", len(job.tokens), cached, count)


def _tokenize(prompt: Prompt, language: Language, context: int) -> tuple[int, ...]:
    param = "messages" if isinstance(prompt, Chat) else "prompt"

    def too_long(count: str) -> ContextExceeded:
        return ContextExceeded(
            f"This model's maximum context length is {context} tokens, but the prompt has {count} tokens, "
            "which leaves no room for an answer. Shorten it, or serve the model with a larger --context.",
            param,
        )

    if isinstance(prompt, tuple):
        tokens = prompt
    else:
        text = (
            language.template.render(
                [{"role": m.role, "content": m.content} for m in prompt.messages], prompt.variables
            )
            if isinstance(prompt, Chat)
            else prompt
        )
        if count := language.tokenizer.count_beyond(text, context):
            raise too_long(f"at least {count}")
        # A template writes the special tokens itself.
        tokens = tuple(language.tokenizer.encode(text, add_special_tokens=not isinstance(prompt, Chat)))
    if not tokens:
        raise InvalidRequest(f"`{param}` is empty", param)
    if len(tokens) >= context:
        raise too_long(str(len(tokens)))
    if max(tokens) >= language.vocab_size:
        raise InvalidRequest(
            f"`{param}` has token {max(tokens)}, but the vocabulary has {language.vocab_size}", param
        )
    return tokens
