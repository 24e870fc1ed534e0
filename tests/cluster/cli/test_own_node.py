"""How commands find their home's node, with no daemon and no connection."""

from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from cluster.cli import detached, own_node
from cluster.cli.client import Client, NoAnswer
from cluster.cli.home_node import url_of
from cluster.cli.main import app
from cluster.config import running
from cluster.config.home import Home
from cluster.protocol.errors import SetupError

URL = "http://127.0.0.1:1"


@pytest.fixture
def registration(tmp_path):
    registration = running.Registration(Home.at(tmp_path))
    yield registration
    registration.close()


def test_a_node_that_is_starting_is_waited_for(registration, tmp_path, monkeypatch):
    client = Client(url_of(tmp_path))
    monkeypatch.setattr(client, "status", dict)
    monkeypatch.setattr(own_node, "time", Mock(sleep=lambda _: registration.serves(URL, "", "")))
    with own_node.some_node(client, tmp_path, None) as started:
        assert not started and client.url == URL


def test_a_node_is_started_on_the_host_of_the_settings_but_not_on_that_of_a_url(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text('host = "192.0.2.5"')
    monkeypatch.setattr(Client, "status", Mock(side_effect=NoAnswer("refused", is_refusal=True)))
    monkeypatch.setattr(own_node, "signal", Mock())
    monkeypatch.setattr(
        detached, "start_daemon", lambda *_: Mock(url=URL, certificate="", process=lambda: None)
    )
    with own_node.some_node(Client(url_of(tmp_path)), tmp_path, None) as started:
        assert started
    with pytest.raises(NoAnswer), own_node.some_node(Client("192.0.2.5:7464"), tmp_path, None):
        pass


@pytest.mark.parametrize("command", ["drain", "resume"])
def test_a_home_with_no_node_is_not_taken_for_the_default_port(command, tmp_path, monkeypatch):
    monkeypatch.setattr(Client, "post", Mock(side_effect=AssertionError))
    with pytest.raises(SetupError, match="no node serves in"):
        CliRunner().invoke(app, [command, "--home", str(tmp_path)], catch_exceptions=False)


def test_a_record_that_a_reader_has_open_is_written_again(registration, monkeypatch):
    write = Mock(side_effect=[PermissionError, None])
    monkeypatch.setattr(running, "write_record", write)
    registration.serves(URL, "", "")
    assert write.call_count == 2
