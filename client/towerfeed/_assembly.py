"""Puts a rank's part of one step together, from pieces that are received straight into it."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed import _state
from towerfeed._batch import ArraySpec, Batch
from towerfeed._buffers import ALIGNMENT, Buffers
from towerfeed_protos import tensors
from towerfeed_protos.limits import check_step_bytes
from towerfeed_protos.link import Link
from towerfeed_protos.shares import Shares
from towerfeed_protos.structure import Structure
from towerfeed_protos.tensors import Array, FrameError
from towerfeed_protos.v1.coordinator_pb2 import Manifest
from towerfeed_protos.v1.pipeline_pb2 import Fingerprint
from towerfeed_protos.v1.rows_pb2 import Column, ElementSpec, RowHeader


class _ColumnForm:
    def __init__(self, column: Column, shares: Shares) -> None:
        self.column = column
        self.packed = tensors.is_packed(column)
        self.dtype = tensors.numpy_dtype(column.dtype)
        self.row_shape = tuple(column.shape)
        self.row_bytes = tensors.row_bytes(column)
        self.tower_bytes = shares.tower_rows * self.row_bytes
        # Each tower's slice starts on its own boundary, which may leave a gap before it.
        self.stride_bytes = -(-self.tower_bytes // ALIGNMENT) * ALIGNMENT
        self.buffers = Buffers(self.stride_bytes * shares.towers)


class Form:
    """What all the steps of one rank have in common."""

    def __init__(self, spec: ElementSpec, fingerprint: Fingerprint, shares: Shares, rank: int) -> None:
        self.spec, self.shares, self.rank = spec, shares, rank
        self.fingerprint = _state.fingerprint_fields(fingerprint)
        self.structure = Structure.from_proto(spec.structure)
        self.columns = [_ColumnForm(column, shares) for column in spec.columns]
        self.fixed_bytes = sum(column.tower_bytes for column in self.columns) * shares.towers
        check_step_bytes(self.fixed_bytes)

    def array_specs(self) -> list[ArraySpec]:
        rows = self.shares.tower_rows * self.shares.towers
        return [ArraySpec((rows, *column.row_shape), column.dtype) for column in self.columns]


class Assembly:
    def __init__(self, form: Form, manifest: Manifest) -> None:
        self.form, self.manifest = form, manifest
        self.unasked = list(range(len(manifest.chunks)))  # pieces that no worker is being asked for
        self.missing = len(manifest.chunks)
        self.size_bytes = form.fixed_bytes
        shares = form.shares
        bounds = shares.bounds(manifest.count, form.rank)
        self._real = [stop - start for start, stop in itertools.pairwise(bounds)]  # rows of each tower
        self.examples = bounds[-1] - bounds[0]
        # A rank with no real row still receives one, to pad with.
        self._bounds = [bound - bounds[0] for bound in bounds] if self._real[0] else [0, 1]
        self._firsts = list(itertools.accumulate(manifest.counts, initial=0))
        self._blocks = [
            np.empty((shares.towers, shares.tower_rows, *column.row_shape), object)
            if column.packed
            else column.buffers.get()
            for column in form.columns
        ]

    async def receive(self, link: Link, pieces: Sequence[int], header: RowHeader) -> None:
        columns = self.form.columns
        if len(header.packed_bytes) != len(pieces) * sum(column.packed for column in columns):
            raise FrameError("the header does not fit the request")
        packed_bytes = sum(header.packed_bytes)
        check_step_bytes(self.size_bytes + packed_bytes)
        sizes = iter(header.packed_bytes)
        views: list[memoryview] = []
        to_unpack = []
        for piece in pieces:
            runs = list(self._runs(piece))
            for column, block in zip(columns, self._blocks, strict=True):
                if column.packed:
                    views.append(np.empty(next(sizes), np.uint8).data)
                    to_unpack.append((column.column, block, runs, views[-1]))
                    continue
                for tower, row, count in runs:
                    start = tower * column.stride_bytes + row * column.row_bytes
                    views.append(block.data[start : start + count * column.row_bytes])
        await link.receive_into(views)
        for spec, block, runs, packed in to_unpack:
            rows = tensors.unpack(spec, sum(count for _, _, count in runs), packed)
            for tower, row, count in runs:
                block[tower, row : row + count], rows = rows[:count], rows[count:]
        self.size_bytes += packed_bytes
        self.missing -= len(pieces)

    def pad(self) -> None:
        """With a real example, not zeros: a masked loss of log(0) * 0 is still NaN."""
        if self._real[-1] == self.form.shares.tower_rows:
            return
        first = [array[:1].copy() for array in self.tower(0)[0]]
        for tower, real in enumerate(self._real):
            for array, row in zip(self.tower(tower)[0], first, strict=True):
                array[real:] = row

    def tower(self, tower: int) -> tuple[list[Array], Array]:
        """One tower's columns, and its mask."""
        rows = self.form.shares.tower_rows
        arrays = []
        for column, block in zip(self.form.columns, self._blocks, strict=True):
            if column.packed:
                arrays.append(block[tower])
            else:
                arrays.append(np.ndarray((rows, *column.row_shape), column.dtype, block, tower * column.stride_bytes))
        return arrays, np.arange(rows) < self._real[tower]

    def whole(self) -> tuple[Any, Array]:
        """All towers' rows in the pipeline's structure, and their mask."""
        towers, rows = self.form.shares.towers, self.form.shares.tower_rows
        arrays = []
        for column, block in zip(self.form.columns, self._blocks, strict=True):
            if not column.packed and towers > 1 and column.stride_bytes != column.tower_bytes:
                slices, block = block.reshape(towers, -1)[:, : column.tower_bytes], column.buffers.get()
                block[: slices.size].reshape(slices.shape)[...] = slices  # closes the gaps
            shape = (towers * rows, *column.row_shape)
            arrays.append(block.reshape(shape) if column.packed else np.ndarray(shape, column.dtype, block))
        mask = np.arange(rows) < np.array(self._real)[:, None]
        return self.form.structure.pack(arrays), mask.reshape(-1)

    def batch(self, kind: type[Batch], data: Any, mask: Any) -> Batch:
        count, epoch, after = self.manifest.count, self.manifest.epoch, self.manifest.after
        state = _state.to_dict(self.form.fingerprint, after)
        return kind(data, mask, count, epoch, after.step - 1, after.epoch > epoch, state)

    def _runs(self, piece: int) -> Iterator[tuple[int, int, int]]:
        """Where a piece goes: a tower, a row in it, and a count."""
        row, stop = self._firsts[piece], self._firsts[piece + 1]
        while row < stop:
            tower = bisect.bisect_right(self._bounds, row) - 1
            count = min(stop, self._bounds[tower + 1]) - row
            yield tower, row - self._bounds[tower], count
            row += count
