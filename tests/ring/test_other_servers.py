"""The habits of vLLM and llama-server, on two nodes, through the official clients where there are any."""

import json
import re
from urllib.request import urlopen

import anthropic
import ollama
import openai
import pytest
import torch

from tests.support.cluster import Cluster
from tests.support.dialects import CITY, USER
from tests.support.models import END, END_OF_TURN, START, greedy, reference, scripted_llama

# These take the places of bytes that UTF-8 never uses.
FIM = {0xF5: "<|fim_prefix|>", 0xF6: "<|fim_suffix|>", 0xF7: "<|fim_middle|>", 0xF8: "<|file_sep|>"}
BAD_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
WORDS = {**FIM, 0xF9: BAD_CALL[:12], 0xFA: BAD_CALL[12:]}
# The prompt's last token chooses the script.
SCRIPTS = b"\xf7ab\n\tc\xf8", [*b"!Hiy", END], [*b">So\xf9\xfa", END_OF_TURN], b"123451"


def scripted_coder(folder):
    scripted_llama(folder, *SCRIPTS)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    spelled = {n: word.replace(" ", "Ġ").replace("\n", "Ċ") for n, word in WORDS.items()}
    tokenizer["model"]["vocab"] = {spelled.get(n, key): n for key, n in tokenizer["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def node(tiny, tmp_path_factory):
    """The node that is not the head. `coder` is the default model."""
    folder = tmp_path_factory.mktemp("habits")
    with Cluster(folder) as cluster:
        models = ("--model", f"{scripted_coder(folder / 'coder')}:f32", "--model", f"{tiny}:f32")
        cluster.start("a", *models, "--memory", "2G")
        node = cluster.start("b", "--memory", "1800M", join="a")

        def shapes():
            return [(d["state"], [s["node"] for s in d["stages"]]) for d in node.status()["deployments"]]

        node.wait(lambda: shapes() == [("ready", ["a", "b"])] * 2, "both models")
        yield node


def complete(node, prompt, model="", max_tokens=20, stop=None, **more):
    return node.openai.completions.create(
        model=model, prompt=prompt, temperature=0, max_tokens=max_tokens, stop=stop, extra_body=more
    )


def test_suffix_fills_in_the_middle_for_openais_and_ollamas_clients(node, tiny):
    reply = complete(node, "x", suffix="</s>")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("ab\n\tc", "stop")
    assert reply.usage.prompt_tokens == 3 + len("x</s>")
    chunks = ollama.Client(node.url).generate("coder", "x", "y", options={"temperature": 0}, stream=True)
    assert "".join(chunk.response for chunk in chunks) == "ab\n\tc"
    with pytest.raises(openai.BadRequestError, match="fill in the middle"):
        complete(node, "x", tiny.name, suffix="y")


# The fields that llama.vscode sends
CURSOR = {"id_slot": 0, "input_prefix": "x\n", "input_suffix": "y", "prompt": "  z", "cache_prompt": True}
CURSOR["input_extra"] = [{"filename": "a.py", "text": "import os\n" * 8, "time": 1}]
TYPING = CURSOR | {"n_predict": 128, "top_k": 40, "top_p": 0.99, "samplers": ["top_k", "top_p", "infill"]}
TYPING |= {"stream": False, "t_max_prompt_ms": 500, "t_max_predict_ms": 500_000}


def test_infill_answers_an_editor(node):
    warming = CURSOR | {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": []}
    status, warmed = node.call("/infill", warming | {"t_max_predict_ms": 1})
    assert (status, warmed["content"]) == (200, "")
    _, replies = node.call("/infill", TYPING | {"n_cmpl": 3})
    assert [(r["index"], r["content"], r["stop_type"]) for r in replies] == [
        (n, "ab\n\tc", "eos") for n in range(3)
    ]
    first = replies[0]
    assert first["tokens_cached"] >= 80
    assert first["timings"]["prompt_n"] == first["tokens_evaluated"] - first["tokens_cached"]
    assert (first["generation_settings"]["n_ctx"], first["truncated"]) == (4096, False)
    _, cut = node.call("/infill", TYPING | {"n_indent": 2, "input_extra": [{"text": "x" * 5000}]})
    assert (cut["content"], cut["stop_type"], cut["truncated"]) == ("ab\n\t", "limit", True)


def test_completion_streams_as_llama_server_does(node):
    body = {"prompt": "1", "stream": True, "n_predict": 9, "stop": ["5"], "temperature": 0}
    with urlopen(f"{node.url}/completion", json.dumps(body).encode()) as response:
        *chunks, last = [json.loads(line[6:]) for line in response if line.startswith(b"data: ")]
    assert "".join(chunk["content"] for chunk in chunks if not chunk["stop"]) == "234"
    assert (last["stop"], last["content"], last["stop_type"], last["stopping_word"]) == (
        True,
        "",
        "word",
        "5",
    )


def test_props_gives_the_context_and_the_template(node, tiny):
    _, props = node.call("/props")
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert "add_generation_prompt" in props["chat_template"]
    assert node.call(f"/props?model={tiny.name}")[1]["default_generation_settings"]["n_ctx"] == 512
    assert node.call("/props?model=absent")[0] == 404


def test_tokenize_and_detokenize_take_each_servers_names(node):
    def tokenized(**body):
        return node.call("/tokenize", body)[1]

    tokens = [START, *"aé".encode()]
    for name in ("text", "content", "prompt"):
        reply = tokenized(**{name: "<s>aé"})
        assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (tokens, 4, 4096)
    assert tokenized(content="<s>", parse_special=False)["tokens"] == list(b"<s>")
    pieces = [piece["piece"] for piece in tokenized(content="<s>aé", with_pieces=True)["tokens"]]
    assert pieces == ["<s>", "a", [0xC3], [0xA9]]
    assert tokenized(prompt="a b", return_token_strs=True)["token_strs"] == ["a", "Ġ", "b"]
    assert "`content` or `prompt`" in tokenized()["error"]["message"]
    assert node.call("/detokenize", {"tokens": tokens})[1] == {"content": "<s>aé", "prompt": "<s>aé"}
    assert node.call("/detokenize", {"tokens": [9999]})[0] == 400


def test_a_stop_token_ends_the_answer_once_it_is_long_enough(node):
    assert complete(node, "1", stop_token_ids=[ord("4")], ignore_eos=True).choices[0].text == "23"
    assert complete(node, "!", min_tokens=3).choices[0].text == "Hiy"
    assert complete(node, "!", min_tokens=4).usage.completion_tokens > 4
    # The prompt repeats, so that the stop string comes among draft tokens.
    assert complete(node, "1234512345" * 3, stop="3", min_tokens=7).choices[0].text == "1234512"
    for wrong in ({"min_tokens": 21}, {"stop_token_ids": [9999]}):
        with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
            complete(node, "1", **wrong)


def test_min_tokens_gives_the_tokens_of_transformers(node, tiny):
    model = reference(tiny)
    prompt = list(b"Once upon Once upon Once")
    stop = greedy(model, prompt, 3)[-1]
    ends = [stop, END]
    expected = model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=20, min_new_tokens=12, eos_token_id=ends
    )[0, len(prompt) :].tolist()
    config = {"temperature": 0, "max_new_tokens": 20, "min_new_tokens": 12, "stop_token_ids": [stop]}
    _, reply = node.call(
        "/v1/generate", {"model": tiny.name, "prompt_token_ids": prompt, "llm_config": config}
    )
    assert reply["outputs"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-c]{4}"}}, r"\d{3}-[a-c]{4}"),
        ({"structured_outputs": {"choice": ["red", "🦙"]}, "min_tokens": 9}, "red|🦙"),
        ({"structured_outputs": {"json": json.dumps(CITY)}}, r'\{\s*"city"\s*:\s*"(Oslo|Lima)"\s*\}'),
        ({"guided_regex": "a{1,12}", "min_tokens": 12}, "a{12}"),
        ({"guided_choice": ["x"]}, "x"),
        ({"grammar": 'root ::= "(" [0-9]{2} ")"'}, r"\(\d\d\)"),
    ],
)
def test_an_answer_follows_its_constraint(node, tiny, fields, pattern):
    for seed in range(3):
        reply = node.openai.chat.completions.create(
            model=tiny.name, messages=[USER], seed=seed, extra_body=fields
        )
        assert re.fullmatch(pattern, reply.choices[0].message.content)
        assert reply.choices[0].finish_reason == "stop"


def test_a_constraint_holds_against_draft_tokens(node):
    reply = complete(node, "1234512345" * 3, max_tokens=30, guided_regex="(12345){2}1299")
    assert reply.choices[0].text == "12345123451299"


@pytest.mark.parametrize("strict", [False, True])
def test_strict_corrects_a_call_that_the_model_chooses_in_each_dialect(node, strict):
    tool = {"name": "weather", "strict": strict}
    common = {"model": "coder", "extra_body": {"temperature": 0}}
    function = {**tool, "parameters": CITY}
    chat = node.openai.chat.completions.create(
        messages=[USER],
        tools=[{"type": "function", "function": function}],
        parallel_tool_calls=False,
        **common,
    ).choices[0]
    response = node.openai.responses.create(
        input="hi", tools=[{"type": "function", **function}], parallel_tool_calls=False, **common
    )
    message = anthropic.Anthropic(base_url=node.url, api_key="unused").messages.create(
        messages=[USER],
        max_tokens=300,
        tools=[{**tool, "input_schema": CITY}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        **common,
    )
    assert chat.message.content == response.output_text == message.content[0].text == "So"
    arguments = [chat.message.tool_calls[0].function.arguments, response.output[1].arguments]
    for each in (*map(json.loads, arguments), message.content[1].input):
        assert each["city"] in (("Oslo", "Lima") if strict else ("Rome",))
