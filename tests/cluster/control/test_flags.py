"""What flags do to the catalog over restarts, beside a peer, and under a new key."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest

from cluster.adapters.store import AdapterStore
from cluster.config.settings import Settings
from cluster.control.adapter_flags import AdapterFlags
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.control.describer import ModelDescriber
from cluster.control.model_flags import ModelFlags
from cluster.models.folder import Folder
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from tests.support.adapters import random_adapter
from tests.support.models import TEMPLATE
from tests.support.records import describe
from tests.support.states import model
from topology.state import Alias, File, LoadOptions, NodeState


async def save(store, catalog):
    changed = Mock()
    changed.next().wait.side_effect = EOFError  # it waits for the next change once it has written
    with pytest.raises(EOFError):
        await store.run(catalog, changed)


def state_of(catalog):
    return NodeState(str(id(catalog)), "1", models=catalog.model_records())


async def write_home(home, *records):
    """Stores the records with no flags, as release 70dc826 does."""
    store = CatalogStore(home, 0)
    catalog = Catalog(lambda: None)
    store.restore(catalog, "key")
    catalog.model_list.merge(records)
    await save(store, catalog)


async def start(home, meets=None, key="key", **settings):
    """Starts a node's catalog, has it meet another, and stores it."""
    store = CatalogStore(home, 0)
    repository = ModelRepository(home)
    describer = ModelDescriber(repository, LanguageCache(repository))
    flags = ModelFlags(Settings(**settings), describer, repository, store)
    await flags.describe()
    catalog = Catalog(lambda: None)
    store.restore(catalog, key, flags.models)
    flags.publish(catalog)
    if meets:
        first = state_of(catalog)
        catalog.hear(state_of(meets))
        meets.hear(first)
        await flags.run(catalog, Mock())
        meets.hear(state_of(catalog))
        assert meets.model_records() == catalog.model_records()
    await save(store, catalog)
    return catalog


FIRST = {"placement": "memory", "chat_template": "A" + TEMPLATE, "draft": "off"}


@pytest.mark.parametrize(
    ("names_model", "flags", "expected"),
    [
        (True, FIRST, ("memory", "A", "off")),
        (True, FIRST | {"placement": "auto"}, ("auto", "A", "off")),
        (True, FIRST | {"chat_template": "B" + TEMPLATE}, ("memory", "B", "off")),
        (True, {"placement": "memory"}, ("memory", "", "")),
        (True, {}, ("auto", "", "")),
        (False, {"placement": "auto"}, ("auto", "A", "off")),
        (False, {}, ("memory", "A", "off")),
    ],
)
async def test_a_restarts_flags_hold_on_every_node(tiny, tmp_path, names_model, flags, expected):
    models = (str(tiny),)
    peer = await start(tmp_path, models=models, **FIRST)
    for _ in range(3):  # the cluster goes on without the node
        peer.model_list.amend(replace(peer.find("tiny"), precision="q4", context=256))
    await start(tmp_path, peer, models=models if names_model else (), **flags)
    found = peer.find("tiny")
    assert (found.ask.placement, found.ask.template[:1], found.ask.draft) == expected
    assert (found.precision, found.context) == ("q4", 256)


async def test_a_node_that_never_had_a_flag_leaves_anothers_alone(tiny, tmp_path):
    peer = await start(tmp_path / "a", models=(str(tiny),), **FIRST)
    peer.model_list.amend(peer.find("tiny"))
    before = peer.model_records()
    for _ in range(2):
        await start(tmp_path / "b", peer, models=(str(tiny),))
    assert peer.model_records() == before


async def test_a_copy_takes_the_revision_that_a_node_of_the_release_gave_it(tiny, tmp_path):
    peer = await start(tmp_path / "a", models=(str(tiny),))
    old = f"{Folder(tiny).sample_hash()}-0123abcd"
    peer.model_list.amend(replace(peer.find("tiny"), revision=old))
    assert (await start(tmp_path / "b", peer, models=(str(tiny),))).find("tiny").revision == old


async def test_under_a_new_key_the_models_stay_and_override_nothing(tmp_path):
    store = CatalogStore(tmp_path, 0)
    own = Catalog(lambda: None)
    store.restore(own, "old")
    for name in ("a-mine", "removed", "shared"):
        own.add(replace(model(), name=name), afresh=False)
    own.model_list.withdraw(own.find("removed"))
    own.unload(own.find("shared"))
    await save(store, own)
    cluster = Catalog(lambda: None)
    for name in ("shared", "removed"):
        cluster.add(replace(model(), name=name), afresh=False)
    theirs = cluster.models()
    joined = await start(tmp_path, cluster, key="new")
    assert joined.models()[:2] == theirs and joined.models()[2].name == "a-mine"
    assert (await start(tmp_path, key="new")).models() == joined.models()


async def test_an_adapter_flag_outlasts_its_folder(tiny, tmp_path):
    folder = random_adapter(tiny, tmp_path / "poet")
    repository = ModelRepository(tmp_path)
    base = describe(repository, str(tiny))

    async def published():
        store = CatalogStore(tmp_path, 0)
        settings = Settings(adapters=(("poet", str(folder)),))
        flags = AdapterFlags(settings, AdapterStore(tmp_path, repository, None), store)
        flags.describe([base])
        catalog = Catalog(lambda: None)
        flags.publish(catalog)
        await save(store, catalog)
        return catalog.adapter_list.get("poet")

    before = await published()
    shutil.rmtree(folder)
    assert await published() == before


async def test_a_new_placement_does_not_undo_a_removal_that_the_node_missed(tiny, tmp_path):
    peer = await start(tmp_path, models=(str(tiny),))
    peer.model_list.withdraw(peer.find("tiny"))
    await start(tmp_path, peer, placement="memory")
    assert peer.models() == []


async def test_a_new_placement_does_not_roll_back_a_revision_that_the_node_missed(tiny, tmp_path):
    peer = await start(tmp_path, models=(str(tiny),))
    peer.model_list.amend(replace(peer.find("tiny"), revision="newer"))
    await start(tmp_path, peer, placement="memory")
    assert (peer.find("tiny").revision, peer.find("tiny").ask.placement) == ("newer", "memory")


async def test_a_flag_that_was_dropped_while_the_node_ran_alone_stays_dropped(tiny, tmp_path):
    models = (str(tiny),)
    peer = await start(tmp_path, models=models, **FIRST)
    await start(tmp_path, models=models)
    await start(tmp_path, peer, models=models)
    assert peer.find("tiny").ask == LoadOptions()


@pytest.mark.parametrize("starts_without_model", [0, 1])
async def test_a_template_and_a_draft_of_the_release_can_be_dropped(tiny, tmp_path, starts_without_model):
    record = (await start(tmp_path / "a", models=(str(tiny),), chat_template=TEMPLATE, draft=str(tiny))).find(
        ""
    )
    await write_home(tmp_path, record)
    for _ in range(starts_without_model):
        assert (await start(tmp_path)).find("") == record
    found = (await start(tmp_path, models=(str(tiny),))).find("")
    assert (found.ask, found.drafts) == (LoadOptions(), ())


@pytest.mark.parametrize("names_model", [False, True])
async def test_a_record_of_the_release_with_a_linked_template_keeps_its_revision(tiny, tmp_path, names_model):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    template = folder / "chat_template.jinja"
    template.write_text("private" + TEMPLATE)
    models = (str(folder),)
    record = (await start(tmp_path / "a", models=models)).find("")
    revision = f"{Folder(folder).sample_hash()}-{Folder(folder).weights_stamp()}"
    await write_home(tmp_path, replace(record, revision=revision))
    target = template.rename(tmp_path / "elsewhere")
    template.symlink_to(target)
    found = (await start(tmp_path, models=models if names_model else ())).find("")
    assert found.revision == revision
    assert set(record.files) - set(found.files) == {File(template.name, target.stat().st_size)}
    repository = ModelRepository(tmp_path)
    assert repository.files(found).is_local
    assert "private" not in LanguageCache(repository).open(found).template.source
    target.replace(template)
    assert (await start(tmp_path, models=models)).find("").files == record.files


async def test_a_node_ignores_an_older_nodes_echo_of_an_alias_that_it_dropped(tmp_path):
    await start(tmp_path, aliases=(("mine", "m"),))
    for _ in range(2):
        catalog = await start(tmp_path)
        catalog.hear(NodeState("b", "1", protocol=1, aliases=(Alias("mine", "m"), Alias("its", "m"))))
        assert catalog.aliases() == (Alias("its", "m"),)


@pytest.mark.parametrize("revisions", ["ab", "ba"])
async def test_when_every_node_takes_a_new_key_the_latest_revision_stays(tmp_path, revisions):
    await write_home(tmp_path / "stale", model(revision=revisions[0], version=1))
    await write_home(tmp_path / "latest", model(revision=revisions[1], version=2))
    peer = await start(tmp_path / "stale", key="new")
    await start(tmp_path / "latest", peer, key="new")
    assert peer.find("m").revision == revisions[1]


async def test_another_clusters_removal_spares_a_model_that_comes_with_a_new_key(tmp_path):
    await write_home(tmp_path, model(revision="mine", version=1))
    cluster = Catalog(lambda: None)
    cluster.add(model(), afresh=False)
    cluster.model_list.withdraw(cluster.find("m"))
    await start(tmp_path, cluster, key="new")
    assert cluster.find("m").revision == "mine"
    cluster.model_list.withdraw(cluster.find("m"))
    assert (await start(tmp_path, cluster, key="new")).models() == []


async def test_a_removal_under_the_new_key_reaches_a_node_that_takes_it_later(tmp_path):
    for name in "ab":
        await write_home(tmp_path / name, model(version=3))
    peer = await start(tmp_path / "a", key="new")
    peer.model_list.withdraw(peer.find("m"))
    assert (await start(tmp_path / "b", peer, key="new")).models() == []
