"""The embedder, before a head that only counts its jobs."""

import asyncio
from dataclasses import replace

import pytest

from cluster.control.catalog import Catalog
from cluster.entry.embedding import EXTRA_JOBS, Embedder
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import Busy, ContextExceeded, InvalidRequest, UnknownModel
from cluster.protocol.job import Token
from cluster.text.language_cache import LanguageCache
from tests.support.budgets import PREPROCESSOR
from tests.support.records import describe
from tests.support.sentences import tiny_encoder
from tests.support.states import model


class Counting:
    """A text's vector is its length in tokens, 1, and 0."""

    def __init__(self, catalog):
        self.catalog, self.jobs, self.running, self.most, self.room = catalog, [], 0, 0, 256
        self.begun, self.quorum = asyncio.Event(), 0  # no job ends until that many have run at once

    async def settled(self, name):
        return self.catalog.find(name)

    async def tokens(self, model, job):
        if self.running >= self.room:
            await asyncio.sleep(0.001 * bool(self.room))  # as a peer's refusal takes a while
            raise Busy("full")
        self.jobs.append(job.tokens)
        self.begun.set()
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            while self.most < self.quorum:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            for _ in range(len(job.tokens)):
                await asyncio.sleep(0)
            yield Token(0, len(job.tokens), "length", vector=(len(job.tokens), 1.0, 0.0))
        finally:
            self.running -= 1


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("models") / "encoder", max_length=12)


@pytest.fixture
def parts(tmp_path, encoder):
    repository = ModelRepository(tmp_path)
    catalog = Catalog(lambda: None)
    sentences = replace(describe(repository, str(encoder)), precision="f32", context=12)
    catalog.model_list.merge([sentences, replace(model(), name="chat", rank=1)])
    head = Counting(catalog)
    return Embedder(
        Roster("a", "a"), catalog, repository, LanguageCache(repository), PREPROCESSOR, head
    ), head


def lengths(embeddings):
    return [round(first / second) for first, second, _ in embeddings.vectors]


async def test_many_inputs_keep_their_order_and_leave_room_at_the_head(parts):
    embedder, head = parts
    head.quorum = EXTRA_JOBS + 10  # or one request could end while another is still being tokenized
    texts = ["x" * (i * 7 % 11) for i in range(400)]
    for result in await asyncio.gather(*(embedder.embed("", texts) for _ in range(10))):
        assert lengths(result) == [len(text) + 2 for text in texts]
        assert (result.model, result.tokens) == ("encoder", sum(lengths(result)))
    assert head.most == EXTRA_JOBS + 10


async def test_a_full_head_refuses_only_a_request_that_has_not_begun(parts):
    embedder, head = parts
    head.room = 2
    assert lengths(await embedder.embed("", ["a", "bb"] * 20)) == [3, 4] * 20
    head.room = 0
    with pytest.raises(Busy):
        await embedder.embed("", ["a"] * 40)


async def test_a_short_request_ends_while_a_long_one_holds_every_extra_job(parts):
    embedder, head = parts
    tokens, stuck, full = head.tokens, [], asyncio.Event()

    async def slow_for_long_texts(model, job):
        if len(job.tokens) > 8:
            stuck.append(job)
            if len(stuck) > EXTRA_JOBS:
                full.set()
            await asyncio.Future()
        async for token in tokens(model, job):
            yield token

    head.tokens = slow_for_long_texts
    long = asyncio.create_task(embedder.embed("", ["x" * 9] * 100))
    try:
        async with asyncio.timeout(10):
            await full.wait()
            assert lengths(await embedder.embed("", ["a", "bb", "ccc"])) == [3, 4, 5]
    finally:
        long.cancel()
        await asyncio.wait([long])


async def test_a_caller_that_leaves_takes_its_jobs_along(parts):
    embedder, head = parts
    task = asyncio.create_task(embedder.embed("", ["abc"] * 5000))
    await head.begun.wait()
    task.cancel()
    await asyncio.wait([task])
    assert head.running == 0 and len(head.jobs) < 5000


async def test_vectors_have_length_one_at_any_dimensions(parts):
    embedder, _ = parts
    assert (await embedder.embed("", ["a"])).vectors == (pytest.approx((3 / 10**0.5, 1 / 10**0.5, 0)),)
    assert (await embedder.embed("", ["a"], dimensions=1)).vectors == ((1,),)
    with pytest.raises(InvalidRequest, match="from 1 to this model's 3"):
        await embedder.embed("", ["a"], dimensions=4)


async def test_a_long_input_is_refused_before_any_work_or_else_cut_inside_its_special_tokens(parts):
    embedder, head = parts
    with pytest.raises(ContextExceeded, match=r"is 12 tokens, but `input\[1\]` has 13 tokens"):
        await embedder.embed("", ["0" * 10, "0" * 11])
    with pytest.raises(ContextExceeded, match="`input` has at least"):
        await embedder.embed("", ["0" * 10**7])
    assert not head.jobs
    await embedder.embed("", ["0" * 10**7, tuple(range(20))], truncate=True)
    assert head.jobs == [(0, *[4] * 10, 2), tuple(range(12))]


async def test_a_wrong_model_or_wrong_tokens_are_named_with_the_remedy(parts):
    embedder, head = parts
    for tokens, words in {(): "is empty", (1, 5000): "outside the vocabulary of 104"}.items():
        with pytest.raises(InvalidRequest, match=words):
            await embedder.embed("encoder", [tokens])
    with pytest.raises(InvalidRequest, match=r"chat can't embed: .* /v1/chat/completions.* Name encoder"):
        await embedder.embed("chat", ["a"])
    assert head.catalog.find("").name == "chat"
    head.catalog.model_list.withdraw(head.catalog.find("encoder"))
    with pytest.raises(UnknownModel, match="`ringlet load sentence-transformers/all-MiniLM-L6-v2`"):
        await embedder.embed("", ["a"])
