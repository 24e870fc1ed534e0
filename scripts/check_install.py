"""Installs Ringlet in each way that a user can, into a clean environment outside the checkout, and runs the demo.

python -m scripts.check_install

It checks the last commit. The environments share one install of the run-time dependencies, and nothing else.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WAYS = ("wheel", "sdist", "git", "no-compiler")
SLOW_WARNING = "The C kernels were not built"
INSTALL = ("-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt")
# What the environment's own Python must find. It prints the number of instruction sets in the C core.
PROBE = """
import pathlib, sys, cluster, engines, ringlet, topology
from cluster.api.node.dashboard import FOLDER
from engines.backends.core.ops import instruction_sets
assert all(pathlib.Path(p.__file__).is_relative_to(sys.prefix) for p in (cluster, engines, ringlet, topology))
assert (FOLDER / "index.html").exists()
print(len(instruction_sets()))
"""


def run(*command: str | Path, cwd: Path, variables: Mapping[str, str] | None = None) -> str:
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("RINGLET_", "PYTHONPATH"))
    }
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**inherited, **(variables or {})},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def program(environment: Path, name: str) -> Path:
    return environment / ("Scripts" if os.name == "nt" else "bin") / name


def packages_of(environment: Path) -> Path:
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(run(program(environment, "python"), "-c", ask, cwd=environment).strip())


def install_dependencies(folder: Path, source: Path) -> Path:
    if not folder.exists():
        venv.create(folder, with_pip=True)
    wanted = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    run(program(folder, "python"), *INSTALL, "--no-compile", *wanted, cwd=folder)
    return packages_of(folder)


def check(way: str, target: str | Path, dependencies: Path, work: Path, demo_flags: list[str | Path]) -> str:
    environment = work / way
    venv.create(environment)  # even pip comes from the shared install
    (packages_of(environment) / "dependencies.pth").write_text(str(dependencies))
    python, compiles = program(environment, "python"), way != "no-compiler"
    variables = {} if compiles else {"CC": str(work / "no-such-compiler")}
    run(python, *INSTALL, "--no-cache-dir", target, cwd=work, variables=variables)

    has_core = int(run(python, "-c", PROBE, cwd=work)) > 0
    output = run(program(environment, "ringlet"), "demo", *demo_flags, cwd=work)
    if has_core != compiles or (SLOW_WARNING in " ".join(output.split())) == compiles:
        sys.exit(f"{way}: the C core is {'there' if has_core else 'missing'}, and the demo said:\n{output}")
    return "the demo answered, " + ("on the C core" if compiles else "and said that it is slow")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", action="append", choices=WAYS, help="repeatable; all of them by default")
    parser.add_argument("--model", help="in place of the demo's own")
    parser.add_argument("--dependencies", type=Path, help="a folder that keeps their install between runs")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        source, dist = work / "source", work / "dist"
        run("git", "clone", "--quiet", ROOT, source, cwd=work)
        dependencies = install_dependencies(
            (arguments.dependencies or work / "dependencies").resolve(), source
        )
        run(
            sys.executable, "-m", "build", "--outdir", dist, source, cwd=work
        )  # the wheel is built from the sdist
        (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
        targets = {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}", "no-compiler": sdist}
        flags = ["--home", work / "home", *(["--model", arguments.model] if arguments.model else [])]
        for way in arguments.way or WAYS:
            print(f"{way}: {check(way, targets[way], dependencies, work, flags)}", flush=True)


if __name__ == "__main__":
    main()
