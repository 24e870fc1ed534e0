"""Reranking, as Jina's and Cohere's clients ask for it."""

import uuid
from typing import Annotated, ClassVar

from aiohttp import web
from pydantic import AliasChoices, Field

from cluster.api.body import work_on_body
from cluster.api.dialect import Route, post
from cluster.api.encoding import large_json
from cluster.api.exchange import CURRENT
from cluster.api.fields import MAX_INPUTS, Fields, Json, Many, or_string
from cluster.api.openai import errors as openai_errors
from cluster.api.other_servers import Neutral
from cluster.api.sampling_body import NonzeroLimit
from cluster.entry.embedding import Embedder, Scores
from cluster.protocol.errors import RequestError
from cluster.text.pairs import Pairs

PATHS = ("/v1/rerank", "/rerank", "/v2/rerank")  # Cohere's ClientV2 calls the last


class RerankDocument(Fields):
    unsupported: ClassVar[Neutral] = {"image": ()}

    text: str


Document = Annotated[RerankDocument, or_string(RerankDocument, lambda text: {"text": text})]


class RerankBody(Fields):
    unsupported: ClassVar[Neutral] = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_query": (0,),
        "rank_fields": (["text"],),
        "return_embeddings": (False,),
        "truncation_side": ("right",),
        "use_activation": (True,),
    }

    model: str = Field("", description="Empty means the first reranker.")
    query: str
    documents: Many[Document] = Field(max_length=MAX_INPUTS)
    top_n: int = Field(default=0, ge=0, description="How many of the best to return. 0 means all.")
    return_documents: bool = False
    instruction: str | None = Field(default=None, description="Replaces the model's default prompt.")
    truncation: bool = Field(
        default=True,
        validation_alias=AliasChoices("truncation", "truncate"),
        description="If false, a pair that is too long is refused, and not cut.",
    )
    truncate_prompt_tokens: NonzeroLimit = Field(
        default=-1, description="Cuts each pair to this many tokens."
    )
    max_tokens_per_doc: int = Field(
        default=0, ge=0, lt=2**31, description="Cuts each document to this many tokens, unless it is 0."
    )

    def pairs(self) -> Pairs:
        return Pairs(
            query=self.query,
            documents=[document.text for document in self.documents],
            instruction=self.instruction,
            truncate=self.truncation,
            max_tokens=None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens,
            max_document_tokens=self.max_tokens_per_doc or None,
        )


class Rerank:
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder

    def routes(self) -> list[Route]:
        return [post(path, RerankBody, self._rerank, "Order documents by their relevance") for path in PATHS]

    async def _rerank(self, request: web.Request, body: RerankBody) -> web.Response:
        found = await self._embedder.rerank(body.model, body.pairs())
        CURRENT.get().summary = f"{found.model} {found.tokens} tokens"
        return await work_on_body(lambda: large_json(_ranking(found, body)))


def error_body(error: RequestError) -> Json:
    """OpenAI's error, with its message also under `detail`, where Jina's clients look for it."""
    body = openai_errors.error_body(error)
    return body | {"detail": body["error"]["message"]}


def _ranking(found: Scores, body: RerankBody) -> Json:
    """Lists the best first. Documents with equal scores keep their order."""
    order = sorted(range(len(found.scores)), key=lambda index: -found.scores[index])
    results = []
    for index in order[: body.top_n or None]:
        result: Json = {"index": index, "relevance_score": found.scores[index]}
        if body.return_documents:
            result["document"] = {"text": body.documents[index].text}
        results.append(result)
    usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
    return {"id": f"rerank-{uuid.uuid4().hex}", "model": found.model, "results": results, "usage": usage}
