import random

import openai
import pytest

from cluster.api.responses.history import KEPT_SECONDS, Conversation, ResponseHistory, UnknownResponse
from cluster.budget.work import RequestBudget
from cluster.protocol.events import CallArguments, CallStart, Reasoning, Text
from cluster.protocol.request import Call, Message
from tests.support.dialects import DONE, playing


def responses(api):
    return openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="unused", max_retries=0).responses


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_goes_on_from_an_earlier_one_without_its_instructions(stream):
    async with playing() as api:
        api.player.events = [
            Reasoning("Hm"),
            Text("So"),
            CallStart(0, "c", "f"),
            CallArguments(0, "{}"),
            DONE,
        ]
        first = await responses(api).create(model="", input="One", instructions="Old", stream=stream)
        if stream:
            first = [event async for event in first][-1].response
        api.player.events = [Text("Hi"), DONE]
        result = [{"type": "function_call_output", "call_id": "c", "output": "Two"}]
        second = await responses(api).create(model="", input=result, previous_response_id=first.id)
        assert (first.store, second.previous_response_id) == (True, first.id)
        await responses(api).create(
            model="", input="Three", instructions="New", previous_response_id=second.id
        )
        await responses(api).create(model="", input="Again", previous_response_id=first.id)
        longest, branch = (request.prompts[0].messages for request in api.player.requests[-2:])
        start = (
            Message("user", "One"),
            Message("assistant", "So", reasoning="Hm", calls=(Call("c", "f", "{}"),)),
        )
        assert branch == (*start, Message("user", "Again"))
        assert longest == (
            Message("system", "New"),
            *start,
            Message("tool", "Two", name="f", call_id="c"),
            Message("assistant", "Hi"),
            Message("user", "Three"),
        )


async def test_what_was_not_kept_says_so_and_cannot_be_continued():
    async with playing(budget=RequestBudget(16 << 20)) as api, playing() as other:
        unstored = await responses(api).create(model="", input="hi", store=False)
        too_large = await responses(api).create(model="", input="x" * (520 << 10))
        elsewhere = await responses(other).create(model="", input="hi")
        assert (unstored.store, too_large.store) == (False, False)
        for response in (unstored, too_large, elsewhere):
            with pytest.raises(openai.BadRequestError, match="this node has no response") as caught:
                await responses(api).create(model="", input="hi", previous_response_id=response.id)
            assert (caught.value.code, caught.value.param) == (
                "previous_response_not_found",
                "previous_response_id",
            )


def test_a_conversation_expires_unless_it_is_used():
    now = 0
    history = ResponseHistory(10_000, lambda: now)
    conversation = Conversation().then([Message("user", "hi")])
    for name in ("used", "idle"):
        history.keep(name, conversation)
    now += KEPT_SECONDS
    history.find("used")
    now += 1
    with pytest.raises(UnknownResponse):
        history.find("idle")
    assert (history.find("used"), history.used) == (conversation, conversation.size)


def test_the_newest_conversations_stay_within_the_bound():
    rng = random.Random(0)
    history = ResponseHistory(20_000)
    kept = []
    for number in range(200):
        kept.append(Conversation().then([Message("user", "x" * rng.randrange(4000))]))
        history.keep(str(number), kept[-1])
        assert history.used <= 20_000
    newest = [n for n in range(200) if sum(each.size for each in kept[n:]) <= 20_000]
    with pytest.raises(UnknownResponse):
        history.find(str(newest[0] - 1))
    assert [history.find(str(n)) for n in newest] == kept[newest[0] :]
    assert history.used == sum(kept[n].size for n in newest)
