"""Lets the model call a function of ours, with the official client (`pip install openai`).

python examples/tools.py "Is it warmer in Oslo or in Lima?"
"""

import argparse
import json
import os

from openai import OpenAI

parser = argparse.ArgumentParser(description="Ask a Ringlet cluster about the weather.")
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:7464")
arguments = parser.parse_args()

client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.environ.get("RINGLET_API_KEY", "unused"))

SAMPLE_WEATHER = {"Oslo": "3 °C, rain", "Lima": "22 °C, cloudy", "Osaka": "14 °C, clear"}
WEATHER = {
    "name": "weather",
    "description": "Tells the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": list(SAMPLE_WEATHER)}},
        "required": ["city"],
        "additionalProperties": False,
    },
}

messages = [{"role": "user", "content": arguments.question}]
# "required" is enforced by a grammar, so even a very small model makes a valid call.
for choice in ("required", "auto", "none"):
    reply = client.chat.completions.create(
        model="",  # the cluster's default
        messages=messages,
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice=choice,
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=500,
    ).choices[0]
    if reply.finish_reason != "tool_calls":
        print(reply.message.content or "(no answer within the limit)")
        break
    messages.append(reply.message)
    for call in reply.message.tool_calls:
        city = json.loads(call.function.arguments).get("city")
        result = SAMPLE_WEATHER.get(city, "unknown")
        print(f"{call.function.name}({city}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
