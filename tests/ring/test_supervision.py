"""Real daemons whose chores fail, whose devices hang, and whose requests or files kill them."""

import os
import signal

import openai
import pytest

from tests.support.cluster import KEY, LOOPBACK, Node, patched


def warnings(node):
    return " ".join(warning for each in node.status()["nodes"] for warning in each["warnings"])


def text(node, prompt="Once", tokens=20):
    return node.complete(prompt, tokens).choices[0].text


def test_a_node_serves_while_a_chore_and_the_planner_fail(tiny, tmp_path):
    faults = tmp_path / "faults"
    flags = (*LOOPBACK, "--no-mdns", "--key", KEY, "--threads", "1", "--model", str(tiny))
    environment = patched("faults", "speed", FAULTS=str(faults), SPEED="1e10")
    with Node(tmp_path / "a", *flags, environment=environment) as node:  # its log may hold a traceback
        plan = node.wait_ready(1)["plan"]
        expected = text(node)
        faults.touch()
        node.wait(lambda: "Too many open files" in warnings(node), "the chore's warning")
        node.wait(lambda: "The planner failed on tiny" in warnings(node), "the planner's warning")
        assert text(node) == expected
        faults.unlink()
        node.wait(lambda: "failed" not in warnings(node), "the warnings to go")
        assert node.deployment()["plan"] == plan
        assert node.log.count("The planner failed on tiny") == node.log.count("Too many open files") == 1


def test_a_device_that_hangs_is_left_out_until_it_responds(cluster, tiny, tmp_path):
    hang = tmp_path / "hang"
    a = cluster.start("a", "--model", tiny, "--memory", "1G")
    environment = patched("hang", "impatience", HANG=str(hang))
    b = cluster.start("b", "--memory", "1G", join="a", environment=environment)
    a.wait_ready(2)
    expected = text(a)

    hang.touch()
    assert text(a) == expected
    assert "cpu hangs" in warnings(a) and "cpu hangs" in b.log
    assert "cpu hangs" in a.deployment()["left_out"][0]["reason"]
    hang.unlink()
    a.wait_ready(2)
    assert "hangs" not in warnings(a) and text(a) == expected

    a.stop()
    b.wait_ready(1)
    hang.touch()
    with pytest.raises(openai.InternalServerError, match="cpu hangs"):
        text(b)
    b.process.terminate()
    assert b.process.wait(60) == 0


def test_a_request_that_kills_its_stage_is_refused_after_the_second_time(cluster, long_winded):
    entry = cluster.start("e", "--model", long_winded, "--context", 4096, "--memory", "1M")
    environment = patched("killer", "leisure")
    stages = [cluster.start(name, "--memory", "1G", join="e", environment=environment) for name in "abc"]
    entry.wait_ready(3)
    bystander = entry.complete("Once", 600, stream=True)
    heard = next(bystander).choices[0].text

    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match="took down a stage of long each of the 2 times"):
            text(entry, "~~~~~~~~")
    heard += "".join(chunk.choices[0].text for chunk in bystander)
    assert heard == text(entry, tokens=600)
    assert len([node for node in stages if node.process.poll() is None]) == 1


def test_a_truncated_part_is_explained_and_the_next_start_mends_it(cluster, tiny):
    node = cluster.start("a", "--model", f"{tiny}:q4")
    node.wait_ready(1)
    expected = text(node)
    os.truncate(next(node.home.rglob("layer-1.safetensors")), 0)
    with pytest.raises(openai.APIConnectionError):
        text(node)
    assert node.process.wait(60) == -signal.SIGBUS
    assert "Fatal Python error: Bus error" in node.log and "a file of weights there was truncated" in node.log

    node = cluster.start("a", "--model", f"{tiny}:q4")
    node.wait_ready(1)
    assert text(node) == expected and "layer-1.safetensors was damaged" in node.log
