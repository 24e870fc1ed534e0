"""`ringlet service`"""

import contextlib
import hashlib
import os
from pathlib import Path

import typer

from cluster.cli.options import HomeFlag
from cluster.cli.service_managers import service_manager
from cluster.cli.terminal import plain
from cluster.config.config_file import FILE_NAME, read_config
from cluster.config.home import Home
from cluster.config.settings import FLAGS
from cluster.config.storage import replacing
from cluster.protocol.errors import SetupError

# A service gets none of the shell's variables. These say where files are, and none of them is a secret.
FOLDER_VARIABLES = (
    "XDG_DATA_HOME",
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "OLLAMA_MODELS",
    "PYTHONPATH",
)

service = typer.Typer(
    name="service", help="Have systemd or launchd keep a node running.", no_args_is_help=True
)


@service.command()
def install(home: HomeFlag = None) -> None:
    """Start this home's node now and at each login, with the settings in its config.toml."""
    from cluster.cli.detached import daemon_command, stop_process
    from cluster.config.options import settings_with_file
    from cluster.config.running import running_nodes
    from cluster.config.tls import load_tls

    folders = Home.at(home)
    manager = service_manager(_name(home))
    # A service would fail on a mistake again and again.
    settings = settings_with_file({}, read_config(folders.data))
    load_tls(settings)
    is_new = not manager.path.exists()
    if is_new and running_nodes(folders):
        raise SetupError(f"a node runs in {folders.data} already; end it with `ringlet stop` first")
    command = daemon_command(["--home", str(folders.data)] if home else [])
    environment = {name: os.environ[name] for name in FOLDER_VARIABLES if os.environ.get(name)}
    for text in (*command, *environment.values()):
        if any(character < " " or "\ud800" <= character <= "\udfff" for character in text):
            raise SetupError(
                f"a service's file can't hold {text!r}, which has a control character or is not UTF-8"
            )
    with replacing(manager.path) as file:
        file.write(manager.describe(command, environment))
    for process in filter(None, (node.process() for node in running_nodes(folders))):
        stop_process(process)  # it may have been started by hand, and would keep the ports
    try:
        manager.start()
    except SetupError:
        if is_new:
            with contextlib.suppress(SetupError):
                manager.stop()
            manager.path.unlink()
        raise
    print(f"The service is installed, in {plain(manager.path)}, and is starting.")
    print(manager.advice)
    print(f"Its settings are in {plain(folders.data / FILE_NAME)}, and `ringlet logs` shows its log.")
    _warn_of_lost_variables()


@service.command()
def uninstall(home: HomeFlag = None) -> None:
    """Stop this home's service and remove it. The settings, the key and the models stay."""
    manager = service_manager(_name(home))
    if not manager.path.exists():
        print(f"No service is installed at {plain(manager.path)}.")
        return
    manager.stop()
    manager.path.unlink()
    manager.forget()
    print("The service is stopped and removed.")


def _name(home: Path | None) -> str:
    """Names the service, so that each home can have one."""
    folder = Home.at(home).data.resolve()
    if folder == Home.at(None).data.resolve():
        return "ringlet"
    return f"ringlet-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"


def _warn_of_lost_variables() -> None:
    variables = (f"RINGLET_{flag.name.upper()}" for flag in FLAGS.values() if flag.name != "home")
    lost = [name for name in variables if os.environ.get(name)]
    if lost:
        print(
            f"The service doesn't get {', '.join(lost)}. Put those settings in the file, and install again."
        )
    if os.environ.get("HF_TOKEN"):
        print("The service doesn't get HF_TOKEN. `hf auth login` stores the token where it looks.")
