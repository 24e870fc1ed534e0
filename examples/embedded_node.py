"""Runs a node inside this program, and asks it a question with the official client (`pip install openai`).

python examples/embedded_node.py "Why is the sky blue?"
"""

import argparse
import tempfile

from openai import OpenAI

import ringlet

parser = argparse.ArgumentParser(description="Ask a node that lives only as long as this program.")
parser.add_argument("question")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
arguments = parser.parse_args()

with (
    tempfile.TemporaryDirectory() as home,  # with a lasting home, the weights are fetched only once
    ringlet.Node(host="127.0.0.1", port=0, peer_port=0, no_mdns=True, home=home) as node,
):
    model = node.load(arguments.model)
    client = OpenAI(base_url=f"{node.url}/v1", api_key=node.api_key)
    messages = [{"role": "user", "content": arguments.question}]
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=100)
    print(reply.choices[0].message.content)
