import pytest
from huggingface_hub import constants

from cluster.models import retries
from tests.support.hub import Hub


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with Hub(tiny) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(retries, "RETRY_SECONDS", (0, 0))
        yield server
