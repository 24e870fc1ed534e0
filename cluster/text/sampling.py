"""The sampling settings that a model's authors chose, and where they stand among a request's."""

import logging
from typing import Any

from cluster.protocol.limits import Limits
from cluster.protocol.request import Options
from cluster.protocol.sampling import SamplingFields, declared_fields
from engines.formats.files import Files, read_json

log = logging.getLogger(__name__)

_FIELDS = [field for field in declared_fields(SamplingFields) if field[0] != "seed"]


def model_defaults(name: str, files: Files) -> Options:
    """Reads generation_config.json. A value that a request couldn't have is left out, with a warning."""
    settings = read_json(files, "generation_config.json")
    found: dict[str, Any] = {}
    for field, number, accepts in _FIELDS:
        value = settings.get(field)
        if value is None:
            continue
        if type(value) in (int, float) and _within(value, accepts.limits) and number(value) == value:
            found[field] = number(value)
        else:
            log.warning(
                "%s has the default %s = %.40r, which is out of range and ignored.", name, field, value
            )
    if found.get("top_k") == -1:
        found["top_k"] = 0
    if settings.get("do_sample") is False:
        found["temperature"] = 0.0
    return Options(**found)


def with_defaults(given: Options, model: Options, dialect: Options) -> Options:
    """Completes what a request and its adapter gave.

    A model's settings were tuned together, so they apply only if no sampling field but the seed was given.
    """
    if all(getattr(given, field) is None for field, _, _ in _FIELDS):
        given = given.over(model)
    return given.over(dialect)


def _within(value: float, limits: Limits) -> bool:
    return (
        (limits.ge is None or value >= limits.ge)
        and (limits.gt is None or value > limits.gt)
        and (limits.le is None or value <= limits.le)
        and (limits.lt is None or value < limits.lt)
    )
