import json

import pytest
from tokenizers import pre_tokenizers

from tests.support.cluster import Cluster
from tests.support.models import END_OF_TURN, scripted_llama
from tests.support.sentences import tiny_encoder

# These take the places of bytes that UTF-8 never uses.
WORDS = {
    0xF5: '<tool_call>\n{"name": "weather", "arguments": {"city": "Os',
    0xF6: 'lo"}}\n</tool_call>\n<tool_call>\n{"name": "weather", "arguments": {"ci',
    0xF7: 'ty": "Lima"}}\n</tool_call>',
    0xF8: "<think>Greet",
    0xF9: " them.</think>",
}
# The prompt's last character chooses the script. Every token of a script is different.
SCRIPTS = [*">Hi 🦙龘!".encode(), END_OF_TURN], b"123451", [*b"$\xf5\xf6\xf7", END_OF_TURN], b"?\xf8\xf9H"
TEMPLATE = (
    "{% if tools %}<s>{{ tools | tojson }} Call one inside <tool_call></tool_call>.<eot>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<eot>{% endfor %}{% if add_generation_prompt %}<s>assistant"
    "{{ '$' if tools and messages[-1].role != 'tool' else '?' if enable_thinking else '>' }}{% endif %}"
)


def scripted_agent(folder):
    """Greets, after reasoning if it is told to. With tools, it first asks for the weather in two cities."""
    scripted_llama(folder, *SCRIPTS)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {
        spell(WORDS[n])[0][0] if n in WORDS else key: n for key, n in vocab.items()
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("models") / "encoder", max_length=64)


@pytest.fixture(scope="session")
def served(tiny, encoder, tmp_path_factory):
    """Two nodes that share `scripted`, the default, and `tiny`, and serve `encoder`. Gives the second."""
    folder = tmp_path_factory.mktemp("api")
    with Cluster(folder) as cluster:
        models = (scripted_agent(folder / "scripted"), tiny, encoder)
        flags = [flag for model in models for flag in ("--model", f"{model}:f32")]
        cluster.start("a", *flags, "--memory", "2G", "--alias", "claude-local=scripted")
        node = cluster.start("b", "--memory", "1800M", "--cors-origin", "https://chat.example", join="a")

        def shapes():
            found = [d for d in node.status()["deployments"] if d["model"] != "encoder"]
            return [(d["state"], [s["node"] for s in d["stages"]]) for d in found]

        node.wait(lambda: shapes() == [("ready", ["a", "b"])] * 2, "both models")
        yield node
