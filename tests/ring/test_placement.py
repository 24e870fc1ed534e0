import re

from tests.support.cluster import patched, ringlet


def test_a_slow_node_is_left_out_a_faster_one_takes_over_and_the_slow_one_serves_last(cluster, tiny):
    """The devices claim speeds so low that real links cost nothing beside them. On torch they form no group."""

    def start(name, speed, *flags):
        environment = patched("speed", SPEED=str(speed))
        flags = ("--placement", "auto", "--memory", "1G", "--kernels", "torch", *flags)
        return cluster.start(name, *flags, join=name != "a" and "a", environment=environment)

    def reason(name):
        return {each["node"]: each["reason"] for each in a.deployment()["left_out"]}.get(name, "")

    a, slow = start("a", 1e5, "--model", tiny), start("slow", 2.5e4)
    a.wait(lambda: "4.0 times as long" in reason("slow"), "the slow node's reason")
    alone, text = a.wait_covered(1), slow.complete("Hello", 12).choices[0].text
    assert [stage["node"] for stage in alone["stages"]] == ["a"]
    assert 0 < a.deployment()["stages"][0]["token_ms"] < 10_000
    for node in a.status()["nodes"]:
        assert 0 < node["links"][0]["round_trip_ms"] < 4000

    _, dry = a.call("/cluster/load", {"model": "tiny", "dry_run": True})
    (option,) = (each for each in dry["options"] if each["precision"] == alone["precision"])
    assert option["predicted_tokens_per_second"] == alone["predicted_tokens_per_second"]
    table = ringlet("load", "tiny", "--dry-run", "--url", a.url, COLUMNS="200").stdout
    assert "Tokens/s" in table and f"{option['predicted_tokens_per_second']:.1f}" in table

    fast = start("fast", 2e5)
    a.wait(lambda: "has lasted 3 s" in reason("fast"), "the gain to be held")
    a.wait(lambda: [stage["node"] for stage in a.wait_covered(1)["stages"]] == ["fast"], "the move")

    a.stop(), fast.stop()
    assert slow.complete("Hello", 12).choices[0].text == text


def test_load_sets_a_draft_and_later_loads_keep_it_and_the_template(cluster, tiny, tmp_path):
    (template := tmp_path / "template").write_text("{{ messages[0].content }}")
    a = cluster.start("a", "--model", tiny, "--chat-template", template)
    a.wait_ready(1)

    def state():
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        prompt_tokens = a.call("/v1/chat/completions", body)[1]["usage"]["prompt_tokens"]
        return a.deployment()["draft"], a.deployment()["context"], prompt_tokens

    assert ringlet("load", "tiny", "--draft", tiny, "--context", 128, "--url", a.url).returncode == 0
    assert state() == ("tiny", 128, 2)
    for name, context in (("tiny", 96), (str(tiny), 64)):
        assert a.call("/cluster/load", {"model": name, "context": context})[0] == 200
        assert state() == ("tiny", context, 2)
    status, reply = a.call("/cluster/load", {"model": "tiny", "draft": str(tmp_path / "missing")})
    assert (status, reply["error"]["param"]) == (400, "draft") and state() == ("tiny", 64, 2)
    assert a.call("/cluster/load", {"model": "tiny", "draft": "off"})[1]["draft"] == "off"
    assert state() == ("off", 64, 2)


def test_a_join_and_a_loss_load_only_the_layers_that_moved(cluster, tiny):
    a = cluster.start("a", "--model", f"{tiny}:q8", "--memory", "1G")
    a.wait_ready(1)
    text = a.complete("Hello", 20).choices[0].text
    b = cluster.start("b", "--memory", "1G", join="a")
    a.wait_covered(2)
    assert a.complete("Hello", 20).choices[0].text == text
    b.stop()
    a.wait_ready(1)
    assert a.complete("Hello", 20).choices[0].text == text
    loads = re.findall(r"Loading layers (\S+) of .* \((\d+) already there", a.log)
    assert loads == [("0-3", "0"), ("0-1", "2"), ("0-3", "2")]
