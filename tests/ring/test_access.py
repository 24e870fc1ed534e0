"""Named tokens and HTTPS, on real daemons."""

import contextlib
import json
import ssl

import httpx
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from cluster.api.guests import GUEST_ROUTES
from cluster.cli.main import app
from tests.support.certificates import self_signed
from tests.support.cluster import Cluster
from tests.support.dialects import USER

ASK = {"model": "tiny", "prompt": "Once", "max_tokens": 5, "ignore_eos": True}
MANAGING = {
    "/api/pull",
    "/api/copy",
    "/api/delete",
    "/cluster/load",
    "/cluster/unload",
    "/cluster/drain",
    "/cluster/resume",
    "/cluster/remove",
    "/cluster/search",
    "/cluster/adapters",
    "/cluster/adapters/load",
    "/cluster/adapters/unload",
    "/cluster/tokens",
    "/cluster/tokens/add",
    "/cluster/tokens/revoke",
    "/metrics",
}


def command(node, *words, **variables):
    result = CliRunner().invoke(app, [*words, "--url", node.url], env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def add(node, name, *flags):
    """The headers of a new token."""
    (token,) = command(node, "token", "add", name, *flags).stdout.splitlines()
    return {"Authorization": f"Bearer {token}"}


def raw(node, method, path, headers=None):
    with contextlib.closing(node.connect()) as connection:
        connection.request(method, path, None if method == "GET" else "{}", headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def state(node):
    return node.call("/cluster/models")[1]["models"][0]["state"]


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("access")) as cluster:
        yield cluster.ring(f"{tiny}:f32", 2)


@pytest.fixture(scope="module")
def guest(pair):
    return add(pair[0], "guest")


def test_a_guest_is_refused_on_every_route_but_those_listed_for_it(pair, guest):
    node = pair[1]
    paths = node.call("/openapi.json")[1]["paths"]
    table = {(method.upper(), path) for path, operations in paths.items() for method in operations}
    statuses = {(method, path): raw(node, method, path, guest)[0] for method, path in table}
    refused = {route for route, status in statuses.items() if status == 403}
    assert table - refused == {(method, path) for method, listed in GUEST_ROUTES.items() for path in listed}
    assert {path for _, path in refused} >= MANAGING
    assert 401 not in statuses.values()


def test_a_guest_cant_unload_by_keep_alive_or_load_by_a_name(pair, guest, long_winded):
    node = pair[1]
    short = {"model": "tiny", "stream": False, "options": {"num_predict": 2, "num_ctx": 64}}
    before = node.deployment()["plan"]
    for path, fields in [
        ("/api/chat", {}),
        ("/api/chat", {"messages": [USER]}),
        ("/api/generate", {}),
        ("/api/generate", {"prompt": "hi"}),
        ("/api/embed", {"input": "hi"}),
        ("/api/embeddings", {"prompt": "hi"}),
    ]:
        for zero in (0, "0s"):
            assert node.call(path, short | fields | {"keep_alive": zero}, guest)[0] == 403
    for fields in ({}, {"prompt": "hi"}):
        assert node.call("/api/generate", short | fields | {"keep_alive": "1ms"}, guest)[0] == 200
    assert node.call("/api/ps")[1]["models"][0]["expires_at"].startswith("2200")
    for name in (str(long_winded), "org/repo", "tiny:q4"):
        assert node.call("/v1/completions", ASK | {"model": name}, guest)[0] == 404
        assert node.call("/api/generate", {"model": name}, guest)[0] == 404
    assert node.deployment()["plan"] == before


def test_a_guest_sees_no_folder_and_no_address(pair, guest, tiny):
    node = pair[1]

    def seen(headers):
        return json.dumps(
            [node.call(f"/cluster/{page}", None, headers) for page in ("status", "models", "events")]
        )

    for private in (json.dumps(str(tiny)), node.peer_address):
        assert private in seen({})
        assert private not in seen(guest)
    token = guest["Authorization"].removeprefix("Bearer ")
    assert "tiny" in command(node, "status", "--api-key", token).stdout


def test_usage_is_counted_for_each_name_and_the_name_stays_text(pair):
    name = '[red]Zoë "\\" {x}'
    headers = add(pair[0], name)
    usages = [node.call("/v1/completions", ASK, headers)[1]["usage"] for node in pair]
    families = text_string_to_metric_families(raw(pair[0], "GET", "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    assert {sample.name: sample.value for sample in samples if sample.labels == {"token": name}} == {
        "ringlet_caller_requests_total": 1,
        "ringlet_caller_prompt_tokens_total": usages[0]["prompt_tokens"],
        "ringlet_caller_completion_tokens_total": 5,
    }

    def totals():
        listed = json.loads(command(pair[0], "token", "list", "--json").stdout)["tokens"]
        return [(each["requests"], each["completion_tokens"]) for each in listed if each["name"] == name]

    pair[0].wait(lambda: totals() == [(2, 10)], "both nodes' usage")
    assert name in command(pair[0], "token", "list", COLUMNS="200").stdout
    for bad in (name, "", " a", "a\nb", "\x1b[2J", "x" * 65):
        assert pair[0].call("/cluster/tokens/add", {"name": bad})[0] == 400
    assert pair[0].call("/cluster/tokens/revoke", {"name": "nobody"})[0] == 404


def test_an_admins_token_manages_and_can_revoke_itself(pair):
    admin = add(pair[0], "admin", "--admin")
    assert pair[1].call("/cluster/tokens/add", {"name": "friend"}, admin)[0] == 200
    revoked = pair[1].call("/cluster/tokens/revoke", {"name": "admin"}, admin)
    assert revoked == (200, {"name": "admin", "warnings": []})
    assert [node.call("/cluster/tokens", None, admin)[0] for node in pair] == [401, 401]


def test_a_guest_wakes_a_model_that_idled_but_not_one_that_an_admin_unloaded(pair, guest):
    owners, guests = pair
    assert owners.call("/api/generate", {"model": "tiny", "keep_alive": 1})[0] == 200
    guests.wait(lambda: state(guests) == "unloaded", "the model to idle")
    assert guests.call("/v1/completions", ASK, guest)[0] == 200
    assert guests.call("/cluster/unload", {"model": "tiny"})[0] == 200
    guests.wait(lambda: state(guests) == "unloaded", "the model to be unloaded")
    assert guests.call("/v1/completions", ASK, guest)[1]["error"]["code"] == "admin_required"
    assert guests.call("/api/generate", {"model": "tiny"}, guest)[0] == 403
    assert guests.call("/tokenize", {"content": "hi"}, guest)[0] == 403
    assert state(guests) == "unloaded"
    assert guests.call("/v1/completions", ASK)[0] == 200
    for node in pair:
        node.wait_ready(2)


def test_a_revocation_reaches_every_node_and_one_that_was_away_cant_undo_it(cluster):
    def statuses(headers, *names):
        return [cluster[name].call("/v1/models", None, headers)[0] for name in names]

    a = cluster.start("a")
    for name in "bc":
        cluster.start(name, join="a")
    a.wait(lambda: a.alive() == ["a", "b", "c"], "three nodes")
    assert not list(cluster.folder.glob("*/tokens/*"))
    ann = add(a, "ann")
    bob = add(a, "bob")
    assert statuses(ann, *"abc") == [200] * 3
    stored = cluster["c"].home / "tokens/0.json"
    a.wait(lambda: stored.exists() and "bob" in stored.read_text(), "node c to store the tokens")
    assert "rlt-" not in stored.read_text()
    cluster["c"].stop()
    a.wait(lambda: a.alive() == ["a", "b"], "the loss of node c")

    assert "Node c has not heard" in command(a, "token", "revoke", "ann").stderr
    assert statuses(ann, *"ab") == [401] * 2
    for name in "ab":
        cluster[name].stop()
    c = cluster.start("c")
    assert statuses(ann, "c") == [200]
    cluster.start("a", join="c")
    c.wait(lambda: statuses(ann, "c") == [401], "node c to hear of the revocation")
    assert statuses(ann, *"ac") == [401] * 2
    assert statuses(bob, *"ac") == [200] * 2
    assert all("rlt-" not in node.log for node in cluster.nodes.values())


def test_official_clients_and_the_commands_talk_over_https(cluster, tiny, tmp_path):
    files = self_signed(tmp_path / "tls")
    node = cluster.start(
        "a",
        *("--model", f"{tiny}:f32", "--tls-cert", files["tls_cert"], "--tls-key", files["tls_key"]),
        *("--api-key", "first", "--api-key", "second", "--allow-network", "127.0.0.0/8"),
    )
    assert node.url.startswith("https://127.0.0.1:")
    added = command(node, "token", "add", "ann", "--api-key", "second", SSL_CERT_FILE=str(files["tls_cert"]))
    trust = ssl.create_default_context(cafile=files["tls_cert"])
    http = openai.DefaultHttpxClient(verify=trust)
    with openai.OpenAI(base_url=f"{node.url}/v1", api_key=added.stdout.strip(), http_client=http) as client:
        chunks = list(
            client.chat.completions.create(model="tiny", messages=[USER], max_tokens=5, stream=True)
        )
    assert chunks[-1].choices[0].finish_reason

    tokenless = ollama.Client(node.url, verify=trust)
    assert tokenless.generate("tiny", "Once", options={"num_predict": 3}).done
    with pytest.raises(ollama.ResponseError, match="a guest can't"):
        tokenless.delete("tiny")
    assert (
        httpx.get(f"{node.url}/cluster/status", headers={"Origin": node.url}, verify=trust).status_code == 200
    )
