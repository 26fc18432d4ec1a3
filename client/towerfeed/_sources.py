"""The calls that start a pipeline. Only the workers need to see the files."""

import os
import re
from collections.abc import Iterable
from typing import Any

from towerfeed._arguments import whole_number
from towerfeed._pipeline import Pipeline
from towerfeed_protos import limits
from towerfeed_protos.errors import UsageError, printable
from towerfeed_protos.v1 import pipeline_pb2
from towerfeed_protos.v1.pipeline_pb2 import FixedLength, Source

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def read_tfrecords(shards: Paths, *, skip_bad_records: int = 0) -> Pipeline:
    """Reads the records of TFRecord files, plain, GZIP or ZLIB, in the sorted order of their paths.

    Args:
        shards: A file, a folder or a glob, or a list of them.
        skip_bad_records: How many records an epoch may pass over because they fail a checksum or make a function raise.
    """
    return source(shards, skip_bad_records, format=Source.TFRECORD)


def read_lines(shards: Paths, *, skip_header_lines: int = 0, skip_bad_records: int = 0) -> Pipeline:
    """Reads the lines of text files, plain or GZIP, as bytes without their LF or CRLF.

    Args:
        shards: As for `read_tfrecords`.
        skip_header_lines: At the start of each file.
        skip_bad_records: As for `read_tfrecords`.
    """
    header_lines = whole_number("skip_header_lines", skip_header_lines, 0)
    return source(shards, skip_bad_records, format=Source.LINES, header_lines=header_lines)


def read_fixed_length(
    shards: Paths,
    record_bytes: int,
    *,
    header_bytes: int = 0,
    footer_bytes: int = 0,
    hop_bytes: int | None = None,
    compressed: bool = False,
    skip_bad_records: int = 0,
) -> Pipeline:
    """Reads files of records that all have one size.

    Args:
        shards: As for `read_tfrecords`.
        record_bytes: Of each record.
        header_bytes: To pass over at the start of each file.
        footer_bytes: To pass over at its end.
        hop_bytes: From one record's start to the next. Without it they adjoin, and must fill the file exactly.
        compressed: Whether the files are GZIP or ZLIB. A record may start with any bytes, so content cannot tell.
        skip_bad_records: As for `read_tfrecords`.
    """
    layout = FixedLength(
        record_bytes=whole_number("record_bytes", record_bytes, 1, limits.RECORD_BYTES_MAX),
        header_bytes=whole_number("header_bytes", header_bytes, 0),
        footer_bytes=whole_number("footer_bytes", footer_bytes, 0),
        hop_bytes=0 if hop_bytes is None else whole_number("hop_bytes", hop_bytes, 1),
        compressed=bool(compressed),
    )
    return source(shards, skip_bad_records, format=Source.FIXED_LENGTH, fixed_length=layout)


def read_files(shards: Paths, *, with_paths: bool = False, skip_bad_records: int = 0) -> Pipeline:
    """Reads each file, as it is, as one record.

    Args:
        shards: As for `read_tfrecords`.
        with_paths: Makes the element `(path, content)`, as for labels that are folders' names.
        skip_bad_records: As for `read_tfrecords`.
    """
    return source(shards, skip_bad_records, format=Source.FILES, with_paths=bool(with_paths))


def source(shards: Paths, skip_bad_records: int, **fields: Any) -> Pipeline:
    try:
        given = [shards] if isinstance(shards, str | bytes | os.PathLike) else list(shards)
        patterns = [os.path.expanduser(os.fsencode(path)) for path in given]
    except TypeError:
        raise UsageError(f"Shards are a path, a folder, a glob or a list of them, not {shards!r}.") from None
    if not patterns or not all(patterns):
        raise UsageError(f"No shards were given: {given!r}. Pass a path, a folder, a glob or a list of them.")
    if url := next((pattern for pattern in patterns if re.match(rb"\w+://", pattern)), None):
        raise UsageError(f"{printable(url)} is a URL. Mount the storage on the workers' hosts, and give its path.")
    spec = Source(
        patterns=patterns,
        directory=b"" if all(map(os.path.isabs, patterns)) else os.getcwdb(),
        skip_bad_records=whole_number("skip_bad_records", skip_bad_records, 0, limits.SKIPPED_RECORDS_MAX),
        **fields,
    )
    return Pipeline(pipeline_pb2.Pipeline(source=spec))
