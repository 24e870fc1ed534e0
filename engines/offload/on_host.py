"""Offloaded experts on the CPU, behind attention on a GPU."""

from collections.abc import Callable

from engines.backends.ops import Ops, Value
from engines.offload.mixture import CachedMixture

Router = Callable[[Value], Value]


class HostMixture:
    """Sends a row's hidden state to the experts, which is a thousandth of sending its experts to the device."""

    def __init__(self, ops: Ops[Value], host: Ops[Value], cached: CachedMixture) -> None:
        self._ops = ops
        self._host = host
        self.cached = cached

    def __call__(self, x: Value, logits: Value) -> Value:
        self._ops.evaluate([x, logits])
        scores = self._ops.download(logits)
        # The experts use the logits up, and an upload may be read-only.
        own = self._host.take_rows(self._host.upload(scores, exact=True), list(range(scores.rows)))
        y = self.cached(_moved(x, self._ops, self._host), own)
        return _moved(y, self._host, self._ops)


def router_for_host(router: Router, ops: Ops[Value], host: Ops[Value]) -> Router:
    """Lets the host ask a router that is on the device, as prefetching does."""
    return lambda x: _moved(router(_moved(x, host, ops)), ops, host)


def _moved(x: Value, source: Ops[Value], target: Ops[Value]) -> Value:
    return target.upload(source.download(x), exact=True)
