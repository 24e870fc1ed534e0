"""The three figures of each model, and what one program gave for them."""

from dataclasses import dataclass, field

from benchmarks.llama_cpp import Work

DECODE = Work(tokens=64)
PROMPT = Work(prompt=512)
STREAMS = Work(streams=8, tokens=64)
LABELS = {DECODE: "One stream", PROMPT: "512-token prompt", STREAMS: "8 streams"}
SAMPLES = 3


@dataclass
class Figures:
    title: str
    speeds: dict[Work, list[float]] = field(default_factory=dict)  # tokens a second
    notes: list[str] = field(default_factory=list)  # such as why a figure is missing
