"""A whole head with guesses against one without, on a shard whose logits depend on all of its paged KV."""

import asyncio
import contextlib
import random
from dataclasses import replace

import pytest
import torch

from cluster.machine.worker import Worker
from cluster.protocol.job import Job, Sampling
from cluster.ring.head.loop import Head
from cluster.ring.head.speculation.draft import Draft
from cluster.ring.stage import Stage
from cluster.tasks import stop_all
from engines.batch import PAGE_TOKENS
from engines.capabilities import Capabilities
from tests.support.states import model, offered
from topology.placement import place
from topology.state import Device, LoadOptions

WORDS, PAGES = 12, 20
DRAWS = torch.Generator().manual_seed(0)
BY_TOKEN, BY_HISTORY = 6 * torch.randn(WORDS, WORDS, generator=DRAWS), torch.randn(97, WORDS, generator=DRAWS)


class Remembering:
    """The last token mostly decides the next, so guesses often hold. `history` weighs the rest of the KV."""

    vocab_size = WORDS

    def __init__(self, last=True, history=2):
        self.last, self.history, self.kv = last, history, {}

    def embed(self, tokens):
        return torch.tensor([[token, 0] for token in tokens])

    def forward(self, hidden, batch):
        batch.check(PAGES)
        rows, result = iter(hidden.tolist()), []
        for span in batch.spans:
            cells = [(page, at) for page in span.pages.tolist() for at in range(PAGE_TOKENS)]
            total = sum(self.kv[cell] for cell in cells[: span.position])
            for cell in cells[span.position : span.end]:
                token, earlier = next(rows)
                self.kv[cell] = token + earlier
                total += token + earlier
                result.append([token, total % 97])
        return torch.tensor(result)[batch.logit_row_indices() if self.last else slice(None)]

    def logits(self, hidden):
        return BY_TOKEN[hidden[:, 0]] + self.history * BY_HISTORY[hidden[:, 1]]


@contextlib.asynccontextmanager
async def ring(count, draft):
    async def link(source, target):
        while True:
            target.receive(await source.outbox.get())

    plan = replace(
        place(offered(*[2000] * count), model(ask=LoadOptions(draft=draft))), id="plan", pages=PAGES
    )
    ready, worker = asyncio.Event(), Worker(Device("cpu", 0), None)
    head = Head(plan, worker, ready.set, None)
    stages = [head, *(Stage(plan, index, worker) for index in range(1, count))]
    work = [stage.run(Remembering(stage is stages[-1]), Capabilities()) for stage in stages]
    tasks = list(map(asyncio.create_task, [*work, *map(link, stages, [*stages[1:], head])]))
    await ready.wait()
    if draft == "small":
        head.speculator.guesser.draft = Draft(Remembering(history=0), 64, WORDS)
    yield head
    await stop_all(tasks)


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
async def test_guesses_change_neither_an_answer_nor_the_pages_that_later_ones_reuse(stages, draft):
    rng, history = random.Random(stages), ()
    async with ring(stages, "off") as plain, ring(stages, draft) as guessing:
        for _ in range(5):
            asks = [
                (job_after(history, rng), rng.choice([None, None, 9])) for _ in range(rng.choice([1, 2, 4]))
            ]
            expected = [await answer(plain, *ask) for ask in asks]
            assert await asyncio.gather(*(answer(guessing, *ask) for ask in asks)) == expected
            prompt = asks[0][0].tokens
            history = (*prompt, *(token.id for token in expected[0] if token.position >= len(prompt)))
        assert plain.speculator.draft_tokens == 0 < guessing.speculator.draft_tokens
