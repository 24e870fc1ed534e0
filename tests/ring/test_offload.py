"""Mixtures of experts on real daemons that have too little memory for them."""

from dataclasses import replace

import torch
from transformers import AutoModelForSeq2SeqLM

from cluster.models.repository import ModelRepository
from engines.batch import pages_for
from tests.engines.hf.support import save_random, tiny_config
from tests.support.cluster import ringlet
from tests.support.families import family_model
from tests.support.models import END, VOCAB, greedy, reference, text_of, write_tokenizer
from tests.support.records import describe

CONTEXT = 128
PROMPT = list(b"A prompt whose tokens choose more experts than fit.")


def memory_flags(folder, share):
    """For one node to hold that share of the experts."""
    model = replace(describe(ModelRepository(folder.parent / "library"), str(folder)), precision="f32")
    cost = model.cost("core")
    layer = cost.layer - (1 - share) * cost.experts + pages_for(CONTEXT) * cost.page
    return "--memory", f"{int(cost.head + cost.working + model.layers * layer) // 1024}K"


def test_an_offloaded_switch_model_gives_transformers_tokens(cluster, tmp_path):
    settings = {"num_experts": 8, "expert_capacity": 64, "eos_token_id": END}
    folder = save_random(
        tiny_config("switch_transformers", vocab_size=VOCAB, **settings), tmp_path / "switch"
    )
    write_tokenizer(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    model.decoder.final_layer_norm.weight.normal_(std=3)  # or tied embeddings would repeat one token
    model.save_pretrained(folder)
    output = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=24, eos_token_id=None)
    expected = output[0, 1:].tolist()
    assert len(set(expected)) > 2

    node = cluster.start("a", "--model", f"{folder}:f32", "--context", CONTEXT, *memory_flags(folder, 0.25))
    deployment = node.wait_ready(1)
    assert (deployment["engine"], deployment["offloaded"]) == ("transformers", True)
    reply = node.complete(PROMPT, 24, logprobs=0)
    assert reply.choices[0].text == text_of(expected)
    scores = model(torch.tensor([PROMPT]), decoder_input_ids=output[:, :-1]).logits[0].log_softmax(dim=1)
    given = torch.tensor(reply.choices[0].logprobs.token_logprobs)
    torch.testing.assert_close(given, scores.max(dim=1).values, atol=1e-3, rtol=0)
    assert 0 < node.wait(lambda: node.deployment()["hit_rate"], "a hit rate") < 1


def test_a_mixture_is_offloaded_on_a_ring_until_enough_memory_joins(cluster, tmp_path):
    folder = family_model(tmp_path / "mixture", "mixtral", num_local_experts=32)
    expected = text_of(greedy(reference(folder), PROMPT, 16))
    little = memory_flags(folder, 0.2)

    first = cluster.start("a", *little)
    body = {"model": str(folder), "context": CONTEXT, "dry_run": True}
    options = {option["precision"]: option for option in first.call("/cluster/load", body)[1]["options"]}
    assert (options["f32"]["offloaded"], options["q4"]["offloaded"]) == (True, False)
    loaded = ringlet("load", f"{folder}:f32", "--context", CONTEXT, "--url", first.url)
    assert "experts on disk since nothing else fits" in loaded.stdout
    assert first.deployment()["stages"][0]["memory"] == options["f32"]["memory"]
    assert first.complete(PROMPT, 16).choices[0].text == expected

    second = cluster.start("b", *little, join="a")
    assert all(stage["expert_cache"] for stage in second.wait_ready(2)["stages"])
    assert second.complete(PROMPT, 16).choices[0].text == expected
    second.wait(lambda: all(stage["hit_rate"] for stage in second.deployment()["stages"]), "hit rates")

    third = cluster.start("c", "--memory", "200M", join="a")
    third.wait(
        lambda: (d := third.deployment())["state"] == "ready" and not d["offloaded"], "a resident plan"
    )
    assert third.complete(PROMPT, 16).choices[0].text == expected
