"""Ends of turn, BOS, stop strings and sampling defaults, as a model's authors meant them."""

import json
import pickle
import re
import subprocess
import sys

import pytest
import tokenizers
from llguidance import LLMatcher
from transformers import AutoTokenizer, GenerationConfig

from cluster.entry.prompts import prepare, tokenize
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.events import Text
from cluster.protocol.request import Chat, Options, Request
from cluster.text.sampling import with_defaults
from cluster.text.style import style_of
from tests.support.chats import QUESTION, TEMPLATES, asking, events_of, joined, language_in, language_of
from tests.support.models import END, END_OF_TURN, START, TEMPLATE, write_tokenizer

CHAT = Chat((QUESTION,))


def prepared(language, prompt, **request):
    return prepare(Request((prompt,), **request), language, 10**6, True)[0]


def model_with(folder, replacement="", **files):
    write_tokenizer(folder)
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return language_of(folder, replacement=replacement)


@pytest.mark.parametrize(
    ("stop", "reply", "text", "found"),
    [
        ("<s>", "ab<s>cd", "ab", "<s>"),
        ("<s>", b"ab<s>cd", "ab", "<s>"),  # spelled out
        ("\n<s>user", "ab\n<s>user: cd", "ab", "\n<s>user"),
        ("<s>user", "ab<s>used<s>", "abused", None),  # as ever, the token has no text
        ("s>", "ab<s>cd", "abcd", None),
    ],
)
@pytest.mark.parametrize("prompt", ["a", asking().prompts[0]], ids=["completion", "chat with tools"])
def test_a_stop_string_may_hold_a_special_token(speaking, prompt, stop, reply, text, found):
    events = events_of(speaking("hermes"), Request((prompt,), stop=(stop,), logprobs=0), reply, "length")
    assert (joined(events), events[-1].stop_string) == ([text], found)
    assert events[-1].reason == ("stop" if found else "length")
    if found:
        pieces = [piece.data for event in events if isinstance(event, Text) for piece in event.pieces]
        assert b"".join(pieces) == text.encode()


def test_a_special_token_in_a_stop_string_stays_out_of_reasoning_and_arguments(speaking):
    reply = '<think>a<s>b</think><tool_call>{"name": "clock", "arguments": {"c": "<s>"}}</tool_call>'
    events = events_of(speaking("hermes"), asking(stop=("<s>",)), reply)
    assert joined(events) == [("think", "ab"), ("clock", '{"c": ""}')]


def test_a_chat_ends_at_the_templates_end_of_turn_though_no_file_names_it(tmp_path):
    language = model_with(tmp_path, config={"eos_token_id": END})
    assert prepared(language, CHAT).stop_tokens == (END, END_OF_TURN)
    assert prepared(language, "<s>user: Rain?<eot><s>assistant>").stop_tokens == (END, END_OF_TURN)
    assert prepared(language, "Once").stop_tokens == (END,)  # as in transformers

    number = prepared(language, CHAT, schema={"type": "integer"})
    matcher = LLMatcher(language.tokenizer.for_grammars, number.grammar)
    assert matcher.consume_token(ord("1"))
    assert matcher.compute_logit_bias()[END_OF_TURN]
    assert END_OF_TURN in number.stop_tokens


@pytest.mark.parametrize("ending", ["<eot></s>", "\n\nUser:", "<|end|><|channel|>"])
def test_no_end_of_turn_is_guessed_beside_a_named_one_in_plain_text_or_for_gpt_oss(tmp_path, ending):
    language = language_in(tmp_path, TEMPLATE.replace("<eot>", ending))
    chat = prepared(language, CHAT)
    assert (chat.stop_tokens, chat.stops.strings) == (language.tokenizer.stop_tokens, ())


def test_an_end_of_turn_that_is_no_token_ends_the_text(tmp_path):
    language = model_with(tmp_path, TEMPLATE.replace("<eot>", "<|im_end|>\n"))
    events = events_of(language, Request((CHAT,)), "Yes.<|im_end|>\nMore", "length")
    assert (joined(events), events[-1].reason, events[-1].stop_string) == (["Yes."], "stop", None)


def test_an_end_of_text_may_be_named_in_text_config(tmp_path):
    language = model_with(tmp_path, config={"text_config": {"eos_token_id": [7, 9]}})
    assert prepared(language, "a").stop_tokens == (7, 9, END)


def with_bos(folder, in_tokenizer, in_config):
    write_tokenizer(folder)
    if in_tokenizer:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", START)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_bos_token": in_config}))
    return language_of(folder)


@pytest.mark.parametrize("in_config", [True, False])
@pytest.mark.parametrize("in_tokenizer", [True, False])
def test_bos_is_added_as_transformers_adds_it(tmp_path, in_tokenizer, in_config):
    language = with_bos(tmp_path, in_tokenizer, in_config)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for asked in (None, True, False):
        expected = theirs.encode("ab", add_special_tokens=asked is not False)
        assert list(prepared(language, "ab", add_special_tokens=asked).tokens) == expected


@pytest.mark.parametrize("asked", [None, True, False])
def test_a_prompt_that_spells_its_bos_has_one(tmp_path, asked):
    language = with_bos(tmp_path, True, True)
    assert prepared(language, "<s>a", add_special_tokens=asked).tokens == (START, 97)
    assert prepared(language, CHAT, add_special_tokens=asked).tokens[:2] == (START, ord("u"))
    assert prepared(language, (START, START), add_special_tokens=asked).tokens == (START, START)
    assert tokenize("<s>a", language) == (START, 97)


def test_a_chat_gets_a_bos_only_if_it_asks(tmp_path):
    with_bos(tmp_path, True, True)
    language = language_of(tmp_path, replacement="{{ messages[0].content }}")
    assert prepared(language, CHAT).tokens == tuple(b"Rain?")
    assert prepared(language, CHAT, add_special_tokens=True).tokens == (START, *b"Rain?")


def test_sampling_defaults_are_those_that_transformers_saves(tmp_path):
    chosen = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.05}
    GenerationConfig(do_sample=True, max_new_tokens=9, **chosen).save_pretrained(tmp_path)
    assert model_with(tmp_path).sampling == Options(**chosen)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "seed": 3, "top_p": None}, {}),
        ({"top_k": 1}, {"top_k": 1}),
        ({"top_k": 40.0, "temperature": 1}, {"top_k": 40, "temperature": 1.0}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0.0}),
    ],
)
def test_sampling_defaults_as_people_write_them(tmp_path, caplog, settings, expected):
    assert repr(model_with(tmp_path, generation_config=settings).sampling) == repr(Options(**expected))
    assert not caplog.text


@pytest.mark.parametrize("value", [-5, 1.5, 2**40, float("nan"), float("inf"), True, "1", [1]])
def test_a_default_out_of_range_is_a_warning_and_the_others_hold(tmp_path, caplog, value):
    assert model_with(tmp_path, generation_config={"top_k": value, "top_p": 0.5}).sampling == Options(
        top_p=0.5
    )
    assert "has the default top_k" in caplog.text


def test_a_models_defaults_apply_together_and_before_the_dialects():
    model = Options(temperature=0.6, top_k=1)
    dialect = Options(temperature=0.8, top_p=0.9)
    bare = with_defaults(Options(seed=1, max_tokens=2), model, dialect)
    assert bare == Options(temperature=0.6, top_k=1, top_p=0.9, seed=1, max_tokens=2)
    assert with_defaults(Options(min_p=0), model, dialect) == Options(temperature=0.8, top_p=0.9, min_p=0)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}", "Go's language"),
        ("{{- range .Messages }}{{ .Content }}{{ end }}", "Go's language"),
        ("chatml", "doesn't write the user's message"),
        ("{% if %}", "is broken"),
        ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "is broken"),
        ("{{ raise_exception('never') }}", "never"),
    ],
    ids=range(6),
)
def test_a_replacement_that_is_no_chat_template_is_set_aside_with_the_cause(tmp_path, template, cause):
    assert re.search(cause, model_with(tmp_path, template).replacement_fault)


def test_a_model_whose_own_template_is_broken_still_completes(tmp_path):
    language = language_in(tmp_path, "{% if %}")
    assert prepared(language, "a").tokens == (97,)
    with pytest.raises(InvalidRequest, match="is broken"):
        prepared(language, CHAT)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_language_and_its_prompts_cross_to_another_process(speaking, name):
    language = speaking(name)
    request = asking(tool_choice="required", stop=("<s>",))
    expected = prepare(request, language, 10**6, True)
    copy = pickle.loads(pickle.dumps(language))
    assert copy.style == language.style
    assert pickle.loads(pickle.dumps(prepare(request, copy, 10**6, True))) == expected


def test_preparing_a_prompt_needs_no_torch():
    code = "import sys, cluster.entry.prompts; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_template_that_runs_out_of_memory_is_not_taken_for_one_that_refuses(tmp_path):
    template = language_in(tmp_path, TEMPLATE).template
    template.source = "{{ messages[0].content * 2 ** 58 }}"
    with pytest.raises(MemoryError):
        style_of(template)
