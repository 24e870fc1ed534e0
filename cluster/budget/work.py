"""Where a request's work runs, since the event loop only moves bytes.

Work whose cost follows from its size, such as parsing JSON, is charged first and runs on one thread. Work whose
cost can't be known, such as a template, a tokenizer or a grammar, runs in a sandbox.
"""

import asyncio
import contextvars
import functools
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Concatenate, TypeVar, cast

from cluster.budget.child import Invoke
from cluster.budget.lane import Lane
from cluster.budget.memory import RequestMemory, charge
from cluster.budget.sandbox import Allowance, Resident, Sandbox
from cluster.protocol.errors import Unavailable

T = TypeVar("T")
R = TypeVar("R")

LEAST_SECONDS = 3
SECONDS_PER_MIB = 5
MOST_SECONDS = 30
ABANDONED_SECONDS = (
    0.25  # a call whose caller has left may use this much, which is less than a new sandbox costs
)
QUICK_BYTES = 1 << 18
UNPICKLED_GROWTH = 14  # a token takes 3 bytes in a pickle, and 40 in a tuple


class _SandboxLane:
    """A lane with a sandbox for each of its threads. Each starts when it is first needed."""

    def __init__(self, name: str, count: int, memory: RequestMemory, background: bool) -> None:
        self._lane = Lane(name, count)
        self._new_sandbox = functools.partial(Sandbox, memory, background)
        self._idle: list[Sandbox] = []
        self._all = weakref.WeakSet[Sandbox]()
        self._closed = False

    def submit(self, size: int, work: Callable[[Sandbox], bytes]) -> Future[bytes]:
        return self._lane.submit(size, lambda: self._run(work))

    def close(self) -> None:
        self._closed = True
        self._lane.close()
        for sandbox in list(self._all):
            sandbox.close()

    def _run(self, work: Callable[[Sandbox], bytes]) -> bytes:
        sandbox = self._take()
        try:
            return work(sandbox)
        finally:
            self._idle.append(sandbox)

    def _take(self) -> Sandbox:
        while True:
            try:
                sandbox = self._idle.pop()
            except IndexError:
                break
            if sandbox.alive:
                return sandbox
            sandbox.close()
        try:
            sandbox = self._new_sandbox()
        except OSError as error:
            raise Unavailable(f"this node can't start a process for prompts: {error}") from None
        self._all.add(sandbox)
        if self._closed:
            sandbox.close()
        return sandbox


class RequestBudget:
    """A node's memory for requests, and the thread and the sandboxes that work for them."""

    def __init__(self, memory_bytes: int) -> None:
        self.memory = RequestMemory(memory_bytes)
        self._thread = Lane("requests", 1)  # more would only take the GIL from the event loop more often
        self._quick = _SandboxLane("quick", 1, self.memory, background=False)
        self._warmed = _SandboxLane("warmed", 1, self.memory, background=False)
        self._slow = _SandboxLane("slow", 2, self.memory, background=True)
        self._residents: dict[int, Resident] = {}  # by the `id` of the object, for as long as that lives
        self._keys = itertools.count()
        self._pickling = threading.Lock()

    def close(self) -> None:
        self._thread.close()
        self._quick.close()
        self._warmed.close()
        self._slow.close()

    async def in_thread(self, size: int, work: Callable[[], T]) -> T:
        """Runs work on about `size` bytes. It doesn't start if its caller has left by its turn."""
        context = contextvars.copy_context()
        return await asyncio.wrap_future(self._thread.submit(size, lambda: context.run(work)))

    async def in_sandbox(
        self,
        function: Callable[Concatenate[R, ...], T],
        resident: R,
        *arguments: object,
        warm_up: Callable[[R], None] | None = None,
        slow: bool = False,
    ) -> T:
        """Calls `function(resident, *arguments)` in a sandbox, and charges the result to the current request.

        It raises OverBudget, or the function's own RequestError. Cancelling it stops the work.
        `warm_up` builds what the function needs of the resident, once in each sandbox and outside the budget.
        Such work has a sandbox of its own. So has work that is large, or that may be `slow` for its size.
        """
        call = pickle.dumps((function, arguments))
        allowance = _allowance_for(call)

        def work(sandbox: Sandbox) -> bytes:
            kept = self._resident(resident)
            sandbox.keep(kept, warm_up, live={each.key for each in list(self._residents.values())})
            return sandbox.invoke(Invoke(kept.key, call), allowance)

        if slow or len(call) > QUICK_BYTES:
            lane = self._slow
        elif warm_up:
            lane = self._warmed
        else:
            lane = self._quick
        try:
            result = await asyncio.wrap_future(lane.submit(len(call), work))
        finally:
            allowance.seconds = ABANDONED_SECONDS
        charge(UNPICKLED_GROWTH * len(result))
        return cast(T, pickle.loads(result))

    def wait_for_sandbox(self, function: Callable[[Any], T], argument: object) -> T:
        """Calls the function in a sandbox for the node itself, from a thread that may block."""
        call = pickle.dumps((function, (argument,)))
        future = self._quick.submit(
            0, lambda sandbox: sandbox.invoke(Invoke(None, call), _allowance_for(call))
        )
        return cast(T, pickle.loads(future.result()))

    def _resident(self, value: object) -> Resident:
        known = self._residents.get(id(value))
        if known:
            return known
        with self._pickling:
            if id(value) not in self._residents:
                self._residents[id(value)] = Resident(next(self._keys), pickle.dumps(value))
                weakref.finalize(value, self._residents.pop, id(value))
            return self._residents[id(value)]


def _allowance_for(call: bytes) -> Allowance:
    return Allowance(min(MOST_SECONDS, LEAST_SECONDS + SECONDS_PER_MIB * len(call) / (1 << 20)))
