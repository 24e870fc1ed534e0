"""Which of a checkpoint's tensors make each part, and how they are converted."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.checkpoint import Checkpoint
from engines.errors import ModelError
from engines.interface import Part
from engines.kernels.matrix import PANEL, blocks_shape
from engines.kernels.memory import zeros
from engines.kernels.quantize import to_blocks
from engines.native.config import Config
from engines.precision import Precision

READ_WEIGHTS = 1 << 22  # at a time, which bounds the memory that loading takes
CONVERT_ROWS = 4 * PANEL  # at a time, to stay in the cache


@dataclass(frozen=True)
class Weight:
    """A checkpoint's tensors, stacked by row into one f32 vector or one matrix."""

    sources: dict[str, int]  # each one's rows
    inputs: int | None = None  # None for a vector
    precision: Precision = Precision.F32

    @property
    def rows(self) -> int:
        return sum(self.sources.values())

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, rows in self.sources.items():
            yield name, (rows,) if self.inputs is None else (rows, self.inputs)


def head_weights(config: Config, precision: Precision) -> dict[str, Weight]:
    # Four bits cost far more quality in these two matrices than in a layer.
    precision = Precision.Q8 if precision is Precision.Q4 else precision
    weights = {
        "embedding": Weight({"model.embed_tokens.weight": config.vocab_size}, config.width, precision),
        "norm": Weight({"model.norm.weight": config.width}),
    }
    if not config.tied:
        weights["output"] = Weight({"lm_head.weight": config.vocab_size}, config.width, precision)
    return weights


def layer_weights(config: Config, precision: Precision, index: int) -> dict[str, Weight]:
    prefix, width, mlp = f"model.layers.{index}", config.width, config.mlp_width
    q, kv = config.heads.queries * config.heads.dim, config.heads.kv * config.heads.dim
    weights = {
        "attention_norm": Weight({f"{prefix}.input_layernorm.weight": width}),
        "mlp_norm": Weight({f"{prefix}.post_attention_layernorm.weight": width}),
    }
    for name, module, projections, inputs, bias in (
        ("qkv", "self_attn", {"q_proj": q, "k_proj": kv, "v_proj": kv}, width, config.attention_bias),
        ("attention_out", "self_attn", {"o_proj": width}, q, config.attention_bias),
        ("gate_up", "mlp", {"gate_proj": mlp, "up_proj": mlp}, width, config.mlp_bias),
        ("down", "mlp", {"down_proj": width}, mlp, config.mlp_bias),
    ):
        sources = {f"{prefix}.{module}.{projection}": rows for projection, rows in projections.items()}
        weights[name] = Weight({f"{s}.weight": rows for s, rows in sources.items()}, inputs, precision)
        if bias:
            weights[f"{name}_bias"] = Weight({f"{s}.bias": rows for s, rows in sources.items()})
    return weights


def convert(weights: dict[str, Weight], checkpoint: Checkpoint) -> Part:
    part = {}
    for name, weight in weights.items():
        slices = _slices(weight, checkpoint)
        if weight.inputs is None:
            part[name] = torch.cat(list(slices))
            continue
        part[name] = zeros(blocks_shape(weight.precision, weight.rows, weight.inputs), torch.uint8)
        panel = 0
        for rows in _whole_panels(slices):
            blocks = to_blocks(weight.precision, rows)
            part[name][panel : panel + len(blocks)] = blocks
            panel += len(blocks)
    return part


def _slices(weight: Weight, checkpoint: Checkpoint) -> Iterator[Tensor]:
    step = max(1, READ_WEIGHTS // (weight.inputs or 1) // PANEL) * PANEL
    for name, shape in weight.shapes():
        entry = checkpoint.entry(name, shape)
        for start in range(0, shape[0], step):
            for some in checkpoint.rows(entry, start, min(start + step, shape[0])).split(CONVERT_ROWS):
                if not (rows := some.float()).sum().isfinite():
                    raise ModelError(f"{name} holds values that are not finite: {entry.file} is damaged")
                yield rows


def _whole_panels(slices: Iterator[Tensor]) -> Iterator[Tensor]:
    """The same rows, cut only between panels."""
    spare = None
    for rows in slices:
        joined = rows if spare is None else torch.cat([spare, rows])
        whole = len(joined) // PANEL * PANEL
        spare = joined[whole:] if whole < len(joined) else None
        if whole:
            yield joined[:whole]
    if spare is not None:
        yield spare
