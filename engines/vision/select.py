"""Says whether a model can see, and what the cluster asks of its image encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from engines.backends.interface import Backend
from engines.backends.tensors import tensor_backend
from engines.buffers import HiddenStates
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint
from engines.formats.config_json import ConfigJson
from engines.formats.pieces import Pieces
from engines.interface import Part
from engines.vision.layouts import LAYOUTS, ImageLayout, QwenLayout
from engines.vision.sizes import TOWER_NAMES, weight_bytes, working_bytes

ENCODER_PART = "encoder-1"  # the number changes with its contents


class Encoder(Protocol):
    """An image encoder on a device. It is used only on that device's thread."""

    def tiles(self, data: bytes) -> Sequence[Any]:
        """Decodes an image's file, and preprocesses it into the tiles that `encode` takes."""

    def encode(self, tile: Any) -> tuple[HiddenStates, ...]:
        """Returns the tile's embeddings, and then what is added to them after each of the first layers."""


class EncoderSpec(Protocol):
    """An image encoder without its weights. They are one stored part."""

    def convert(self) -> Mapping[str, Tensor | Pieces]: ...

    def load(self, part: Part, backend: Backend) -> Encoder:
        """It runs on the device's thread."""


@dataclass(frozen=True, eq=False)
class Vision:
    layout: ImageLayout
    config: Mapping[str, Any]
    checkpoint: Checkpoint
    working: int  # bytes

    def memory(self, exact: bool, backend: str) -> int:
        """Returns the bytes of the encoder's weights and its working space."""
        return weight_bytes(self.checkpoint, exact, tensor_backend(backend)) + self.working

    def encoder(self, exact: bool) -> EncoderSpec:
        """Checks the encoder's tensors, or raises ModelError. `exact` is true at `:f32`."""
        from engines.vision.encoder import BorrowedEncoder  # importing transformers takes seconds

        return BorrowedEncoder(self.config, self.layout, self.checkpoint, exact)


def vision_of(config: Mapping[str, Any], checkpoint: Checkpoint) -> Vision | str:
    """Returns a native model's vision, or why it has none. No fault in that keeps the model from serving text."""
    kind = str(config.get("model_type"))
    if not config.get("vision_config"):
        return ""
    if kind not in LAYOUTS:
        return f"Ringlet has no image encoder for models of type {kind!r}"
    if not any(name.removeprefix("model.").startswith(TOWER_NAMES) for name in checkpoint.entries):
        return "its checkpoint has no image encoder"
    try:
        top = ConfigJson(config)
        tower = ConfigJson(config["vision_config"], "config.json: vision_config")
        layout = LAYOUTS[kind](top, tower)
        if isinstance(layout, QwenLayout):
            _check_rope_sections(ConfigJson(top.get("text_config", {}), "config.json: text_config"))
        return Vision(layout, config, checkpoint, working_bytes(layout, tower))
    except ModelError as error:
        return str(error)


def _check_rope_sections(text: ConfigJson) -> None:
    rope = ConfigJson(text.get("rope_parameters") or text.get("rope_scaling") or {})
    for section in rope.items("mrope_section", 3):
        ConfigJson({"mrope_section": section}).count("mrope_section", least=0)
