import json
import socket

import pytest
from rich.console import Console

from cluster.cli.doctor import diagnose
from cluster.cli.picture import draw
from cluster.peers.trust import Trust
from tests.support.cluster import KEY, Cluster, ringlet


def failure(*arguments, **variables):
    result = ringlet(*arguments, **variables)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def node(tiny, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cli")) as cluster:
        yield cluster.ring(tiny, 2, "--alias", "small/one=tiny")[1]


def test_status_shows_the_ring_and_never_imports_torch(node):
    result = ringlet("status", RINGLET_URL=node.url, PYTHONPROFILEIMPORTTIME="1")
    assert "tiny:q8  ready" in result.stdout and "b (this)" in result.stdout and "╭▶" in result.stdout
    assert " rich" in result.stderr and "torch" not in result.stderr and "grpc" not in result.stderr


def test_status_json_has_the_documented_fields(node):
    state = json.loads(ringlet("status", "--json", "--url", node.url).stdout)
    (deployment,) = state["deployments"]
    assert state["self"] == state["nodes"][1]["id"] and state["nodes"][1]["addresses"] == [node.peer_address]
    assert state["nodes"][0].keys() >= {"id", "name", "state", "version", "addresses", "devices"}
    assert (
        0 < state["nodes"][0]["devices"][0]["memory_used"] < state["nodes"][0]["devices"][0]["memory_budget"]
    )
    expected = {
        "model": "tiny",
        "precision": "q8",
        "engine": "native",
        "state": "ready",
        "layers": 4,
        "context": 512,
    }
    assert deployment.items() >= (expected | {"reason": "split by memory", "active_requests": 0}).items()
    assert deployment["stages"][0].keys() >= {"node", "node_id", "device", "start", "end"}
    node.wait(lambda: node.deployment()["covered"], "each node to fetch the other's layers")


def test_names_stay_text_in_the_terminal(node):
    state = node.status()
    name = state["nodes"][0]["name"] = state["nodes"][1]["links"][0]["node"] = "[red]x\x1b[2J"
    stage = state["deployments"][0]["stages"][0]
    stage["node"] = stage["members"][0]["node"] = name
    state["deployments"][0]["left_out"] = [{"node": name, "reason": "slow"}]
    console = Console(record=True, width=200)
    console.print(draw(state, events=[{"time": 1e9, "kind": "lost", "text": name}]))
    text = console.export_text()
    assert text.count(r"[red]x\x1b[2J") == 5 and "\x1b" not in text


def test_bench_reports_speeds_and_each_stage(node):
    arguments = ("bench", "--url", node.url, "--runs", 1, "--prompt-tokens", 100)
    result = json.loads(ringlet(*arguments, "--json", "--model", "small/one").stdout)
    assert result["model"] == "tiny" and len(result["stages"]) == 2
    for name in ("first_token", "decode", "prompt", "throughput"):
        assert result[name]["value"] > 0 and all(0 < share <= 1 for share in result[name]["busy"])
    assert "maximum context length" in failure(*arguments, "--prompt-tokens", 600)


def test_key_prints_the_stored_key_and_its_token(node):
    assert ringlet("key", "--home", node.home).stdout == f"{KEY}\n"
    assert ringlet("key", "--api", RINGLET_HOME=str(node.home)).stdout == f"{Trust(KEY).api_token}\n"


def test_status_with_no_node_says_how_to_start_one():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "ringlet serve" in failure("status", "--url", f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--key", "short"], "at least 16"),
        (["--memory", "lots"], "not a size"),
        (["--peer", "a:b"], "not an address"),
        (["--api-key", ""], "--api-key"),
        (["--threads", "0"], "--threads"),
        (["--model", "/no/such/folder"], "no such folder"),
    ],
)
def test_serve_refuses_a_wrong_flag(tmp_path, flags, message):
    assert message in failure("serve", "--host", "127.0.0.1", "--home", tmp_path, *flags)
    assert not (tmp_path / "key.json").exists()


@pytest.mark.parametrize(("taken", "free"), [("--port", "--peer-port"), ("--peer-port", "--port")])
def test_a_chosen_port_that_is_taken_is_an_error(node, tmp_path, taken, free):
    port = (node.url if taken == "--port" else node.peer_address).rpartition(":")[2]
    message = failure("serve", "--host", "127.0.0.1", "--home", tmp_path, taken, port, free, 0)
    assert f"can't listen on {taken} {port}" in message and not (tmp_path / "key.json").exists()


def test_the_demo_splits_a_model_and_answers(smol, tmp_path):
    result = ringlet("demo", "--home", tmp_path, "--model", smol)
    assert result.returncode == 0, result.stderr
    assert "light" in result.stdout and "╭▶" in result.stdout and "╰─" in result.stdout


def test_doctor_finds_nothing_wrong_with_a_healthy_cluster(node):
    result = ringlet("doctor", "--url", node.url)
    assert (result.returncode, result.stdout) == (0, "2 nodes: a, b\nNo problem found.\n")


def test_doctor_names_what_is_slow_or_short(node):
    state = node.status()
    first, second = state["nodes"]
    first["disk_free"], first["devices"][0]["kernels"], second["version"] = 1 << 20, "torch", "9.0"
    disk, kernels, versions = diagnose(state)
    assert "Node a has only 1.0 MiB of disk" in disk and "slow torch kernels" in kernels and "9.0" in versions


def test_doctor_without_a_node_still_looks_at_the_machine(tmp_path):
    (tmp_path / "nvidia-smi").touch(0o755)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        result = ringlet(
            "doctor", "--url", url, "--home", tmp_path, PATH=str(tmp_path), CUDA_VISIBLE_DEVICES=""
        )
    assert (
        result.returncode == 1
        and "ringlet serve" in result.stdout
        and "an NVIDIA GPU that torch" in result.stdout
        and 'CMAKE_ARGS="-DGGML_CUDA=ON" pip install' in result.stdout
    )
