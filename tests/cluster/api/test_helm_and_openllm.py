"""The two small dialects, on a real two-node cluster."""

import contextlib
import json

import pytest
import torch

from tests.support.dialects import objects
from tests.support.models import greedy, reference, text_of


def post(node, path, **body):
    with contextlib.closing(node.connect()) as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        text = response.read().decode()
        assert response.status == 200, text
        return text


def call(node, path, **body):
    return json.loads(post(node, path, **body))


def test_helm_generates_and_cuts_at_stop_sequences(served):
    assert len(call(served, "/process", prompt="1")["tokens"]) == 50
    for options, text in (({"prompt": "1", "stop_sequences": ["45"]}, "23"), ({"prompt": "龘"}, "!")):
        reply = call(served, "/process", temperature=1e-7, top_k_per_token=3, **options)
        assert reply["text"] == "".join(token["text"] for token in reply["tokens"]) == text
        assert len(reply["tokens"][0]["top_logprob"]) == 3 and reply["request_time"] > 0


def test_helms_perplexity_is_transformers(served, tiny):
    tokens = torch.tensor([list(b"Once upon a time")])
    reply = call(
        served, "/process", model="tiny", prompt="Once upon a time", echo_prompt=True, max_new_tokens=0
    )
    assert reply["logprob"] == pytest.approx(
        -15 * reference(tiny)(tokens, labels=tokens).loss.item(), abs=1e-3
    )
    assert reply["text"] == "".join(token["text"] for token in reply["tokens"]) == "Once upon a time"


def test_helms_further_samples(served):
    reply = call(
        served, "/process", model="tiny", prompt="a", num_return_sequences=3, seed=1, max_new_tokens=9
    )
    texts = [sample["text"] for sample in reply["samples"]]
    assert texts[0] == reply["text"] and len(set(texts)) == 3


def test_helm_tokenizes_and_decodes(served):
    tokens = call(served, "/tokenize", text="é" * 3000)["tokens"]
    assert bytes(tokens).decode() == call(served, "/decode", tokens=tokens)["text"] == "é" * 3000
    assert call(served, "/tokenize", text="abc", truncation=True, max_length=2)["tokens"] == list(b"ab")
    assert call(served, "/tokenize", text="")["tokens"] == []
    assert served.call("/decode", {"tokens": [9999]})[1]["error"]["param"] == "tokens"


@pytest.mark.parametrize("stream", [False, True])
def test_openllms_older_form_is_plain_text(served, stream):
    settings = {"temperature": 0, "n": 2, "logprobs": 1, "max_tokens": 6}
    assert post(served, "/v1/generate", prompt="1", stream=stream, sampling_params=settings) == "234512"


def test_openllms_outputs_and_their_deltas(served, tiny):
    config = {"max_new_tokens": 8, "temperature": 0, "n": 2, "logprobs": 2, "ignore_eos": True}
    body = {"model": "tiny", "prompt": "Once", "adapter_name": None, "llm_config": config}
    whole = call(served, "/v1/generate", **body)
    expected = greedy(reference(tiny), list(b"Once"), 8)
    assert (whole["prompt"], whole["prompt_token_ids"], whole["finished"]) == ("Once", list(b"Once"), True)
    chunks = objects(post(served, "/v1/generate_stream", **body))
    assert [chunk["finished"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    for index, output in enumerate(whole["outputs"]):
        assert (output["token_ids"], output["text"], output["finish_reason"]) == (
            expected,
            text_of(expected),
            "length",
        )
        total = sum(ranks[str(token)] for token, ranks in zip(expected, output["logprobs"], strict=True))
        deltas = [delta for chunk in chunks for delta in chunk["outputs"] if delta["index"] == index]
        assert "".join(delta["text"] for delta in deltas) == output["text"]
        assert [deltas[-1]["cumulative_logprob"], output["cumulative_logprob"]] == pytest.approx(
            [total] * 2, abs=1e-4
        )
