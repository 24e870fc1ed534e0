"""What Windows does differently, on a mock."""

import errno
import mmap
import platform
import socket
from unittest.mock import MagicMock

import pytest
import torch

from cluster.peers.discovery import Discovery
from engines.formats.memory import zeros
from engines.formats.part_file import map_part, write_part


@pytest.mark.filterwarnings("error")
def test_no_mapping_is_copy_on_write(tmp_path, monkeypatch):
    weights = torch.arange(64.0)
    with (tmp_path / "part").open("wb") as file:
        write_part(file, {"weights": weights})
    accesses = []

    def recording(descriptor, length, access, real=mmap.mmap):
        accesses.append(access)
        return real(descriptor, length, access=access)

    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(mmap, "mmap", recording)
    assert torch.equal(map_part(tmp_path / "part", verify=True)["weights"], weights)
    assert zeros((4,), torch.float32).add_(1).sum() == 4
    assert accesses == [mmap.ACCESS_READ, mmap.ACCESS_WRITE]


@pytest.mark.parametrize(("system", "joinable"), [("Windows", 2), ("Linux", 1)])
def test_a_second_address_of_an_interface_is_no_fault(monkeypatch, system, joinable):
    probe = MagicMock()
    probe.__enter__().setsockopt.side_effect = [None, OSError(errno.EADDRNOTAVAIL, "not available")]
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(socket, "socket", lambda *_: probe)
    discovery = Discovery(None, "", None, None, None)
    assert len(discovery._joinable(["127.0.0.1", "127.0.0.2"])) == joinable
