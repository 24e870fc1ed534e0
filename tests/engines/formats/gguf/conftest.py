import pytest

from tests.support.ggufs import write_gguf
from tests.support.models import tiny_llama


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("source"), num_hidden_layers=2)


@pytest.fixture
def write(source, tmp_path_factory):
    """Writes the source as a GGUF file, alone in a new folder."""
    return lambda **options: write_gguf(source, tmp_path_factory.mktemp("gguf") / "model.gguf", **options)
