"""The options of a node as the user gives them, on the command line or from Python, and their checks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic can't read typing's own before Python 3.12

from cluster.config.addresses import parse_host, parse_peer
from cluster.config.home import check_key
from cluster.config.settings import Budget, Settings, parse_pair, read_template
from cluster.protocol.errors import SetupError

Many = str | Sequence[str] | None
Port = Annotated[int, Field(ge=0, le=65535)] | None


@with_config(ConfigDict(extra="forbid"))
class Flags(TypedDict, total=False):
    """Named as the flags of `ringlet serve` are. None leaves one at its default."""

    model: str | Path | Sequence[str | Path] | None
    key: str | None
    api_key: str | None
    name: str | None
    host: str | None
    port: Port
    peer_port: Port
    peer: Many
    no_mdns: bool
    memory: Many
    device: Many
    threads: Annotated[int, Field(ge=1, le=1024)] | None
    kernels: str | None
    placement: Literal["auto", "memory"] | None
    context: Annotated[int, Field(ge=2, lt=2**31)] | None
    draft: str | None
    adapter: Many
    experts: str | Path | None
    alias: Many
    chat_template: str | Path | None
    cors_origin: Many
    home: str | Path | None


def settings_from(given: Mapping[str, object]) -> Settings:
    flags = _validated(given)
    key = flags.get("key")
    name = flags.get("name")
    host = flags.get("host")
    home = flags.get("home")
    experts = flags.get("experts")
    template = flags.get("chat_template")
    if template and not flags.get("model"):
        raise SetupError("--chat-template needs a --model to belong to")
    return Settings(
        models=_each(flags.get("model")),
        key=None if key is None else check_key(key),
        api_key=_token(flags.get("api_key")),
        name=None if name is None else _name(name),
        host=parse_host(host) if host else None,
        port=flags.get("port"),
        peer_port=flags.get("peer_port"),
        peers=tuple(map(parse_peer, _each(flags.get("peer")))),
        mdns=not flags.get("no_mdns"),
        memory=tuple(map(Budget.parse, _each(flags.get("memory")))),
        devices=_each(flags.get("device")),
        threads=flags.get("threads"),
        kernels=flags.get("kernels") or "auto",
        placement=flags.get("placement") or "auto",
        context=flags.get("context"),
        home=None if home is None else Path(home),
        draft=flags.get("draft") or "",
        adapters=tuple(parse_pair("--adapter", "NAME=SOURCE", text) for text in _each(flags.get("adapter"))),
        experts=Path(experts) if experts else None,
        aliases=tuple(parse_pair("--alias", "NAME=MODEL", text) for text in _each(flags.get("alias"))),
        chat_template=read_template(Path(template)) if template else "",
        cors_origins=_each(flags.get("cors_origin")),
    )


def _validated(given: Mapping[str, object]) -> Flags:
    try:
        return TypeAdapter(Flags).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(Flags.__annotations__)
            raise SetupError(
                f"there is no option {first['loc'][0]!r}. These are the options: {known}"
            ) from None
        raise SetupError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None


def _each(value: str | Path | Sequence[str | Path] | None) -> tuple[str, ...]:
    return tuple(map(str, [value] if isinstance(value, str | Path) else value or ()))


def _token(text: str | None) -> str | None:
    if text is not None and not (text.isascii() and text.isprintable() and text == text.strip() != ""):
        raise SetupError("--api-key must be printable ASCII, not empty, and without spaces at its ends")
    return text


def _name(text: str) -> str:
    if not 0 < len(text) <= 100:
        raise SetupError("--name must have 1 to 100 characters")
    return text.encode(errors="replace").decode()
