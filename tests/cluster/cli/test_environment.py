import pytest

from cluster.cli.client import Client
from cluster.cli.environment import importing_libraries
from cluster.config.home import Home
from cluster.protocol.errors import SetupError
from tests.support.cluster import ringlet


def test_reading_the_key_makes_nothing(tmp_path):
    result = ringlet("key", "--home", tmp_path / "home")
    assert (result.returncode, result.stdout) == (1, "")
    assert "give the same --home" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_library_that_fails_to_start_gives_a_message_with_the_suspects(monkeypatch):
    monkeypatch.setenv("TORCH_SOMETHING_NEW", "secret")
    with (
        pytest.raises(SetupError, match=r"ValueError: bad.*TORCH_SOMETHING_NEW") as caught,
        importing_libraries(),
    ):
        raise ValueError("bad")
    assert "secret" not in str(caught.value)


def test_a_home_that_cannot_be_made_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--home.*XDG_DATA_HOME"), Home.at(tmp_path / "file").identity():
        pass


@pytest.mark.parametrize("token", ["sec\nret", "secret\u201d"])
def test_a_token_that_cannot_be_sent_is_named_and_not_shown(token):
    with pytest.raises(SetupError, match="--api-key must be printable ASCII"):
        Client(api_key=token)
