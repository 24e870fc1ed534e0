"""Real daemons on loopback."""

import contextlib
import http.client
import json
import signal
from urllib.parse import urlsplit

import openai

from cluster.launch import LOOPBACK, Daemon

KEY = "the tests' cluster key"


class Node(Daemon):
    @property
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
        return self.status()["deployments"][0]

    def alive(self):
        return [node["name"] for node in self.status()["nodes"] if node["state"] == "alive"]

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        super().stop()


class Cluster(contextlib.ExitStack):
    """Each node has its own home. On the way out, no log may hold a traceback."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.nodes = {}

    def __getitem__(self, name):
        return self.nodes[name]

    def start(self, name, *flags, join=None, network=(*LOOPBACK, "--no-mdns"), key=KEY, **options):
        flags = [*network, "--name", name, "--key", key, "--placement", "memory", "--threads", "1", *flags]
        if join:
            flags += ["--peer", self.nodes[join].peer_address]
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

    @staticmethod
    def _check_log(name, node):
        node.stop()
        print(f"--- {name}\n{node.log}")
        assert "Traceback" not in node.log
        assert "never retrieved" not in node.log
