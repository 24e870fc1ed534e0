"""The conversations that `previous_response_id` can go on from. They are kept in one node's memory."""

import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Message

KEPT_SECONDS = 3600  # since its last use
LARGEST_SHARE = 4  # a conversation may take one part in this many
TURN_BYTES = 256  # of bookkeeping, for each


class UnknownResponse(InvalidRequest):
    code = "previous_response_not_found"


@dataclass(frozen=True)
class Conversation:
    """Messages, packed so that their size is known. It shares its earlier turns with the one that it follows."""

    turns: tuple[bytes, ...] = ()
    size: int = 0
    owner: str = ""  # the id of the one caller that may go on from it

    def then(self, messages: Sequence[Message]) -> "Conversation":
        turn = pickle.dumps(messages)
        return Conversation((*self.turns, turn), self.size + len(turn) + TURN_BYTES, self.owner)

    def messages(self) -> list[Message]:
        return [message for turn in self.turns for message in pickle.loads(turn)]


class ResponseHistory:
    """Drops the conversation that has been unused longest to stay within its bound. It is thread-safe."""

    def __init__(self, bound: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.used = 0  # bytes. A turn counts in each conversation that has it.
        self._bound = bound
        self._clock = clock
        self._kept = OrderedDict[
            str, tuple[Conversation, float]
        ]()  # each with its last use, the oldest first
        self._lock = threading.Lock()

    def fits(self, conversation: Conversation) -> bool:
        return conversation.size <= self._bound // LARGEST_SHARE

    def keep(self, response_id: str, conversation: Conversation) -> None:
        with self._lock:
            self._kept[response_id] = (conversation, self._clock())
            self.used += conversation.size
            self._trim()

    def find(self, response_id: str, owner: str = "") -> Conversation:
        with self._lock:
            self._trim()
            if response_id not in self._kept or self._kept[response_id][0].owner != owner:
                raise UnknownResponse(
                    f"`previous_response_id`: this node has no response {response_id[:80]!r}. Only the node that "
                    f"gave a response keeps it, for {KEPT_SECONDS // 60} minutes and while there is room, and not "
                    "with `store: false`. Send the whole conversation in `input`.",
                    "previous_response_id",
                )
            conversation, _ = self._kept.pop(response_id)
            self._kept[response_id] = (conversation, self._clock())
            return conversation

    def _trim(self) -> None:
        while self._kept:
            conversation, last_use = next(iter(self._kept.values()))
            if self.used <= self._bound and self._clock() - last_use <= KEPT_SECONDS:
                return
            self._kept.popitem(last=False)
            self.used -= conversation.size
