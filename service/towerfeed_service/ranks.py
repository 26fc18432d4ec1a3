"""Keeps an attempt's ranks in step, and tells each its own part of every step."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from towerfeed_protos.limits import LEAD_STEPS
from towerfeed_protos.shares import Shares
from towerfeed_protos.v1.coordinator_pb2 import Progress, RankUpdate
from towerfeed_service.gathering import Joiner
from towerfeed_service.ledger import Step
from towerfeed_service.outbox import Outbox


@dataclass
class Rank:
    connection: int
    received: int
    barriers: int = 0
    workers: set[int] = field(default_factory=set)  # whose addresses it has been told


class Ranks:
    def __init__(self, joiners: list[Joiner], outbox: Outbox, addresses: Mapping[int, str]) -> None:
        join = joiners[0].join
        self.present = {j.join.rank: Rank(j.connection, j.join.position.step) for j in joiners}
        self.slowest = Progress(received=min(rank.received for rank in self.present.values()))
        self._shares = Shares(join.pipeline.batch_size, join.world_size, join.towers)
        self._outbox = outbox
        self._addresses = addresses
        self._changed = True

    @property
    def gate(self) -> int:
        """The first step that no rank may fetch yet."""
        return self.slowest.received + LEAD_STEPS

    def updates(self) -> Iterator[RankUpdate]:
        return (self._outbox.rank(rank.connection) for rank in self.present.values())

    def report(self, number: int, progress: Progress) -> None:
        rank = self.present[number]
        self._changed |= rank.received == self.slowest.received or progress.barriers > rank.barriers
        rank.received = max(rank.received, progress.received)
        rank.barriers = max(rank.barriers, progress.barriers)

    def remove(self, number: int) -> None:
        self._outbox.commands.hang_up.append(self.present.pop(number).connection)
        self._changed = True

    def settle(self) -> None:
        """Moves the gate and the barrier up to the slowest rank."""
        if not self._changed or not self.present:
            return
        self._changed = False
        ranks = self.present.values()
        slowest = Progress(received=min(rank.received for rank in ranks), barriers=min(rank.barriers for rank in ranks))
        if slowest != self.slowest:
            self.slowest = slowest
            for update in self.updates():
                update.slowest.CopyFrom(slowest)

    def deal(self, step: Step) -> None:
        starts = list(itertools.accumulate((piece.rows for piece in step.pieces), initial=0))
        for number, rank in self.present.items():
            if step.after.step <= rank.received:
                continue  # it had this step before the coordinator was restarted
            update = self._outbox.rank(rank.connection)
            manifest = update.manifests.add(epoch=step.epoch, count=step.count, after=step.after)
            row, *_, stop = self._shares.bounds(step.count, number)
            if row == stop:
                row, stop = 0, 1
            index = bisect.bisect_right(starts, row) - 1
            while row < stop:
                chunk, first, _ = step.pieces[index]
                rows = min(stop, starts[index + 1]) - row
                manifest.chunks.append(chunk.id)
                manifest.workers.append(chunk.holder)
                manifest.starts.append(first + row - starts[index])
                manifest.counts.append(rows)
                self._introduce(rank, update, chunk.holder)
                row, index = row + rows, index + 1

    def announce_move(self, chunk: int, worker: int) -> None:
        for rank in self.present.values():
            update = self._outbox.rank(rank.connection)
            update.moved[chunk] = worker
            self._introduce(rank, update, worker)

    def announce_gone(self, worker: int) -> None:
        for rank in self.present.values():
            if worker in rank.workers:
                rank.workers.remove(worker)
                self._outbox.rank(rank.connection).gone.append(worker)

    def _introduce(self, rank: Rank, update: RankUpdate, worker: int) -> None:
        if worker and worker not in rank.workers:
            rank.workers.add(worker)
            update.workers[worker] = self._addresses[worker]
