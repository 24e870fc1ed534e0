"""The grammar that holds a reply to a schema or another constraint, and its calls to their tools."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from cluster.protocol.constraint import Choice, Constraint, Gbnf, Regex
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Request, Schema, Tool
from cluster.text.formats.base import Demand
from cluster.text.formats.harmony import Harmony
from cluster.text.gbnf import gbnf_expression
from cluster.text.lark import ANY_TEXT, SPACE, Lark, Unenforceable, either, escaped
from cluster.text.prompt import Opening, Turn
from cluster.text.prose import Prose
from cluster.text.schemas import without_faults
from cluster.text.tokenizer import Tokenizer

MAX_CAUSE = 400  # characters

Form = Regex | Choice | Gbnf | Schema


def subject_of(schema: Schema | None, constraint: Constraint | None, must_call: bool) -> tuple[str, str]:
    """Returns the field that a grammar's faults are put down to, and the words for it."""
    if constraint and not must_call:
        return constraint.param, f"`{constraint.param}`"
    if schema is not None and not must_call:
        return "response_format", "the JSON schema"
    return "tools", "the tools' parameters"


def grammar_for(turn: Turn | None, request: Request, tokenizer: Tokenizer) -> str:
    """Returns the grammar, or "" for a free reply. It is compiled here, so the head gets none that it can't run."""
    form = _form(request)
    must_call = turn is not None and turn.must_call
    strict = turn is not None and any(tool.strict for tool in turn.tools)
    if form is not None or must_call:
        return _checked_grammar(turn, form, request, tokenizer)
    # Release 70dc826 passed over `strict`, so no request is refused for it.
    with contextlib.suppress(InvalidRequest):
        return _checked_grammar(turn, form, request, tokenizer) if strict else ""
    return ""


def _checked_grammar(turn: Turn | None, form: Form | None, request: Request, tokenizer: Tokenizer) -> str:
    must_call = turn is not None and turn.must_call
    param, subject = subject_of(request.schema, request.constraint, must_call)
    if turn and turn.opening is Opening.CONTINUING and (form is not None or must_call):
        raise InvalidRequest(
            "an answer that continues the assistant's message can't be held to a schema, a grammar or a required call",
            "messages",
        )
    try:
        vocabulary = tokenizer.for_grammars
    except ValueError as error:
        raise InvalidRequest(f"can't enforce {subject} with this model's tokenizer: {error}", param) from None
    found = {marker: tokenizer.added_tokens.get(marker) for marker in (turn.markers if turn else ())}
    special = {text: n for text, n in found.items() if n is not None and vocabulary.is_special_token(n)}
    try:
        grammar = _grammar(turn, form, Lark(special, tokenizer.turn_stop_tokens))
        cause = _fault(grammar, vocabulary)
        if cause and turn and turn.tools:
            # An agent's tools are written for a validator, and are not refused for what llguidance lacks.
            turn = replace(turn, tools=_enforceable(turn.tools))
            grammar = _grammar(turn, form, Lark(special, tokenizer.turn_stop_tokens))
            cause = _fault(grammar, vocabulary)
    except Unenforceable as error:
        cause = str(error)
    if cause:
        raise InvalidRequest(f"can't enforce {subject}: {cause}", param)
    return grammar


def _form(request: Request) -> Form | None:
    constraint = request.constraint
    if constraint is None:
        return request.schema
    if request.schema is not None and request.schema != constraint.form:
        raise InvalidRequest(
            f"`{constraint.param}` contradicts the JSON format that is asked for too; send only one of them",
            constraint.param,
        )
    return constraint.form


def _grammar(turn: Turn | None, form: Form | None, lark: Lark) -> str:
    return lark.grammar(_reply(lark, turn, form) if turn else _expression(lark, form or {}))


def _expression(lark: Lark, form: Form) -> str:
    match form:
        case Regex(pattern):
            return lark.terminal(f"/(?:{regex_to_lark(pattern)})/")
        case Choice(texts):
            return lark.terminal(f"/(?:{'|'.join(map(escaped, texts))})/")
        case Gbnf(source):
            return gbnf_expression(lark, source)
    return lark.json(form)


def _enforceable(tools: Sequence[Tool]) -> tuple[Tool, ...]:
    """Passes over the keywords of the tools' parameters that llguidance refuses."""
    is_valid = functools.cache(lambda grammar: not LLMatcher.validate_grammar(grammar))

    def accepts(schema: Schema) -> bool:
        lark = Lark({})
        return is_valid(lark.grammar(lark.json(schema, lenient=True)))

    return tuple(replace(tool, parameters=without_faults(tool.parameters, accepts)) for tool in tools)


def _reply(lark: Lark, turn: Turn, form: Form | None) -> str:
    """Matches a whole reply: free reasoning, and then an answer that has the form or is a call."""
    format = turn.style.format
    if form is None and not turn.must_call:
        return _free_reply(lark, turn)
    answers = []
    if form is not None and not turn.must_call:
        header = format.final(lark) if isinstance(format, Harmony) else ""
        answers.append(f"{header} {_expression(lark, form)}")
    if turn.tools:
        answers.append(format.expression(lark, Demand(turn.tools, turn.many_calls, marked=bool(answers))))
    return f"{_thought(lark, turn)} {either(answers)}"


def _free_reply(lark: Lark, turn: Turn) -> str:
    """Matches any reply in which all that the reader takes for a call is a valid one. Its calls end it."""
    style = turn.style
    format = style.format
    continues = turn.opening is Opening.CONTINUING
    demand = Demand(turn.tools, turn.many_calls, marked=continues)
    if isinstance(format, Harmony):
        return f"/{ANY_TEXT}/" if continues else f"{_thought(lark, turn)} {format.free(lark, demand)}"
    opener, closer = style.think_tags
    never_first = [] if continues else list(format.unmarked)
    if turn.opening is Opening.FREE and style.thinks:
        never_first.append(opener)
    prose = Prose(lark, format.openers, never_first, tags=(closer, *style.answer_tags))
    calls = format.expression(lark, replace(demand, prose=prose))
    # The prose would take white space and the start of a spelled opener for its own, so those are one lexeme too.
    spaced = lark.terminal(rf"/\s+{escaped(opener)}/")
    return f"{SPACE} {_thought(lark, turn, spaced)} {either([prose.alone(), calls])}"


def _thought(lark: Lark, turn: Turn, *other_openers: str) -> str:
    opener, closer = turn.style.think_tags
    if isinstance(turn.style.format, Harmony):
        return f"({turn.style.format.thought(lark)})?"
    if turn.opening in (Opening.THINKING, Opening.CONTINUING_THOUGHT):
        return f"{lark.through(closer)} {SPACE}"
    if turn.opening is Opening.FREE and turn.style.thinks:
        return f"({either([lark.literal(opener), *other_openers])} {lark.through(closer)} {SPACE})?"
    return ""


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
