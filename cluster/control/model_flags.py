"""The models that `--model` names, with `--context`, `--draft` and `--chat-template`."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.control.catalog import Catalog
from cluster.control.describer import ModelDescriber
from cluster.peers.roster import JOINING_SECONDS, Roster
from cluster.protocol.errors import SetupError
from topology.state import Model


def describe_flagged_models(
    describer: ModelDescriber, settings: Settings, stored: Iterable[Model]
) -> list[Model]:
    """Returns their records in the order of the flags. It blocks."""
    known = {model.name: model for model in stored}
    models: dict[str, Model] = {}
    for rank, text in enumerate(settings.models):
        model = describer.describe(text, settings.context or 0, settings.placement, known)
        model = replace(model, rank=rank)
        if rank == 0:
            model = replace(model, ask=replace(model.ask, template=settings.chat_template))
        if settings.draft in ("ngram", "off") or (settings.draft and rank == 0):
            model = describer.with_draft(model, settings.draft, known)
        if model.name in models:
            raise SetupError(f"--model names {model.name} twice; a cluster serves a model at one precision")
        models[model.name] = model
    return list(models.values())


async def publish_on_joining(models: Sequence[Model], catalog: Catalog, roster: Roster) -> None:
    """Publishes the models again if the node soon meets a cluster, whose records may have overridden them."""
    deadline = time.monotonic() + JOINING_SECONDS
    while not roster.peers():
        await roster.changed.next().wait()
    if time.monotonic() < deadline:
        for model in models:
            catalog.model_list.publish(model)
