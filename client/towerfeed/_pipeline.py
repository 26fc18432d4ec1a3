"""Describes what to read and what to do with it. Nothing is read or traced here."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from towerfeed._arguments import whole_number
from towerfeed._shipping import pack_code
from towerfeed_protos import limits
from towerfeed_protos.errors import UsageError, printable
from towerfeed_protos.v1 import pipeline_pb2
from towerfeed_protos.v1.pipeline_pb2 import Source, Stage

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_TF_DATA_ONLY = {
    "prefetch": "Leave it out: workers and trainers always prefetch.",
    "shard": "Pass rank= and world_size= to service.feed: every step is split over the ranks.",
    "interleave": "Give all the shards to read_tfrecords, and use .shuffle() to mix them.",
    "flat_map": "Write .map(fn).unbatch(), with the examples along the leading axis.",
    "repeat": "Pass epochs= to service.feed; epochs=None never ends.",
}


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A source and its stages. Each method gives a new pipeline; the last must be `batch`."""

    _spec: pipeline_pb2.Pipeline = field(repr=False)
    _functions: tuple[Any, ...] = ()

    def shuffle(self, *buffer_size: object, **options: object) -> "Pipeline":
        """Orders all records anew in each epoch, wherever among the stages it is written."""
        if buffer_size or options:
            raise UsageError(
                "shuffle() takes no buffer size, seed or other argument: it orders all records, anew each epoch, "
                "with no buffer. Write .shuffle(), and pass seed= to service.feed."
            )
        spec = self._copy("shuffle")
        spec.shuffle.SetInParent()
        return dataclasses.replace(self, _spec=spec)

    def map(self, fn: Callable[..., Any], *, numpy: bool = False, **options: object) -> "Pipeline":
        """Applies `fn` to each element. It is traced as tf.data traces it or, with `numpy`, is plain Python."""
        if options:
            raise UsageError(
                f"map() has no option {', '.join(options)}. Write .map(fn): workers run it in parallel, "
                "and the order is always deterministic."
            )
        return self._then(Stage.MAP, fn, numpy)

    def random_map(self, fn: Callable[[Any, Any], Any], *, numpy: bool = False) -> "Pipeline":
        """Applies `fn(element, seed)`: a seed for `tf.random.stateless_*` or, with `numpy`, a `Generator`."""
        return self._then(Stage.RANDOM_MAP, fn, numpy)

    def filter(self, fn: Callable[..., Any], *, numpy: bool = False) -> "Pipeline":
        """Keeps the elements for which `fn` is true."""
        return self._then(Stage.FILTER, fn, numpy)

    def parse_example(self, features: Mapping[str, Any]) -> "Pipeline":
        """Parses `tf.train.Example` records into dicts, many in one call if all features have a fixed length."""
        if not isinstance(features, Mapping) or not features:
            raise UsageError(
                "parse_example() takes a dict such as {'label': tf.io.FixedLenFeature([], tf.int64)}, "
                f"not {features!r}."
            )
        return self._append(Stage(kind=Stage.PARSE_EXAMPLE), dict(features))

    def map_rows(self, fn: Callable[..., Any], *, numpy: bool = False) -> "Pipeline":
        """Applies `fn` to many rows at once, stacked on a leading axis. It must treat each row on its own."""
        return self._then(Stage.MAP_ROWS, fn, numpy)

    def unbatch(self) -> "Pipeline":
        """Makes examples of the leading axis: none, one or many for each record."""
        return self._append(Stage(kind=Stage.UNBATCH), None)

    def batch(self, n: int, drop_remainder: bool = False) -> "Pipeline":
        """Sets the global batch. An epoch's short last one is padded and masked, or dropped."""
        spec = self._copy("batch")
        spec.batch_size = whole_number("The batch size", n, 1, limits.BATCH_SIZE_MAX)
        spec.drop_remainder = bool(drop_remainder)
        return dataclasses.replace(self, _spec=spec)

    def __repr__(self) -> str:
        spec = self._spec
        calls = [f"read_tfrecords({[printable(pattern) for pattern in spec.source.patterns]})"]
        calls += ["shuffle()"] * spec.HasField("shuffle")
        calls += [f"{Stage.Kind.Name(stage.kind).lower()}({stage.name})" for stage in spec.stages]
        return ".".join(calls + [f"batch({spec.batch_size})"] * bool(spec.batch_size))

    def __iter__(self) -> None:
        raise UsageError("A pipeline is only a description. Iterate over service.feed(pipeline).")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A towerfeed pipeline has no {name!r}. {_TF_DATA_ONLY.get(name, '')}".strip())

    def _then(self, kind: "Stage.Kind", fn: Any, numpy: bool) -> "Pipeline":
        if not callable(fn):
            raise UsageError(f"{Stage.Kind.Name(kind).lower()}() takes a function, not {fn!r}.")
        named = getattr(fn, "func", fn)  # of a functools.partial
        return self._append(Stage(kind=kind, name=getattr(named, "__name__", type(named).__name__), numpy=numpy), fn)

    def _append(self, stage: Stage, function: Any) -> "Pipeline":
        spec = self._copy(Stage.Kind.Name(stage.kind).lower())
        spec.stages.append(stage)
        return Pipeline(spec, (*self._functions, function))

    def _copy(self, adding: str) -> pipeline_pb2.Pipeline:
        if self._spec.batch_size and adding != "shuffle":
            remedy = {
                "map": "Move it before batch() or, to work on many rows at once, write .map_rows(fn).batch(n).",
                "batch": "Call it once, with the global batch size.",
            }.get(adding, "Move it before batch().")
            raise UsageError(
                f"{adding}() cannot follow batch(), since batches are put together on the trainers. {remedy}"
            )
        spec = pipeline_pb2.Pipeline()
        spec.CopyFrom(self._spec)
        return spec


def to_proto(pipeline: Pipeline) -> pipeline_pb2.Pipeline:
    """The pipeline with its functions as they are now."""
    if not isinstance(pipeline, Pipeline):
        raise UsageError(f"feed() takes a pipeline from towerfeed.read_tfrecords, not {type(pipeline)}.")
    if not pipeline._spec.batch_size:
        raise UsageError("The pipeline has no batch size. End it with .batch(n).")
    spec = pipeline_pb2.Pipeline(code=pack_code(pipeline._functions))
    spec.MergeFrom(pipeline._spec)
    remedy = "Have the functions load large arrays from a file instead of capturing them."
    limits.check_bytes("The pipeline, with its code,", spec.ByteSize(), limits.PIPELINE_BYTES_MAX, remedy)
    return spec


def read_tfrecords(shards: Paths, *, skip_bad_records: int = 0) -> Pipeline:
    """Reads the records of TFRecord files, plain, GZIP or ZLIB, in the sorted order of their paths.

    Args:
        shards: A file, a folder or a glob, or a list of them. Only the workers need to see the files.
        skip_bad_records: How many records an epoch may pass over because they fail a checksum or make a function raise.
    """
    return _source(Source.TFRECORD, shards, skip_bad_records)


def _source(format: "Source.Format", shards: Paths, skip_bad_records: int) -> Pipeline:
    try:
        given = [shards] if isinstance(shards, str | bytes | os.PathLike) else list(shards)
        patterns = [os.path.expanduser(os.fsencode(path)) for path in given]
    except TypeError:
        raise UsageError(f"Shards are a path, a folder, a glob or a list of them, not {shards!r}.") from None
    if not patterns or not all(patterns):
        raise UsageError(f"No shards were given: {given!r}. Pass a path, a folder, a glob or a list of them.")
    if url := next((pattern for pattern in patterns if re.match(rb"\w+://", pattern)), None):
        raise UsageError(f"{printable(url)} is a URL. Mount the storage on the workers' hosts, and give its path.")
    source = Source(
        format=format,
        patterns=patterns,
        directory=b"" if all(map(os.path.isabs, patterns)) else os.getcwdb(),
        skip_bad_records=whole_number("skip_bad_records", skip_bad_records, 0, limits.SKIPPED_RECORDS_MAX),
    )
    return Pipeline(pipeline_pb2.Pipeline(source=source))
