"""From the name that one would type to a model's files."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.api.ollama.names import pulled_name
from cluster.control.catalog import Catalog
from cluster.models.installed import installed
from cluster.models.locate import locate
from cluster.models.recommended import RECOMMENDED
from cluster.models.revisions import FolderRevisions
from cluster.models.search import search
from cluster.models.spellings import hub_name, standard_name
from cluster.protocol.errors import UnknownModel
from cluster.protocol.preset import preset_of, with_preset
from cluster.protocol.request import Chat, Message, Options, Request
from engines.errors import ModelError
from tests.support.hub import REPO, REVISION
from tests.support.other_programs import hub_client_model, ollama_model
from topology.state import File, Model

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def home(tmp_path, monkeypatch, hub):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    (tmp_path / "weights.gguf").write_bytes(b"GGUF and so on")
    return tmp_path


def found(home, text, *known):
    revisions = FolderRevisions(lambda name, revision: home / "notes" / revision)
    return locate(text, {model.name: model for model in known}, revisions)


def record(name, *files, **fields):
    return Model(name, "", "", tuple(File(file, 1) for file in files), "native", 1, 99, "f32", (), **fields)


def catalog_of(*models):
    catalog = Catalog(lambda: None)
    catalog.model_list.merge(models)
    return catalog


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("https://huggingface.co/org/repo", "org/repo"),
        (" HTTP://www.HuggingFace.co/org/repo/tree/main/?x=1#usage\n", "org/repo"),
        ("huggingface.co/org/repo/blob/main/config.json", "org/repo"),
        ("hf.co/org/repo:Q4_K_M", "org/repo:Q4_K_M"),
        ("hf.co/org/repo:latest", "org/repo"),
        ("hf://org/repo/a-Q8_0.gguf", "org/repo:a-Q8_0"),
        (
            "https://hf.co/org/repo/resolve/main/sub/a%2Bb-00001-of-00002.gguf?download=true",
            "org/repo:sub/a+b",
        ),
        ("https://huggingface.co/org/repo?show_file_info=a-Q8_0.gguf", "org/repo:a-Q8_0"),
        ("org/repo/a.gguf", "org/repo:a"),
        ("SmolLM2:135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("smollm2:latest", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        ("../repo/a.gguf", "../repo/a.gguf"),
        ("https://huggingface.co.example/org/repo", "https://huggingface.co.example/org/repo"),
    ],
)
def test_spellings(typed, expected):
    assert standard_name(typed) == expected


@pytest.mark.parametrize(
    ("typed", "words"), [("hf.co/org/repo/tree/v2", "main branch"), ("hf.co/datasets/org/x", "not a model")]
)
def test_an_address_of_something_else_is_refused(typed, words):
    with pytest.raises(ModelError, match=words):
        hub_name(typed)


def test_a_request_may_spell_a_known_model_in_any_way_that_fits_no_other():
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    catalog = catalog_of(
        record(smol, precision="q8", copies=("Pet",)),
        record("a/Twin"),
        record("b/twin"),
        record("org/G:Q8_0", "g-Q8_0.gguf"),
        record("llama:1b", f"sha256-{'0' * 64}.gguf"),
        record("odd:q4", f"sha256-{'1' * 64}.gguf"),
    )
    for name, spellings in {
        smol: [
            smol.lower(),
            "smollm2-135m-instruct:q8",
            "smollm2:135m",
            f"https://hf.co/{smol}",
            "pet:latest",
        ],
        "a/Twin": ["A/twin"],
        "org/G:Q8_0": ["g", "org/G", "hf.co/org/g:q8_0", "org/G/g-Q8_0.gguf"],
        "llama:1b": ["LLAMA:1B"],
        "odd:q4": ["odd:q4"],
    }.items():
        assert {catalog.find(each).name for each in spellings} == {name}
    for typed, words in {
        "twin": "Did you mean a/Twin or b/twin",
        "llama": "Did you mean llama:1b",
        "SmolLM2-135M-Instrct": f"Did you mean {smol}",
        "smollm2:135m:q4": r"q4'\. Available",
        "org/G:Q4_K_M": "Did you mean org/G:Q8_0",
        "zebra": r"zebra'\. Available",
    }.items():
        with pytest.raises(UnknownModel, match=words):
            catalog.find(typed)


@given(
    st.lists(st.sampled_from([*"/:.?#%= \0é", "hf.co", "https://", "org", "gguf", "blob", "q4"]), max_size=9)
)
def test_any_text_finds_the_model_or_is_unknown(pieces):
    try:
        assert catalog_of(record("org/org")).find("".join(pieces)).name == "org/org"
    except UnknownModel as error:
        assert "Available" in str(error)


def test_each_short_name_stands_for_its_own_model():
    catalog = catalog_of(*(record(entry.name) for entry in RECOMMENDED))
    assert all(catalog.find(entry.short_name).name == entry.name for entry in RECOMMENDED)


def test_a_file_on_the_hub_goes_by_its_type_if_that_is_enough(home, hub):
    hub.folder = home / "repo"
    hub.folder.mkdir()
    for name in ("m-Q8_0.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf"):
        (hub.folder / name).write_bytes(b"GGUF")
    for typed, tag, file in [
        (f"{REPO}/m-Q8_0.gguf", "Q8_0", "m-Q8_0.gguf"),
        (f"https://huggingface.co/{REPO}/blob/main/m-UD-Q4_K_M.gguf", "m-UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (f"{REPO}/m-BF16.gguf:q8", "m-BF16", "m-BF16.gguf"),
        (f"hf.co/{REPO}", "Q4_K_M", "m-Q4_K_M.gguf"),
    ]:
        location = found(home, typed)
        assert (location.name, list(location.sizes)) == (f"{REPO}:{tag}", [file])
    assert found(home, REPO, record(f"{REPO}:Q8_0", "m-Q8_0.gguf")).name == f"{REPO}:Q4_K_M"


def test_a_typo_gets_a_suggestion_and_a_doubtful_name_a_choice(home):
    with pytest.raises(ModelError, match=r"Did you mean smollm2:135m\?"):
        found(home, "smolm2:135m")
    with pytest.raises(ModelError, match="could mean a/twin or b/twin"):
        found(home, "twin", record("a/twin"), record("b/twin"))


def test_ollamas_folder_is_read_and_a_damaged_entry_hides_no_other(home, hub):
    root, gguf = home / "ollama", home / "weights.gguf"
    for path in (
        f"{LIBRARY}/smollm2/135m",
        f"{LIBRARY}/pet/latest",
        "hf.co/org/repo/Q8_0",
        f"{LIBRARY}/pet/q4",
    ):
        ollama_model(root, path, gguf)
    escaping = {
        "layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../../weights.gguf"}]
    }
    for number, text in enumerate(["", "[]", '{"layers": [1]}', '{"layers": null}', json.dumps(escaping)]):
        ollama_model(root, f"{LIBRARY}/bad/{number}", gguf).write_text(text)
    assert set(installed()) == {"smollm2:135m", "pet", "pet:q4", "hf.co/org/repo:Q8_0"}
    for typed, name, precision in [
        ("smollm2:135m", "smollm2:135m", ""),
        ("PET:latest:q8", "pet", "q8"),
        ("pet:q4", "pet:q4", ""),
        ("org/repo:Q8_0", "hf.co/org/repo:Q8_0", ""),
    ]:
        location = found(home, typed)
        assert (location.name, location.precision, location.folder) == (name, precision, str(root / "blobs"))
    ollama_model(root, f"{LIBRARY}/tuned/latest", gguf, adapter=b"GGUF lora")
    ollama_model(root, f"{LIBRARY}/spoiled/latest", gguf, params={"stop": 7})
    for name, words in (("tuned", "ADAPTER"), ("spoiled", "is damaged")):
        with pytest.raises(ModelError, match=words):
            found(home, name)
    assert hub.requests == 0


def test_lm_studios_folder_is_read_wherever_its_settings_put_it(home, hub):
    for root, repo in ((".lmstudio/models", "org/one"), ("elsewhere", "org/two")):
        (home / root / repo).mkdir(parents=True)
        for name in ("m-Q8_0.gguf", "mmproj-F16.gguf"):
            shutil.copy(home / "weights.gguf", home / root / repo / name)
    (home / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": str(home / "elsewhere")}))
    for typed in ("org/one", "hf.co/ORG/one:q8_0", "org/two/m-Q8_0.gguf"):
        assert list(found(home, typed).sizes) == ["m-Q8_0.gguf"]
    assert hub.requests == 0
    assert found(home, "two").name == "org/two:Q8_0"


def test_the_hub_clients_copy_serves_for_as_long_as_the_hub_has_the_same_files(home, hub, tiny):
    older = "a" * 40
    hub_client_model(home / "hub-cache", REPO, older, list(tiny.iterdir()), hub.etag)
    hub.lists_hashes = True
    for typed in (REPO, REPO.upper(), "Tiny"):
        assert (found(home, typed).name, found(home, typed).revision) == (REPO, older)
    assert found(home, REPO, replace(record(REPO), revision=REVISION)).revision == REVISION
    hub.folder = shutil.copytree(tiny, home / "newer")
    (hub.folder / "config.json").write_text("{}")
    assert found(home, REPO).revision == REVISION


def test_a_modelfile_fills_in_what_a_request_leaves_out():
    params = {"temperature": 0.1, "top_k": 7, "seed": -1, "repeat_penalty": 1.5, "num_ctx": 9, "stop": ["x"]}
    preset = preset_of({"system": "S", "params": params, "messages": [{"role": "user", "content": "M"}]})
    question = Message("user", "Q")
    plain = with_preset(Request((Chat((question,)), "raw"), Options(top_k=3)), preset)
    assert [message.content for message in plain.prompts[0].messages] == ["S", "M", "Q"]
    assert (plain.prompts[1], plain.stop) == ("raw", ("x",))
    assert plain.options == Options(temperature=0.1, top_k=3, repetition_penalty=1.5)
    own = with_preset(Request((Chat((Message("system", "O"), question)),), stop=("y",)), preset)
    assert ([message.content for message in own.prompts[0].messages], own.stop) == (["O", "M", "Q"], ("y",))


def test_search_joins_three_sources_and_outlasts_the_hub(home, hub):
    ollama_model(home / "ollama", f"{LIBRARY}/my-coder/latest", home / "weights.gguf")
    models, problem = search("CODER")
    assert [(m.name, m.source) for m in models] == [
        ("qwen3-coder:30b", "recommended"),
        ("my-coder", "Ollama"),
    ]
    assert "403" in problem
    hub.search_results = [
        {"id": "a/coder-30B-A3B-GGUF", "gguf": {"total": 30 * 10**9}},
        {"id": "b/coder", "safetensors": {"parameters": {"BF16": 100}, "total": 100}},
        {"id": "c/coder-pictures", "gguf": {"total": 5}, "pipeline_tag": "text-to-image"},
        {"id": "d/coder-onnx"},
    ]
    models, problem = search("coder")
    expected = [("a/coder-30B-A3B-GGUF", 18_300_000_000, 0.1), ("b/coder", 107, 1)]
    assert ([(m.name, m.weights, m.read_share) for m in models[2:]], problem) == (expected, "")
    hub.search_results = {"error": "a mirror's own page"}
    assert "no list" in search("coder")[1]


def test_lm_studios_file_does_not_displace_the_one_that_a_name_chooses(home, hub):
    hub.folder = home / "repo"
    own = home / ".lmstudio/models" / REPO
    for folder, tags in ((hub.folder, ("Q2_K", "Q4_K_M", "BF16")), (own, ("Q2_K",))):
        folder.mkdir(parents=True)
        for tag in tags:
            shutil.copy(home / "weights.gguf", folder / f"m-{tag}.gguf")
    served = record(f"{REPO}:Q4_K_M", "m-Q4_K_M.gguf")
    assert list(found(home, REPO).sizes) == ["m-Q2_K.gguf"]
    assert list(found(home, f"{REPO}:bf16").sizes) == ["m-BF16.gguf"]
    assert list(found(home, REPO, served).sizes) == ["m-Q4_K_M.gguf"]


def test_pulling_a_repository_means_the_gguf_of_it_that_the_cluster_has():
    catalog = catalog_of(record("org/G:Q8_0", "g-Q8_0.gguf"))
    typed = ("org/G", "org/G:latest", "org/G:Q4_K_M", "org/other:latest")
    meant = ["org/G:Q8_0", "org/G:Q8_0", "org/G:Q4_K_M", "org/other"]
    assert [pulled_name(catalog, name) for name in typed] == meant
