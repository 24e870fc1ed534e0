"""The files that describe a node to systemd and to launchd."""

import plistlib
import re
from collections.abc import Mapping, Sequence

STOP_SECONDS = 20
RESTART_SECONDS = 10


def systemd_unit(command: Sequence[str], environment: Mapping[str, str]) -> bytes:
    if re.search(r"""["'\\$]""", command[0]):  # systemd allows none of these in the name of a program
        command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    words = (_quoted(word.replace("$", "$$")) for word in command)
    lines = [
        "# Written by `ringlet service install`. The node's settings are in its config.toml.",
        "",
        "[Unit]",
        "Description=Ringlet node",
        "",
        "[Service]",
        f"ExecStart={' '.join(words)}",
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
        "Restart=on-failure",
        f"RestartSec={RESTART_SECONDS}",
        "# Only the daemon gets SIGTERM, since it needs its child processes while it drains.",
        "KillMode=mixed",
        f"TimeoutStopSec={STOP_SECONDS}",
        "",
        "[Install]",
        "WantedBy=default.target",
        "",
    ]
    return "\n".join(lines).encode()


def launchd_plist(label: str, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
    return plistlib.dumps(
        {
            "Label": label,
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(environment),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},  # so that `ringlet stop` holds
            "ThrottleInterval": RESTART_SECONDS,
            "ExitTimeOut": STOP_SECONDS,
            "ProcessType": "Interactive",  # launchd throttles any other kind
        }
    )


def _quoted(text: str) -> str:
    """Quotes one word of a unit, in which `%` would begin a specifier."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'
