"""gpt-oss's format. The whole reply is messages, and each one's header says what it is."""

import re
from collections.abc import Sequence

from cluster.protocol.request import Call
from cluster.text.formats.base import Demand, Format
from cluster.text.lark import ANY_TEXT, Lark, either
from cluster.text.output import Output
from cluster.text.scanner import Scan, Scanner

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
ENDS = (END, "<|call|>", "<|return|>")


class Harmony(Format):
    name = "gpt-oss"
    sign = r"(?s)<\|start\|>.*<\|channel\|>.*<\|message\|>"
    openers = (START, CHANNEL)
    unmarked = ("to=",)  # the prompt ends inside the first header
    markers = (*openers, CONSTRAIN, MESSAGE, *ENDS)
    exact = True

    def read(self, scanner: Scanner, output: Output) -> Scan[None]:
        """Reads the whole reply: reasoning and text too."""
        while (yield from scanner.more()):
            opener = yield from scanner.token(*self.openers, *self.unmarked)
            if opener:
                yield from self._read_message(scanner, output, scanner.at - len(opener))
            else:
                yield from scanner.until((*self.openers, *ENDS), output.text)
            yield from scanner.take(*ENDS)

    def _read_message(self, scanner: Scanner, output: Output, start: int) -> Scan[None]:
        has_body = (yield from scanner.until((MESSAGE, *ENDS), lambda _: None)) == MESSAGE
        header = scanner.read_since(start)
        yield from scanner.take(MESSAGE)
        recipient = re.search(r"\bto=([^\s<]+)", header)
        name = recipient[1].removeprefix("functions.") if recipient else ""
        ends = (*self.openers, *ENDS)
        if has_body and name in output.tools:
            output.call(name)
            body = scanner.at
            yield from scanner.until(ends, output.arguments)
            if scanner.at == body and (yield from scanner.more()):
                output.arguments("{}")
        elif has_body and f"{CHANNEL}analysis" in header and not recipient:
            output.thinking = True
            yield from scanner.until(ends, output.reasoning)
            output.thinking = False
        elif has_body or recipient or not _is_bare(header):
            if output.has_text:
                output.text("\n\n")
            if recipient or not has_body:  # a call to no tool of ours, or a header that ran on into text
                output.text(header + MESSAGE if has_body else header)
            yield from scanner.until(ends, output.text)

    def write(self, calls: Sequence[Call]) -> str:
        return f"<|call|>{START}assistant".join(
            f"{CHANNEL}commentary to=functions.{call.name} {CONSTRAIN}json{MESSAGE}{call.arguments}"
            for call in calls
        )

    def expression(self, lark: Lark, demand: Demand) -> str:
        """Matches one call, since a call ends the turn. Its recipient may come before or after the channel."""
        calls = []
        for tool in demand.tools:
            channel = f"{CHANNEL}commentary"
            recipient = f" to=functions.{tool.name}"
            headers = (
                lark.literal(f"{start} {kind}{MESSAGE}")
                for start in (channel + recipient, recipient + channel)
                for kind in ("json", f"{CONSTRAIN}json")
            )
            calls.append(f"{either(headers)} {lark.arguments(tool)}")
        return either(calls)

    def thought(self, lark: Lark) -> str:
        start = lark.literal(f"{CHANNEL}analysis{MESSAGE}")
        end = lark.literal(f"{START}assistant")
        return f"{start} {lark.through(END)} {end}"

    def free(self, lark: Lark, demand: Demand) -> str:
        """Matches an answer in any words, or a call. A message to the user may come before either."""
        remark = f"{lark.literal(f'{CHANNEL}commentary{MESSAGE}')} {lark.through(END)}"
        answer = f"{self.final(lark)} /{ANY_TEXT}/"
        start = lark.literal(f"{START}assistant")
        return f"({remark} {start})? {either([answer, self.expression(lark, demand)])}"

    def final(self, lark: Lark) -> str:
        """Matches the header of the answer."""
        return either(lark.literal(f"{CHANNEL}final{kind}{MESSAGE}") for kind in ("", f" {CONSTRAIN}json"))


def _is_bare(header: str) -> bool:
    """Says whether a header that was cut short holds nothing but a role and a channel."""
    return re.fullmatch(r"(<\|\w+\|>\w* ?)*", header) is not None
