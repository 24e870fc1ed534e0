"""Gives a GGUF file's tensors Hugging Face's names, and reads them with Hugging Face's order and meaning."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import gguf.quants
import torch
from torch import Tensor

from engines.errors import ModelError
from engines.formats.checkpoint import TensorInfo
from engines.formats.files import Files
from engines.formats.gguf.families import GgufFamily
from engines.formats.gguf.layout import ExpectedTensor, expected_tensors

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
QUANTIZED = {kind.name for kind in gguf.GGMLQuantizationType if hasattr(gguf.quants, kind.name)} - {"BF16"}


@dataclass(frozen=True)
class GgufTensor:
    """Where a tensor lies in the file, and what the converter did to it that reading must undo."""

    entry: TensorInfo
    head_rows: int = 0  # if not 0, each run of so many rows has its two halves interleaved
    plus_one: bool = False  # the converter added 1 to it, as it does to Gemma's and Qwen3.5's norms

    def raw_rows(self, files: Files, start: int, end: int) -> Tensor:
        entry = self.entry
        run = self.head_rows or 1
        row_bytes = entry.length // entry.shape[0]
        if not 0 <= start <= end <= entry.shape[0]:
            raise IndexError(f"rows {start} to {end} of {entry.shape[0]}")
        if start == end:
            return torch.empty(0, row_bytes, dtype=torch.uint8)
        first = start - start % run
        last = end + -end % run
        data = files.read(entry.file, entry.offset + first * row_bytes, (last - first) * row_bytes)
        rows = torch.frombuffer(data, dtype=torch.uint8).view(-1, row_bytes)
        if self.head_rows:
            rows = rows.view(-1, run // 2, 2, row_bytes).transpose(1, 2).reshape(-1, row_bytes)
        if self.plus_one:
            rows = (rows.view(torch.float32) - 1).view(torch.uint8)
        return rows[start - first : end - first]

    def rows(self, files: Files, start: int, end: int) -> Tensor:
        raw = self.raw_rows(files, start, end)
        shape = (end - start, *self.entry.shape[1:])
        if self.entry.dtype in FLOATS:
            return raw.view(FLOATS[self.entry.dtype]).view(shape)
        if start == end:
            return torch.empty(shape)
        kind = gguf.GGMLQuantizationType[self.entry.dtype]
        return torch.from_numpy(gguf.quants.dequantize(raw.numpy(), kind))


def name_tensors(
    tensors: Mapping[str, TensorInfo], family: GgufFamily, config: Mapping[str, Any]
) -> dict[str, GgufTensor]:
    """Returns the tensors by Hugging Face's names. The file must have just those that the config implies."""
    expected = {tensor.stored_name: tensor for tensor in expected_tensors(family, config, tensors)}
    unknown = tensors.keys() - expected.keys()
    if unknown:
        raise ModelError(f"the GGUF file's tensor {min(unknown)} is not implemented for {family.model_type}")
    named = {}
    for stored_name, tensor in expected.items():
        entry = tensors.get(stored_name)
        if entry is None:
            raise ModelError(f"the GGUF file has no tensor {stored_name}")
        if tensor.shape == (1, *entry.shape):  # llama-quantize drops a dimension of 1
            entry = replace(entry, shape=tensor.shape)
        if entry.shape != tensor.shape:
            raise ModelError(
                f"{stored_name} has shape {list(entry.shape)}, but the model's settings imply {list(tensor.shape)}"
            )
        is_norm = stored_name.endswith("norm.weight") and not stored_name.endswith("ssm_norm.weight")
        plus_one = is_norm and (family.gemma or family.hybrid)
        readable = entry.dtype in FLOATS or (entry.dtype in QUANTIZED and len(entry.shape) > 1)
        if not readable or (plus_one and entry.dtype != "F32"):
            raise ModelError(f"{stored_name} is {entry.dtype}, which can't be read")
        if len(entry.shape) < 3 and not tensor.pieces:
            named[tensor.name] = GgufTensor(entry, tensor.head_rows, plus_one)
        else:
            named |= {tensor.name.format(key): GgufTensor(part) for key, part in _matrices(entry, tensor)}
    return named


def _matrices(entry: TensorInfo, tensor: ExpectedTensor) -> Iterator[tuple[str, TensorInfo]]:
    """Cuts a joined matrix into its pieces, or a stack into its experts."""
    inputs = entry.shape[-1]
    row_bytes = entry.length // math.prod(entry.shape[:-1])
    offset = entry.offset
    for key, rows in tensor.pieces or [(str(expert), entry.shape[1]) for expert in range(entry.shape[0])]:
        yield key, replace(entry, shape=(rows, inputs), offset=offset, length=rows * row_bytes)
        offset += rows * row_bytes
