"""Streams an answer from any node, with the official client (`pip install openai`).

python examples/openai_client.py "Why is the sky blue?"
"""

import argparse
import os

from openai import OpenAI

parser = argparse.ArgumentParser(description="Ask a Ringlet cluster a question.")
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:7464")
arguments = parser.parse_args()

# On the node's own machine any token will do. Elsewhere, use the one from `ringlet key --api`.
client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.environ.get("RINGLET_API_KEY", "unused"))

stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": arguments.question}],
    max_tokens=200,
    stream=True,
    stream_options={"include_usage": True},
)
for chunk in stream:
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    if chunk.usage:
        print(f"\n({chunk.usage.prompt_tokens} tokens in, {chunk.usage.completion_tokens} out)")
