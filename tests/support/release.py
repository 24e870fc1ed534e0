"""An earlier release, built from the project's own history. It runs on this environment's packages."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

COMMIT = "70dc826"
PROJECT = Path(__file__).parents[2]
PACKAGES = ("cluster", "engines", "topology")
BUILD_SECONDS = 500


class NoHistory(Exception):
    """The commit can't be had here: git is missing, or this is a shallow clone or a source archive."""


@dataclass(frozen=True)
class Release:
    folder: Path

    @property
    def prefix(self):
        """The command to run a daemon under, so that it imports this code and not the installed code."""
        return "env", f"PYTHONPATH={self.folder}"


def build_release(folder, commit=COMMIT):
    """Unpacks the commit into an empty folder, and compiles its C core there."""
    release = Release(folder.resolve())
    _unpack(commit, release.folder)
    _run(["env", "RINGLET_REQUIRE_CORE=1", sys.executable, "setup.py", "build_ext", "--inplace"], folder)
    _run([sys.executable, "-m", "compileall", "-q", *PACKAGES], folder)
    _check_imports(release)
    return release


def _unpack(commit, folder):
    if not shutil.which("git"):
        raise NoHistory(f"needs git, to build release {commit}")
    archive = folder / "source.zip"
    result = subprocess.run(
        ["git", "-C", PROJECT, "archive", "--output", archive, "--end-of-options", commit],
        capture_output=True,
        text=True,
        timeout=BUILD_SECONDS,
        env=os.environ | {"GIT_NO_LAZY_FETCH": "1"},  # or a partial clone would ask its remote
    )
    if result.returncode:
        raise NoHistory(f"needs commit {commit} in the project's history ({result.stderr.strip()})")
    shutil.unpack_archive(archive, folder)


def _check_imports(release):
    """The installed project has the same top-level names, and must lose to the release's."""
    program = f"for name in {PACKAGES}: print(__import__(name).__file__)"
    found = _run([*release.prefix, sys.executable, "-P", "-c", program], PROJECT).splitlines()
    assert found == [str(release.folder / name / "__init__.py") for name in PACKAGES], found


def _run(command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=BUILD_SECONDS)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
