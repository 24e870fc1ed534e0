"""What the routes that load and pull models share: from a typed name to a record, and from that to stored weights."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace

from cluster.control.catalog import Catalog
from cluster.control.describer import ModelDescriber
from cluster.control.snapshot import Snapshot
from cluster.models.names import NoSuchModel
from cluster.models.recommended import recommended
from cluster.models.repository import ModelRepository
from cluster.models.resolve import resolve
from cluster.models.spellings import is_from_ollama
from cluster.protocol.errors import InvalidRequest, Unavailable
from cluster.tasks import stop_all
from engines.errors import ModelError
from engines.interface import shard_parts
from topology.drafts import set_draft
from topology.layers import as_planned_by
from topology.placement import offers
from topology.preview import disk_bytes
from topology.reconcile import deployments
from topology.settling import settle
from topology.sizes import show_bytes
from topology.state import Model, NodeState
from topology.wanted import with_mmproj

PROGRESS_SECONDS = 0.25
SPREAD_SECONDS = 5  # for every node to hear of a change. One that takes longer catches up by itself.
SPREAD_POLL_SECONDS = 0.05


class UnknownName(InvalidRequest):
    """No model has the name, here or on the hub."""


class ModelManager:
    def __init__(
        self,
        catalog: Catalog,
        snapshot: Snapshot,
        repository: ModelRepository,
        describer: ModelDescriber,
        placement: str,
        split: str = "",
    ) -> None:
        self._catalog = catalog
        self._snapshot = snapshot
        self._repository = repository
        self._describer = describer
        self._placement = placement or "auto"
        self._split = split

    async def describe(self, text: str, context: int = 0) -> Model:
        """Returns the record that the text asks for, or raises InvalidRequest.

        A model that the cluster knows goes by its API name too, on any node, and keeps its settings.
        """
        known = self._known()
        try:
            name, precision = await self._repository.run(resolve, text, known)
        except ModelError as error:
            raise InvalidRequest(f"can't serve {text}: {error}", "model") from None
        old = known.get(name)
        if old is None:
            model = await self._describe_new(text, context, known)
        elif is_from_ollama(old):  # `ollama create` may have made it again
            model = await self._describe_new(text, context, known)
            if model.revision == old.revision:
                updated = with_mmproj(replace(old, preset=model.preset), model)
                model = await self._asked_again(updated, precision, context)
        else:
            old = await self._repository.run(self._describer.with_found_mmproj, old, known)
            model = await self._asked_again(old, precision, context)
        if any(adapter.name == model.name for adapter in self._catalog.adapters()):
            raise InvalidRequest(
                f"an adapter is called {model.name}; unload it, or rename the model's folder", "model"
            )
        return model

    async def with_kv(self, model: Model, kv: str) -> Model:
        try:
            return await self._repository.run(self._describer.with_kv, model, kv)
        except (ModelError, OSError) as error:
            raise InvalidRequest(str(error), "kv") from None

    async def with_split(self, model: Model, split: str) -> Model:
        try:
            return await self._repository.run(self._describer.with_split, model, split)
        except (ModelError, OSError) as error:
            raise InvalidRequest(str(error), "split") from None

    async def with_draft(self, model: Model, draft: str) -> Model:
        try:
            return await self._repository.run(self._describer.with_draft, model, draft, self._known())
        except (ModelError, OSError) as error:
            raise InvalidRequest(str(error), "draft") from None

    def register(self, model: Model) -> bool:
        """Makes the model known without loading it, and says whether it is new. One that runs keeps its precision."""
        old = self._known().get(model.name)
        if old is None or old.revision != model.revision:
            self._catalog.add(replace(model, unloaded=old is None or old.unloaded), afresh=False)
        elif old.unloaded and model.ask.precision not in ("", old.precision or old.ask.precision):
            self._catalog.add(replace(model, unloaded=True), afresh=False)
        elif (old.preset, old.mmproj) != (model.preset, with_mmproj(old, model).mmproj):
            self._catalog.model_list.amend(with_mmproj(replace(old, preset=model.preset), model))
        return old is None

    async def download(self, model: Model) -> AsyncGenerator[float, None]:
        """Stores all of a known model's parts on this node, and yields the share that is done as it goes.

        There is nothing to do for files that are on a node's disk already, or for weights that are running.
        """
        nodes = self._snapshot()
        model = settle(offers(nodes, model.name), as_planned_by(nodes, model))
        if model.folder or any(each.plan.model.weights == model.weights for each in deployments(nodes)):
            return
        try:
            missing = await self._repository.run(self._missing_layers, model)
            if missing:
                async with contextlib.aclosing(self._fetch(model, missing)) as shares:
                    async for share in shares:
                        yield share
        except (ModelError, OSError) as error:
            raise Unavailable(f"can't download {model.name}: {error}") from None

    async def spread(self) -> None:
        """Waits, for a while, until every node has heard this node's records."""
        versions = {model.name: model.version for model in self._catalog.model_records()}

        def has_heard(node: NodeState) -> bool:
            own = {model.name: model.version for model in node.models}
            return all(own.get(name, -1) >= version for name, version in versions.items())

        for _ in range(round(SPREAD_SECONDS / SPREAD_POLL_SECONDS)):
            if all(map(has_heard, self._snapshot()[1:])):
                return
            await asyncio.sleep(SPREAD_POLL_SECONDS)

    def _known(self) -> dict[str, Model]:
        return {model.name: model for model in self._catalog.models()}

    async def _describe_new(self, text: str, context: int, known: dict[str, Model]) -> Model:
        older_peers = any(node.protocol < 2 for node in self._snapshot())
        try:
            model = await self._repository.run(
                self._describer.describe, text, context, self._placement, known, older_peers
            )
        except (ModelError, OSError) as error:
            entry = recommended(text)  # Ollama's own file of that name may be one that only Ollama reads
            hint = f" (On the hub it is {entry.name}.)" if entry and entry.name not in str(error) else ""
            kind = UnknownName if isinstance(error, NoSuchModel) else InvalidRequest
            raise kind(f"{error}{hint}", "model") from None
        old = known.get(model.name)
        model = await self.with_split(model, self._split)
        if old and old.folder == model.folder:  # named by its path
            model = await self.with_split(model, old.ask.split)
            model = replace(
                model, ask=replace(model.ask, template=old.ask.template, replicas=old.ask.replicas)
            )
            if old.engine == model.engine:
                model = await self.with_kv(model, old.ask.kv)
            return set_draft(model, old.ask.draft, next(iter(old.drafts), None))
        return model

    async def _asked_again(self, model: Model, precision: str, context: int) -> Model:
        if context > model.max_context:
            raise InvalidRequest(
                f"--context {context} is over the model's limit of {model.max_context}", "context"
            )
        if not model.settled:  # it may have been refused for figures that count each layer as the largest
            model = await self._repository.run(self._describer.with_layer_costs, model)
        pulled_as = model.ask.precision if model.unloaded else ""
        ask = replace(
            model.ask,
            precision=precision or model.precision or pulled_as,
            context=context or model.ask.context,
        )
        return replace(model, ask=ask, precision="", context=0, unloaded=False)

    def _missing_layers(self, model: Model) -> list[int]:
        """Lists the layers to download. It raises ModelError if the disk can't hold them."""
        if self._repository.files(model).is_local:
            return []
        weights = self._repository.weights(model)
        missing = sorted(set(range(model.layers)) - set(weights.stock()))
        needed = sum(disk_bytes(model, range(layer, layer + 1)) for layer in missing)
        free = weights.store.free_bytes()
        if needed > free:
            raise ModelError(f"it needs {show_bytes(needed)} of disk, and this node has {show_bytes(free)}")
        return missing

    async def _fetch(self, model: Model, layers: list[int]) -> AsyncGenerator[float, None]:
        parts = [part for layer in layers for part in shard_parts(range(layer, layer + 1))]
        all_parts = len(shard_parts(range(model.layers)))
        counts = [0]
        fetching = asyncio.create_task(self._repository.fetch(model, parts, counts.append))
        try:
            while not fetching.done():
                yield 1 - (len(parts) - counts[-1]) / all_parts
                await asyncio.wait([fetching], timeout=PROGRESS_SECONDS)
                if model.name not in self._known():
                    raise ModelError("it was removed meanwhile")
            fetching.result()
            yield 1
        finally:
            await stop_all([fetching])
