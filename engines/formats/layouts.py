"""How each format's blocks are laid out. It is the twin of core/csrc/formats.h, and docs/kernels.md draws them."""

import functools
from dataclasses import dataclass
from enum import Enum, auto

import gguf.quants
import numpy as np
from numpy.typing import NDArray

from engines.precision import Format, GgufType, Precision

PANEL = 32
GROUP = 32
SUPER_GROUPS = 8  # groups under one header


class Scales(Enum):
    F16 = auto()
    EXPONENT = auto()  # a byte `e`, which stands for 2^(e - 128)
    BYTE = auto()  # an i8, which multiplies the header's f16
    NIBBLE = auto()  # likewise, but the scale is a byte's low four bits and the minimum its high four


@dataclass(frozen=True)
class BlockLayout:
    """A quantized format, in which a weight is (level - bias) * scale - minimum."""

    scales: Scales
    low_bits: int
    upper_bits: int = 0
    parts: int = 1  # of a group, each with a scale of its own
    bias: int = 0
    minimums: bool = False
    looked_up: bool = False  # the stored bits are an index into the format's `level_table`

    @property
    def has_header(self) -> bool:
        return self.scales in (Scales.BYTE, Scales.NIBBLE)

    @property
    def header_bytes(self) -> int:
        if not self.has_header:
            return 0
        return 2 * PANEL * (2 if self.minimums else 1)

    @property
    def scale_bytes(self) -> int:
        """The bytes of scales and minimums that a block starts with."""
        sets = self.parts + 1 if self.minimums and self.scales is not Scales.NIBBLE else self.parts
        return PANEL * sets * (2 if self.scales is Scales.F16 else 1)

    @property
    def block_bytes(self) -> int:
        return self.scale_bytes + PANEL * GROUP * (self.low_bits + self.upper_bits) // 8


LAYOUTS: dict[Format, BlockLayout] = {
    Precision.Q8: BlockLayout(Scales.F16, 8),
    Precision.Q4: BlockLayout(Scales.F16, 4, bias=8),
    GgufType.Q4_1: BlockLayout(Scales.F16, 4, minimums=True),
    GgufType.Q5_0: BlockLayout(Scales.F16, 4, upper_bits=1, bias=16),
    GgufType.Q5_1: BlockLayout(Scales.F16, 4, upper_bits=1, minimums=True),
    GgufType.Q2_K: BlockLayout(Scales.NIBBLE, 2, parts=2, minimums=True),
    GgufType.Q3_K: BlockLayout(Scales.BYTE, 2, upper_bits=1, parts=2, bias=4),
    GgufType.Q4_K: BlockLayout(Scales.BYTE, 4, minimums=True),
    GgufType.Q5_K: BlockLayout(Scales.BYTE, 4, upper_bits=1, minimums=True),
    GgufType.Q6_K: BlockLayout(Scales.BYTE, 4, upper_bits=2, parts=2, bias=32),
    GgufType.IQ4_NL: BlockLayout(Scales.F16, 4, looked_up=True),
    GgufType.IQ4_XS: BlockLayout(Scales.BYTE, 4, looked_up=True),
    GgufType.MXFP4: BlockLayout(Scales.EXPONENT, 4, looked_up=True),
}

# IQ1 to IQ3. They keep GGUF's own blocks, each of which is one output's super-group, of this many bytes.
GRID_BYTES: dict[Format, int] = {
    form: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[form]][1]
    for form in GgufType
    if form not in LAYOUTS
}


def groups_together(form: Format) -> int:
    """Returns how many groups are stored as one: a row's length is a multiple of that."""
    if form in GRID_BYTES or (form in LAYOUTS and LAYOUTS[form].has_header):
        return SUPER_GROUPS
    return 1


def has_whole_groups(form: Format) -> bool:
    """Says whether `Matrix.levels` gives a quantized format one scale for each group."""
    return form in LAYOUTS and LAYOUTS[form].parts == 1


def fits_nibbles(form: Format) -> bool:
    """Says whether each group of a quantized format is 16 evenly spaced levels."""
    if not has_whole_groups(form):
        return False
    layout = LAYOUTS[form]
    return layout.low_bits + layout.upper_bits == 4 and not layout.looked_up


@functools.cache
def level_table(form: Format) -> NDArray[np.int8] | None:
    """Returns the format's 16 levels or its grid, as the `gguf` package has them. Most formats have neither."""
    if form in GRID_BYTES:
        quant = getattr(gguf.quants, form)
        quant.init_grid()
        return np.array(quant.grid, np.int8).ravel()
    if form in LAYOUTS and LAYOUTS[form].looked_up:
        quant = getattr(gguf.quants, GgufType.IQ4_NL if form is GgufType.IQ4_XS else form)
        return np.array(quant.kvalues, np.int8)
    return None
