"""Registers a node with the user's own systemd or launchd."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from cluster.cli.service_files import launchd_plist, systemd_unit
from cluster.protocol.errors import SetupError


class ServiceManager(Protocol):
    path: Path  # of the service's file
    advice: str  # on when the service runs

    def describe(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        """Returns the contents of the service's file."""

    def start(self) -> None:
        """Starts the service from its file, now and at each login. One that runs is restarted."""

    def stop(self) -> None:
        """Stops the service, and keeps it from starting again."""

    def forget(self) -> None:
        """Tells the manager that the file is gone."""


class Systemd:
    advice = "It starts when you log in. After `loginctl enable-linger`, it runs whenever the machine does."

    def __init__(self, name: str) -> None:
        self._unit = f"{name}.service"
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.path = settings / "systemd" / "user" / self._unit

    def describe(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        return systemd_unit(command, environment)

    def start(self) -> None:
        _call("systemctl", "--user", "daemon-reload")
        _call("systemctl", "--user", "enable", self._unit)
        _call("systemctl", "--user", "restart", self._unit)

    def stop(self) -> None:
        _call("systemctl", "--user", "disable", "--now", self._unit)

    def forget(self) -> None:
        _call("systemctl", "--user", "daemon-reload")


class Launchd:
    advice = "It starts when you log in."

    def __init__(self, name: str, user: int) -> None:
        self._label = f"local.{name}"
        self._domain = f"gui/{user}"
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{self._label}.plist"

    def describe(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        return launchd_plist(self._label, command, environment)

    def start(self) -> None:
        self.stop()
        _call("launchctl", "bootstrap", self._domain, str(self.path))

    def stop(self) -> None:
        with contextlib.suppress(SetupError):  # it fails for a service that isn't loaded
            _call("launchctl", "bootout", f"{self._domain}/{self._label}")

    def forget(self) -> None:
        """launchd keeps nothing of a service that was booted out."""


def service_manager(name: str) -> ServiceManager:
    if sys.platform != "win32":
        if shutil.which("launchctl"):
            return Launchd(name, os.getuid())
        if shutil.which("systemctl"):
            return Systemd(name)
    raise SetupError(
        "this machine has neither systemd nor launchd. Have it run `ringlet serve --as-service` at login; "
        "docs/service.md has the steps for Windows"
    )


def _call(*command: str) -> None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        said = (result.stderr or result.stdout).strip() or f"exit status {result.returncode}"
        raise SetupError(f"`{' '.join(command)}` failed: {said}")
