"""Draft tokens never change an answer."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import Cluster, ringlet
from tests.support.models import SMOL, hub_folder, random_model, save, tiny_config, tiny_llama

SCHEMA = {"type": "array", "items": {"enum": ["alpha", "beta", "gamma"]}, "minItems": 9, "maxItems": 12}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.4, "seed": 1, "top_p": 0.9},
    {"temperature": 0, "frequency_penalty": 0.05, "repetition_penalty": 1.05},
    {
        "temperature": 0.5,
        "seed": 2,
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
    },
]


def answer(node, settings):
    messages = [{"role": "user", "content": "alpha, beta, gamma, " * 3}]
    status, reply = node.call(
        "/v1/chat/completions", {"messages": messages, "max_tokens": 120, "logprobs": True, **settings}
    )
    assert status == 200, reply
    return reply["choices"]


def redraft(nodes, draft):
    before = nodes[0].log.count(" is ready on ")
    assert ringlet("load", "tiny", "--draft", draft, "--url", nodes[1].url).returncode == 0
    nodes[0].wait(lambda: nodes[0].log.count(" is ready on ") > before, "a new plan")


def test_answers_and_logprobs_are_those_of_plain_decoding(tmp_path):
    model = random_model(tiny_config())
    model.lm_head.weight *= 5  # so that it is sure of itself, and soon repeats
    folder = save(model, tmp_path / "tiny")
    with Cluster(tmp_path) as cluster:
        cluster.start("a", "--model", f"{folder}:f32", "--draft", "off", "--memory", "2G")
        cluster.start("b", "--memory", "1500M", join="a")
        nodes = head, entry = cluster.ready(2, "a", "b")
        plain = [answer(entry, settings) for settings in SETTINGS]
        assert head.deployment()["guessed"] == 0 and len(json.loads(plain[3][0]["message"]["content"])) > 8
        long_prompt = list(range(100))
        entry.complete(long_prompt, 1)
        for draft in ("ngram", f"{shutil.copytree(folder, tmp_path / 'copy')}:q8"):
            redraft(nodes, draft)
            assert entry.complete(long_prompt, 1).usage.prompt_tokens_details.cached_tokens == 96
            head.wait(lambda: draft == "ngram" or "drafts for tiny" in head.log, "the draft")  # noqa: B023
            assert [answer(entry, settings) for settings in SETTINGS] == plain
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(answer, nodes * 2, SETTINGS)) == plain
            assert head.deployment()["accepted"] > 0
        assert all(node.log.count("(0 already there)") == 1 for node in nodes)
        assert list(head.home.glob("cache/*/copy"))
        redraft(nodes, "off")
        head.wait(lambda: not list(head.home.glob("cache/*/copy")), "the draft's deletion")


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    flags = ("--model", tiny_llama(tmp_path / "tiny"), "--draft", hub_folder(SMOL))
    result = ringlet("serve", "--host", "127.0.0.1", "--no-mdns", "--home", tmp_path / "home", *flags)
    assert result.returncode and "another vocabulary than tiny: token 17 is" in " ".join(
        result.stderr.split()
    )
