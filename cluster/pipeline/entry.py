"""The node that a client called. It turns text into tokens and back, and holds the request's state."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from cluster.errors import Busy, ContextExceeded, Interrupted, InvalidRequest, Unavailable, UnknownModel
from cluster.models.library import Language, Library
from cluster.models.names import split_precision
from cluster.models.tokenizer import Detokenizer
from cluster.peers.roster import Roster
from cluster.pipeline.head import MAX_WAITING
from cluster.pipeline.job import Job, Token
from cluster.pipeline.request import Chat, Done, Event, Prompt, Request, Text
from cluster.pipeline.stops import StopFilter
from cluster.tasks import wait_at_most
from engines.errors import ModelError
from topology.reconcile import deployments
from topology.state import Model, Plan

T = TypeVar("T")

PLACEMENT_SECONDS = 30  # how long a request waits while its model is neither ready nor loading
ATTEMPTS = 5


@dataclass(frozen=True)
class Answers:
    model: str
    streams: list[AsyncGenerator[Event, None]]  # each prompt's samples in turn; none has started


class Entry:
    def __init__(self, roster: Roster, library: Library) -> None:
        self._roster, self._library = roster, library
        self._waiting = 0

    async def answer(self, request: Request) -> Answers:
        """Raises here for a fault in the request itself, before any work is queued."""
        name = self.find(request.model).name
        model = await self._wait_for(name, lambda: found if (found := self.find(name)).settled else None)
        self.find(request.model)  # only now is its precision known
        try:
            language = await asyncio.to_thread(self._library.language, model)
        except (ModelError, OSError) as error:
            raise Unavailable(f"node {self._roster.name} can't read {name}: {error}") from None
        streams = []
        for prompt in request.prompts:
            tokens = await asyncio.to_thread(_tokenize, prompt, language, model.context)
            room = model.context - len(tokens)
            for sample in range(request.samples):
                job = Job(
                    tokens=tokens,
                    max_tokens=room if request.max_tokens is None else min(room, request.max_tokens),
                    stop_tokens=() if request.ignore_eos else language.tokenizer.stop_tokens,
                    sampling=replace(request.sampling, seed=(request.sampling.seed + sample) % 2**64),
                )
                # A completion continues its prompt's text; a chat's answer starts afresh.
                detokenizer = Detokenizer(language.tokenizer, () if isinstance(prompt, Chat) else tokens)
                streams.append(self._events(model, job, detokenizer, StopFilter(request.stop)))
        return Answers(name, streams)

    def find(self, text: str) -> Model:
        models = self._roster.models()
        name, precision = split_precision(text)
        for model in models:
            if name in ("", model.name) and (
                not precision or (model.precision or model.ask.precision) in ("", precision)
            ):
                return model
        known = ", ".join(f"{m.name}:{m.precision}".rstrip(":") for m in models) or "none"
        problem = f"there is no model {text[:200]!r}" if text else "no model is loaded"
        raise UnknownModel(
            f"{problem}. Available: {known}. Add one with `ringlet load NAME` or `ringlet serve --model NAME`.",
            "model",
        )

    async def _events(
        self, model: Model, job: Job, detokenizer: Detokenizer, stops: StopFilter
    ) -> AsyncGenerator[Event, None]:
        count, cached, reason = 0, 0, "length"
        if job.max_tokens:
            async with contextlib.aclosing(self._tokens(model, job)) as tokens:
                async for token in tokens:
                    count, cached, reason = count + 1, token.cached, token.finish
                    text = "" if token.finish == "stop" else stops.add(detokenizer.add(token.id))
                    if text or count == 1:  # the first shows that the answer has begun
                        yield Text(text)
                    if stops.stopped:
                        break
        if text := stops.add(detokenizer.flush()) + stops.flush():
            yield Text(text)
        yield Done("stop" if stops.stopped else reason, len(job.tokens), cached, count)

    async def _tokens(self, model: Model, job: Job) -> AsyncGenerator[Token, None]:
        """A plan can end just as a job reaches it, so a job with no tokens yet tries the next plan."""
        position, ended = len(job.tokens), set[str]()
        while True:
            plan = await self._wait_for(model.name, lambda: self._ready_plan(model, ended))
            try:
                async with contextlib.aclosing(
                    self._roster.member(plan.head).generate(plan.id, job)
                ) as tokens:
                    async for token in tokens:
                        if token.position != position:
                            raise Interrupted(f"the head sent position {token.position} for {position}")
                        position += 1
                        yield token
                        if token.finish:
                            return
                raise Interrupted("the head stopped without finishing")
            except Interrupted as error:
                ended.add(plan.id)
                if position > len(job.tokens) or len(ended) >= ATTEMPTS:
                    raise Interrupted(f"the answer was cut off: {error}. Send the request again.") from None

    def _ready_plan(self, model: Model, ended: set[str]) -> Plan | None:
        plans = [holding.plan for holding in deployments(self._roster.nodes(), model.name) if holding.ready]
        return next((plan for plan in plans if plan.id not in ended and plan.model.serves_like(model)), None)

    async def _wait_for(self, model: str, look: Callable[[], T | None]) -> T:
        """Waits as long as the model is loading, but not for one that can't be placed."""
        if (found := look()) is not None:
            return found
        if self._waiting >= MAX_WAITING:
            raise Busy(f"{MAX_WAITING} requests are already waiting for {model} to load; try again shortly")
        self._waiting += 1
        try:
            deadline = time.monotonic() + PLACEMENT_SECONDS
            while (found := look()) is None:
                nodes = self._roster.nodes()
                if any(not holding.ready for holding in deployments(nodes, model)):
                    deadline = time.monotonic() + PLACEMENT_SECONDS
                elif reason := self._roster.unplaced(model):
                    raise Unavailable(reason)
                elif time.monotonic() > deadline:
                    raise Unavailable(
                        f"{model} was not placed within {PLACEMENT_SECONDS} s; see `ringlet status`"
                    )
                await wait_at_most(self._roster.changed.next(), 1)
            return found
        finally:
            self._waiting -= 1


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
