"""Adapters on real daemons."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.support.adapters import adapted, edit_config, one_thread, random_adapter  # noqa: F401
from tests.support.cluster import Cluster, ringlet
from tests.support.hub import REPO, Hub
from tests.support.models import greedy, reference, text_of

PROMPT = "Once upon a time, in a ring of two"
TOKENS = list(PROMPT.encode())


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        "code": random_adapter(tiny, root / "code", 1, r=16, lora_alpha=24),
        "poète": random_adapter(tiny, root / "poète", 2, r=4, use_rslora=True, rank_pattern={"v_proj": 9}),
    }


@pytest.fixture(scope="module")
def hub(tiny, tmp_path_factory):
    with Hub(
        random_adapter(
            tiny, tmp_path_factory.mktemp("hub"), 3, layers_to_transform=[3], target_modules=["up_proj"]
        )
    ) as hub:
        yield hub


@pytest.fixture(scope="module")
def pair(tiny, folders, hub, tmp_path_factory):
    """Node b names an adapter and no model, so it belongs to the cluster's."""
    root = tmp_path_factory.mktemp("pair")
    with Cluster(root) as cluster:
        code, poet = (
            ("--adapter", f"{name}={folder}", "--memory", "64M") for name, folder in folders.items()
        )
        cluster.start("a", "--model", f"{tiny}:f32", *code, environment=hub.environment(root / "hub-a"))
        cluster.start("b", *poet, join="a", environment=hub.environment(root / "hub-b"))
        nodes = cluster.ready(2, "a", "b")
        for node in nodes:
            node.wait(lambda node=node: listed(node).keys() == folders.keys(), "both adapters")
        yield nodes


def text(node, model, count=24):
    return node.complete(PROMPT, count, model=model).choices[0].text


def text_by(model, count=24):
    return text_of(greedy(model, TOKENS, count))


def listed(node):
    return {adapter["name"]: adapter for adapter in node.call("/cluster/adapters")[1]["adapters"]}


def load(node, name, source):
    return node.call("/cluster/adapters/load", {"name": name, "source": str(source)})


def stored(node):
    return {folder.name for folder in (node.home / "cache/adapters-1").iterdir()}


def used(node):
    return sum(device["memory_used"] for each in node.status()["nodes"] for device in each["devices"])


@pytest.mark.parametrize("names", [["code"], ["poète"], ["code", "poète"]])
def test_logprobs_on_two_nodes_are_pefts_for_one_adapter_and_for_its_cat_merge(pair, tiny, folders, names):
    body = {
        "prompt": TOKENS,
        "max_tokens": 0,
        "echo": True,
        "logprobs": 5,
        "experts": names,
        "top_experts": 2,
    }
    _, reply = pair[1].call("/v1/completions", body)
    assert dict(reply["expert"]) == dict.fromkeys(names, 1 / len(names))
    model = adapted(tiny, *map(folders.get, names), weights=[0.5, 0.5])
    expected = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(1)
    ours = reply["choices"][0]["logprobs"]
    assert ours["token_logprobs"][1:] == pytest.approx(
        expected[range(len(expected)), TOKENS[1:]].tolist(), abs=1e-3
    )
    assert [max(top.values()) for top in ours["top_logprobs"][1:]] == pytest.approx(
        expected.amax(1).tolist(), abs=1e-3
    )


def test_a_mixed_batch_gives_each_request_its_solo_tokens_which_are_pefts(pair, tiny, folders):
    expected = {name: text_by(adapted(tiny, folder), 60) for name, folder in folders.items()}
    expected["tiny"] = text_by(reference(tiny), 60)
    assert len(set(expected.values())) == 3
    assert {name: text(pair[0], name, 60) for name in expected} == expected  # on each other's cached prompt
    names = [*expected] * 3
    with ThreadPoolExecutor(len(names)) as threads:
        assert list(threads.map(text, pair * 5, names, [60] * 9)) == [expected[name] for name in names]


def test_the_commands_load_replace_list_and_unload(pair, tiny, folders, tmp_path):
    a, b = pair
    folder, before = random_adapter(tiny, tmp_path / "new", 4), used(a)
    assert (
        ringlet("adapters", "load", "[b]new", folder, "--url", a.url).stdout == "[b]new is ready on tiny.\n"
    )
    first = listed(b)["[b]new"]
    assert (first["state"], first["copies"]) == ("ready", 2)
    assert text(b, "[b]new") == text_by(adapted(tiny, folder))
    assert used(a) > before
    assert "[b]new" in ringlet("adapters", "list", "--url", b.url).stdout

    assert load(b, "[b]new", random_adapter(tiny, folder, 5))[0] == 200  # trained further, in the same folder
    assert text(a, "[b]new") == text_by(adapted(tiny, folder))
    revisions = {first["revision"], listed(a)["[b]new"]["revision"]}

    assert ringlet("adapters", "unload", "[b]new", "--url", b.url).returncode == 0
    with pytest.raises(openai.NotFoundError):
        text(a, "[b]new")
    a.wait(lambda: used(a) == before and not revisions & (stored(a) | stored(b)), "its memory and disk")
    assert (folder / "adapter_model.safetensors").is_file()


def test_streams_flow_during_a_download_and_only_one_node_asks_the_hub(pair, tiny, hub):
    (a, b), asked, go = pair, threading.Event(), threading.Event()
    hub.fault = lambda name, start: asked.set() or (go.wait(60) and None)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(load, a, "remote", REPO)
        try:
            assert asked.wait(60) and text(a, "code") == text(b, "code") and not loading.done()
        finally:
            go.set()
        assert loading.result()[1]["state"] == "ready"
    assert text(b, "remote") == text_by(adapted(tiny, hub.folder))
    assert hub.weight_bytes() == (hub.folder / "adapter_model.safetensors").stat().st_size


def test_a_refused_adapter_leaves_its_name_as_it_was(pair, tiny, folders, tmp_path):
    a, expected = pair[0], text(pair[0], "code")
    copy = shutil.copytree(folders["poète"], tmp_path / "copy")
    huge = random_adapter(tiny, tmp_path / "huge", r=8192)
    for name, source, status, message in [
        ("code", edit_config(shutil.copytree(copy, tmp_path / "dora"), use_dora=True), 400, "use_dora"),
        (
            "code",
            edit_config(copy, base_model_name_or_path="org/other"),
            400,
            "trained on org/other, not tiny",
        ),
        ("code", tmp_path / "absent", 400, "no such folder"),
        ("code", tiny, 400, "no adapter_config.json"),
        ("code", huge, 503, "over the budget of cpu"),
        ("tiny", folders["code"], 400, "needs another name"),
        ("a\nb", folders["code"], 400, "printable"),
    ]:
        got, reply = load(a, name, source)
        assert (got, message in reply["error"]["message"]) == (status, True), reply
    assert text(a, "code") == expected
    assert a.call("/cluster/adapters/unload", {"name": "absent"})[0] == 404


class Answer:
    """One that never ends by itself."""

    def __init__(self, node, model):
        self.text, self._done = "", threading.Event()
        self._reader = ThreadPoolExecutor().submit(
            self._read, node.complete(PROMPT, 100_000, model=model, stream=True)
        )

    def _read(self, stream):
        with stream:
            while not self._done.is_set():
                self.text += next(stream).choices[0].text

    def goes_on(self, node):
        length = len(self.text) + 100
        node.wait(lambda: (self._reader.done() and self._reader.result()) or len(self.text) > length, "text")

    def end(self):
        self._done.set()
        self._reader.result()
        return self.text


def test_answers_outlive_an_unload_and_the_only_node_with_the_folder_and_adapters_a_restart(
    cluster, long_winded, tmp_path
):
    folder = random_adapter(long_winded, tmp_path / "kept", 1)
    (experts := tmp_path / "experts.json").write_text(
        json.dumps({"kept": {"adapter": "kept", "patterns": ["^Once"]}})
    )
    flags = ["--experts", experts, "--adapter", f"brief={random_adapter(long_winded, tmp_path / 'brief', 2)}"]
    a = cluster.start("a", "--model", long_winded, "--context", 100_100, *flags)
    assert a.url
    shutil.rmtree(folder)
    b = cluster.start("b", join="a")
    b.wait_covered(2)
    b.wait(lambda: [each["copies"] for each in listed(b).values()] == [2, 2], "the copies")

    answers = {name: Answer(b, name) for name in ("kept", "brief")}
    assert b.call("/cluster/adapters/unload", {"name": "brief"})[0] == 200
    (tmp_path / "brief").rename(tmp_path / "moved")
    answers["brief"].goes_on(b)
    a.process.kill()
    b.wait_ready(1)
    for answer in answers.values():
        answer.goes_on(b)
    texts = {name: answer.end() for name, answer in answers.items()}

    b.stop()
    b = cluster.start("b")
    b.wait_ready(1)
    assert [(name, each["routed"]) for name, each in listed(b).items()] == [("kept", True)]
    assert listed(b)["kept"]["source"] == str(folder)
    assert load(b, "brief", tmp_path / "moved")[0] == 200
    for name, heard in texts.items():
        alone = ""
        with contextlib.closing(b.complete(PROMPT, 100_000, model=name, stream=True)) as chunks:
            while len(alone) < len(heard):
                alone += next(chunks).choices[0].text
        assert alone[: len(heard)] == heard
    assert texts["kept"][:50] != texts["brief"][:50]
