"""A hub that sends wrong bytes, variables that get in its way, and its client's cache."""

import shutil
import socket
import subprocess
import zlib

import pytest
from huggingface_hub import close_session, constants

from cluster.adapters.store import AdapterStore
from cluster.models import integrity
from cluster.models.folder import Folder
from cluster.models.repository import ModelRepository
from engines.errors import ModelError
from engines.formats.checkpoint import Safetensors
from tests.support.adapters import random_adapter
from tests.support.ggufs import write_gguf
from tests.support.hub import REPO, REVISION
from tests.support.models import scripted_llama
from tests.support.parts import assert_right, weights
from tests.support.records import describe
from topology.settling import settle

hashes_or_none = pytest.mark.parametrize("gives_hashes", [True, False])


@hashes_or_none
@pytest.mark.parametrize("part", ["head", "layer-1"])
def test_weights_of_zeros_are_never_kept(hub, tiny, tmp_path, gives_hashes, part):
    hub.gives_hashes = gives_hashes
    source = weights(tmp_path, REPO)
    hub.fault = lambda name, start: "zeros"
    with pytest.raises(ModelError, match=r"is damaged.*zeros"):
        source.read(part)
    assert not list(source.store.folder.glob("*"))
    hub.fault = lambda name, start: None
    assert_right(source.read(part), tiny, part)


def test_one_matrix_of_zeros_is_caught_by_the_files_hash(hub, tiny, tmp_path):
    source = weights(tmp_path, REPO)
    entry = Safetensors(Folder(tiny)).entries["model.layers.1.mlp.down_proj.weight"]
    hub.fault = lambda name, start: range(entry.offset, entry.offset + entry.length) if start else None
    with pytest.raises(ModelError, match="zeros in place of some weights"):
        source.read("layer-1")
    assert source.stock() == ()


@hashes_or_none
def test_a_checkpoint_may_really_have_matrices_of_zeros(hub, tmp_path, gives_hashes):
    hub.gives_hashes = gives_hashes
    hub.folder = scripted_llama(tmp_path / "scripted", b">on>")
    source = weights(tmp_path, REPO)
    for part in ("head", "layer-0", "layer-1"):
        assert_right(source.read(part), hub.folder, part)
    assert hub.weight_bytes() <= 2.01 * (hub.folder / "model.safetensors").stat().st_size


@hashes_or_none
def test_a_gguf_of_zeros_is_never_kept(hub, tiny, tmp_path, gives_hashes):
    hub.gives_hashes = gives_hashes
    hub.folder = tmp_path / "repo"
    hub.folder.mkdir()
    write_gguf(tiny, hub.folder / "tiny.gguf", "F16")
    hub.fault = lambda name, start: "zeros"
    with pytest.raises(ModelError, match="is damaged"):
        weights(tmp_path, REPO)
    hub.fault = lambda name, start: "zeros" if start else None
    with pytest.raises(ModelError, match="is damaged"):
        weights(tmp_path, REPO).read("layer-1")


@hashes_or_none
def test_an_adapter_of_zeros_is_never_kept(hub, tiny, tmp_path, gives_hashes):
    hub.gives_hashes = gives_hashes
    hub.folder = random_adapter(tiny, tmp_path / "adapter")
    repository = ModelRepository(tmp_path)
    store = AdapterStore(tmp_path, repository, None)
    base = describe(repository, str(tiny))
    hub.fault = lambda name, start: "zeros" if start > 8 else None
    with pytest.raises(ModelError, match="is damaged"):
        store.describe("poet", REPO, base)
    assert not list(tmp_path.glob("adapters-1/*"))


@pytest.mark.parametrize(
    ("gives_hashes", "file", "fault"),
    [
        (True, "config.json", "flip"),
        (True, "tokenizer.json", "zeros"),
        (False, "tokenizer.json", "zeros"),
        (False, "model.safetensors", "zeros"),
    ],
)
def test_a_damaged_small_file_or_header_is_never_kept(hub, tiny, tmp_path, gives_hashes, file, fault):
    hub.gives_hashes = gives_hashes
    hub.fault = lambda name, start: fault if name == file else None
    with pytest.raises(ModelError, match=f"copy of {file} is damaged"):
        describe(ModelRepository(tmp_path), REPO)
    hub.fault = lambda name, start: None
    assert_right(weights(tmp_path, REPO).read("layer-1"), tiny)


def test_zeros_that_the_release_kept_are_fetched_again(hub, tmp_path):
    known = describe(ModelRepository(tmp_path), REPO)
    for path in tmp_path.rglob("kept/*"):
        zeros = bytes(path.stat().st_size - 4)
        path.write_bytes(zeros + zlib.crc32(zeros).to_bytes(4))
    assert describe(ModelRepository(tmp_path), REPO) == known


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_small_files_hash_is_gits(tiny):
    path = tiny / "config.json"
    git_id = subprocess.run(
        ["git", "hash-object", "--no-filters", path], capture_output=True, text=True
    ).stdout
    data = path.read_bytes()
    assert integrity.has_hash([data[:9], data[9:]], len(data), integrity.hash_in(f'W/"{git_id.strip()}"'))


@pytest.fixture
def cached(hub, tiny, tmp_path):
    """The model in the hub client's cache."""
    repo = tmp_path / "hub-cache/models--test--tiny"
    shutil.copytree(tiny, repo / "snapshots" / REVISION)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(REVISION)
    return repo / "snapshots" / REVISION


def test_the_hub_clients_cache_may_go_once_the_parts_are_stored(cached, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    known = describe(ModelRepository(tmp_path), f"{REPO}:q4")
    weights(tmp_path, REPO).fetch("layer-1")
    shutil.rmtree(tmp_path / "hub-cache")
    repository = ModelRepository(tmp_path)
    assert describe(repository, f"{REPO}:q4", known={REPO: known}) == known
    assert_right(repository.weights(settle([], known)).read("layer-1"), tiny)


def test_a_link_out_of_the_hub_clients_cache_is_not_followed(cached, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "secret").write_text("private")
    (cached / "chat_template.jinja").symlink_to(tmp_path / "secret")
    assert "chat_template.jinja" not in [
        file.name for file in describe(ModelRepository(tmp_path), REPO).files
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALL_PROXY", "socks://user:secret@{closed}"),
        ("all_proxy", "socks5://{closed}"),
        ("HTTP_PROXY", "http://user:secret@{closed}"),
        ("HTTPS_PROXY", "http://127.0.0.1:port"),
        ("SSL_CERT_FILE", "{folder}/absent.pem"),
        ("SSL_CERT_FILE", __file__),
        ("HF_TOKEN", "hf_secret\u201d"),
    ],
)
def test_a_stray_variable_spares_a_cached_model_and_is_named_for_another(
    cached, tiny, tmp_path, monkeypatch, name, value
):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # it doesn't listen, so it refuses
        for other in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(other, raising=False)
        monkeypatch.setenv(name, value.format(closed=f"127.0.0.1:{held.getsockname()[1]}", folder=tmp_path))
        close_session()
        try:
            assert_right(weights(tmp_path, REPO).read("layer-1"), tiny)
            with pytest.raises(ModelError, match=name) as caught:
                weights(tmp_path, "test/other")
        finally:
            close_session()
    assert "secret" not in str(caught.value)
