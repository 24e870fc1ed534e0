"""Decides, before each frame, which draft tokens to make and how many to send. The head gives it the time."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.protocol.job import Token
from cluster.ring.average import Average
from cluster.ring.head.scheduler import Scheduler, Step
from cluster.ring.head.sequence import Sequence, SequenceStatus
from cluster.ring.head.speculation.depth import MAX_ROWS, rows_for_group, rows_for_one
from cluster.ring.head.speculation.draft_model import CHUNK_TOKENS
from cluster.ring.head.speculation.frame_costs import FrameCosts
from cluster.ring.head.speculation.proposer import Proposer
from topology.cost import LINK_SECONDS

FOLLOW_ON = True  # benchmarks/speculation.py turns it off, to measure what it gives
GROUP_DRAFTS = 4  # for each sequence of a decode group
CATCH_UP_STEPS = 4  # chunks of a prompt that the draft model may read for each frame of the sequence
MODEL_HORIZON = 6  # tokens that the draft model has yet to make, which the choice of rows allows for
# This much of the time spent on a rejected token counts against it. It takes power and, from any stage that is
# computing on the same machine, memory's bandwidth.
WASTE = 0.6


@dataclass(slots=True)
class _Trip:
    """A frame in flight."""

    step: Step
    sent_at: float
    head_seconds: float
    due_at: float
    alone: bool  # the ring was empty when it left
    only_decodes: bool  # a prefill's rows cost less, so its time says nothing of a decode's


class Speculator:
    def __init__(self, scheduler: Scheduler, enabled: bool) -> None:
        self.proposer = Proposer()
        self.draft_tokens = 0  # that were sent
        self.accepted = 0
        self._scheduler = scheduler
        self._enabled = enabled
        self._costs = FrameCosts(scheduler.stages, scheduler.max_in_flight)
        self._trips = deque[_Trip]()
        self._lap_seconds = Average()
        self._catch_up_steps = 0  # left, until the next frame returns

        # The time and the tokens from one frame of a lone sequence to its next.
        self._seconds_between = Average()
        self._tokens_between = Average()
        self._lone_sequence: Sequence | None = None
        self._last_return = 0.0

    @property
    def lap_seconds(self) -> float:
        """The time of one token alone in the ring."""
        return self._lap_seconds.value

    def plan(self, now: float) -> Sequence | None:
        """Sets each sequence's `planned_rows`. Returns one for which the draft model should first run a step."""
        scheduler = self._scheduler
        if not (self._enabled and self._costs.known) or scheduler.full:
            return None
        running = scheduler.running
        for sequence in running:
            sequence.planned_rows = 0
        if scheduler.waiting or not all(s.decoding and s.status is SequenceStatus.RUNNING for s in running):
            return None  # prefill leaves no arithmetic to spare
        if len(running) > max(1, scheduler.stages // 2):
            self._plan_group(scheduler.next_decode_group())
            return None
        wanting = [s for s in running if self._plan_one(s, now, may_use_model=s is running[0])]
        return wanting[0] if wanting else None

    def sent(self, step: Step, began: float, now: float) -> None:
        due_at = now
        only_decodes = all(sequence.decoding for sequence in step.sequences)
        if self._costs.known and only_decodes:
            laps, spacings = self._costs.table(len(step.tokens))
            due_at = max([began + laps[-1], *(trip.due_at + spacings[-1] for trip in self._trips)])
        self._trips.append(
            _Trip(
                step,
                now,
                head_seconds=now - began,
                due_at=due_at,
                alone=not self._trips,
                only_decodes=only_decodes,
            )
        )
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            self.draft_tokens += max(0, span.end - max(span.position, len(sequence.tokens)))

    def returned(
        self,
        sampled: Mapping[Sequence, list[Token]],
        *,
        arrived_at: float,
        other_seconds: float,
        sampling_seconds: float,
        now: float,
    ) -> None:
        """Learns from the oldest frame, before the scheduler records it. `other_seconds` are the later stages'."""
        trip = self._trips.popleft()
        self._catch_up_steps = CATCH_UP_STEPS
        if not (sampled and trip.only_decodes):
            return
        rows = len(trip.step.tokens)
        away_seconds = arrived_at - trip.sent_at
        is_lone = len(self._scheduler.running) == 1
        if trip.alone and rows == 1 and is_lone:
            self._lap_seconds.add(trip.head_seconds + away_seconds + sampling_seconds)
        if not self._enabled:
            return

        self._costs.add(rows, trip.head_seconds + sampling_seconds, other_seconds)
        if trip.alone:
            self._costs.link_seconds.add(max(0, away_seconds - other_seconds))
        for sequence, tokens in sampled.items():
            drafts_sent = sequence.sent - len(sequence.tokens)
            self.accepted += min(self.proposer.learn(sequence, tokens), drafts_sent)
            if sequence is self._lone_sequence:
                self._seconds_between.add(now - self._last_return)
                self._tokens_between.add(len(tokens))
            self._lone_sequence = sequence if is_lone else None
            self._last_return = now

    def _plan_group(self, group: list[Sequence]) -> None:
        if not group:
            return
        for sequence in group:
            self.proposer.propose_ngrams(sequence, 0, GROUP_DRAFTS)
        laps, _ = self._costs.table(len(group) * (1 + GROUP_DRAFTS))
        chances = [self.proposer.chances(sequence) for sequence in group]
        for sequence, rows in zip(group, rows_for_group(chances, laps), strict=True):
            sequence.planned_rows = rows

    def _plan_one(self, sequence: Sequence, now: float, may_use_model: bool) -> bool:
        """Plans for a sequence that has the ring nearly to itself. Returns whether the draft model should run."""
        proposer = self.proposer
        laps, spacings = self._costs.table(MAX_ROWS)
        model_chance = proposer.model_chance(sequence)
        model_seconds = proposer.draft_seconds.value
        probing = proposer.probe_due(sequence)

        uses_model = False
        model_pays = model_chance * laps[1] > 2 * model_seconds
        if may_use_model and proposer.draft_model and (model_pays or probing):
            uses_model = proposer.draft_model.behind(sequence) <= CHUNK_TOKENS
            # It catches up while a frame is away. A ring of one has no such time.
            if (
                not uses_model
                and self._catch_up_steps
                and (sequence.in_flight or self._scheduler.stages == 1)
            ):
                self._catch_up_steps -= 1
                return True
        if sequence.in_flight and not FOLLOW_ON:
            return False

        first = sequence.sent - len(sequence.tokens) + 1  # the draft token that follows the span's first row
        least_chance = model_chance if uses_model else 0
        if not proposer.propose_ngrams(sequence, max(0, first - 1), MAX_ROWS, least_chance):
            uses_model = False
        chances = proposer.chances(sequence)
        proposed = len(chances)
        draft_seconds = [0.0] * proposed
        if uses_model:
            chances += [model_chance] * MODEL_HORIZON
            draft_seconds += [model_seconds] * MODEL_HORIZON
        if len(chances) < first:
            return False

        rows = rows_for_one(
            chances[first:],
            draft_seconds[first:],
            laps,
            spacings if FOLLOW_ON else laps,
            self._usual_token_seconds(laps[1]),
        )
        needs_model = first + rows - 1 > proposed
        if sequence.in_flight:
            seconds = model_seconds if needs_model else spacings[rows]
            if not self._working_ahead_pays(
                sequence, math.prod(chances[:first]), seconds, now, not needs_model
            ):
                return False
        sequence.planned_rows = rows
        return needs_model or (uses_model and probing)

    def _usual_token_seconds(self, plain_lap: float) -> float:
        if not self._tokens_between.value:
            return plain_lap
        return min(self._seconds_between.value / self._tokens_between.value, plain_lap)

    def _working_ahead_pays(
        self, sequence: Sequence, chance: float, seconds: float, now: float, sends_frame: bool
    ) -> bool:
        """Whether to spend `seconds` on what follows the draft tokens in flight, which all hold with `chance`.

        If they do, a step of the draft model is done already, or a frame is that much further round. If they
        don't, the head may be busy when it could start again.
        """
        due_in = [
            trip.due_at - now for trip in self._trips if any(s is sequence for s, _, _ in trip.step.live())
        ]
        gain = due_in[-1] if sends_frame else min(due_in[-1], seconds)
        laps, _ = self._costs.table(1)
        computing_share = 1 - self._costs.link_seconds.value / laps[1]
        loss = max(0, seconds - max(0, due_in[0])) + WASTE * computing_share**2 * seconds
        if (
            sends_frame
        ):  # part of a link's time is the nodes' own work, and a small model's token costs no more
            loss += min(self._costs.link_seconds.value, LINK_SECONDS * self._scheduler.stages)
        return chance * gain > (1 - chance) * loss
