import json

import pytest
from transformers import AutoTokenizer

from cluster.config.options import settings_from
from cluster.models.folder import Folder
from cluster.protocol.errors import SetupError
from cluster.text.template import ChatTemplate
from tests.support.models import TEMPLATE, write_tokenizer


def read(path, data):
    path.write_bytes(data)
    return settings_from({"model": "m", "chat_template": path}).chat_template


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
        ("tokenizer_config.json", json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}, indent=2)),
        ("no-suffix", json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]})),
        ("value.json", json.dumps(TEMPLATE)),
    ],
)
def test_the_template_is_found_in_any_file_that_holds_one(tmp_path, name, text, encoding):
    assert read(tmp_path / name, text.encode(encoding)) == TEMPLATE


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "f"}}]])
def test_named_templates_are_chosen_as_transformers_does(tmp_path, tools):
    named = {"default": f"\n{TEMPLATE}\n  ", "tool_use": "  {{ tools | length }} tools\n" + TEMPLATE + ".\n"}
    write_tokenizer(tmp_path)
    settings = {"chat_template": [{"name": name, "template": text} for name, text in named.items()]}
    template = read(tmp_path / "tokenizer_config.json", json.dumps(settings).encode())
    messages = [{"role": "user", "content": "Hi"}]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(Folder(tmp_path), template).render(messages, {"tools": tools}) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"bos_token": "<s>"}', "no .chat_template. in it.*chat_template.jinja"),
        (b'{"chat_template": "{{ x }}",}', "not valid JSON.*line 1"),
        (b'{"chat_template": [{"name": "rag", "template": "x"}]}', "named .default."),
        (b'```json\n{"chat_template": "{{ x }}"}\n```', "not valid JSON.*line 1"),
        (b'// exported\n{"chat_template": "{{ x }}"}', "not valid JSON.*line 1"),
        (b'{"chat_template": " "}', "must hold 1 to"),
        (b'{"chat_template": "{{ x }}\\ud83e"}', "half of a character"),
        ("{{ é }}".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_file_with_no_template_says_why(tmp_path, data, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path / "template.json", data)
