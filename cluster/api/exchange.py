"""What is known of one HTTP request while it is served."""

import logging
import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from cluster.budget.work import RequestBudget
from cluster.protocol.errors import RequestError

log = logging.getLogger(__name__)


@dataclass
class Exchange:
    id: str
    budget: RequestBudget
    body: bytearray = field(default_factory=bytearray)  # until it is parsed
    body_bytes: int = 0
    has_arrived: bool = False  # all of its body
    started: float = field(default_factory=time.perf_counter)
    summary: str = ""  # for the log, so never a caller's text
    error: str = ""  # a code
    reason: str = ""  # the error's message, which can quote a prompt

    @classmethod
    def begin(cls, offered_id: str, budget: RequestBudget) -> "Exchange":
        """Starts the current exchange. A proxy's id is kept, so that its log and ours can be matched."""
        usable = re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", offered_id)
        exchange = cls(offered_id if usable else f"req_{secrets.token_hex(8)}", budget)
        CURRENT.set(exchange)
        return exchange

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def fail(self, error: Exception) -> RequestError:
        """Records the error, and returns it as the caller may see it."""
        if not isinstance(error, RequestError):
            log.error("%s failed", self.id, exc_info=error)
            error = RequestError(f"internal error ({type(error).__name__}); see {self.id} in the node's log")
        self.error = error.code
        self.reason = str(error)
        return error


CURRENT = ContextVar[Exchange]("exchange")  # aiohttp serves each request in a task of its own
