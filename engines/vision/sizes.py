"""What an image encoder takes of a device. It is found without transformers, which text alone never needs."""

import math

from engines.backends.sizes import matrix_bytes
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint
from engines.formats.config_json import ConfigJson
from engines.precision import Precision
from engines.vision.layouts import ImageLayout, PixtralLayout

TOWER_NAMES = ("vision_model.", "vision_tower.", "visual.")
PROJECTOR_NAMES = ("connector.", "multi_modal_projector.", "embed_vision.")
DECODING_BYTES = 256 << 20  # a photo's pixels and tiles. The largest images take more, briefly.
MAX_WORKING_BYTES = 1 << 40

# These have two dimensions, but are no linear layer's.
_TABLES = ("position_embedding.weight", "pos_embed.weight", "mm_input_projection_weight")


def matrix_precision(exact: bool) -> Precision:
    return Precision.F32 if exact else Precision.BF16


def weight_bytes(checkpoint: Checkpoint, exact: bool, backend: str) -> int:
    total = 0
    for name, entry in checkpoint.entries.items():
        if not name.removeprefix("model.").startswith(TOWER_NAMES + PROJECTOR_NAMES):
            continue
        if len(entry.shape) == 2 and not name.endswith(_TABLES):
            total += matrix_bytes(matrix_precision(exact), entry.shape[0], entry.shape[1], backend)
        else:
            total += 4 * math.prod(entry.shape)
    return total


def working_bytes(layout: ImageLayout, tower: ConfigJson) -> int:
    """Estimates the activations of the largest tile, at f32. A size that config.json omits is SigLIP's."""
    patches = layout.tile_pixels() // tower.count("patch_size", 16) ** 2
    width = tower.count("hidden_size", 1152)
    values = 10 * width + 3 * tower.count("intermediate_size", 4304)
    if isinstance(layout, PixtralLayout):  # it masks all pairs of patches, and keeps each layer's output
        values += patches + tower.count("num_hidden_layers", 27) * width
    total = 4 * patches * values + DECODING_BYTES
    if total > MAX_WORKING_BYTES:
        raise ModelError(f"its image encoder's sizes can't be right: one tile would take {total:,} bytes")
    return total
