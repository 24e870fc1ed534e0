"""A home that format 1 wrote still opens whole. Never regenerate a sample: add one for a new format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from cluster.config.home import Home
from cluster.control.access_token_store import AccessTokenStore
from cluster.control.access_tokens import AccessTokens
from cluster.control.catalog_store import CatalogStore
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from tests.support.shards import Ring, core_backend, load_shard

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def home(tmp_path):
    return Home.at(shutil.copytree(SAMPLES / "home-1", tmp_path / "home"))


def test_the_key_and_the_identity(home):
    with home.key() as key, home.identity() as identity:
        assert (key, identity) == (("a sample key, not a secret", False), ("0123456789abcdef", 0))


@pytest.mark.parametrize(("fingerprint", "names"), [("0123456789abcdef", ["Zoë"]), ("another key", [])])
def test_tokens_hold_under_their_key_and_revocations_under_any(fingerprint, names, tmp_path):
    tokens = AccessTokens()
    AccessTokenStore(shutil.copytree(SAMPLES / "tokens-1", tmp_path / "home"), 0, fingerprint, tokens)
    assert [token.name for token in tokens.live()] == names
    assert bool(tokens.caller_of("rlt-" + "0" * 48)) == bool(names)
    assert [token.digest for token in tokens.records if token.revoked] == ["f" * 64]


def test_a_revocation_that_another_identity_stored_holds(tmp_path):
    folder = shutil.copytree(SAMPLES / "tokens-1", tmp_path / "home")
    record = json.loads((folder / "tokens/0.json").read_bytes())
    record["tokens"] = [token | {"revoked": True} for token in record["tokens"]]
    (folder / "tokens/1.json").write_text(json.dumps(record))
    (folder / "tokens/2.json").write_text("damaged")
    tokens = AccessTokens()
    AccessTokenStore(folder, 0, "0123456789abcdef", tokens)
    assert tokens.records and not tokens.live()


@pytest.mark.parametrize("precision", ["f32", "bf16", "q8", "q4"])
def test_the_model_runs_from_the_cache_alone(home, precision):
    catalog_store, repository = CatalogStore(home.data, 0), ModelRepository(home.cache)
    model = replace(catalog_store.models[0], precision=precision)  # its folder no longer exists
    assert catalog_store.last_plans["sample"].nodes == ["0123456789abcdef"]
    tokens = LanguageCache(repository).open(model).tokenizer.encode("abcabc", add_special_tokens=False)
    weights = repository.weights(model)
    shard = load_shard(weights.engine, range(1), weights.read, weights.precision, 1, core_backend())
    logits = Ring([shard]).logits(tokens)
    expected = torch.tensor(json.loads((SAMPLES / "home-1.json").read_text())[precision])
    torch.testing.assert_close(logits[-1], expected, atol=1e-3, rtol=0)
