"""One job on one worker: turns a chunk's records into rows, and finds out which records are bad."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from towerfeed_protos.errors import Error, PipelineError, printable, to_failure
from towerfeed_protos.passes import Passes
from towerfeed_protos.structure import describe_difference
from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, ChunkTask, Fault, LoadTask
from towerfeed_protos.v1.pipeline_pb2 import Source
from towerfeed_workers import generators, order
from towerfeed_workers.mapped import MappedShards
from towerfeed_workers.origins import origins_of
from towerfeed_workers.program import Program
from towerfeed_workers.queue import Held
from towerfeed_workers.records import Oversized, Records
from towerfeed_workers.retries import TRIES, with_backoff
from towerfeed_workers.rows import Interrupted, Layout, RecordFailed, Rows, concatenate
from towerfeed_workers.store import Store
from towerfeed_workers.user_code import UserCode
from towerfeed_workers.whole_files import WholeFiles

_TRACEBACKS_MAX = 64  # in one result; thousands would not fit a message


@dataclass(frozen=True)
class _Bad:
    offset: int
    error: Error
    skippable: bool


class Job:
    def __init__(self, load: LoadTask, store: Store, in_trainer: bool, warn: Callable[[str], None]) -> None:
        self._seed = load.seed
        self._shuffle = load.pipeline.HasField("shuffle")
        self._origins = load.pipeline.origins
        self._skips_max = load.pipeline.source.skip_bad_records
        source = load.pipeline.source
        self._records = (
            WholeFiles(source, load.shards)
            if source.format == Source.FILES
            else Records(source, load.shards, store, None if in_trainer else MappedShards())
        )
        self._layout = Layout(self._records.structure)
        self._passes = Passes.of(load.pipeline.extent, len(self._records))
        self._advance = store.advance
        self._code = UserCode(load.pipeline.code, shadow=not in_trainer)
        with self._code.active():
            generators.seed(0, 0)  # for draws that a module makes on import
            self._program = Program(load.pipeline.stages, self._code.functions(), self._layout, warn)

    def run(self, task: ChunkTask) -> tuple[ChunkResult, Held | None]:
        turn, start = self._passes.locate(task.epoch, task.start)
        numbers = np.arange(start, start + task.stop - task.start)
        if self._shuffle:
            numbers = order.shuffled(numbers, self._passes.source_records, self._seed, turn)
        if task.blame:
            blamed = _Bad(0, PipelineError(f"{self._name(numbers[0])}: {task.blame}"), skippable=False)
            return self._report(numbers, [], [blamed])
        began = time.perf_counter()
        try:
            columns, corrupt, read_bytes = self._records.read(numbers)
        except Oversized:
            return ChunkResult(oversized=True), None
        read_s = time.perf_counter() - began
        self._program.seconds.clear()
        for column in columns:
            column.flags.writeable = False  # a Python stage then gets a copy, and a second try sees the same records
        records = Rows(self._layout, columns, np.arange(len(numbers)), numbers.astype(np.uint64))
        groups: list[Rows] = []
        bad: list[_Bad] = []
        with self._code.active():
            for outcome in self._outcomes(records, corrupt, order.Draws(self._seed, turn)):
                if isinstance(outcome, Rows) and groups and outcome.spec() != groups[0].spec():
                    offset, difference = int(outcome.origins[0]), describe_difference(groups[0].spec(), outcome.spec())
                    groups = [kept for group in groups if len(kept := group[group.origins < offset])]
                    outcome = _Bad(offset, PipelineError(f"{self._name(numbers[offset])}: {difference}"), False)
                if isinstance(outcome, Rows):
                    groups.append(outcome)
                    continue
                bad.append(outcome)
                if not outcome.skippable or len(bad) > self._skips_max:
                    break
        result, held = self._report(numbers, groups, bad)
        result.MergeFrom(ChunkResult(read_bytes=read_bytes, read_s=read_s, stage_s=self._program.seconds))
        return result, held

    def _outcomes(self, records: Rows, corrupt: Mapping[int, Error], draws: order.Draws) -> Iterator[Rows | _Bad]:
        """In the records' order, and no further than the caller asks."""
        start = 0
        for offset in [*sorted(corrupt), len(records)]:
            if start < offset:
                yield from self._bisect(records[start:offset], draws)
            if offset in corrupt:
                yield _Bad(offset, corrupt[offset], skippable=True)
            start = offset + 1

    def _bisect(self, records: Rows, draws: order.Draws) -> Iterator[Rows | _Bad]:
        """A vectorised call does not say which row it failed on, so halves are tried until one record is left."""
        run = functools.partial(self._program, records, draws)
        try:
            groups = with_backoff(run, Interrupted) if len(records) == 1 else run()
        except (RecordFailed, Interrupted) as error:
            if len(records) == 1:
                yield self._bad(records, error)
                return
        else:
            yield from groups
            return
        self._advance()
        middle = len(records) // 2
        yield from self._bisect(records[:middle], draws)
        yield from self._bisect(records[middle:], draws)

    def _bad(self, record: Rows, error: RecordFailed | Interrupted) -> _Bad:
        message = f"{self._name(record.keys[0])}: {error}"
        if isinstance(error, Interrupted):
            message += f"\nThat is no fault of the record, so it is never skipped. It was tried {TRIES} times."
        return _Bad(int(record.origins[0]), PipelineError(message), skippable=isinstance(error, RecordFailed))

    def _report(self, numbers: np.ndarray, groups: list[Rows], bad: list[_Bad]) -> tuple[ChunkResult, Held | None]:
        result = ChunkResult()
        for one in bad:
            shard, record = self._records.locate(int(numbers[one.offset]))
            failure = to_failure(one.error)
            if one.skippable and len(result.faults) >= _TRACEBACKS_MAX and one is not bad[-1]:
                failure.message = failure.message.partition("\n")[0][:1000]
            result.faults.append(
                Fault(offset=one.offset, shard=shard, record=record, failure=failure, skippable=one.skippable)
            )
        if not groups:
            result.counts.extend([0] * len(numbers))
            return result, None
        rows = concatenate(groups)
        if self._origins:
            rows = origins_of(rows, [self._records.locate(number) for number in numbers[rows.origins].tolist()])
        counts = np.bincount(rows.origins, minlength=len(numbers))
        if (counts != 1).any():
            result.counts.extend(counts.tolist())
        held = Held(rows.spec(), [np.ascontiguousarray(column) for column in rows.columns], len(rows))
        result.spec.CopyFrom(held.spec)
        result.first_row, result.size_bytes = self._name(numbers[rows.origins[0]]), held.size_bytes
        return result, held

    def _name(self, number: int) -> str:
        shard, record = self._records.locate(int(number))
        return f"{printable(shard)}, record {record}"
