"""Expands a source's patterns into its shards."""

import glob
import os
import re
import stat

from towerfeed_protos.errors import DataError, LimitError, printable
from towerfeed_protos.limits import SHARDS_MAX
from towerfeed_protos.v1.pipeline_pb2 import Shard, Source

# Not every name with an underscore: that could drop a shard in silence.
_SIDECAR = re.compile(
    rb"\..*|_SUCCESS|_(common_)?metadata|_(started|committed)_.*|Thumbs\.db", re.IGNORECASE | re.DOTALL
)


def list_shards(source: Source) -> list[Shard]:
    """Sorted, so that neither the order of the patterns nor that of a directory decides the stream."""
    paths = [os.path.normpath(path) for pattern in source.patterns for path in sorted(_expand(source, pattern))]
    paths = paths if source.as_listed else sorted(set(paths))
    if len(paths) > SHARDS_MAX:
        raise LimitError(f"The source has {len(paths):,} shards, over the limit of {SHARDS_MAX:,}. Merge small ones.")
    return [Shard(path=path, size_bytes=_size(path), records=int(source.format == Source.FILES)) for path in paths]


def _expand(source: Source, pattern: bytes) -> list[bytes]:
    directory = source.directory
    whole = os.path.join(directory, pattern)
    if os.path.isdir(whole):
        found = [os.path.join(whole, name) for name in os.listdir(whole)]
    elif os.path.lexists(whole):
        return [whole]  # even if its name has brackets in it
    else:
        folder, name = os.path.split(whole)
        root, rest = (folder, name) if os.path.isdir(folder) else (directory or b"/", pattern)
        found = [os.path.join(root, path) for path in glob.glob(rest, root_dir=root, recursive=True)]
    files = [path for path in found if not os.path.isdir(path)]
    if os.path.isdir(whole) or os.path.basename(pattern) in (b"*", b"**"):
        files = [path for path in files if not _is_sidecar(source, os.path.basename(path))]
    if files:
        return files
    if any(map(os.path.isdir, found)):
        remedy = "It holds folders; to read what is in them, end the pattern with /**."
    else:
        remedy = "Check the path, and that the workers' hosts have it."
    raise DataError(f"No shard matches {printable(whole)} on {os.uname().nodename}. {remedy}")


def _is_sidecar(source: Source, name: bytes) -> bool:
    binary = source.format in (Source.TFRECORD, Source.FIXED_LENGTH)  # to the others, JSON may be the data
    return bool(_SIDECAR.fullmatch(name)) or (binary and name.lower().endswith(b".json"))


def _size(path: bytes) -> int:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{printable(path)} is not a regular file. Shards are read at random places, so they must be.")
    return status.st_size
