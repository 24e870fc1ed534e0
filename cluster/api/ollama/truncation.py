"""Drops the oldest turns of a chat that is beyond the context, as Ollama's clients expect."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from cluster.api.body import work_on_body
from cluster.protocol.errors import ContextExceeded
from cluster.protocol.events import Answers
from cluster.protocol.request import Chat, Message, Prompt, Request

ANSWER_SHARE = (
    4  # a quarter of the context is left for the answer, since nothing is dropped once that has begun
)


@dataclass(frozen=True)
class Fitted:
    answers: Answers
    prompt: Prompt  # what is left of it
    dropped: int = 0  # messages


async def answer_truncated(answer: Callable[[Request], Awaitable[Answers]], request: Request) -> Fitted:
    """Answers the request whole if it fits. Otherwise it drops the fewest turns that leave room for an answer.

    `answer` queues no work until a stream is read, so it also serves to measure each try.
    """
    chat = request.prompts[0]
    try:
        return Fitted(await answer(request), chat)
    except ContextExceeded as error:
        if not isinstance(chat, Chat):
            raise
        refusal = error
    room = min(refusal.limit // ANSWER_SHARE, request.options.max_tokens or refusal.limit)
    groups = await work_on_body(lambda: droppable(chat.messages))

    async def without(count: int) -> Fitted:
        shorter = await work_on_body(lambda: _without(chat, groups[:count]))
        answers = await answer(replace(request, prompts=(shorter,)))
        return Fitted(answers, shorter, len(chat.messages) - len(shorter.messages))

    if not groups:
        raise refusal
    best = await without(len(groups))  # it raises if even the last turn alone is too long
    too_few = 0
    enough = len(groups)
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        try:
            fitted = await without(count)
        except ContextExceeded:
            fitted = None
        if fitted and len(fitted.answers.prompts[0]) + room <= refusal.limit:
            best = fitted
            enough = count
        else:
            too_few = count
    return best


def droppable(messages: Sequence[Message]) -> list[list[int]]:
    """Returns the positions of the messages that may go, in groups that go together, the oldest first.

    A group is an earlier turn from its user's message on or, in the last turn, an earlier call with its results.
    System messages, the last user's message and what follows the last call always stay.
    """
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    last_user = users[-1] if users else -1
    turns: list[list[int]] = [[]]
    rounds: list[list[int]] = [[]]
    for index, message in enumerate(messages):
        if message.role == "system" or index == last_user:
            continue
        groups, opener = (turns, "user") if index < last_user else (rounds, "assistant")
        if message.role == opener:
            groups.append([])
        groups[-1].append(index)
    return [group for group in turns + rounds[:-1] if group]


def _without(chat: Chat, groups: Sequence[Sequence[int]]) -> Chat:
    dropped = {index for group in groups for index in group}
    kept = (message for index, message in enumerate(chat.messages) if index not in dropped)
    return replace(chat, messages=tuple(kept))
