"""A cache's rows on torch: [positions, keys and values, KV heads, one vector].

In q8 the cache is of int8, and a vector is the bytes of an f16 scale for each group, and then its levels.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.formats.layouts import GROUP

LARGEST_LEVEL = 127
LARGEST_SCALE = torch.finfo(torch.float16).max


def to_stored(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns keys and values as a cache of that dtype holds them."""
    if dtype is not torch.int8:
        return vectors.to(dtype)
    groups = _grouped(vectors).float()
    scales = (groups.abs().amax(dim=-1) / LARGEST_LEVEL).clamp(max=LARGEST_SCALE).half()
    levels = (
        (groups / scales[..., None].float().clamp(min=1e-30)).clamp(-LARGEST_LEVEL, LARGEST_LEVEL).round()
    )
    return torch.cat([scales.view(dtype), levels.flatten(-2)[..., : vectors.shape[-1]].to(dtype)], dim=-1)


def from_stored(stored: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Returns the keys and values in some of a cache's rows."""
    if stored.dtype is not torch.int8:
        return stored.to(dtype)
    scales = stored[..., :-dim].contiguous().view(torch.float16)
    return _grouped(stored[..., -dim:]).to(dtype).mul_(scales[..., None]).flatten(-2)[..., :dim]


def _grouped(vectors: Tensor) -> Tensor:
    extra = -vectors.shape[-1] % GROUP
    grouped: Tensor = (pad(vectors, (0, extra)) if extra else vectors).unflatten(-1, (-1, GROUP))
    return grouped
