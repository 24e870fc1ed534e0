"""How each family's image processor and encoder are called in transformers."""

from typing import Any

from PIL import Image
from torch import Tensor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from engines.vision.layouts import (
    Gemma3Layout,
    Gemma4Layout,
    ImageLayout,
    PixtralLayout,
    QwenLayout,
    TiledLayout,
)

Tile = dict[str, Any]  # the arguments of the model's `get_image_features`


class Tower:
    modules: tuple[str, ...]  # the children of transformers' model that turn pixels into rows

    def __init__(self, layout: Any, config: Any) -> None:
        self.layout = layout
        self.config = config  # transformers' `vision_config`

    def tiles(self, picture: Image.Image) -> list[Tile]:
        raise NotImplementedError

    def levels(self, output: Any) -> list[Tensor]:
        """Returns one tile's embeddings, and then what is added to them after each of the first layers."""
        return [output.pooler_output[0]]


class _Tiled(Tower):
    modules = ("vision_model", "connector")

    def tiles(self, picture: Image.Image) -> list[Tile]:
        tile = self.layout.tile
        processor = Idefics3ImageProcessorPil(
            size={"longest_edge": self.layout.TILES_ACROSS * tile}, max_image_size={"longest_edge": tile}
        )
        pixels = processor([picture], return_tensors="pt")["pixel_values"]
        return [{"pixel_values": each} for each in pixels.split(1, dim=1)]


class _Pixtral(Tower):
    modules = ("vision_tower", "multi_modal_projector")

    def tiles(self, picture: Image.Image) -> list[Tile]:
        processor = PixtralImageProcessorPil(
            size={"longest_edge": self.layout.longest}, patch_size=self.layout.cell
        )
        return [dict(processor([picture], return_tensors="pt"))]


class _Qwen(Tower):
    modules = ("visual",)

    def tiles(self, picture: Image.Image) -> list[Tile]:
        layout = self.layout
        area = layout.cell**2
        processor = Qwen2VLImageProcessorPil(
            size={"shortest_edge": layout.LEAST_ROWS * area, "longest_edge": layout.MOST_ROWS * area},
            patch_size=self.config.patch_size,
            temporal_patch_size=self.config.temporal_patch_size,
            merge_size=self.config.spatial_merge_size,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        )
        return [dict(processor([picture], return_tensors="pt"))]

    def levels(self, output: Any) -> list[Tensor]:
        deepstack = getattr(output, "deepstack_features", None) or []  # Qwen3.5 has none
        return [output.pooler_output[0], *(level[0] for level in deepstack)]


class _Gemma3(Tower):
    modules = ("vision_tower", "multi_modal_projector")

    def tiles(self, picture: Image.Image) -> list[Tile]:
        side = self.layout.side
        processor = Gemma3ImageProcessorPil(size={"height": side, "width": side})
        return [{"pixel_values": processor([picture], return_tensors="pt")["pixel_values"]}]


class _Gemma4(Tower):
    modules = ("vision_tower", "embed_vision")

    def tiles(self, picture: Image.Image) -> list[Tile]:
        processor = Gemma4ImageProcessorPil(
            patch_size=self.config.patch_size,
            pooling_kernel_size=self.config.pooling_kernel_size,
            max_soft_tokens=self.layout.MOST_ROWS,
        )
        inputs = processor([picture], return_tensors="pt")
        return [{name: inputs[name] for name in ("pixel_values", "image_position_ids")}]


TOWERS: dict[type[ImageLayout], type[Tower]] = {
    Gemma3Layout: _Gemma3,
    Gemma4Layout: _Gemma4,
    PixtralLayout: _Pixtral,
    QwenLayout: _Qwen,
    TiledLayout: _Tiled,
}
