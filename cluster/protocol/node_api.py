"""What one node can ask of another. `LocalNode` does it here, and `RemoteNode` asks a peer to."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Protocol

from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from topology.state import Plan, PlanId


class NodeApi(Protocol):
    """Each call raises Interrupted if the node is gone, lacks the plan or refuses."""

    async def reserve(self, plan: Plan, replaces: PlanId | None) -> None: ...

    async def start(self, plan: PlanId) -> None: ...

    async def release(self, plan: PlanId, only_if_idle: bool = False) -> None: ...

    async def feed(self, plan: PlanId, stage: int, frames: AsyncIterator[Frame]) -> None:
        """Carries frames to that stage until the plan ends. When the link breaks, the plan ends."""

    def generate(self, plan: PlanId, job: Job) -> AsyncGenerator[Token, None]:
        """Closing the generator cancels the sequence."""
