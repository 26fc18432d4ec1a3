"""What must be known of a kind of shard in order to index it and read it at random places."""

from collections.abc import Callable
from typing import Protocol

from towerfeed_protos.v1.pipeline_pb2 import Source
from towerfeed_workers.fixed_length import FixedLengthRecords
from towerfeed_workers.index import Index
from towerfeed_workers.lines import Lines
from towerfeed_workers.tfrecord import TFRecords


class Format(Protocol):
    key: str  # differs wherever the index of the same file would
    frame_bytes: int  # before each record's data

    def is_compressed(self, descriptor: int) -> bool: ...

    def scan(self, descriptor: int, path: bytes, advance: Callable[[], None]) -> Index:
        """Gets the inflated copy of a compressed shard."""

    def still_has_checksum(self, descriptor: int, end: int, checksum: int) -> bool:
        """Whether the shard itself stores this checksum for the record: then that is damaged, and not rewritten."""


def format_of(source: Source) -> Format:
    if source.format == Source.LINES:
        return Lines(source.header_lines)
    if source.format == Source.FIXED_LENGTH:
        return FixedLengthRecords(source.fixed_length)
    return TFRecords()
