"""The route that turns an answer's Markdown into a tree for the dashboard."""

from aiohttp import web

from cluster.api.dialect import Route, post
from cluster.api.exchange import CURRENT
from cluster.api.node.bodies import Markdown
from cluster.budget.sandbox import OverBudget
from cluster.protocol.errors import InvalidRequest
from cluster.text.markup.renderer import MarkdownRenderer


class RenderingRoutes:
    def __init__(self) -> None:
        self._renderer = MarkdownRenderer()

    def routes(self) -> list[Route]:
        return [post("/cluster/render", Markdown, self._render, "Parse Markdown into a tree of elements")]

    async def _render(self, request: web.Request, body: Markdown) -> web.Response:
        """A lexer's or a formula's cost can't be told from its size, so the work gives way to prompts and the model."""
        budget = CURRENT.get().budget
        try:
            tree = await budget.in_sandbox(MarkdownRenderer.to_json, self._renderer, body.text, slow=True)
        except OverBudget as error:
            raise InvalidRequest(f"rendering the text {error}", "text") from None
        return web.Response(body=tree, content_type="application/json")
