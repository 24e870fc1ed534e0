"""The part of a grammar that leaves an answer free until the model opens a call."""

from collections.abc import Sequence

from cluster.text.lark import ANY_TEXT, Lark, either, escaped


class Prose:
    """Matches text with no opener of a call in it, whether as its token or spelled out."""

    def __init__(
        self, lark: Lark, openers: Sequence[str], never_first: Sequence[str], tags: Sequence[str]
    ) -> None:
        """No text starts with one of `never_first`. Those of `tags` that are special tokens may come anywhere."""
        self._lark = lark
        self._openers = openers
        self._any_opener = "|".join(map(escaped, openers))
        self._start = ""
        if never_first:
            self._start = rf" & ~/\s*({'|'.join(map(escaped, never_first))}){ANY_TEXT}/"
        tokens = [lark.literal(tag) for tag in tags if lark.is_token(tag)]
        self._tagged = f"({self._run()}? {either(tokens)})*" if tokens else ""

    def alone(self) -> str:
        """Matches an answer with no call."""
        return f"{self._tagged} {self._run()}?"

    def through(self, opening: str) -> str:
        """Matches text and then `opening`, which is how a format's calls start.

        Another of the format's openers either comes later in `opening`, or takes the place of the first.
        """
        forms = []
        for opener in self._openers:
            rest = opening.partition(opener if opener in opening else self._openers[0])[2]
            forms.append(f"{self._through_opener(opener)} {self._lark.literal(rest)}")
        return f"({self._tagged} {either(forms)})"

    def _run(self, ending: str = "") -> str:
        text = f"{ANY_TEXT}{escaped(ending)}" if ending else "(?s:.+)"
        return self._lark.terminal(f"/{text}/ & ~/{ANY_TEXT}({self._any_opener}){ANY_TEXT}/{self._start}")

    def _through_opener(self, opener: str) -> str:
        """The lexer never backs up, so all that is spelled of the opener shares a terminal with the text."""
        lark = self._lark
        only_at_the_end = f"~/{ANY_TEXT}({self._any_opener})(?s:.+)/"
        spelled = lark.terminal(f"/{ANY_TEXT}{escaped(opener)}/ & {only_at_the_end}{self._start}")
        before, rest = lark.split_at_token(opener)
        if not rest:
            return spelled
        text = self._run(before) if before else f"{self._run()}?"
        return either([spelled, f"{text} {lark.literal(rest)}"])
