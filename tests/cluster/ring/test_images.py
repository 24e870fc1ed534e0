"""Chats with images, from the request to the logits, on a ring in this process. transformers is the reference."""

import asyncio
import contextlib
from dataclasses import replace

import pytest
import torch

from cluster.api.openai.bodies import ChatBody
from cluster.entry.prompts import prepare
from cluster.peers.frame_codec import decode_frame, encode_frame
from cluster.protocol.errors import InvalidRequest, RequestError
from cluster.protocol.images import ImageFile
from cluster.protocol.job import Job, Sampling
from cluster.ring.kv_cache import KvCache
from cluster.text.language import Language
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.batch import pages_for
from engines.formats.pieces import whole
from engines.kv_pools import KvPools
from engines.precision import Precision
from engines.select import open_model
from tests.support.mmproj import write_decoder, write_mmproj
from tests.support.rings import running_ring
from tests.support.shards import Folder, Model, core_backend
from tests.support.states import model, offered
from tests.support.vision import SEEING, VOCAB, Reference, openai_message, picture, seeing_model
from topology.placement import place

WIDE, TALL = picture(90, 37, seed=1), picture(30, 71, seed=2)
QUESTION = "What is the difference between these two, in a word?"
TOKENS = 5
PLAN = replace(place(offered(2000, 2000), model()), id="plan")


class Counted:
    def __init__(self, encoder):
        self.tiles = encoder.tiles
        self._encoder = encoder
        self.count = 0

    def encode(self, tile):
        self.count += 1
        return self._encoder.encode(tile)


class Seer:
    def __init__(self, folder, new_backend=core_backend, precision=Precision.F32, mmproj=None):
        opened = open_model("seer", Folder(folder), mmproj=mmproj and Folder(mmproj))
        self.language = Language.open("seer", opened, "")
        self.backends = [
            new_backend(),
            new_backend(),
        ]  # each stage has a thread, and a backend takes only one
        self.model = Model(folder, precision, opened.engine)
        spec = opened.vision.encoder(exact=precision is Precision.F32)
        self.encoder = Counted(
            spec.load({name: whole(t) for name, t in spec.convert().items()}, self.backends[0])
        )

    @contextlib.asynccontextmanager
    async def ring(self, pages=128, frame_tokens=48, window_pages=0, q8_kv=False):
        """The first stage has one layer, so that DeepStack's features must cross the link."""
        engine = self.model.engine
        assert 1 in engine.config.cuts
        stages = (
            replace(PLAN.stages[0], start=0, end=1),
            replace(PLAN.stages[1], start=1, end=engine.layers),
        )
        plan = replace(
            PLAN,
            model=replace(PLAN.model, context=2048),
            stages=stages,
            pages=pages,
            frame_tokens=frame_tokens,
        )
        shards = self.model.ring(
            *self.backends, cuts=[1], pages=pages, window_pages=window_pages, q8_kv=q8_kv
        )
        kv = [KvCache(stage.layers, KvPools(pages, window_pages, q8_kv)) for stage in stages]
        async with running_ring(plan, shards, kv, capabilities=engine.capabilities) as ring:
            receive = ring.stages[-1].receive
            ring.stages[-1].receive = lambda frame: receive(decode_frame(encode_frame(frame)))
            ring.head.loop.images.use(self.encoder)
            yield ring.head

    def job(self, *parts, count=TOKENS):
        request = ChatBody.model_validate({"messages": [openai_message(*parts)]}).request()
        (prompt,) = prepare(request, self.language, 2048, True)
        files = tuple(ImageFile(image.digest, image.data) for image in request.prompts[0].images)
        return Job(
            prompt.tokens,
            count,
            (),
            Sampling(0),
            logprobs=True,
            alternatives=VOCAB,
            images=prompt.images,
            image_files=files,
        )


async def answer(head, job):
    return [token async for token in head.generate(job)]


def logprobs(tokens):
    return torch.tensor(
        [[each.logprob for each in sorted(t.alternatives, key=lambda a: a.id)] for t in tokens]
    )


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("tiled"), "idefics3")


@pytest.mark.parametrize("name", SEEING)
async def test_two_images_give_transformers_logits_on_each_backend_and_the_same_bits_in_any_batch(
    tmp_path, name
):
    folder = seeing_model(tmp_path, name)
    parts = ["Here is one:", WIDE, "and another:", TALL, QUESTION]
    expected, logits = Reference(name, folder).greedy(parts, TOKENS)
    for new_backend in (lambda: TorchBackend(DeviceOps(torch.device("cpu"))), core_backend):
        seer = Seer(folder, new_backend)
        async with seer.ring() as head:
            alone = await answer(head, seer.job(*parts))
        assert [token.id for token in alone] == expected
        torch.testing.assert_close(logprobs(alone), logits.log_softmax(-1), atol=2e-4, rtol=0)

    async with seer.ring(frame_tokens=23) as head:
        jobs = [seer.job(*parts), seer.job(QUESTION, count=30), seer.job(TALL, "Hm?")]
        batched, text, _ = await asyncio.gather(*(answer(head, job) for job in jobs))
    assert torch.equal(logprobs(batched), logprobs(alone))
    async with seer.ring() as head:
        assert torch.equal(logprobs(await answer(head, jobs[1])), logprobs(text))


@pytest.mark.parametrize("name", [name for name in SEEING if name != "smolvlm"])
async def test_a_gguf_with_its_mmproj_gives_transformers_logits(tmp_path, name):
    folder = seeing_model(tmp_path / "seer", name)
    parts = ["Here is one:", WIDE, "and another:", TALL, QUESTION]
    expected, logits = Reference(name, folder).greedy(parts, TOKENS)
    decoder = write_decoder(folder, tmp_path / "decoder/seer.gguf")
    mmproj = write_mmproj(folder, tmp_path / "mmproj/mmproj.gguf")
    seer = Seer(decoder.parent, mmproj=mmproj.parent)
    async with seer.ring() as head:
        tokens = await answer(head, seer.job(*parts))
    assert [token.id for token in tokens] == expected
    torch.testing.assert_close(logprobs(tokens), logits.log_softmax(-1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4 large", "qwen3_5"])
async def test_a_small_window_pool_q8_kv_and_a_shared_prefix_change_no_bit(tmp_path, name):
    seer = Seer(seeing_model(tmp_path, name), precision=Precision.Q8)
    jobs = [
        seer.job("Here is one:", WIDE, QUESTION),
        seer.job("Here is one:", WIDE, QUESTION, TALL, "And this?"),
        seer.job(TALL, "Hm?", count=20),
        seer.job(QUESTION, count=30),
    ]
    alone = []
    for job in jobs:
        async with seer.ring(q8_kv=True) as head:
            alone.append(logprobs(await answer(head, job)))

    # The pool holds a window and one image, so the prompts must take turns at it.
    window = seer.model.engine.capabilities.window
    rows = max(len(image.positions) for image in jobs[1].images)
    window_pages = pages_for(window + rows) + 4 if window else 0
    async with seer.ring(frame_tokens=23, window_pages=window_pages, q8_kv=True) as head:
        crowded = await asyncio.gather(*(answer(head, job) for job in jobs))
        await answer(head, jobs[0])
        next_turn = await answer(head, jobs[1])
    assert all(map(torch.equal, map(logprobs, crowded), alone))
    assert next_turn[0].cached > jobs[1].images[0].positions[-1]
    assert torch.equal(logprobs(next_turn), alone[1])


async def test_an_image_is_encoded_once_and_shares_no_pages_with_another_of_its_size(tiled):
    seer = Seer(tiled)
    first, other = (seer.job(image, QUESTION) for image in (WIDE, picture(*WIDE.size, seed=3)))
    assert first.tokens == other.tokens
    async with seer.ring() as head:
        cold = await answer(head, first)
        assert seer.encoder.count == first.images[0].tiles == 9
        different = await answer(head, other)
        assert different[0].cached == 0 and not torch.allclose(logprobs(different), logprobs(cold), atol=1e-2)
        warm = await answer(head, first)
        assert warm[0].cached > first.images[0].positions[-1] and seer.encoder.count == 18
        assert torch.equal(logprobs(warm), logprobs(cold))
        spelled = await answer(head, replace(first, images=(), image_files=()))
        assert spelled[0].cached == 0


async def test_more_answers_than_there_are_pages_or_kept_tiles_for_are_those_of_each_alone(tiled):
    seer = Seer(tiled)
    jobs = [seer.job(picture(90, 20, seed), "Hm?", count=70) for seed in range(6)]
    async with seer.ring() as head:
        alone = [[token.id for token in await answer(head, job)] for job in jobs]
    seer.encoder.count = 0
    async with seer.ring(pages=26) as head:
        crowded = await asyncio.gather(*(answer(head, job) for job in jobs))
    assert [[token.id for token in tokens] for tokens in crowded] == alone
    assert seer.encoder.count > sum(job.images[0].tiles for job in jobs)  # some were preempted


async def test_an_image_that_fails_or_does_not_fit_its_job_ends_only_its_own_answer(tiled):
    seer = Seer(tiled)
    good = seer.job(WIDE, QUESTION)
    (image,) = good.images
    async with seer.ring() as head:
        with pytest.raises(RequestError, match="encoding image 1 of the request failed"):
            await answer(head, replace(good, image_files=(ImageFile(image.digest, b"junk"),)))
        for wrong in (
            replace(image, tiles=5),
            replace(image, digest=""),
            replace(image, positions=(999,), tiles=1),
        ):
            with pytest.raises(InvalidRequest, match="job's images"):
                await answer(head, replace(good, images=(wrong,)))
        assert len(await answer(head, good)) == TOKENS


async def test_a_model_in_fewer_bits_is_close(tiled):
    _, logits = Reference("idefics3", tiled).greedy([WIDE, "Hm?"], 1)
    seer = Seer(tiled, precision=Precision.BF16)
    async with seer.ring() as head:
        tokens = await answer(head, seer.job(WIDE, "Hm?", count=1))
    torch.testing.assert_close(logprobs(tokens), logits.log_softmax(-1), atol=0.1, rtol=0)
