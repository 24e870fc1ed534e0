"""Images on real daemons."""

import anthropic
import ollama
import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from engines.vision.sizes import DECODING_BYTES
from tests.support.cluster import patched, ringlet
from tests.support.hub import REPO, Hub
from tests.support.mmproj import write_decoder, write_mmproj
from tests.support.models import hub_folder, text_of
from tests.support.other_programs import ollama_model
from tests.support.vision import (
    Reference,
    base64_of,
    data_url,
    file_of,
    openai_message,
    picture,
    seeing_model,
)

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 6


def sign(word, colour):
    """A wide image, which makes five tiles. A square one would make seventeen."""
    image = Image.new("RGB", (256, 64), colour)
    ImageDraw.Draw(image).text((40, 4), word, fill="white", font_size=48)
    return image


def smol_vlms_answers(folder, images, questions):
    """Returns transformers' answer to the first question about one image, and to the second about two."""
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    features = []  # the first image's are computed once
    answers = []
    for count, question in enumerate(questions, 1):
        content = [*[{"type": "image"}] * count, {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(text=text, images=images[:count], return_tensors="pt")
        ids = inputs["input_ids"]
        with torch.inference_mode():
            features += model.model.get_image_features(inputs["pixel_values"][:, -5:]).pooler_output
            embeddings = model.get_input_embeddings()(ids)
            embeddings[ids == model.config.image_token_id] = torch.cat(features)
            output = model.generate(inputs_embeds=embeddings, do_sample=False, max_new_tokens=TOKENS)
        answers.append(processor.decode(output[0], skip_special_tokens=True))
    return answers


def through_each_client(node, images, question):
    chat = node.openai.with_options(timeout=1500).chat.completions.create(
        model="", messages=[openai_message(*images, question)], max_tokens=TOKENS, temperature=0
    )
    content = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in images]
    response = node.openai.responses.create(
        model="",
        input=[{"role": "user", "content": [*content, {"type": "input_text", "text": question}]}],
        max_output_tokens=TOKENS,
        temperature=0,
    )
    sources = [{"type": "base64", "media_type": "image/png", "data": base64_of(image)} for image in images]
    blocks = [
        *({"type": "image", "source": source} for source in sources),
        {"type": "text", "text": question},
    ]
    message = anthropic.Anthropic(base_url=node.url, api_key="placeholder", max_retries=0).messages.create(
        model=SMOL_VLM,
        messages=[{"role": "user", "content": blocks}],
        max_tokens=TOKENS,
        extra_body={"temperature": 0},
    )
    reply = ollama.Client(node.url).chat(
        SMOL_VLM,
        [{"role": "user", "content": question, "images": [file_of(image) for image in images]}],
        options={"temperature": 0, "num_predict": TOKENS},
    )
    return [
        chat.choices[0].message.content,
        response.output_text,
        message.content[0].text,
        reply.message.content,
    ]


@pytest.mark.timeout(1800)  # twenty tiles at f32, on a share of a slow core
def test_smol_vlm_gives_transformers_text_for_one_image_and_for_two_through_each_client(cluster):
    folder = hub_folder(SMOL_VLM)
    images = [sign("STOP", "red"), sign("EXIT", "green")]
    questions = ["What does it say?", "What does the second sign say?"]
    _, b = cluster.ring(f"{SMOL_VLM}:f32", 2, "--context", 1024)
    one, two = smol_vlms_answers(folder, images, questions)
    assert "stop" in one.lower()
    assert through_each_client(b, images[:1], questions[0]) == [one] * 4
    assert through_each_client(b, images, questions[1]) == [two] * 4
    assert "vision" in ollama.Client(b.url).show(SMOL_VLM).capabilities


def ask(node, parts, count, **options):
    return node.openai.chat.completions.create(
        model="",
        messages=[openai_message(*parts)],
        max_tokens=count,
        temperature=0,
        extra_body={"ignore_eos": True},
        **options,
    )


def used_bytes(node):
    return sum(device["memory_used"] for each in node.status()["nodes"] for device in each["devices"])


def test_an_answer_about_images_survives_the_loss_of_its_head(cluster, tmp_path):
    folder = seeing_model(tmp_path / "seer", "qwen3_vl")
    hub = cluster.enter_context(Hub(folder))
    cluster.ring(f"{REPO}:f32", 2, environment=hub.environment(tmp_path / "hub") | patched("leisure"))
    head, entry = (cluster[stage["node"]] for stage in cluster["a"].deployment()["stages"])
    parts = [picture(90, 37, 1), "and", picture(30, 71, 2), "Which?"]
    expected, _ = Reference("qwen3_vl", folder).greedy(parts, 20)

    ask(entry, ["Text alone loads no encoder."], 2)
    assert not list(tmp_path.glob("*/cache/**/encoder-1.safetensors"))
    before = used_bytes(head)
    with pytest.raises(openai.BadRequestError, match="image 2 of the request is not a PNG"):
        ask(entry, [parts[0], b"junk"], 2)
    assert {choice.message.content for choice in ask(entry, parts, 20, n=2).choices} == {text_of(expected)}
    assert used_bytes(head) == before > DECODING_BYTES  # the plan had room for it
    assert len(list(tmp_path.glob("*/cache/**/encoder-1.safetensors"))) == 1

    whole = ask(entry, parts, 800).choices[0].message.content
    pieces = []
    for chunk in ask(entry, parts, 800, stream=True):
        pieces.append(chunk.choices[0].delta.content or "")
        if len(pieces) == 3:
            head.process.kill()
    assert "".join(pieces) == whole
    assert "Loading the image encoder" in entry.log


def test_without_room_for_the_encoder_text_is_served_and_an_image_is_refused(cluster, tmp_path):
    folder = seeing_model(tmp_path / "seer", "idefics3")
    (node,) = cluster.ring(f"{folder}:f32", 1, "--memory", "40M")
    for _ in range(2):
        with pytest.raises(
            openai.InternalServerError, match=r"image encoder of seer .* over the budget of cpu"
        ):
            ask(node, [picture(8, 8)], 2)
        assert ask(node, ["Hello"], 2).usage.completion_tokens == 2


def test_the_first_image_brings_in_a_node_that_text_was_faster_without(cluster, tmp_path):
    folder = seeing_model(tmp_path / "seer", "idefics3")
    small = cluster.start("small", "--model", f"{folder}:f32", "--memory", "40M", "--placement", "auto")
    small.wait_ready(1)
    cluster.start("large", "--placement", "auto", join="small")

    def has_settled():
        reasons = [each["reason"] for each in small.deployment()["left_out"]]
        return reasons and "only just" not in reasons[0] and "lacks a link" not in reasons[0]

    small.wait(has_settled, "the node to settle")
    parts = [picture(8, 8), "What is it?"]
    expected, _ = Reference("idefics3", folder).greedy(parts, 4)
    assert ask(small, parts, 4).choices[0].message.content == text_of(expected)
    assert small.deployment()["stages"][0]["node"] == "large"


def test_a_ring_with_a_node_of_the_release_serves_text_and_refuses_an_image(cluster, release, tmp_path):
    folder = seeing_model(tmp_path / "seer", "gemma3")
    new = cluster.start("new", "--model", f"{folder}:f32")
    cluster.start("old", join="new", prefix=release.prefix)
    cluster.ready(2, "new", "old")
    with pytest.raises(openai.InternalServerError, match=r"node old .* needs a newer Ringlet for images"):
        ask(new, [picture(8, 8)], 2)
    assert ask(new, ["Hello"], 2).usage.completion_tokens == 2


def gguf_seer(tmp_path, name):
    """Returns the decoder's file, alone in its folder, a question, and transformers' answer."""
    folder = seeing_model(tmp_path / "seer", name)
    parts = [picture(90, 37, 1), "What is it?"]
    expected, _ = Reference(name, folder).greedy(parts, 8)
    return write_decoder(folder, tmp_path / "ggufs/seer-F32.gguf"), parts, text_of(expected)


@pytest.mark.parametrize("source", ["hub", "ollama"])
def test_a_gguf_sees_through_the_mmproj_that_comes_with_it_and_rm_deletes_both(cluster, tmp_path, source):
    gguf, parts, expected = gguf_seer(tmp_path, "qwen3_5")
    mmproj = write_mmproj(tmp_path / "seer", gguf.with_name("mmproj-F32.gguf"))
    if source == "hub":
        name = f"{REPO}:f32"
        environment = cluster.enter_context(Hub(gguf.parent)).environment(tmp_path / "hub")
    else:
        name = "seer:f32"
        manifest = "registry.ollama.ai/library/seer/latest"
        ollama_model(tmp_path / "ollama", manifest, gguf, projector=mmproj.read_bytes())
        environment = {"OLLAMA_MODELS": str(tmp_path / "ollama")}
    for node in cluster.ring(name, 2, environment=environment):
        assert ask(node, parts, 8).choices[0].message.content == expected
    client = ollama.Client(cluster["a"].url)
    (listed,) = client.list().models
    assert "vision" in client.show(listed.model).capabilities
    assert list(tmp_path.glob("*/cache/**/encoder-1.safetensors"))
    client.delete(listed.model)
    node.wait(lambda: not list(tmp_path.glob("*/cache/**/*.safetensors")), "the parts to go", 60)


@pytest.mark.parametrize("on_hub", [False, True])
def test_an_mmproj_that_is_added_later_is_found_and_no_layer_is_converted_again(cluster, tmp_path, on_hub):
    gguf, parts, expected = gguf_seer(tmp_path, "gemma3")
    name = f"{REPO if on_hub else gguf}:f32"
    hub = cluster.enter_context(Hub(gguf.parent))
    (node,) = cluster.ring(name, 1, environment=hub.environment(tmp_path / "hub"))
    with pytest.raises(openai.BadRequestError, match="it is a GGUF with no mmproj file beside it"):
        ask(node, parts, 8)
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/cache/**/*.safetensors")}
    write_mmproj(tmp_path / "seer", gguf.with_name("mmproj-seer-F32.gguf"))
    assert ringlet("load", name, "--url", node.url).returncode == 0
    assert ask(node, parts, 8).choices[0].message.content == expected
    assert stored and stored == {path: path.stat().st_mtime_ns for path in stored}


def test_a_node_of_the_release_shares_a_gguf_that_has_an_mmproj(cluster, release, tmp_path):
    gguf, _, _ = gguf_seer(tmp_path, "gemma3")
    write_mmproj(tmp_path / "seer", gguf.with_name("mmproj-F32.gguf"))
    new = cluster.start("new", "--model", f"{gguf}:f32")
    old = cluster.start("old", join="new", prefix=release.prefix)
    cluster.ready(2, "new", "old")
    assert (
        ask(new, ["Hello"], 4).choices[0].message.content == ask(old, ["Hello"], 4).choices[0].message.content
    )
