import random
from dataclasses import replace

import pytest

from cluster.control.aliases import Aliases
from cluster.control.catalog import Catalog
from topology.state import Alias, NodeState, PeerLink

OLD = Alias("x", "old")
NEW = Alias("x", "new")
RELEASE = NodeState("release", "1", protocol=1, aliases=(OLD,))
OWNER = NodeState("owner", "1", aliases=(OLD,), peers=(PeerLink("release", ()),))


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


def hearing(*states):
    aliases = Aliases()
    for state in states:
        aliases.hear(state)
    return aliases


def test_an_older_nodes_echo_does_not_keep_an_alias_that_its_owner_dropped():
    aliases = hearing(OWNER, RELEASE, replace(OWNER, incarnation="2", aliases=()), RELEASE)
    assert aliases.by_name == {}
    assert aliases.to_announce(live=["owner"]) == ()


def test_a_new_meaning_outranks_an_older_nodes_echo_in_either_order():
    owner = replace(OWNER, aliases=(NEW,))
    assert hearing(owner, RELEASE).by_name == hearing(RELEASE, owner).by_name == {"x": NEW}


def test_an_older_nodes_own_alias_outlasts_a_node_that_stood_in_for_it():
    stand_in = replace(OWNER, id="stand-in")
    stopped = replace(stand_in, aliases=())
    assert hearing(stand_in, RELEASE, stopped).by_name == {"x": OLD}
    assert hearing(RELEASE, stand_in, replace(stopped, incarnation="2")).by_name == {"x": OLD}


def test_nodes_that_come_and_go_leave_no_growing_list():
    aliases = hearing(OWNER)
    for number in range(100):
        aliases.hear(NodeState(str(number), "1", aliases=(OLD,)))
        assert aliases.to_announce(live=[]) == (OLD,)
    assert len(aliases._heard) == 2
    aliases.hear(replace(OWNER, incarnation="2", aliases=()))
    assert aliases.by_name == {}
