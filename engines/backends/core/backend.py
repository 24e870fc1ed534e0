"""A CPU, on the C core."""

from engines.backends.core.ops import Array, CoreOps, instruction_sets
from engines.backends.core.tensor_ops import CoreTensorOps
from engines.backends.errors import is_out_of_memory
from engines.backends.interface import Measurement
from engines.backends.probe import Workload, probe
from engines.backends.sizes import CORE
from engines.precision import FORMATS, Format

WORKLOAD = Workload(outputs=3072, inputs=2048)


class CoreBackend:
    name = CORE
    device = "cpu"
    layout = None

    def __init__(self, ops: CoreOps) -> None:
        self.kernels = ops.instruction_set
        self.ops = ops
        self.tensor_ops = CoreTensorOps(ops)

    @staticmethod
    def devices() -> list[str]:
        return ["cpu"] if instruction_sets() else []

    def supports(self, form: Format) -> bool:
        return form in FORMATS

    def measure(self) -> Measurement:
        return probe(self.ops, WORKLOAD)

    def read_page(self, state: Array, index: int, count: int) -> bytes:
        return _page(state, index, count).tobytes()

    def write_page(self, state: Array, index: int, count: int, data: memoryview) -> None:
        _page(state, index, count)[:] = data

    def is_out_of_memory(self, error: BaseException) -> bool:
        return is_out_of_memory(error)

    def release_memory(self) -> None:
        """Nothing is kept: weights and pages have mappings of their own, which go when they are dropped."""


def _page(state: Array, index: int, count: int) -> memoryview:
    return memoryview(state.reshape(count, -1)[index]).cast("B")
