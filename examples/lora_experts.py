"""Trains three tiny LoRA experts, serves them, and lets the router choose (`pip install peft openai`).

python examples/lora_experts.py my-experts

The questions and answers in lora_experts.json are model-written. A dozen of them teach a manner of answering,
not a subject. Each expert's questions are also its examples for the router.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from openai import OpenAI
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringlet

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSONS = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
PATTERNS = {"sql": [r"\bSQL\b"]}
EPOCHS = 3
QUESTIONS = [
    ("Which employees earn more than 4000?", {}),
    ("How do I make mashed potatoes?", {}),
    ("Write a poem about a river.", {}),
    ("In SQL, list the recipes that use garlic.", {}),
    ("Write a poem about baking a cake.", {"top_experts": 2}),
    ("How do I make mashed potatoes?", {"experts": []}),
]


def train(lessons: list[list[str]], folder: Path) -> float:
    """Gives the mean loss of the last epoch."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=7e-4)
    for epoch in range(EPOCHS):
        losses = []
        for question, answer in random.Random(epoch).sample(lessons, len(lessons)):
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            reply = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits
            loss = torch.nn.functional.cross_entropy(logits[0], torch.tensor(reply))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    model.save_pretrained(folder)
    return sum(losses) / len(losses)


def write_experts_file(path: Path) -> None:
    experts = {
        name: {
            "adapter": f"adapters/{name}",
            "examples": [question for question, _ in lessons],
            "patterns": PATTERNS.get(name, []),
            "sampling": {"temperature": 0},
        }
        for name, lessons in LESSONS.items()
    }
    path.write_text(json.dumps(experts, indent=2), "utf-8")


def ask(node: ringlet.Node) -> None:
    client = OpenAI(base_url=f"{node.url}/v1", api_key=node.api_key)
    for question, routing in QUESTIONS:
        reply = client.chat.completions.create(
            model=BASE, messages=[{"role": "user", "content": question}], max_tokens=48, extra_body=routing
        )
        chosen = [f"{name} {weight:.2f}" for name, weight in reply.model_extra.get("expert", [])]
        print(
            f"\n> {question}\n[{' + '.join(chosen) or 'the base model'}]\n{reply.choices[0].message.content}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train three LoRA experts, and serve them routed.")
    parser.add_argument("folder", type=Path, help="for the adapters; those that it has already are kept")
    folder = parser.parse_args().folder
    for name, lessons in LESSONS.items():
        if not (folder / "adapters" / name / "adapter_config.json").exists():
            print(f"Training {name}...", flush=True)
            print(f"Its loss fell to {train(lessons, folder / 'adapters' / name):.2f}.")
    write_experts_file(folder / "experts.json")
    private = {"home": folder / "home", "host": "127.0.0.1", "port": 0, "peer_port": 0, "no_mdns": True}
    with ringlet.Node(model=BASE, experts=folder / "experts.json", **private) as node:
        ask(node)
    print(f"\nTo serve them again: ringlet serve --model {BASE} --experts {folder / 'experts.json'}")
