"""A backend that records operations, as one that builds a graph would, and replays them on the oracle."""

import functools
import weakref

import torch

from engines.backends.torch.ops import TorchOps

# Operations that return a function, and which of that function's arguments is used up.
LOADERS = {
    "embedding": None,
    "linear": None,
    "expert_linear": None,
    "head_linear": None,
    "columns": None,
    "bias": 0,
    "rms_norm": None,
    "head_norms": 0,
    "experts": 1,
    "rope": 0,
    "attention": None,
    "delta_net": None,
}
# Operations that return a value, and which of their arguments is used up.
STEPS = {
    "upload": None,
    "new_cache": None,
    "add": None,
    "scale": 0,
    "to_f32": None,
    "take_rows": None,
    "concat_rows": None,
    "concat_columns": None,
    "gate": None,
    "clamped_gate": 0,
    "constant": None,
    "soft_cap": 0,
    "sigmoid_gate": 0,
    "new_cells": None,
    "mix": None,
    "add_low_ranks": 1,
}


class LazyValue:
    """It holds nothing, and takes no attributes. Only the operations that made it know what it stands for."""

    __slots__ = ("__weakref__",)

    def __bool__(self):
        raise TypeError("a lazy value has no truth")


class LazyOps:
    backend = "lazy"

    def __init__(self):
        self.evaluations = 0
        self._oracle = TorchOps(torch.device("cpu"))
        self._pending = []
        self._tensors = weakref.WeakKeyDictionary()
        self.low_ranks = self._oracle.low_ranks
        self.row_shares = self._oracle.row_shares

    def __getattr__(self, name):
        operation = getattr(self._oracle, name)
        if name in LOADERS:
            return lambda *arguments: functools.partial(self._record, operation(*arguments), LOADERS[name])
        if name in STEPS:
            return functools.partial(self._record, operation, STEPS[name])
        raise AttributeError(name)

    def download(self, x):
        return self._oracle.download(self._computed(x))

    def download_floats(self, x):
        return self._oracle.download_floats(self._computed(x))

    def route(self, mixture, logits, vectors):
        choices, weights = self._oracle.route(mixture, self._computed(logits), vectors)
        return choices, self._record(lambda: weights, None)

    def _record(self, function, used_up, *arguments):
        result = LazyValue()
        self._pending.append((result, function, used_up, arguments))
        return result

    def _computed(self, value):
        self.evaluations += 1
        for result, function, used_up, arguments in self._pending:
            self._tensors[result] = function(*map(self._resolved, arguments))
            if used_up is not None:
                del self._tensors[arguments[used_up]]  # so that using it again fails
        self._pending.clear()
        return self._tensors[value]

    def _resolved(self, argument):
        if isinstance(argument, list):
            return [self._resolved(each) for each in argument]
        return self._tensors[argument] if isinstance(argument, LazyValue) else argument


class LazyBackend:
    """It has only what the native engine needs of a `Backend`."""

    name = "lazy"

    def __init__(self):
        self.ops = LazyOps()

    def supports(self, form):
        return True
