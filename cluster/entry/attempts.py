"""Bounds a job's attempts, and finds the job that keeps taking stages down.

A crash doesn't say which job caused it, if any did. So the jobs that it interrupted go back one at a time, each
until its next token, and new jobs wait behind them. One that is alone in that when the next stage goes down is to
blame. Whatever makes a coincidence likelier raises the number of crashes that it takes.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cluster.control.snapshot import Snapshot
from cluster.peers.roster import Roster
from cluster.protocol.errors import FatalRequest, Unavailable
from cluster.protocol.job import Job
from topology.state import Model, NodeId, Plan, PlanId

log = logging.getLogger(__name__)

MAX_PLANS = 10  # that may end, for whatever reason, without giving a job a token
RETRY_SECONDS = 30  # on one plan that is still listed, and keeps failing
CRASHES = 2  # that refuse a job, where nothing is in doubt
MAX_UNRELATED = 2  # crashes with other causes, each of which adds one to that
LONG_TOKENS = 1024  # two crashes in a longer prefill may be far apart
NEAR_TOKENS = 16  # tokens on their way are lost with a head, so one place in an answer can look like several
TURN_SECONDS = 3  # for a job to have the ring to itself. It is less than a heartbeat's timeout.
QUEUE_SECONDS = 10  # the longest wait for a turn, after one crash
NOTICE_SECONDS = 10  # within which a stage that is down shows as such
MEMORY_SECONDS = 600  # for crashes, and for refused jobs
MAX_BREAKS = 64
MAX_REFUSALS = 16


@dataclass(eq=False)
class Attempts:
    """One job's history."""

    model: Model
    job: Job
    position: int  # of the token that it waits for
    plan: PlanId | None = None  # of the attempt that is under way
    sent_at: float = 0
    breaks: dict["_Break", int] = field(default_factory=dict)  # each that it met, and at which position
    fruitless: dict[PlanId, float] = field(
        default_factory=dict
    )  # since its last token: when each first failed
    turn: asyncio.Lock | None = None  # while it holds one
    turn_timer: asyncio.TimerHandle | None = None

    def crashes(self) -> list["_Break"]:
        """Returns the crashes at about its present position, less those that another job was blamed for."""
        near = (each for each, position in self.breaks.items() if self.position - position <= NEAR_TOKENS)
        return [each for each in near if each.crash and not each.explained]


@dataclass(eq=False)
class _Break:
    """The end of a plan, from the moment at which it first interrupted a job of this node."""

    plan: Plan
    at: float
    suspect: Attempts | None  # the job that had no token from the plan yet, if there was just one
    other_entries: bool  # other nodes had jobs for the model too
    crash: str = ""  # what became of a stage, if the plan didn't just give way to another
    open: bool = True  # until the crash is known, or a job has gone on to another plan
    explained: bool = False  # a job was refused for it


@dataclass(frozen=True)
class _Refusal:
    weights: str
    job: Job  # from `_as_repeated`
    text: str
    until: float


class AttemptTracker:
    """Follows the attempts of all this node's jobs."""

    def __init__(self, roster: Roster, snapshot: Snapshot) -> None:
        self._roster = roster
        self._snapshot = snapshot
        self._starting: set[Attempts] = set()  # those that have been sent, and have had no token since
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)  # by model
        self._breaks = deque[_Break](maxlen=MAX_BREAKS)
        self._refusals = deque[_Refusal](maxlen=MAX_REFUSALS)

    def check(self, attempts: Attempts) -> None:
        """Raises FatalRequest if the job, or one just like it, has been found to take stages down."""
        for each in self._breaks:
            if each.open:
                self._examine(each)
        for refusal in self._refusals:
            applies = refusal.weights == attempts.model.weights and time.monotonic() < refusal.until
            if applies and refusal.job == _as_repeated(attempts.job):
                raise FatalRequest(refusal.text)

    @contextlib.contextmanager
    def following(self, attempts: Attempts) -> Iterator[None]:
        """Surrounds one attempt, from its wait for a turn to its end."""
        try:
            yield
        finally:
            attempts.plan = None
            self._starting.discard(attempts)
            _end_turn(attempts)

    async def begin(self, attempts: Attempts, plan: Plan) -> bool:
        """Waits until the job may be sent. Returns False if the plan broke meanwhile."""
        chosen_at = time.monotonic()
        name = plan.model.name
        for each in self._breaks:
            # Another replica takes a job at once, before it is known whether the job's last plan crashed.
            is_past = each.plan.replica == plan.replica or chosen_at - each.at > NOTICE_SECONDS
            if each.open and each.plan.model.name == name and each.plan.id != plan.id and is_past:
                each.open = False
                each.suspect = None
        await self._take_turn(attempts, name)
        self.check(attempts)
        broken = self._break_of(plan)
        if broken and broken.at > chosen_at:
            return False
        attempts.plan = plan.id
        attempts.sent_at = time.monotonic()
        self._starting.add(attempts)
        return True

    def advance(self, attempts: Attempts) -> None:
        """Notes a token."""
        attempts.position += 1
        if attempts in self._starting:
            self._starting.remove(attempts)
            self._discard_false_break(attempts)
            attempts.fruitless.clear()
            attempts.breaks = {each: attempts.breaks[each] for each in attempts.crashes()}
            _end_turn(attempts)

    def interrupt(self, attempts: Attempts, plan: Plan, reason: str) -> None:
        """Notes that an attempt has failed. Raises Unavailable if too many have, with no token between them."""
        now = time.monotonic()
        broken = self._break_of(plan) or self._note_break(plan, now)
        if attempts.plan and attempts.sent_at <= broken.at:
            attempts.breaks[broken] = attempts.position
        since = attempts.fruitless.setdefault(plan.id, now)
        if len(attempts.fruitless) >= MAX_PLANS or now - since > RETRY_SECONDS:
            raise Unavailable(
                f"{plan.model.name} was tried again and again, and made no progress. The last time, {reason}."
            )

    async def _take_turn(self, attempts: Attempts, model: str) -> None:
        """A job that has met one crash neither waits long nor holds others up for long. After two, it does."""
        turn = self._turns[model]
        crashes = len(attempts.crashes())
        if crashes > 1:  # entry nodes take turns too, in the order of their ids
            earlier = [node for node in self._other_entries(model) if node < self._roster.id]
            await asyncio.sleep(len(earlier) * TURN_SECONDS)
        elif crashes == 0:
            if self._breaks:
                await asyncio.sleep(0)  # the news of a plan wakes all jobs at once, and the others go first
            if not turn.locked():
                return
        try:
            async with asyncio.timeout(None if crashes > 1 else QUEUE_SECONDS):
                await turn.acquire()
        except TimeoutError:
            return
        attempts.turn = turn
        if crashes == 0:
            _end_turn(attempts)
        elif crashes == 1:
            attempts.turn_timer = asyncio.get_running_loop().call_later(TURN_SECONDS, _end_turn, attempts)

    def _other_entries(self, model: str) -> list[NodeId]:
        return [peer.id for peer in self._roster.peers() if model in peer.awaited]

    def _break_of(self, plan: Plan) -> _Break | None:
        return next((each for each in reversed(self._breaks) if each.plan.id == plan.id), None)

    def _discard_false_break(self, attempts: Attempts) -> None:
        """Forgets the break of a plan that has since served a new attempt, or it would hide the plan's real end."""
        for each in list(self._breaks):
            if each.plan.id == attempts.plan and each.at <= attempts.sent_at:
                self._breaks.remove(each)

    def _note_break(self, plan: Plan, now: float) -> _Break:
        starting = [attempts for attempts in self._starting if attempts.plan == plan.id]
        suspect = starting[0] if len(starting) == 1 else None
        broken = _Break(plan, now, suspect, other_entries=bool(self._other_entries(plan.model.name)))
        if suspect:
            suspect.breaks[broken] = suspect.position
        self._breaks.append(broken)
        self._roster.announce()  # the heartbeats show at once whether a node has died
        return broken

    def _examine(self, broken: _Break) -> None:
        """Looks for a stage of the plan that is down. One that only ran out of memory gets a smaller share."""
        nodes = {(node.id, node.incarnation): node for node in self._snapshot()}
        for stage in broken.plan.holders:
            node = nodes.get((stage.node, stage.incarnation))
            name = self._roster.name_of(stage.node)
            if node is None:
                broken.crash = f"node {name} was lost"
            elif node.draining:  # its budgets are 0 by choice
                continue
            elif any(device.name == stage.device and device.budget == 0 for device in node.devices):
                broken.crash = f"{stage.device} of node {name} hung"
            elif any(failure.model == broken.plan.model.name for failure in node.failures):
                broken.crash = f"node {name} failed"
            else:
                continue
            if broken.suspect:
                self._judge(broken.suspect, broken, node_lost=node is None)
            broken.open = False
            broken.suspect = None
            return

    def _judge(self, suspect: Attempts, last: _Break, node_lost: bool) -> None:
        crashes = suspect.crashes()
        recent = (each for each in self._breaks if last.at - each.at < MEMORY_SECONDS)
        unrelated = [each for each in recent if each.crash and not each.explained and each not in crashes]
        needed = CRASHES + min(len(unrelated), MAX_UNRELATED)
        fell_silent = node_lost and last.at - suspect.sent_at > TURN_SECONDS  # as a closed laptop does
        if fell_silent or suspect.position > LONG_TOKENS:
            needed += 1
        if last.other_entries:
            needed += 1
        if len(crashes) < needed:
            return
        for each in crashes:
            each.explained = True
        events = ", and then ".join(each.crash for each in crashes)
        text = (
            f"this request took down a stage of {suspect.model.name} each of the {len(crashes)} times that it ran "
            f"({events}), so it is refused for {MEMORY_SECONDS // 60} minutes; see the logs of those nodes"
        )
        log.error("A request is refused, since it took down a stage each time that it ran: %s", events)
        until = time.monotonic() + MEMORY_SECONDS
        self._refusals.append(_Refusal(suspect.model.weights, _as_repeated(suspect.job), text, until))


def _end_turn(attempts: Attempts) -> None:
    if attempts.turn_timer:
        attempts.turn_timer.cancel()
        attempts.turn_timer = None
    if attempts.turn:
        attempts.turn.release()
        attempts.turn = None


def _as_repeated(job: Job) -> Job:
    """Returns the job less what is new each time that a client sends the same request."""
    return replace(job, sampling=replace(job.sampling, seed=0), request=0)
