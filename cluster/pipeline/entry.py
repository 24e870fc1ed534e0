"""The node that a client called. It turns text into tokens and back, and holds the request's state."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from cluster.errors import ContextExceeded, InvalidRequest, Unavailable
from cluster.models.library import Language, Library
from cluster.models.tokenizer import Detokenizer
from cluster.peers.roster import Roster
from cluster.pipeline.attempts import Attempts
from cluster.pipeline.job import Job
from cluster.pipeline.request import Chat, Done, Event, Prompt, Request, Text
from cluster.pipeline.stops import StopFilter
from engines.errors import ModelError
from topology.state import Model


@dataclass(frozen=True)
class Answers:
    model: str
    streams: list[AsyncGenerator[Event, None]]  # each prompt's samples in turn; none has started


class Entry:
    def __init__(self, roster: Roster, library: Library, attempts: Attempts) -> None:
        self._roster, self._library, self._attempts = roster, library, attempts

    async def answer(self, request: Request) -> Answers:
        """Raises here for a fault in the request itself, before any work is queued."""
        name, library = self._roster.catalog.find(request.model).name, self._library
        model = await self._attempts.settled(name)
        self._roster.catalog.find(request.model)  # only now is its precision known
        try:
            language = library.opened_language(model) or await library.run(library.language, model)
        except (ModelError, OSError) as error:
            raise Unavailable(f"node {self._roster.name} can't read {name}: {error}") from None
        streams = []
        for prompt in request.prompts:
            tokens = await asyncio.to_thread(_tokenize, prompt, language, model.context)
            room = model.context - len(tokens)
            continues = language.continues_prompt and not isinstance(prompt, Chat)
            for sample in range(request.samples):
                job = Job(
                    tokens=tokens,
                    max_tokens=room if request.max_tokens is None else min(room, request.max_tokens),
                    stop_tokens=() if request.ignore_eos else language.tokenizer.stop_tokens,
                    sampling=replace(request.sampling, seed=(request.sampling.seed + sample) % 2**64),
                )
                detokenizer = Detokenizer(language.tokenizer, tokens if continues else ())
                streams.append(self._events(model, job, detokenizer, StopFilter(request.stop)))
        return Answers(name, streams)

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
        yield Done("stop" if stops.stopped else reason, len(job.tokens), cached, count)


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
            language.template.render(prompt.messages, prompt.variables)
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
