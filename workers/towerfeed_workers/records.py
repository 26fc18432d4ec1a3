"""Reads a job's records by their number in file order, and checks each."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from towerfeed_protos.errors import CorruptRecord, DataError, printable
from towerfeed_protos.limits import MIB
from towerfeed_protos.structure import LEAF
from towerfeed_protos.tensors import Array
from towerfeed_protos.v1.pipeline_pb2 import Shard, Source
from towerfeed_workers.formats import format_of
from towerfeed_workers.index import Index
from towerfeed_workers.mapped import MappedShards
from towerfeed_workers.retries import TRIES, with_backoff
from towerfeed_workers.store import ShardFile, Store, changed

_T = TypeVar("_T")
READ_BYTES_MAX = 256 * MIB


def index_shard(source: Source, shard: Shard, store: Store, address: str) -> Shard:
    def index_once() -> tuple[Index, int]:
        with ShardFile(shard.path, format_of(source)) as file:
            return store.index(file), file.version[0]

    index, size_bytes = reading(shard.path, index_once)
    if size_bytes != shard.size_bytes:
        raise changed(shard.path)
    if index.damage and not source.skip_bad_records:
        raise CorruptRecord(
            f"{_damage(shard.path, index)}\n"
            "Copy the shard again, or pass skip_bad_records=N to go on with the records before this one."
        )
    return Shard(path=shard.path, size_bytes=size_bytes, records=index.records, digest=index.digest, indexed_at=address)


def reading(path: bytes, action: Callable[[], _T]) -> _T:
    """An I/O error says nothing about a record, so it is tried again and never skipped."""
    try:
        return with_backoff(action, OSError)
    except OSError as error:
        raise DataError(
            f"{printable(error.filename or path)} cannot be read on {os.uname().nodename}, after {TRIES} tries: "
            f"{error.strerror or error}. Check the storage and the file's permissions."
        ) from None


class Oversized(Exception):
    """Several records were asked for at once that would not fit in memory together."""


class Records:
    structure = LEAF

    def __init__(self, source: Source, shards: Sequence[Shard], store: Store, mapped: MappedShards | None) -> None:
        self._format = format_of(source)
        self._shards = shards
        self._mapped = mapped
        self._store = store
        self._starts = np.cumsum([0, *(shard.records for shard in shards)], dtype=np.int64)
        self._indexes: dict[int, tuple[tuple[int, ...], Index]] = {}  # with the version of the file that each is for
        self._inflated_twice: set[int] = set()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, number: int) -> tuple[bytes, int]:
        shard = int(self._starts.searchsorted(number, "right")) - 1
        return self._shards[shard].path, number - int(self._starts[shard])

    def read(self, numbers: NDArray[np.int64]) -> tuple[list[Array], dict[int, CorruptRecord], int]:
        """The records as a column of bytes, what is wrong with each bad one by its place there, and their size."""
        order = np.argsort(numbers)  # one visit to each shard, front to back
        ascending = numbers[order]
        cuts = ascending.searchsorted(self._starts)
        records = np.empty(len(numbers), object)
        bad: dict[int, CorruptRecord] = {}
        size_bytes = 0
        for shard in np.flatnonzero(np.diff(cuts)).tolist():
            part = slice(cuts[shard], cuts[shard + 1])
            room_bytes = READ_BYTES_MAX - size_bytes if len(numbers) > 1 else math.inf
            read = functools.partial(self._read_shard, shard, ascending[part] - self._starts[shard], room_bytes)
            data, errors = reading(self._shards[shard].path, read)
            places = order[part]
            records[places] = np.fromiter(data, object, len(data))
            bad.update({int(places[index]): error for index, error in errors.items()})
            size_bytes += sum(map(len, data))
        return [records], bad, size_bytes

    def _read_shard(
        self, shard: int, numbers: NDArray[np.int64], room_bytes: float
    ) -> tuple[list[bytes], dict[int, CorruptRecord]]:
        path = self._shards[shard].path
        with ShardFile(path, self._format) as file:
            index = self._index(shard, file)
            entries = index.entries[numbers[:-1] if numbers[-1] == len(index.entries) else numbers]
            if entries["length"].sum() > room_bytes:
                raise Oversized
            with self._store.plain(file, index) as descriptor:
                lengths, offsets = entries["length"], entries["offset"]
                # Not an inflated copy, which a mapping would keep on the disk after its eviction.
                data = self._mapped.read(file, entries) if self._mapped and not index.compressed else None
                data = data or list(map(os.pread, itertools.repeat(descriptor), lengths.tolist(), offsets.tolist()))
                checksums = np.fromiter(map(google_crc32c.value, data), np.uint32, len(data))
                errors = {}
                for place in np.flatnonzero(checksums != entries["checksum"]).tolist():
                    if index.compressed and shard not in self._inflated_twice:
                        # Damage to our own copy must not pass for a bad record.
                        self._inflated_twice.add(shard)
                        self._store.forget(file)
                        return self._read_shard(shard, numbers, room_bytes)
                    offset, length, checksum = entries[place].tolist()
                    if not self._format.still_has_checksum(descriptor, offset + length, checksum):
                        self._store.forget(file)
                        raise changed(path)
                    where = _place(path, int(numbers[place]), offset - self._format.frame_bytes, index)
                    errors[place] = CorruptRecord(f"{where}: the checksum does not match.")
        if len(data) < len(numbers):
            errors[len(data)] = CorruptRecord(_damage(path, index))
            data.append(b"")
        return data, errors

    def _index(self, number: int, file: ShardFile) -> Index:
        version, index = self._indexes.get(number, (None, None))
        if index is None or version != file.version:
            shard = self._shards[number]
            index = self._store.index(file, shard.indexed_at)
            if (index.records, index.digest) != (shard.records, shard.digest):
                raise changed(shard.path)
            self._indexes[number] = file.version, index
        return index


def _place(path: bytes, record: int, offset: int, index: Index) -> str:
    return f"{printable(path)}, record {record} (byte {offset:,}{' once inflated' * index.compressed})"


def _damage(path: bytes, index: Index) -> str:
    return f"{_place(path, len(index.entries), index.damage_offset, index)}: {index.damage}."
