"""The thread time that one token's sampling takes at a large vocabulary, in the working tree and in a release.

The real rows are SmolLM2-135M's over a fixed chat. Each is stretched to the vocabulary: its likeliest
tokens are kept once, the others are repeated to fill the row, and the row is shuffled. So the tail is over five times
as heavy as the model's, and likely tokens lie anywhere. The Gaussian rows are what random weights give.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np

VOCABULARY = 262_144
ROWS = 48
WIDTHS = (0.3, 1, 3)  # standard deviations of the Gaussian rows
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEPT_ONCE = 1024
PROMPT_TOKENS = 4096
QUESTION = "Tell me a short story about a lighthouse."
ANSWER = (
    "The keeper climbed the stairs every evening, although the lamp had run by itself for years. One night in"
    " November he saw a small boat drifting towards the rocks, and nobody was at the oars. He took his coat,"
    " went down to the water, and waited."
)

# The fields of `Sampling`, and then those of `Job`.
CASES = {
    "greedy": ({"temperature": 0}, {}),
    "temperature 0.8": ({"temperature": 0.8}, {}),
    "top_p 0.9": ({"top_p": 0.9}, {}),
    "top_p 0.95": ({"top_p": 0.95}, {}),
    "top_k 40, top_p 0.9": ({"temperature": 0.8, "top_k": 40, "top_p": 0.9}, {}),
    "min_p 0.05": ({"min_p": 0.05}, {}),
    "top_p 0.9, penalties": (
        {"top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {},
    ),
    "top_p 0.9, 5 logprobs": ({"top_p": 0.9}, {"logprobs": True, "alternatives": 5}),
}


def real_rows(generator: np.random.Generator) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    inputs = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        chat, return_dict=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        rows = model(**inputs, logits_to_keep=ROWS).logits[0].numpy()
    stretched = []
    for row in np.sort(rows):
        tail = np.resize(generator.permutation(row[:-KEPT_ONCE]), VOCABULARY - KEPT_ONCE)
        stretched.append(generator.permutation(np.concatenate([row[-KEPT_ONCE:], tail])))
    return np.stack(stretched)


def write_rows(path: Path) -> None:
    generator = np.random.default_rng(0)
    rows = {"real": real_rows(generator)}
    for width in WIDTHS:
        rows[f"Gaussian {width}"] = generator.normal(0, width, (ROWS, VOCABULARY)).astype(np.float32)
    np.savez(path, **rows)


def time_cases(path: Path, seed: int) -> dict[str, dict]:
    """Times whichever sampler is on the import path. Release 70dc826 has it under other names."""
    try:
        jobs = importlib.import_module("cluster.pipeline.job")
        sampler_class = importlib.import_module("cluster.pipeline.chooser").Chooser
    except ModuleNotFoundError:
        jobs = importlib.import_module("cluster.protocol.job")
        sampler_class = importlib.import_module("cluster.ring.head.sampler").Sampler
    prompt = tuple(np.random.default_rng(0).integers(VOCABULARY, size=PROMPT_TOKENS).tolist())
    results = {}
    for kind, rows in np.load(path).items():
        for case, (sampling, fields) in CASES.items():
            sampler = sampler_class(
                jobs.Job(prompt, ROWS, (), jobs.Sampling(seed=seed, **sampling), **fields)
            )
            tokens = []
            seconds = []
            for position, row in enumerate(rows, len(prompt)):
                logits = row.copy()  # just written, as the model's output is
                start = time.thread_time()
                token = sampler.token(logits, position)
                seconds.append(time.thread_time() - start)
                tokens.append((token.id, token.logprob))
            results[f"{kind} | {case}"] = {"tokens": tokens, "ms": 1000 * mean(seconds)}
    return results


def time_side(source: Path, path: Path, seed: int) -> dict[str, dict]:
    command = ["env", f"PYTHONPATH={source}", sys.executable, "-P", __file__, "--side", str(path), str(seed)]
    return json.loads(subprocess.check_output(command))


def compare(commit: str, rounds: int) -> None:
    # A side's process runs this file too, and may import only its own source.
    from benchmarks.common import processor
    from tests.support.release import PROJECT, NoHistory, build_release

    with tempfile.TemporaryDirectory() as name:
        try:
            release = build_release(Path(name), commit)
        except NoHistory as error:
            raise SystemExit(f"This benchmark {error}.") from None
        path = Path(name) / "rows.npz"
        write_rows(path)
        pairs = [
            (time_side(release.folder, path, seed), time_side(PROJECT, path, seed)) for seed in range(rounds)
        ]
    print(f"{processor()}; {VOCABULARY:,} tokens; ms a token, as the mean of {rounds * ROWS}\n")
    report(pairs, commit)


def report(pairs: list[tuple[dict, dict]], commit: str) -> None:
    print(f"| Logits | Settings | {commit} | Working tree | Ratio | Tokens and logprobs |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in pairs[0][0]:
        old_ms = mean(old[name]["ms"] for old, _ in pairs)
        new_ms = mean(new[name]["ms"] for _, new in pairs)
        same = all(old[name]["tokens"] == new[name]["tokens"] for old, new in pairs)
        verdict = "the same" if same else "DIFFERENT"
        print(f"| {name} | {old_ms:.2f} | {new_ms:.2f} | {new_ms / old_ms:.2f} | {verdict} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="the release, from the project's history")
    parser.add_argument("--rounds", type=int, default=3, help="how many runs of each side")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.side:
        path, seed = arguments.side
        print(json.dumps(time_cases(Path(path), int(seed))))
    else:
        from tests.support.release import COMMIT

        compare(arguments.commit or COMMIT, arguments.rounds)


if __name__ == "__main__":
    main()
