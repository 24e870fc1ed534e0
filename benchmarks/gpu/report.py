"""The report's sections, in Markdown."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.common import spread, table_row
from benchmarks.gpu.checks import Checked
from benchmarks.gpu.rows import LABELS, Figures
from benchmarks.llama_cpp import Work
from topology.sizes import show_bytes


def machine_section(facts: dict[str, str]) -> str:
    return "\n".join(
        ["# Ringlet's GPU benchmark", "", *(f"- {name}: {fact}" for name, fact in facts.items())]
    )


def checks_section(checked: Sequence[Checked]) -> str:
    rows = [
        (
            each.backend,
            each.device,
            each.description,
            show_bytes(each.budget) if each.budget else "",
            _one_line("; ".join(each.faults)) or "Passes",
            f"{each.speed.q4 / 1e9:.1f}" if each.speed else "",
        )
        for each in checked
    ]
    heading = ("Backend", "Device", "Description", "Budget", "Against the oracle", "q4 weights, GB/s")
    return f"## Checks\n\n{_table(heading, rows)}"


def model_section(title: str, ours: Sequence[Figures], theirs: Figures | None) -> str:
    everyone = [*ours, theirs] if theirs else ours
    rows = [(each.title, *(_cell(each, work, theirs) for work in LABELS)) for each in everyone]
    notes = [f"- {each.title}: {_one_line(note)}" for each in everyone for note in each.notes]
    table = _table(("Tokens a second: median (range)", *LABELS.values()), rows)
    return "\n".join([f"## {title}", "", table, "", *notes])


def _cell(figures: Figures, work: Work, theirs: Figures | None) -> str:
    speeds = figures.speeds.get(work)
    if not speeds:
        return "No figure"
    if theirs is None or theirs is figures or work not in theirs.speeds:
        return spread(speeds)
    return f"{spread(speeds)}, {median(speeds) / median(theirs.speeds[work]):.2f}x"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(table_row(*cells) for cells in (heading, ["---"] * len(heading), *rows))


def _one_line(text: str) -> str:
    """Makes an error fit a cell, and takes the user's name out of its paths."""
    return " ".join(text.split()).replace("|", "/").replace(str(Path.home()), "~")
