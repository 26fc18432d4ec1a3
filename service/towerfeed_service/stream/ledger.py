"""The lowest layer of the stream: plans chunks, and adds up their results in the order of the records."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from towerfeed_protos.elements.structure import describe_difference
from towerfeed_protos.errors import DataError, Error, PipelineError, StateError, from_failure
from towerfeed_protos.pipeline import tree
from towerfeed_protos.pipeline.epochs import counts_examples, is_between_passes
from towerfeed_protos.v1.coordinator_pb2 import ChunkResult
from towerfeed_protos.v1.pipeline_pb2 import Pipeline, Position
from towerfeed_protos.v1.rows_pb2 import ElementSpec
from towerfeed_service.stream.bad_records import BadRecords
from towerfeed_service.stream.examples import EpochEnd, Marks
from towerfeed_service.stream.planner import Planner, RecordRange
from towerfeed_service.stream.results import RangeResults
from towerfeed_service.stream.runs import Runs
from towerfeed_service.stream.tasks import Chunk, chunks_of

_RANGE_RECORDS_MAX = 65_536  # where a range is made larger because several hosts share it


@dataclass
class _Entry:
    """A record range whose results are all in. Its rows from `next` to `stop` are ready and not yet consumed."""

    number: int  # counted over the job; these are the marks that oldest_needed() gives
    record_range: RecordRange
    results: RangeResults
    next: int
    stop: int


@dataclass
class FirstRow:
    """What a job's first row looks like, once there is one. Every other row, of any ledger, must look the same."""

    spec: ElementSpec | None = None


class Ledger:
    """An `ExampleStream` of the records' examples. Chunks may finish in any order, and the stream is the same."""

    is_busy = False

    def __init__(
        self,
        pipeline: Pipeline,
        planner: Planner,
        start: Position,
        ids: Iterator[int],
        first_row: FirstRow | None = None,
        names_sources: bool = False,
    ) -> None:
        """With `names_sources`, the runs say which part of the mix each example comes from."""
        self.planner = planner
        self.pending: deque[tuple[RecordRange, list[Chunk]]] = deque()  # planned, and not yet an entry
        self.wanted = 0  # examples, in the last call of want()
        self.waiting_bytes = 0  # of the entries that are not used up

        self._start = start if start.cursors else planner.fresh(start.epoch)  # of this epoch, or where the job resumed
        self._ids, self._epoch_source = ids, pipeline.lead
        self._first_row, self._names_sources = first_row or FirstRow(), names_sources
        self._group_records = planner.group_records  # a group's examples all count as those of its first record
        self._examples_max = pipeline.extent.epoch_examples
        self._counts_examples = counts_examples(pipeline)
        self._epoch_skip = pipeline.extent.epoch_skip
        self._to_skip = 0 if start.examples else self._epoch_skip  # examples, before the first that is ready
        self._repeats = tree.passes_per_epoch(pipeline.extent) > 1
        cursor = self._start.cursors[self._epoch_source]
        self.bad_records = BadRecords(tree.skips_max(pipeline), cursor.turn, start.skipped)

        self._entries: deque[_Entry] = deque()
        self._entry_count = 0
        self._ready = 0  # examples
        self._pending_rows = 0.0  # an estimate, until the results are in
        self._hosts = 1  # that shared the last range
        self._following: Position | None = None  # the next epoch's start, once all of this epoch is entered
        self._error: Error | None = None  # what follows the ready examples
        self._first_example = sum(cursor.example for cursor in start.cursors)  # of the next record to be entered
        self._pass_has_examples = not is_between_passes(pipeline, self._start)
        looks_fresh = not self._pass_has_examples and cursor.turn == planner.first_pass(start.epoch)
        self.at_epoch_start = not start.examples if self._counts_examples else looks_fresh
        self._examples = start.examples  # consumed in this epoch
        self._last_consumed: _Entry | None = None
        self._used_up: deque[_Entry] = deque()  # ranks may still be fetching their rows
        self._unneeded: list[Chunk] = []  # no step has a row of these
        self._watchers: list[set[int]] = []

    def watch(self, changed: set[int]) -> None:
        """Has the ledger add its part's number to a set whenever it changes. A mix may have thousands that do not."""
        self._watchers.append(changed)

    def _changed(self) -> None:
        for changed in self._watchers:
            changed.add(self.planner.part_number)

    # Planning, and taking results.

    @property
    def can_plan(self) -> bool:
        return self._error is None and not self.planner.over

    @property
    def spare_examples(self) -> float:
        """About how many examples are planned beyond those that are wanted. It is negative if too few are."""
        return self._ready + self._pending_rows - self.wanted

    def is_wanted_now(self, chunk: Chunk) -> bool:
        """Returns whether the examples that are ready or planned before a pending chunk fall short of those wanted."""
        examples = float(self._ready)
        for record_range, chunks in self.pending:
            if examples >= self.wanted or record_range is chunk.record_range:
                break
            examples += sum(earlier.rows for earlier in chunks)
        return examples < self.wanted

    def plan(self, records: int, rows_per_record: float) -> list[Chunk]:
        """Plans the next range of records.

        Returns a chunk for each host that caches the range's shards, or none while a window is being indexed.
        """
        records = max(records, min(records * self._hosts, _RANGE_RECORDS_MAX))
        while self.can_plan and (record_range := self.planner.plan(records)):
            chunks = chunks_of(record_range, rows_per_record, self._ids, whole=self._group_records > 1)
            self.pending.append((record_range, chunks))
            self._changed()
            if chunks:
                self._hosts = len(chunks)
                self._pending_rows += sum(chunk.rows for chunk in chunks)
                return chunks
        return []

    def split(self, chunk: Chunk, records: int, rows_per_record: float) -> list[Chunk]:
        """Replaces the range of a chunk that never finished by ranges of `records` each. Returns their chunks."""
        pending, whole = list(self.pending), chunk.record_range
        records = max(records - records % self._group_records, self._group_records)
        index = [record_range for record_range, _ in pending].index(whole)
        self._discard(pending[index][1])
        ranges = (
            self.planner.part(whole, start, min(start + records, whole.records))
            for start in range(0, whole.records, records)
        )
        parts = [(part, chunks_of(part, rows_per_record, self._ids, True, chunk.serial)) for part in ranges]
        self.pending = deque(pending[:index] + parts + pending[index + 1 :])
        self._pending_rows += rows_per_record * whole.records
        self._changed()
        return [part for _, (part,) in parts]

    def record(self, chunk: Chunk, result: ChunkResult) -> None:
        """Stores a chunk's result. Raises if the chunk was computed before and came out differently."""
        self._changed()
        if chunk.result is None:
            chunk.records = len(result.offsets) if result.partial else chunk.record_range.records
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

    def ready_in_pass(self, limit: int) -> int:
        """Returns how many of the ready examples, up to `limit`, belong to the same pass as the first."""
        count = 0
        for entry in self._entries:
            if count >= limit or entry.record_range.pass_number != self._entries[0].record_range.pass_number:
                break
            count += entry.stop - entry.next
        return min(count, limit)

    def retire(self, oldest_needed: int) -> list[Chunk]:
        """Retires the chunks of entries before `oldest_needed`, and those that no step needs. Returns them."""
        chunks, self._unneeded = self._unneeded, []
        while self._used_up and self._used_up[0].number < oldest_needed:
            chunks += self._used_up.popleft().results.chunks
        for chunk in chunks:
            chunk.retired = True
        return chunks

    # The ExampleStream.

    def want(self, n: int) -> int:
        if n != self.wanted:
            self.wanted = n
            self._changed()
        while self._ready < n and not self.end() and self.pending:
            if any(chunk.result is None for chunk in self.pending[0][1]):
                break
            self._enter(*self.pending.popleft())
            self._changed()
        return self._ready

    def end(self) -> EpochEnd | Error | None:
        return self._error or (None if self._following is None else EpochEnd())

    def peek(self, n: int) -> Runs:
        parts = []
        for entry in self._entries:
            if not n:
                break
            count = min(n, entry.stop - entry.next)
            parts.append(entry.results.runs(entry.next, count))
            n -= count
        return Runs.concatenate(parts)

    def consume(self, n: int) -> None:
        self._changed()
        self._ready -= n
        self._examples += n if self._counts_examples else 0
        self.at_epoch_start = False
        while n:
            self._last_consumed = entry = self._entries[0]
            count = min(n, entry.stop - entry.next)
            entry.next += count
            n -= count
            if entry.next == entry.stop:
                self._used_up.append(self._entries.popleft())
                self.waiting_bytes -= entry.results.size_bytes

    def position(self) -> Position:
        if (entry := self._last_consumed) is None:
            position = Position()
            position.CopyFrom(self._start)
            return position
        # Just after the last example, and not at the next one, whose record may lie in a chunk that is not done.
        ends = entry.results.ends
        offset = int(ends.searchsorted(entry.next, "left"))
        if ends[offset] == entry.next:
            offset, example = min(offset + self._group_records, len(ends)), 0
        else:
            example = entry.next - (int(ends[offset - 1]) if offset else 0)
        position = self.planner.position(entry.record_range, offset, example)
        pass_number = position.cursors[self._epoch_source].turn
        position.skipped = self.bad_records.count_before(entry.record_range.start + offset, pass_number)
        position.examples = self._examples
        return position

    def next_epoch(self) -> None:
        self._start = self._following or self._abandon(self._start.epoch)
        self._following = self._last_consumed = self._error = None
        self._used_up += self._entries
        self._entries.clear()
        self._ready = self._examples = self._first_example = self.waiting_bytes = 0
        self._to_skip = self._epoch_skip
        self.at_epoch_start, self._pass_has_examples = True, False
        self.bad_records.start_epoch()
        self._changed()

    def oldest_needed(self) -> Marks:
        return (self._entries[0].number if self._entries else self._entry_count,)

    def _enter(self, record_range: RecordRange, chunks: list[Chunk]) -> None:
        """Makes the examples of a finished range ready, up to a take's limit or the record that ends the job."""
        self._pending_rows = self._pending_rows - sum(chunk.rows for chunk in chunks) if self.pending else 0.0
        sources = self.planner.sources(record_range) if self._names_sources else None
        results, epoch = RangeResults(record_range.records, chunks, sources), record_range.epoch
        first, self._first_example = self._first_example, 0
        room = self._examples_max - self._examples - self._ready if self._examples_max else tree.ENDLESS
        limit = first + self._to_skip + room
        needed = min(int(results.ends.searchsorted(limit, "left")) + self._group_records, record_range.records)
        good = self._count_good_records(record_range, results, needed)
        good = self._stop_at_empty_pass(record_range, results, good, first, limit)
        stop = min(int(results.ends[good - 1]) if good else 0, limit)
        if first and good and first >= results.ends[0]:
            self._error = StateError(
                f"The state stands at example {first} of a record that now gives only {results.ends[0]}. "
                "Resume with the functions that the run was started with."
            )
            first = stop
        skipped = min(self._to_skip, stop)
        first, self._to_skip = first + skipped, self._to_skip - skipped
        if first < stop:
            self._entries.append(_Entry(self._entry_count, record_range, results, first, stop))
            self._entry_count += 1
            self.waiting_bytes += results.size_bytes
            self._ready += stop - first
        else:
            self._unneeded += chunks
        self._following = record_range.following
        if stop == limit:
            self._following = self._abandon(epoch)
        elif record_range.pass_ends:
            self.bad_records.start_pass()

    def _stop_at_empty_pass(
        self, record_range: RecordRange, results: RangeResults, good: int, first: int, limit: int
    ) -> int:
        """Notes an error if one of several passes gives no example. Returns how many `good` records come before it.

        The range's examples before `first` were consumed before a resume, and those from `limit` on are not needed.
        """
        before = first
        for end in record_range.pass_ends:
            if end > good or (examples := int(results.ends[end - 1]) if end else 0) >= limit:
                break
            if self._repeats and not self._pass_has_examples and examples <= before:
                self._error = no_examples(f"A whole pass through the source in epoch {record_range.epoch}")
                return end
            before, self._pass_has_examples = examples, False
        self._pass_has_examples |= bool(good and results.ends[good - 1] > before)
        return good

    def _abandon(self, epoch: int) -> Position:
        """Drops what is planned of an epoch that a `take` has ended. Returns the next epoch's start."""
        self.planner.abandon(epoch)
        while self.pending and self.pending[0][0].epoch == epoch:
            self._discard(self.pending.popleft()[1])
        return self.planner.fresh(epoch + 1)

    def _count_good_records(self, record_range: RecordRange, results: RangeResults, needed: int) -> int:
        """Returns how many of the first `needed` records come before one that ends the job, and notes that error."""
        good, mismatch, first = needed, None, self._first_row
        for offset, result in results.first_rows:
            first.spec = first.spec or result.spec
            if offset < good and result.spec != first.spec:
                good, mismatch = offset, result
        for fault in results.faults:
            if fault.offset >= good:
                break
            if error := self.bad_records.skip(record_range, fault):
                self._error = error
                return fault.offset - fault.offset % self._group_records
        if mismatch and first.spec:
            self._error = PipelineError(f"{mismatch.first_row}: {describe_difference(first.spec, mismatch.spec)}")
        return good

    def _discard(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            chunk.retired = True  # at once, so that a result which is on its way is not recorded
            self._pending_rows -= chunk.rows
        self._unneeded += chunks


def no_examples(what: str) -> Error:
    return PipelineError(
        f"{what} has no examples: every record was filtered out, unbatched to nothing or skipped. "
        "Check any filter and unbatch stages, and the log for skipped records."
    )


def _outline(result: ChunkResult) -> tuple[object, ...]:
    """Returns all of a result that steps depend on."""
    return list(result.counts), [fault.offset for fault in result.faults], result.spec, result.sizes
