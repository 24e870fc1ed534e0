import contextlib
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from cluster.cli.main import app
from cluster.config.addresses import parse_peer
from cluster.config.options import settings_from
from cluster.config.settings import FLAGS, Budget, Settings
from cluster.protocol.errors import SetupError

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "device", "size"),
    [
        *((text, None, 8 * GIB) for text in ("8G", "8GiB", "8gb", " 8 GB ", "8192M", str(8 * GIB))),
        ("1.5g", None, 3 * GIB // 2),
        ("60%", None, 6 * GIB),
        ("cuda:0=10G", "cuda:0", 10 * GIB),
    ],
)
def test_sizes(text, device, size):
    budget = Budget.parse(text)
    assert (budget.device, budget.of(10 * GIB)) == (device, size)


@pytest.mark.parametrize(
    "text", ["", "8", "lots", "-1G", "0%", "101%", "8X", "1,5G", "cuda:0=", "9" * 400 + "G"]
)
def test_a_wrong_size_is_quoted(text):
    with pytest.raises(SetupError, match=f"--memory {text!r}"):
        Budget.parse(text)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("a.local:9", ("a.local", 9)),
        ("a", ("a", 7465)),
        ("[::1]:9", ("::1", 9)),
        ("::1", ("::1", 7465)),
        ("[::1]", ("::1", 7465)),
    ],
)
def test_peers(text, address):
    assert parse_peer(text) == address


@pytest.mark.parametrize("text", ["", ":9", "a:", "a:0", "a:70000", "a:²", "http://a:9"])
def test_a_wrong_peer_is_quoted(text):
    with pytest.raises(SetupError, match="is not an address"):
        parse_peer(text)


@given(st.text("0123456789.%=:[]gGmMiB e-_²", max_size=12) | st.text(max_size=8))
def test_any_text_parses_or_gives_a_setup_error(text):
    with contextlib.suppress(SetupError):
        assert Budget.parse(text).of(GIB) >= 0
    with contextlib.suppress(SetupError):
        assert 0 < parse_peer(text)[1] < 65536


def from_command_line(*arguments):
    command = typer.main.get_command(app).commands["serve"]
    params = command.make_context("serve", list(arguments)).params
    return settings_from({flag.name: params[flag.name] for flag in FLAGS.values()})


def test_every_way_in_has_the_same_defaults():
    assert from_command_line() == settings_from({}) == Settings()


def test_flags_variables_and_keywords_give_the_same_settings(monkeypatch):
    expected = Settings(
        models=("a", "b"), peer_port=0, mdns=False, placement="memory", aliases=(("x", "a"),), home=Path("h")
    )
    keywords = {"model": [Path("a"), "b"], "peer_port": 0, "no_mdns": True, "placement": "memory"}
    assert settings_from(keywords | {"alias": "x=a", "home": "h", "kernels": "", "key": None}) == expected
    line = "--model a --model b --peer-port 0 --no-mdns --placement memory --alias x=a --home h"
    assert from_command_line(*line.split()) == expected
    variables = {"MODEL": "a b", "PEER_PORT": "0", "NO_MDNS": "1", "PLACEMENT": "memory", "ALIAS": "x=a"}
    for name, value in (variables | {"HOME": "h"}).items():
        monkeypatch.setenv(f"RINGLET_{name}", value)
    assert from_command_line() == expected


def test_the_api_key_may_be_repeated_but_its_variable_is_one_key(monkeypatch):
    assert settings_from({"api_key": "one key"}).api_keys == ("one key",)
    monkeypatch.setenv("RINGLET_API_KEY", "one  key")
    assert from_command_line().api_keys == ("one  key",)
    assert from_command_line("--api-key", "a", "--api-key", "b c").api_keys == ("a", "b c")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": ""}, "--api-key must be"),
        ({"allow_network": "192.168.1.0/33"}, "is not a network"),
        ({"allow_host": "http://desk:7464"}, "no scheme or port"),
        ({"tls_cert": "cert.pem"}, "needs a --tls-key"),
        ({"tls_key": "key.pem"}, "needs a --tls-cert"),
    ],
)
def test_a_wrong_option_of_access_is_named(options, message):
    with pytest.raises(SetupError, match=message):
        settings_from(options)


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[3] / "docs/commands.md").read_text().partition("## Flags of `serve`")[2]
    assert all(f"`--{flag.dashed}" in manual for flag in FLAGS.values())
