"""`serve --detach`, `stop` and `logs`."""

import contextlib
import json
import logging
import re
import subprocess
import sys

import psutil
import pytest
from filelock import FileLock
from typer.testing import CliRunner

from cluster.cli.log_file import LogFileHandler, log_path, older_path, open_log
from cluster.cli.main import app
from cluster.config.home import Home
from cluster.config.running import running_nodes
from cluster.config.storage import write_record
from cluster.protocol.errors import SetupError
from tests.support.certificates import self_signed
from tests.support.cluster import ringlet

CONFIG = 'host = "127.0.0.1"\nport = 0\npeer-port = 0\nno-mdns = true\nthreads = 1\napi-key = "secret"\n'


def command(home, *arguments):
    return CliRunner().invoke(app, arguments, env={"RINGLET_HOME": str(home)}, catch_exceptions=False).stdout


def test_a_detached_node_is_found_by_its_home_and_logs_until_it_is_stopped(tmp_path):
    certificate, tls_key = self_signed(tmp_path).values()
    (tmp_path / "config.toml").write_text(
        f"{CONFIG}tls-cert = '{certificate.name}'\ntls-key = '{tls_key.name}'"
    )
    try:
        started = ringlet("serve", "--detach", "--home", tmp_path, "--host", "127.0.0.1", "--name", "attic")
        assert started.returncode == 0, started.stderr
        (node,) = running_nodes(Home.at(tmp_path))
        assert node.url.startswith("https://127.0.0.1:")
        assert json.loads(command(tmp_path, "status", "--json"))["nodes"][0]["name"] == "attic"
        assert "already" in ringlet("serve", "--detach", "--home", tmp_path, "--host", "127.0.0.1").stderr
        with pytest.raises(SetupError, match="no such folder"):
            command(tmp_path, "load", "/no/such/model")
    finally:
        stopped = command(tmp_path, "stop")
    assert f"has stopped (process {node.pid})" in stopped
    assert not list((tmp_path / "running").iterdir())
    assert "No node runs" in command(tmp_path, "stop")

    log = command(tmp_path, "logs")
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", line) for line in log.splitlines())
    assert re.search("failed to load: .*no such folder", log)
    key = Home.at(tmp_path).stored_key()
    assert key in started.stdout and key not in log
    assert log_path(Home.at(tmp_path)).stat().st_mode & 0o077 == 0


def test_a_detached_node_that_cannot_start_says_why(tmp_path):
    (tmp_path / "config.toml").write_text(f'{CONFIG}tls-cert = "gone"\ntls-key = "gone"\ndetach = true')
    result = ringlet("serve", "--home", tmp_path, "--host", "127.0.0.1")
    assert result.returncode == 1
    assert "didn't start" in result.stderr and "tls-cert is set in" in result.stderr
    assert not running_nodes(Home.at(tmp_path))


@pytest.mark.parametrize(("is_locked", "seconds_earlier"), [(False, 0), (True, 60)])
def test_stop_spares_a_process_that_only_has_the_id(tmp_path, is_locked, seconds_earlier):
    with subprocess.Popen(
        [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as other:
        record = tmp_path / "running" / f"{other.pid}.json"
        started = psutil.Process(other.pid).create_time() - seconds_earlier
        times = {"started": started, "started_after_boot": started - psutil.boot_time()}
        write_record(record, 1, pid=other.pid, url="", banner="", certificate="", **times)
        with FileLock(record.with_suffix(".lock")) if is_locked else contextlib.nullcontext():
            assert "No node runs" in command(tmp_path, "stop")
    assert other.returncode == 0


def test_the_log_is_bounded_and_is_read_across_its_rotation(tmp_path):
    home = Home.at(tmp_path)
    with open_log(home) as file:
        handler = LogFileHandler(file, max_bytes=100)
        for number in range(1000, 1103):
            handler.emit(logging.makeLogRecord({"msg": str(number)}))
    assert log_path(home).stat().st_size + older_path(log_path(home)).stat().st_size <= 200
    assert command(tmp_path, "logs", "-n", "10").split() == [str(number) for number in range(1093, 1103)]
