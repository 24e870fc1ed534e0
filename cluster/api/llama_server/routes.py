"""llama-server's routes."""

from aiohttp import web

from cluster.api.body import work_on_body
from cluster.api.dialect import EVENTS, Route, get, post
from cluster.api.listing import look_up
from cluster.api.llama_server.bodies import DEFAULTS, InfillBody, LlamaCompletionBody
from cluster.api.llama_server.replies import LlamaReply
from cluster.control.catalog import Catalog
from cluster.entry.entry_node import EntryNode
from cluster.protocol.request import Options
from cluster.text.sampling import with_defaults
from engines.capabilities import MAX_SLOTS


class LlamaServer:
    def __init__(self, entry: EntryNode, catalog: Catalog) -> None:
        self._entry = entry
        self._catalog = catalog

    def routes(self) -> list[Route]:
        return [
            post("/infill", InfillBody, self._complete, "Fill in the code at a cursor", EVENTS),
            post("/completion", LlamaCompletionBody, self._complete, "Continue prompts", EVENTS),
            get("/props", self._props, "Give a model's context, template and sampling defaults"),
        ]

    async def _complete(
        self, request: web.Request, body: InfillBody | LlamaCompletionBody
    ) -> web.StreamResponse:
        answers = await self._entry.answer(await work_on_body(body.request))
        context = look_up(self._catalog, body.target).model.context
        return await LlamaReply(answers, body, context).send(request, body.stream)

    async def _props(self, request: web.Request) -> web.Response:
        listed = look_up(self._catalog, request.query.get("model", ""))
        model = listed.model
        template = ""
        sees = False
        sampling = DEFAULTS
        if not model.embeds:
            language = await self._entry.language(model.name)
            template = language.template.source
            sees = language.image_layout is not None
            sampling = with_defaults(Options(), language.sampling, DEFAULTS)
        params = {name: value for name, value in vars(sampling).items() if value is not None}
        params["repeat_penalty"] = params.pop("repetition_penalty", 1)
        return web.json_response(
            {
                "default_generation_settings": {
                    "n_ctx": model.context or model.max_context,
                    "params": {"n_predict": -1, **params},
                },
                "total_slots": MAX_SLOTS,
                "model_alias": listed.name,
                "model_path": model.name,
                "chat_template": template,
                "modalities": {"vision": sees, "audio": False},
                "is_sleeping": model.unloaded,
            }
        )
