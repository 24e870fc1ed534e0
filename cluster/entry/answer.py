"""Turns one job's tokens into events. It has no I/O."""

from collections import deque
from dataclasses import replace
from typing import Literal

from cluster.entry.line_stops import AT_LIMIT, LineStops
from cluster.entry.prompts import Prepared
from cluster.entry.stops import StopFilter
from cluster.protocol.events import CallArguments, CallStart, Done, Echo, Event, Piece, Reasoning, Text
from cluster.protocol.job import Token
from cluster.protocol.request import Request
from cluster.text.reader import Reader
from cluster.text.tokenizer import Detokenizer, Tokenizer


class Answer:
    """Passes each token through the detokenizer, the reader and the stop filter.

    Stop strings apply to the answer's text alone: one in reasoning or in a call's arguments ends nothing.
    """

    def __init__(self, request: Request, prompt: Prepared, tokenizer: Tokenizer) -> None:
        self._prompt = prompt
        self._tokenizer = tokenizer
        turn = prompt.turn
        markers = turn.markers if turn else ()
        self._detokenizer = Detokenizer(tokenizer, prompt.tokens if prompt.continued else (), markers)
        self._reader = Reader(turn, is_json=request.constrained and not (turn and turn.must_call))
        exact = markers if turn and turn.style.format.exact else ()
        self._marker_tokens = {
            tokenizer.added_tokens[text] for text in exact if text in tokenizer.added_tokens
        }
        self._stops = StopFilter(prompt.stops.strings)
        if request.line_limits:
            self._stops = LineStops(prompt.stops.strings, request.line_limits)
        self._min_tokens = request.min_tokens
        self._marks = prompt.stops.marks
        self._asked_stops = request.stop
        self._many_calls = turn is None or turn.many_calls
        self._logprobs = request.logprobs is not None
        self._echo_due = request.echo
        first = prompt.tokens[0]
        self._prompt_pieces = [Piece(first, tokenizer.bytes_of(first), None)] if self._logprobs else []
        self._pieces = deque[Piece]()  # not yet in an event
        self._piece_bytes = 0  # of those
        self._token_count = 0
        self._reasoning_count = 0
        self._has_calls = False
        self._cached: int | None = None
        self._finish = ""
        self.over = False  # no more tokens are wanted

    def add(self, token: Token) -> list[Event]:
        self._finish = token.finish
        if self._cached is None:
            self._cached = token.cached
        if token.position < len(self._prompt.tokens):
            self._prompt_pieces.append(self._piece(token))
            return []
        self._token_count += 1
        is_stop_token = token.finish == "stop"
        # A completion reports its end of text too: lm-eval drops the last logprob, whichever token's it is.
        if self._logprobs and (not is_stop_token or self._prompt.turn is None):
            self._pieces.append(self._piece(token))
            self._piece_bytes += len(self._pieces[-1].data)
        was_thinking = self._reader.thinking
        events: list[Event] = []
        if not is_stop_token:
            quoting = bool(self._marker_tokens) and token.id not in self._marker_tokens
            text = self._detokenizer.add(token.id) + self._marks.get(token.id, "")
            events = self._filter(self._reader.add(text, quoting))
        if was_thinking or self._reader.thinking:
            self._reasoning_count = self._token_count
        if self._token_count == 1:
            return self._echo() + (events or [Text("")])  # an empty text shows that the answer has begun
        return events

    def end(self) -> list[Event]:
        events = self._echo()
        if not self.over:
            events += self._filter(self._reader.add(self._detokenizer.flush()) + self._reader.end())
        text = self._stops.flush()
        if text or self._pieces:
            events.append(self._text(text))
        found = self._prompt.stops.spelled(self._stops.found or "")
        done = Done(
            reason=self._reason(),
            prompt_tokens=len(self._prompt.tokens),
            cached_tokens=self._cached or 0,
            completion_tokens=self._token_count,
            reasoning_tokens=self._reasoning_count,
            stop_string=found if found and found in self._asked_stops else None,
            prompt_cut=self._prompt.cut,
        )
        return [*events, done]

    def _reason(self) -> Literal["stop", "length", "tool_calls"]:
        if self._stops.found == AT_LIMIT or (not self.over and self._finish != "stop"):
            return "length"
        return "tool_calls" if self._has_calls else "stop"

    def _echo(self) -> list[Event]:
        if not self._echo_due:
            return []
        self._echo_due = False
        return [Echo(self._prompt.text, tuple(self._prompt_pieces))]

    def _filter(self, found: list[Event]) -> list[Event]:
        """Cuts the reader's events at a stop string or at one call too many, and gives text its logprobs."""
        events: list[Event] = []
        for event in found:
            if not isinstance(event, Text):
                events += self._after_held_text(event)
            elif self._token_count <= self._min_tokens:
                events.append(self._text(event.text))
            elif not self._pieces and not self._marks and self._stops.passes(event.text):
                events.append(event)
            else:
                events += self._before_stop(event.text)
            if self.over:
                break
        return events

    def _before_stop(self, text: str) -> list[Event]:
        text = self._stops.add(text)
        if self._stops.stopped:
            self.over = True
            self._pieces = deque(self._take_before(self._stops.dropped))
            self._piece_bytes = sum(len(piece.data) for piece in self._pieces)
        return [self._text(text)] if text else []

    def _after_held_text(self, event: Event) -> list[Event]:
        held = self._stops.flush()
        events: list[Event] = [self._text(held)] if held else []
        if isinstance(event, CallStart):
            if event.index > 0 and not self._many_calls:
                self.over = True
                return events
            self._has_calls = True
        elif self._marks and isinstance(event, Reasoning | CallArguments):
            event = replace(event, text=self._prompt.stops.unmarked(event.text))
        events.append(event)
        return events

    def _text(self, text: str) -> Text:
        return Text(self._prompt.stops.unmarked(text), self._take_before(self._stops.held))

    def _take_before(self, ending: str) -> tuple[Piece, ...]:
        """Takes the waiting pieces, less those at the end that wrote nothing but a part of `ending`."""
        if not self._pieces:
            return ()
        left = len(self._prompt.stops.spelled(ending).encode())
        taken = []
        while self._pieces and (self._piece_bytes > left or not left):
            taken.append(self._pieces.popleft())
            self._piece_bytes -= len(taken[-1].data)
        return tuple(taken)

    def _piece(self, token: Token) -> Piece:
        bytes_of = self._tokenizer.bytes_of
        others = tuple(Piece(other.id, bytes_of(other.id), other.logprob) for other in token.alternatives)
        return Piece(token.id, bytes_of(token.id), token.logprob, others)
