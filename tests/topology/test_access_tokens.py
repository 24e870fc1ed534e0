from hypothesis import given
from hypothesis import strategies as st

from topology.access_tokens import AccessToken, merge, revocation

TOKENS = st.builds(AccessToken, st.sampled_from("abcd"), st.just(False), st.sampled_from("xy"), st.booleans())
LISTS = st.lists(TOKENS | TOKENS.map(revocation), max_size=5)
NODES = st.integers(0, 2)


@given(LISTS, LISTS, LISTS)
def test_copies_merge_to_one_list_in_any_order_and_however_often(a, b, c):
    assert merge(a, b) == merge(b, a)
    assert merge(merge(a, b), c) == merge(a, merge(b, c))
    assert merge(merge(a, b), b) == merge(a, b)


@given(
    st.lists(st.tuples(st.sampled_from(["add", "revoke", "hear"]), NODES, st.integers(0, 99)), max_size=30)
)
def test_no_old_copy_undoes_a_revocation_and_no_other_token_is_lost(steps):
    copies = [(), (), ()]
    sent = [()]  # every copy that there has been. Any may arrive at any time.
    added = set()
    revoked = [set(), set(), set()]  # what each node has ever known to be revoked
    for action, node, choice in steps:
        own = copies[node]
        heard = sent[choice % len(sent)]
        if action == "add":
            heard = [AccessToken(f"{len(added)}", name="one name")]
            added.add(heard[0].digest)
        elif action == "revoke" and own:
            heard = [revocation(own[choice % len(own)])]
        revoked[node] |= {token.digest for token in heard if token.revoked}
        copies[node] = merge(own, heard)
        sent.append(copies[node])
        assert {token.digest for token in copies[node] if token.revoked} == revoked[node]
    final = merge(merge(copies[0], copies[1]), copies[2])
    assert {token.digest for token in final if not token.revoked} == added.difference(*revoked)
