"""Runs one job's chunks on a worker, and reports what became of each record."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from towerfeed_protos.errors import PipelineError, to_failure
from towerfeed_protos.ordering.mix_schedule import schedule
from towerfeed_protos.ordering.permutations import EpochSeeds
from towerfeed_protos.pipeline import tree
from towerfeed_protos.pipeline.traits import all_traits, group_records
from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, ChunkTask, Fault, LoadTask
from towerfeed_protos.v1.pipeline_pb2 import Pipeline
from towerfeed_workers.execution.branches import Branches
from towerfeed_workers.execution.component import Bad, Chosen, Component, Outcome, locate, name
from towerfeed_workers.execution.groups import run_groups, split_at_groups
from towerfeed_workers.execution.merge import Merger
from towerfeed_workers.execution.program import Program
from towerfeed_workers.execution.provenance import for_each_token, provenance_of
from towerfeed_workers.execution.tokens import flat_tokens, packed_spec, token_counts, token_places
from towerfeed_workers.rows import RecordFailed, Rows
from towerfeed_workers.serving.chunk_store import ChunkRows
from towerfeed_workers.sources.base import Oversized
from towerfeed_workers.sources.shard_store import ShardStore
from towerfeed_workers.stages import registry
from towerfeed_workers.stages.op import STAGES_PER_PART, BoundStage, Context
from towerfeed_workers.user_code import global_rng
from towerfeed_workers.user_code.loader import UserCode

_TRACEBACKS_MAX = 64  # in one result, since thousands would not fit into a message
_READ_AHEAD_S = 5  # how long a job reads ahead after a chunk that had to wait for storage


class Job:
    """One job as one worker holds it: the user's code, and a `Component` for each part of the mix."""

    def __init__(
        self,
        load: LoadTask,
        store: ShardStore,
        in_trainer: bool,
        warn: Callable[[str], None],
        in_background: Callable[[Callable[[], None]], None],
    ) -> None:
        self._pipeline = pipeline = load.pipeline
        self._schedule = schedule(tuple(pipeline.weights)) if pipeline.weights and not pipeline.shares else None
        self._packing, self._skips_max = tree.packing_of(pipeline), tree.skips_max(pipeline)
        self._seconds: defaultdict[str, float] = defaultdict(float)  # by stage, in the running chunk
        self._reads_ahead_until = 0.0
        self._seed, self._group_records, self._heartbeat = load.seed, group_records(pipeline), store.heartbeat
        context = Context(warn, self._seconds)
        branches = Branches(pipeline, load.shards, store, in_trainer, context)
        self._code = UserCode(pipeline.code, shadow=not in_trainer, warn=warn)
        with self._code.active():
            global_rng.seed(0, 0)  # a module may draw random values on import, and all workers must agree on them
            *of_parts, of_root = _bind(pipeline, self._code.functions())
            of_root, grouped = split_at_groups(of_root)
            stages = iter([*of_parts, of_root])
            plans = [(node, [next(stages) for _ in tree.nodes(node)]) for node in tree.components(pipeline)]
            after_mix = next(stages, [])
            self._components = []
            for seed, (node, (*before_zip, own)) in zip(tree.seeds(pipeline, load.seed), plans, strict=True):
                made = branches.of(node, before_zip, own + after_mix)
                self._components.append(Component(node, seed, made, self._skips_max, store.heartbeat, in_background))
            padding = pipeline.padding if pipeline.HasField("padding") else None
            self._grouped = Program(grouped, None, context, padding=padding) if grouped else None
        # An axis is known to be fixed only if it is so for every part of a mix, and in every epoch.
        outputs = {component.output for component in self._components}
        trust_specs = len(self._components) == 1 or (len(outputs) == 1 and None not in outputs)
        self._merger = Merger(pipeline, trust_specs and not any(t.uses_epoch for t in all_traits(pipeline)), warn)

    @property
    def waits_for_reads(self) -> bool:
        """Whether a recent chunk waited for storage. If the shards are in memory, reading ahead only costs time."""
        return time.monotonic() < self._reads_ahead_until

    def run(self, task: ChunkTask) -> tuple[ChunkResult, ChunkRows | None]:
        """Reads and transforms a chunk. Returns the report for the coordinator, and the rows if there are any."""
        chosen, size = list(self._choose(task)), sum(span.stop - span.start for span in task.spans)
        places = _Places(size, chosen)
        self._seconds.clear()
        try:
            outcome = self._compute([] if task.blame else _in_reads(chosen, task.read_records or size), task)
        except Oversized:
            if task.bytes_max and size > self._group_records:
                return ChunkResult(oversized=True), None
            # The chunk cannot be split: it is one group, or steps already name its rows. The first run may have read
            # less, as when it filled a cache().
            outcome = self._compute(_in_reads(chosen, 1), task)
        if task.blame and chosen:  # the coordinator has given up on this record, and wants it named and not run
            among = f"of the {size} records from this one on, which make a group, one is bad: " * (size > 1)
            places.fail(int(places.offsets[0]), among * (self._group_records > 1) + task.blame, outcome)
        if self._grouped:
            self._run_groups(self._grouped, task, outcome, places)
        if outcome.read_from_storage:
            self._reads_ahead_until = time.monotonic() + _READ_AHEAD_S
        result = ChunkResult(read_bytes=outcome.read_bytes, read_s=outcome.read_s, stage_s=self._seconds)
        if len(places.offsets) < size:
            result.partial = True
            result.offsets.extend(places.offsets.tolist())
        chunk_rows = self._report(result, outcome, places)
        result.oversized = len(places.offsets) > self._group_records and 0 < task.bytes_max < result.size_bytes
        return result, None if result.oversized else chunk_rows

    def read_ahead(self, task: ChunkTask) -> None:
        """Asks the kernel to start a chunk's reads. It is called on another thread, while an earlier chunk runs."""
        for component, records in self._choose(task):
            component.read_ahead(records)

    def _compute(self, chosen: Sequence[tuple[Component, Chosen]], task: ChunkTask) -> Outcome:
        outcome = Outcome()
        with self._code.active():
            for component, records in chosen:
                component.run(records, task.epoch, outcome)
        return outcome

    def _run_groups(self, program: Program, task: ChunkTask, outcome: Outcome, places: "_Places") -> None:
        """Replaces the chunk's rows with what the stages from `map_groups` on make of them."""
        given, outcome.groups = outcome.groups, []
        seeds = EpochSeeds(self._seed, {0: task.epoch}, task.epoch, task.start)
        with self._code.active():
            for last, made in run_groups(program, given, self._group_records, seeds, self._heartbeat):
                if isinstance(made, list):
                    outcome.groups += made
                else:
                    # It is the last record's failure, so that a bad record which may have caused it is reported first.
                    reason = f"with this record, its whole group of up to {self._group_records} is bad: {made}"
                    places.fail(last, reason, outcome, skippable=isinstance(made, RecordFailed))

    def _choose(self, task: ChunkTask) -> Iterator[tuple[Component, Chosen]]:
        """Yields the records of a chunk that this host runs, with their component."""
        for number, own in itertools.groupby(task.spans, lambda span: span.track):
            spans, component = list(own), self._components[number]
            places = np.arange(sum(span.stop - span.start for span in spans))
            offsets = self._schedule.offsets(number, task.phase, places) if self._schedule else places
            yield from ((component, records) for records in component.choose(spans, offsets) if len(records.offsets))

    def _report(self, result: ChunkResult, outcome: Outcome, places: "_Places") -> ChunkRows | None:
        """Merges the chunk's rows, and fills `result` with their counts, spec and bad records. Returns the rows."""
        rows, odd = self._merger.merge(outcome.groups)
        if odd:
            places.fail(*odd, outcome)
        bad = [outcome.bad[offset] for offset in sorted(outcome.bad)][: self._skips_max + 1]
        for one in bad:
            failure = to_failure(one.error)
            if one.skippable and len(result.faults) >= _TRACEBACKS_MAX and one is not bad[-1]:
                failure.message = failure.message.partition("\n")[0][:1000]
            result.faults.append(
                Fault(offset=one.offset, shard=one.shard, record=one.record, failure=failure, skippable=one.skippable)
            )
        counts = np.bincount(rows.record_offsets if rows else places.offsets[:0], minlength=places.size)[places.offsets]
        if (counts != 1).any():
            result.counts.extend(counts.tolist())
        if not rows:
            return None
        chunk_rows = self._as_tokens(result, rows, places) if self._packing else self._as_rows(result, rows, places)
        result.first_row, result.size_bytes = name(*places.locate(int(rows.record_offsets[0]))), chunk_rows.size_bytes
        return chunk_rows

    def _as_rows(self, result: ChunkResult, rows: Rows, places: "_Places") -> ChunkRows:
        rows, lengths = self._merger.take_lengths(rows)
        spec = self._merger.spec(rows)
        if self._pipeline.origins:
            rows = places.provenance(rows)
            spec = rows.spec()
        result.spec.CopyFrom(spec)
        result.sizes = self._merger.sizes(rows, spec, lengths)
        return ChunkRows(spec, rows.columns, len(rows))

    def _as_tokens(self, result: ChunkResult, rows: Rows, places: "_Places") -> ChunkRows:
        assert self._packing
        if self._pipeline.origins:
            rows = for_each_token(places.provenance(rows), token_counts(rows))
        result.spec.CopyFrom(packed_spec(rows, self._packing.length))
        result.sizes = token_places(rows)
        return flat_tokens(rows)


class _Places:
    """Maps each record offset of one chunk to the record's shard and its number there."""

    def __init__(self, size: int, chosen: Sequence[tuple[Component, Chosen]]) -> None:
        self.size, self._among = size, [(records, component.shards) for component, records in chosen]
        self.offsets = np.sort(np.concatenate([np.empty(0, np.int64), *(records.offsets for _, records in chosen)]))

    def locate(self, offset: int) -> tuple[bytes, int]:
        return locate(offset, self._among)

    def provenance(self, rows: Rows) -> Rows:
        return provenance_of(rows, list(map(self.locate, rows.record_offsets.tolist())))

    def fail(self, offset: int, reason: str, outcome: Outcome, skippable: bool = False) -> None:
        """Marks a record as bad, by default in a way that `skip_bad_records` cannot skip."""
        shard, record = self.locate(offset)
        outcome.bad[offset] = Bad(offset, shard, record, PipelineError(f"{name(shard, record)}: {reason}"), skippable)


def _in_reads(chosen: Sequence[tuple[Component, Chosen]], limit: int) -> list[tuple[Component, Chosen]]:
    """Divides each component's records into parts of up to `limit`, which are read and transformed one by one."""
    return [
        (component, records.only(slice(start, start + limit)))
        for component, records in chosen
        for start in range(0, len(records.offsets), limit)
    ]


def _bind(pipeline: Pipeline, functions: Sequence[object]) -> Iterator[list[BoundStage]]:
    """Yields the stages of each node of the pipeline.

    A stage's number decides its seeds, so the numbering must never change. Each part of a zip or a mix has its own
    range of numbers.
    """
    left = iter(functions)
    firsts = zip(tree.slots(pipeline), tree.components(pipeline), strict=True)
    parts = [part for slot, component in firsts for part, _ in enumerate(tree.nodes(component), slot.node)]
    for part, node in zip([*parts, 0], tree.nodes(pipeline), strict=False):
        stages, number = [], 0 if node is pipeline else part * STAGES_PER_PART
        for message in node.stages:
            stages.append(registry.bind(message, number, next(left)))
            if stages[-1].traits.numbered:
                number += 1
        yield stages
