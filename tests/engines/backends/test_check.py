"""The check that a device must pass before a node offers it."""

import pytest
import torch

from engines.backends.check import check, find_faults
from engines.backends.devices import open_backend, restoring_thread_count
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.ops import TorchOps
from engines.precision import GgufType


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_sound_backend_passes(kernels):
    with restoring_thread_count():
        assert check(open_backend("cpu", 1, kernels)) == []


class Faulty(TorchOps):
    """Each fault shows only in one corner."""

    def linear(self, matrix):
        linear = super().linear(matrix)
        if matrix.precision is GgufType.Q6_K:
            return lambda x: linear(x) if len(x) < 32 else linear(x) * torch.nan
        return linear

    def attention(self, heads, batch):
        attend = super().attention(heads, batch)

        def forgetful(qkv, cache):
            first = batch.spans[0]
            if first.count == 1 and first.position > 1024:
                cache.unflatten(0, (-1, 16))[first.pages[64:].tolist()] = 0
            return attend(qkv, cache)

        return forgetful

    def new_cells(self, heads, count):
        raise RuntimeError("no kernel image is available\nCompile with more architectures.")


def test_each_fault_is_named_and_a_wrong_result_is_told_from_an_error():
    faults = find_faults(TorchBackend(Faulty(torch.device("cpu"))))
    assert [(fault.text, fault.wrong) for fault in faults] == [
        ("its Q6_K matmul gives a wrong result", True),
        ("its paged attention gives a wrong result", True),
        ("its delta net fails: no kernel image is available", False),
    ]
