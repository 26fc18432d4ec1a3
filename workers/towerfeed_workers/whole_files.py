"""Reads a job's records where each is a whole file. An index would mean reading them all before the first step."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from towerfeed_protos.errors import CorruptRecord, printable
from towerfeed_protos.limits import RECORD_BYTES_MAX, check_bytes
from towerfeed_protos.structure import LEAF, flatten
from towerfeed_protos.tensors import Array
from towerfeed_protos.v1.pipeline_pb2 import Shard, Source
from towerfeed_workers.records import READ_BYTES_MAX, Oversized, reading
from towerfeed_workers.store import changed


class WholeFiles:
    def __init__(self, source: Source, shards: Sequence[Shard]) -> None:
        self.structure = flatten(("path", "content"))[0] if source.with_paths else LEAF
        self._shards = shards
        largest = max(shards, key=lambda shard: shard.size_bytes)
        check_bytes(printable(largest.path), largest.size_bytes, RECORD_BYTES_MAX, "Leave it out, or split it.")

    def __len__(self) -> int:
        return len(self._shards)

    def locate(self, number: int) -> tuple[bytes, int]:
        return self._shards[number].path, 0

    def read(self, numbers: NDArray[np.int64]) -> tuple[list[Array], dict[int, CorruptRecord], int]:
        shards = [self._shards[number] for number in numbers.tolist()]
        size_bytes = sum(shard.size_bytes for shard in shards)
        if len(shards) > 1 and size_bytes > READ_BYTES_MAX:
            raise Oversized
        columns = [[reading(shard.path, functools.partial(_content, shard)) for shard in shards]]
        if self.structure != LEAF:
            columns.insert(0, [shard.path for shard in shards])
        return [np.fromiter(column, object, len(shards)) for column in columns], {}, size_bytes


def _content(shard: Shard) -> bytes:
    with open(shard.path, "rb") as file:
        content = file.read(shard.size_bytes + 1)
    if len(content) != shard.size_bytes:
        raise changed(shard.path)
    return content
