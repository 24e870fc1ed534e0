"""Opens each model's Language once."""

import threading
from collections.abc import Collection

from cluster.budget.sandbox import OverBudget
from cluster.budget.work import RequestBudget
from cluster.models.repository import ModelRepository
from cluster.protocol.errors import RequestError
from cluster.text.language import Language
from cluster.text.style import Style, style_of
from cluster.text.template import ChatTemplate
from engines.errors import ModelError
from topology.state import Model


class _RevisionLanguages:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_options: dict[tuple[str, str], Language] = {}


class LanguageCache:
    """Opens each model's Language once. Any thread may use it."""

    def __init__(self, repository: ModelRepository, budget: RequestBudget | None = None) -> None:
        """With a budget, templates are probed in its sandbox. Without one they are trusted."""
        self._budget = budget
        self._repository = repository
        self._revisions: dict[tuple[str, str], _RevisionLanguages] = {}

    async def load(self, model: Model) -> Language:
        """Returns the model's Language. Only the first call leaves the event loop."""
        language = self._revision(model).by_options.get(_options(model))
        return language or await self._repository.run(self.open, model)

    def open(self, model: Model) -> Language:
        """Returns the model's Language. The first call blocks on the disk or the network."""
        revision = self._revision(model)
        options = _options(model)
        with revision.lock:
            if options not in revision.by_options:
                opened = self._repository.open(model)
                revision.by_options[options] = Language.open(
                    model.name, opened, model.ask.template, self._probe
                )
            return revision.by_options[options]

    def forget(self, name: str, keep: Collection[str] = ()) -> None:
        """Drops the Languages of the model, except for those revisions."""
        for known_name, revision in list(self._revisions):
            if known_name == name and revision not in keep:
                self._revisions.pop((name, revision), None)

    def _probe(self, template: ChatTemplate) -> Style:
        if not self._budget:
            return style_of(template)
        try:
            return self._budget.wait_for_sandbox(style_of, template)
        except OverBudget as error:
            raise ModelError(f"the chat template can't be used: a dry run of it {error}") from None
        except RequestError as error:  # the node is short of memory or processes, which may pass
            raise OSError(str(error)) from None

    def _revision(self, model: Model) -> _RevisionLanguages:
        return self._revisions.setdefault((model.name, model.revision), _RevisionLanguages())


def _options(model: Model) -> tuple[str, str]:
    """Returns what a Language depends on beside the model's revision."""
    return model.ask.template, model.mmproj_revision
