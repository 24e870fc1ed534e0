"""A whole head with draft tokens against one without, on a shard whose logits depend on all of its paged KV."""

import asyncio
import contextlib
import random
from dataclasses import replace

import pytest
import torch

from cluster.protocol.job import Job, Sampling
from cluster.ring.page_contents import read_listing
from engines.batch import PAGE_TOKENS
from tests.support.rings import from_hidden, new_kv, running_ring, to_hidden
from tests.support.states import model, offered
from topology.placement import place
from topology.state import LoadOptions

WORDS, PAGES = 12, 20
DRAWS = torch.Generator().manual_seed(0)
BY_TOKEN, BY_HISTORY = 6 * torch.randn(WORDS, WORDS, generator=DRAWS), torch.randn(97, WORDS, generator=DRAWS)


class Remembering:
    """The last token mostly decides the next, so draft tokens often hold. `history` weighs the rest of the KV."""

    vocab_size = WORDS

    def __init__(self, last=True, history=2):
        self.last, self.history, self.kv = last, history, {}

    def forward(self, inputs, batch):
        batch.check(PAGES)
        given = [[token, 0] for token in inputs] if isinstance(inputs, list) else from_hidden(inputs).tolist()
        rows, result = iter(given), []
        for span in batch.spans:
            cells = [(page, at) for page in span.pages.tolist() for at in range(PAGE_TOKENS)]
            total = sum(self.kv[cell] for cell in cells[: span.position])
            for cell in cells[span.position : span.end]:
                token, earlier = next(rows)
                self.kv[cell] = token + earlier
                total += token + earlier
                result.append([token, total % 97])
        return to_hidden(result).take(batch.logit_row_indices()) if self.last else to_hidden(result)

    def logits(self, hidden):
        tokens, totals = from_hidden(hidden).T
        return (BY_TOKEN[tokens] + self.history * BY_HISTORY[totals]).numpy()


def plan_for(count, draft, id="plan"):
    return replace(place(offered(*[2000] * count), model(ask=LoadOptions(draft=draft))), id=id, pages=PAGES)


def new_shards(count):
    return [Remembering(last=index == count - 1) for index in range(count)]


@contextlib.asynccontextmanager
async def ring(count, draft, id="plan", shards=None, kv=None):
    async with running_ring(plan_for(count, draft, id), shards or new_shards(count), kv) as running:
        if draft == "small":
            running.head.loop.use_draft(Remembering(history=0), 64)
        yield running.head


async def answer(head, job, most=None):
    tokens = []
    async with contextlib.aclosing(head.generate(job)) as coming:
        async for token in coming:
            tokens.append(replace(token, cached=0))
            if len(tokens) == most:
                break
    return tokens


def job_after(history, rng):
    sampling = Sampling(
        rng.choice([0, 1]),
        seed=rng.randrange(99),
        frequency_penalty=rng.choice([0, 0.1]),
        repetition_penalty=rng.choice([1, 1.2]),
    )
    tokens = (*history[: rng.randrange(120)], *rng.choices(range(WORDS), k=rng.randint(2, 20)))
    stops = rng.choice([(), (), (rng.randrange(WORDS),)])
    return Job(
        tokens, rng.randint(1, 60), stops, sampling, logprobs=True, score_from=rng.choice([0, 0, 0, 1])
    )


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("draft", ["ngram", "small"])
async def test_draft_tokens_change_neither_an_answer_nor_the_pages_that_later_ones_reuse(stages, draft):
    rng, history = random.Random(stages), ()
    async with ring(stages, "off") as plain, ring(stages, draft) as drafting:
        for _ in range(5):
            asks = [
                (job_after(history, rng), rng.choice([None, None, 9])) for _ in range(rng.choice([1, 2, 4]))
            ]
            expected = [await answer(plain, *ask) for ask in asks]
            assert await asyncio.gather(*(answer(drafting, *ask) for ask in asks)) == expected
            prompt = asks[0][0].tokens
            history = (*prompt, *(token.id for token in expected[0] if token.position >= len(prompt)))
        assert plain.loop.speculator.draft_tokens == 0 < drafting.loop.speculator.draft_tokens


async def first_token(head, prompt):
    (token,) = [token async for token in head.generate(Job(prompt, 1, (), Sampling(0), logprobs=True))]
    return token


@pytest.mark.parametrize("stages", [1, 3])
async def test_the_prefix_cache_outlives_plans_that_end_in_mid_answer(stages):
    rng, shards, kv = random.Random(0), new_shards(stages), new_kv(plan_for(stages, "off"))
    prompt = tuple(rng.choices(range(WORDS), k=100))
    async with ring(stages, "off") as undisturbed:
        for number in range(8):
            async with ring(
                stages, rng.choice(["off", "ngram", "small"]), f"plan {number}", shards, kv
            ) as head:
                token = await first_token(head, prompt)
                assert token.cached == (96 if number else 0)
                assert replace(token, cached=0) == replace(await first_token(undisturbed, prompt), cached=0)
                unfinished = head.generate(Job((*prompt[: rng.randrange(100)], 1, 2), 100, (), Sampling(0)))
                for _ in range(rng.randint(1, 40)):
                    await anext(unfinished)
            await unfinished.aclose()


@pytest.mark.parametrize("lost", [0, 1, 2])
async def test_the_prefix_cache_is_dropped_if_any_stage_lacks_the_last_plans_kv(lost):
    shards, kv, prompt = new_shards(3), new_kv(plan_for(3, "off")), tuple(range(WORDS)) * 5
    async with ring(3, "off", "first", shards, kv) as head:
        expected = await first_token(head, prompt)
    shards[lost].kv, kv[lost].written_by = {}, "another plan"
    async with ring(3, "off", "second", shards, kv) as head:
        assert await first_token(head, prompt) == expected


async def test_a_new_head_spares_a_stages_kept_pages_and_the_stage_forgets_those_that_are_written():
    plan = plan_for(3, "off")
    kv = new_kv(plan)
    keys = {page: page.to_bytes(20) for page in range(plan.pages - 2)}
    for page, key in keys.items():
        kv[1].contents.note(page, key, 1)
    async with ring(3, "off", "second", new_shards(3), kv) as head:
        await first_token(head, (1,) * 70)  # five pages, of which two are free
    assert read_listing(kv[1].contents.listing()) == {page: keys[page] for page in range(3, plan.pages - 2)}
