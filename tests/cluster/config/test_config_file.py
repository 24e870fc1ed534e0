import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from cluster.cli import foreground, serve
from cluster.cli.main import app
from cluster.config.config_file import read_config
from cluster.config.flags import Takes
from cluster.config.options import settings_with_file
from cluster.config.settings import FLAGS, Settings
from cluster.protocol.errors import SetupError

TEXT = '# Zoë\'s\nname = "Büro"\npeer-port = 7000\npeer = ["a:1"]\nno-mdns = true\nidle-unload = "10m"\n'
EXPECTED = Settings(name="Büro", peer_port=7000, peers=(("a", 1),), mdns=False, idle_unload=600)


def settings_in(folder, contents):
    (folder / "config.toml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return settings_with_file({}, read_config(folder))


@pytest.mark.parametrize(
    "contents",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("peer-port", "peer_port"),
        TEXT.replace("peer-port", "--peer-port"),
        TEXT.replace('["a:1"]', '"a:1"'),
        TEXT.replace("7000", '"7000"').replace('"10m"', "600"),
        f"format = 1\n{TEXT.rstrip()}",
    ],
)
def test_the_file_as_people_save_it(tmp_path, contents):
    assert settings_in(tmp_path, contents) == EXPECTED


def test_every_flag_but_the_home_is_a_key(tmp_path):
    flags = [flag for flag in FLAGS.values() if flag.name != "home"]
    lines = [f"{flag.dashed} = {'true' if flag.takes is Takes.NOTHING else 1}" for flag in flags]
    (tmp_path / "config.toml").write_text("\n".join(lines))
    assert list(read_config(tmp_path)) == [flag.name for flag in flags]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"peer-prot = 1", "Did you mean peer-port?"),
        (b'models = ["a"]', "Did you mean model?"),
        (b"memory = 8G", 'memory = "8G"'),
        (b'memory = ["8G", "lots"]', "'lots' is not a size"),
        (b"peer-port = 70000", "65535"),
        (b"peer-port = true", "whole number"),
        (b'no-mdns = "yes"', "true or false"),
        (b'name = ["a", "b"]', "one value"),
        (b'backend = "cuda"', "'ggml'"),
        (b'idle-unload = "soon"', "not a time"),
        (b"kv_disk = 0", "set already"),
        (b"kv-disk = 0", "each option once"),
        (b"[serve]", "no sections"),
        (b'home = "x"', "--home"),
        (b"format = 2", "upgrade"),
        (b'draft = "C:\\Users\\me"', "single quotes"),
        (b'draft = "C:\\new"', "single quotes"),
        ("name = \u201ca\u201d".encode(), "straight quotes"),
        ('name = "Büro"'.encode("cp1252"), "save the file as UTF-8"),
        (b'name = "open', "not valid TOML"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(tmp_path, line, cause):
    with pytest.raises(SetupError, match=rf"config\.toml, line 3: .*{re.escape(cause)}"):
        settings_in(tmp_path, b"kv-disk = 0\r\n\r\n" + line)


def test_options_that_conflict_are_located_too(tmp_path):
    with pytest.raises(SetupError, match=r"drop one of them \(kernels is set in .*, line 2\)"):
        settings_in(tmp_path, 'backend = "ggml"\nkernels = "avx2"')


def test_relative_paths_start_from_the_files_folder(tmp_path):
    settings = settings_in(tmp_path, 'model = ["./m", "org/m"]\nexperts = "e.json"\nadapter = "a=../a"')
    assert [Path(name) for name in settings.models] == [tmp_path / "m", Path("org/m")]
    assert settings.experts == tmp_path / "e.json"
    assert Path(settings.adapters[0][1]) == tmp_path / "../a"


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(foreground, "run_node", lambda settings, _: started.append(settings))
    monkeypatch.setattr(serve, "start_logging", lambda *_: None)
    (tmp_path / "config.toml").write_text(f'{TEXT}threads = 3\nbackend = "torch"\ndetach = true')
    variables = {
        "RINGLET_NAME": "variable",
        "RINGLET_THREADS": "2",
        "RINGLET_NO_MDNS": "0",
        "RINGLET_DETACH": "0",
    }
    flags = ["--home", str(tmp_path), "--threads", "1", "--backend", "auto"]
    CliRunner().invoke(app, ["serve", *flags], env=variables, catch_exceptions=False)
    (settings,) = started
    assert (settings.threads, settings.backend) == (1, "auto")
    assert (settings.name, settings.mdns) == ("variable", True)
    assert settings.peer_port == 7000


def test_commands_take_the_address_and_token_from_the_file_unless_they_are_given_a_url(tmp_path, monkeypatch):
    def asked(*arguments):
        params = typer.main.get_command(app).commands["status"].make_context("status", list(arguments)).params
        return params["url"], params["api_key"]

    monkeypatch.setenv("RINGLET_HOME", str(tmp_path))
    assert asked() == ("http://127.0.0.1:7464", None)
    (tmp_path / "config.toml").write_text('host = "::1"\nport = 8000\napi-key = "secret"')
    assert asked() == ("http://[::1]:8000", "secret")
    assert asked("--url", "127.0.0.1:9") == ("127.0.0.1:9", None)
