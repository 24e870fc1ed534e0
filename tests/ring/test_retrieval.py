"""Two nodes with the real MS MARCO cross-encoder, and tiny decoders that are split across both."""

import pytest
import torch

from tests.ring.test_release import post, wait_for_model, write_identity
from tests.support.cluster import Cluster
from tests.support.sentences import (
    MARCO,
    minilm_folder,
    reference_scores,
    reference_vectors,
    tiny_classifier,
    tiny_decoder_embedder,
    tiny_decoder_reranker,
)

QUERY = "How does a bee tell others where [SEP] the flowers are?"
DOCUMENTS = [
    "The tram to the harbour runs every ten minutes.",
    "A forager dances on the comb, and the angle of her dance points to the flowers.",
    "",
    "Les abeilles dansent 🐝 pour montrer les fleurs.",
    "Bees make honey from nectar, and keep it in wax cells. " * 80,  # beyond every context here
]
CONTEXT = 208  # a whole number of pages


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    tiny_decoder_embedder(folder / "embedder", max_length=CONTEXT)
    tiny_decoder_reranker(folder / "judge", max_length=CONTEXT)
    return folder


@pytest.fixture(scope="module")
def nodes(folder):
    minilm_folder(MARCO)
    offline = {"environment": {"HF_HUB_OFFLINE": "1"}}
    with Cluster(folder) as cluster:
        a = cluster.start("a", "--memory", "2G", **offline)
        b = cluster.start("b", "--memory", "2G", join="a", **offline)
        a.wait(lambda: len(a.alive()) == 2, "the second node")
        for model, stages in {MARCO: 1, folder / "embedder": 2, folder / "judge": 2}.items():
            post(a, "/cluster/load", {"model": f"{model}:f32"})
            wait_for_model(b, getattr(model, "name", model), stages)
        yield a, b


def scores(node, path="/v1/rerank", **fields):
    results = post(node, path, {"query": QUERY, "documents": DOCUMENTS} | fields)["results"]
    ranked = [result["relevance_score"] for result in results]
    assert ranked == sorted(ranked, reverse=True)
    return torch.tensor([result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])])


def vectors(node, **fields):
    reply = node.openai.embeddings.create(model="", input=DOCUMENTS, extra_body=fields)
    return torch.tensor([item.embedding for item in reply.data])


def test_ms_marcos_scores_are_sentence_transformers_from_both_nodes(nodes):
    expected = reference_scores(minilm_folder(MARCO), QUERY, DOCUMENTS)
    for node, path in zip(nodes, ("/v1/rerank", "/rerank"), strict=True):
        torch.testing.assert_close(scores(node, path, model=MARCO), expected, atol=1e-4, rtol=0)


def test_the_fields_of_jinas_and_coheres_clients(nodes):
    documents = [{"text": text, "title": "unread"} for text in DOCUMENTS[:2]]
    body = {"query": QUERY, "documents": documents, "top_n": 1, "return_documents": True}
    reply = post(nodes[1], "/v2/rerank", body)
    (best,) = reply["results"]
    assert (reply["model"], best["index"], best["document"]) == (MARCO, 1, {"text": DOCUMENTS[1]})
    body = {"query": "bee", "documents": ["a b c d"] * 3, "top_n": 9, "max_tokens_per_doc": 2}
    reply = post(nodes[1], "/v1/rerank", body)
    assert ([result["index"] for result in reply["results"]], reply["usage"]["total_tokens"]) == (
        [0, 1, 2],
        18,
    )
    assert post(nodes[1], "/v1/rerank", {"query": QUERY, "documents": []})["results"] == []


def test_a_split_decoder_reranks_alike_with_and_without_the_prefix_cache(nodes, folder):
    first, second = (scores(node, model="judge") for node in nodes)
    torch.testing.assert_close(first, reference_scores(folder / "judge", QUERY, DOCUMENTS), atol=1e-5, rtol=0)
    assert first.equal(second)
    assert nodes[1].metrics()["cached_tokens_total"] > 0


def test_a_split_decoder_embeds_up_to_its_whole_context_and_with_a_prompt(nodes, folder):
    for node, name in zip(nodes, (None, "query"), strict=True):
        expected = reference_vectors(folder / "embedder", DOCUMENTS, prompt_name=name)
        found = vectors(node, truncate_prompt_tokens=-1, prompt_name=name)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_truncation_to_fewer_tokens_than_the_context_and_in_ollamas_dialect(nodes, folder):
    node = nodes[0]
    expected = reference_vectors(folder / "embedder", [text[:10] for text in DOCUMENTS])
    torch.testing.assert_close(vectors(node, truncate_prompt_tokens=12), expected, atol=1e-5, rtol=0)
    body = {"model": "embedder", "input": DOCUMENTS[-1]}
    assert post(node, "/api/embed", body)["prompt_eval_count"] == CONTEXT
    assert node.call("/api/embed", body | {"truncate": False})[0] == 400


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/v1/rerank", {"model": "embedder"}, "serves /v1/embeddings"),
        ("/v1/embeddings", {"model": MARCO}, "serves /v1/rerank"),
        ("/v1/completions", {"model": "judge"}, "serves /v1/rerank"),
        ("/v1/completions", {"model": "embedder"}, "serves /v1/embeddings"),
        ("/v1/embeddings", {"input": DOCUMENTS}, "`truncate_prompt_tokens: -1`"),
        ("/v1/embeddings", {"prompt_name": "question"}, "It has: "),
        ("/v1/rerank", {"truncation": False}, "`documents[4]`"),
        ("/v1/rerank", {"documents": [{"title": "Bees"}]}, "text"),
        ("/v1/rerank", {"documents": ["a"] * 2049}, "2048"),
        ("/v1/rerank", {"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_refusal_says_what_would_work(nodes, path, fields, words):
    bodies = {
        "/v1/rerank": {"query": QUERY, "documents": DOCUMENTS},
        "/v1/embeddings": {"input": "a"},
        "/v1/completions": {"prompt": "a"},
    }
    status, reply = nodes[1].call(path, bodies[path] | fields)
    assert status == 400 and words in reply["error"]["message"], reply
    assert path != "/v1/rerank" or reply["detail"] == reply["error"]["message"]


@pytest.mark.parametrize("coordinator", ["old", "new"])
def test_a_node_of_the_last_release_never_runs_them(cluster, release, folder, tmp_path, coordinator):
    models = [
        folder / "judge",
        tiny_classifier(tmp_path / "cross", max_length=CONTEXT),
        folder / "embedder",
    ]
    for name in ("old", "new"):
        write_identity(tmp_path / name, ("1" if name == coordinator else "2") * 16)
    old = cluster.start("old", "--memory", "3G", prefix=release.prefix)
    new = cluster.start("new", "--memory", "1G", join="old")
    new.wait(lambda: len(new.alive()) == 2, "the older node")
    for model in models:
        post(new, "/cluster/load", {"model": f"{model}:f32"})
    for model in models:
        assert [stage["node"] for stage in wait_for_model(new, model.name, 1)["stages"]] == ["new"]
        assert old.call("/v1/embeddings", {"model": model.name, "input": "a"})[0] == 503
    for model in models[:2]:
        expected = reference_scores(model, QUERY, DOCUMENTS)
        torch.testing.assert_close(scores(new, model=model.name), expected, atol=1e-5, rtol=0)
