"""Checks every backend and device, times two models on random weights, and prints a report to send."""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.common import HOMES
from benchmarks.gpu.checks import check_all, worth_timing
from benchmarks.gpu.comparison import compare
from benchmarks.gpu.deadline import Deadline
from benchmarks.gpu.machine import machine_facts
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.report import checks_section, machine_section
from engines.backends.devices import canonical_name
from engines.backends.libraries import LIBRARIES
from engines.backends.sizes import CORE

SPARE_SECONDS = 45  # for the imports, and for stopping the last daemon and deleting its files
CHECKS_SHARE = 0.35


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "binaries", nargs="?", type=Path, help="llama.cpp's build/bin, built for the same GPU"
    )
    parser.add_argument("--backend", choices=[CORE, *LIBRARIES], help="check and time only this one")
    parser.add_argument("--device", type=canonical_name, help="check and time only this one")
    parser.add_argument("--minutes", type=float, default=8, help="the limit; more time allows more layers")
    parser.add_argument("--folder", type=Path, default=HOMES, help="for the models' files, which are deleted")
    arguments = parser.parse_args()
    if arguments.binaries and not shutil.which("llama-bench", path=arguments.binaries):
        parser.error(f"{arguments.binaries} has no llama-bench")
    if not 2 <= arguments.minutes <= 600:
        parser.error("--minutes must be from 2 to 600")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    deadline = Deadline.after(60 * arguments.minutes - SPARE_SECONDS)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(machine_section(machine_facts()), flush=True)
    print("Checking the backends", file=sys.stderr)
    checked = check_all(deadline.share(CHECKS_SHARE), arguments.backend, arguments.device)
    print(f"\n{checks_section(checked)}", flush=True)
    targets = worth_timing(checked)
    if not targets:
        sys.exit("There is nothing to time: no such backend and device passed the check.")
    for index, model in enumerate(MODELS):
        own = deadline.share(1 / (len(MODELS) - index))
        print(f"\n{compare(model, targets, arguments.binaries, arguments.folder.resolve(), own)}", flush=True)


if __name__ == "__main__":
    main()
