"""Opens models on this node. Its methods block on the disk or the network: call them through `run`."""

import asyncio
import functools
import re
import shutil
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import ParamSpec, TypeVar

from cluster.config.storage import sweep
from cluster.models.costs import costs_of
from cluster.models.files import ModelFiles, Peers
from cluster.models.locate import locate
from cluster.models.store import FORMAT, PartStore
from cluster.models.weights import Weights
from cluster.text.language import Language
from engines.errors import ModelError
from engines.interface import Engine
from engines.precision import AS_STORED
from engines.select import Opened, open_model
from topology.drafts import set_draft
from topology.state import File, LoadOptions, Model

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 16  # they mostly wait, and a download must not hold up a model that is on disk


class _Book:
    """One model at one revision. Each piece of it is made once, when it is first needed."""

    def __init__(self, model: Model, folder: Path, peers: Peers | None) -> None:
        self.files = ModelFiles(model, folder / "kept", peers)
        self.lock = threading.Lock()
        self.weights: dict[str, Weights] = {}
        self.opened: Opened | None = None
        self.languages: dict[str, Language] = {}  # by the template that replaces the model's own


class ModelRepository:
    def __init__(self, cache: Path, peers: Peers | None = None) -> None:
        self.root = cache / f"weights-{FORMAT}"
        self._peers = peers
        self._books: dict[tuple[str, str], _Book] = {}
        self._threads = ThreadPoolExecutor(THREADS, "library")
        sweep(self.root)

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, functools.partial(function, *args, **kwargs)
        )

    def describe(
        self, text: str, context: int = 0, placement: str = "auto", remembered: dict[str, Model] | None = None
    ) -> Model:
        """From a name that the user typed. Reads the model's small files and headers, but no weights."""
        try:
            found = locate(text, remembered or {})
            files = tuple(File(*item) for item in sorted(found.sizes.items()))
            bare = Model(found.name, found.folder, found.revision, files, "", 0, 0, "", ())
            opened = self._open(bare)
            if context > opened.engine.max_context:
                raise ModelError(
                    f"--context {context} is over the model's limit of {opened.engine.max_context}"
                )
            self.language(bare)
        except ModelError as error:
            raise ModelError(f"can't serve {text}: {error}") from None
        return replace(
            bare,
            engine=opened.engine.name,
            layers=opened.engine.layers,
            max_context=opened.engine.max_context,
            own_precision=AS_STORED if opened.is_gguf else opened.engine.own_precision.value,
            costs=costs_of(opened),
            ask=LoadOptions(found.precision, context, placement),
            unsplittable=opened.engine.capabilities.unsplittable,
            embeds=opened.engine.capabilities.embeds,
        )

    def with_draft(self, model: Model, text: str, remembered: dict[str, Model] | None = None) -> Model:
        """`text` is a `--draft`."""
        if text in ("ngram", "off"):
            return set_draft(model, text, None)
        drafts = {draft.name: draft for known in (remembered or {}).values() for draft in known.drafts}
        draft = self.describe(text, remembered=drafts | (remembered or {}))
        for each in (model, draft):
            if not self._open(each).engine.capabilities.paged:
                raise ModelError(f"--draft {text} needs the native engine, which doesn't run {each.name}")
        difference = self.language(draft).tokenizer.differs_from(self.language(model).tokenizer)
        if difference:
            raise ModelError(f"--draft {text} has another vocabulary than {model.name}: {difference}")
        return set_draft(model, text, draft)

    def files(self, model: Model) -> ModelFiles:
        return self._book(model).files

    def engine(self, model: Model) -> Engine:
        return self._open(model).engine

    def language(self, model: Model) -> Language:
        book = self._book(model)
        opened = self._open(model)
        with book.lock:
            template = model.ask.template
            if template not in book.languages:
                book.languages[template] = Language.open(model.name, opened, template)
            return book.languages[template]

    def opened_language(self, model: Model) -> Language | None:
        """This one doesn't block."""
        return self._book(model).languages.get(model.ask.template)

    def weights(self, model: Model) -> Weights:
        book = self._book(model)
        engine = self._open(model).engine
        made = Weights(model, engine, book.files, self.store(model), self._peers)
        return book.weights.setdefault(model.precision, made)

    def store(self, model: Model) -> PartStore:
        return PartStore(self._folder(model.name, model.revision, model.precision))

    def stored_bytes(self, name: str) -> int:
        return sum(path.stat().st_size for path in self._folder(name).rglob("*.safetensors"))

    def remove(self, name: str, keep: Collection[str] = ()) -> None:
        """Deletes what Ringlet stored of the model, except those revisions. Nobody else's files are touched."""
        for key in [key for key in list(self._books) if key[0] == name and key[1] not in keep]:
            self._books.pop(key, None)
        for folder in list(self._folder(name).glob("*")) if keep else [self._folder(name)]:
            if folder not in [self._folder(name, revision) for revision in keep]:
                shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, *names: str) -> Path:
        """Each name becomes one folder, which no other name becomes."""

        def escape(match: re.Match[str]) -> str:
            return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace"))

        return self.root.joinpath(
            *(re.sub(r"[^\w./-]|^\.", escape, name).replace("/", "+") or "%" for name in names)
        )

    def _book(self, model: Model) -> _Book:
        key = (model.name, model.revision)
        return self._books.get(key) or self._books.setdefault(
            key, _Book(model, self._folder(*key), self._peers)
        )

    def _open(self, model: Model) -> Opened:
        book = self._book(model)
        with book.lock:
            book.opened = book.opened or open_model(model.name, book.files)
            return book.opened
