"""The newer native families on real daemons: split, through the prefix cache, and after a node is killed."""

import pytest

from tests.support.families import family_model
from tests.support.gguf_layouts import has_own_writer, write_family_gguf
from tests.support.ggufs import write_gguf
from tests.support.models import greedy, reference, text_of

PROMPT = (
    "A ring passes each frame on, and a ring passes each frame on again. "  # drafts come from its repeats
)
TOKENS = 24
STAGES = {
    "ministral3": 2,
    "glm4_moe": 2,
    "glm4_moe_lite": 2,
    "deepseek_v3": 2,
    "gpt_oss": 2,
    "gemma4 moe": 2,
    "gemma4": 2,
    "qwen3_5_moe": 2,
    "qwen3_next": 2,
}


def as_gguf(family, folder):
    write = write_family_gguf if has_own_writer(family) else write_gguf
    return write(folder, folder.with_name(f"{folder.name}.gguf"))


@pytest.mark.parametrize("source", [lambda family, folder: folder, as_gguf], ids=["safetensors", "gguf"])
def test_each_gives_transformers_text_with_a_cache_hit_and_on_the_survivor(cluster, tmp_path, source):
    folders = {family: family_model(tmp_path / family.replace(" ", "-"), family) for family in STAGES}
    flags = [flag for each in folders.items() for flag in ("--model", f"{source(*each)}:f32")]
    a = cluster.start("a", *flags)
    b = cluster.start("b", join="a")
    wanted = {(folders[family].name, "ready", stages) for family, stages in STAGES.items()}

    def deployed():
        return {(each["model"], each["state"], len(each["stages"])) for each in a.status()["deployments"]}

    a.wait(lambda: deployed() == wanted, "every model on as many stages as it can have")
    expected = {
        folder.name: text_of(greedy(reference(folder), list(PROMPT.encode()), TOKENS))
        for folder in folders.values()
    }
    for model, text in expected.items():
        first, second = (node.complete(PROMPT, TOKENS, model=model) for node in (a, b))
        assert first.choices[0].text == second.choices[0].text == text
        assert second.usage.prompt_tokens_details.cached_tokens == 64

    b.process.kill()
    assert {model: a.complete(PROMPT, TOKENS, model=model).choices[0].text for model in expected} == expected
