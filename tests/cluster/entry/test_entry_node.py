"""From a request to jobs, and from their tokens to events. A script stands in for the head."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cluster.budget.memory import RequestMemory
from cluster.entry.entry_node import MAX_JOBS, EntryNode
from cluster.entry.prompts import tokenize
from cluster.entry.routing.router import Selection
from cluster.protocol.errors import Busy, ContextExceeded, InvalidRequest, TooLarge
from cluster.protocol.events import CallStart, Done, Echo, Piece, Text
from cluster.protocol.job import MAX_WAITING, Alternative, Biases, Token
from cluster.protocol.preset import preset_of
from cluster.protocol.request import Chat, Message, Options, Request
from tests.support.budgets import PREPROCESSOR
from tests.support.chats import QUESTION, TEMPLATES, asking, events_of, joined, language_in
from tests.support.models import END, END_OF_TURN, START

CONTEXT = 64
CLOCK_CALL = '<tool_call>{"name": "clock", "arguments": {"a": "."}}</tool_call>'


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return language_in(tmp_path_factory.mktemp("language"), TEMPLATES["hermes"])


class Script:
    """Everything that an entry node calls on. Each token's logprob is minus its position."""

    def __init__(self, language, reply=b"ok", embeds=False):
        self.model = SimpleNamespace(name="model", context=CONTEXT, embeds=embeds, reranks=False, preset="")
        self.reply, self.jobs, self.running, self.most = [*reply, END], [], 0, 0
        catalog = SimpleNamespace(find=lambda name: self.model)
        languages = SimpleNamespace(load=AsyncMock(return_value=language))
        self.entry = EntryNode(None, catalog, languages, PREPROCESSOR, self, self)

    async def choose(self, request):
        return Selection("model", "model")

    async def settled(self, name):
        return self.model

    async def tokens(self, model, job):
        self.jobs.append(job)
        self.running += 1
        self.most = max(self.most, self.running)
        line = [*job.tokens, *self.reply[: job.max_tokens]]
        for at in range(job.score_from or len(job.tokens), len(line)):
            await asyncio.sleep(0)
            finish = "" if at < len(line) - 1 else "stop" if line[at] == END else "length"
            yield Token(line[at], at, finish, 0, -at, (Alternative(ord("z"), -0.5),)[: job.alternatives])
        self.running -= 1

    async def events(self, request):
        async def collect(stream):
            return [event async for event in stream]

        return await asyncio.gather(*map(collect, (await self.entry.answer(request)).streams))


def pieces(events):
    return [piece for event in events if isinstance(event, Text) for piece in event.pieces]


async def test_pieces_hold_each_tokens_own_bytes(language):
    (events,) = await Script(language, "é!".encode()).events(Request(("ab",), logprobs=1))
    other = (Piece(ord("z"), b"z", -0.5),)
    assert events == [
        Text(""),
        Text("é", (Piece(0xC3, b"\xc3", -2, other), Piece(0xA9, b"\xa9", -3, other))),
        Text("!", (Piece(ord("!"), b"!", -4, other),)),
        Text("", (Piece(END, b"</s>", -5, other),)),
        Done("stop", 2, 0, 4),
    ]


async def test_a_scored_prompt_comes_first_and_is_no_part_of_the_completion(language):
    request = Request(((START, *b"ab"),), Options(max_tokens=1), echo=True, logprobs=0)
    ((echo, *rest),) = await Script(language).events(request)
    assert echo == Echo("<s>ab", (Piece(START, b"<s>", None), Piece(97, b"a", -1), Piece(98, b"b", -2)))
    assert rest == [Text("o", (Piece(ord("o"), b"o", -3),)), Done("length", 3, 0, 1)]


@pytest.mark.parametrize(("length", "logprobs", "jobs"), [(CONTEXT, 0, 1), (1, 0, 0), (5, None, 0)])
async def test_with_no_new_tokens_only_scoring_needs_a_job(language, length, logprobs, jobs):
    script = Script(language)
    request = Request(("a" * length,), Options(max_tokens=0), echo=True, logprobs=logprobs)
    ((echo, done),) = await script.events(request)
    assert (echo.text, len(echo.pieces)) == ("a" * length, 0 if logprobs is None else length)
    assert (done, len(script.jobs)) == (Done("length", length, 0, 0), jobs)


async def test_settings_reach_the_job_and_a_grammar_keeps_its_stop_tokens(language):
    script, options = Script(language), Options(min_p=0.1, presence_penalty=1, seed=7)
    request = Request(("a",), options, ignore_eos=True, biases={5: -100})
    await script.events(request)
    await script.events(replace(request, schema={"type": "object"}))
    free, bound = script.jobs
    assert (free.sampling.min_p, free.sampling.presence_penalty) == (0.1, 1)
    assert (free.sampling.biases, free.stop_tokens, free.grammar) == (Biases.of({5: -100}), (), "")
    assert END in bound.stop_tokens
    assert "%json" in bound.grammar


async def test_a_models_own_sampling_and_end_of_turn_reach_the_job(language):
    script = Script(replace(language, sampling=Options(top_k=1)))
    await script.events(Request((Chat((QUESTION,)),), Options(seed=7, max_tokens=2)))
    await script.events(Request(("a",), Options(temperature=1)))
    chat, completion = script.jobs
    assert (chat.sampling.top_k, END_OF_TURN in chat.stop_tokens) == (1, True)
    assert (completion.sampling.top_k, END_OF_TURN in completion.stop_tokens) == (0, False)


async def test_one_request_cannot_fill_the_heads_queue(language):
    script = Script(language)
    answers = await script.events(Request(("a",) * 40, samples=16))
    assert [joined(events) for events in answers] == [["ok"]] * 640
    assert script.most == MAX_JOBS < MAX_WAITING


@pytest.mark.parametrize(
    ("request_", "error", "message"),
    [
        (Request(("a",), biases={999: 1}), InvalidRequest, "`logit_bias` has token 999"),
        (Request(("a",), biases={-1: 1, 3: 1}), InvalidRequest, "`logit_bias` has token -1"),
        (Request(((3, -2),)), InvalidRequest, "`prompt` has token -2"),
        (Request(("",)), InvalidRequest, "`prompt` is empty"),
        (Request(("\ud800",)), InvalidRequest, "surrogate"),
        (Request(("a" * CONTEXT,)), ContextExceeded, f"{CONTEXT} tokens"),
    ],
)
async def test_a_bad_request_is_refused_before_any_job(language, request_, error, message):
    with pytest.raises(error, match=message):
        await Script(language).entry.answer(request_)


async def test_a_sentence_model_is_refused_but_can_tokenize(language):
    entry = Script(language, embeds=True).entry
    with pytest.raises(InvalidRequest, match=r"embedding model.*/v1/embeddings"):
        await entry.answer(Request(("a",)))
    assert [await entry.tokenize("", text) for text in ("", "a" * 99)] == [(), (97,) * 99]
    with pytest.raises(InvalidRequest, match="`tokens` has token 999"):
        await entry.decode("", [999])


def test_a_stop_string_is_named_and_takes_its_tokens_pieces_with_it(language):
    events = events_of(language, asking((), stop=("zz", "cd"), logprobs=0), "abccde")
    assert (joined(events), b"".join(piece.data for piece in pieces(events))) == (["abc"], b"abc")
    assert (events[-1].reason, events[-1].stop_string) == ("stop", "cd")


def test_stop_strings_end_neither_reasoning_nor_a_call(language):
    events = events_of(language, asking(stop=(".", "ab")), f"<think>Hm.</think>a{CLOCK_CALL}b. More")
    assert joined(events) == [("think", "Hm."), "a", ("clock", '{"a": "."}'), "b"]


@pytest.mark.parametrize(("reply", "count"), [("<think>Hm.</think>Yes", 5), ("<think>Hm.", 4), ("Yes", 0)])
def test_reasoning_tokens_count_the_thought_and_its_tags(language, reply, count):
    assert events_of(language, asking(), reply, "length")[-1].reasoning_tokens == count


def test_without_parallel_calls_the_answer_ends_at_a_second_call(language):
    events = events_of(language, asking(parallel_calls=False), CLOCK_CALL * 3)
    assert (sum(isinstance(event, CallStart) for event in events), events[-1].reason) == (1, "tool_calls")


def test_a_call_that_runs_out_of_tokens_ends_as_length(language):
    assert events_of(language, asking(), CLOCK_CALL[:45], "length")[-1].reason == "length"


@pytest.mark.parametrize(
    ("start", "expected"),
    [("Well,", [" so</think>no"]), ("<think>Well,", [("think", " so"), "no"])],
)
def test_a_continued_message_goes_on_where_it_was(language, start, expected):
    request = Request((Chat((QUESTION, Message("assistant", start)), continues=True),))
    assert joined(events_of(language, request, " so</think>no")) == expected


def test_a_plain_completion_is_never_parsed(language):
    assert joined(events_of(language, Request(("a",)), b"<think>Hm.</think>")) == ["<think>Hm.</think>"]


def test_a_huge_text_is_never_tokenized_whole(language, monkeypatch):
    monkeypatch.setattr("cluster.text.tokenizer.PIECE_CHARACTERS", 100)
    monkeypatch.setattr("cluster.entry.prompts.MAX_TOKENIZED", 1000)
    assert len(tokenize("a" * 1000, language)) == 1000
    with pytest.raises(InvalidRequest, match="`text` has at least 1012 tokens"):
        tokenize("a" * 2000, language)


async def test_a_full_bound_ends_an_answer_with_logprobs_and_no_other(language):
    script = Script(language, reply=b"a" * 200)
    script.model.context = 256
    memory = RequestMemory(1 << 20)
    with memory.reservation() as first, memory.reservation() as second, memory.reservation():
        plain = await script.entry.answer(Request(("a",)))
        scored = await script.entry.answer(Request(("a",), logprobs=1))
        first.grow(1 << 19)
        second.grow(memory.bound - memory.used)
        assert [event async for event in plain.streams[0]][-1].completion_tokens == 201
        with pytest.raises(Busy, match="1 MiB for requests"):
            _ = [event async for event in scored.streams[0]]


@pytest.mark.parametrize("fields", [{}, {"logprobs": 20}])
async def test_echoes_are_charged_before_any_job(language, fields):
    script = Script(language)
    with RequestMemory(1 << 20).reservation(), pytest.raises(TooLarge):
        await script.entry.answer(
            Request(("a" * 60,) * (1 if fields else 64), samples=16, echo=True, **fields)
        )
    assert not script.jobs


async def test_counting_a_chat_takes_in_the_modelfiles_system_prompt(language):
    script = Script(language)
    script.model.preset = preset_of({"system": "S"})
    question = Message("user", "Q")
    counted = await script.entry.tokenize("model", Chat((question,)))
    assert counted == tokenize(Chat((Message("system", "S"), question)), language)
