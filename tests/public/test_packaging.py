"""What the sdist and the wheel hold. scripts/check_install.py installs them, which takes minutes."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("cluster", "engines", "ringlet", "topology")


def files(*patterns):
    found = {path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern)}
    assert len(found) >= len(patterns)
    return found


def test_they_hold_all_that_an_install_needs_and_build_without_a_compiler(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
    )
    result = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source],
        env=os.environ | {"CC": str(tmp_path / "no-such-compiler")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0 and "will be slower" in result.stdout, result.stdout

    needed = files("cluster/web/*", "ringlet/py.typed", *(f"{package}/**/*.py" for package in PACKAGES))
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()}
    assert held >= needed | files(
        "engines/backends/core/csrc/*.[ch]", "cluster/**/*.c", "proto/*.proto", "LICENSE"
    )

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        (info,) = {name.partition("/")[0] for name in wheel.namelist()} - set(PACKAGES)
        assert set(wheel.namelist()) >= needed | {f"{info}/licenses/LICENSE"}
        assert not [name for name in wheel.namelist() if name.endswith(".so")]  # not the checkout's own build
        assert "License-Expression: Apache-2.0" in wheel.read(f"{info}/METADATA").decode()
