"""Opens a model's files, and chooses the engine for it."""

import functools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.conversion.first_types import has_later_types
from engines.conversion.quantized.checkpoint import QuantizedCheckpoint, quantization_of
from engines.conversion.quantized.tools import TOOLS, UnreadSettings
from engines.errors import Declined, ModelError, ReadError
from engines.formats.checkpoint import INDEX, WEIGHTS, Checkpoint, Safetensors
from engines.formats.files import Files, read_json
from engines.formats.ggml import GGML_FORMATS
from engines.formats.gguf.mmproj import Mmproj
from engines.formats.gguf.model import GgufModel
from engines.groups import Division, Share
from engines.interface import Engine, MemberEngine
from engines.native.config import read_config
from engines.native.division import divide
from engines.native.engine import NativeEngine
from engines.native.member import NativeMember
from engines.native.wrappers import was_on_transformers
from engines.precision import AS_STORED, FIRST_TYPES
from engines.sentence.decoder import PooledDecoderEngine
from engines.sentence.engine import EncoderEngine, is_encoder, is_sentence_model
from engines.vision.select import Vision, vision_of

log = logging.getLogger(__name__)

NO_MMPROJ = "it is a GGUF with no mmproj file beside it"
NOT_NATIVE = "it runs on the transformers engine, which takes only text"

_QUANTIZED_SUFFIX = re.compile(
    r"[-_.](unsloth|bnb|awq|gptq|fp8|int[48]|w\da\d+|[48]-?bit)\b.*", re.IGNORECASE
)


@dataclass(frozen=True)
class Opened:
    engine: Engine
    text: Files  # the tokenizer's and the chat template's
    # For a checkpoint that is quantized already, the precisions that keep it so. The first is its own.
    kept_as: tuple[str, ...] = ()
    vision: Vision | str = ""  # or why a model that was trained to see can't do so here


class _GgufText:
    """A GGUF's tokenizer and template as files. Making them takes a second, so it waits for their first use."""

    def __init__(self, gguf: GgufModel) -> None:
        self._gguf = gguf

    @functools.cached_property
    def _contents(self) -> dict[str, bytes]:
        return self._gguf.text_files()

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(data) for name, data in self._contents.items()}

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        return bytearray(self._contents[name][offset : offset + length])


def open_model(name: str, files: Files, on_transformers: bool = False, mmproj: Files | None = None) -> Opened:
    """Reads settings and headers, but no weights. `on_transformers` is for `engine_for`."""
    if any(file.endswith(".gguf") for file in files.sizes):
        gguf = GgufModel(files)
        slow = {entry.dtype for entry in gguf.entries.values()} - {"F32", "F16", "BF16", *GGML_FORMATS}
        if slow:
            log.warning(
                "%s has tensors of type %s, which have no kernel. They are unpacked and held as q8, in more memory.",
                name,
                ", ".join(sorted(slow)),
            )
        kept_as = (FIRST_TYPES, AS_STORED) if has_later_types(gguf) else (FIRST_TYPES,)
        vision = _gguf_vision(name, gguf, mmproj) if mmproj else NO_MMPROJ
        return Opened(NativeEngine(read_config(gguf.config), gguf), _GgufText(gguf), kept_as, vision)
    if "config.json" not in files.sizes:
        raise ModelError("there is no config.json")
    config = read_json(files, "config.json")
    if config.get("transformers_weights", WEIGHTS) not in (None, WEIGHTS, INDEX):
        raise ModelError(f"config.json: transformers_weights names another file than {WEIGHTS}")
    quantization = quantization_of(config)
    if quantization and quantization[0] != "mxfp4":  # gpt-oss's own form, which its engine reads
        return _open_quantized(name, config, files, *quantization)
    if is_sentence_model(config, files):
        embedder = EncoderEngine(config, files) if is_encoder(config) else PooledDecoderEngine(config, files)
        return Opened(embedder, files)
    checkpoint = Safetensors(files)
    engine = engine_for(config, checkpoint, on_transformers)
    if isinstance(engine, NativeEngine):
        return Opened(engine, files, vision=vision_of(config, checkpoint))
    return Opened(engine, files, vision=NOT_NATIVE if config.get("vision_config") else "")


def _gguf_vision(name: str, gguf: GgufModel, files: Files) -> Vision | str:
    """No fault in the mmproj keeps the model from serving text."""
    try:
        mmproj = Mmproj(files, gguf.config)
        vision = vision_of(mmproj.config, mmproj)
    except ReadError:
        raise  # the result is kept, so the caller must try again
    except ModelError as error:
        vision = str(error)
    if isinstance(vision, str):
        vision = f"{min(files.sizes)} can't be used: {vision}"
        log.warning("%s takes no images, since %s", name, vision)
    return vision


def engine_for(config: Mapping[str, Any], checkpoint: Checkpoint, on_transformers: bool = False) -> Engine:
    """Returns the native engine or, if that declines the model, the transformers engine.

    With `on_transformers`, a family that has become native runs where release 70dc826 runs it.
    """
    try:
        if not (on_transformers and was_on_transformers(config)):
            return NativeEngine(read_config(config), checkpoint)
    except Declined as declined:
        log.debug("Trying the transformers engine, since %s", declined)
    from engines.hf.engine import HfEngine  # importing transformers takes seconds

    return HfEngine(config, checkpoint)


def _open_quantized(
    name: str, config: Mapping[str, Any], files: Files, tool: str, settings: Mapping[str, Any]
) -> Opened:
    if tool not in TOOLS or is_sentence_model(config, files):
        raise _refusal(name, config, f"{tool}, which Ringlet doesn't read")
    try:
        checkpoint = QuantizedCheckpoint(Safetensors(files), tool, settings)
        engine = NativeEngine(read_config(config), checkpoint)
        return Opened(engine, files, (checkpoint.precision,), vision_of(config, checkpoint))
    except UnreadSettings as unread:
        raise _refusal(name, config, f"{tool} and {unread}, which Ringlet doesn't read") from None
    except Declined as declined:
        raise _refusal(name, config, f"{tool}, which only the native engine reads, and {declined}") from None


def _refusal(name: str, config: Mapping[str, Any], quantized_with: str) -> ModelError:
    recorded = str(config.get("_name_or_path", ""))
    original = _QUANTIZED_SUFFIX.sub(
        "", recorded if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", recorded) else name
    )
    instead = f", which is probably {original}" if original != name else ""
    return ModelError(
        f"it was quantized with {quantized_with}. "
        f"Use the original model{instead}, with :q4 after its name, or a GGUF of it"
    )


def division_of(engine: Engine) -> Division:
    """Says how a group of nodes would divide the model, or why none can."""
    if engine.capabilities.embeds:
        return Division(refusal="it is a sentence model")
    if not isinstance(engine, NativeEngine):
        return Division(refusal=f"it runs on the {engine.name} engine")
    return divide(engine)


def member_engine(engine: Engine, share: Share) -> MemberEngine:
    """Returns the engine for one member of a group, or raises ModelError if no group can divide the model."""
    refusal = division_of(engine).refusal
    if refusal:
        raise ModelError(f"no group can divide it: {refusal}")
    assert isinstance(engine, NativeEngine)
    return NativeMember(engine, share)
