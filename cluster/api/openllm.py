"""OpenLLM's two generations of `/v1/generate`: one answers in plain text, the other in JSON."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web
from pydantic import AliasChoices, ConfigDict, Field, model_validator

from cluster.api.body import work_on_body
from cluster.api.dialect import EVENTS, TEXT, Route, post
from cluster.api.encoding import HOLE, Template, dumps, sse
from cluster.api.fields import (
    MAX_STOPS,
    Alternatives,
    Choices,
    Json,
    Many,
    Stops,
    TokenId,
)
from cluster.api.openai.errors import END, error_body, error_event
from cluster.api.other_servers import OTHER_SERVERS
from cluster.api.reply import StreamedReply
from cluster.api.sampling_body import Prompted, SamplingBody, TokenLimit
from cluster.api.transcript import logprob
from cluster.entry.entry_node import EntryNode
from cluster.protocol.errors import InvalidRequest, RequestError
from cluster.protocol.events import Answers, Done, Event, Piece, Text
from cluster.protocol.request import Options, Request


class OpenLLMConfig(SamplingBody, Choices):
    model_config = ConfigDict(title="Config")

    # OpenLLM's configuration has the fields of transformers' GenerationConfig, and its client sends them all.
    unsupported = {
        **OTHER_SERVERS,
        "bad_words_ids": ([],),
        "begin_suppress_tokens": ([],),
        "encoder_no_repeat_ngram_size": (0,),
        "encoder_repetition_penalty": (1,),
        "epsilon_cutoff": (0,),
        "eta_cutoff": (0,),
        "exponential_decay_length_penalty": (),
        "force_words_ids": ([],),
        "forced_bos_token_id": (),
        "forced_decoder_ids": ([],),
        "forced_eos_token_id": (),
        "max_time": (),
        "min_length": (0,),
        "num_beam_groups": (1,),
        "num_return_sequences": (1,),
        "penalty_alpha": (0,),
        "prompt_logprobs": (0,),
        "suppress_tokens": ([],),
    }

    max_new_tokens: TokenLimit | None = Field(
        default=None, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    logprobs: Alternatives = 0
    stop: Stops = []

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, value: Any) -> Any:
        """Accepts a configuration that was dumped with its fields in two groups."""
        if not isinstance(value, dict):
            return value
        groups = [value.get("sampling_config"), value.get("generation_config"), value]
        fields = (field for group in groups if isinstance(group, dict) for field in group.items())
        return {name: field for name, field in fields if field is not None}


class OpenLLMBody(Prompted):
    unsupported = {"stop_token_ids": ([],)}

    prompt: str = ""
    prompt_token_ids: Many[TokenId] = Field([], description="In place of `prompt`.")
    stop: Stops = []
    llm_config: OpenLLMConfig | None = None
    sampling_params: OpenLLMConfig | None = Field(
        default=None, description="The older form. Its reply is plain text."
    )
    stream: bool | None = Field(default=None, description="Belongs to the older form.")

    @property
    def plain(self) -> bool:
        return self.llm_config is None and (self.sampling_params is not None or self.stream is not None)

    @property
    def config(self) -> OpenLLMConfig:
        return self.llm_config or self.sampling_params or OpenLLMConfig()

    def request(self, plain: bool) -> Request:
        config = self.config
        older = self.sampling_params
        if older and older.model_fields_set and older != config:
            raise InvalidRequest(
                "`sampling_params` contradicts `llm_config`; send only one of them", "sampling_params"
            )
        samples = config.samples()
        stop = tuple(dict.fromkeys(self.stop + config.stop))
        if len(stop) > MAX_STOPS:
            raise InvalidRequest(f"`stop` has {len(stop)} strings, and the limit is {MAX_STOPS}", "stop")
        prompt = tuple(self.prompt_token_ids) or self.prompt
        return replace(
            self.start((prompt,), config, config.max_new_tokens),
            defaults=Options(max_tokens=256),
            samples=1 if plain else samples,  # plain text shows only the first
            stop=stop,
            logprobs=None if plain else config.logprobs,
        )


class OutputsReply(StreamedReply):
    def __init__(self, answers: Answers, body: OpenLLMBody) -> None:
        super().__init__(answers)
        self._body = body
        self._with_logprobs = body.config.logprobs > 0
        self._sums = [0.0] * len(answers.streams)

    def whole(self) -> Json:
        return self._object(
            [self._output(i, each.text, each.pieces) for i, each in enumerate(self.transcripts)]
        )

    def chunk(self, index: int, event: Event) -> str:
        if isinstance(event, Text) and (event.text or event.pieces):
            output = self._output(index, event.text, event.pieces)
        elif isinstance(event, Done):
            output = self._output(index, "", ())
        else:
            return ""
        return self._chunk(self._finished(), [output])

    def closing(self) -> str:
        return END

    def failure(self, error: RequestError) -> str:
        return error_event(error)

    @functools.cached_property
    def _chunk(self) -> Template:
        """Encodes the prompt once, though every chunk repeats it."""
        return self.chunk_template(sse, self._object([]) | {"finished": HOLE, "outputs": HOLE})

    def _finished(self) -> bool:
        return all(transcript.done for transcript in self.transcripts)

    def _object(self, outputs: list[Json]) -> Json:
        return {
            "request_id": self.exchange.id,
            "prompt": self._body.prompt,
            "prompt_token_ids": self.answers.prompts[0],
            "finished": self._finished(),
            "outputs": outputs,
            **self.routed(),
        }

    def _output(self, index: int, text: str, pieces: Sequence[Piece]) -> Json:
        self._sums[index] += sum(map(logprob, pieces))
        done = self.transcripts[index].done
        return {
            "index": index,
            "text": text,
            "token_ids": [piece.id for piece in pieces],
            "cumulative_logprob": self._sums[index],
            "logprobs": list(map(_ranks, pieces)) if self._with_logprobs else None,
            "finish_reason": done.reason if done else None,
        }


def _ranks(piece: Piece) -> dict[str, float]:
    return {str(each.id): logprob(each) for each in (*piece.alternatives, piece)}


class PlainReply(OutputsReply):
    """Replies in bare text. That has no room for a keep-alive, and routing goes in the headers."""

    media_type = TEXT

    def response(self) -> web.Response:
        return web.Response(text=self.transcripts[0].text, headers=self.headers())

    def headers(self) -> dict[str, str]:
        return {f"x-{name.replace('_', '-')}": dumps(value) for name, value in self.routed().items()}

    def chunk(self, index: int, event: Event) -> str:
        return event.text if isinstance(event, Text) else ""

    def closing(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return ""

    def failure(self, error: RequestError) -> str:
        return f"\n{dumps(error_body(error))}\n"


class OpenLLM:
    def __init__(self, entry: EntryNode) -> None:
        self._entry = entry

    def routes(self) -> list[Route]:
        return [
            post("/v1/generate", OpenLLMBody, self._generate, "Continue a prompt", TEXT),
            post("/v1/generate_stream", OpenLLMBody, self._stream, "Continue a prompt, in deltas", EVENTS),
        ]

    async def _generate(self, request: web.Request, body: OpenLLMBody) -> web.StreamResponse:
        answers = await self._entry.answer(await work_on_body(lambda: body.request(body.plain)))
        reply = PlainReply(answers, body) if body.plain else OutputsReply(answers, body)
        return await reply.send(request, stream=bool(body.stream))

    async def _stream(self, request: web.Request, body: OpenLLMBody) -> web.StreamResponse:
        answers = await self._entry.answer(await work_on_body(lambda: body.request(plain=False)))
        return await OutputsReply(answers, body).send(request, stream=True)
