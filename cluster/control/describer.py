"""Makes a model's catalog record from a name that the user typed."""

from dataclasses import replace

from cluster.models.costs import costs_of, recorded_division
from cluster.models.gguf_names import stem_of
from cluster.models.locate import Location, locate
from cluster.models.names import NoSuchModel
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from engines.errors import ModelError
from topology.drafts import set_draft
from topology.state import NEWLY_NATIVE_ENGINE, TRANSFORMERS_ENGINE, File, LoadOptions, Model
from topology.wanted import with_layer_costs, with_mmproj


class ModelDescriber:
    """Its methods block on the disk or the network: call them through `ModelRepository.run`.

    They take `known` records by name. A known model from the hub stays at its revision, and needs no network.
    """

    def __init__(self, repository: ModelRepository, languages: LanguageCache) -> None:
        self._repository = repository
        self._languages = languages

    def describe(
        self,
        text: str,
        context: int = 0,
        placement: str = "auto",
        known: dict[str, Model] | None = None,
        older_peers: bool = False,
    ) -> Model:
        """Reads the model's small files and headers, but no weights.

        A known revision keeps its engine. With `older_peers`, a new one gets the engine that protocol 1 has for it.
        """
        try:
            found = locate(text, known or {}, self._repository.folder_revisions)
            recorded = (known or {}).get(found.name)
            if recorded and recorded.revision == found.revision and not recorded.removed:
                wanted_engine = recorded.engine
            else:
                wanted_engine = TRANSFORMERS_ENGINE if older_peers else ""
            located = replace(_record(found), engine=wanted_engine)
            opened = self._repository.open(located)
            engine = opened.engine
            if context > engine.max_context:
                raise ModelError(f"--context {context} is over the model's limit of {engine.max_context}")
            self._languages.open(located)  # a bad tokenizer is refused now, and not at the first request
        except ModelError as error:
            kind = NoSuchModel if isinstance(error, NoSuchModel) else ModelError
            raise kind(f"can't serve {text}: {error}") from None
        return replace(
            located,
            engine=NEWLY_NATIVE_ENGINE if engine.capabilities.replaces_transformers else engine.name,
            layers=engine.layers,
            max_context=engine.max_context,
            own_precision=opened.kept_as[0] if opened.kept_as else engine.own_precision.value,
            costs=costs_of(opened),
            ask=LoadOptions(found.precision, context, placement),
            unsplittable=engine.capabilities.unsplittable,
            embeds=engine.capabilities.embeds,
            division=recorded_division(opened),
        )

    def with_layer_costs(self, model: Model) -> Model:
        """Completes a record of protocol 1, if this node can read the model."""
        try:
            return with_layer_costs(
                model, replace(model, costs=costs_of(self._repository.open(model), model.kv))
            )
        except (ModelError, OSError):
            return model

    def with_found_mmproj(self, model: Model, known: dict[str, Model]) -> Model:
        """Gives a repository's GGUF the mmproj that its record lacks, as one of release 70dc826 does."""
        if model.mmproj or "/" not in model.name or not any(stem_of(file.name) for file in model.files):
            return model
        try:
            found = locate(model.name, known, self._repository.folder_revisions).mmproj
            if found is None:
                return model
            seeing = replace(model, mmproj=(_record(found),))
            return with_mmproj(model, replace(seeing, costs=costs_of(self._repository.open(seeing))))
        except (ModelError, OSError):
            return model

    def with_template(self, model: Model, template: str) -> Model:
        """Returns the model with that chat template in place of its own, or refuses the template."""
        model = replace(model, ask=replace(model.ask, template=template))
        fault = self._languages.open(model).replacement_fault
        if fault:
            raise ModelError(f"the template given with --chat-template can't be used: {fault}")
        return model

    def with_kv(self, model: Model, kv: str) -> Model:
        """Returns the model with its KV in that precision, as `--kv` does. A sentence model has no KV."""
        if not kv or model.embeds:
            return model
        opened = self._repository.open(model)
        if kv == "q8" and not opened.engine.capabilities.paged:
            raise ModelError(f"--kv q8 needs the native engine, and {model.name} runs on {model.engine}")
        plain = replace(model, ask=replace(model.ask, kv=kv), costs=costs_of(opened, kv), drafts=())
        return set_draft(plain, model.ask.draft, next(iter(model.drafts), None))

    def with_split(self, model: Model, split: str) -> Model:
        """Returns the model as `--split` asks. A record of an older release learns how a group divides it."""
        if not split:
            return model
        if split == "tensors" and not model.division.portions:
            model = replace(model, division=recorded_division(self._repository.open(model)))
        return replace(model, ask=replace(model.ask, split="" if split == "auto" else split))

    def with_draft(self, model: Model, text: str, known: dict[str, Model] | None = None) -> Model:
        """Returns the model with the draft that `text` names, as `--draft` does."""
        if text in ("ngram", "off"):
            return set_draft(model, text, None)
        known = known or {}
        known_drafts = {draft.name: draft for record in known.values() for draft in record.drafts}
        draft = self.describe(text, known=known_drafts | known)
        for each in (model, draft):
            if each.embeds:
                raise ModelError(f"--draft {text} is for models that write text, and {each.name} writes none")
            if not self._repository.engine(each).capabilities.paged:
                raise ModelError(f"--draft {text} needs the native engine, which doesn't run {each.name}")
        draft_tokenizer = self._languages.open(draft).tokenizer
        difference = draft_tokenizer.differs_from(self._languages.open(model).tokenizer)
        if difference:
            raise ModelError(f"--draft {text} has another vocabulary than {model.name}: {difference}")
        return set_draft(model, text, draft)


def _record(found: Location) -> Model:
    """Returns a record that says only where the files are."""
    return Model(
        name=found.name,
        folder=found.folder,
        revision=found.revision,
        files=tuple(File(name, size) for name, size in sorted(found.sizes.items())),
        engine="",
        layers=0,
        max_context=0,
        own_precision="",
        costs=(),
        preset=found.preset,
        mmproj=(_record(found.mmproj),) if found.mmproj else (),
    )
