"""The OpenAPI document, generated from the routes and their request models."""

import re
from collections.abc import Mapping, Sequence

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from cluster import __version__
from cluster.api.dialect import Route
from cluster.api.fields import Json

JSON_OBJECT = {"application/json": {"schema": {"type": "object"}}}
SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
# Generated clients name their classes after the schemas, so a schema keeps its name when its class changes.
SCHEMA_NAMES = {"AnthropicMessage": "Turn", "OpenLLMConfig": "Config"}


class _SchemaGenerator(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(SCHEMA_NAMES.get(name, name))


def document(dialects: Mapping[str, Sequence[Route]]) -> Json:
    bodies = dict.fromkeys(route.body for routes in dialects.values() for route in routes)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies if body],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )
    paths: dict[str, Json] = {}
    for tag, routes in dialects.items():
        for route in routes:
            path = re.sub(r":[^}]*", "", route.path)  # aiohttp's patterns
            schema = references[route.body, "validation"] if route.body else None
            paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, tag, schema)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Ringlet", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": SECURITY},
        "security": [{}, *({name: []} for name in SECURITY)],  # callers on loopback need none
    }


def _operation(route: Route, path: str, tag: str, body: Json | None) -> Json:
    content: Json = {route.media: {}} if route.media else {}
    if route.body or not route.media:
        content = JSON_OBJECT | content
    operation = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", path)]),
        "summary": route.summary,
        "tags": [tag],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            "200": {"description": "The reply", "content": content},
            "default": {"description": "An error, in the dialect's own shape", "content": JSON_OBJECT},
        },
    }
    if body:
        return operation | {
            "requestBody": {"required": True, "content": {"application/json": {"schema": body}}}
        }
    return operation
