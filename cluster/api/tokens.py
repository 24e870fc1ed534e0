"""`/tokenize` and `/detokenize`. HELM, llama-server and vLLM share these paths, so a reply has the fields of each."""

from aiohttp import web
from pydantic import AliasChoices, Field

from cluster.api.dialect import Route, post
from cluster.api.encoding import large_json
from cluster.api.exchange import CURRENT
from cluster.api.fields import Addressed, Json, Many, TokenId
from cluster.api.listing import look_up
from cluster.budget.memory import charge
from cluster.control.catalog import Catalog
from cluster.entry import spelling
from cluster.entry.entry_node import EntryNode
from cluster.protocol.errors import InvalidRequest

PIECE_BYTES = 400  # of the requests' memory, with its place in the reply


class TokenizeBody(Addressed):
    synonyms = {"add_special": "add_special_tokens"}

    text: str | None = Field(default=None, description="HELM's name for the text.")
    content: str | None = Field(default=None, description="llama-server's. It gets no BOS by default.")
    prompt: str | None = Field(default=None, description="vLLM's.")
    add_special_tokens: bool | None = Field(
        default=None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False
    truncation: bool = False
    max_length: int = Field(2048, ge=0)

    def named_text(self) -> tuple[str, str]:
        """Returns the field that holds the text, and the text."""
        texts = {"text": self.text, "content": self.content, "prompt": self.prompt}
        given = [(name, text) for name, text in texts.items() if text is not None]
        if not given:
            raise InvalidRequest("`text`, `content` or `prompt` is required", "text")
        first, text = given[0]
        for name, other in given[1:]:
            if other != text:
                raise InvalidRequest(f"`{name}` contradicts `{first}`; send only one of them", name)
        return first, text


class DetokenizeBody(Addressed):
    tokens: Many[TokenId]


class TokenRoutes:
    def __init__(self, entry: EntryNode, catalog: Catalog) -> None:
        self._entry = entry
        self._catalog = catalog

    def routes(self) -> list[Route]:
        return [
            post("/tokenize", TokenizeBody, self._tokenize, "Turn text into token ids"),
            post(
                "/detokenize", DetokenizeBody, self._detokenize, "Turn token ids into text, special ones too"
            ),
        ]

    async def _tokenize(self, request: web.Request, body: TokenizeBody) -> web.Response:
        param, text = body.named_text()
        model = look_up(self._catalog, body.target).model.name
        add_special = param != "content" if body.add_special_tokens is None else body.add_special_tokens
        tokens = await self._entry.spell(
            model, param, spelling.encode, text, param, add_special, body.parse_special
        )
        if body.truncation:
            tokens = tokens[: body.max_length]
        reply: Json = {"tokens": tokens, "count": len(tokens), "token_strs": None}
        reply["max_model_len"] = self._catalog.find(model).context
        if body.return_token_strs:
            reply["token_strs"] = await self._entry.spell(model, param, spelling.names, tokens)
        pieces: list[bytes] = []
        if body.with_pieces:
            charge(PIECE_BYTES * len(tokens))
            pieces = await self._entry.spell(model, param, spelling.pieces, tokens)
        exchange = CURRENT.get()

        def respond() -> web.Response:
            if body.with_pieces:
                reply["tokens"] = list(map(_piece, tokens, pieces))
            return large_json(reply | {"request_time": exchange.seconds})

        return await exchange.budget.in_thread(len(text), respond)

    async def _detokenize(self, request: web.Request, body: DetokenizeBody) -> web.Response:
        model = look_up(self._catalog, body.target).model.name
        text = await self._entry.spell(model, "tokens", spelling.decode, body.tokens)
        return await CURRENT.get().budget.in_thread(
            len(text), lambda: large_json({"content": text, "prompt": text})
        )


def _piece(token: int, data: bytes) -> Json:
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
