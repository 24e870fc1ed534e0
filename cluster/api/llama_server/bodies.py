"""llama-server's request bodies, and their translation into a `Request`."""

from dataclasses import replace

from pydantic import Field

from cluster.api.fields import Choices, Fields, Inputs, Many, Stops, check_answers
from cluster.api.other_servers import OTHER_SERVERS
from cluster.api.sampling_body import SAMPLERS, Prompted, SamplingBody, TokenLimit
from cluster.protocol.constraint import LineLimits
from cluster.protocol.infill import Infill, Snippet
from cluster.protocol.request import Options, Prompt, Request

DEFAULTS = Options(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
MAX_SNIPPETS = 1024


class LlamaBody(Prompted, SamplingBody, Choices):
    unsupported = {
        **{name: off for name, off in OTHER_SERVERS.items() if name not in ("n_indent", "t_max_predict_ms")},
        "return_tokens": (False,),
    }
    synonyms = {**SamplingBody.synonyms, "n_cmpl": "n"}

    max_tokens: TokenLimit | None = None
    n_indent: int = Field(default=0, ge=0, description="A later line with less indent ends the answer.")
    t_max_predict_ms: float = Field(
        default=0, description="A line break this long after the first token ends the answer."
    )
    stop: Stops = []
    stream: bool = False

    @property
    def only_reads(self) -> bool:
        """Says whether the prompt is sent only to fill the prefix cache."""
        return self.token_limit(self.max_tokens) == 0

    def _request(self, prompts: tuple[Prompt, ...]) -> Request:
        check_answers(len(prompts), self.n)
        request = self.start(prompts, self, self.max_tokens)
        # A sampler that `samplers` leaves out is off, whatever the model's defaults say.
        off = {name: values[0] for name, (_, values) in SAMPLERS.items() if not self.uses_sampler(name)}
        options = request.options.over(Options(**off))
        if self.only_reads:  # a job that asks for no token is never run
            options = replace(options, max_tokens=1)
        return replace(
            request,
            options=options,
            defaults=DEFAULTS,
            samples=self.samples(),
            stop=tuple(self.stop),
            line_limits=LineLimits(self.n_indent, max(0, self.t_max_predict_ms) / 1000),
        )


class LlamaCompletionBody(LlamaBody):
    prompt: Inputs

    def request(self) -> Request:
        return self._request(self.prompt)


class Chunk(Fields):
    filename: str = "tmp"
    text: str


class InfillBody(LlamaBody):
    input_prefix: str
    input_suffix: str
    input_extra: Many[Chunk] = Field([], max_length=MAX_SNIPPETS, description="Code from other files.")
    prompt: str = Field("", description="The cursor's line so far. It follows `input_prefix`.")

    def request(self) -> Request:
        infill = Infill(
            prefix=self.input_prefix + self.prompt,
            suffix=self.input_suffix,
            snippets=tuple(Snippet(chunk.filename, chunk.text) for chunk in self.input_extra),
            may_cut=True,
            param="input_suffix",
        )
        return self._request((infill,))
