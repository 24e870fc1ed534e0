"""From a body with images, in each dialect, to a prompt's tokens."""

import base64
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.api.anthropic.bodies import MessagesBody
from cluster.api.images import image_from
from cluster.api.ollama.bodies import GenerateBody, OllamaChatBody
from cluster.api.openai.bodies import ChatBody
from cluster.api.responses.bodies import ResponsesBody
from cluster.entry.images import MAX_IMAGE_BYTES, MAX_IMAGES
from cluster.entry.prompts import prepare, tokenize
from cluster.protocol.errors import InvalidRequest
from cluster.text.images import NOTE
from cluster.text.language import Language
from engines.select import open_model
from tests.support.models import TEMPLATE
from tests.support.shards import Folder
from tests.support.vision import base64_of, data_url, file_of, openai_message, picture, seeing_model

SHOT = picture(8, 8)
IMAGE = "<|vision_start|>" + "<|image_pad|>" * 64 + "<|vision_end|>"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of(SHOT)}}
INPUT = {"type": "input_image", "image_url": data_url(SHOT), "detail": "auto"}
LOOK = {"role": "user", "content": "Look"}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return open_model("seer", Folder(seeing_model(tmp_path_factory.mktemp("seer"), "qwen3_vl")))


@pytest.fixture(scope="module")
def seer(seeing):
    return Language.open("seer", seeing, "")


@pytest.fixture(scope="module")
def blind(tiny):
    return Language.open("tiny", open_model("tiny", Folder(tiny)), "")


def chat(*messages, **fields):
    return ChatBody.model_validate({"messages": list(messages), **fields}).request()


def prepared(request, language):
    (prompt,) = prepare(request, language, 10_000, True)
    assert len(tokenize(request.prompts[0], language)) == len(prompt.tokens)
    return prompt, language.tokenizer.decode(prompt.tokens, special=True)


def text(kind, words):
    return {"type": kind, "text": words}


QUESTIONS = {
    "chat": chat(openai_message(SHOT, "What?")),
    "responses": ResponsesBody.model_validate(
        {"input": [{"role": "user", "content": [INPUT, text("input_text", "What?")]}]}
    ).request(),
    "anthropic": MessagesBody.model_validate(
        {"max_tokens": 1, "messages": [{"role": "user", "content": [BLOCK, text("text", "What?")]}]}
    ).request(),
    "ollama": OllamaChatBody.model_validate(
        {"messages": [{"role": "user", "content": "What?", "images": [base64_of(SHOT)]}]}
    ).request(),
    "generate": GenerateBody.model_validate({"prompt": "What?", "images": [base64_of(SHOT)]}).request(True),
}
RESULT = {
    "type": "tool_result",
    "tool_use_id": "c",
    "is_error": True,
    "content": [text("text", "Saw"), BLOCK],
}
RESULTS = {
    "chat": chat(LOOK, openai_message("Error: Saw", SHOT, role="tool")),
    "responses": ResponsesBody.model_validate(
        {
            "input": [
                LOOK,
                {
                    "type": "function_call_output",
                    "call_id": "c",
                    "output": [text("input_text", "Error: Saw"), INPUT],
                },
            ]
        }
    ).request(),
    "anthropic": MessagesBody.model_validate(
        {"max_tokens": 1, "messages": [LOOK, {"role": "user", "content": [RESULT]}]}
    ).request(),
}


@pytest.mark.parametrize("dialect", QUESTIONS)
def test_a_question_about_an_image_is_the_same_in_each_dialect(seer, blind, dialect):
    prompt, shown = prepared(QUESTIONS[dialect], seer)
    assert shown == f"<s>user:{IMAGE}What?<eot><s>assistant>"
    assert [image.positions for image in prompt.images] == [tuple(range(7, 71))]
    with pytest.raises(InvalidRequest, match="has an image, which is not supported by this model"):
        prepared(QUESTIONS[dialect], blind)


@pytest.mark.parametrize("dialect", RESULTS)
def test_an_image_in_a_tools_result_is_seen_or_becomes_a_note(seer, blind, dialect):
    assert f"Error: Saw{IMAGE}\n</tool_response>" in prepared(RESULTS[dialect], seer)[1]
    prompt, shown = prepared(RESULTS[dialect], blind)
    assert f"Error: Saw\n{NOTE}\n</tool_response>" in shown and not prompt.images


def test_no_earlier_image_ends_a_chat_with_a_model_that_cannot_see(blind):
    linked = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": "https://example.invalid/a.png"}],
    }
    earlier = [linked, openai_message(b"junk", *[SHOT] * MAX_IMAGES), {"role": "assistant", "content": "Hm."}]
    assert prepared(chat(*earlier, LOOK), blind)[1].count(NOTE) == MAX_IMAGES + 2


def test_text_that_spells_the_image_token_is_no_image(seer):
    spelled = "<|image_pad|>"
    tools = [{"type": "function", "function": {"name": "f", "description": spelled}}]
    request = chat(
        {"role": "system", "content": spelled}, openai_message(spelled, SHOT, f"a {spelled}"), tools=tools
    )
    prompt, shown = prepared(request, seer)
    assert f"<s>user:{spelled}{IMAGE}a {spelled}<eot>" in shown
    start = prompt.tokens.index(seer.tokenizer.added_tokens["<|vision_start|>"]) + 1
    assert [image.positions for image in prompt.images] == [tuple(range(start, start + 64))]


def test_a_template_for_text_alone_gets_images_as_text_and_one_that_drops_them_is_named(seeing):
    request = chat(openai_message("a", SHOT, "b"), {"role": "assistant", "content": "c"}, LOOK)
    assert prepared(request, Language.open("seer", seeing, TEMPLATE))[1].startswith(
        f"<s>user: a{IMAGE}b<eot>"
    )
    with pytest.raises(InvalidRequest, match="chat template leaves out image 1"):
        prepared(request, Language.open("seer", seeing, "{{ messages[-1].content }}"))


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("https://example.invalid/a.png", "A node fetches no URL"),
        ("file:///a.png", "A node fetches no URL"),
        ("data:image/png;base64,a*b", "is not valid base64"),
        ("data:image/png;base64,é", "is not valid base64"),
        ("", "is not a PNG"),
        (data_url(file_of(picture(40, 40))[:300]), "is damaged or cut short"),
    ],
)
def test_a_bad_image_is_named(seer, url, fault):
    message = openai_message(SHOT, SHOT)
    message["content"][1]["image_url"]["url"] = url
    with pytest.raises(InvalidRequest, match=f"^image 2 of the request .*{fault}"):
        prepared(chat(message), seer)


def test_the_count_and_the_size_have_limits(seer):
    with pytest.raises(InvalidRequest, match="101 images, and the limit is 100"):
        prepared(chat(openai_message(*[SHOT] * (MAX_IMAGES + 1))), seer)
    with pytest.raises(InvalidRequest, match=r"image 1 .* the limit is 10 MiB"):
        prepared(chat(openai_message(file_of(SHOT) + bytes(MAX_IMAGE_BYTES))), seer)


def test_a_reason_for_blindness_is_passed_on(blind):
    with pytest.raises(InvalidRequest, match="by this model: it is a GGUF"):
        prepared(QUESTIONS["chat"], replace(blind, why_blind="it is a GGUF"))


@given(st.binary(max_size=200))
def test_base64_is_read_however_it_was_written(data):
    plain = base64.b64encode(data).decode()
    forms = [
        plain,
        plain.rstrip("="),
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode(),
    ]
    forms += [f"DATA:image/jpeg;base64,{plain.replace('+', '%2B')}"]
    assert {image_from(form).data for form in forms} == {data}


@given(st.text())
def test_any_text_is_data_or_a_fault(text):
    image = image_from(text)
    assert bool(image.fault) != bool(image.digest)
