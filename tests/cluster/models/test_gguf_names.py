"""Which of a repository's or a folder's GGUF files a name stands for."""

import shutil

import pytest

from cluster.models.gguf_names import choose_gguf, choose_mmproj
from cluster.models.repository import ModelRepository
from engines.errors import ModelError
from tests.support.ggufs import write_gguf
from tests.support.hub import REPO
from tests.support.records import describe

SPLIT = ["m-q8_0-00001-of-00002.gguf", "m-q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("others", "tag", "chosen"),
    [
        (
            ["mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "dflash-m-Q8_0.gguf"],
            "Q8_0",
            ["long-name-of-m-Q8_0.gguf"],
        ),
        (
            ["MTP/m-Q8_0.gguf", "m-DFlash-q8_0.gguf", "m-draft-Q8_0.gguf"],
            "Q8_0",
            ["Q8_0/long-name-Q8_0.gguf"],
        ),
        (["m-MTP-Q6_K.gguf", "mmproj-Q6_K.gguf"], "Q6_K", ["m-Q6_K.gguf"]),
        (["m-Q8_0.gguf"], "Q6_K", ["m-MTP-Q6_K.gguf"]),
        (["m-Q8_0.gguf"], "mtp-m-Q8_0", ["mtp-m-Q8_0.gguf"]),
        (["m-draft-Q4_0.gguf"], "Q8_0", ["m-draft-Q8_0.gguf"]),
        (["m-UD-Q4_K_M.gguf"], "q4_k_m", ["m-Q4_K_M.gguf"]),
        (SPLIT, "Q8_0", ["m-q8_0.gguf"]),
        (["m-q8_0-00001-of-00003.gguf"], "Q8_0", SPLIT),
        (["m-q8_0-00001-of-00002.gguf"], "Q8_0", [f"m-q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]),
    ],
)
def test_a_tag_chooses_one_whole_model(others, tag, chosen):
    assert choose_gguf(sorted(others + chosen), tag) == chosen


def test_a_type_that_only_a_draft_has_is_refused():
    with pytest.raises(ModelError, match=r"no Q8_0;.* one of :Q4_0$"):
        choose_gguf(["m-Q4_0.gguf", "mtp-m-Q8_0.gguf", "m-BF16-MTP.gguf"], "Q8_0")


@pytest.fixture
def publish(hub, tiny, tmp_path):
    hub.folder = tmp_path / "repo"
    hub.folder.mkdir()
    original = write_gguf(tiny, tmp_path / "original.gguf", "Q8_0")
    return lambda *names: [shutil.copy(original, hub.folder / name) for name in names]


def chosen(tmp_path, text, *known):
    model = describe(ModelRepository(tmp_path), text, known={each.name: each for each in known})
    return model.name, [file.name for file in model.files]


def test_with_no_tag_it_is_q4_k_m_under_that_name_even_offline(hub, publish, tmp_path):
    publish("m-Q8_0.gguf", "m-Q4_K_M.gguf", "m-BF16.gguf", "mtp-Q4_K_M.gguf")
    model = describe(ModelRepository(tmp_path), REPO)
    assert chosen(tmp_path, REPO) == (f"{REPO}:Q4_K_M", ["m-Q4_K_M.gguf"])
    assert chosen(tmp_path, f"{REPO}:bf16", model) == (REPO, ["m-BF16.gguf"])
    hub.lookup_fault = lambda: 503
    assert describe(ModelRepository(tmp_path), REPO, known={model.name: model}) == model


def test_a_model_that_is_stored_under_an_untagged_name_keeps_its_file(publish, tmp_path):
    publish("m-Q8_0.gguf", "mtp-m-Q8_0.gguf")
    stored = describe(ModelRepository(tmp_path), REPO)
    publish("m-Q4_K_M.gguf")
    assert chosen(tmp_path, REPO, stored) == (REPO, ["m-Q8_0.gguf"])


def test_safetensors_come_before_a_gguf_that_the_cluster_has(hub, publish, tiny, tmp_path):
    publish("m-Q4_K_M.gguf")
    shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)
    name, files = chosen(tmp_path, REPO, describe(ModelRepository(tmp_path), f"{REPO}:Q4_K_M"))
    assert name == REPO and "model.safetensors" in files


def test_a_whole_gguf_may_lie_beside_its_split_parts(hub, publish, tiny, tmp_path):
    publish("m-q8_0.gguf")
    first = write_gguf(tiny, hub.folder / "m-q8_0.gguf", "Q8_0", split_max_tensors=25)
    assert chosen(tmp_path, REPO) == (REPO, ["m-q8_0.gguf"])
    assert chosen(tmp_path, str(hub.folder / "m-q8_0.gguf")) == ("m-q8_0", ["m-q8_0.gguf"])
    assert chosen(tmp_path, str(first)) == ("m-q8_0", SPLIT)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["gemma-3-4b-it-Q4_K_M", "gemma-3-4b-it-Q8_0", "mmproj-model-f16"], "mmproj-model-f16"),
        (["gemma-3-4b-it-q4_0", "mmproj-model-f16-4B"], "mmproj-model-f16-4B"),
        (["Q8_0/m-Q8_0-00001-of-00002", "m-UD-IQ2_M", "mmproj-F32", "mmproj-BF16"], "mmproj-BF16"),
        (["m-Q8_0", "mmproj-m-Q8_0", "mmproj-m-f16"], "mmproj-m-f16"),
        (["m.i1-Q4_K_M", "m.mmproj-Q8_0"], "m.mmproj-Q8_0"),
        (["a-4b-Q4_0", "a-12b-Q4_0", "mmproj-a-12b-f16", "mmproj-a-4b-Q8_0"], "mmproj-a-4b-Q8_0"),
        (["model", "mmproj"], "mmproj"),
        (["a-Q4_0", "b-Q4_0", "mmproj-F16"], None),
        (["model", "b-Q4_0", "mmproj-b-F16"], None),
        (["a-Q4_0", "mmproj-b-F16"], None),
        (["a-Q4_0", "imatrix"], None),
    ],
)
def test_an_mmproj_goes_with_the_model_that_it_is_named_for_or_with_the_only_one(names, expected):
    files = [f"{name}.gguf" for name in names]
    assert choose_mmproj(files, files[0]) == (expected and f"{expected}.gguf")
