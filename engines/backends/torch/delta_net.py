"""The gated delta net in torch. It runs a chunk of tokens at a time, for all heads and for several sequences."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engines.backends.delta_net import CONV_TAPS, SEQUENCES_AT_ONCE, ZEROS, DeltaHeads, Recur, segments_of
from engines.batch import Batch

CHUNK_TOKENS = 64
TAIL_ROWS = CONV_TAPS - 1


@dataclass(frozen=True)
class _Group:
    """Segments of one length, from different sequences."""

    rows: Tensor  # [sequences, length]
    sources: Tensor
    targets: Tensor


def new_cells(heads: DeltaHeads, count: int, device: torch.device) -> Tensor:
    """A cell is the states, and then the rows before the next, which the convolution reads."""
    floats = heads.key_dim * heads.value_width + TAIL_ROWS * heads.channels
    return torch.empty(count, floats, dtype=torch.float32, device=device)


def delta_net(heads: DeltaHeads, batch: Batch, device: torch.device) -> Recur[Tensor]:
    @functools.cache
    def groups_for(cell_count: int) -> list[_Group]:
        batch.check_cells(cell_count)
        return list(_groups(batch, device))

    def recur(
        qkvz: Tensor, strengths: Tensor, cells: Tensor, taps: Tensor, decay: Tensor, norm: Tensor
    ) -> Tensor:
        channels, gates = qkvz.float().split([heads.channels, heads.value_width], dim=1)
        b, a = strengths.float().chunk(2, dim=1)
        rates, biases = decay.chunk(2, dim=1)
        betas = b.sigmoid()
        log_decays = rates * functional.softplus(a + biases)
        out = channels.new_empty(len(qkvz), heads.values, heads.value_dim)
        for group in groups_for(len(cells)):
            rows = group.rows
            own = cells[group.sources].masked_fill_((group.sources == ZEROS)[:, None], 0)
            if rows.shape[1]:
                out[rows] = _run(heads, own, channels[rows], taps, betas[rows], log_decays[rows])
            cells[group.targets] = own
        normed = functional.rms_norm(out, [heads.value_dim], norm[0], heads.epsilon)
        return (normed.flatten(1) * functional.silu(gates)).to(qkvz.dtype)

    return recur


def _groups(batch: Batch, device: torch.device) -> Iterator[_Group]:
    """Yields every span's first segment before any span's second, and so on."""
    for wave in itertools.zip_longest(*segments_of(batch)):
        segments = [segment for segment in wave if segment]
        for length in {segment.rows for segment in segments}:
            alike = torch.tensor([segment for segment in segments if segment.rows == length], device=device)
            for some in alike.split(SEQUENCES_AT_ONCE):
                first_rows, _, sources, targets = some.T
                yield _Group(first_rows[:, None] + torch.arange(length, device=device), sources, targets)


def _run(
    heads: DeltaHeads, cells: Tensor, channels: Tensor, taps: Tensor, betas: Tensor, log_decays: Tensor
) -> Tensor:
    """Updates the cells with [sequences, length, ...] of each input, and returns each token's output by head."""
    sequences, length, _ = channels.shape
    state_floats = heads.key_dim * heads.value_width
    states = cells[:, :state_floats].view(sequences, heads.values, heads.key_dim, heads.value_dim)
    tails = cells[:, state_floats:].view(sequences, TAIL_ROWS, heads.channels)
    history = torch.cat([tails, channels], dim=1)
    tails.copy_(history[:, length:])
    convolved = torch.zeros_like(channels)
    for tap, weights in enumerate(taps.view(CONV_TAPS, -1)):
        convolved.addcmul_(history[:, tap : tap + length], weights)
    queries, keys, values = functional.silu(convolved).tensor_split([heads.key_width, 2 * heads.key_width], 2)
    by_token = [
        _unit_heads(heads, queries) * heads.key_dim**-0.5,
        _unit_heads(heads, keys),
        values.unflatten(2, (heads.values, -1)),
        betas[..., None],
        log_decays[..., None],
    ]
    chunks = zip(*(each.transpose(1, 2).split(CHUNK_TOKENS, dim=2) for each in by_token), strict=True)
    return torch.cat([_run_chunk(states, *chunk) for chunk in chunks], dim=2).transpose(1, 2)


def _unit_heads(heads: DeltaHeads, x: Tensor) -> Tensor:
    """Gives each query or key a length of 1, and each value head its own copy."""
    x = x.unflatten(2, (heads.keys, -1))
    x = x * (x.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt()
    copies = heads.values // heads.keys
    return x.repeat(1, 1, copies, 1) if heads.tiled else x.repeat_interleave(copies, dim=2)


def _run_chunk(
    states: Tensor, queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor
) -> Tensor:
    """Updates the states. The other arguments are [sequences, heads, tokens, ...], like the result.

    A token writes its value, less what its key recalls from the state and from the chunk's earlier writes.
    That makes the writes the solution of a triangular system.
    """
    since_start = log_decays.cumsum(dim=2)
    left = since_start.exp()  # of the state, at each token
    between = (since_start - since_start.mT).exp().tril()  # what a token has left of an earlier one's write
    writes = betas * (values - left * (keys @ states))
    if keys.shape[2] > 1:
        overlaps = betas * between * (keys @ keys.mT)
        writes = torch.linalg.solve_triangular(overlaps, writes, upper=False, unitriangular=True)
    out: Tensor = left * (queries @ states) + (between * (queries @ keys.mT)) @ writes
    states.mul_(left[:, :, -1:]).add_((keys.mT * between[:, :, -1:]) @ writes)
    return out
