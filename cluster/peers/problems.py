"""Why other nodes are not in the cluster. Each reason is logged once, and listed while it holds."""

import logging
import time
from dataclasses import dataclass

log = logging.getLogger(__name__)

SHORT_SECONDS = 10  # for what is checked every second or so
LONG_SECONDS = 90  # for what only mDNS says, once a minute
MAX_PROBLEMS = 256


@dataclass(frozen=True)
class PeerProblem:
    kind: str
    text: str
    remedy: str


class PeerProblems:
    def __init__(self) -> None:
        self._current: dict[str, tuple[PeerProblem, float]] = {}  # by subject, each with its expiry

    def current(self) -> list[PeerProblem]:
        now = time.monotonic()
        self._current = {
            subject: (problem, until) for subject, (problem, until) in self._current.items() if until > now
        }
        return [problem for problem, _ in self._current.values()]

    def clear(self, subject: str) -> None:
        self._current.pop(subject, None)

    def has(self, subject: str) -> bool:
        return subject in self._current

    def other_key(self, address: str, by_mdns: bool = False) -> None:
        remedy = "To join them, run `ringlet key` on one machine and `ringlet serve --key KEY` on the others."
        problem = PeerProblem("key", f"The node at {address} has another cluster key.", remedy)
        self._report(address, problem, time.monotonic() + (LONG_SECONDS if by_mdns else SHORT_SECONDS))

    def other_version(self, name: str, version: str, older: bool) -> None:
        age = "old" if older else "new"
        text = f"Node {name} runs Ringlet {version}, which is too {age} to work with this node."
        remedy = "Upgrade it." if older else "Upgrade this node."
        self._report(f"version {name}", PeerProblem("version", text, remedy))

    def silent_peer(self, address: str, why: str) -> None:
        remedy = "Check that the node is running, and that this is its peer port, not its HTTP port."
        self._report(f"--peer {address}", PeerProblem("port", f"--peer {address}: {why}.", remedy))

    def unreachable(self, node: str, name: str, addresses: list[str], heard_at: float) -> None:
        """Reports a node that doesn't answer. It has a name only if it has called or answered this one."""
        where = ", ".join(addresses[:3])
        remedy = "Allow incoming TCP connections to that port in its firewall."
        if name:
            text = f"Node {name} reaches this node, but this node can't reach it at {where}."
            self._report(node, PeerProblem("one-way", text, remedy), heard_at + SHORT_SECONDS)
        else:
            text = f"A node with this cluster's key is at {where}, but its port doesn't answer."
            self._report(node, PeerProblem("port", text, remedy), heard_at + LONG_SECONDS)

    def _report(self, subject: str, problem: PeerProblem, until: float | None = None) -> None:
        until = until or time.monotonic() + SHORT_SECONDS
        listed = self.current()
        if until > time.monotonic() and (subject in self._current or len(listed) < MAX_PROBLEMS):
            if problem not in listed:
                log.warning("%s %s", problem.text, problem.remedy)
            self._current[subject] = problem, until
