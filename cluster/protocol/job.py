"""What an entry node asks of the head, and what comes back."""

from dataclasses import dataclass

from engines.batch import Mix


@dataclass(frozen=True)
class Bias:
    token: int
    amount: float


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int = 0
    min_p: float = 0
    # OpenAI's two count the answer's tokens. transformers' counts the prompt's too, and 0 or 1 is none.
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    biases: tuple[Bias, ...] = ()


@dataclass(frozen=True)
class Job:
    tokens: tuple[int, ...]
    max_tokens: int  # new ones. 0 only scores the prompt.
    stop_tokens: tuple[int, ...]
    sampling: Sampling
    answered: int = 0  # how many of `tokens` an earlier attempt generated
    grammar: str = ""  # in llguidance's form. The answer follows it, and only then may a stop token come.
    logprobs: bool = False
    alternatives: int = 0  # the likeliest tokens to report at each position
    score_from: int = 0  # from this position on, `tokens` come back too, with logprobs. 0 for none.
    mix: Mix = ()


@dataclass(frozen=True)
class Alternative:
    id: int
    logprob: float


@dataclass(frozen=True)
class Token:
    """Logprobs are the model's own: before temperature, penalties, biases and grammar."""

    id: int
    position: int
    finish: str = ""  # "stop" or "length" on the last
    cached: int = 0  # prompt tokens that came from the prefix cache
    logprob: float = 0
    alternatives: tuple[Alternative, ...] = ()  # the likeliest first
    vector: tuple[float, ...] = ()  # a sentence model's one result, in place of a token
