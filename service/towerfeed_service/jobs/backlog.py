"""Decides which of a job's chunks is to be leased next, and how far ahead of the steps its workers may run."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from towerfeed_protos.errors import PipelineError
from towerfeed_protos.limits import MIB, TURN_S
from towerfeed_protos.v1.coordinator_pb2 import TaskResult
from towerfeed_service.jobs.chunk_size import ChunkSizer
from towerfeed_service.stream.ledger import Ledger
from towerfeed_service.stream.tasks import FAILURES_TO_FAIL, FAILURES_TO_SPLIT, Chunk

# Where bytes are not the limit, planning stops once there are this many chunks and a spare step or block.
_CHUNKS_AHEAD_PER_WORKER = 6
# Of large chunks, a worker holds only as many as fit these bytes. It needs three: one sent, one ready, one running.
_BYTES_AHEAD_PER_WORKER = 96 * MIB
_CHUNKS_AHEAD_PER_WORKER_MIN = 3
# A filter that drops everything makes chunks without rows, which never add up to a spare step.
_CHUNKS_PER_WORKER_MAX = 256
_SINGLES_MAX = 1024  # a larger chunk is first split into parts of this size, or splitting it would hold up every job
_LEDGERS_TRIED_MAX = 16  # for one chunk. Each that waits for a window has asked for it to be indexed.


class Offer(NamedTuple):
    """A chunk that a job would like to have leased."""

    chunk: Chunk | None  # None for one that is yet to be planned
    size_bytes: int  # that its rows are expected to take
    urgent: bool  # it is leased even if the queues are full, since later chunks may be what fills them


class Backlog:
    """One job's chunks, from when they are planned until no rank needs them."""

    def __init__(self, ledgers: Sequence[Ledger], sizers: Sequence[ChunkSizer]) -> None:
        """Each ledger has a sizer of its own, since the records of two sources may differ in cost."""
        self.live: dict[int, Chunk] = {}  # planned and not retired, by id
        self._ledgers, self._sizers = ledgers, sizers
        self._covers, self._changed, self._workers = np.full(len(ledgers), math.inf), set[int](), 0
        for ledger in ledgers:
            ledger.watch(self._changed)
        # All are in the order of the stream.
        self._unleased: list[Chunk] = []  # lost, split, or waiting for their host
        self._lost: list[Chunk] = []  # those of them that ran before, so that a dispatched step may name their rows
        self._suspects: list[Chunk] = []  # workers keep dying while they run these

    def sizer(self, chunk: Chunk) -> ChunkSizer:
        return self._sizers[chunk.record_range.part]

    def chunk_s(self, workers: int) -> float:
        """Returns how long the shortest of the next chunks is expected to take."""
        return min(sizer.seconds(sizer.chunk_records(workers)) for sizer in self._sizers)

    def offer(
        self, starved: bool, more: bool, workers: int, shared: bool, placeable: Callable[[Chunk], bool]
    ) -> Offer | None:
        """Returns the chunk to lease next, or None if the job is far enough ahead.

        Args:
            starved: The slowest rank's next step has not been cut.
            more: The ranks want steps that have not been cut.
            workers: The size of the pool.
            shared: Other jobs use the pool too.
            placeable: Says whether some worker can take a chunk now.
        """
        for chunks in (self._unleased, self._lost, self._suspects):
            while chunks and not chunks[0].wanted:
                del chunks[0]
        # Lost chunks go first. Full queues may hold back an earlier one, which a mix may not need for a long time.
        runnable = itertools.chain(self._before_suspects(self._lost), self._before_suspects(self._unleased))
        if first := next((chunk for chunk in runnable if chunk.wanted and placeable(chunk)), None):
            # With several ledgers, the step may be waiting for any chunk behind this one.
            is_awaited = len(self._ledgers) > 1 or self._ledger(first).is_wanted_now(first)
            delays_a_lost_one = bool(self._lost and self._suspects)
            urgent = first.result is not None or delays_a_lost_one or (starved and is_awaited)
            return Offer(first, self.sizer(first).queued_bytes(first.records), urgent)
        if self._suspects or not more or (part := next(self._by_need(workers), None)) is None:
            return None
        ledger, sizer = self._ledgers[part], self._sizers[part]
        size_bytes = sizer.queued_bytes(records := sizer.chunk_records(workers))
        ahead = len(self.live) - (len(self._ledgers) - 1)  # each ledger is in the middle of a chunk
        fitting = max(_BYTES_AHEAD_PER_WORKER // max(size_bytes, 1), _CHUNKS_AHEAD_PER_WORKER_MIN)
        # A chunk may wait for another job's turn. If the job ran dry meanwhile, it would lose its share of the pool.
        for_turns = shared * 2 * TURN_S / max(sizer.seconds(records), 1e-3)
        if ahead >= workers * min(fitting, _CHUNKS_AHEAD_PER_WORKER + for_turns) and self._covers[part] >= 1:
            return None
        if ahead >= _CHUNKS_PER_WORKER_MAX * workers and (not starved or len(ledger.pending) >= 2 * workers):
            return None
        return Offer(None, size_bytes, urgent=starved and ledger.spare_examples < 0)

    def plan(self, workers: int) -> list[Chunk]:
        """Plans the next range of the ledger that needs it most. Returns its chunks, or none while it is indexed."""
        for part in itertools.islice(self._by_need(workers), _LEDGERS_TRIED_MAX):
            sizer = self._sizers[part]
            if chunks := self._ledgers[part].plan(sizer.chunk_records(workers), sizer.rows_per_record):
                self.live.update({chunk.id: chunk for chunk in chunks})
                self._unleased += chunks
                return chunks
        return []

    def take(self, chunk: Chunk) -> None:
        """Notes that an offered chunk is being leased."""
        self._unleased.remove(chunk)
        if chunk in self._lost:
            self._lost.remove(chunk)

    def put_back(self, chunk: Chunk) -> None:
        """Offers a chunk again if it has lost its last lease or its rows. One that kills workers is split."""
        is_divisible = chunk.record_range.records > self._ledger(chunk).planner.group_records or bool(chunk.cache)
        # It is split even while a frozen worker still has a lease on it, or it would go on killing others whole.
        splits = chunk.result is None and chunk.failures >= FAILURES_TO_SPLIT and is_divisible
        if not chunk.wanted or (chunk.workers and not splits) or chunk in self._unleased:
            return
        if chunk.result is not None and chunk.failures >= FAILURES_TO_FAIL:
            raise PipelineError(
                f"Workers keep dying under the chunk from {chunk.result.first_row} on, although it ran once before. "
                "Check their memory, and that the pipeline's functions are deterministic."
            )
        if splits:
            self._split(chunk, 1, self.sizer(chunk).rows_per_record)
        else:
            self._queue([chunk])

    def split_oversized(self, chunk: Chunk, result: TaskResult) -> None:
        """Splits a chunk that a worker handed back: into single records, unless the result says what would fit."""
        sizer = self.sizer(chunk)
        made, records, rows_per_record = result.chunk, 1, sizer.rows_per_record
        if made.size_bytes:
            own = len(made.offsets) if made.partial else chunk.record_range.records
            rows = sum(made.counts) if made.counts else own
            sizer.measure(own, result.seconds, rows, made.size_bytes, made.read_bytes)
            records, rows_per_record = max(1, min(sizer.chunk_records(1), own // 2)), rows / own
        self._split(chunk, records, rows_per_record)

    def computed(self, chunk: Chunk, result: TaskResult) -> None:
        """Records the result of a chunk that has run to its end, and so is not what kills workers."""
        made = result.chunk
        self._ledger(chunk).record(chunk, made)
        self.sizer(chunk).measure(chunk.records, result.seconds, chunk.rows, made.size_bytes, made.read_bytes)
        chunk.failures = 0
        for chunks in (self._unleased, self._lost, self._suspects):
            if chunk in chunks:
                chunks.remove(chunk)

    def head(self) -> Chunk | None:
        """Returns the earliest chunk that is not ready to be fetched."""
        return min((chunk for chunk in self.live.values() if chunk.wanted), key=lambda c: c.place, default=None)

    def _ledger(self, chunk: Chunk) -> Ledger:
        return self._ledgers[chunk.record_range.part]

    def _before_suspects(self, chunks: list[Chunk]) -> Iterator[Chunk]:
        """Nothing runs past a chunk that kills workers, so that a job full of them kills only one worker at a time."""
        return itertools.takewhile(lambda chunk: not self._suspects or chunk.place <= self._suspects[0].place, chunks)

    def _by_need(self, workers: int) -> Iterator[int]:
        """Yields the ledger that has planned least for what it is asked for, and then those that fall short too."""
        if workers != self._workers:
            self._workers = workers
            self._changed.update(range(len(self._ledgers)))
        while self._changed:
            part = self._changed.pop()
            self._covers[part] = self._cover(self._ledgers[part], self._sizers[part])
        if self._covers[first := int(self._covers.argmin())] < math.inf:
            yield first
            yield from (part for part in np.flatnonzero(self._covers < 0).tolist() if part != first)

    def _cover(self, ledger: Ledger, sizer: ChunkSizer) -> float:
        """Returns how many more times a ledger's plans would cover what it was asked for, or inf if it may not plan."""
        if not ledger.wanted or not ledger.can_plan:
            return math.inf
        unmeasured_max = max(2 * self._workers // len(self._ledgers), 1)
        if not sizer.measured and sum(len(chunks) for _, chunks in ledger.pending) >= unmeasured_max:
            return math.inf
        return ledger.spare_examples / ledger.wanted

    def _split(self, chunk: Chunk, records: int, rows_per_record: float) -> None:
        # A chunk that kills workers is split into single records, so that the error can name one.
        is_suspect = chunk.failures >= FAILURES_TO_SPLIT
        if is_suspect or records == 1:
            records = 1 if chunk.record_range.records <= _SINGLES_MAX else _SINGLES_MAX
        parts = self._ledger(chunk).split(chunk, records, rows_per_record)
        for part in parts:
            part.failures = FAILURES_TO_SPLIT if is_suspect else 0
            self.live[part.id] = part
        self._queue(parts)

    def _queue(self, chunks: list[Chunk]) -> None:
        self._unleased = sorted(self._unleased + chunks, key=lambda chunk: chunk.place)
        if chunks[0].result is not None:
            self._lost = sorted(self._lost + chunks, key=lambda chunk: chunk.place)
        if chunks[0].failures >= FAILURES_TO_SPLIT and chunks[0] not in self._suspects:
            self._suspects = sorted(self._suspects + chunks, key=lambda chunk: chunk.place)
