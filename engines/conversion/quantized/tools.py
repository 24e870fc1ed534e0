"""How each tool lays out a quantized matrix, and what its settings in config.json mean."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from engines.conversion.quantized.matrices import (
    UNPACKED,
    QuantizedMatrix,
    Rows,
    bit_fields,
    consecutive_groups,
    groups_allow,
    zero_point_kind,
)
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint, TensorInfo

Settings = Mapping[str, Any]
Matrices = Iterator[tuple[str, QuantizedMatrix]]  # each with the name of its module

_FLOATS = ("F32", "F16", "BF16")
_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word in which each of its eight outputs lies
_WORD_BITS = 32


class UnreadSettings(ModelError):
    """The tool is known, but not these settings of it."""


def _setting(settings: Settings, key: str, *allowed: Any, default: Any = None) -> Any:
    value = settings.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise UnreadSettings(f"{key} {value}")
    return allowed[allowed.index(value)]


def _group_size(value: object, inputs: int) -> int:
    if value is None or value == -1:
        return inputs
    if not isinstance(value, int) or value < 1:
        raise UnreadSettings(f"groups of {value}")
    return value


def _modules(checkpoint: Checkpoint, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in checkpoint.entries if name.endswith(suffix)]


def _entry(checkpoint: Checkpoint, name: str, dtypes: tuple[str, ...], *shape: int | None) -> TensorInfo:
    """Returns the tensor's entry, once it is checked. A None in the shape is any size but zero."""
    entry = checkpoint.entries.get(name)
    if entry is None:
        raise ModelError(f"the checkpoint has no tensor {name}")
    fits = len(shape) == len(entry.shape) and all(
        size > 0 and wanted in (None, size) for wanted, size in zip(shape, entry.shape, strict=True)
    )
    if entry.dtype not in dtypes or not fits:
        raise ModelError(
            f"{name} is {entry.dtype} of shape {list(entry.shape)}, which doesn't suit the quantization "
            "that config.json describes"
        )
    if entry.dtype not in _FLOATS and entry.length != torch.Size(entry.shape).numel() * (
        1 if entry.dtype in _FP8 else _WORD_BITS // 8
    ):
        raise ModelError(f"{entry.file} has a malformed entry for {name}")
    return entry


def _whole(checkpoint: Checkpoint, name: str) -> Tensor:
    """Reads all of a tensor of floats or of 32-bit words."""
    entry = checkpoint.entries[name]
    rows = entry.shape[0] if entry.shape else 1
    if entry.dtype in _FLOATS:
        return checkpoint.rows(name, 0, rows).float()
    return checkpoint.raw_rows(name, 0, rows).view(torch.int32).view(entry.shape)


class _Held:
    """Tensors of which each run of a matrix's rows needs a part. They are read once, and kept until its last."""

    def __init__(self, checkpoint: Checkpoint, outputs: int, *names: str) -> None:
        self._checkpoint = checkpoint
        self._names = names
        self._outputs = outputs
        self._tensors: list[Tensor] | None = None

    def for_rows_to(self, end: int) -> list[Tensor]:
        tensors = self._tensors or [_whole(self._checkpoint, name) for name in self._names]
        self._tensors = tensors if end < self._outputs else None
        return tensors


def _checked_groups(groups: Tensor, scales: Tensor, module: str) -> Tensor:
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise ModelError(f"{module} puts an input in a group that it has no scale for")
    return groups.long()


def _awq_matrix(checkpoint: Checkpoint, settings: Settings, module: str) -> QuantizedMatrix:
    names = [f"{module}.{part}" for part in ("qweight", "qzeros", "scales")]
    inputs, words = _entry(checkpoint, names[0], ("I32",), None, None).shape
    outputs = 8 * words
    size = _group_size(settings.get("group_size"), inputs)
    _entry(checkpoint, names[1], ("I32",), -(-inputs // size), words)
    scale_dtype = _entry(checkpoint, names[2], _FLOATS, -(-inputs // size), outputs).dtype
    held = _Held(checkpoint, outputs, *names)

    def by_output(packed: Tensor, start: int, end: int) -> Tensor:
        nibbles = bit_fields(packed[:, start // 8 : -(-end // 8)], 4).view(len(packed), -1, 8)
        return nibbles[..., _AWQ_PLACES].flatten(1).T[start % 8 :][: end - start]

    def read(start: int, end: int) -> Rows:
        packed, zeros, scales = held.for_rows_to(end)
        groups = consecutive_groups(inputs, size)
        levels = by_output(packed, start, end) - by_output(zeros, start, end)[:, groups]
        return Rows(levels.contiguous(), scales.T[start:end], groups)

    kind = zero_point_kind(4, symmetric=False) if groups_allow(inputs, size, scale_dtype) else UNPACKED
    return QuantizedMatrix(names[0], outputs, inputs, kind, read)


def _awq(checkpoint: Checkpoint, settings: Settings) -> Matrices:
    _setting(settings, "bits", 4)
    _setting(settings, "version", "gemm", default="gemm")
    for module in _modules(checkpoint, ".qweight"):
        yield module, _awq_matrix(checkpoint, settings, module)


def _gptq_matrix(
    checkpoint: Checkpoint, settings: Settings, module: str, bits: int, one_less: bool
) -> QuantizedMatrix:
    names = [f"{module}.{part}" for part in ("qweight", "qzeros", "scales")]
    words, outputs = _entry(checkpoint, names[0], ("I32",), None, None).shape
    inputs = words * _WORD_BITS // bits
    size = _group_size(settings.get("group_size"), inputs)
    _entry(checkpoint, names[1], ("I32",), -(-inputs // size), -(-outputs * bits // _WORD_BITS))
    scale_dtype = _entry(checkpoint, names[2], _FLOATS, -(-inputs // size), outputs).dtype
    if f"{module}.g_idx" in checkpoint.entries or settings.get("desc_act"):
        names.append(f"{module}.g_idx")
        _entry(checkpoint, names[3], ("I32",), inputs)
    held = _Held(checkpoint, outputs, *names)
    # The first format takes one from every field of a word of zero points, by one subtraction.
    ones = sum(1 << shift for shift in range(0, _WORD_BITS, bits)) if one_less else 0

    def read(start: int, end: int) -> Rows:
        packed, zeros, scales, *listed = held.for_rows_to(end)
        groups = _checked_groups(listed[0], scales.T, module) if listed else consecutive_groups(inputs, size)
        zero_points = bit_fields(zeros + ones, bits).T[start:end]
        return Rows(
            bit_fields(packed.T[start:end], bits) - zero_points[:, groups], scales.T[start:end], groups
        )

    scattered = settings.get("desc_act") and not settings.get("static_groups") and size < inputs
    exact = groups_allow(inputs, size, scale_dtype) and not scattered
    kind = zero_point_kind(bits, symmetric=bool(settings.get("sym"))) if exact else UNPACKED
    return QuantizedMatrix(names[0], outputs, inputs, kind, read)


def _gptq(checkpoint: Checkpoint, settings: Settings) -> Matrices:
    bits = _setting(settings, "bits", 2, 4, 8)
    version = _setting(
        settings, "checkpoint_format", "gptq", "gptq_v2", default=settings.get("format", "gptq")
    )
    for module in _modules(checkpoint, ".qweight"):
        yield module, _gptq_matrix(checkpoint, settings, module, bits, one_less=version == "gptq")


def _mlx_matrices(checkpoint: Checkpoint, settings: Settings, module: str) -> Matrices:
    """Yields a module's matrix or, from a stack of experts, each one's under transformers' name for it."""
    bits = _setting(settings, "bits", 2, 3, 4, 5, 6, 8)
    size = _setting(settings, "group_size", 32, 64, 128)
    _setting(settings, "mode", "affine", default="affine")
    stack = [None] if ".switch_mlp." in module else []
    scales = _entry(checkpoint, f"{module}.scales", _FLOATS, *stack, None, None)
    *experts, outputs, groups = scales.shape
    inputs = groups * size
    _entry(checkpoint, f"{module}.biases", (scales.dtype,), *scales.shape)
    _entry(checkpoint, f"{module}.weight", ("U32",), *experts, outputs, inputs * bits // _WORD_BITS)

    def read(expert: int | None, start: int, end: int) -> Rows:
        def own(read_rows: Callable[[str, int, int], Tensor], part: str) -> Tensor:
            if expert is None:
                return read_rows(f"{module}.{part}", start, end)
            return read_rows(f"{module}.{part}", expert, expert + 1).view(outputs, -1)[start:end]

        levels = bit_fields(own(checkpoint.raw_rows, "weight"), bits)
        offsets = own(checkpoint.rows, "biases").float()
        return Rows(levels, own(checkpoint.rows, "scales").float(), consecutive_groups(inputs, size), offsets)

    exact = groups_allow(inputs, size, scales.dtype) and bits <= 5
    kind = ("Q5_1" if bits == 5 else "Q4_1") if exact else UNPACKED
    for expert in range(experts[0]) if experts else [None]:
        matrix = QuantizedMatrix(f"{module}.weight", outputs, inputs, kind, functools.partial(read, expert))
        yield module.replace(".switch_mlp.", f".experts.{expert}."), matrix


def _mlx(checkpoint: Checkpoint, settings: Settings) -> Matrices:
    for module in _modules(checkpoint, ".scales"):
        own = settings.get(module)
        yield from _mlx_matrices(checkpoint, own if isinstance(own, Mapping) else settings, module)


def _fp8_matrix(checkpoint: Checkpoint, name: str, block: object) -> QuantizedMatrix:
    """There is one scale, or one for each row or block. Whatever its name, it multiplies the stored value."""
    entry = _entry(checkpoint, name, tuple(_FP8), None, None)
    outputs, inputs = entry.shape
    scales_name = f"{name}_scale_inv" if f"{name}_scale_inv" in checkpoint.entries else f"{name}_scale"
    scales_entry = checkpoint.entries.get(scales_name)
    shape = scales_entry.shape if scales_entry else ()
    match block:
        case _ if shape in ((), (1,), (1, 1)):
            height = outputs
            width = inputs
        case _ if shape in ((outputs,), (outputs, 1)):
            height = 1
            width = inputs
        case [int(height), int(width)] if height > 0 and width > 0:
            shape = (-(-outputs // height), -(-inputs // width))
        case _:
            raise UnreadSettings(f"blocks of {block}")
    _entry(checkpoint, scales_name, _FLOATS, *shape)
    held = _Held(checkpoint, outputs, scales_name)

    def read(start: int, end: int) -> Rows:
        levels = checkpoint.raw_rows(name, start, end).view(_FP8[entry.dtype]).float()
        scales = held.for_rows_to(end)[0].view(-(-outputs // height), -1)
        return Rows(levels, scales[torch.arange(start, end) // height], consecutive_groups(inputs, width))

    return QuantizedMatrix(name, outputs, inputs, UNPACKED, read)


def _fp8(checkpoint: Checkpoint, settings: Settings) -> Matrices:
    for module in _modules(checkpoint, ".weight"):
        if checkpoint.entries[f"{module}.weight"].dtype in _FP8:
            yield module, _fp8_matrix(checkpoint, f"{module}.weight", settings.get("weight_block_size"))


def _packed_matrix(checkpoint: Checkpoint, weights: Settings, module: str) -> QuantizedMatrix:
    """compressed-tensors stores signed levels and zero points with half their range added."""
    bits = _setting(weights, "num_bits", 4, 8)
    symmetric = _setting(weights, "symmetric", True, False, default=True)
    _setting(weights, "strategy", "group", "channel")
    name = f"{module}.weight_packed"
    outputs, words = _entry(checkpoint, name, ("I32",), None, None).shape
    inputs = words * _WORD_BITS // bits
    size = _group_size(weights.get("group_size"), inputs)
    count = -(-inputs // size)
    scale_dtype = _entry(checkpoint, f"{module}.weight_scale", _FLOATS, outputs, count).dtype
    extras = []
    if not symmetric:
        extras.append(f"{module}.weight_zero_point")
        _entry(checkpoint, extras[-1], ("I32",), -(-outputs * bits // _WORD_BITS), count)
    scattered = f"{module}.weight_g_idx" in checkpoint.entries
    if scattered:
        extras.append(f"{module}.weight_g_idx")
        _entry(checkpoint, extras[-1], ("I32",), inputs)
    held = _Held(checkpoint, outputs, f"{module}.weight_scale", *extras)

    def read(start: int, end: int) -> Rows:
        scales, *more = held.for_rows_to(end)
        groups = _checked_groups(more[-1], scales, module) if scattered else consecutive_groups(inputs, size)
        zero_points = 1 << bits - 1 if symmetric else bit_fields(more[0].T, bits).T[start:end, groups]
        return Rows(
            bit_fields(checkpoint.raw_rows(name, start, end), bits) - zero_points, scales[start:end], groups
        )

    exact = groups_allow(inputs, size, scale_dtype) and not scattered
    return QuantizedMatrix(
        name, outputs, inputs, zero_point_kind(bits, symmetric) if exact else UNPACKED, read
    )


def _compressed_tensors(checkpoint: Checkpoint, settings: Settings) -> Matrices:
    layout = _setting(settings, "format", "float-quantized", "naive-quantized", "pack-quantized")
    if settings.get("transform_config"):  # the weights are rotated, and the activations would have to be
        raise UnreadSettings("a transform_config")
    groups = settings.get("config_groups")
    match list(groups.values()) if isinstance(groups, Mapping) else None:
        case [{"weights": dict(weights)}]:
            _setting(weights, "type", "int" if layout == "pack-quantized" else "float")
        case _:
            raise UnreadSettings("other than one group of weights in config_groups")
    if layout != "pack-quantized":
        yield from _fp8(checkpoint, {"weight_block_size": weights.get("block_structure")})
    for module in _modules(checkpoint, ".weight_packed"):
        yield module, _packed_matrix(checkpoint, weights, module)


TOOLS: dict[str, Callable[[Checkpoint, Settings], Matrices]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mlx": _mlx,
}
