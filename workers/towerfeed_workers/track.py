"""One source, or several that are zipped: finds the records of a span, reads them, and runs their stages."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from towerfeed_protos import order, tree
from towerfeed_protos.errors import Error, PipelineError, printable
from towerfeed_protos.order import Draws, Numbers
from towerfeed_protos.structure import flatten
from towerfeed_protos.v1.coordinator_pb2 import Span
from towerfeed_protos.v1.pipeline_pb2 import Pipeline
from towerfeed_workers.program import Program
from towerfeed_workers.records import Records, WholeFiles
from towerfeed_workers.retries import TRIES
from towerfeed_workers.rows import Interrupted, Layout, Rows
from towerfeed_workers.salvage import salvage
from towerfeed_workers.zipping import zipped

_SHARDS_AHEAD = 2  # that are downloaded ahead of a reader in file order


class Bad(NamedTuple):
    offset: int  # in the stretch
    shard: bytes
    record: int
    error: Error
    skippable: bool


class Chosen(NamedTuple):
    """Records of one span."""

    offsets: Numbers  # in the stretch
    shards: Numbers
    numbers: Numbers  # each in its shard


@dataclass
class Outcome:
    groups: list[Rows] = field(default_factory=list)
    bad: dict[int, Bad] = field(default_factory=dict)
    read_bytes: int = 0
    read_s: float = 0.0


class Strand(NamedTuple):
    """A source, with the stages that come before any zip."""

    records: Records | WholeFiles
    program: Program


class Track:
    def __init__(
        self,
        node: Pipeline,
        seed: int,
        strands: Sequence[Strand],
        after_zip: Program | None,
        skips_max: int,
        advance: Callable[[], None],
        in_background: Callable[[Callable[[], None]], None],
    ) -> None:
        self.shards = strands[0].records.shards
        self._node, self._seed, self._strands, self._after_zip = node, seed, strands, after_zip
        self._skips_max, self._advance, self._in_background = skips_max, advance, in_background
        self._starts = np.cumsum([0, *(shard.records for shard in self.shards)], dtype=np.int64)
        self._structure = flatten(dict.fromkeys(node.names, 0) or (0,) * len(strands))[0]
        # A part of a mix that allows no bad record gets none of the others' allowance.
        self._may_skip = not skips_max or bool(tree.skips_max(node))
        self._fetched = range(0)
        if node.HasField("shuffle") and not node.shuffle.window_shards:
            self._fetch(range(len(self.shards)))

    def choose(self, span: Span, offsets: Numbers) -> Chosen:
        places, shuffle = np.arange(span.start, span.stop), self._node.shuffle
        if shuffle.window_shards:
            for place, known in enumerate(span.indexed):
                shard, strand = divmod(place, len(self._strands))
                self._strands[strand].records.shards[span.shards[shard]].MergeFrom(known)
            counts = np.array([self.shards[shard].records for shard in span.shards], np.int64)
            slots, numbers = order.dealt(places, counts, shuffle.run, self._seed, span.turn, span.window)
            shards = np.array(span.shards, np.int64)[slots]
            own = ~np.isin(shards, span.others)
            return Chosen(offsets[own], shards[own], numbers[own])
        if self._node.HasField("shuffle"):
            records = min(int(self._starts[-1]), self._node.extent.source_records or int(self._starts[-1]))
            places = order.shuffled(places, records, self._seed, span.turn)
        shards = self._starts.searchsorted(places, "right") - 1
        if not self._node.HasField("shuffle"):
            self._fetch(range(int(shards[-1]) + 1, min(int(shards[-1]) + 1 + _SHARDS_AHEAD, len(self.shards))))
        count = 0 if span.left else len(places)
        return Chosen(offsets[:count], shards[:count], (places - self._starts[shards])[:count])

    def run(self, chosen: Chosen, turn: int, outcome: Outcome) -> None:
        # A record's number in file order is not known where only a window is indexed.
        firsts = chosen.shards << 40 if self._node.shuffle.window_shards else self._starts[chosen.shards]
        keys, draws = (firsts + chosen.numbers).astype(np.uint64), Draws(self._seed, turn)
        made = []
        for strand in self._strands:
            began = time.perf_counter()
            found = strand.records.read(chosen.shards, chosen.numbers)
            outcome.read_s += time.perf_counter() - began
            outcome.read_bytes += found.size_bytes
            for place, error in found.bad.items():
                offset = int(chosen.offsets[place])
                outcome.bad.setdefault(
                    offset, Bad(offset, *self._locate(strand, chosen, offset), error, self._may_skip)
                )
            groups = [Rows(Layout(p.structure), p.columns, chosen.offsets[p.which], keys[p.which]) for p in found.parts]
            made.append(self._apply(strand, strand.program, groups, chosen, draws, outcome))
        if self._after_zip:
            # A dict's leaves go by its sorted keys.
            ordered = [made[list(self._node.names).index(str(key))] for key in self._structure.keys] or made
            groups = zipped(self._structure, ordered)
            made = [self._apply(self._strands[0], self._after_zip, groups, chosen, draws, outcome)]
        outcome.groups += made[0]

    def _apply(
        self, strand: Strand, program: Program, groups: list[Rows], chosen: Chosen, draws: Draws, outcome: Outcome
    ) -> list[Rows]:
        made, failures = salvage(lambda rows: program(rows, draws), groups, self._skips_max, self._advance)
        for offset, error in failures:
            shard, record = self._locate(strand, chosen, offset)
            message, skippable = f"{name(shard, record)}: {error}", not isinstance(error, Interrupted)
            if not skippable:
                message += f"\nThat is no fault of the record, so it is never skipped. It was tried {TRIES} times."
            outcome.bad.setdefault(
                offset, Bad(offset, shard, record, PipelineError(message), skippable and self._may_skip)
            )
        return made

    def _locate(self, strand: Strand, chosen: Chosen, offset: int) -> tuple[bytes, int]:
        place = int(chosen.offsets.searchsorted(offset))
        return strand.records.shards[chosen.shards[place]].path, int(chosen.numbers[place])

    def _fetch(self, shards: range) -> None:
        """Without windows, every host needs every shard."""
        for shard in shards:
            for records in (strand.records for strand in self._strands):
                if (
                    shard not in self._fetched
                    and isinstance(records, Records)
                    and tree.is_url(records.shards[shard].path)
                ):
                    self._in_background(functools.partial(records.fetch, shard))
        self._fetched = shards


def name(shard: bytes, record: int) -> str:
    return f"{printable(shard)}, record {record}"
