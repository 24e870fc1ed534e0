"""What a block lists its weights with: a checkpoint's tensors, and how each is held."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engines.conversion.source import WeightSource, checkpoint_source
from engines.conversion.weight import Weight, vocabulary_precision
from engines.formats.checkpoint import Checkpoint
from engines.formats.ggml import GGML_FORMATS
from engines.precision import AS_STORED, Format, Precision, StoragePrecision

# How a GGUF's tensor of each type is held. A type without a kernel becomes q8.
_HELD_AS: dict[str, Format] = {
    "F32": Precision.F32,
    "F16": Precision.BF16,
    "BF16": Precision.BF16,
    **GGML_FORMATS,
}


@dataclass(frozen=True)
class Parts:
    """Makes weights from the tensors under one prefix. It raises ModelError unless they are there, in their shapes.

    A matrix is stored under `name.0` and, where a GGUF mixes types in it, under `name.1` and so on.
    """

    checkpoint: Checkpoint
    precision: StoragePrecision
    prefix: str = ""

    def under(self, module: str) -> "Parts":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def at(self, precision: Precision) -> "Parts":
        return replace(self, precision=precision)

    def for_vocabulary(self) -> "Parts":
        """Holds matrices as those with a row for each token are held."""
        if isinstance(self.precision, Precision):
            return self.at(vocabulary_precision(self.precision))
        return self

    def linear(
        self, name: str, modules: Sequence[tuple[str, int]], inputs: int, bias: bool = False
    ) -> dict[str, Weight]:
        """Joins linear modules, each given with its outputs, into one matrix."""
        sources = [self.source(f"{module}.weight", rows, inputs) for module, rows in modules]
        runs = [sources]
        if self.precision == AS_STORED:
            runs = [list(run) for _, run in itertools.groupby(sources, self._dtype)]
        weights = {f"{name}.{index}": self.matrix([run]) for index, run in enumerate(runs)}
        if bias:
            weights[f"{name}_bias"] = self.vector(*((f"{module}.bias", rows) for module, rows in modules))
        return weights

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self.checkpoint.entries[self.prefix + name].shape

    def source(self, name: str, *shape: int) -> WeightSource:
        return checkpoint_source(self.checkpoint, self.prefix + name, shape)

    def vector(self, *pieces: tuple[str, int]) -> Weight:
        return Weight((tuple(self.source(*piece) for piece in pieces),))

    def matrix(self, groups: list[list[WeightSource]]) -> Weight:
        precision = self.precision
        dtypes = {self._dtype(source) for sources in groups for source in sources}
        dtype = dtypes.pop() if len(dtypes) == 1 else "mixed"
        form = precision if isinstance(precision, Precision) else _HELD_AS.get(dtype, Precision.Q8)
        verbatim = GGML_FORMATS.get(dtype) is form
        if verbatim:
            groups = [[self._raw(source) for source in sources] for sources in groups]
        return Weight(tuple(map(tuple, groups)), form, verbatim=verbatim)

    def derived(self, source: WeightSource, transposed: bool = False) -> Weight:
        """Makes a stack from rearranged values. A GGUF's quantized blocks can't be kept then, and become q8."""
        form = self.precision if isinstance(self.precision, Precision) else _HELD_AS.get(self._dtype(source))
        held = form if form in (Precision.F32, Precision.BF16) or form is self.precision else Precision.Q8
        return Weight(((source,),), held, transposed=transposed)

    def _dtype(self, source: WeightSource) -> str:
        return self.checkpoint.entries[source.name].dtype

    def _raw(self, source: WeightSource) -> WeightSource:
        return checkpoint_source(self.checkpoint, source.name, source.shape, raw=True)
