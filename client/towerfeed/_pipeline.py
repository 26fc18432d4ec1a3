"""Describes what to read and what to do with it. Nothing is read or traced here."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from towerfeed import _extent
from towerfeed._arguments import whole_number
from towerfeed._shipping import pack_code
from towerfeed_protos import limits
from towerfeed_protos.errors import UsageError, printable
from towerfeed_protos.v1 import pipeline_pb2
from towerfeed_protos.v1.pipeline_pb2 import Source, Stage

_READERS = {
    Source.TFRECORD: "read_tfrecords",
    Source.LINES: "read_lines",
    Source.FIXED_LENGTH: "read_fixed_length",
    Source.FILES: "read_files",
}
_TAKE_MAX = 1 << 40
_TF_DATA_ONLY = {
    "prefetch": "Leave it out: workers and trainers always prefetch.",
    "shard": "Pass rank= and world_size= to service.feed: every step is split over the ranks.",
    "interleave": "Give all the shards to one source, and use .shuffle() to mix them.",
    "flat_map": "Write .map(fn).unbatch(), with the examples along the leading axis.",
    "skip": "Resume from a batch's state, or give the records that you want a shard of their own.",
}


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A source and its stages. Each method gives a new pipeline; the last must be `batch`."""

    _spec: pipeline_pb2.Pipeline = field(repr=False)
    _functions: tuple[Any, ...] = ()
    _written: tuple[tuple[str, int | None], ...] = ()  # what decides the extent, in the order that it was written

    def shuffle(self, *buffer_size: object, **options: object) -> "Pipeline":
        """Orders all records anew in each epoch, wherever among the stages it is written."""
        if buffer_size or options:
            raise UsageError(
                "shuffle() takes no buffer size, seed or other argument: it orders all records, anew each epoch, "
                "with no buffer. Write .shuffle(), and pass seed= to service.feed."
            )
        spec = self._copy("shuffle")
        spec.shuffle.SetInParent()
        return self._note(spec, "shuffle")

    def repeat(self, n: int | None = None) -> "Pipeline":
        """Makes an epoch of `n` passes through the source, each shuffled anew. With None it never ends."""
        return self._note(self._copy("repeat"), "repeat", None if n is None or n == -1 else whole_number("n", n, 1))

    def take(self, n: int) -> "Pipeline":
        """Keeps the first `n` of what comes before it: records, examples or, after `batch`, steps."""
        if n == -1:
            return self
        return self._note(self._copy("take"), "take", whole_number("n", n, 1, _TAKE_MAX) * (self._spec.batch_size or 1))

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
        return self._note(spec, "batch with gaps" if spec.source.skip_bad_records else "batch")

    def __repr__(self) -> str:
        spec = self._spec
        calls = [f"{_READERS[spec.source.format]}({[printable(pattern) for pattern in spec.source.patterns]})"]
        calls += ["shuffle()"] * spec.HasField("shuffle")
        calls += [f"{Stage.Kind.Name(stage.kind).lower()}({stage.name})" for stage in spec.stages]
        calls += [f"{name}({n})" for name, n in self._written if name in ("take", "repeat")]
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
        name = Stage.Kind.Name(stage.kind).lower()
        spec = self._copy(name)
        spec.stages.append(stage)
        return dataclasses.replace(self._note(spec, name), _functions=(*self._functions, function))

    def _note(self, spec: pipeline_pb2.Pipeline, name: str, n: int | None = None) -> "Pipeline":
        written = (*self._written, (name, n))
        spec.extent.CopyFrom(_extent.extent(written))
        return dataclasses.replace(self, _spec=spec, _written=written)

    def _copy(self, adding: str) -> pipeline_pb2.Pipeline:
        if self._spec.batch_size and adding not in ("shuffle", "take"):
            remedy = {
                "map": "Move it before batch() or, to work on many rows at once, write .map_rows(fn).batch(n).",
                "repeat": "Move it before batch() for batches that span the passes, or pass epochs= to service.feed.",
                "batch": "Call it once, with the global batch size.",
            }.get(adding, "Move it before batch().")
            raise UsageError(
                f"{adding}() cannot follow batch(), since batches are put together on the trainers. {remedy}"
            )
        spec = pipeline_pb2.Pipeline()
        spec.CopyFrom(self._spec)
        return spec


def frozen(pipeline: Pipeline) -> Pipeline:
    """With its functions as they are now, whenever it is fed. No stage may follow."""
    spec = pipeline_pb2.Pipeline(code=pack_code(pipeline._functions))
    spec.MergeFrom(pipeline._spec)
    return dataclasses.replace(pipeline, _spec=spec)


def to_proto(pipeline: Pipeline) -> pipeline_pb2.Pipeline:
    """The pipeline with its functions as they are now."""
    if not isinstance(pipeline, Pipeline):
        raise UsageError(f"feed() takes a pipeline such as towerfeed.read_tfrecords gives, not {type(pipeline)}.")
    if not pipeline._spec.batch_size:
        raise UsageError("The pipeline has no batch size. End it with .batch(n).")
    spec = pipeline_pb2.Pipeline(code=None if pipeline._spec.HasField("code") else pack_code(pipeline._functions))
    spec.MergeFrom(pipeline._spec)
    remedy = "Have the functions load large arrays from a file instead of capturing them."
    limits.check_bytes("The pipeline, with its code,", spec.ByteSize(), limits.PIPELINE_BYTES_MAX, remedy)
    return spec
