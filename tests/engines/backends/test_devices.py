"""Opening a backend, and what it says of its device."""

import errno
from dataclasses import astuple
from types import SimpleNamespace

import pytest
import torch

from engines.backends import probe
from engines.backends.devices import open_backend, restoring_thread_count
from engines.errors import DeviceError
from engines.precision import FORMATS


@pytest.fixture(autouse=True)
def thread_count():
    with restoring_thread_count():
        yield


@pytest.mark.parametrize(("kernels", "name"), [("portable", "core"), ("torch", "torch")])
def test_a_backend_describes_itself(kernels, name):
    backend = open_backend("cpu", 1, kernels)
    assert (backend.name, backend.device, backend.kernels) == (name, "cpu", kernels)
    assert backend.ops.backend == backend.tensor_ops.backend == name
    assert "cpu" in backend.devices()
    assert all(map(backend.supports, FORMATS))


def test_unknown_kernels_are_refused():
    with pytest.raises(DeviceError, match="no 'abacus' kernels"):
        open_backend("cpu", 1, "abacus")


def test_torchs_thread_count_is_put_back():
    torch.set_num_threads(3)
    with restoring_thread_count():
        open_backend("cpu", 2, "torch")
        assert torch.get_num_threads() == 2
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_backend_tells_a_failed_allocation_from_other_errors(kernels):
    backend = open_backend("cpu", 1, kernels)
    with pytest.raises(RuntimeError) as real:
        torch.empty(1 << 58)
    for error in (real.value, MemoryError(), OSError(errno.ENOMEM, ""), torch.OutOfMemoryError("CUDA")):
        assert backend.is_out_of_memory(error)
    for error in (RuntimeError("no kernel"), OSError(errno.EIO, ""), ValueError("out of memory")):
        assert not backend.is_out_of_memory(error)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_every_figure_of_a_real_device_is_measured(kernels, monkeypatch):
    monkeypatch.setattr(probe, "DISTURBED_SECONDS", probe.CALM_SECONDS)
    *figures, _disturbed = astuple(open_backend("cpu", 1, kernels).measure())
    assert all(0 < figure < 1e14 for figure in figures)


@pytest.mark.parametrize(("running", "disturbed"), [(1, False), (0.25, True)])
def test_pauses_slow_every_figure_alike(monkeypatch, running, disturbed):
    """The clock is of a process that runs for only a part of each tenth of a second."""
    used = [0.0]

    def work(seconds):
        used[0] += seconds

    def clock():
        periods, within = divmod(used[0], 0.1 * running)
        return 0.1 * periods + within

    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=clock))
    times, share = probe._time([lambda: work(0.0011), lambda: work(0.0002)])
    assert times == pytest.approx([0.0011 / running, 0.0002 / running], rel=0.1)
    assert (share < probe.CALM_SHARE) == disturbed
