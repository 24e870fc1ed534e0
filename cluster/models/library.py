"""Opens models on this node. Everything here may block on the disk or the network."""

import functools
import logging
import re
import threading
from dataclasses import dataclass
from pathlib import Path

from cluster.models.folder import Folder
from cluster.models.hub import HubFiles, look_up
from cluster.models.names import split_precision
from cluster.models.store import FORMAT, Damaged, PartStore
from cluster.models.template import ChatTemplate
from cluster.models.tokenizer import Tokenizer
from engines.checkpoint import Checkpoint, Files, read_json
from engines.errors import ModelError
from engines.interface import Engine, Part, shard_parts
from engines.precision import Precision
from engines.select import engine_for
from topology.placement import CPU_FRAME_TOKENS, GPU_FRAME_TOKENS
from topology.state import Ask, Cost, File, Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Language:
    """What an entry node needs of a model."""

    tokenizer: Tokenizer
    template: ChatTemplate
    vocab_size: int


class Weights:
    """A model's parts at one precision: from the store, or else converted into it."""

    def __init__(self, files: Folder | HubFiles, precision: Precision, store: PartStore) -> None:
        self.engine = _engine(files)
        self.precision = precision
        self._files, self._store = files, store

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._files)

    def fetch(self, part: str) -> None:
        if not self._store.has(part):
            self._store.write(part, self.engine.convert(part, self._checkpoint, self.precision))

    def read(self, part: str) -> Part:
        self.fetch(part)
        try:
            return self._store.read(part)
        except Damaged as error:
            log.warning("%s; fetching it again", error)
        self.fetch(part)
        return self._store.read(part)

    def stock(self) -> tuple[int, ...]:
        """The layers that need no download."""
        files = self._files
        local = isinstance(files, Folder) or all(
            files.local_path(n) for n in files.sizes if n.endswith(".safetensors")
        )
        layers = range(self.engine.layers)
        return tuple(i for i in layers if local or all(map(self._store.has, shard_parts(range(i, i + 1)))))


class Library:
    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._languages: dict[tuple[str, str], Language] = {}
        self._stores: dict[Path, PartStore] = {}

    def describe(self, text: str, context: int, placement: str, rank: int) -> Model:
        """From a name that the user typed. Reads the model's small files and headers, but no weights."""
        name, precision = split_precision(text)
        try:
            name, folder, revision, sizes = _locate(name)
            files = self._files(name, folder, revision, sizes)
            engine = _engine(files)
            engine.check(Checkpoint(files))
            if context > engine.max_context:
                raise ModelError(f"--context {context} is over the model's limit of {engine.max_context}")
            model = Model(
                name=name,
                folder=folder,
                revision=revision,
                files=tuple(File(*item) for item in sorted(sizes.items())),
                engine=engine.name,
                layers=engine.layers,
                max_context=engine.max_context,
                own_precision=engine.own_precision.value,
                costs=_costs(engine),
                ask=Ask(precision, context, placement),
                rank=rank,
            )
            self.language(model)
        except ModelError as error:
            raise ModelError(f"can't serve {text}: {error}") from None
        return model

    def language(self, model: Model) -> Language:
        key = (model.name, model.revision)
        with self._lock:
            if key not in self._languages:
                files = self._files_of(model)
                self._languages[key] = Language(
                    Tokenizer(files), ChatTemplate(files), _engine(files).vocab_size
                )
            return self._languages[key]

    def weights(self, model: Model) -> Weights:
        files = self._files_of(model)
        revision = f"{model.revision}-{files.stamp()}" if isinstance(files, Folder) else model.revision
        folder = self._folder(model.name, revision) / model.precision
        return Weights(files, Precision(model.precision), self._stores.setdefault(folder, PartStore(folder)))

    def _folder(self, name: str, revision: str) -> Path:
        safe = (re.sub(r"[^\w.-]|^\.", "_", part.replace("/", "--")) for part in (name, revision))
        return self._cache.joinpath(f"weights-{FORMAT}", *safe)

    def _files_of(self, model: Model) -> Folder | HubFiles:
        files = self._files(model.name, model.folder, model.revision, {f.name: f.size for f in model.files})
        if isinstance(files, Folder) and files.revision() != model.revision:
            raise ModelError(f"{model.folder} holds other files here than those that the cluster serves")
        return files

    def _files(self, name: str, folder: str, revision: str, sizes: dict[str, int]) -> Folder | HubFiles:
        return (
            Folder(Path(folder)) if folder else HubFiles(name, revision, sizes, self._folder(name, revision))
        )


def _locate(name: str) -> tuple[str, str, str, dict[str, int]]:
    """The model's API name, its folder if it has one, its revision and its files' sizes."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        folder = Folder(path)
        stem = path.resolve().name if path.name in ("", "..") else path.name
        return stem, str(path.resolve()), folder.revision(), dict(folder.sizes)
    if path.is_file():
        raise ModelError("that is a file; name the folder that holds config.json and the safetensors weights")
    if ":" in name and not path.drive:
        raise ModelError(
            f"{name.rpartition(':')[2]!r} is not a precision; choose from {', '.join(Precision)}"
        )
    if path.is_absolute() or name.startswith("."):
        raise ModelError("there is no such folder")
    return name, "", *look_up(name)


def _engine(files: Files) -> Engine:
    if "config.json" not in files.sizes:
        raise ModelError("there is no config.json")
    return engine_for(read_json(files, "config.json"))


def _costs(engine: Engine) -> tuple[Cost, ...]:
    return tuple(
        Cost(precision.value, on_core, size.layer, size.head, size.page, size.working)
        for precision in Precision
        for on_core, rows in ((True, CPU_FRAME_TOKENS), (False, GPU_FRAME_TOKENS))
        for size in [engine.footprint(precision, rows, on_core)]
    )
