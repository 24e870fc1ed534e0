"""Gets an answer as a typed object, with the official client (`pip install openai`).

python examples/structured_output.py "The soup was cold, but the staff were kind."
"""

import argparse
import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Review(BaseModel):
    sentiment: Literal["positive", "mixed", "negative"]
    stars: int = Field(ge=1, le=5)
    topic: str = Field(max_length=30)  # with every value bounded, even a small model must finish


parser = argparse.ArgumentParser(description="Have a Ringlet cluster classify a review.")
parser.add_argument("review")
parser.add_argument("--url", default="http://127.0.0.1:7464")
arguments = parser.parse_args()

client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.environ.get("RINGLET_API_KEY", "unused"))

# The schema limits what the model can write. It is not shown to the model, so the prompt says what is wanted.
task = "Give this review's sentiment, stars from 1 to 5 and topic, as JSON."
reply = client.chat.completions.parse(
    model="",  # the cluster's default
    messages=[{"role": "user", "content": f"{task}\n\n{arguments.review}"}],
    response_format=Review,
    temperature=0,
)
print(reply.choices[0].message.parsed)
