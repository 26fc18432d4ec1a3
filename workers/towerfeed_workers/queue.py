"""The rows that a worker holds until every rank has fetched them. The coordinator's leases keep it within its bytes."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from towerfeed_protos import tensors
from towerfeed_protos.tensors import Array
from towerfeed_protos.v1.rows_pb2 import ElementSpec, RowHeader, RowRequest


@dataclass(frozen=True)
class Held:
    spec: ElementSpec
    columns: list[Array]
    rows: int

    @property
    def size_bytes(self) -> int:
        strings = sum(sum(map(len, column.flat)) for column in self.columns if column.dtype == object)
        return strings + sum(column.nbytes for column in self.columns)


class Queue:
    def __init__(self) -> None:
        self.incarnation: int | None = None
        self._chunks: dict[int, tuple[int, Held]] = {}  # with the job of each
        self._lock = threading.Lock()

    def put(self, chunk: int, job: int, held: Held) -> None:
        with self._lock:
            self._chunks[chunk] = job, held

    def release(self, chunks: Iterable[int]) -> None:
        with self._lock:
            for chunk in chunks:
                self._chunks.pop(chunk, None)

    def release_job(self, job: int) -> None:
        with self._lock:
            self._chunks = {chunk: entry for chunk, entry in self._chunks.items() if entry[0] != job}

    def answer(self, request: RowRequest) -> tuple[RowHeader, list[bytes | memoryview]]:
        """The payload is views of the chunks, which they keep alive if a release comes in mid-send."""
        if not len(request.chunks) == len(request.starts) == len(request.counts):
            raise tensors.FrameError("the lists of a request differ in length")
        header = RowHeader()
        payload: list[bytes | memoryview] = []
        for chunk, start, count in zip(request.chunks, request.starts, request.counts, strict=True):
            _, held = self._chunks.get(chunk, (0, None))
            if held is None or request.incarnation != self.incarnation:
                return RowHeader(missing=True), []
            if start + count > held.rows:
                raise tensors.FrameError(f"chunk {chunk} has only {held.rows} rows")
            for column, array in zip(held.spec.columns, held.columns, strict=True):
                if tensors.is_packed(column):
                    payload.append(tensors.pack(column, array[start : start + count]))
                    header.packed_bytes.append(len(payload[-1]))
                else:
                    payload.append(tensors.raw_bytes(array[start : start + count]))
        return header, payload
