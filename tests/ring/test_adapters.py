"""Adapters on real daemons."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import adapted, random_adapter
from tests.support.cluster import Cluster
from tests.support.models import greedy, text_of

PROMPT = "Once upon a time, in a ring of two"


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        "code": random_adapter(tiny, root / "code", 1, r=16, lora_alpha=24),
        "poet": random_adapter(tiny, root / "poet", 2, r=4, use_rslora=True, rank_pattern={"v_proj": 9}),
    }


@pytest.fixture(scope="module")
def pair(tiny, folders, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair")) as cluster:
        flags = [text for name, folder in folders.items() for text in ("--adapter", f"{name}={folder}")]
        cluster.start("a", "--model", f"{tiny}:f32", "--memory", "1G", *flags)
        cluster.start("b", "--memory", "1G", join="a")
        yield cluster.ready(2, "a", "b")


def text(node, model, count=24, prompt=PROMPT):
    return node.complete(prompt, count, model=model).choices[0].text


def test_a_mixed_batch_gives_each_request_pefts_tokens(pair, tiny, folders):
    expected = {
        name: text_of(greedy(adapted(tiny, f), list(PROMPT.encode()), 24)) for name, f in folders.items()
    }
    expected["tiny"] = text(pair[0], "tiny")
    assert len(set(expected.values())) == 3
    names = [*expected] * 3
    with ThreadPoolExecutor(len(names)) as threads:
        texts = list(threads.map(text, pair * 5, names))
    assert texts == [expected[name] for name in names]
