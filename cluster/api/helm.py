"""HELM's HTTP model."""

from collections.abc import Iterator
from dataclasses import replace

from aiohttp import web
from pydantic import AliasChoices, Field

from cluster.api.body import work_on_body
from cluster.api.dialect import Route, post
from cluster.api.exchange import CURRENT
from cluster.api.fields import Addressed, Alternatives, Json, Many, Samples, Stops, TokenId
from cluster.api.listing import look_up
from cluster.api.reply import Reply
from cluster.api.sampling_body import Prompted, SamplingBody, TokenLimit
from cluster.api.transcript import Transcript, logprob, ranked, spelling
from cluster.control.catalog import Catalog
from cluster.entry.entry_node import EntryNode
from cluster.protocol.events import Piece
from cluster.protocol.request import Options, Request

DEFAULTS = Options(temperature=0.8, top_k=200, max_tokens=50)
GREEDY = 1e-7  # HELM's client sends this for 0


class ProcessBody(Prompted, SamplingBody):
    synonyms = {**SamplingBody.synonyms, "num_return_sequences": "num_samples"}

    prompt: str
    max_new_tokens: TokenLimit | None = Field(
        default=None, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    echo_prompt: bool = False
    stop_sequences: Stops = []
    top_k_per_token: Alternatives = 1
    num_samples: Samples = Field(
        default=1, validation_alias=AliasChoices("num_samples", "num_return_sequences")
    )

    def request(self) -> Request:
        request = self.start((self.prompt,), self, self.max_new_tokens)
        options = request.options
        if options.temperature is not None and options.temperature <= GREEDY:
            options = replace(options, temperature=0)
        return replace(
            request,
            options=options,
            defaults=DEFAULTS,
            samples=self.num_samples,
            stop=tuple(self.stop_sequences),
            logprobs=self.top_k_per_token,
            echo=self.echo_prompt,
        )


class DecodeBody(Addressed):
    unsupported = {"clean_up_tokenization_spaces": (False,)}

    tokens: Many[TokenId]


class ProcessReply(Reply):
    def whole(self) -> Json:
        """Gives the first answer, for which alone the format has room. If there are more, `samples` has them all."""
        samples = [_sample(transcript) for transcript in self.transcripts]
        more = {"samples": samples} if len(samples) > 1 else {}
        return {**samples[0], **more, "request_time": self.exchange.seconds, **self.routed()}


def _sample(transcript: Transcript) -> Json:
    pieces = [*transcript.echo.pieces, *_shown(transcript)]
    return {
        "text": transcript.echo.text + transcript.text,
        "tokens": [
            {"text": spelling(piece), "logprob": logprob(piece), "top_logprob": ranked(piece.alternatives)}
            for piece in pieces
        ],
        "logprob": sum(map(logprob, pieces)),
    }


def _shown(transcript: Transcript) -> Iterator[Piece]:
    """Yields the tokens that begin within the text: neither a stop string's nor the end of text."""
    left = len(transcript.text.encode())
    for piece in transcript.pieces:
        if left <= 0 and transcript.end.reason == "stop":
            return
        left -= len(piece.data)
        yield piece


class Helm:
    def __init__(self, entry: EntryNode, catalog: Catalog) -> None:
        self._entry = entry
        self._catalog = catalog

    def routes(self) -> list[Route]:
        return [
            post("/process", ProcessBody, self._process, "Continue or score a prompt"),
            post("/decode", DecodeBody, self._decode, "Turn token ids into text"),
        ]

    async def _process(self, request: web.Request, body: ProcessBody) -> web.Response:
        return await ProcessReply(await self._entry.answer(await work_on_body(body.request))).send_whole()

    async def _decode(self, request: web.Request, body: DecodeBody) -> web.Response:
        text = await self._entry.decode(look_up(self._catalog, body.target).model.name, body.tokens)
        return web.json_response({"text": text, "request_time": CURRENT.get().seconds})
