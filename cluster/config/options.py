"""Turns options, as a user gives them on the command line or from Python, into `Settings`."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from cluster.config.config_file import Option, locating_errors
from cluster.config.flags import Flag, Takes
from cluster.config.settings import FLAGS, Settings
from cluster.protocol.errors import SetupError

_TYPES: dict[Takes, Any] = {
    Takes.TEXT: str,
    Takes.TEXT_OR_PATH: str | Path,
    Takes.PATH: str | Path,
    Takes.NUMBER: int,
    Takes.NOTHING: bool,
}


def settings_from(options: Mapping[str, object]) -> Settings:
    """Checks and parses options that are keyed by `Flag.name`. One that is missing or None keeps its default."""
    given = _validated(options)
    for flag in FLAGS.values():
        if flag.needs and given[flag.name] and not given[flag.needs]:
            raise SetupError(f"--{flag.dashed} needs a --{flag.needs.replace('_', '-')} to belong to")
    settings: dict[str, Any] = {}
    for setting, flag in FLAGS.items():
        value = given[flag.name]
        if value is None:
            continue
        if flag.repeatable:
            values = [value] if isinstance(value, str | Path) else value
            settings[setting] = tuple(_parsed(flag, each) for each in values)
        elif value != "" or flag.keeps_empty:
            settings[setting] = _parsed(flag, value)
    parsed = Settings(**settings)
    _check_backend(parsed)
    return parsed


def settings_with_file(given: Mapping[str, object], from_file: Mapping[str, Option]) -> Settings:
    """Like `settings_from`. The options of `config.toml` stand in for those that are not given."""
    names = {flag.name for flag in FLAGS.values()} - given.keys()
    used = {name: option for name, option in from_file.items() if name in names}
    for name, option in used.items():
        with option.blamed():
            _check_alone(option.flag, _validated({name: option.value})[name])
    with locating_errors(used):
        return settings_from({**given, **{name: option.value for name, option in used.items()}})


def _check_alone(flag: Flag, value: Any) -> None:
    for each in value if isinstance(value, list) else [value]:
        if each != "":
            _parsed(flag, each)


def _check_backend(settings: Settings) -> None:
    """Refuses `--kernels` or a `--device` that the chosen backend doesn't have."""
    backend = settings.backend
    if backend == "auto":
        return
    owner = "torch" if settings.kernels == "torch" else "core"
    if settings.kernels != "auto" and backend != owner:
        raise SetupError(
            f"--kernels {settings.kernels} means --backend {owner}, not {backend}; drop one of them"
        )
    for device in settings.devices:
        name = device.strip().lower()
        if backend == "core" and name != "cpu":
            raise SetupError(f"--backend core runs only on the CPU, not on --device {device}")
        if backend != "ggml" and name.startswith("vulkan"):
            raise SetupError(f"--device {device} needs --backend ggml, not {backend}")


def accepted_type(flag: Flag) -> Any:
    """Returns the type of the flag's keyword in `ringlet.Node`."""
    one = Literal[flag.choices] if flag.choices else _TYPES[flag.takes]
    if flag.takes is Takes.NOTHING:
        return one
    if flag.repeatable:
        return one | Sequence[one] | None  # type: ignore[valid-type]
    if flag.limits:
        return Annotated[one, Field(**vars(flag.limits))] | None
    return one | None


@functools.cache
def _options_model() -> type[BaseModel]:
    fields: dict[str, Any] = {flag.name: (accepted_type(flag), None) for flag in FLAGS.values()}
    return create_model("NodeOptions", __config__=ConfigDict(extra="forbid"), **fields)


def _validated(options: Mapping[str, object]) -> dict[str, Any]:
    try:
        return dict(_options_model().model_validate(options))
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            known = ", ".join(flag.name for flag in FLAGS.values())
            raise SetupError(f"there is no option {name!r}. These are the options: {known}") from None
        raise SetupError(f"--{name.replace('_', '-')}: {first['msg']}") from None


def _parsed(flag: Flag, value: Any) -> Any:
    if flag.takes is Takes.PATH:
        value = Path(value)
    return flag.parse(value) if flag.parse else value
