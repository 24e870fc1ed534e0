"""The one definition of the sampling fields, as each of its users sees it."""

import dataclasses
import json

import pytest

from cluster.adapters.experts_file import read_experts
from cluster.peers import ringlet_pb2
from cluster.protocol.errors import SetupError
from cluster.protocol.job import Sampling
from cluster.protocol.request import Options
from cluster.protocol.sampling import SamplingFields
from tests.support.dialects import WHOLE, playing

NAMES = [field.name for field in dataclasses.fields(SamplingFields)]


def with_fields(path, fields):
    if path.startswith("/api/"):
        return WHOLE[path] | {"options": fields}
    return WHOLE[path] | ({"llm_config": fields} if path == "/v1/generate" else fields)


def test_every_field_is_on_the_wire_and_unset_in_options():
    assert set(vars(Sampling())) == set(ringlet_pb2.Sampling.DESCRIPTOR.fields_by_name)
    assert vars(Options()) == dict.fromkeys([*NAMES, "max_tokens"])


@pytest.mark.parametrize("path", WHOLE)
async def test_every_field_reaches_the_request(path):
    async with playing() as api:
        response = await api.post(path, json=with_fields(path, dict.fromkeys(NAMES, 1)))
        assert response.status == 200
        assert all(getattr(api.player.requests[0].options, name) == 1 for name in NAMES)


@pytest.mark.parametrize(
    ("fields", "in_request", "in_file"),
    [
        ({"temperature": 2}, True, True),
        ({"temperature": 2.1}, False, False),
        ({"top_k": -1}, True, False),
        ({"top_k": 3.0}, False, True),
        ({"repetition_penalty": 0}, True, False),
        ({"repetition_penalty": 100}, False, True),
        ({"repeat_penalty": 2}, True, False),
        ({"max_tokens": 0}, True, False),
    ],
)
async def test_what_a_request_and_the_experts_file_accept(tmp_path, fields, in_request, in_file):
    async with playing() as api:
        response = await api.post("/v1/completions", json=with_fields("/v1/completions", fields))
        assert response.status == (200 if in_request else 400)
    file = tmp_path / "experts.json"
    file.write_text(json.dumps({"code": {"adapter": "org/repo", "sampling": fields}}))
    if in_file:
        assert json.loads(read_experts(file)[0].sampling) == fields
    else:
        with pytest.raises(SetupError, match=next(iter(fields))):
            read_experts(file)


async def test_schemas_keep_their_released_names():
    async with playing() as api:
        schemas = (await (await api.get("/openapi.json")).json())["components"]["schemas"]
    assert {"Turn", "Config"} <= schemas.keys()
    assert all(schema["title"] == name for name, schema in schemas.items())
