"""Work grows in step with the input. It is counted, and not timed."""

import sys
from types import SimpleNamespace

import pytest

from cluster.entry.prompts import prepare, tokenize
from cluster.entry.stops import StopFilter
from cluster.protocol.errors import ContextExceeded, InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Request, Tool
from cluster.text.sentences import SentenceReader
from cluster.text.tokenizer import PIECE_CHARACTERS, Tokenizer
from tests.support.chats import QUESTION, asking, events_of

EMOJI = "🦙" * 1_000_000


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that is encoded."""
    lengths = []
    encode = Tokenizer.encode

    def counted(self, text, add_special_tokens):
        lengths.append(len(text))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    return lengths


def test_a_million_emoji_are_too_many_to_tokenize(speaking, encoded):
    with pytest.raises(InvalidRequest, match="too many to tokenize"):
        tokenize(EMOJI, speaking("hermes"))
    assert max(encoded) <= PIECE_CHARACTERS


@pytest.mark.parametrize("prompt", [EMOJI, Chat((Message("user", EMOJI),))], ids=["completion", "chat"])
def test_a_prompt_far_beyond_the_context_is_refused_after_its_start(speaking, encoded, prompt):
    with pytest.raises(ContextExceeded, match="at least"):
        prepare(Request((prompt,)), speaking("hermes"), 8192, True)
    assert sum(encoded) < len(EMOJI) / 10


def test_a_prompt_a_little_beyond_the_context_is_counted_exactly(speaking):
    with pytest.raises(ContextExceeded, match="has 40000 tokens"):
        prepare(Request(("a" * 40_000,)), speaking("hermes"), 8192, True)


def test_a_sentence_is_encoded_little_further_than_its_context(speaking, encoded):
    reader = SentenceReader(speaking("hermes"), SimpleNamespace(prefix="", prompts={}, lower_case=False))
    assert reader.tokens(EMOJI, 32768, True, "it", "") == tuple(EMOJI[:8192].encode())
    assert max(encoded) <= PIECE_CHARACTERS


def steps(work):
    """Counts the calls that it makes, of functions in Python and in C."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def long_stop(_, size):
    stops = StopFilter(["ab" * size + "c", "b" * size])
    assert len("".join(stops.add("ab") for _ in range(3 * size))) == 4 * size


def held_pieces(speaking, size):
    events_of(speaking("hermes"), Request(("a",), stop=("a" * size + "b",), logprobs=0), "a" * 3 * size)


def false_starts(speaking, size):
    events_of(speaking("hermes"), asking(), '<tool_call>{"arguments": {\\"' * 2 * size)


def many_messages(speaking, size):
    calls = tuple(Call(str(n), "clock", "{}") for n in range(size))
    results = [Message("tool", "noon", call_id=call.id) for call in reversed(calls)]
    chat = Chat((*[QUESTION] * size, Message("assistant", calls=calls), *results))
    for name in ("generic", "llama"):
        prepare(Request((chat,)), speaking(name), 10**6, True)


@pytest.mark.parametrize("work", [long_stop, held_pieces, false_starts, many_messages])
def test_four_times_the_input_is_about_four_times_the_work(speaking, work):
    work(speaking, 2)
    assert steps(lambda: work(speaking, 200)) < 5 * steps(lambda: work(speaking, 50))


def test_a_grammar_holds_each_definition_only_where_it_is_used(speaking):
    def length(size):
        properties = {f"p{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n}"}} for n in range(size)}
        tool = Tool(
            "f", "", {"properties": properties, "$defs": {f"d{n}": {"const": n} for n in range(size)}}
        )
        return len(prepare(asking((tool,), tool_choice="required"), speaking("xml"), 10**6, True)[0].grammar)

    assert length(100) < 11 * length(10)
