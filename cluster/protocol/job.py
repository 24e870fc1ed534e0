"""The job that an entry node sends to a ring's head, and the tokens that come back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Never

import numpy as np
from numpy.typing import NDArray

from cluster.protocol.images import ImageFile, JobImage
from cluster.protocol.sampling import SamplingFields, always_set
from engines.batch import Mix

MAX_WAITING = 256  # jobs in a head's queue. One more is refused as Busy.
MIN_TOKENS_PROTOCOL = 2  # the first whose heads read `min_tokens`


@dataclass(frozen=True)
class Biases:
    """Amounts that are added to tokens' logits. They are packed once for a request, and its jobs share them."""

    packed_tokens: bytes = b""  # distinct, and in rising order
    packed_amounts: bytes = b""

    @classmethod
    def of(cls, amounts: Mapping[int, float]) -> "Biases":
        tokens = np.fromiter(amounts, np.int64, len(amounts))
        values = np.fromiter(amounts.values(), np.float32, len(amounts))
        order = np.argsort(tokens)
        return cls(tokens[order].tobytes(), values[order].tobytes())

    @property
    def tokens(self) -> NDArray[np.int64]:
        return np.frombuffer(self.packed_tokens, np.int64)

    @property
    def amounts(self) -> NDArray[np.float32]:
        return np.frombuffer(self.packed_amounts, np.float32)

    @property
    def highest_token(self) -> int:
        """It is -1 if there are no biases."""
        return int(self.tokens[-1]) if self else -1

    def __bool__(self) -> bool:
        return bool(self.packed_tokens)

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
@always_set
class Sampling(SamplingFields[Never]):
    """The sampler's settings for one job, with a value for every field."""

    biases: Biases = Biases()


@dataclass(frozen=True)
class Job:
    """One sequence for the head to prefill and decode."""

    tokens: tuple[int, ...]  # the prompt, and then any tokens of an earlier attempt
    max_tokens: int  # how many more to generate. With 0, the prompt is only scored.
    stop_tokens: tuple[int, ...]
    sampling: Sampling
    answered: int = 0  # how many of `tokens` an earlier attempt generated
    grammar: str = ""  # in llguidance's form. The answer follows it, and only then may a stop token come.
    min_tokens: int = 0  # of the answer, an earlier attempt's included, before a stop token may come
    logprobs: bool = False
    alternatives: int = 0  # how many of the likeliest tokens to report at each position
    score_from: int = 0  # from this position on, `tokens` come back too, with logprobs. 0 for none.
    mix: Mix = ()  # the LoRA adapters to apply, with their weights
    request: int = 0  # the same in all of a request's jobs, which share its turns. 0 for a job on its own.
    images: tuple[JobImage, ...] = ()  # in order of position
    image_files: tuple[ImageFile, ...] = ()


@dataclass(frozen=True)
class Alternative:
    """One of the likeliest tokens at a position."""

    id: int
    logprob: float


@dataclass(frozen=True)
class Token:
    """One token that the head sampled or, within the prompt, scored.

    Its logprobs are the model's own, from before temperature, penalties, biases and grammar.
    """

    id: int
    position: int  # in the sequence, which starts with the prompt
    finish: str = ""  # "stop" or "length" on the last token
    cached: int = 0  # prompt tokens that came from the prefix cache
    logprob: float = 0
    alternatives: tuple[Alternative, ...] = ()  # the likeliest first
    vector: tuple[float, ...] = ()  # a sentence model's one result, in place of a token
