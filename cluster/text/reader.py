"""Splits a reply's text, as it arrives, into reasoning, the answer and tool calls."""

from cluster.protocol.events import Event, Text
from cluster.text.formats.harmony import Harmony
from cluster.text.output import DISARMED, Output
from cluster.text.prompt import Opening, Turn
from cluster.text.scanner import Scan, Scanner

# What proves to be no call is read again, for calls inside it. False starts that nest would make that
# quadratic, so once a reply has been read this many times over, the rest of it is text.
MAX_REREADS = 16
FREE_REREADING = 1 << 16  # characters


class Reader:
    """Reads one reply. It drops only markers and the space around them; what proves to be no call is text."""

    def __init__(self, turn: Turn | None, is_json: bool = False) -> None:
        """Without a turn, all is text. With `is_json` so is an answer that doesn't start with a call."""
        self._scanner = Scanner()
        self._output = Output(turn.tools if turn else ())
        self._only_text = False  # nothing is left to look for
        self._steps = self._read(turn, is_json)
        next(self._steps, None)

    @property
    def thinking(self) -> bool:
        return self._output.thinking

    def add(self, text: str, disarm: bool = False) -> list[Event]:
        """Returns the events that more text completes. With `disarm`, a marker that it spells out is only text."""
        if self._only_text:
            return [Text(text)] if text else []
        self._scanner.add(text.replace("<", DISARMED) if disarm else text)
        next(self._steps, None)
        return self._output.drain()

    def end(self) -> list[Event]:
        self._scanner.ended = True
        return self.add("")

    def _read(self, turn: Turn | None, is_json: bool) -> Scan[None]:
        if turn and isinstance(turn.style.format, Harmony):
            yield from turn.style.format.read(self._scanner, self._output)
        elif turn:
            yield from self._read_reasoning(turn)
            yield from self._read_answer(turn, is_json)
        self._output.text(self._scanner.unread())
        self._only_text = True

    def _read_reasoning(self, turn: Turn) -> Scan[None]:
        scanner = self._scanner
        output = self._output
        opener, closer = turn.style.think_tags
        if turn.opening is Opening.CONTINUING:
            return
        if turn.opening is not Opening.CONTINUING_THOUGHT:
            output.thinking = turn.opening is Opening.THINKING
            if not (yield from scanner.token(opener)) and not output.thinking:
                return
            output.thinking = True
            yield from scanner.skip_space()
        output.thinking = True
        yield from scanner.until((closer,), output.reasoning, trim=True)
        yield from scanner.token(closer)
        output.thinking = False
        yield from scanner.skip_space()

    def _read_answer(self, turn: Turn, is_json: bool) -> Scan[None]:
        scanner = self._scanner
        output = self._output
        format = turn.style.format
        openers = format.openers if turn.tools else ()
        answer_opener, answer_closer = turn.style.answer_tags
        ends = (*openers, answer_closer) if answer_closer else openers
        if answer_opener:
            yield from scanner.token(answer_opener)
        unmarked = () if is_json or turn.opening is Opening.CONTINUING else format.unmarked
        called = bool(openers) and (yield from self._read_calls(turn, openers + unmarked))
        if not ends or (is_json and not called):
            return
        while marker := (yield from scanner.until(ends, output.text, trim=True)):
            if scanner.backed_up > MAX_REREADS * scanner.furthest + FREE_REREADING:
                return
            if marker == answer_closer:
                yield from scanner.token(answer_closer)
            elif not (yield from self._read_calls(turn, openers)):
                start = scanner.at
                yield from scanner.token(*openers)
                output.text(scanner.read_since(start))

    def _read_calls(self, turn: Turn, starts: tuple[str, ...]) -> Scan[bool]:
        """Reads the calls that come next. If there are none, it reads nothing and returns False."""
        scanner = self._scanner
        output = self._output
        start = scanner.at
        calls = output.calls
        yield from scanner.skip_space()
        if (yield from scanner.peek(*starts)):
            yield from turn.style.format.read(scanner, output)
        if output.calls == calls:
            scanner.at = start
            return False
        end = scanner.at
        yield from scanner.skip_space()
        if output.has_text and (yield from scanner.more()):  # the space keeps two runs of text apart
            scanner.at = end
        return True
