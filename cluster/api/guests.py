"""What a guest may call and see. A route that is not listed here needs an admin."""

from aiohttp import web

from cluster.api.fields import Json

# Paths are spelled as in the OpenAPI document.
GUEST_ROUTES = {
    "GET": {
        "/",
        "/static/{name}",
        "/health",
        "/openapi.json",
        "/v1/models",
        "/v1/models/{name}",
        "/api/tags",
        "/api/ps",
        "/api/version",
        "/props",
        "/cluster/status",
        "/cluster/models",
        "/cluster/events",
    },
    "POST": {
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/embeddings",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/api/chat",
        "/api/generate",
        "/api/embed",
        "/api/embeddings",
        "/api/show",
        "/infill",
        "/completion",
        "/tokenize",
        "/detokenize",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/process",
        "/decode",
        "/v1/generate",
        "/v1/generate_stream",
        "/cluster/render",
    },
}


def is_managing(request: web.Request) -> bool:
    """Says whether the request's route needs an admin. One that matches no route gets its 404 or 405."""
    if request.match_info.http_exception:
        return False
    resource = request.match_info.route.resource
    method = "GET" if request.method == "HEAD" else request.method
    return resource is None or resource.canonical not in GUEST_ROUTES.get(method, ())


def status_for_guests(status: Json) -> Json:
    """Empties the fields of `/cluster/status` that tell of the machines' addresses and folders."""
    return status | {
        "nodes": [node | {"addresses": [], "warnings": [], "failures": []} for node in status["nodes"]],
        "adapters": [adapter | {"source": ""} for adapter in status["adapters"]],
        "problems": [],
    }
