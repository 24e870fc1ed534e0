"""llama-server's completions, whole or in chunks."""

from aiohttp import web

from cluster.api.encoding import dumps, sse
from cluster.api.fields import Json
from cluster.api.llama_server.bodies import LlamaBody
from cluster.api.openai.errors import error_body
from cluster.api.reply import StreamedReply
from cluster.protocol.errors import RequestError
from cluster.protocol.events import Answers, Done, Event, Text

NO_SLOT = -1  # a caller can't choose one here


class LlamaReply(StreamedReply):
    def __init__(self, answers: Answers, body: LlamaBody, context: int) -> None:
        super().__init__(answers)
        self._body = body
        self._context = context
        self._first_seconds: dict[int, float] = {}  # into the request, by answer
        self._last_seconds: dict[int, float] = {}

    def record(self, index: int, event: Event) -> None:
        super().record(index, event)
        self._last_seconds[index] = self.exchange.seconds
        self._first_seconds.setdefault(index, self._last_seconds[index])

    def whole(self) -> Json:
        return self._result(0)

    def response(self) -> web.Response:
        """Gives several answers as a list."""
        if len(self.transcripts) == 1:
            return super().response()
        return web.json_response([self._result(index) for index in range(len(self.transcripts))], dumps=dumps)

    def chunk(self, index: int, event: Event) -> str:
        if isinstance(event, Done):
            return sse(self._result(index) | {"content": ""})
        if not isinstance(event, Text) or self._body.only_reads:
            return ""
        return sse({"index": index, "content": event.text, "tokens": [], "stop": False, "id_slot": NO_SLOT})

    def failure(self, error: RequestError) -> str:
        return sse(error_body(error))

    def _result(self, index: int) -> Json:
        transcript = self.transcripts[index]
        done = transcript.end
        text = "" if self._body.only_reads else transcript.text
        stop_type = "limit" if done.reason == "length" else "word" if done.stop_string else "eos"
        first = self._first_seconds[index]
        return {
            "index": index,
            "content": text,
            "tokens": [],
            "id_slot": NO_SLOT,
            "stop": True,
            "model": self.answers.model,
            "tokens_predicted": done.completion_tokens,
            "tokens_evaluated": done.prompt_tokens,
            "tokens_cached": done.cached_tokens,
            "generation_settings": {"n_ctx": self._context, "stop": self._body.stop},
            "has_new_line": "\n" in text,
            "truncated": done.prompt_cut,
            "stop_type": stop_type,
            "stopping_word": done.stop_string or "",
            "timings": {
                "cache_n": done.cached_tokens,
                **_timing("prompt", done.prompt_tokens - done.cached_tokens, first),
                **_timing("predicted", done.completion_tokens, self._last_seconds[index] - first),
            },
            **self.routed(),
        }


def _timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0,
        f"{phase}_per_second": tokens / seconds if seconds else 0,
    }
