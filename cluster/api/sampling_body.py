"""The sampling fields that every dialect takes, and the start of a `Request`."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, create_model

from cluster.api.constraints import ConstraintFields
from cluster.api.fields import IN_SLICES, Addressed, Fields, Many, TokenId
from cluster.api.other_servers import OTHER_SERVERS
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import NO_LIMIT, Options, Prompt, Request
from cluster.protocol.sampling import Accepts, SamplingFields, declared_fields

MAX_BIASES = 1 << 19  # twice the largest vocabularies
MAX_STOP_TOKENS = 256
BAN = -100  # the lowest bias

# The samplers that llama-server's `samplers` can leave out, each with its letter and the values that turn it off.
SAMPLERS = {"top_k": ("k", (0, -1)), "top_p": ("p", (1,)), "min_p": ("m", (0,)), "temperature": ("t", (1,))}


def _not_zero(limit: int) -> int:
    if limit == 0:
        raise ValueError("must be at least 1, or -1 for no limit")
    return limit


def _biases(value: Any) -> Any:
    """Accepts llama-server's forms too: a list of pairs, and `false` for a ban."""
    if not isinstance(value, list | dict):
        return value
    if len(value) > MAX_BIASES:
        raise ValueError(f"has {len(value)} entries, and the limit is {MAX_BIASES}")
    if isinstance(value, dict):
        return {token: BAN if amount is False else amount for token, amount in value.items()}
    if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in value):
        raise ValueError("must map token ids to biases, or list pairs of a token id and its bias")
    return _biases({str(token): amount for token, amount in value})


TokenLimit = Annotated[int, Field(ge=-1)]  # -1 is no limit
NonzeroLimit = Annotated[TokenLimit, AfterValidator(_not_zero)]
Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=BAN, le=100)]],
    IN_SLICES,
    BeforeValidator(_biases),
]


def _sampling_field(name: str, number: type, accepts: Accepts) -> Any:
    names = AliasChoices(name, *accepts.aliases) if accepts.aliases else None
    field = Field(None, validation_alias=names, description=accepts.description, **vars(accepts.limits))
    return number | None, field


_SAMPLING_FIELDS = {
    name: _sampling_field(name, number, accepts) for name, number, accepts in declared_fields(SamplingFields)
}

if TYPE_CHECKING:  # a type checker can't follow a base class that is built at run time
    _WithSamplingFields = Fields
else:
    _WithSamplingFields = create_model("_WithSamplingFields", __base__=Fields, **_SAMPLING_FIELDS)


class SamplingBody(ConstraintFields, _WithSamplingFields):
    unsupported = OTHER_SERVERS
    synonyms = {"repeat_penalty": "repetition_penalty", "min_new_tokens": "min_tokens"}

    ignore_eos: bool = False
    min_tokens: int = Field(
        default=0, ge=0, lt=2**31, validation_alias=AliasChoices("min_tokens", "min_new_tokens")
    )
    stop_token_ids: Many[TokenId] = Field(default=[], max_length=MAX_STOP_TOKENS)
    logit_bias: Biases = {}
    n_predict: TokenLimit | None = Field(default=None, description="A further limit on the answer's tokens.")
    repeat_last_n: int = Field(
        default=-1, description="0 turns the repetition penalty off. Any other value means every token."
    )
    samplers: Many[str] | str | None = Field(
        default=None, description="Must name each sampler that is set. Their order is fixed."
    )

    def sampling(self, max_tokens: int | None = None) -> Options:
        """Returns the options. One that the caller left out stays None, so that a model's own default can apply."""
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        self._check_samplers(given)
        if given["top_k"] == -1:
            given["top_k"] = 0
        if given["seed"] == -1:
            given["seed"] = None
        if self.repeat_last_n == 0:
            given["repetition_penalty"] = 1
        return Options(**given, max_tokens=self.token_limit(max_tokens))

    def token_limit(self, max_tokens: int | None) -> int | None:
        """Returns the lower of the dialect's own limit and `n_predict`, or None if neither was given."""
        limits = [limit for limit in (max_tokens, self.n_predict) if limit is not None]
        return min((NO_LIMIT if limit == -1 else limit for limit in limits), default=None)

    def uses_sampler(self, name: str) -> bool:
        if self.samplers is None:
            return True
        letter, _ = SAMPLERS[name]
        return (letter if isinstance(self.samplers, str) else name) in self.samplers

    def _check_samplers(self, given: dict[str, Any]) -> None:
        for name, (_, off) in SAMPLERS.items():
            if given[name] not in (None, *off) and not self.uses_sampler(name):
                raise InvalidRequest(f"`samplers` leaves out `{name}`, which the request sets", "samplers")


class Prompted(Addressed):
    """A body that asks for answers."""

    add_special_tokens: bool | None = Field(
        default=None,
        description="Whether BOS and the like are added. By default a text gets them and a chat doesn't.",
    )

    def start(self, prompts: tuple[Prompt, ...], settings: SamplingBody, max_tokens: int | None) -> Request:
        """Starts a request. The dialect adds the rest with `dataclasses.replace`."""
        return Request(
            prompts,
            settings.sampling(max_tokens),
            model=self.target,
            stop_tokens=tuple(settings.stop_token_ids),
            min_tokens=settings.min_tokens,
            constraint=settings.constraint(),
            ignore_eos=settings.ignore_eos,
            biases={int(token): amount for token, amount in settings.logit_bias.items()},
            add_special_tokens=self.add_special_tokens,
            experts=None if self.experts is None else tuple(self.experts),
            top_experts=self.top_experts,
        )
