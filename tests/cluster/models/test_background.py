import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from cluster.models import background
from cluster.models.background import PAUSE_FACTOR, BackgroundWork, answers_come_first
from cluster.models.calls import BlockingCall, current_call
from cluster.models.files import ModelFiles
from cluster.models.repository import ModelRepository
from tests.support.states import model, nodes, running
from topology.reconcile import target
from topology.state import StageReport


def group_with(active, idle_seconds=60):
    """The answers run on the other node."""
    states = nodes(2000, 2000)
    other, head = running(states, target(states[1:], model(), None), active)
    return [other, replace(head, deployments=(replace(head.deployments[0], idle_seconds=idle_seconds),))]


@pytest.mark.parametrize(("active", "paused"), [(0, 0), (1, 3 * PAUSE_FACTOR)])
async def test_work_pauses_after_each_piece_only_while_answers_run_and_still_ends(
    tmp_path, monkeypatch, active, paused
):
    def three_pieces():
        current_call().give_way()
        current_call().give_way()

    pauses = []
    monkeypatch.setattr(background, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(BlockingCall, "sleep", lambda call, seconds: pauses.append(seconds))
    await BackgroundWork(ModelRepository(tmp_path), lambda: group_with(active)).run(three_pieces)
    assert sum(pauses) == pytest.approx(paused)


def test_nothing_pauses_on_a_node_that_is_loading_since_the_load_may_wait_for_the_same_part():
    other, head = group_with(1)
    loading = replace(head.deployments[0], stages=(StageReport(0, loaded=0.5),))
    assert answers_come_first([other, head])
    assert not answers_come_first([replace(other, deployments=(loading,)), head])


def test_work_gives_way_between_the_turns_of_a_chat():
    assert answers_come_first(group_with(0, idle_seconds=0.5))
    assert not answers_come_first(group_with(0, idle_seconds=3))


def test_a_conversion_may_pause_before_each_range_of_the_checkpoint(tmp_path):
    files = ModelFiles(replace(model(), folder=str(tmp_path)), tmp_path / "kept", None, Mock())
    files._read_local = lambda *_: bytearray(4)
    call = BlockingCall()
    call.pacer = Mock()
    call.run(lambda: [files.read("model.safetensors", offset, 4) for offset in (0, 4, 8)])
    assert call.pacer.pause.call_count == 3
