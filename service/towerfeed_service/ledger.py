"""Cuts the stream of examples into steps."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from towerfeed_protos.errors import DataError, Error, PipelineError, StateError, from_failure
from towerfeed_protos.passes import ENDLESS, Passes
from towerfeed_protos.structure import describe_difference
from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, Fault, SkippedRecord
from towerfeed_protos.v1.pipeline_pb2 import Pipeline, Position
from towerfeed_protos.v1.rows_pb2 import ElementSpec
from towerfeed_service.work import Chunk


class Piece(NamedTuple):
    chunk: Chunk
    start: int
    rows: int


@dataclass(frozen=True)
class Step:
    epoch: int
    count: int
    pieces: list[Piece]
    after: Position


@dataclass
class _Entry:
    """A chunk in the running sum: its rows `next` to `stop` are in no step yet."""

    chunk: Chunk
    ends: NDArray[np.int64]  # rows up to the end of each record
    next: int
    stop: int
    size_bytes: int


class Ledger:
    """Chunks are planned in the stream's order and finish in any; steps come out the same."""

    def __init__(self, pipeline: Pipeline, records: int, start: Position, epochs: int | None, ids: Iterator[int]):
        self.passes = Passes.of(pipeline.extent, records)
        self.epoch = start.epoch
        self.step = start.step  # the next to be cut
        self.planned = (start.epoch, start.record)  # where the next chunk starts
        self.pending: deque[Chunk] = deque()  # planned, and not yet in the sum
        self.spec: ElementSpec | None = None
        self.error: Error | None = None  # what stands in place of the next step
        self.waiting_bytes = 0  # of the chunks in the sum that no step has used up
        self.skipped: list[SkippedRecord] = []  # for the caller to take

        self._batch_size = pipeline.batch_size
        # A step is cut once it is known whether it ends its epoch, that is whether another could follow.
        self._least_step = pipeline.batch_size if pipeline.drop_remainder else 1
        self._skips_max = pipeline.source.skip_bad_records
        self._examples_max = pipeline.extent.epoch_examples
        self._records, self._start, self._epochs, self._ids = self.passes.epoch_records, start, epochs, ids

        self._entries: deque[_Entry] = deque()
        self._rows = 0  # in the entries
        self._pending_rows = 0.0
        self._entered = start.record
        self._whole_epoch = not (start.record or start.example)  # and no step of it is cut yet
        self._examples = start.examples  # of this epoch, in the steps that are cut
        # Of the pass that is being entered: whether it has given an example, and its bad records.
        self._pass_gave = bool(start.record % self.passes.pass_records or start.example)
        self._pass_skips = start.skipped
        # The last bad record before the cursor and those after it, each with the count of its pass up to there.
        self._skips: deque[tuple[int, int]] = deque([(start.record - 1, start.skipped)])
        self._fault: Error | None = None
        self._spent: deque[tuple[int, Chunk]] = deque()  # with the last step that needs each

    @property
    def finished(self) -> bool:
        return self._epochs is not None and self.epoch >= self._epochs

    @property
    def can_plan(self) -> bool:
        return self._fault is None and (self._epochs is None or self.planned[0] < self._epochs)

    @property
    def steps_planned(self) -> float:
        """About how many more steps could be cut if every planned chunk were done."""
        return (self._rows + self._pending_rows - self._least_step) / self._batch_size

    def plan(self, records: int, rows_per_record: float) -> Chunk:
        epoch, start = self.planned
        stop = min(start + records, self.passes.pass_stop(start))
        self.planned = (epoch, stop) if stop < self._records else (epoch + 1, 0)
        chunk = Chunk(id=next(self._ids), epoch=epoch, start=start, stop=stop, rows=(stop - start) * rows_per_record)
        self.pending.append(chunk)
        self._pending_rows += chunk.rows
        return chunk

    def split(self, chunk: Chunk) -> list[Chunk]:
        """Replaces a chunk that never finished by one for each of its records."""
        rows = chunk.rows / chunk.records
        parts = [
            Chunk(id=next(self._ids), epoch=chunk.epoch, start=record, stop=record + 1, rows=rows)
            for record in range(chunk.start, chunk.stop)
        ]
        chunks = list(self.pending)
        index = chunks.index(chunk)
        self.pending = deque(chunks[:index] + parts + chunks[index + 1 :])
        chunk.retired = True
        return parts

    def record(self, chunk: Chunk, result: ChunkResult) -> None:
        """The one way in. Raises if the chunk was computed before and came out otherwise."""
        if chunk.result is None:
            rows = sum(result.counts) if result.counts else chunk.records
            self._pending_rows += rows - chunk.rows
            chunk.result, chunk.rows = result, rows
        elif _outline(result) != _outline(chunk.result):
            known = {fault.offset for fault in chunk.result.faults}
            new = [from_failure(fault.failure) for fault in result.faults if fault.offset not in known]
            if new and isinstance(new[0], DataError):
                raise new[0]
            raise PipelineError(
                f"The pipeline is not deterministic: a lost chunk from {chunk.result.first_row} on gave other examples "
                "when it was computed again. A function may depend only on its element and the seed of random_map."
                + "".join(f"\nThe second time: {error}" for error in new[:1])
            )

    def cut(self) -> Step | None:
        """The next step, or None if it is not known yet, the stream is `finished`, or there is an `error`."""
        while not self.finished and not self.error:
            if self._rows >= self._batch_size + self._least_step:
                return self._take(self._batch_size, last=False)
            if self._fault:
                self.error = self._fault
            elif self._entered < self._records:
                if not self.pending or self.pending[0].result is None:
                    break
                self._enter(self.pending.popleft())
            elif self._rows >= self._least_step:
                return self._take(min(self._rows, self._batch_size), last=True)
            elif self._whole_epoch:
                self.error = self._fault = self._empty_epoch()
            else:
                self._next_epoch()
        return None

    def retire(self, received: int) -> list[Chunk]:
        """The chunks that only steps before `received` need."""
        chunks = []
        while self._spent and self._spent[0][0] < received:
            chunks.append(self._spent.popleft()[1])
            chunks[-1].retired = True
        return chunks

    def _enter(self, chunk: Chunk) -> None:
        result = chunk.result
        assert result is not None
        self._pending_rows = self._pending_rows - chunk.rows if self.pending else 0.0
        self._entered = chunk.stop
        ends = np.cumsum(result.counts, dtype=np.int64) if result.counts else np.arange(1, chunk.records + 1)
        first = self._start.example if chunk.place == (self._start.epoch, self._start.record) else 0
        limit = first + (self._examples_max - self._examples - self._rows if self._examples_max else ENDLESS)
        wanted = min(int(ends.searchsorted(limit, "left")) + 1, chunk.records)
        good = self._judge(chunk, result, wanted, first_with_rows=int(ends.searchsorted(0, "right")))
        entry = _Entry(chunk, ends, first, min(int(ends[good - 1]) if good else 0, limit), result.size_bytes)
        if first and good and first >= ends[0]:
            entry.next = entry.stop
            self._fault = StateError(
                f"The state stands at example {first} of a record that now gives only {ends[0]}. "
                "Resume with the functions that the run was started with."
            )
        if entry.next < entry.stop:
            self._entries.append(entry)
            self.waiting_bytes += entry.size_bytes
            self._rows += entry.stop - entry.next
            self._pass_gave = True
        else:
            self._spent.append((self.step - 1, chunk))
        if entry.stop == limit:
            self._drop_rest_of_epoch()
        elif not chunk.stop % self.passes.pass_records:
            if not self._pass_gave and self._records > self.passes.pass_records:
                self._fault = self._fault or _no_examples(f"A whole pass through the source in epoch {self.epoch}")
            self._pass_gave, self._pass_skips = False, 0

    def _drop_rest_of_epoch(self) -> None:
        self._entered = self._records
        self.planned = max(self.planned, (self.epoch + 1, 0))
        while self.pending and self.pending[0].epoch == self.epoch:
            chunk = self.pending.popleft()
            chunk.retired = True  # at once, so that a result which is on its way is not recorded
            self._pending_rows -= chunk.rows
            self._spent.appendleft((-1, chunk))

    def _judge(self, chunk: Chunk, result: ChunkResult, wanted: int, first_with_rows: int) -> int:
        """How many of the chunk's `wanted` records come before the one that ends the job, if any does."""
        if self.spec is None and chunk.rows:
            self.spec = result.spec
        good = first_with_rows if chunk.rows and result.spec != self.spec else wanted
        for fault in result.faults:
            if fault.offset >= good:
                break
            if not fault.skippable or self._pass_skips >= self._skips_max:
                self._fault = self._fatal(fault)
                return fault.offset
            self._pass_skips += 1
            self._skips.append((chunk.start + fault.offset, self._pass_skips))
            self.skipped.append(
                SkippedRecord(epoch=chunk.epoch, shard=fault.shard, record=fault.record, reason=fault.failure.message)
            )
        if good < wanted:
            assert self.spec is not None
            self._fault = PipelineError(f"{result.first_row}: {describe_difference(self.spec, result.spec)}")
        return good

    def _fatal(self, fault: Fault) -> Error:
        error = from_failure(fault.failure)
        if not fault.skippable:
            return error
        mend = "Copy the shard again" if isinstance(error, DataError) else "Fix the function or the record"
        if self._skips_max:
            limit = f"skip_bad_records={self._skips_max}"
            return type(error)(f"{error}\nEpoch {self.epoch} has used up {limit}. {mend}, or raise that limit.")
        return type(error)(f"{error}\n{mend}, or pass skip_bad_records=N to go on without up to N such records.")

    def _take(self, count: int, last: bool) -> Step:
        pieces, left = [], count
        while left:
            entry = self._entries[0]
            rows = min(left, entry.stop - entry.next)
            pieces.append(Piece(entry.chunk, entry.next, rows))
            entry.next += rows
            left -= rows
            if entry.next == entry.stop:
                self._spent.append((self.step, self._entries.popleft().chunk))
                self.waiting_bytes -= entry.size_bytes
        self._rows -= count
        self._examples += count if self._examples_max else 0
        self._whole_epoch = False
        self.step += 1
        epoch = self.epoch
        if last:
            self._next_epoch()
            return Step(epoch, count, pieces, Position(epoch=self.epoch, step=self.step))
        # Just after the last example taken, not at the next one, which would depend on where chunks end.
        offset = int(entry.ends.searchsorted(entry.next, "left"))
        if entry.ends[offset] == entry.next:
            record, example = entry.chunk.start + offset + 1, 0
        else:
            record, example = entry.chunk.start + offset, entry.next - (int(entry.ends[offset - 1]) if offset else 0)
        while len(self._skips) > 1 and self._skips[1][0] < record:
            self._skips.popleft()
        place, skipped = self._skips[0]
        skipped *= place >= record - record % self.passes.pass_records
        after = Position(
            epoch=epoch, step=self.step, record=record, example=example, skipped=skipped, examples=self._examples
        )
        return Step(epoch, count, pieces, after)

    def _next_epoch(self) -> None:
        self._spent.extend((self.step - 1, entry.chunk) for entry in self._entries)
        self._entries.clear()
        self._skips = deque([(-1, 0)])
        self._rows = self._entered = self._examples = self._pass_skips = self.waiting_bytes = 0
        self._whole_epoch, self._pass_gave = True, False
        self.epoch += 1

    def _empty_epoch(self) -> Error:
        if self._rows:
            return PipelineError(
                f"Epoch {self.epoch} has {self._rows} examples, too few for one batch of {self._batch_size}. "
                "Use a smaller batch, or leave drop_remainder out."
            )
        return _no_examples(f"Epoch {self.epoch}")


def _no_examples(what: str) -> Error:
    return PipelineError(
        f"{what} has no examples: every record was filtered out, unbatched to nothing or skipped. "
        "Check any filter and unbatch stages, and the log for skipped records."
    )


def _outline(result: ChunkResult) -> tuple[object, ...]:
    return list(result.counts), [fault.offset for fault in result.faults], result.spec
