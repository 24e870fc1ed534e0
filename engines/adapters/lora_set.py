"""The adapters that a shard holds, and their use in one batch. They are never merged into the base."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from engines.adapters.peft import Shape
from engines.adapters.sites import locate
from engines.backends.low_rank import LowRank, Patch, Update, Users
from engines.backends.ops import Linear, Ops
from engines.batch import Mix
from engines.native.config import Config

Held = dict[tuple[int, str], LowRank]  # by layer and projection


class LoraSet:
    """One thread may hold and drop adapters while another runs a batch."""

    def __init__(self, config: Config, ops: Ops, exact: bool) -> None:
        self._config = config
        self._ops = ops
        self._exact = exact
        self._held: dict[str, Held] = {}

    def prepare(self, parts: Iterable[tuple[int, Mapping[str, Tensor]]]) -> Held:
        """From an adapter's layers in this shard, as `Peft.part` gives them. This is the slow step."""
        updates = {}
        for layer, part in parts:
            modules = sorted({name.rpartition(".")[0] for name in part})
            shapes = {
                m: Shape(len(part[f"{m}.a"]), len(part[f"{m}.b"]), part[f"{m}.a"].shape[1]) for m in modules
            }
            patches = defaultdict(list)
            for name, site in locate(self._config, layer, shapes).items():
                patch = Patch(site.first, part[f"{name}.a"], part[f"{name}.b"], part[f"{name}.scale"].item())
                patches[site.projection, site.width].append(patch)
            for (projection, width), some in patches.items():
                updates[layer, projection] = Update(width, some)
        return dict(zip(updates, self._ops.low_ranks([*updates.values()], self._exact), strict=True))

    def hold(self, key: str, updates: Held) -> None:
        self._held[key] = updates

    def drop(self, key: str) -> None:
        self._held.pop(key, None)

    def mixer(self, runs: Iterable[tuple[Mix, int]]) -> "LoraBatch":
        """For a batch whose rows have those mixes, so many of each in turn."""
        shares: dict[str, dict[int, float]] = defaultdict(dict)
        total = 0
        for mix, count in runs:
            for share in mix:
                rows = shares[share.adapter]
                for row in range(total, total + count):
                    rows[row] = rows.get(row, 0) + share.weight
            total += count
        used = []
        for key in sorted(shares):  # so that the order of a row's sum doesn't depend on the other rows
            updates = self._held.get(key)
            if updates is None:
                raise ValueError(f"this shard does not hold the adapter {key}")
            if shares[key]:
                used.append((updates, Users.of(shares[key], total, self._ops.device)))
        return LoraBatch(self._ops, used)


class LoraBatch:
    def __init__(self, ops: Ops, used: list[tuple[Held, Users]]) -> None:
        self._ops = ops
        self._used = used

    def adapted(self, layer: int, projection: str, base: Linear) -> Linear:
        """`base`, with each row's adapters added to it."""
        site = layer, projection
        terms = [(held[site], users) for held, users in self._used if site in held]
        if not terms:
            return base

        def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
            y = base(x, add)
            self._ops.add_low_ranks(x, y, terms)
            return y

        return linear
