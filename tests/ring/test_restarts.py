"""Real daemons that start again with other flags, files and variables."""

import shlex
import shutil
import socket
from pathlib import Path

from tests.support.cluster import ringlet
from tests.support.hub import REPO, REVISION
from tests.support.models import TEMPLATE, tiny_llama

ROOT = Path(__file__).parents[2]
NEW_KEY = "another key for the cluster"


def text(node, model=""):
    return node.complete("Once", 8, model=model).choices[0].text


def prompt_tokens(node):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    return node.call("/v1/chat/completions", body)[1]["usage"]["prompt_tokens"]


def aliases(node):
    cards = node.call("/v1/models")[1]["data"]
    return {card["id"]: card["parent"] for card in cards if card.get("parent")}


def parts(node):
    return {path: path.stat().st_mtime_ns for path in node.home.rglob("*.safetensors")}


def test_copies_of_a_folder_are_one_model_and_a_restarts_flags_hold_on_both_nodes(cluster, tiny, tmp_path):
    copies = [shutil.copytree(tiny, tmp_path / f"{n}/tiny", copy_function=shutil.copy) for n in range(2)]
    (tmp_path / "template.jinja").write_text("1234567" + TEMPLATE)
    b = cluster.start("b", "--model", copies[0])
    flags = ("--chat-template", tmp_path / "template.jinja", "--alias", "old=tiny")
    a = cluster.start("a", "--model", copies[1], *flags, join="b")
    b.wait_covered(2)
    b.wait(lambda: aliases(b) == {"old": "tiny"}, "the alias")
    with_template = prompt_tokens(b)
    before = (text(b), parts(a), parts(b))
    a.stop()
    a = cluster.start("a", "--model", copies[1], "--alias", "new=tiny", join="b")
    for node in cluster.ready(2, "a", "b"):
        node.wait(lambda node=node: aliases(node) == {"new": "tiny"}, "the new alias")
        assert prompt_tokens(node) == with_template - 7
    assert (text(b), parts(a), parts(b)) == before


def test_a_model_outlasts_its_folder_and_the_key_and_the_banner_says_how_to_read_that(
    cluster, tiny, tmp_path
):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    (tmp_path / "secret").write_text("private {{ messages }}")
    (folder / "chat_template.jinja").symlink_to(tmp_path / "secret")
    node = cluster.start("a node", "--model", folder)
    before = text(node)
    status, shown = node.call("/api/show", {"model": "tiny"})
    assert status == 200 and "private" not in str(shown)
    node.stop()
    shutil.rmtree(folder)
    node = cluster.start("a node", key=NEW_KEY)
    assert text(node) == before
    command = node.log.partition("with the key that `")[2].partition("`")[0]
    assert ringlet(*shlex.split(command)[1:]).stdout == f"{NEW_KEY}\n"


def test_a_model_that_does_not_fit_is_not_the_default(cluster, tiny, tmp_path):
    big = tiny_llama(tmp_path / "big", max_position_embeddings=1 << 20)
    node = cluster.start("a", "--memory", "64M")
    assert node.call("/cluster/load", {"model": str(big), "context": 1 << 20})[0] == 503
    assert node.call("/cluster/load", {"model": str(tiny)})[0] == 200
    assert text(node) == text(node, "tiny")
    assert node.call("/cluster/models")[1]["models"][0]["model"] == "tiny"


def test_a_cached_model_serves_under_stray_variables(cluster, tiny, tmp_path):
    repo = tmp_path / "hub/models--test--tiny"
    shutil.copytree(tiny, repo / "snapshots" / REVISION)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(REVISION)
    absent = str(tmp_path / "absent/file")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{held.getsockname()[1]}"
        junk = (
            "HF_HUB_DOWNLOAD_TIMEOUT HF_HUB_ETAG_TIMEOUT HF_HUB_VERBOSITY OMP_NUM_THREADS MKL_NUM_THREADS "
            "MKL_THREADING_LAYER TORCH_LOGS PYTORCH_JIT GRPC_POLL_STRATEGY GRPC_SSL_CIPHER_SUITES GRPC_TRACE "
            "GRPC_DNS_RESOLVER PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION LC_ALL TERM TERMINAL_WIDTH TZ RINGLET_X"
        )
        paths = (
            "SSL_CERT_FILE SSL_CERT_DIR SSLKEYLOGFILE TORCH_LOGS_OUT TORCH_HOME PROMETHEUS_MULTIPROC_DIR "
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH XDG_CACHE_HOME XDG_DATA_HOME XDG_CONFIG_HOME HF_HOME TMPDIR"
        )
        variables = {
            **dict.fromkeys(junk.split(), "junk"),
            **dict.fromkeys(paths.split(), absent),
            **dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy", "HF_ENDPOINT"], f"http://{closed}"),
            "ALL_PROXY": f"socks://{closed}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "RINGLET_PEER_PORT": f"tcp://{closed}",
            "COLUMNS": "0",
            "PYTHONIOENCODING": "ascii",
        }
        # Under a prefix, the daemon imports its libraries afresh.
        node = cluster.start(
            "a", "--model", REPO, prefix=("env", f"PYTHONPATH={ROOT}"), environment=variables
        )
        node.wait_ready(1)
        assert node.complete("Once", 3).usage.completion_tokens == 3
        assert "ignoring HF_HUB_DOWNLOAD_TIMEOUT" in node.log
        for arguments in (["status", "--url", node.url], ["models", "--url", node.url], ["load", "--help"]):
            result = ringlet(*arguments, **variables)
            assert result.returncode == 0, result.stderr
            assert (REPO if "--url" in arguments else "--dry-run") in result.stdout
