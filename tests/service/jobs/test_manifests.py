"""Whatever encoding a part gets, its manifest names the part's own rows in their order."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from towerfeed_protos.ordering.batch_split import BatchSplit
from towerfeed_protos.v1.coordinator_pb2 import Manifest
from towerfeed_service.jobs.manifests import Heading, parts_of, whole_manifest
from towerfeed_service.stream.runs import Runs


def rows_named(manifest):
    assert (manifest.epoch, manifest.workers) == (7, [10 * chunk for chunk in manifest.chunks])
    pieces = zip(manifest.chunks, manifest.starts, manifest.counts, strict=True)
    rows = [(chunk, row) for chunk, start, count in pieces for row in range(start, start + count)]
    if not manifest.places:
        return rows
    return [row for _, row in sorted((manifest.places[at], (chunk, manifest.rows[at])) for chunk, at in rows)]


def heading(rows):
    return Heading(Manifest(epoch=7, count=len(rows)), lambda chunk: 10 * chunk)


runs = st.tuples(st.integers(1, 4), st.integers(0, 5), st.sampled_from([1, 1, 1, 2, 40]))


@given(st.lists(runs, min_size=1, max_size=30), st.data())
def test_each_part_names_its_own_rows(table, data):
    rows = [(chunk, row) for chunk, start, count in table for row in range(start, start + count)]
    cuts = sorted({0, len(rows), *data.draw(st.lists(st.integers(0, len(rows)), max_size=5))})
    bounds = [*itertools.pairwise(cuts), (0, 1), (0, cuts[1])]  # also a rank that only pads, and one that shares rows
    parts = parts_of(Runs(np.array(table), len(rows)), bounds, heading(rows))
    for part, (start, stop) in enumerate(bounds):
        assert parts.write(manifest := Manifest(), part) == manifest.workers
        assert rows_named(manifest) == rows[start:stop]


@given(st.lists(runs, min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 3))
def test_each_rank_cuts_its_own_rows_out_of_a_whole_step(table, ranks, towers):
    rows = [(chunk, row) for chunk, start, count in table for row in range(start, start + count)]
    split, cut = BatchSplit(len(rows), ranks, towers), []
    for rank in range(ranks):
        split.cut(manifest := whole_manifest(Runs(np.array(table), len(rows)), heading(rows)), rank)
        if rank * towers < len(rows):
            cut += rows_named(manifest)
        else:
            assert rows_named(manifest) == rows[:1]
    assert cut == rows
