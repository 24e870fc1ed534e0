"""Links in a model's folder, and files that aren't what their names say."""

import gzip
import io
import json
import pickle
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cluster.adapters.source import find_source
from cluster.models.folder import Folder
from cluster.models.repository import ModelRepository
from engines.adapters.peft import Peft
from engines.errors import ModelError
from engines.formats.signatures import SAFETENSORS, kind_of
from tests.support.adapters import random_adapter
from tests.support.ggufs import write_gguf
from tests.support.parts import assert_right, weights
from tests.support.records import describe

SECRET = json.dumps({"chat_template": "private"})
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 269060552\n"
PAGE = b"\n<!DOCTYPE html>\n<html><title>502</title></html>"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json"])
def test_a_template_that_is_a_link_out_is_neither_read_nor_served(folder, tmp_path, caplog, name):
    (tmp_path / name).write_text(SECRET)
    link(folder / name, tmp_path / name)
    repository = ModelRepository(tmp_path)
    assert name not in repository.open(describe(repository, str(folder))).text.sizes
    assert "leads out of its folder" in caplog.text


@pytest.mark.parametrize("name", ["tokenizer_config.json", "model-x.safetensors", "1_Pooling/config.json"])
def test_any_other_link_out_is_refused(folder, tmp_path, name):
    (tmp_path / "private/1_Pooling").mkdir(parents=True)
    (tmp_path / "private" / name).write_text(SECRET)
    top = name.partition("/")[0]
    link(folder / top, tmp_path / "private" / top)
    with pytest.raises(ModelError, match=f"{name} is a link that leads out"):
        describe(ModelRepository(tmp_path), str(folder))


def test_a_file_that_becomes_a_link_out_is_not_served_to_a_peer(folder, tmp_path):
    (folder / "chat_template.jinja").write_text("{{ 1 }}")
    repository = ModelRepository(tmp_path)
    files = repository.files(describe(repository, str(folder)))
    (tmp_path / "secret").write_text("private")
    link(folder / "chat_template.jinja", tmp_path / "secret")
    with pytest.raises(ModelError, match="has changed"):
        files.read_for_peer("chat_template.jinja", 0, 7, keep=False)


@pytest.mark.parametrize("layout", ["another model's files", "weights on another disk", "a hub cache"])
def test_the_links_that_people_make_are_followed(folder, tiny, tmp_path, layout):
    if layout == "weights on another disk":
        link(folder / "model.safetensors", shutil.copy(tiny / "model.safetensors", tmp_path / "step-900"))
    else:
        (tmp_path / "blobs").mkdir()
        for number, path in enumerate(tiny.iterdir()):
            blob = shutil.copy(path, tmp_path / "blobs" / f"{number:040x}")
            link(folder / path.name, blob if layout == "a hub cache" else path)
    assert_right(weights(tmp_path, folder).read("layer-1"), tiny)


def test_json_files_that_are_kept_apart_from_any_weights_are_followed(folder, tiny, tmp_path):
    (tmp_path / "shared").mkdir()
    for number, path in enumerate(tiny.glob("*.json")):
        link(folder / path.name, shutil.copy(path, tmp_path / "shared" / str(number)))
    repository = ModelRepository(tmp_path)
    linked = describe(repository, str(folder))
    plain = describe(repository, str(tiny))
    assert (linked.files, linked.revision) == (plain.files, plain.revision)


def test_a_broken_link_is_named(folder, tmp_path):
    link(folder / "model.safetensors", tmp_path / "absent")
    with pytest.raises(ModelError, match="link to a file that is not there"):
        describe(ModelRepository(tmp_path), str(folder))


def torch_saved():
    file = io.BytesIO()
    torch.save({"weight": torch.ones(3)}, file)
    return file.getvalue()


IMPOSTORS = {
    "pointer": (POINTER, "Git LFS pointer.*git lfs pull"),
    "page": (PAGE, "web page.*Download it again"),
    "empty": (b"", "is empty. Download"),
    "zip": (torch_saved(), "zip archive.*safetensors or GGUF"),
    "pickle": (pickle.dumps({"weight": [1.0] * 50}, 2), "pickle.*safetensors or GGUF"),
    "new pickle": (pickle.dumps({"weight": [1.0] * 50}, 5), "pickle.*safetensors or GGUF"),
    "gzip": (gzip.compress(b"weights"), "gzip. Unpack"),
    "zeros": (bytes(5000), "zeros.*again"),
}


@pytest.mark.parametrize("kind", IMPOSTORS)
@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf", "tokenizer.json", "config.json"])
def test_a_file_is_named_for_what_it_is(folder, tmp_path, name, kind):
    data, message = IMPOSTORS[kind]
    (folder / name).write_bytes(data)
    with pytest.raises(ModelError, match=f"{name} .*{message}"):
        describe(ModelRepository(tmp_path), str(folder / name if name.endswith(".gguf") else folder))


def test_gguf_and_safetensors_under_each_others_names(folder, tiny, tmp_path):
    gguf = write_gguf(tiny, tmp_path / "tiny.gguf")
    gguf.replace(folder / "model.safetensors")
    shutil.copy(tiny / "model.safetensors", gguf)
    with pytest.raises(ModelError, match=r"is a GGUF file\. Give it a name that ends in \.gguf"):
        describe(ModelRepository(tmp_path), str(folder))
    with pytest.raises(ModelError, match=r"is a safetensors file\. Name it model\.safetensors"):
        describe(ModelRepository(tmp_path), str(gguf))


def test_an_adapters_pointer_and_link_are_named(tiny, tmp_path):
    adapter = random_adapter(tiny, tmp_path / "adapter")
    (adapter / "adapter_model.safetensors").write_bytes(POINTER)
    with pytest.raises(ModelError, match="git lfs pull"):
        Peft(Folder(adapter, lambda name: name.startswith("adapter")))
    (tmp_path / "secret").write_text(SECRET)
    link(adapter / "adapter_config.json", tmp_path / "secret")
    with pytest.raises(ModelError, match="leads out"):
        find_source(str(adapter))


@given(st.integers(2, 100_000_000))
def test_no_length_of_a_header_hides_a_safetensors_file(length):
    assert kind_of(length.to_bytes(8, "little") + b'{"a":') is SAFETENSORS
