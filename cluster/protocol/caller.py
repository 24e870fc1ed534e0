"""Who made the request that is being served."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from cluster.protocol.errors import Forbidden


class AdminRequired(Forbidden):
    code = "admin_required"


@dataclass
class Usage:
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Caller:
    admin: bool
    id: str = ""  # a named token's hash, or a tokenless guest's address. It is empty for the node's owner.
    usage: Usage = field(default_factory=Usage, compare=False)  # shared by the requests of a named token


_CALLER = ContextVar[Caller]("caller")


def set_caller(caller: Caller) -> None:
    """Names the caller for this task, and for those that it starts."""
    _CALLER.set(caller)


def current_caller() -> Caller:
    """Returns the request's caller. The node's own chores have none, and act as its owner."""
    return _CALLER.get(None) or Caller(admin=True)


def require_admin(action: str) -> None:
    """Raises AdminRequired for a guest. `action` completes the words "a guest can't"."""
    if not current_caller().admin:
        raise AdminRequired(f"a guest can't {action}. That needs a token that was added with --admin.")
