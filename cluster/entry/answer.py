"""Turns one job's tokens into events. It has no I/O."""

from dataclasses import replace

from cluster.entry.prompts import Prepared
from cluster.entry.stops import StopFilter
from cluster.protocol.events import CallStart, Done, Echo, Event, Piece, Text
from cluster.protocol.job import Token
from cluster.protocol.request import Request
from cluster.text.reader import Reader
from cluster.text.tokenizer import Detokenizer, Tokenizer


class Answer:
    """Stop strings apply to the answer's text alone: one in reasoning or in a call's arguments ends nothing."""

    def __init__(self, request: Request, prompt: Prepared, tokenizer: Tokenizer) -> None:
        self._prompt = prompt
        self._tokenizer = tokenizer
        turn = prompt.turn
        self._detokenizer = Detokenizer(
            tokenizer, prompt.tokens if prompt.continued else (), turn.markers if turn else ()
        )
        self._reader = Reader(turn, is_json=request.schema is not None and not (turn and turn.must_call))
        exact = turn.markers if turn and turn.style.format.exact else ()
        self._marker_tokens = {
            tokenizer.added_tokens[text] for text in exact if text in tokenizer.added_tokens
        }
        self._stops = StopFilter(request.stop)
        self._many_calls = turn is None or turn.many_calls
        self._logprobs = request.logprobs is not None
        self._echo_due = request.echo
        first = prompt.tokens[0]
        self._scored = [Piece(first, tokenizer.bytes_of(first), None)] if self._logprobs else []
        self._pieces: list[Piece] = []  # not yet in an event
        self._count = self._reasoning_count = self._calls = 0
        self._cached: int | None = None
        self._finish = ""
        self.over = False  # no more tokens are wanted

    def add(self, token: Token) -> list[Event]:
        self._finish = token.finish
        if self._cached is None:
            self._cached = token.cached
        if token.position < len(self._prompt.tokens):
            self._scored.append(self._piece(token))
            return []
        self._count += 1
        was_thinking = self._reader.thinking
        found = []
        # A completion reports its end of text too: lm-eval drops the last logprob, whichever token's it is.
        if self._logprobs and (token.finish != "stop" or self._prompt.turn is None):
            self._pieces.append(self._piece(token))
        if token.finish != "stop":
            quoting = bool(self._marker_tokens) and token.id not in self._marker_tokens
            found = self._reader.add(self._detokenizer.add(token.id), disarm=quoting)
        if was_thinking or self._reader.thinking:
            self._reasoning_count = self._count
        events = self._pass(found)
        if self._count == 1 and not events:  # it shows that the answer has begun
            events = [Text("")]
        return self._echo() + events

    def end(self) -> list[Event]:
        events = self._echo()
        if not self.over:
            events += self._pass(self._reader.add(self._detokenizer.flush()) + self._reader.end())
        text = self._stops.flush()
        if text or self._pieces:
            events.append(self._text(text))
        stop = self._stops.found
        ended = self.over or self._finish == "stop"
        done = Done(
            "length", len(self._prompt.tokens), self._cached or 0, self._count, self._reasoning_count, stop
        )
        if ended:
            done = replace(done, reason="tool_calls" if self._calls else "stop")
        return [*events, done]

    def _echo(self) -> list[Event]:
        due = self._echo_due
        self._echo_due = False
        return [Echo(self._prompt.text, tuple(self._scored))] if due else []

    def _pass(self, found: list[Event]) -> list[Event]:
        events: list[Event] = []
        for event in found:
            if isinstance(event, Text):
                text = self._stops.add(event.text)
                if self._stops.stopped:
                    self.over = True
                    del self._pieces[self._count_before(self._stops.dropped) :]
            else:
                text = self._stops.flush()
                self.over = isinstance(event, CallStart) and event.index > 0 and not self._many_calls
            if text:
                events.append(self._text(text))
            if self.over:
                break
            if not isinstance(event, Text):
                self._calls += isinstance(event, CallStart)
                events.append(event)
        return events

    def _text(self, text: str) -> Text:
        count = self._count_before(self._stops.held)
        pieces = self._pieces[:count]
        self._pieces = self._pieces[count:]
        return Text(text, tuple(pieces))

    def _count_before(self, ending: str) -> int:
        """How many of the waiting pieces wrote more than a part of this last text."""
        count = len(self._pieces)
        left = len(ending.encode())
        while count and left and (left := left - len(self._pieces[count - 1].data)) >= 0:
            count -= 1
        return count

    def _piece(self, token: Token) -> Piece:
        bytes_of = self._tokenizer.bytes_of
        others = tuple(Piece(other.id, bytes_of(other.id), other.logprob) for other in token.alternatives)
        return Piece(token.id, bytes_of(token.id), token.logprob, others)
