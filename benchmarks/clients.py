"""Runs outside tools against two real nodes on loopback: lm-eval, HELM's client, llm-comply and schemathesis.

    python -m benchmarks.clients --tools VENV [lm-eval] [helm] [comply] [schemathesis]

VENV is a virtual environment that has them. docs/api.md says how to make one.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.common import CORES, ring
from cluster.cli.client import Client
from tests.support.models import SMOL, hub_folder, tiny_llama
from tests.support.sentences import tiny_encoder

ROOT = Path(__file__).parent.parent
EVALUATION = ROOT / "examples/evaluation"
TOLERANCE = 1e-3  # in a log-likelihood, for each token
# Ringlet refuses images, and answers a request that names no model with the default one.
EXPECTED_FAILURES = {
    "image-input",
    "chat-image-input",
    "anth-image-input",
    "error-handling",
    "chat-error-handling",
}

HELM = """
import sys
from helm.clients.http_model_client import HTTPModelClient
from helm.common.cache import BlackHoleCacheConfig
from helm.common.request import Request
from helm.common.tokenization_request import DecodeRequest, TokenizationRequest
from helm.tokenizers.http_model_tokenizer import HTTPModelTokenizer

client, tokenizer = (kind(BlackHoleCacheConfig(), sys.argv[1]) for kind in (HTTPModelClient, HTTPModelTokenizer))
text = "The capital of France is"
ids = [token.value for token in tokenizer.tokenize(TokenizationRequest(text, "ringlet/any")).tokens]
assert tokenizer.decode(DecodeRequest(ids, "ringlet/any")).text == text
(made,) = client.make_request(Request(prompt=text, temperature=0, max_tokens=20, stop_sequences=["."])).completions
assert "Paris" in made.text and "." not in made.text and made.logprob < 0, made
(scored,) = client.make_request(Request(prompt=text, temperature=0, max_tokens=0, echo_prompt=True)).completions
assert "".join(token.text for token in scored.tokens) == text and len(scored.tokens) == len(ids), scored
print(f"HELM: generated {made.text!r}; the prompt's {len(ids)} tokens have logprob {scored.logprob:.3f}")
"""


class Tools:
    def __init__(self, venv: Path, scratch: Path) -> None:
        self.scratch = scratch
        self._environment = os.environ | {
            "PATH": f"{venv.absolute() / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "HF_DATASETS_CACHE": str(scratch / "datasets"),
        }

    def run(self, *command: object, cwd: Path | None = None, check: bool = True, **variables: str) -> str:
        options = {"cwd": cwd or self.scratch, "env": self._environment | variables}
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        if check and done.returncode:
            sys.exit(f"{command[0]} failed:\n{done.stdout[-20000:]}{done.stderr[-3000:]}")
        return done.stdout


def lm_eval(tools: Tools, url: str) -> bool:
    folder, task = hub_folder(SMOL), ("--include_path", ".", "--tasks", "everyday")
    ours, theirs = (("--log_samples", "--output_path", tools.scratch / name) for name in ("ours", "theirs"))
    tools.run(EVALUATION / "run.sh", SMOL, *ours, RINGLET_URL=url, TOKENIZER=str(folder))
    settings = f"pretrained={folder},dtype=float32"
    tools.run(
        "lm_eval",
        "--model",
        "hf",
        "--model_args",
        settings,
        "--device",
        "cpu",
        *task,
        *theirs,
        cwd=EVALUATION,
    )

    def scores(name: str) -> dict[tuple[str, str], tuple[float, str]]:
        (samples,) = (tools.scratch / name).rglob("samples_*.jsonl")
        return {
            (asked["arg_0"], asked["arg_1"]): (float(score), str(greedy))
            for sample in map(json.loads, samples.read_text().splitlines())
            for asked, (score, greedy) in zip(
                sample["arguments"].values(), sample["filtered_resps"], strict=True
            )
        }

    found, expected, tokenizer = (
        scores("ours"),
        scores("theirs"),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    worst = max(abs(found[key][0] - expected[key][0]) / len(tokenizer.encode(key[1])) for key in expected)
    same = all(found[key][1] == expected[key][1] for key in expected)
    print(
        f"lm-eval: {len(expected)} log-likelihoods differ by at most {worst:.1e} a token; greedy flags agree: {same}"
    )
    return worst < TOLERANCE and same


def helm(tools: Tools, url: str) -> bool:
    print(tools.run("python", "-c", HELM, url), end="")
    return True


def comply(tools: Tools, url: str) -> bool:
    failed = set()
    for dialect in ("openai-chat", "open-responses", "anthropic"):
        flags = (
            "-u",
            f"{url}/v1",
            "-k",
            "unused",
            "-m",
            SMOL,
            "--timeout",
            600,
            "--format",
            dialect,
            "--json",
        )
        results = json.loads(tools.run("llm-comply", *flags, check=False))["results"]
        print(
            f"llm-comply, {dialect}: {sum(r['status'] == 'passed' for r in results)} of {len(results)} passed"
        )
        for result in (result for result in results if result["status"] != "passed"):
            print(f"  {result['status']} {result['id']}: {result['errors'][0][:200]}")
            failed |= {result["id"]} if result["status"] == "failed" else set()
    return failed <= EXPECTED_FAILURES


def schemathesis(tools: Tools, url: str) -> bool:
    """A second pass names only real models and gives no experts, so that its requests reach the ring."""
    client = Client(url)
    client.post("/cluster/load", {"model": str(tiny_encoder(tools.scratch / "encoder"))})
    document = client.get("/openapi.json")
    for name, schema in document["components"]["schemas"].items():
        if "model" in (fields := schema.get("properties", {})):
            fields["model"] = {"const": "encoder" if "Embed" in name else "tiny"}
            for field in ("adapter_name", "experts"):
                fields.pop(field, None)
            if fields.get("prompt", {}).get("type") == "string":
                fields["prompt"]["minLength"] = 1
                schema["required"] = ["prompt"]
    (pinned := tools.scratch / "pinned.json").write_text(json.dumps(document))
    common = ("--url", url, "--checks", "not_a_server_error", "--max-examples", 30, "--seed", 1)
    common += ("--request-timeout", 300, "--suppress-health-check", "all", "--no-color")
    # These would take the models away, or ask the hub.
    common += ("--exclude-path-regex", "load|remove|pull|delete|copy|search")
    passes = (f"{url}/openapi.json", "all", "coverage,fuzzing"), (pinned, "positive", "fuzzing")
    for source, mode, phases in passes:
        report = tools.run("schemathesis", "run", source, "--mode", mode, "--phases", phases, *common)
        print(
            f"schemathesis, {mode}:", *(line.strip() for line in report.splitlines() if " generated" in line)
        )
    return True


@contextlib.contextmanager
def two_nodes(model: str, context: int, homes: Path) -> Iterator[str]:
    with ring(model, [CORES[:1], CORES[-1:]], ["2G", "2G"], "--context", str(context), homes=homes) as nodes:
        yield nodes[0].url
        for node in nodes:
            if "Traceback" in node.log:
                sys.exit(node.log[node.log.index("Traceback") :][:5000])


def main() -> None:
    on_smol = {"lm-eval": lm_eval, "helm": helm, "comply": comply}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tools", type=Path, required=True, metavar="VENV")
    parser.add_argument("checks", nargs="*", default=[*on_smol, "schemathesis"])
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - {*on_smol, "schemathesis"}:
        parser.error(f"there is no check {unknown.pop()!r}")

    with tempfile.TemporaryDirectory() as folder:
        tools, passed = Tools(arguments.tools, scratch := Path(folder)), []
        if chosen := [check for name, check in on_smol.items() if name in arguments.checks]:
            with two_nodes(f"{SMOL}:f32", 2048, scratch / "smol") as url:
                passed += [check(tools, url) for check in chosen]
        if "schemathesis" in arguments.checks:
            with two_nodes(f"{tiny_llama(scratch / 'tiny')}:f32", 128, scratch / "homes") as url:
                passed.append(schemathesis(tools, url))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
