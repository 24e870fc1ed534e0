"""`ringlet service`, against stand-ins for systemctl and launchctl."""

import plistlib
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.cli.service_files import systemd_unit
from cluster.protocol.errors import SetupError

ODD = 'Zoë\'s 100% "home" $HOME <&> \\n'
ANALYZE = shutil.which("systemd-analyze")

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither manager")


class Machine:
    """A user's folder, and a PATH with nothing on it but stand-ins."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.home = folder / ODD
        (folder / "bin").mkdir()
        monkeypatch.setenv("PATH", str(folder / "bin"))
        monkeypatch.setenv("HOME", str(folder))
        for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            monkeypatch.delenv(name, raising=False)

    def stand_in(self, name, ending=""):
        program = self.folder / "bin" / name
        program.write_text(f'#!/bin/sh\necho "$*" >> "$HOME/calls"\n{ending}\n')
        program.chmod(0o755)

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def service(self, action):
        return (
            CliRunner()
            .invoke(app, ["service", action, "--home", str(self.home)], catch_exceptions=False)
            .output
        )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_systemd_gets_a_private_unit_with_no_secret(machine, monkeypatch):
    machine.stand_in("systemctl")
    monkeypatch.setenv("RINGLET_KEY", "a secret of sixteen characters")
    monkeypatch.setenv("HF_HOME", "/50% $x")
    assert "doesn't get RINGLET_KEY" in machine.service("install")
    (unit,) = (machine.folder / ".config/systemd/user").iterdir()
    text = unit.read_text()
    assert rf'''"--home" "{machine.folder}/Zoë's 100%% \"home\" $$HOME <&> \\n"''' in text
    assert 'Environment="HF_HOME=/50%% $x"' in text
    assert "secret" not in text
    assert unit.stat().st_mode & 0o077 == 0
    assert machine.calls()[1:] == [f"--user enable {unit.name}", f"--user restart {unit.name}"]

    machine.service("uninstall")
    assert machine.calls()[3:] == [f"--user disable --now {unit.name}", "--user daemon-reload"]
    assert not unit.exists()
    assert "No service is installed" in machine.service("uninstall")


@pytest.mark.skipif(not ANALYZE, reason="needs systemd-analyze")
@pytest.mark.parametrize("program", ["100% python", ODD])
def test_systemd_accepts_the_unit(tmp_path, program):
    (tmp_path / program).touch(0o755)
    unit = tmp_path / "ringlet.service"
    unit.write_bytes(systemd_unit([str(tmp_path / program), "--home", ODD], {"HF_HOME": ODD}))
    result = subprocess.run([ANALYZE, "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and "ringlet.service" not in result.stderr, result.stderr


def test_launchd_gets_the_home_as_it_is(machine):
    machine.stand_in("launchctl", '[ "$1" != bootout ]')
    machine.service("install")
    (path,) = (machine.folder / "Library/LaunchAgents").iterdir()
    agent = plistlib.loads(path.read_bytes())
    assert agent["ProgramArguments"][-4:] == ["serve", "--as-service", "--home", str(machine.home)]
    assert machine.calls()[-1].startswith("bootstrap gui/") and machine.calls()[-1].endswith(str(path))
    machine.service("uninstall")
    assert machine.calls()[-1].endswith(agent["Label"]) and not path.exists()


def test_an_install_that_fails_says_why_and_leaves_no_unit(machine):
    with pytest.raises(SetupError, match="neither systemd nor launchd"):
        machine.service("install")
    machine.stand_in("systemctl", "echo 'Failed to connect to bus' >&2; exit 1")
    with pytest.raises(SetupError, match="Failed to connect to bus"):
        machine.service("install")
    machine.home.mkdir()
    (machine.home / "config.toml").write_text("prot = 1")
    with pytest.raises(SetupError, match="Did you mean port"):
        machine.service("install")
    (machine.home / "config.toml").write_text('tls-cert = "gone"\ntls-key = "gone"')
    with pytest.raises(SetupError, match="gone can't be read"):
        machine.service("install")
    assert not list(machine.folder.rglob("*.service"))
