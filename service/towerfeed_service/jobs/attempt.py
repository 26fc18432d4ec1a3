"""Runs one attempt of a job: from the moment that its ranks have all joined, to its last step."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

from towerfeed_protos.elements.columns import row_bytes
from towerfeed_protos.errors import Cancelled, Error, PeerError, to_failure
from towerfeed_protos.limits import check_step_bytes
from towerfeed_protos.ordering.share_schedule import WHOLE
from towerfeed_protos.pipeline.epochs import examples_per_epoch
from towerfeed_protos.v1.coordinator_pb2 import (
    JobStatus,
    Leave,
    LoadTask,
    Plan,
    RankUpdate,
    Roster,
    ShardList,
    Stop,
    Task,
)
from towerfeed_service.jobs.backlog import Backlog, Offer
from towerfeed_service.jobs.carry_over import carried_over, changes_since, keep_slots, listed
from towerfeed_service.jobs.catalog import Catalog
from towerfeed_service.jobs.chunk_size import ChunkSizer
from towerfeed_service.jobs.fingerprint import fingerprint
from towerfeed_service.jobs.isolation import isolated
from towerfeed_service.jobs.ranks import Ranks
from towerfeed_service.jobs.rendezvous import Joiner
from towerfeed_service.jobs.skip_log import SkipLog
from towerfeed_service.monitoring.throughput import Throughput
from towerfeed_service.outbox import Outbox
from towerfeed_service.stream.batcher import Batcher, Step
from towerfeed_service.stream.blocks import PIECE_EXAMPLES
from towerfeed_service.stream.layers import Layers
from towerfeed_service.stream.reorder import block_size
from towerfeed_service.stream.tasks import Chunk, SetupTask

_log = logging.getLogger(__name__)
_WARNINGS_MAX = 100


class Attempt:
    """One set of ranks that read a job in step. A seek, or a restart of the ranks, begins another attempt."""

    # These exist once `planned` is true.
    _layers: Layers
    batcher: Batcher
    backlog: Backlog
    load: SetupTask

    def __init__(
        self,
        id: str,
        joiners: list[Joiner],
        outbox: Outbox,
        ids: Iterator[int],
        addresses: Mapping[int, str],
        queue_bytes_max: int,
    ):
        self.id = id
        self.number = next(ids)
        self.join = joiners[0].join
        self.name = self.join.job or id
        self.priority = self.join.priority or 1
        self.roster = Roster(attempt=id, members=[joiner.join.member for joiner in joiners])
        self.ranks = Ranks(joiners, outbox, addresses)
        # After a restart of the coordinator, some ranks may be ahead of others, and some may not have had a plan.
        earliest = min((joiner.join for joiner in joiners), key=lambda join: join.position.step)
        self._start = earliest.position
        self._resuming = [join for join in (earliest, *(j.join for j in joiners)) if join.HasField("fingerprint")]
        if self._resuming:
            keep_slots(self.join.pipeline, self._resuming[0].fingerprint)
        self.catalog = Catalog(self.join.pipeline, self.join.seed, self.warn_once)
        self.throughput = Throughput()
        self.planned = False
        self.error: Error | None = None
        self.leases_lost = 0

        self._outbox = outbox
        self._ids, self._queue_bytes_max = ids, queue_bytes_max
        self._stop_step: int | None = None
        # For a rank that joins again: what all ranks have been told, and the steps that the slowest of them lacks.
        self._told = RankUpdate()
        self._unreceived: deque[Step] = deque()
        self._skip_log = SkipLog(self.warn)
        self._warned: set[str] = set()

        self._tell(RankUpdate(roster=self.roster, slowest=self.ranks.slowest))

    @property
    def needs_workers(self) -> bool:
        return bool(self.ranks.present) and not self._stopped_by(self.ranks.slowest.received)

    @property
    def starved(self) -> bool:
        """Whether the slowest rank's next step has not been cut yet."""
        return self.batcher.step <= self.ranks.slowest.received

    @property
    def awaited(self) -> list[Chunk]:
        """The chunks that the next step waits for, if it waits."""
        pending = self._layers.awaited.pending
        return pending[0][1] if pending else []

    def isolated(self) -> AbstractContextManager[None]:
        """Returns a context in which any exception fails this attempt, and nothing else."""
        return isolated(self.name, self.fail)

    def plan(self, incarnation: int) -> None:
        """Builds the stream once the catalog is complete. Raises if the state to resume is from another stream."""
        join, pipeline, components = self.join, self.join.pipeline, self.catalog.components
        for component in components:
            if not component.window_shards and not component.pass_records:
                raise component.empty()
        plan = Plan(incarnation=incarnation, fingerprint=fingerprint(pipeline, join.seed, self.catalog))
        self._resume(plan)
        self._check_packed_mix()
        epochs = join.epochs if join.HasField("epochs") else None
        self._layers = Layers(pipeline, components, join.seed, self._start, epochs, self._ids)
        self.batcher = self._layers.batcher
        shares = [max(weights) / WHOLE for weights in zip(*(one.weights for one in pipeline.shares), strict=True)]
        sources = 1 if shares else len(components)
        sizers = [ChunkSizer(join.chunk_records, self._queue_bytes_max, share, sources) for share in shares or [1]]
        self.backlog = Backlog(self._layers.ledgers, sizers)
        lists = [ShardList(shards=shards) for component in components for shards in component.shards]
        load = LoadTask(pipeline=pipeline, seed=join.seed, shards=lists)
        self.load = SetupTask(task=Task(load=load), doing="loading the pipeline's functions")
        self.planned = True
        if (examples := examples_per_epoch(pipeline, components[0].pass_records)) is not None:
            plan.examples_per_epoch, plan.steps_per_epoch = examples, -(-examples // pipeline.batch_size)
        self._tell(RankUpdate(plan=plan))

    def advance(self) -> list[Chunk]:
        """Dispatches the steps that are ready, up to the prefetch limit. Returns the chunks that no rank needs now."""
        batcher, received, runs = self.batcher, self.ranks.slowest.received, 0
        steps: list[Step] = []
        while batcher.step < self.ranks.prefetch_limit and not self._stopped_by(batcher.step):
            if runs >= PIECE_EXAMPLES // 2:  # other jobs must not wait while many steps of scattered rows are written
                self.ranks.go_on_at_once()
                break
            step = self._layers.cut()
            self._report_skipped(step)
            if step is None:
                if batcher.is_busy:
                    self.ranks.go_on_at_once()
                break
            steps.append(step)
            runs += len(step.runs.table)
        self._dispatch(steps)
        self._check_step_bytes()
        if batcher.finished or batcher.error:
            self._stop(batcher.step, batcher.error)
        while len(self._unreceived) > max(0, batcher.step - received):
            self._unreceived.popleft()
        retired = self._layers.retire(received)
        for chunk in retired:
            del self.backlog.live[chunk.id]
        return retired

    def offer(self, workers: int, shared: bool, placeable: Callable[[Chunk], bool]) -> Offer | None:
        """Returns the chunk that should be leased next, if any should. `Backlog.offer` describes the arguments."""
        return self.backlog.offer(self.starved, not self._stopped_by(self.batcher.step), workers, shared, placeable)

    def fit_pause(self, workers: int) -> None:
        if self.planned:
            self.ranks.fit_pause(lambda: self.backlog.chunk_s(workers))

    def rejoin(self, joiner: Joiner) -> None:
        """Takes a rank back whose connection broke, and tells it again all that it may have missed."""
        number = joiner.join.rank
        if number not in self.ranks.present or self.roster.members[number] != joiner.join.member:
            raise self.error or PeerError(f"Rank {number} has left job {self.name!r}, and cannot come back.")
        _log.info("Job %r: rank %d is back.", self.name, number)
        rank, update = self.ranks.reconnect(joiner), self._outbox.rank(joiner.connection)
        update.MergeFrom(self._told)
        update.slowest.CopyFrom(self.ranks.slowest)
        if self._unreceived:
            self.ranks.dispatch(self._unreceived, self.backlog.live, [rank])

    def check_cut_off(self, now: float) -> None:
        """Fails the attempt if a rank has been away for too long."""
        if late := [number for number, deadline in self.ranks.cut_off.items() if now > deadline]:
            raise PeerError(
                f"Rank {late[0]} of job {self.name!r} died or lost its connection to the coordinator. "
                "Start all ranks again from the last saved state."
            )

    def leave(self, rank: int, leave: Leave) -> None:
        """Lets a rank go. The other ranks get the steps that it took, and then an error."""
        self.ranks.remove(rank)
        if self.ranks.present:
            why = f" because of {leave.reason}" if leave.reason else ""
            error = PeerError(
                f"Rank {rank} of job {self.name!r} left before step {leave.step}{why}. "
                "All ranks must take the same steps; start them again from the last saved state."
            )
            self._stop(leave.step, error, fails_the_job=False)

    def fail(self, error: Error) -> None:
        """Stops every rank at once."""
        if self.ranks.present:
            _log.warning("Job %r failed: %s", self.name, error)
            self.error = error if isinstance(error, Cancelled) else self.error or error
            for rank in self.ranks.present.values():
                self._outbox.refuse(rank.connection, error)
            self.ranks.present.clear()
            self.ranks.cut_off.clear()

    def warn(self, text: str) -> None:
        """Logs a warning in the service, and on every rank."""
        _log.warning("Job %r: %s", self.name, text)
        self._tell(RankUpdate(warnings=[text]))
        del self._told.warnings[:-_WARNINGS_MAX]

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _WARNINGS_MAX:
            self._warned.add(text)
            self.warn(text)

    def status(self) -> JobStatus:
        status = JobStatus(
            name=self.name,
            attempt=self.id,
            owner=self.join.owner,
            priority=self.priority,
            world_size=self.join.world_size,
            received={number: rank.received for number, rank in self.ranks.present.items()},
            enqueue_epoch=self._start.epoch,
            dequeue_epoch=self._start.epoch,
            leases_lost=self.leases_lost,
            skipped_count=self._skip_log.count,
            skipped=self._skip_log.latest,
        )
        with self.isolated():
            self.throughput.describe(status, {n: rank.data_rank for n, rank in self.ranks.present.items()})
            if self.planned:
                last = self.join.epochs - 1 if self.join.epochs else self._layers.planning_epoch
                status.enqueue_epoch = min(self._layers.planning_epoch, last)
                status.dequeue_epoch = min(self._unreceived[0].epoch if self._unreceived else self.batcher.epoch, last)
        if self.error:
            status.phase = "cancelled" if isinstance(self.error, Cancelled) else "failed"
            status.error = to_failure(self.error).message
        elif self.ranks.present:
            status.phase = "running" if self.planned else "indexing"
        else:
            status.phase = "finished"
        return status

    def _resume(self, plan: Plan) -> None:
        """Checks the state to resume, if there is one, and moves the start into a mix that has changed."""
        if not self._resuming:
            return
        stored, now = self._resuming[0].fingerprint, plan.fingerprint
        if changes := changes_since(stored, now, self._resuming[0].allow_changes):
            self._start = carried_over(self._start, stored, now, self.join.pipeline)
            plan.start.CopyFrom(self._start)
            self.warn(f"The run goes on from step {self._start.step} with changes: {listed(changes)}.")
            if strict := next((join for join in self._resuming if not join.allow_changes), None):
                changes_since(strict.fingerprint, now, allowed=False)
        elif now.options and not stored.options:
            self.warn(
                "The state comes from a release that did not store the options which windows are read with. "
                "Make sure that options such as skip_header_lines are as they were when the run started."
            )

    def _check_packed_mix(self) -> None:
        """Warns if best fit would see several passes of one source at once, since it puts equal lengths together."""
        pipeline = self.join.pipeline
        for weight, component in zip(pipeline.weights, self.catalog.components, strict=False):
            if 0 < component.pass_records * sum(pipeline.weights) < pipeline.packing.block * weight:
                self.warn_once(
                    f"A source of the mix has only {component.pass_records:,} records, so it starts again within a "
                    "block of pack(), and copies of a document may share a row. Write pack() on each source."
                )

    def _tell(self, news: RankUpdate) -> None:
        for update in (self._told, *self.ranks.updates()):
            update.MergeFrom(news)

    def _dispatch(self, steps: list[Step]) -> None:
        if steps and not self._told.HasField("spec") and (spec := self._layers.first_row.spec):
            self._tell(RankUpdate(spec=spec))
        self._unreceived += steps
        self.ranks.dispatch(steps, self.backlog.live, self.ranks.present.values())

    def _stopped_by(self, step: int) -> bool:
        return self._stop_step is not None and self._stop_step <= step

    def _stop(self, step: int, error: Error | None, fails_the_job: bool = True) -> None:
        """Ends the stream before `step`. A rank that leaves fails no job, since the others may stop there too."""
        if self._stopped_by(step):
            return
        self._stop_step = step
        if error and fails_the_job:
            _log.warning("Job %r fails at step %d: %s", self.name, step, error)
            self.error = error
        self._tell(RankUpdate(stops=[Stop(step=step, failure=to_failure(error) if error else None)]))

    def _check_step_bytes(self) -> None:
        """Raises early if a step will be too large, since workers would make its rows whatever their budgets."""
        join, spec, split = self.join, self._layers.first_row.spec, self.ranks.split
        if spec is None:
            return
        rows = split.tower_rows * split.towers
        # Strings have no size in advance. What waits in the ledger is at most a step or a block, and the next.
        held_steps = 2 * max(1, block_size(join.pipeline) // join.pipeline.batch_size)
        seen_bytes = self._layers.awaited.waiting_bytes // (held_steps * split.data_size)
        fixed_bytes = 0 if self._told.HasField("spec") else rows * sum(map(row_bytes, spec.columns))
        check_step_bytes(max(seen_bytes, fixed_bytes))

    def _report_skipped(self, step: Step | None) -> None:
        for skipped in self._layers.take_skipped():
            self._skip_log.add(skipped)
        if step and step.after.epoch > step.epoch:
            self._skip_log.end_epoch()
