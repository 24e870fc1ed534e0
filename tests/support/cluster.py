"""Real daemons on loopback."""

import contextlib
import functools
import http.client
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from cluster.cli.launch import LOOPBACK, Daemon
from tests.support.forked import KEY, Forked


def ringlet(*arguments, prefix=(), **variables):
    command = [*prefix, Path(sys.executable).with_name("ringlet"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | variables)


def patched(*doubles, **variables):
    """The environment for a daemon with some of tests/support/doubles/sitecustomize.py in it."""
    names = " ".join([os.environ.get("DOUBLES", ""), *doubles])
    return {"PYTHONPATH": str(Path(__file__).with_name("doubles")), "DOUBLES": names, **variables}


class Node(Daemon):
    def _spawn(self, prefix, *rest):
        return Forked(prefix, *rest) if Forked.can_run_under(prefix) else super()._spawn(prefix, *rest)

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="placeholder", max_retries=0, timeout=120)

    def complete(self, prompt, max_tokens, temperature=0, model="", **options):
        """Goes on past any end of text."""
        return self.openai.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            extra_body={"ignore_eos": True},
            **options,
        )

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)

    def call(self, path, body=None, headers=None, method=None):
        """The status and the JSON."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(self.connect()) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)

    def deployment(self):
        return self.wait(lambda: self.status()["deployments"], "a deployment")[0]

    def wait_covered(self, stages):
        def look():
            found = self.deployment()
            return (found["state"], len(found["stages"]), found["covered"]) == (
                "ready",
                stages,
                True,
            ) and found

        return self.wait(look, f"a covered deployment on {stages} stages", 300)

    def metrics(self):
        """Each sample's sum over its labels."""
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        sums = Counter()
        for sample in (sample for family in families for sample in family.samples):
            sums[sample.name.removeprefix("ringlet_")] += sample.value
        return sums

    def problems(self):
        return " ".join(f"{problem['text']} {problem['remedy']}" for problem in self.status()["problems"])

    def alive(self):
        return [node["name"] for node in self.status()["nodes"] if node["state"] == "alive"]

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        super().stop()


class Cluster(contextlib.ExitStack):
    """Each node has its own home. On the way out, no log may hold a traceback."""

    def __init__(self, folder, show_logs=True):
        super().__init__()
        self.show_logs = show_logs
        self.folder = folder
        self.nodes = {}

    def __getitem__(self, name):
        return self.nodes[name]

    def start(self, name, *flags, join=None, network=(*LOOPBACK, "--no-mdns"), key=KEY, **options):
        flags = [
            *network,
            "--name",
            name,
            *(("--key", key) if key else ()),
            "--placement",
            "memory",
            "--threads",
            "1",
            *flags,
        ]
        if join:
            flags += ["--peer", self.nodes[join].peer_address]
        if "auto" not in flags:  # nothing reads its speed, so it is spared the measuring
            given = options.get("environment") or {}
            options["environment"] = {"SPEED": "1e10"} | given | patched("speed", given.get("DOUBLES", ""))
        node = self.nodes[name] = self.enter_context(Node(self.folder / name, *map(str, flags), **options))
        self.callback(self._check_log, name, node)
        return node

    def ring(self, model, count, *flags, **options):
        """Nodes a, b, c and so on, once each of them sees the model on that many stages."""
        names = "abcdefgh"[:count]
        for name in names:
            self.start(
                name, *flags, *(("--model", model) * (name == "a")), join=name != "a" and "a", **options
            )
        return self.ready(count, *names)

    def ready(self, stages, *names):
        for name in names:
            self[name].wait_ready(stages)
        return [self[name] for name in names]

    def _check_log(self, name, node):
        node.stop()
        if self.show_logs or "Traceback" in node.log:
            print(f"--- {name}\n{node.log}")
        assert "Traceback" not in node.log
        assert "never retrieved" not in node.log
