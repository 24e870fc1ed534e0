"""Decides, before each frame, what to guess and how much of it to send. The head gives it the time."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.protocol.job import Token
from cluster.ring.average import Average
from cluster.ring.head.scheduler import Scheduler, Step
from cluster.ring.head.sequence import Sequence
from cluster.ring.head.speculation.depth import MAX_RUN, crowd_runs, lone_run
from cluster.ring.head.speculation.draft import CHUNK_TOKENS
from cluster.ring.head.speculation.frame_costs import Pace
from cluster.ring.head.speculation.proposer import Guesser

FOLLOW_ON = True  # benchmarks/speculation.py turns it off, to measure what it gives
CROWD_GUESSES = 4  # for each stream
CATCH_UPS = 4  # chunks of a prompt that the draft may read for each frame of the stream
DRAFT_HORIZON = 6  # guesses not yet drafted that the choice of a run allows for
# This much of the time spent on a wrong guess counts against it. It takes power and, from any stage that is
# computing on the same machine, memory's bandwidth.
WASTE = 0.6


@dataclass
class _Trip:
    step: Step
    sent: float
    head: float  # the seconds that it took there
    due: float
    alone: bool
    timed: bool  # it holds no prompt, whose rows cost less
    back: float = 0


class Speculator:
    def __init__(self, scheduler: Scheduler, enabled: bool) -> None:
        self.guesser = Guesser()
        self.draft_tokens = self.accepted = 0
        self._scheduler = scheduler
        self._enabled = enabled
        self._pace = Pace(scheduler.stages, scheduler.most_in_flight)
        self._trips: deque[_Trip] = deque()
        self._lap = Average()
        # Between a lone stream's frames: what its tokens usually take is the first over the second.
        self._seconds = Average()
        self._tokens = Average()
        self._last: tuple[Sequence | None, float] = (None, 0)
        self._catch_ups = 0  # left, until the next frame returns

    @property
    def lap_seconds(self) -> float:
        """For one token alone in the ring."""
        return self._lap.value

    def plan(self, now: float) -> Sequence | None:
        """Sets the streams' runs. Returns the one for which the draft should take a step first, if any."""
        scheduler = self._scheduler
        if not (self._enabled and self._pace.known) or scheduler.full:
            return None
        streams = scheduler.running
        for sequence in streams:
            sequence.run = 0
        if scheduler.waiting or not all(s.decoding and not (s.ended or s.spoiled) for s in streams):
            return None  # prompts leave no arithmetic to spare
        if len(streams) > max(1, scheduler.stages // 2):
            self._plan_crowd(scheduler.next_group())
            return None
        wanting = [s for s in streams if self._plan_lone(s, now, may_draft=s is streams[0])]
        return wanting[0] if wanting else None

    def sent(self, step: Step, began: float, now: float) -> None:
        due = now
        timed = all(sequence.decoding for sequence in step.sequences)
        if self._pace.known and timed:
            laps, spacings = self._pace.costs(len(step.tokens))
            due = max([began + laps[-1], *(trip.due + spacings[-1] for trip in self._trips)])
        self._trips.append(_Trip(step, now, now - began, due, not self._trips, timed))
        self.draft_tokens += sum(
            max(0, span.end - max(span.position, len(s.tokens))) for s, span, _ in step.live()
        )

    def arrived(self, now: float) -> None:
        trip = next((trip for trip in self._trips if not trip.back), None)
        if trip:
            trip.back = now

    def returned(
        self, results: Mapping[Sequence, list[Token]], others: float, judging: float, now: float
    ) -> None:
        """Before the scheduler records it. `others` are the seconds that it took on the other stages."""
        trip = self._trips.popleft()
        self._catch_ups = CATCH_UPS
        if not (results and trip.timed):
            return
        self._pace.add(len(trip.step.tokens), trip.head + judging, others)
        if trip.alone:
            self._pace.link.add(max(0, trip.back - trip.sent - others))
            if len(trip.step.tokens) == 1 and len(self._scheduler.running) == 1:
                self._lap.add(trip.head + trip.back - trip.sent + judging)
        for sequence, tokens in results.items():
            self.accepted += min(self.guesser.learn(sequence, tokens), sequence.sent - len(sequence.tokens))
            if sequence is self._last[0]:
                self._seconds.add(now - self._last[1])
                self._tokens.add(len(tokens))
            self._last = sequence if len(self._scheduler.running) == 1 else None, now

    def _plan_crowd(self, group: list[Sequence]) -> None:
        if group:
            for sequence in group:
                self.guesser.look_up(sequence, 0, CROWD_GUESSES)
            laps, _ = self._pace.costs(len(group) * (1 + CROWD_GUESSES))
            for sequence, run in zip(
                group, crowd_runs([*map(self.guesser.chances, group)], laps), strict=True
            ):
                sequence.run = run

    def _plan_lone(self, sequence: Sequence, now: float, may_draft: bool) -> bool:
        """Whether the draft should take a step."""
        guesser, (laps, spacings) = self.guesser, self._pace.costs(MAX_RUN)
        chance = guesser.draft_chance(sequence)
        price = guesser.draft_seconds.value
        drafts = False
        probes = guesser.probe_due(sequence)
        if may_draft and guesser.draft and (chance * laps[1] > 2 * price or probes):
            drafts = guesser.draft.behind(sequence.line()) <= CHUNK_TOKENS
            # It reads while a frame is away. A ring of one has no such time.
            if not drafts and self._catch_ups and (sequence.in_flight or self._scheduler.stages == 1):
                self._catch_ups -= 1
                return True
        if sequence.in_flight and not FOLLOW_ON:
            return False
        after = sequence.sent - len(sequence.tokens) + 1  # the guess that follows the run's first row
        drafts &= guesser.look_up(sequence, max(0, after - 1), MAX_RUN, chance if drafts else 0)
        known = guesser.chances(sequence)
        chances = known + [chance] * (DRAFT_HORIZON * drafts)
        prices = [0] * len(known) + [price] * (DRAFT_HORIZON * drafts)
        if len(chances) < after:
            return False
        worth = min(self._seconds.value / self._tokens.value, laps[1]) if self._tokens.value else laps[1]
        run = lone_run(chances[after:], prices[after:], laps, spacings if FOLLOW_ON else laps, worth)
        short = after + run - 1 > len(known)
        if sequence.in_flight:
            holds = math.prod(chances[:after])
            if not self._pays(sequence, holds, price if short else spacings[run], now, whole=not short):
                return False
        sequence.run = run
        return short or (drafts and probes)

    def _pays(self, sequence: Sequence, holds: float, seconds: float, now: float, whole: bool) -> bool:
        """Whether to work ahead on guesses in flight. If they hold, a draft's step is done already, and a
        `whole` run is that much further round. If they fail, the head may be busy when it could start again."""
        dues = [trip.due - now for trip in self._trips if any(s is sequence for s, _, _ in trip.step.live())]
        gain = dues[-1] if whole else min(dues[-1], seconds)
        computing = 1 - self._pace.link.value / self._pace.costs(1)[0][1]
        return holds * gain > (1 - holds) * (
            max(0, seconds - max(0, dues[0])) + WASTE * computing**2 * seconds
        )
