"""Writes the ranks' parts of a step into their manifests, in the encoding that is cheapest to fetch.

A piece, which is consecutive rows of a chunk, goes straight into the batch without a copy. Scattered rows are instead
listed by chunk, and the rank puts them in their places. So are the segments of packed rows.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from towerfeed_protos.elements.ragged import index_of_runs
from towerfeed_protos.ordering.permutations import Numbers
from towerfeed_protos.v1.coordinator_pb2 import Manifest
from towerfeed_service.stream.runs import CHUNK, FIRST, TOKENS, PackedRuns, Runs

_PIECE_ROWS_MIN = 16  # on average, for pieces to beat a list of rows
_WHOLE_PIECES_MAX = 6
Bounds = Sequence[tuple[int, int]]  # where each part starts and stops among a step's examples


class StepParts(Protocol):
    """Some parts of one step, ready to be written."""

    def write(self, manifest: Manifest, part: int) -> list[int]:
        """Fills in one part's manifest. Returns the worker that holds each of its pieces."""


class Heading(NamedTuple):
    """What a step's manifests are made of, besides its runs."""

    common: Manifest  # the fields that are the same for all ranks
    holder: Callable[[int], int]  # gives the worker that has a chunk


def has_few_pieces(runs: Runs) -> bool:
    """Returns whether a manifest of the whole step is hardly larger than one of a part."""
    return len(runs.table) <= _WHOLE_PIECES_MAX and not isinstance(runs, PackedRuns)


def whole_manifest(runs: Runs, heading: Heading) -> Manifest:
    """Returns a manifest from which each rank cuts its own part."""
    chunks, starts, counts = runs.table.T.tolist()
    manifest = Manifest(whole=True, chunks=chunks, workers=map(heading.holder, chunks), starts=starts, counts=counts)
    manifest.MergeFrom(heading.common)
    return manifest


def parts_of(runs: Runs, bounds: Bounds, heading: Heading) -> StepParts:
    """Prepares all the parts at once, since a job may have a thousand ranks and each NumPy call has a fixed cost."""
    if not isinstance(runs, PackedRuns):
        chunks = runs.table[:, CHUNK].tolist()
        if len(set(chunks)) == len(chunks):
            return _Pieces(runs.table, bounds, heading)
        if len(table := _joined(runs.table)) <= len(bounds) + runs.examples // _PIECE_ROWS_MIN:
            return _Pieces(table, bounds, heading)
    starts, stops = np.array(bounds, np.int64).T
    counts = stops - starts
    examples, parts = runs[index_of_runs(starts, counts)], np.arange(len(bounds)).repeat(counts)
    firsts = np.cumsum(counts) - counts
    if isinstance(examples, PackedRuns):
        parts = parts.repeat(examples.segments)
        places = examples.places() - firsts[parts] * examples.length
        return _Lists(parts, examples.table, places, examples.table[:, TOKENS], heading)
    return _Lists(parts, examples.table, np.arange(len(parts)) - firsts[parts], None, heading)


def _joined(table: Numbers) -> Numbers:
    """Returns a table of runs in which those that continue each other are one."""
    chunks, starts, counts = table.T
    firsts = np.flatnonzero(np.append(True, (np.diff(chunks) != 0) | (np.diff(starts) != counts[:-1])))
    return np.stack([chunks[firsts], starts[firsts], np.add.reduceat(counts, firsts)], axis=1)


class _Pieces:
    """Parts that are made of a few runs of consecutive rows."""

    def __init__(self, table: Numbers, bounds: Bounds, heading: Heading) -> None:
        self._chunks, self._starts, counts = table.T.tolist()
        self._firsts, self._bounds = list(itertools.accumulate(counts, initial=0)), bounds
        self._common, self._holders = heading.common, list(map(heading.holder, self._chunks))
        self._shared: dict[tuple[int, int], Manifest] = {}  # by the run, and the number of rows

    def write(self, manifest: Manifest, part: int) -> list[int]:
        (start, stop), firsts = self._bounds[part], self._firsts
        first = run = bisect.bisect_right(firsts, start) - 1
        if stop <= firsts[run + 1]:  # such parts of one run differ only in their first row
            if (shared := self._shared.get((run, stop - start))) is None:
                shared = Manifest(chunks=[self._chunks[run]], counts=[stop - start], workers=[self._holders[run]])
                self._shared[run, stop - start] = shared
                shared.MergeFrom(self._common)
            manifest.CopyFrom(shared)
            manifest.starts.append(self._starts[run] + start - firsts[run])
            return self._holders[run : run + 1]
        manifest.CopyFrom(self._common)
        while start < stop:
            count = min(stop, firsts[run + 1]) - start
            manifest.chunks.append(self._chunks[run])
            manifest.starts.append(self._starts[run] + start - firsts[run])
            manifest.counts.append(count)
            start, run = start + count, run + 1
        manifest.workers.extend(holders := self._holders[first:run])
        return holders


class _Lists:
    """Parts that list each row or segment, grouped into one piece for each chunk."""

    def __init__(
        self, parts: Numbers, table: Numbers, places: Numbers, lengths: Numbers | None, heading: Heading
    ) -> None:
        """Each array has an item for each row or segment, and `parts` ascends."""
        order = np.lexsort((table[:, CHUNK], parts))
        chunks, numbers = table[order, CHUNK], np.arange(parts[-1] + 2)
        firsts = np.flatnonzero(np.append(True, (np.diff(chunks) != 0) | (np.diff(parts) != 0)))  # of each piece
        items = parts.searchsorted(numbers)
        self._items, self._pieces = items.tolist(), parts[firsts].searchsorted(numbers).tolist()  # each part's first
        self._chunks, self._starts = chunks[firsts].tolist(), (firsts - items[parts[firsts]]).tolist()
        self._common, self._holders = heading.common, list(map(heading.holder, self._chunks))
        self._counts = np.diff(firsts, append=len(order)).tolist()
        self._rows, self._places = table[order, FIRST].tolist(), places[order].tolist()
        self._lengths = [] if lengths is None else lengths[order].tolist()

    def write(self, manifest: Manifest, part: int) -> list[int]:
        pieces, items = slice(*self._pieces[part : part + 2]), slice(*self._items[part : part + 2])
        manifest.CopyFrom(self._common)
        manifest.chunks.extend(self._chunks[pieces])
        manifest.workers.extend(holders := self._holders[pieces])
        manifest.starts.extend(self._starts[pieces])
        manifest.counts.extend(self._counts[pieces])
        manifest.rows.extend(self._rows[items])
        manifest.places.extend(self._places[items])
        manifest.lengths.extend(self._lengths[items])
        return holders
