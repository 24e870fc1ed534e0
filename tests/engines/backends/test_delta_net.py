"""The gated delta net on each instruction set and on torch, against its definition in doubles."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from engines.backends.core import _kernels
from engines.backends.core.ops import instruction_sets
from engines.backends.delta_net import CONV_TAPS, DeltaHeads
from engines.backends.torch.device_ops import DeviceOps
from engines.backends.torch.ops import TorchOps
from engines.batch import Batch
from tests.support.shards import OnTensors, core_backend, span

CPU = torch.device("cpu")
SHAPES = [
    DeltaHeads(2, 2, 128, 128, 1e-6),
    DeltaHeads(2, 6, 10, 37, 1e-3, tiled=True),
    DeltaHeads(3, 6, 33, 5, 1e-6),
]
LENGTH = 75
CELLS = 24


class Layer:
    """Random weights, and one sequence's inputs. Its heads' memories range from endless to none."""

    def __init__(self, heads, ops):
        generator = torch.Generator().manual_seed(0)

        def noise(*shape):
            return torch.randn(*shape, generator=generator)

        self.heads = heads
        self.ops = ops
        self.qkvz = noise(LENGTH, heads.qkvz_width)
        self.strengths = 3 * noise(LENGTH, 2 * heads.values)
        decay = torch.cat([-torch.logspace(-4, 1.2, heads.values), noise(heads.values)])
        self.constants = (noise(1, CONV_TAPS * heads.channels), decay[None], noise(1, heads.value_dim))
        self.cells = ops.new_cells(heads, CELLS).fill_(torch.nan)

    def run(self, *spans):
        batch = Batch(spans)
        rows = batch.positions()
        recur = self.ops.delta_net(self.heads, batch)
        return recur(self.qkvz[rows], self.strengths[rows], self.cells, *self.constants)

    def defined(self):
        heads = self.heads
        taps, decay, norm = (each[0].double() for each in self.constants)
        channels, gates = self.qkvz.double().tensor_split([heads.channels], 1)
        padded = functional.pad(channels.T, (CONV_TAPS - 1, 0))
        convolved = functional.conv1d(
            padded, taps.view(CONV_TAPS, 1, -1).permute(2, 1, 0), groups=len(padded)
        )
        q, k, v = functional.silu(convolved.T).tensor_split([heads.key_width, 2 * heads.key_width], 1)
        q, k = (x.reshape(LENGTH, heads.keys, -1) for x in (q, k))
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        v = v.reshape(LENGTH, heads.values, -1)
        b, a = self.strengths.double().chunk(2, 1)
        decays = (decay[: heads.values] * functional.softplus(a + decay[heads.values :])).exp()
        out = torch.empty_like(v)
        for head in range(heads.values):
            own = head % heads.keys if heads.tiled else head * heads.keys // heads.values
            state = v.new_zeros(heads.key_dim, heads.value_dim)
            for t in range(LENGTH):
                state *= decays[t, head]
                state += torch.outer(k[t, own], b[t, head].sigmoid() * (v[t, head] - k[t, own] @ state))
                out[t, head] = q[t, own] @ state / heads.key_dim**0.5
        normed = functional.rms_norm(out, norm.shape, norm, heads.epsilon)
        return (normed.flatten(1) * functional.silu(gates)).float()


def assert_any_schedule_gives(layer, expected, tolerance):
    """Three copies of the sequence advance unevenly, and go back to their snapshots."""
    rng = random.Random(0)
    snapshots = {0: 0}  # cells by position
    free = itertools.cycle(range(3, CELLS))
    positions = [0, 0, 0]
    for _ in range(6):
        spans = []
        for slot in range(3):
            resumes = positions[slot] == LENGTH or rng.random() < 0.3
            start = rng.choice([at for at in snapshots if at < LENGTH]) if resumes else positions[slot]
            end = min(LENGTH, start + rng.choice([1, 1, 2, 17, 30]))
            saves = [(rng.choice([end, rng.randint(start + 1, end)]), next(free))]
            source = snapshots[start] if resumes else slot
            spans.append(span(start, end - start, slot=slot, source=source, saves=saves))
            positions[slot] = end
        rows = Batch(tuple(spans)).positions()
        torch.testing.assert_close(layer.run(*spans), expected[rows], atol=tolerance, rtol=tolerance)
        snapshots.update(each.saves[0] for each in spans)


@pytest.mark.parametrize("heads", SHAPES)
def test_the_core_follows_the_definition_with_the_same_bits_in_any_schedule(open_core, heads):
    backend = open_core(2)
    layer = Layer(heads, OnTensors(backend.ops))
    whole = layer.run(span(0, LENGTH))
    torch.testing.assert_close(whole, layer.defined(), atol=2e-4, rtol=2e-4)
    assert_any_schedule_gives(layer, whole, 0)
    if "portable" not in (backend.kernels, instruction_sets()[0]):
        assert torch.equal(whole, Layer(heads, OnTensors(core_backend().ops)).run(span(0, LENGTH)))


@pytest.mark.parametrize("heads", SHAPES)
def test_torch_follows_the_definition_in_any_schedule(heads):
    layer = Layer(heads, TorchOps(CPU))
    expected = layer.defined()
    torch.testing.assert_close(layer.run(span(0, LENGTH)), expected, atol=2e-3, rtol=2e-3)
    assert_any_schedule_gives(layer, expected, 2e-3)


def test_a_devices_state_stays_f32_beside_bf16_rows():
    layer = Layer(SHAPES[0], DeviceOps(CPU))
    expected = layer.defined()
    layer.qkvz = layer.qkvz.bfloat16()
    layer.strengths = layer.strengths.bfloat16()
    out = layer.run(span(0, LENGTH))
    assert (out.dtype, layer.cells.dtype) == (torch.bfloat16, torch.float32)
    assert (out - expected).norm() < 0.03 * expected.norm()


@pytest.fixture(params=["core", "torch"])
def layer(request):
    return Layer(SHAPES[1], OnTensors(core_backend().ops) if request.param == "core" else TorchOps(CPU))


def test_a_stale_cell_spoils_only_its_own_sequence(layer):
    alone = layer.run(span(0, 20))
    both = layer.run(span(0, 20), span(9, 20, slot=1))
    torch.testing.assert_close(both[:20], alone)
    assert both[20:].isnan().any()


@pytest.mark.parametrize(
    ("starts", "segment"),
    [
        ([0, 1], [0, 2, 0, 1]),
        ([0, 1], [0, 2, 1, 0]),
        ([0, 1], [0, 2, 0, -1]),
        ([0, 1], [0, 3, 0, 0]),
        ([0, 1], [1, 2, 0, 0]),
        ([0, 2], [0, 2, 0, 0]),
    ],
)
def test_c_checks_the_segments_itself(starts, segment):
    heads = DeltaHeads(1, 1, 2, 2, 1e-6)
    core = _kernels.open(instruction_sets()[0], 1)

    def call(starts, segment):
        def floats(rows, *widths):
            return [np.zeros((rows, width), np.float32) for width in widths]

        plan = (np.array(starts, np.int32), np.array(segment, np.int32))
        constants = floats(1, CONV_TAPS * heads.channels, 2, 2)
        arrays = (*floats(1, heads.cell_floats), *floats(2, heads.qkvz_width, 2, 2))
        _kernels.delta_net(core, 2, 1, 1, 1, 1, 2, 2, False, 1e-6, *plan, *constants, 1, *arrays)

    call([0, 1], [0, 2, 0, 0])
    with pytest.raises(ValueError, match=r"cell|segment"):
        call(starts, segment)


@pytest.mark.parametrize("gate_width", [1, 37])
def test_a_sigmoid_gates_each_value_or_each_row(open_core, gate_width):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(11, 37, generator=generator)
    gates = 30 * torch.randn(11, gate_width, generator=generator)
    gated = OnTensors(open_core(2).ops).sigmoid_gate(x.clone(), gates)
    torch.testing.assert_close(gated, x * gates.sigmoid())
