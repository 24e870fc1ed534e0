import pytest

from cluster.config.home import Home
from cluster.peers.trust import Trust
from cluster.protocol.errors import SetupError


def settle(home, given):
    with home.key(given) as result:
        return result


def test_a_key_is_made_once_kept_private_and_replaced_only_when_given(tmp_path):
    home = Home.at(tmp_path)
    key, is_new = settle(home, None)
    assert is_new and len(key) >= 16 and (tmp_path / "key.json").stat().st_mode & 0o777 == 0o600
    assert settle(home, None) == (key, False)
    assert settle(home, "sixteen letters!") == settle(home, None) == ("sixteen letters!", False)


def test_each_daemon_locks_the_first_free_identity(tmp_path):
    with Home.at(tmp_path).identity() as first, Home.at(tmp_path).identity() as second:
        assert first[0] != second[0]
    with Home.at(tmp_path).identity() as again:
        assert again == first


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 2}', "newer")]
)
def test_a_file_that_is_not_understood_is_left_alone(tmp_path, text, message):
    (tmp_path / "key.json").write_text(text)
    with pytest.raises(SetupError, match=message):
        settle(Home.at(tmp_path), None)
    assert (tmp_path / "key.json").read_text() == text


def test_what_follows_from_a_key_never_changes():
    trust = Trust("sixteen letters!")
    assert (trust.fingerprint, trust.api_token) == (
        "a4edf2621979634b",
        "rl-80ad959d262edb148a2339c47f48bb3f9247ceb8",
    )
