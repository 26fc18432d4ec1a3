"""Gives the index and the readable bytes of a shard, doing the work for either at most once on a host."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator

import numpy as np

from towerfeed_protos.errors import DataError, printable
from towerfeed_workers.cache import Cache, CacheFull
from towerfeed_workers.formats import Format
from towerfeed_workers.index import ENTRY, Index
from towerfeed_workers.inflate import Inflated

_CACHE_FORMAT = 2


class ShardFile:
    """An open shard. Its `key` names this version of the file, read this way, in caches."""

    def __init__(self, path: bytes, format: Format) -> None:
        self.path, self.format = path, format
        self.descriptor = os.open(path, os.O_RDONLY)
        self.version = self.current_version()

    def current_version(self) -> tuple[int, int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # `cp -p` keeps the first two, never the last

    @property
    def key(self) -> str:
        return hashlib.sha256(repr((_CACHE_FORMAT, self.format.key, self.path, self.version)).encode()).hexdigest()[:32]

    def __enter__(self) -> "ShardFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)


class Store:
    def __init__(self, cache: Cache, ask_peer: Callable[[str, str], bytes | None], advance: Callable[[], None]) -> None:
        self._cache = cache
        self._ask_peer = ask_peer
        self.advance = advance  # tells the coordinator that a long task has not hung

    def index(self, file: ShardFile, peer: str = "") -> Index:
        name = f"{file.key}.index"
        if index := Index.from_bytes(self._cache.read(name) or b""):
            return index
        self.advance()
        index = (peer and Index.from_bytes(self._ask_peer(peer, name) or b"")) or self._scan(file)
        with contextlib.suppress(CacheFull):  # an index is small enough to live in memory alone
            os.close(self._cache.write(name, [index.to_bytes()], durable=False))
        return index

    @contextlib.contextmanager
    def plain(self, file: ShardFile, index: Index) -> Iterator[int]:
        """A descriptor for the bytes that the index's offsets count."""
        if not index.compressed:
            yield file.descriptor
            return
        name = f"{file.key}.data"
        if (descriptor := self._cache.open(name)) is None:
            with self._cache.turn(name, self.advance):
                if (descriptor := self._cache.open(name)) is None:
                    descriptor, _ = self._inflate(file)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def forget(self, file: ShardFile) -> None:
        self._cache.remove(f"{file.key}.index")
        self._cache.remove(f"{file.key}.data")

    def _scan(self, file: ShardFile) -> Index:
        if not file.format.is_compressed(file.descriptor):
            return file.format.scan(file.descriptor, file.path, self.advance)
        descriptor, damage = self._inflate(file)
        try:
            index = self._scan_inflated(file, descriptor, damage)
        except DataError:
            self.forget(file)
            raise
        finally:
            os.close(descriptor)
        return dataclasses.replace(index, compressed=True, damage=damage or index.damage)

    def _scan_inflated(self, file: ShardFile, descriptor: int, damage: str) -> Index:
        try:
            index = file.format.scan(descriptor, file.path, self.advance)
        except DataError:
            if not damage:
                raise
            return Index(np.empty(0, ENTRY))  # what came out of it says nothing about its kind
        ends = index.entries["offset"][-1:] + index.entries["length"][-1:]
        if damage and not file.format.frame_bytes and (ends == os.fstat(descriptor).st_size).any():
            # With no frame round it, a record that was cut short looks whole.
            return Index(index.entries[:-1], damage_offset=int(index.entries["offset"][-1]))
        return index

    def _inflate(self, file: ShardFile) -> tuple[int, str]:
        inflated = Inflated(file.descriptor, file.path)

        def blocks() -> Iterator[bytes]:
            for block in inflated:
                self.advance()
                yield block
            if file.current_version() != file.version:
                raise changed(file.path)

        return self._cache.write(f"{file.key}.data", blocks(), durable=True), inflated.damage


def changed(path: bytes) -> DataError:
    return DataError(
        f"{printable(path)} changed while the job was reading it, or differs from host to host. "
        "Start the job again once the shards are complete and the same everywhere."
    )
