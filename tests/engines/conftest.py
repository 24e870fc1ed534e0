import pytest
from filelock import FileLock

from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from tests.support import emulated


@pytest.fixture(scope="session")
def arm_driver(tmp_path_factory, worker_id):
    if not emulated.available():
        pytest.skip(f"needs {emulated.COMPILER} and {emulated.EMULATOR}")
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent  # one build for all the workers
    with FileLock(folder / "driver.lock"):
        return folder / "driver" if (folder / "driver").exists() else emulated.build(folder)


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
