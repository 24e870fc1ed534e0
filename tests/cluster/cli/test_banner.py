from cluster.cli.banner import banner
from cluster.config.settings import Settings
from cluster.daemon import Started


def test_a_first_start_says_how_other_machines_call_and_join():
    started = Started("\x1b[2J", "http://127.0.0.1:7464", ("[2001:db8::5]:7465",), [], "the-new-key")
    text = banner(started, Settings())
    assert "http://[2001:db8::5]:7464, with the token from `ringlet key --api`" in text
    assert "  ringlet serve --key the-new-key\n" in text and "  ringlet load NAME\n" in text
    assert "\x1b" not in text


def test_a_chosen_key_and_token_are_never_printed():
    started = Started("a", "http://127.0.0.1:7466", ("192.0.2.5:7467",), [], None)
    text = banner(started, Settings(models=("m",), key="secret-key", api_keys=("secret-token",), mdns=False))
    assert "secret" not in text and "ringlet load" not in text
    assert "--key KEY --peer 192.0.2.5:7467\n" in text and "ringlet chat\n" in text


def test_commands_go_by_the_home_if_they_need_its_key(tmp_path):
    started = Started("a", "http://127.0.0.1:7466", (), [], None)
    assert "ringlet chat --url http://127.0.0.1:7466\n" in banner(started, Settings(home=tmp_path))
    text = banner(started, Settings(home=tmp_path, api_keys=("secret",)))
    assert f"with RINGLET_HOME set to {tmp_path}:\n" in text and "--url" not in text
