"""Keeps an attempt's ranks in step, and tells each its own part of every step."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from towerfeed_protos.limits import (
    CONSUMPTION_EVERY_S,
    LEAD_STEPS,
    LEAD_STEPS_MAX,
    RECONNECT_S,
    RESET_WAIT_S,
    ranks_pause_s,
)
from towerfeed_protos.ordering.batch_split import BatchSplit, data_rank_of
from towerfeed_protos.transport.channels import PING_TIMEOUT_S
from towerfeed_protos.v1.coordinator_pb2 import Manifest, Progress, RankUpdate
from towerfeed_service.jobs.manifests import Bounds, Heading, has_few_pieces, parts_of, whole_manifest
from towerfeed_service.jobs.rendezvous import Joiner
from towerfeed_service.outbox import Outbox
from towerfeed_service.stream.batcher import Step
from towerfeed_service.stream.tasks import Chunk

_ANNOUNCE_S = 0.1
_PACE_S = 0.25  # over which the job's speed is measured
_UNHURRIED_RANKS, _UNHURRIED_CHUNK_S = 250, 4  # from these on, one message a second goes to and from each rank
# gRPC does not say why a stream ended. A rank reports once a second, so one that was unheard for this long fell silent.
_SILENT_S = PING_TIMEOUT_S - 1


@dataclass
class Rank:
    """One rank of an attempt that has not left it."""

    connection: int
    data_rank: int
    received: int  # it has every step before this one
    reconnect_s: float
    barriers: int = 0  # how often it has come to the epoch barrier
    workers: set[int] = field(default_factory=set)  # whose addresses it has been told


class Ranks:
    """The ranks of one attempt, and how far the slowest of them has come."""

    def __init__(self, joiners: list[Joiner], outbox: Outbox, addresses: Mapping[int, str]) -> None:
        join = joiners[0].join
        self.present = {
            j.join.rank: Rank(
                j.connection, data_rank_of(j.join), j.join.position.step, j.join.reconnect_s or RECONNECT_S
            )
            for j in joiners
        }
        self.cut_off: dict[int, float] = {}  # those of them whose connection has broken, and by when each must be back
        self.slowest = Progress(received=min(rank.received for rank in self.present.values()))
        self.split = BatchSplit.of(join)
        self._part_bounds = functools.lru_cache(2)(functools.partial(_part_bounds, self.split))
        self._cut_steps = join.world_size > 1 and all(joiner.join.cuts_steps for joiner in joiners)
        self._outbox = outbox
        self._addresses = addresses
        self._changed, self._news_waits = True, False
        knows_lead = all(joiner.join.protocol_version > 1 for joiner in joiners)
        self._announced, self._announce_by = self.slowest, math.inf
        self._pause_s = self._usual_pause_s = ranks_pause_s(join.world_size)
        self._paused_at = -math.inf
        self._is_vast = join.world_size >= _UNHURRIED_RANKS and knows_lead
        self._at_barrier = False  # some ranks wait there
        self._may_lead_more = knows_lead and not 1 < join.world_size <= LEAD_STEPS
        self._paced = -math.inf, self.slowest.received  # when the speed was last measured, and at which step

    @property
    def prefetch_limit(self) -> int:
        """The first step that no rank may fetch yet."""
        return self.slowest.received + (self.slowest.lead or LEAD_STEPS)

    def are_due(self, now: float, has_news: bool) -> bool:
        """Returns whether the ranks may be sent more yet. If news must wait, asks for a poll when the pause ends."""
        paused_until = self._paused_at + (self._usual_pause_s if self._at_barrier else self._pause_s)
        if now >= paused_until:
            self._paused_at, self._news_waits = now, False
            return True
        self._news_waits |= has_news or self.slowest != self._announced
        if self._news_waits:
            self._outbox.commands.poll_by(paused_until - now)
        return False

    def fit_pause(self, chunk_s: Callable[[], float]) -> None:
        """Lengthens the pause of a job with very many ranks, while its chunks are long enough to hide the delay."""
        if self._is_vast:
            pause_s = CONSUMPTION_EVERY_S if chunk_s() >= _UNHURRIED_CHUNK_S else self._usual_pause_s
            self._changed |= pause_s != self._pause_s
            self._pause_s = pause_s

    def go_on_at_once(self) -> None:
        """Asks for another poll without the usual pause, since this one has stopped in the middle of its work."""
        self._paused_at = -math.inf
        self._outbox.commands.poll_by(0)

    def updates(self) -> Iterator[RankUpdate]:
        """Yields the update that each rank is about to be sent, to be filled in."""
        return (self._outbox.rank(rank.connection) for rank in self.present.values())

    def report(self, number: int, progress: Progress) -> None:
        rank = self.present[number]
        self._changed |= rank.received == self.slowest.received or progress.barriers > rank.barriers
        rank.received = max(rank.received, progress.received)
        if progress.barriers > rank.barriers:
            rank.barriers, self._at_barrier = progress.barriers, True

    def disconnect(self, number: int, unheard_s: float, now: float) -> None:
        """Starts the wait for a rank. It is short after a reset, which is also what a killed trainer causes."""
        rank = self.present[number]
        was_silent = unheard_s > _SILENT_S
        self.cut_off[number] = now + (rank.reconnect_s if was_silent else min(RESET_WAIT_S, rank.reconnect_s))

    def reconnect(self, joiner: Joiner) -> Rank:
        """Moves a rank to its new connection, on which it has been told nothing yet."""
        rank = self.present[joiner.join.rank]
        self._outbox.commands.hang_up.append(rank.connection)  # the rank may have seen it break first
        rank.connection, rank.workers = joiner.connection, set()
        self.cut_off.pop(joiner.join.rank, None)
        self.report(joiner.join.rank, Progress(received=joiner.join.position.step))
        return rank

    def remove(self, number: int) -> None:
        self._outbox.commands.hang_up.append(self.present.pop(number).connection)
        self._changed = True

    def update_slowest(self, now: float) -> None:
        """Moves the prefetch limit and the epoch barrier up to the slowest rank."""
        if self._changed and self.present:
            self._changed = False
            ranks = self.present.values()
            received, barriers = min(rank.received for rank in ranks), min(rank.barriers for rank in ranks)
            self._at_barrier = self._at_barrier and any(rank.barriers > barriers for rank in ranks)
            self.slowest = Progress(received=received, barriers=barriers, lead=self._lead(received, now))
            self.slowest.unhurried = self._pause_s > self._usual_pause_s

    def announce_slowest(self, now: float) -> None:
        """Tells the ranks how far the slowest one is.

        The news waits a moment for another message to travel with, unless it opens the epoch barrier.
        """
        if self.slowest == self._announced:
            return
        commands, first = self._outbox.commands, next(iter(self.present.values()), None)
        self._announce_by = min(self._announce_by, now + _ANNOUNCE_S)
        if (
            now >= self._announce_by
            or self.slowest.barriers > self._announced.barriers
            or (first and first.connection in commands.to_ranks)
        ):
            self._announced, self._announce_by = self.slowest, math.inf
            for update in self.updates():
                update.slowest.CopyFrom(self.slowest)
        else:
            commands.poll_by(self._announce_by - now)

    def dispatch(self, steps: Iterable[Step], chunks: Mapping[int, Chunk], ranks: Collection[Rank]) -> None:
        """Sends each of these ranks its manifests of some consecutive steps, except those that it has received."""
        for whole, some in itertools.groupby(steps, lambda step: self._cut_steps and has_few_pieces(step.runs)):
            if whole:
                self._send_whole(list(some), chunks, ranks)
            else:
                for step in some:
                    self._send_parts(step, chunks, ranks)

    def announce_move(self, chunk: int, worker: int) -> None:
        """Tells the ranks which worker has computed a lost chunk again."""
        for rank in self.present.values():
            update = self._outbox.rank(rank.connection)
            update.moved[chunk] = worker
            self._introduce(rank, update, worker)

    def announce_gone(self, worker: int) -> None:
        for rank in self.present.values():
            if worker in rank.workers:
                rank.workers.remove(worker)
                self._outbox.rank(rank.connection).gone.append(worker)

    def _send_whole(self, steps: list[Step], chunks: Mapping[int, Chunk], ranks: Collection[Rank]) -> None:
        """Sends all ranks the same manifests, so that the cost grows with steps plus ranks and not their product."""
        shared = RankUpdate(manifests=[whole_manifest(step.runs, _heading(step, chunks)) for step in steps])
        holders, encoded = {one for m in shared.manifests for one in m.workers}, shared.SerializeToString()
        for rank in ranks:
            if rank.received < steps[0].after.step:
                (update := self._outbox.rank(rank.connection)).MergeFromString(encoded)
            else:  # it had some of them before its connection broke
                update = self._outbox.rank(rank.connection)
                update.manifests.extend(one for one in shared.manifests if rank.received < one.after.step)
            for holder in holders - rank.workers:
                self._introduce(rank, update, holder)

    def _send_parts(self, step: Step, chunks: Mapping[int, Chunk], ranks: Collection[Rank]) -> None:
        after = step.after.step
        if not (lacking := [rank for rank in ranks if rank.received < after]):
            return
        bounds = self._part_bounds(step.runs.examples)
        parts = parts_of(step.runs, [bounds[rank.data_rank] for rank in lacking], _heading(step, chunks))
        for part, rank in enumerate(lacking):
            update = self._outbox.rank(rank.connection)
            for holder in parts.write(update.manifests.add(), part):
                if holder not in rank.workers:
                    self._introduce(rank, update, holder)

    def _lead(self, received: int, now: float) -> int:
        """Returns a prefetch limit that lasts while a report and the next manifests travel, or 0 for the usual one."""
        since, step = self._paced
        if not self._may_lead_more or now - since < _PACE_S + self._pause_s:
            return self.slowest.lead
        self._paced = now, received
        steps = int((received - step) / (now - since) * (_ANNOUNCE_S + 4 * self._pause_s))
        return min(steps, LEAD_STEPS_MAX) if steps > LEAD_STEPS else 0

    def _introduce(self, rank: Rank, update: RankUpdate, worker: int) -> None:
        if worker and worker not in rank.workers:
            rank.workers.add(worker)
            update.workers[worker] = self._addresses[worker]


def _heading(step: Step, chunks: Mapping[int, Chunk]) -> Heading:
    sizes = [] if step.runs.sizes is None else step.runs.sizes.max(axis=0).tolist()
    common = Manifest(epoch=step.epoch, count=step.runs.examples, after=step.after, sizes=sizes)
    return Heading(common, lambda chunk: chunks[chunk].holder)


def _part_bounds(split: BatchSplit, count: int) -> Bounds:
    return [split.fetched(count, data_rank) for data_rank in range(split.data_size)]
