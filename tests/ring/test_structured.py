"""Schemas and required calls, on two nodes."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.chats import WEATHER
from tests.support.cluster import Cluster
from tests.support.models import SMOL

KEYS = ["name", "age", "city", "tags", "ok", "größe", 'a "b"']
LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.25},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": ["string", "null"], "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
    {"type": "string", "format": "date"},
    {"enum": ["red", "green", "🦙", 3, None]},
    {"const": {"fixed": [1]}},
    {"$ref": "#/$defs/digit"},
]


def random_schema(rng, depth=0):
    kinds = [["object", "object", "array"], ["leaf", "leaf", "object", "array", "union"], ["leaf"]]
    match rng.choice(kinds[depth]):
        case "object":
            keys = rng.sample(KEYS, rng.randint(1, 3 - depth))
            return {
                "type": "object",
                "properties": {key: random_schema(rng, depth + 1) for key in keys},
                "required": keys[: rng.randint(1, len(keys))],
                "additionalProperties": False,
            }
        case "array":
            return {"type": "array", "items": random_schema(rng, depth + 1), "minItems": 1, "maxItems": 2}
        case "union":
            return {"anyOf": rng.sample(LEAVES, 2)}
    return rng.choice(LEAVES)


@pytest.fixture(scope="module")
def pair(smol, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("structured")) as cluster:
        yield [
            node.openai.with_options(timeout=500) for node in cluster.ring(f"{SMOL}:q8", 2, "--memory", "2G")
        ]


def test_a_hundred_sampled_replies_to_varied_schemas_all_validate(pair):
    digit = {"digit": {"type": "integer", "minimum": 0, "maximum": 9}}
    schemas = [{**random_schema(random.Random(seed)), "$defs": digit} for seed in range(100)]

    def ask(seed):
        return pair[seed % 2].chat.completions.create(
            model=SMOL,
            messages=[{"role": "user", "content": "Describe a person in JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schemas[seed]}},
            temperature=1,
            seed=seed,
            max_tokens=600,
        )

    with ThreadPoolExecutor(50) as pool:
        choices = [reply.choices[0] for reply in pool.map(ask, range(100))]
    assert [choice.finish_reason for choice in choices] == ["stop"] * 100
    for choice, schema in zip(choices, schemas, strict=True):
        jsonschema.validate(
            json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
        )
    assert len({choice.message.content for choice in choices}) > 80


def test_a_model_that_never_learnt_tools_makes_a_named_call(pair):
    reply = pair[1].chat.completions.create(
        model=SMOL,
        messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
        tools=[{"type": "function", "function": vars(WEATHER)}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        temperature=0,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.choices[0].finish_reason) == ("weather", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER.parameters)


def test_a_schema_still_binds_an_answer_that_outlives_its_head(cluster, long_winded):
    head = cluster.start("a", "--model", long_winded, "--memory", "2G")
    entry = cluster.start("b", "--memory", "1800M", join="a")
    assert entry.wait_covered(2)["stages"][0]["node"] == "a"
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 50_000}

    def ask():
        return entry.openai.chat.completions.create(
            model="",
            messages=[{"role": "user", "content": "Go on."}],
            response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
            seed=3,
            stream=True,
        )

    def read(stream, length):
        text = ""
        while len(text) < length:
            text += next(stream).choices[0].delta.content or ""
        return text

    with ask() as stream:
        text = read(stream, 20)
        head.process.kill()
        while len(entry.deployment()["stages"]) > 1:
            text += read(stream, 20)
        text += read(stream, 300)
    assert re.fullmatch(r"\[(\s*(true|false)\s*,)+[\sa-z]*", text)
    with ask() as stream:
        assert read(stream, len(text)).startswith(text)
