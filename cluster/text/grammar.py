"""The grammar that holds a reply to a schema or to a required call."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from llguidance import LLMatcher, LLTokenizer

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Schema, Tool
from cluster.text.formats.base import Demand
from cluster.text.formats.harmony import Harmony
from cluster.text.lark import SPACE, Lark, TooDeep, either
from cluster.text.prompt import Opening, Turn
from cluster.text.schemas import without_faults
from cluster.text.tokenizer import Tokenizer

MAX_CAUSE = 400  # characters


def grammar_for(turn: Turn | None, schema: Schema | None, tokenizer: Tokenizer) -> str:
    """Returns the grammar, or "" for a free reply. It is compiled here, so the head gets none that it can't run."""
    must_call = turn is not None and turn.must_call
    if schema is None and not must_call:
        return ""
    param, subject = (
        ("tools", "the tools' parameters") if must_call else ("response_format", "the JSON schema")
    )
    if turn and turn.opening is Opening.CONTINUING:
        raise InvalidRequest(
            "an answer that continues the assistant's message can't be held to a schema or a required call",
            "messages",
        )
    try:
        vocabulary = tokenizer.for_grammars
    except ValueError as error:
        raise InvalidRequest(f"can't enforce {subject} with this model's tokenizer: {error}", param) from None
    found = {marker: tokenizer.added_tokens.get(marker) for marker in (turn.markers if turn else ())}
    special = {text: n for text, n in found.items() if n is not None and vocabulary.is_special_token(n)}
    try:
        grammar = _grammar(turn, schema, Lark(special, tokenizer.turn_stop_tokens))
        cause = _fault(grammar, vocabulary)
        if cause and turn and turn.tools:
            # An agent's tools are written for a validator, and are not refused for what llguidance lacks.
            turn = replace(turn, tools=_enforceable(turn.tools))
            grammar = _grammar(turn, schema, Lark(special, tokenizer.turn_stop_tokens))
            cause = _fault(grammar, vocabulary)
    except TooDeep as error:
        cause = str(error)
    if cause:
        raise InvalidRequest(f"can't enforce {subject}: {cause}", param)
    return grammar


def _grammar(turn: Turn | None, schema: Schema | None, lark: Lark) -> str:
    return lark.grammar(_reply(lark, turn, schema) if turn else lark.json(schema or {}))


def _enforceable(tools: Sequence[Tool]) -> tuple[Tool, ...]:
    """Passes over the keywords of the tools' parameters that llguidance refuses."""
    is_valid = functools.cache(lambda grammar: not LLMatcher.validate_grammar(grammar))

    def accepts(schema: Schema) -> bool:
        lark = Lark({})
        return is_valid(lark.grammar(lark.json(schema, lenient=True)))

    return tuple(replace(tool, parameters=without_faults(tool.parameters, accepts)) for tool in tools)


def _reply(lark: Lark, turn: Turn, schema: Schema | None) -> str:
    """Matches a whole reply: free reasoning, and then an answer that follows the schema or is a call."""
    format = turn.style.format
    opener, closer = turn.style.think_tags
    answers = []
    if schema is not None and not turn.must_call:
        header = format.final(lark) if isinstance(format, Harmony) else ""
        answers.append(f"{header} {lark.json(schema)}")
    if turn.tools:
        answers.append(format.expression(lark, Demand(turn.tools, turn.many_calls, marked=bool(answers))))
    if isinstance(format, Harmony):
        thought = f"({format.thought(lark)})?"
    elif turn.opening in (Opening.THINKING, Opening.CONTINUING_THOUGHT):
        thought = f"{lark.through(closer)} {SPACE}"
    elif turn.opening is Opening.FREE and turn.style.thinks:
        thought = f"({lark.literal(opener)} {lark.through(closer)} {SPACE})?"
    else:
        thought = ""
    return f"{thought} {either(answers)}"


def _fault(grammar: str, vocabulary: LLTokenizer) -> str:
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some limits show only now
    # The rest of the message quotes our grammar, which the caller never wrote.
    cause = re.split(r"\n\s*(?:\d+ \||<state>)", matcher.get_error())[0]
    cause = re.sub(
        r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable 'coerce_one_of'.*", "", cause
    )
    cause = cause.replace("NoExtensionBias", "no reply can satisfy it")
    return " ".join(cause.split())[:MAX_CAUSE]
