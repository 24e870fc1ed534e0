"""How often the router picks the right one of three experts, and how long it takes. The prompts are model-labelled.

Two nodes on a core each take turns as the entry, so half of the prompts cross a link to the sentence model.
The adapters are untrained: their weights play no part in routing.
"""

import argparse
import contextlib
import json
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.common import CORES, processor, ring
from benchmarks.routing_prompts import EXAMPLES, PROMPTS
from cluster.cli.client import Client, Json

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASTED = "Here is what I have been reading this week, for context. " * 20
CHAT = "/v1/chat/completions"


def write_experts(folder: Path, examples: int) -> Path:
    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), config).save_pretrained(folder / "adapter")
    experts = {name: {"adapter": "adapter", "examples": texts[:examples]} for name, texts in EXAMPLES.items()}
    (path := folder / "experts.json").write_text(json.dumps(experts))
    return path


def chat(text: str, tokens: int = 1) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "ignore_eos": True}


@contextlib.contextmanager
def streaming(client: Client) -> Iterator[None]:
    """Keeps the base model decoding, on the threads that the sentence model shares."""
    done = threading.Event()

    def stream() -> None:
        while not done.is_set():
            client.post(CHAT, chat("Tell me a story.", 200) | {"experts": []})

    (thread := threading.Thread(target=stream)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def report(title: str, clients: list[Client], cases: list[tuple[str, str]]) -> list[str]:
    """Gives the mistakes."""
    replies = [clients[i % len(clients)].post(CHAT, chat(text)) for i, (text, _) in enumerate(cases)]
    times = [1000 * reply["routing_duration"] for reply in replies]
    wrong = [
        f"{text[-80:]!r} went to {reply['expert'][0][0]}, not {label}"
        for (text, label), reply in zip(cases, replies, strict=True)
        if reply["expert"][0][0] != label
    ]
    right = f"{len(cases) - len(wrong)} of {len(cases)}"
    print(f"| {title} | {right} | {median(times):.1f} | {max(times):.1f} |", flush=True)
    return wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=20, help="prompts for each expert")
    parser.add_argument("--examples", type=int, default=28, help="examples that each expert is given")
    arguments = parser.parse_args()
    cases = [(text, label) for label, texts in PROMPTS.items() for text in texts[: arguments.each]]
    with tempfile.TemporaryDirectory() as folder:
        flags = "--experts", str(write_experts(Path(folder), arguments.examples))
        with ring(BASE, [CORES[:1], CORES[-1:]], ["2G", "2G"], *flags, homes=Path(folder)) as nodes:
            for node in nodes:
                node.wait(lambda node=node: "Routing among" in node.log, "the examples' vectors", 600)
            clients = [Client(node.url) for node in nodes]
            print(f"{processor()}\n\n| Case | Right | Median ms | Slowest ms |\n| --- | --- | --- | --- |")
            mistakes = report("Idle", clients, cases)
            with streaming(clients[0]):
                report("Beside a stream", clients, cases)
            report("After 1,140 characters of other text", clients, [(PASTED + t, name) for t, name in cases])
    print("", *mistakes, sep="\n")
