from dataclasses import replace
from unittest.mock import Mock

import pytest

from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.protocol.errors import UnknownModel
from tests.support.states import model
from topology.state import IDLE, Adapter, Alias, NodeState

CODE = Adapter("code", "m", "source", "", "r", (), examples=("loop",))


@pytest.fixture
def catalog():
    catalog = Catalog(lambda: None)
    catalog.model_list.publish(model())
    catalog.model_list.publish(replace(model(), name="other", rank=1))
    catalog.adapter_list.publish(CODE)
    return catalog


def test_an_alias_names_a_model_or_an_adapter_and_keeps_its_first_meaning(catalog):
    catalog.add_aliases([Alias("base", "other:q4"), Alias("coder", "code"), Alias("twice", "base")])
    catalog.hear(NodeState("b", "1", aliases=(Alias("base", "m"),)))
    assert catalog.find("base").name == "other" and catalog.find_adapter("base") is None
    assert catalog.find_adapter("coder") == catalog.find_adapter("code") == replace(CODE, version=1)
    assert catalog.is_alias("coder") and not catalog.is_alias("code")
    for name in ("coder", "twice"):
        with pytest.raises(UnknownModel, match=f"no model '{name}'"):
            catalog.find(name)


def test_removing_a_model_removes_its_adapters_and_unloading_it_does_not(catalog):
    catalog.adapter_list.publish(replace(CODE, name="math"))
    catalog.adapter_list.publish(replace(CODE, name="far", model="other"))
    catalog.unload(catalog.find("m"))
    assert len(catalog.adapters()) == 3
    catalog.model_list.withdraw(catalog.find("m"))
    catalog.add(model(), afresh=False)
    assert [adapter.name for adapter in catalog.adapters()] == ["far"]


def test_only_a_change_is_announced():
    on_change = Mock()
    catalog = Catalog(on_change)
    for _ in range(2):
        catalog.hear(NodeState("b", "1", models=(model(),), adapters=(CODE,)))
        catalog.model_list.publish(model())
        catalog.adapter_list.publish(CODE)
    assert on_change.call_count == 2


async def test_both_lists_come_back_after_a_restart(catalog, tmp_path):
    changed = Mock()
    changed.next().wait.side_effect = EOFError  # it waits for the next change once it has written
    store = CatalogStore(tmp_path, 0)
    store.restore(catalog, "key")
    with pytest.raises(EOFError):
        await store.run(catalog, changed)

    def restored(fingerprint, *flagged):
        fresh = Catalog(lambda: None)
        CatalogStore(tmp_path, 0).restore(fresh, fingerprint, flagged)
        return fresh

    assert restored("key").model_records() == catalog.model_records()
    assert restored("key").adapters() == catalog.adapters()
    assert [(each.name, each.version) for each in restored("another key").models()] == [
        ("m", 0),
        ("other", 0),
    ]
    assert restored("another key").adapters() == [replace(CODE, carried=1)]
    flagged = restored("key", replace(model(), name="other"))
    assert [(each.name, each.unloaded) for each in flagged.models()] == [("other", False), ("m", True)]
    assert flagged.find("m").unload_cause == IDLE


def test_a_pull_keeps_the_cause_of_an_unloading_unless_the_model_was_removed(catalog):
    catalog.unload(catalog.find("m"), cause=IDLE)
    catalog.add(model(revision="new", unloaded=True), afresh=False)
    assert catalog.find("m").unload_cause == IDLE
    catalog.model_list.withdraw(catalog.find("m"))
    catalog.add(model(unloaded=True), afresh=False)
    assert catalog.find("m").unload_cause == ""
