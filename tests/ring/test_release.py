"""This code against the last release: its home opens here, and its nodes share a ring with ours.

A daemon of the release starts an interpreter afresh, which takes seconds, so the tests share a few.
"""

import functools
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from engines.backends.core.ops import instruction_sets
from tests.support.adapters import random_adapter
from tests.support.cluster import Cluster
from tests.support.families import family_model
from tests.support.hub import REPO, Hub
from tests.support.models import TEMPLATE, tiny_llama
from tests.support.release import NoHistory, build_release

OTHER = {"old": "new", "new": "old"}
OFFLINE = {"HF_HUB_OFFLINE": "1"}

PROMPT = "Once upon a time, in a ring of two"
ANSWER_TOKENS = 50  # after the prompt, they fill KV pages 2 to 4 and begin page 5
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.9, "seed": 7}
FILTERS = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "logit_bias": {"101": 2}}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
SAMPLINGS = (GREEDY, SEEDED, SEEDED | FILTERS | PENALTIES)


def post(node, path, body):
    status, reply = node.call(path, body)
    assert status == 200, reply
    return reply


def completion(node, model, prompt=PROMPT, **fields):
    body = {"model": model, "prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
    return post(node, "/v1/completions", body | GREEDY | fields)


def text(node, model, prompt=PROMPT, **fields):
    return completion(node, model, prompt, **fields)["choices"][0]["text"]


def texts(node, model):
    """One answer for each way of sampling. No two are alike, so none can match by accident."""
    answers = [text(node, model, **sampling) for sampling in SAMPLINGS]
    assert len(set(answers)) == len(answers)
    return answers


def chat(node, model, **fields):
    """The answer, and the length of the prompt that the chat template made."""
    body = {"model": model, "messages": [{"role": "user", "content": PROMPT}], "max_tokens": ANSWER_TOKENS}
    reply = post(node, "/v1/chat/completions", body | SEEDED | fields)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def wait_for_model(node, model, stages):
    """The model's deployment, once the node sees it ready on that many stages."""

    def look():
        for found in node.status()["deployments"]:
            if (found["model"], found["state"], len(found["stages"])) == (model, "ready", stages):
                return found
        return None

    return node.wait(look, f"{model} on {stages} stages")


def wait_for_adapter(node, name):
    def look():
        adapters = node.call("/cluster/adapters")[1]["adapters"]
        return any((adapter["name"], adapter["state"]) == (name, "ready") for adapter in adapters)

    node.wait(look, f"the adapter {name}")


def test_a_commit_that_the_history_lacks_is_named(tmp_path):
    with pytest.raises(NoHistory, match="0123456789abcdef"):
        build_release(tmp_path, "0123456789abcdef")


@dataclass(frozen=True)
class UsedHome:
    """A home that the release made, and what the release said while it ran there."""

    folder: Path
    flags: tuple  # those that it was started with, naming the files where they are now
    node_id: str
    answers: dict


def home_flags(sources):
    model = ("--model", f"{REPO}:q4", "--chat-template", sources / "template.jinja")
    return *model, "--adapter", f"poet={sources / 'poet'}"


def home_answers(node):
    wait_for_model(node, REPO, 1)
    wait_for_adapter(node, "poet")
    return {model: (texts(node, model), chat(node, model)) for model in (REPO, "poet")}


def lasting_files(home):
    """Each file that no start should write again, with what a rewrite would change."""
    paths = [home / "key.json", *home.glob("identities/*.json"), *home.glob("cache/**/*")]
    paths = [path for path in paths if "kv-2" not in path.parts]
    return {
        path.relative_to(home).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns, path.stat().st_size)
        for path in paths
        if path.is_file()
    }


@pytest.fixture(scope="module")
def used_home(release, tiny, tmp_path_factory):
    """By the time a test has it, the hub is gone, and the adapter and the template have moved."""
    root = tmp_path_factory.mktemp("home")
    sources = root / "sources"
    preamble = "Answer in verse. " * 6
    random_adapter(tiny, sources / "poet", 1)
    (sources / "template.jinja").write_text(preamble + TEMPLATE)
    with Hub(tiny) as hub, Cluster(root) as cluster:
        environment = hub.environment(root / "hub")
        node = cluster.start(
            "old", *home_flags(sources), key=None, prefix=release.prefix, environment=environment
        )
        answers = home_answers(node)
        node_id = node.status()["self"]
    _, prompt_tokens = answers[REPO][1]
    assert prompt_tokens > len(preamble)
    assert answers[REPO] != answers["poet"]
    return UsedHome(node.home, home_flags(sources.rename(root / "moved")), node_id, answers)


@pytest.mark.parametrize("flags", ["no flags", "the same flags"])
def test_a_home_of_the_release_opens_offline_with_the_same_text_and_no_part_rewritten(
    used_home, flags, tmp_path
):
    home = shutil.copytree(used_home.folder, tmp_path / "new")
    before = lasting_files(home)
    parts = [name.split("/")[1] for name in before if name.endswith(".safetensors")]
    assert (parts.count("weights-1"), parts.count("adapters-1")) == (5, 4)
    with Cluster(tmp_path) as cluster:
        given = used_home.flags if flags == "the same flags" else ()
        environment = OFFLINE | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        node = cluster.start("new", *given, key=None, environment=environment)
        assert home_answers(node) == used_home.answers
        assert node.status()["self"] == used_home.node_id
    assert lasting_files(home) == before


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Serves a model of four dense layers of 7 MB, and then four mixtures of 1 MB."""
    folder = family_model(
        tmp_path_factory.mktemp("uneven"),
        "qwen3_moe",
        hidden_size=256,
        intermediate_size=2048,
        num_hidden_layers=8,
        mlp_only_layers=[0, 1, 2, 3],
    )
    with Hub(folder) as hub:
        yield hub


@pytest.fixture(scope="module")
def extras(tmp_path_factory):
    """For each node of a ring, a model and an adapter of it to load through that node."""
    root = tmp_path_factory.mktemp("extras")
    found = {}
    for seed, (name, precision) in enumerate([("old", "q4"), ("new", "q8")]):
        base = tiny_llama(root / f"{name}-model", seed)
        found[name] = f"{base}:{precision}", random_adapter(base, root / f"{name}-adapter", seed)
    return found


def load(node, source, adapter):
    """Loads a model and an adapter of it, and gives their API names."""
    model = post(node, "/cluster/load", {"model": source})["model"]
    post(node, "/cluster/adapters/load", {"name": adapter.name, "source": str(adapter), "model": model})
    return model, adapter.name


@pytest.fixture(scope="module")
def lone(release, hub, extras, tmp_path_factory):
    """One node of the release, with every model and adapter. Its text is the reference."""
    root = tmp_path_factory.mktemp("lone")
    with Cluster(root) as cluster:
        flags = ("--model", f"{REPO}:f32", "--memory", "256M")
        node = cluster.start("lone", *flags, prefix=release.prefix, environment=hub.environment(root / "hub"))
        wait_for_model(node, REPO, 1)
        for source, adapter in extras.values():
            load(node, source, adapter)
        yield node


@pytest.fixture(scope="module")
def expected(lone):
    """`expected(ask, ...)` is `ask(lone, ...)`, worked out once for all the rings."""
    return functools.cache(lambda ask, *arguments: ask(lone, *arguments))


def write_identity(home, node_id):
    (home / "identities").mkdir(parents=True)
    (home / "identities/0.json").write_text(json.dumps({"format": 1, "id": node_id}))


@dataclass(frozen=True)
class Roles:
    head: str
    coordinator: str


@pytest.fixture(
    scope="module",
    params=[Roles(head, coordinator) for head in OTHER for coordinator in OTHER],
    ids=lambda roles: f"{roles.head}_head-{roles.coordinator}_coordinator",
)
def roles(request):
    return request.param


@pytest.fixture(scope="module")
def ring(release, hub, roles, tmp_path_factory):
    """The nodes `old` and `new`. The head serves the uneven model alone, and then the other joins it.

    The joiner has no hub, so its files come from the head. It has no room for the whole model either, so
    it fetches only the layers that it expects to be given. The release expects fewer than a planner that
    sums real layers would give it, and the join must complete all the same.
    """
    root = tmp_path_factory.mktemp("ring")
    write_identity(root / roles.coordinator, "1" * 16)
    write_identity(root / OTHER[roles.coordinator], "2" * 16)
    prefixes = {"old": release.prefix, "new": ()}
    with Cluster(root) as cluster:

        def start(name, *flags, join=None, **variables):
            environment = hub.environment(root / f"hub-{name}", name) | variables
            return cluster.start(name, *flags, join=join, prefix=prefixes[name], environment=environment)

        wait_for_model(start(roles.head, "--model", f"{REPO}:f32", "--memory", "128M"), REPO, 1)
        start(OTHER[roles.head], "--memory", "40M", join=roles.head, **OFFLINE)
        for node in cluster.nodes.values():
            wait_for_model(node, REPO, 2)
        yield cluster.nodes


def test_named_tokens_hold_beside_a_node_of_the_release(ring):
    new = ring["new"]
    added = post(new, "/cluster/tokens/add", {"name": "guest"})
    assert added["warnings"] == ["Node old runs an older Ringlet, which knows no named tokens."]
    headers = {"x-api-key": added["token"]}
    body = {"model": REPO, "prompt": PROMPT, "max_tokens": 3}
    assert new.call("/v1/completions", body, headers)[0] == 200
    assert new.call("/cluster/unload", {"model": REPO}, headers)[0] == 403
    post(new, "/cluster/tokens/revoke", {"name": "guest"})
    assert new.call("/v1/completions", body, headers)[0] == 401
    assert ring["old"].alive() == ["new", "old"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's memory maps")
def test_each_node_runs_its_own_code_and_its_own_c_core(ring, release):
    def maps_the_release(node):
        mappings = psutil.Process(node.process.pid).memory_maps()
        return any(Path(mapping.path).is_relative_to(release.folder) for mapping in mappings)

    assert {name: maps_the_release(node) for name, node in ring.items()} == {"old": True, "new": False}
    kernels = {device["kernels"] for node in ring["new"].status()["nodes"] for device in node["devices"]}
    fastest = instruction_sets()[0]
    assert kernels == {fastest, "avx2" if fastest == "avx512bw" else fastest}  # the release has no avx512bw


def test_both_nodes_see_one_plan_and_no_problem(ring, roles):
    plans = set()
    for node in ring.values():
        deployment = wait_for_model(node, REPO, 2)
        status = node.status()
        assert [stage["node"] for stage in deployment["stages"]] == [roles.head, OTHER[roles.head]]
        assert min(status["nodes"], key=lambda each: each["id"])["name"] == roles.coordinator
        assert status["problems"] == []
        plans.add(deployment["plan"])
    assert len(plans) == 1


@pytest.mark.parametrize("entry", OTHER)
def test_either_entry_node_gives_the_text_of_a_lone_release(ring, expected, entry):
    assert texts(ring[entry], REPO) == expected(texts, REPO)


def colours(node):
    schema = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 2, "maxItems": 3}
    response_format = {"type": "json_schema", "json_schema": {"name": "colours", "schema": schema}}
    return chat(node, REPO, response_format=response_format)


def logprobs(node):
    """Those of the prompt's tokens after the first, and of a short answer's."""
    reply = completion(node, REPO, max_tokens=4, echo=True, logprobs=2)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize("entry", OTHER)
def test_a_schema_and_logprobs_pass_between_the_versions(ring, expected, entry):
    assert colours(ring[entry]) == expected(colours)
    assert logprobs(ring[entry]) == pytest.approx(expected(logprobs), abs=1e-4)


def streamed(node, number):
    """A higher number has a longer prompt and a longer answer. The longest prompts take several frames."""
    prompt = f"{number}: " + PROMPT * (1 + number)
    chunks = node.complete(prompt, 35 + 3 * number, temperature=0.9, model=REPO, seed=number, stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


def test_an_older_head_follows_a_constraint_and_never_passes_over_min_tokens(ring, roles):
    body = {"model": REPO, "prompt": "a", "guided_regex": "ab{2,9}c", "stop_token_ids": [ord("c")]}
    text = ring["new"].call("/v1/completions", body)[1]["choices"][0]["text"]
    assert text.rstrip("b") == "a"
    status, reply = ring["new"].call("/v1/completions", body | {"min_tokens": 10})
    if roles.head == "old":
        assert (status, reply["error"]["param"]) == (400, "min_tokens")
    else:
        assert reply["choices"][0]["text"] == "a" + "b" * 9


def test_concurrent_streams_through_both_nodes_each_give_their_own_text(ring, expected):
    entries = [ring["old"], ring["new"]] * 3
    numbers = range(len(entries))
    with ThreadPoolExecutor(len(entries)) as threads:
        answers = list(threads.map(streamed, entries, numbers))
    assert answers == [expected(streamed, number) for number in numbers]


@pytest.mark.parametrize("entry", OTHER)
def test_a_prompt_sent_through_one_node_is_a_cache_hit_through_the_other(ring, expected, entry):
    opening = f"Through {entry}: {PROMPT}".ljust(80, ".")
    first = completion(ring[entry], REPO, opening, max_tokens=1)
    second = completion(ring[OTHER[entry]], REPO, opening + PROMPT)
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)]
    assert cached == [0, len(opening)]
    assert second["choices"][0]["text"] == expected(text, REPO, opening + PROMPT)


@pytest.mark.parametrize("loader", OTHER)
def test_a_model_and_an_adapter_loaded_through_one_node_are_served_by_both(ring, expected, extras, loader):
    model, adapter = load(ring[loader], *extras[loader])
    assert expected(text, model) != expected(text, adapter)
    for node in ring.values():
        wait_for_model(node, model, 2)
        wait_for_adapter(node, adapter)
        assert text(node, model) == expected(text, model)
        assert text(node, adapter) == expected(text, adapter)
