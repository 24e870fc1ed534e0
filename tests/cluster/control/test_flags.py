"""What flags do to the catalog over restarts, beside a peer, and under a new key."""

import random
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest

from cluster.adapters.store import AdapterStore
from cluster.config.settings import Settings
from cluster.control.adapter_flags import AdapterFlags
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.control.default_model import GRACE_SECONDS, DefaultModel
from cluster.control.describer import ModelDescriber
from cluster.control.model_flags import ModelFlags
from cluster.models.folder import Folder
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from tests.support.adapters import random_adapter
from tests.support.models import TEMPLATE
from tests.support.records import describe
from tests.support.states import model
from topology.state import Alias, ModelProblem, NodeState, PeerLink


async def save(store, catalog):
    changed = Mock()
    changed.next().wait.side_effect = EOFError  # it waits for the next change once it has written
    with pytest.raises(EOFError):
        await store.run(catalog, changed)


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
        catalog.model_list.merge(meets.model_records())
        await flags.run(catalog, Mock())
        meets.model_list.merge(catalog.model_records())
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


def gossip(catalogs):
    for _ in range(3):
        for name, catalog in catalogs.items():
            others = [other for other in catalogs if other != name]
            aliases = catalog.aliases_to_announce(NodeState(other, "") for other in others)
            state = NodeState(name, "", aliases=aliases, peers=tuple(PeerLink(other, ()) for other in others))
            for other in others:
                catalogs[other].hear(state)


def with_aliases(*aliases):
    catalog = Catalog(lambda: None)
    catalog.add_aliases(aliases)
    return catalog


@pytest.mark.parametrize("seed", range(30))
def test_an_alias_follows_its_nodes_flags_and_outlasts_that_node(seed):
    rng = random.Random(seed)
    expected = (Alias("x", "0"),)
    catalogs = {"a": with_aliases(*expected), "b": with_aliases(), "c": with_aliases()}
    gossip(catalogs)
    for step in range(1, 12):
        name = rng.choice("abc" if "a" in catalogs else "ac")  # one that heard it from `a` goes on running
        catalogs.pop(name, None)
        gossip(catalogs)
        if name != "a":
            catalogs[name] = with_aliases()
        elif rng.random() < 0.7:
            expected = rng.choice([(), (Alias("x", str(step)),), (Alias("y", str(step)),)])
            catalogs[name] = with_aliases(*expected)
        gossip(catalogs)
        assert {catalog.aliases() for catalog in catalogs.values()} == {expected}


@pytest.mark.parametrize(
    ("context", "standby", "defaults"),
    [(0, False, ["small", "small"]), (256, False, ["big", "small"]), (0, True, ["big", "big"])],
    ids=["never placed", "lost its memory", "loads on request"],
)
def test_the_default_is_a_model_that_can_answer(context, standby, defaults):
    catalog = Catalog(lambda: None)
    catalog.add(replace(model(context=context), name="big"), afresh=False)
    catalog.add(replace(model(), name="small"), afresh=False)
    node = NodeState("a", "", follows="a", unplaced=(ModelProblem("big", "no room", standby, version=1),))
    default_model = DefaultModel(catalog)
    for now, name in zip((0, GRACE_SECONDS + 1), defaults, strict=True):
        default_model.review([node], now)
        assert catalog.find("").name == name
    default_model.review([replace(node, unplaced=())], 100)
    assert catalog.find("").name == "big"
