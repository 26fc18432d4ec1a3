"""Sizes a job's chunks from what its earlier ones cost. A chunk's size changes the speed, and never the stream."""

import math

from towerfeed_protos.limits import MIB, READ_BYTES_MAX

# What a chunk should take. Each one costs the coordinator and its worker about a millisecond, whatever its size.
_CHUNK_S = 0.25
# Each source of a mix costs the worker up to a millisecond of every chunk, so a wide mix gets longer chunks.
_SOURCE_S, _SOURCES_S_MAX = 0.006, 4
_CHUNK_BYTES = 30 * MIB
_CHUNK_BYTES_MIN = 64 << 10
_TIME_SHARE_MIN = 1 / 8
_READ_BYTES = 64 * MIB
_CHUNK_RECORDS = 1 << 18  # the coordinator spends a few milliseconds on such a chunk if it has a count for each record
_CHUNK_RECORDS_MAX = 1 << 20
_CHUNKS_PER_S = 500  # in a pool that would finish more, chunks grow as far as the queues let them
_QUEUE_PARTS = 12  # a job's share of a worker's queue then has room for three chunks
_OVERSIZE_FACTOR = 3
_GROWTH = 8  # a few cheap records prove little about the next thousand
_DECAY = 0.8


class ChunkSizer:
    """Running averages of what one ledger's records cost. Until a chunk is measured, one record fills a chunk."""

    def __init__(self, fixed_records: int, queue_bytes_max: int, share: float = 1, sources: int = 1) -> None:
        """
        Args:
            fixed_records: Overrides the measurements, unless it is 0.
            queue_bytes_max: The size of a worker's queue.
            share: Of a part in a mix by examples. Every part holds chunks at once, so they shrink with its share.
            sources: How many parts of a mix each chunk has records of.
        """
        self._target_s = _CHUNK_S * max(share, _TIME_SHARE_MIN) + min(_SOURCE_S * (sources - 1), _SOURCES_S_MAX)
        self._target_bytes = max(_CHUNK_BYTES * share, _CHUNK_BYTES_MIN)
        self._fixed_records, self._share = fixed_records, max(share, 1e-9)  # a weight may be zero throughout
        self._bytes_max = max(queue_bytes_max // _QUEUE_PARTS, MIB)
        self._largest = 0
        self._records = self._seconds = self._rows = self._queued_bytes = self._read_bytes = 0.0
        self._row_bytes = 0.0
        self._sizes: dict[int, int] = {}  # by the size of the pool, until the next measurement

    def measure(self, records: int, seconds: float, rows: float, queued_bytes: int, read_bytes: int) -> None:
        self._sizes.clear()
        self._largest = max(self._largest, records)
        self._records = self._records * _DECAY + records
        self._seconds = self._seconds * _DECAY + seconds
        self._rows = self._rows * _DECAY + rows
        self._queued_bytes = self._queued_bytes * _DECAY + queued_bytes
        self._read_bytes = self._read_bytes * _DECAY + read_bytes
        if rows:
            self._row_bytes = self._queued_bytes / self._rows

    @property
    def measured(self) -> bool:
        return self._largest > 0

    @property
    def bytes_limit(self) -> int:
        """The most that the rows of a chunk of several records may take. A worker hands a larger chunk back."""
        return _OVERSIZE_FACTOR * self._bytes_max

    @property
    def rows_per_record(self) -> float:
        return self._rows / self._records if self.measured else 1.0

    def chunk_records(self, workers: int) -> int:
        """Returns how many records the next chunk should have."""
        if self._fixed_records or not self.measured:
            return self._fixed_records or 1
        if workers not in self._sizes:
            self._sizes = {workers: self._size(workers)}
        return self._sizes[workers]

    def read_records(self, records: int) -> int:
        """Returns how many of a chunk's records a worker should read at a time, or 0 for all of them."""
        reads = math.ceil(records * self._read_bytes / self._records / (READ_BYTES_MAX / 2)) if self.measured else 1
        return math.ceil(records / reads) if reads > 1 else 0

    def seconds(self, records: int) -> float:
        """Returns how long a chunk of this many records is expected to take."""
        return records * self._seconds / self._records if self.measured else _CHUNK_S

    def queued_bytes(self, records: int) -> int:
        """Returns how much of a worker's queue the rows of this many records are expected to take."""
        return int(records * self._queued_bytes / self._records) if self.measured else int(self._target_bytes)

    def _size(self, workers: int) -> int:
        # Each of these is a number of chunks that the measured records would fill.
        usual = max(
            self._seconds / self._target_s,
            self._queued_bytes / self._target_bytes,
            self._read_bytes / _READ_BYTES,
            self._records / _CHUNK_RECORDS,
        )
        # The parts of a mix each hold a chunk, which together must leave room in the pool's queues.
        in_large_pool = max(self._seconds * _CHUNKS_PER_S, self._queued_bytes / (self._share * self._bytes_max)) / max(
            workers, 1
        )
        chunks = max(
            min(usual, in_large_pool),
            self._queued_bytes / self._bytes_max,
            self._records * self._row_bytes / self._bytes_max,  # in case a filter keeps all of the next records
            1e-9,
        )
        return max(1, int(min(self._records / chunks, self._largest * _GROWTH, _CHUNK_RECORDS_MAX)))
