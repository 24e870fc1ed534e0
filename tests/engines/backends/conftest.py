import pytest

from tests.support.backends import BACKENDS, opened


@pytest.fixture(params=BACKENDS)
def backend(request, caplog):
    """Each backend on each of its devices. On a CPU, none may pass by falling back to a slower operation."""
    backend = opened(*request.param)
    yield backend
    if backend.device == "cpu":
        assert not [record for record in caplog.get_records("call") if record.name.startswith("engines.")]


@pytest.fixture(params=[True, False], ids=["exact", "rounded"])
def exact(request):
    return request.param
