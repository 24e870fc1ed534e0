"""What the node's own routes take. No other server's clients call them, so an unknown field is a mistake."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from cluster.api.fields import Fields
from cluster.config.parsers import REPLICAS_PATTERN

Typed = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]  # a name or a path


class _Closed(Fields):
    model_config = ConfigDict(extra="forbid")


class ModelName(_Closed):
    model: Typed


class ModelLoad(ModelName):
    context: int | None = Field(default=None, ge=2, lt=2**31)
    kv: Literal["f16", "q8"] | None = None
    split: Literal["auto", "layers", "tensors"] | None = None
    draft: Typed | None = None
    replicas: Annotated[int, Field(ge=1, le=999)] | Annotated[str, Field(pattern=REPLICAS_PATTERN)] | None = (
        None
    )
    dry_run: bool = False


class Search(_Closed):
    words: str = Field("", max_length=200, description="With none, the hub is not asked.")


class Markdown(_Closed):
    text: str = Field(max_length=200_000)


class AdapterName(_Closed):
    name: str


class AdapterLoad(AdapterName):
    source: Typed
    model: str = ""
