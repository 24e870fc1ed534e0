"""The dashboard in Chromium, on several real nodes."""

import re

from playwright.sync_api import expect

from tests.support.models import scripted_llama

PHRASE = "Hey, <script>"  # the prompt ends in `>`, so the model says this for ever
NAME = "<script>alert(1)</script>"


def test_an_answer_goes_on_while_a_killed_node_leaves_the_ring(page, cluster, tmp_path):
    settings = {"num_hidden_layers": 6, "max_position_embeddings": 131072}
    model = scripted_llama(tmp_path / "parrot", f">{PHRASE}".encode(), **settings)
    entry = cluster.start("a", "--model", model, "--draft", "off", "--memory", "3G")
    doomed = cluster.start("b", "--memory", "3G", join="a")
    cluster.start("c", "--name", NAME, "--memory", "3G", join="a")
    stages = entry.wait_covered(3)["stages"]

    page.goto(entry.url)
    expect(page.locator("#ring .stage .name")).to_have_text([re.compile(f"^{s['node'][:4]}") for s in stages])
    expect(page.locator("#ring .layer:not(.pending)")).to_have_count(6)
    expect(page.locator("#ring .delay")).to_have_text([re.compile(r"^[\d.]+ ms$")] * 3)
    expect(page.locator(".node strong")).to_have_text([stage["node"] for stage in stages])
    expect(page.locator("#event-list")).to_contain_text(f"Node {NAME} joined")

    page.get_by_label("Message").fill(f"Say {NAME}")
    page.keyboard.press("Enter")
    answer, footer = page.locator(".answer .markdown"), page.locator(".answer footer")
    expect(page.locator(".question")).to_have_text(f"Say {NAME}")
    expect(answer).to_contain_text(PHRASE * 2)
    expect(footer).to_contain_text("tokens/s")
    expect(page.locator("#figures")).to_contain_text("1 active")
    expect(page.get_by_role("meter", name="Busy").first).not_to_have_attribute("aria-valuenow", "0")

    doomed.process.kill()
    expect(page.locator(".node.lost strong")).to_have_text("b")
    expect(page.locator("#ring .stage")).to_have_count(2)
    expect(page.locator("#event-list")).to_contain_text(
        re.compile("parrot recovered on 2 nodes.*Node b was lost")
    )
    so_far = len(answer.text_content())
    expect(answer).to_contain_text(re.compile(f"^.{{{so_far + 100}}}"))

    page.get_by_role("button", name="Stop").click()
    expect(footer).to_contain_text("stopped")
    text = answer.text_content()
    assert (PHRASE * len(text)).startswith(text)
    assert page.locator("body script").count() == page.locator(".answer .error:not(:empty)").count() == 0
    expect(page.locator("#figures")).to_contain_text("0 active")

    entry.stop()
    expect(page.locator("#connection")).to_have_text("offline")


def test_the_ring_shows_a_groups_shares_and_each_replica(page, cluster, tiny):
    a = cluster.start("a", "--memory", "1G")
    cluster.start("b", "--memory", "1G", join="a")
    a.wait(lambda: len(a.alive()) == 2, "both nodes")
    page.goto(a.url)

    assert a.call("/cluster/load", {"model": str(tiny), "split": "tensors"})[0] == 200
    expect(page.locator("#ring .stage .name")).to_have_text([re.compile(r"^[ab] \(50%\) \+ [ab] \(50%\)$")])
    expect(page.locator("#ring .member")).to_have_count(2)
    expect(page.locator(".node")).to_have_text(
        [re.compile("cpu, core.*50% of each layer, in a group of 2")] * 2
    )

    assert a.call("/cluster/load", {"model": "tiny", "split": "layers", "replicas": 2})[0] == 200
    expect(page.locator("#replicas button")).to_have_text(["Replica 0", "Replica 1"])
    for deployment in a.status()["deployments"]:
        name = deployment["stages"][0]["node"]
        page.get_by_role("button", name=f"Replica {deployment['replica']}").click()
        expect(page.locator("#ring .stage .name")).to_have_text([name])
        expect(page.locator(".node header").first).to_contain_text(
            f"{name}headreplica {deployment['replica']}"
        )
