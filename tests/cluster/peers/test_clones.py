"""Two nodes with one id, from a cloned disk."""

import asyncio

import pytest

from tests.support.peers import Peer, meet, until


async def clones():
    older = Peer("older", "same")
    await asyncio.sleep(0.002)  # an incarnation counts milliseconds
    return older, Peer("newer", "same")


@pytest.mark.parametrize("caller", [0, 1])
async def test_the_one_that_started_later_takes_a_new_id_whichever_calls(caller):
    older, newer = pair = await clones()
    async with older.running(), newer.running():
        await meet(pair[caller], pair[1 - caller])
        await until(lambda: newer.stored_ids)
    assert older.roster.id == "same" and older.stored_ids == []
    assert newer.stored_ids == [newer.roster.id] != ["same"]


async def test_a_node_of_protocol_1_keeps_its_id_though_it_started_later():
    older, newer = await clones()
    newer.fields["protocol"] = 1
    async with older.running():
        older.mesh.hear(newer.state())
    assert older.roster.id != "same"


async def test_clones_that_know_only_a_third_node_find_each_other():
    older, newer = await clones()
    async with older.running(), newer.running(), Peer("third").running() as third:
        await meet(older, third)
        await meet(newer, third)
        await until(lambda: older.alive() == ["newer", "third"] and newer.alive() == ["older", "third"])
        assert third.alive() == ["newer", "older"] and third.roster.losses == []
    assert older.roster.id == "same"


@pytest.mark.parametrize("same_port", [True, False])
async def test_a_restart_is_no_clone(same_port):
    first, second = await clones()
    async with Peer("third").running() as third:
        async with first.running():
            await meet(first, third)
            stale = third.state()
        async with second.running(port=first.port if same_port else 0):
            second.mesh._look_for_clone(second.state(), stale)
            assert await second.mesh.greet(second.address) == "same"  # as a `--peer` that names itself does
            await meet(second, third)
            await until(lambda: not second.mesh._seeking_clone)
    assert second.roster.id == "same" and second.stored_ids == []


async def test_a_new_id_that_cannot_be_stored_is_still_used(caplog):
    def refuse(_):
        raise OSError("Read-only file system")

    older, newer = await clones()
    async with older.running(), newer.running():
        newer.mesh._store_id = refuse
        await meet(newer, older)
        await until(lambda: "Read-only file system" in caplog.text)
