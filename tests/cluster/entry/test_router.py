"""The router on a real catalog. Its sentence model is a double that counts three words."""

import asyncio
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from cluster.adapters import patterns
from cluster.control.catalog import Catalog
from cluster.entry.embedding import SUGGESTED_MODEL, Embedder, Embeddings
from cluster.entry.routing.ranking import Classifier, weigh
from cluster.entry.routing.router import Router, Selection
from cluster.entry.routing.scorer import Scorer
from cluster.models.repository import ModelRepository
from cluster.protocol.errors import InvalidRequest, Unavailable, UnknownModel
from cluster.protocol.request import Chat, Message, Options, Request
from cluster.text.language_cache import LanguageCache
from engines.batch import LoraWeight
from engines.errors import ModelError
from tests.support.budgets import PREPROCESSOR
from tests.support.records import describe
from tests.support.states import model
from topology.state import Adapter, Alias

SENTENCES = replace(model(), name=SUGGESTED_MODEL, embeds=True)


def adapter(name, base="tiny", **fields):
    return Adapter(name, base, "source", "", "r1", (), **fields)


CODE = adapter(
    "code", routed=True, examples=("loop",), patterns=("^def ",), sampling='{"top_k": 3, "new": 1}'
)
MATH = adapter("math", routed=True, examples=("sum", "sum sum soup"), patterns=(r"\d \+ \d",))
FOOD = adapter("food", routed=True, examples=("soup",))


class Words(Embedder):
    def __init__(self, catalog):
        async def settled(name):
            return catalog.find(name)

        super().__init__(None, catalog, None, None, None, SimpleNamespace(settled=settled))
        self.seen = []

    async def embed(self, model, inputs, truncate):
        self.seen += inputs
        await asyncio.sleep(0)
        counts = np.array([[text.count(word) for word in ("loop", "sum", "soup")] for text in inputs])
        return Embeddings(model, counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(1), 0)


class Node:
    def __init__(self, folder, tiny):
        repository = ModelRepository(folder)
        self.catalog = Catalog(lambda: None)
        self.embedder = Words(self.catalog)
        self.lookups = 0
        self.online = True
        self.catalog.model_list.merge(
            [describe(repository, str(tiny)), replace(model(), name="other", rank=1)]
        )
        self.catalog.adapter_list.merge(
            [MATH, FOOD, CODE, adapter("a"), adapter("b"), adapter("far", "other")]
        )
        scorer = Scorer(self.catalog, None, None, self.embedder, self._describe)
        self.router = Router(self.catalog, LanguageCache(repository), PREPROCESSOR, scorer)

    async def _describe(self, name):
        self.lookups += 1
        if not self.online:
            raise ModelError(f"can't download {name}")
        return SENTENCES

    async def route(self, *prompts, **fields):
        return await self.router.choose(Request(prompts, **fields))

    async def chosen(self, *prompts, **fields):
        return dict((await self.route(*prompts, **fields)).routing.experts)


@pytest.fixture
def node(tmp_path, tiny):
    return Node(tmp_path, tiny)


async def test_the_nearest_adapter_wins_and_brings_its_sampling(node):
    route = await node.route("my loop")
    assert replace(route, routing=None) == Selection(
        "tiny", "tiny", (LoraWeight("code r1", 1),), Options(top_k=3)
    )
    assert route.routing.experts == (("code", 1),) and route.routing.seconds > 0
    assert await node.chosen("a sum") == {"math": 1}
    assert await node.chosen("sum of a sum of soup", experts=("code", "food"), model="tiny") == {"food": 1}
    assert node.catalog.find("").name == "tiny"  # though the sentence model has been added


async def test_a_pattern_wins_on_any_line_and_needs_no_sentence_model(node):
    assert await node.chosen("soup\ndef soup():") == {"code": 1}
    assert (node.lookups, node.embedder.seen) == (0, [])
    assert await node.chosen("def sum(): 1 + 1") == {"math": 1}  # examples decide between two matches
    assert list(await node.chosen("def soup", top_experts=2)) == ["code", "food"]


async def test_an_adapters_name_is_one_of_its_examples(node):
    node.catalog.adapter_list.merge(
        [replace(FOOD, removed=True, version=1), adapter("soup", routed=True, examples=("x",))]
    )
    assert await node.chosen("soup") == {"soup": 1}


async def test_a_mix_has_the_best_first_and_one_order_of_adapters(node):
    route = await node.route("soup " * 12 + "loop " * 8, top_experts=2, experts=("code", "food"))
    (first, weight), (second, rest) = route.routing.experts
    assert (first, second, weight + rest) == ("food", "code", 1) and weight > rest > 0.1
    assert (route.mix, route.options) == (
        (LoraWeight("code r1", rest), LoraWeight("food r1", weight)),
        Options(),
    )
    assert len(await node.chosen("soup", top_experts=9)) == 3


async def test_an_adapter_or_its_alias_answers_alone(node):
    node.catalog.add_aliases([Alias("gpt-4", "code"), Alias("base", "tiny")])
    for name in ("code", "gpt-4"):
        assert await node.route("soup", model=name) == Selection(
            "tiny", "code", (LoraWeight("code r1", 1),), Options(top_k=3)
        )
        assert await node.chosen("soup", experts=(name, "code")) == {"code": 1}
    assert node.embedder.seen == []
    assert await node.chosen("soup", model="base") == {"food": 1}


async def test_the_base_model_answers_when_no_adapter_is_in_question(node):
    assert await node.route("def f", experts=()) == Selection("tiny", "tiny")
    assert await node.route("def f", model="other") == Selection("other", "other")
    node.catalog.adapter_list.merge(replace(a, examples=(), version=1) for a in (CODE, MATH, FOOD))
    route = await node.route("soup")
    assert (route.mix, route.routing.experts, node.lookups) == ((), (), 0)


async def test_adapters_without_examples_mix_equally(node):
    assert await node.chosen("x", experts=("a", "b", "code"), top_experts=3) == dict.fromkeys(
        ["a", "b", "code"], 1 / 3
    )


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"experts": ("nope",)}, InvalidRequest, "no adapter 'nope'. It has: a, b, code, food, math"),
        ({"experts": ("far",)}, InvalidRequest, "tiny has no adapter 'far'"),
        ({"experts": ("a", "b")}, InvalidRequest, "no way to choose"),
        ({"model": "code", "experts": ("math",)}, InvalidRequest, "name its base, tiny"),
        ({"top_experts": 0}, InvalidRequest, "at least 1"),
        ({"model": "nope"}, UnknownModel, "no model 'nope'"),
    ],
)
async def test_a_request_that_cannot_be_routed_says_why(node, fields, kind, words):
    with pytest.raises(kind, match=words):
        await node.route("x", **fields)


async def test_each_kind_of_prompt_is_read(node):
    turns = [("system", "loop"), ("user", "sum"), ("user", "soup"), ("assistant", "loop"), ("tool", "loop")]
    assert await node.chosen(Chat(tuple(itertools.starmap(Message, turns)))) == {"food": 1}
    assert await node.chosen(Chat((Message("system", "sum"),))) == {"math": 1}
    assert await node.chosen((*b"soup", 2**40)) == {"food": 1}
    assert await node.chosen("loop", "soup", "soup", experts=("code", "food")) == {"food": 1}
    assert await node.chosen("x " * 500 + "loop " * 9000 + "x " * 500 + "soup") == {"food": 1}


async def test_examples_are_embedded_once_until_they_change(node):
    await asyncio.gather(*(node.route("x") for _ in range(5)))
    assert (node.lookups, node.embedder.seen.count("soup")) == (1, 1)
    node.catalog.adapter_list.merge([replace(FOOD, examples=("loop", "loop"), version=1)])
    assert await node.chosen("loop") == {"food": 1}


async def test_without_a_sentence_model_patterns_still_route_and_the_rest_is_told_why(node):
    node.online = False
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"can't download .*`ringlet load NAME`.*`experts`: \[\]"):
            await node.route("soup")
    assert await node.chosen("def f", top_experts=2) == {"code": 1}
    assert node.lookups == 1
    node.catalog.model_list.merge([replace(SENTENCES, name="mine")])
    assert await node.chosen("soup") == {"food": 1}


async def test_a_pattern_that_never_ends_is_passed_over_while_the_loop_runs(node, caplog):
    slow, prompt = r"^(a|aa)+$", "a" * 80 + " soup"
    with pytest.raises(TimeoutError):
        regex.search(slow, prompt, timeout=0.01)
    node.catalog.adapter_list.merge([replace(CODE, patterns=(slow,), version=1)])
    routing, turns = asyncio.create_task(node.chosen(prompt)), 0
    while not caplog.text:
        turns += 1
        await asyncio.sleep(0)
    assert await routing == {"food": 1}
    assert turns > 100
    assert f"of code was passed over: it took over {patterns.SEARCH_SECONDS} s" in caplog.text


def test_scores_are_scikit_learns_ridge_regression_without_its_intercept():
    from sklearn.linear_model import Ridge  # sentence-transformers brings it

    *examples, (prompt,) = np.split(np.random.default_rng(0).normal(size=(20, 32)) / 6, [2, 7, 19])
    fit = Ridge(alpha=1).fit(np.concatenate(examples), np.eye(3).repeat([2, 5, 12], axis=0))
    expected = fit.predict([prompt])[0] - np.array([2, 5, 12]) / 19
    scores = Classifier(dict(zip("abc", examples, strict=True))).scores(prompt)
    assert scores == pytest.approx(dict(zip("abc", expected, strict=True)))


def test_a_score_lower_by_a_tenth_gets_an_e_th_of_the_weight():
    assert weigh((), {"a": 0.2, "b": 0.3, "c": 0}, 2) == pytest.approx({"b": 0.731, "a": 0.269}, abs=1e-3)


NAMES = st.sampled_from("abcdefgh")


@given(st.sets(NAMES), st.dictionaries(NAMES, st.floats(-1, 1)), st.integers(1, 9))
def test_weights_sum_to_one_and_follow_the_ranking(matched, scores, top):
    weights = weigh(matched, scores, top)
    names, values = list(weights), list(weights.values())
    assert len(names) == min(top, len({*matched, *scores}))
    assert sum(map(np.float32, values)) == bool(values)
    assert values == sorted(values, reverse=True) and all(values)
    assert set(names[: len(matched)]) <= matched
    passed_over = [value for name, value in scores.items() if name not in {*names, *matched}]
    assert all(scores[name] >= value for name in set(names) - matched for value in passed_over)
    assert weigh(matched, dict(reversed(scores.items())), top) == weights
