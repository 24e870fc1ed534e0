"""Holds a model's image encoder on its head, from the first image until images have stopped coming.

A plan has room for it wherever the model still fits with it. Otherwise it may take what the plans have left free.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence

from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted, RequestError, Unavailable
from engines.errors import ModelError
from engines.precision import Precision
from engines.vision.select import ENCODER_PART, Encoder
from topology.sizes import show_bytes
from topology.state import Device, Model

log = logging.getLogger(__name__)

IDLE_SECONDS = 300
LOOK_SECONDS = 5

UseEncoder = Callable[[Encoder | None], None]  # called on the device's thread


class EncoderLoader:
    """Loads encoders onto this node's devices, and counts their memory."""

    def __init__(
        self,
        repository: ModelRepository,
        roster: Roster,
        own_devices: Callable[[], Sequence[Device]],
        make_room: Callable[[], None],
    ) -> None:
        """`own_devices` count `held_bytes` as used. `make_room` is called when those have grown."""
        self._repository = repository
        self._roster = roster
        self._own_devices = own_devices
        self._make_room = make_room
        self._held = Counter[str]()  # by device, beyond the plans' reservations

    def held_bytes(self, device: str) -> int:
        return self._held[device]

    @contextlib.asynccontextmanager
    async def holding(self, model: Model, worker: Worker, use: UseEncoder) -> AsyncIterator[None]:
        """Gives `use` the model's encoder, and takes it away when the block ends."""
        run = self._repository.run
        vision = (await run(self._repository.open, model)).vision
        if isinstance(vision, str):
            raise ModelError(vision or "it has none")
        exact = model.precision == Precision.F32
        size = vision.memory(exact, worker.backend.name)
        device = worker.device.name
        unreserved = 0 if model.holds_encoder else size
        if unreserved:
            self._check_room(device, unreserved)
        self._held[device] += unreserved
        try:
            self._make_room()
            self._roster.announce()
            log.info("Loading the image encoder of %s on %s (%s)", model.name, device, show_bytes(size))
            spec = await run(vision.encoder, exact)
            parts = await run(self._repository.encoder_parts, model)
            part = await run(parts.read_converted, ENCODER_PART, spec.convert)
            await worker.thread.run(lambda: use(spec.load(part, worker.backend)))
            yield
        finally:
            worker.thread.submit(lambda: use(None))
            worker.thread.submit(worker.backend.release_memory)
            self._held[device] -= unreserved
            self._roster.announce()

    def _check_room(self, name: str, size: int) -> None:
        device = next(device for device in self._own_devices() if device.name == name)
        shortfall = device.used + size - device.budget
        if shortfall > 0:
            raise ModelError(
                f"it takes {show_bytes(size)}, which is {show_bytes(shortfall)} over the budget of {name} on node "
                f"{self._roster.name}. Raise --memory there, add a node, or load the model with a smaller "
                "precision or context"
            )


class HeadEncoder:
    """One head's encoder. `run` loads it when a job asks for it."""

    def __init__(self, loader: EncoderLoader, model: Model, worker: Worker) -> None:
        self._loader = loader
        self._model = model
        self._worker = worker
        self._wanted = asyncio.Event()
        self._loaded = self._new_outcome()
        self._jobs = 0
        self._last_used = 0.0

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Waits for the encoder, and keeps it loaded until the block ends."""
        self._jobs += 1
        self._wanted.set()
        try:
            fault = await asyncio.shield(self._loaded)
            if fault:
                raise type(fault)(str(fault))
            yield
        finally:
            self._jobs -= 1
            self._last_used = time.monotonic()

    async def run(self, use: UseEncoder) -> None:
        """Runs for as long as the plan does. After a failure, the next job with an image has it try again."""
        try:
            while True:
                await self._wanted.wait()
                await self._hold(use)
                self._wanted.clear()
                self._loaded = self._new_outcome()
        finally:
            if not self._loaded.done():
                self._loaded.set_result(Interrupted("the plan has ended"))

    async def _hold(self, use: UseEncoder) -> None:
        try:
            async with self._loader.holding(self._model, self._worker, use):
                self._loaded.set_result(None)
                while self._jobs or time.monotonic() < self._last_used + IDLE_SECONDS:  # noqa: ASYNC110
                    await asyncio.sleep(LOOK_SECONDS)
        except Exception as error:  # whatever it is, the model still answers text
            text = f"the image encoder of {self._model.name} can't be loaded: {error}"
            log.warning(
                "Refusing an image, since %s", text, exc_info=not isinstance(error, ModelError | OSError)
            )
            self._loaded.set_result(Unavailable(text))

    @staticmethod
    def _new_outcome() -> asyncio.Future[RequestError | None]:
        return asyncio.get_running_loop().create_future()
