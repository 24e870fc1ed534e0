import pytest

from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from tests.support import emulated
from tests.support.builds import built


@pytest.fixture(scope="session")
def arm_driver(pytestconfig):
    if not emulated.available():
        pytest.skip(f"needs {emulated.COMPILER} and {emulated.EMULATOR}")
    inputs = [path.read_bytes() for path in emulated.INPUTS]
    return built(pytestconfig, "arm", inputs, emulated.build) / "driver"


@pytest.fixture(scope="session")
def arm(arm_driver):
    library = emulated.Emulated(arm_driver)
    yield library
    library.close()


@pytest.fixture(scope="session", params=[*instruction_sets(), "emulated neon"])
def open_core(request):
    """Takes a thread count, and gives a backend on each instruction set in turn."""
    if request.param == "emulated neon":
        library = request.getfixturevalue("arm")
        return lambda threads=1: CoreBackend(CoreOps("neon", threads, library))
    return lambda threads=1: CoreBackend(CoreOps(request.param, threads))
