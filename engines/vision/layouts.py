"""The tokens that stand for an image of a given size, in each family. It imports no torch, for sandboxes' sake.

The sizes are those that transformers' image processors give, with the settings that towers.py passes them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from engines.capabilities import Bidirectional
from engines.formats.config_json import ConfigJson


@dataclass(frozen=True)
class Expansion:
    """What takes the place of one image's placeholder in a prompt."""

    text: str
    tiles: int = 1  # they are encoded one by one, and give equally many rows
    columns: int = 0  # of its rows' grid, if RoPE has an axis for each side of it


@dataclass(frozen=True, kw_only=True)
class ImageLayout:
    placeholder: ClassVar[str]  # a chat template writes it once for each image
    row_token: ClassVar[str]  # the encoder gives a row for each of these in an expansion
    around: ClassVar[tuple[str, str]] = ("", "")  # what the template writes on each side of the placeholder

    row_id: int | None = None  # the id that image rows have in a job, if it is not that of `row_token`
    bidirectional: Bidirectional = Bidirectional.NONE

    def expand(self, width: int, height: int) -> Expansion:
        raise NotImplementedError

    def tile_pixels(self) -> int:
        """Returns the area of the largest tile that the encoder runs on."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class TiledLayout(ImageLayout):
    """Idefics3 and SmolVLM: a grid of square tiles, and then the whole image as one more."""

    placeholder = "<image>"
    row_token = "<image>"
    TILES_ACROSS: ClassVar = 4  # along the longer side

    tile: int  # pixels a side
    tile_rows: int

    def expand(self, width: int, height: int) -> Expansion:
        longest = self.TILES_ACROSS * self.tile
        ratio = width / height
        shortest = int(longest / ratio if width >= height else longest * ratio)
        fewer = max(1, math.ceil((shortest + shortest % 2) / self.tile))
        down, across = (fewer, self.TILES_ACROSS) if width >= height else (self.TILES_ACROSS, fewer)
        fence = "<fake_token_around_image>"
        rows = self.row_token * self.tile_rows
        lines = (
            "".join(f"{fence}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(across)) for y in range(down)
        )
        return Expansion("\n".join(lines) + f"\n\n{fence}<global-img>{rows}{fence}", tiles=down * across + 1)

    def tile_pixels(self) -> int:
        return self.tile**2


@dataclass(frozen=True, kw_only=True)
class PixtralLayout(ImageLayout):
    """Mistral 3: the image keeps its shape, and a token ends each line of it."""

    placeholder = "[IMG]"
    row_token = "[IMG]"

    longest: int  # pixels
    cell: int  # the pixels a side that one row stands for

    def expand(self, width: int, height: int) -> Expansion:
        shrink = max(1, width / self.longest, height / self.longest)
        across = math.ceil(math.floor(width / shrink) / self.cell)
        down = math.ceil(math.floor(height / shrink) / self.cell)
        return Expansion("[IMG_BREAK]".join([self.row_token * across] * down) + "[IMG_END]")

    def tile_pixels(self) -> int:
        return self.longest**2


@dataclass(frozen=True, kw_only=True)
class QwenLayout(ImageLayout):
    """Qwen3-VL and Qwen3.5: the image keeps its shape, within bounds on its area."""

    placeholder = "<|image_pad|>"
    row_token = "<|image_pad|>"
    around = ("<|vision_start|>", "<|vision_end|>")
    LEAST_ROWS: ClassVar = 64
    MOST_ROWS: ClassVar = 2048  # the published 16,384 would hold a CPU for the best part of an hour

    cell: int

    def expand(self, width: int, height: int) -> Expansion:
        cell = self.cell
        across = round(width / cell)
        down = round(height / cell)
        if across * down > self.MOST_ROWS:
            shrink = math.sqrt(width * height / (self.MOST_ROWS * cell**2))
            across = max(1, math.floor(width / shrink / cell))
            down = max(1, math.floor(height / shrink / cell))
        elif across * down < self.LEAST_ROWS:
            stretch = math.sqrt(self.LEAST_ROWS * cell**2 / (width * height))
            across = math.ceil(width * stretch / cell)
            down = math.ceil(height * stretch / cell)
        return Expansion(self.row_token * (across * down), columns=across)

    def tile_pixels(self) -> int:
        return self.MOST_ROWS * self.cell**2


@dataclass(frozen=True, kw_only=True)
class Gemma3Layout(ImageLayout):
    """Gemma 3: every image is squeezed into one square."""

    placeholder = "<start_of_image>"
    row_token = "<pad>"  # its own, `<image_soft_token>`, is missing from most GGUFs

    side: int  # pixels
    rows: int

    def expand(self, width: int, height: int) -> Expansion:
        return Expansion(f"\n\n{self.placeholder}{self.row_token * self.rows}<end_of_image>\n\n")

    def tile_pixels(self) -> int:
        return self.side**2


@dataclass(frozen=True, kw_only=True)
class Gemma4Layout(ImageLayout):
    """Gemma 4: the image keeps its shape, and is scaled to nearly a fixed area."""

    placeholder = "<|image|>"
    row_token = "<|image|>"
    MOST_ROWS: ClassVar = 280

    cell: int

    def expand(self, width: int, height: int) -> Expansion:
        scale = math.sqrt(self.MOST_ROWS * self.cell**2 / (width * height))
        rows = math.floor(scale * width / self.cell) * math.floor(scale * height / self.cell)
        return Expansion(f"<|image>{self.row_token * rows}<image|>")

    def tile_pixels(self) -> int:
        return self.MOST_ROWS * self.cell**2


def _tiled(top: ConfigJson, tower: ConfigJson) -> ImageLayout:
    tile = tower.count("image_size", 224)
    across = tile // tower.count("patch_size", 32) // top.count("scale_factor", 2)
    return TiledLayout(tile=tile, tile_rows=across**2)


def _pixtral(top: ConfigJson, tower: ConfigJson) -> ImageLayout:
    cell = tower.count("patch_size", 16) * top.count("spatial_merge_size", 2)
    return PixtralLayout(longest=tower.count("image_size", 1024), cell=cell)


def _qwen(top: ConfigJson, tower: ConfigJson) -> ImageLayout:
    return QwenLayout(cell=tower.count("patch_size", 16) * tower.count("spatial_merge_size", 2))


def _gemma3(top: ConfigJson, tower: ConfigJson) -> ImageLayout:
    rows = top.count("mm_tokens_per_image", 256)
    return Gemma3Layout(side=tower.count("image_size", 224), rows=rows, bidirectional=Bidirectional.ALL)


def _gemma4(top: ConfigJson, tower: ConfigJson) -> ImageLayout:
    """An image's rows have the padding token's per-layer inputs."""
    cell = tower.count("patch_size", 16) * tower.count("pooling_kernel_size", 3)
    text = ConfigJson(top.get("text_config"), "config.json: text_config")
    both_ways = text.get("use_bidirectional_attention") == "vision"
    return Gemma4Layout(
        cell=cell,
        row_id=text.count("pad_token_id", 0, least=0),
        bidirectional=Bidirectional.WINDOWED if both_ways else Bidirectional.NONE,
    )


# By `model_type`. Each reads config.json and its `vision_config`.
LAYOUTS: dict[str, Callable[[ConfigJson, ConfigJson], ImageLayout]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "idefics3": _tiled,
    "mistral3": _pixtral,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": _qwen,
    "smolvlm": _tiled,
}
