"""Runs the stages that are plain Python, which have `numpy=True`."""

import copy
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import cloudpickle
import numpy as np

from towerfeed_protos.elements.columns import Array
from towerfeed_protos.elements.structure import Structure, flatten
from towerfeed_protos.errors import PipelineError
from towerfeed_protos.ordering.permutations import GLOBAL_GENERATORS, EpochSeeds, example_key
from towerfeed_protos.v1.pipeline_pb2 import Traits
from towerfeed_workers.rows import Layout, RecordFailed, Rows, StageMisused, require_dense
from towerfeed_workers.stages.op import BoundStage, Context, ElementOp, Segment, arguments, names
from towerfeed_workers.stages.runners.arrays import to_array, to_column
from towerfeed_workers.user_code import global_rng
from towerfeed_workers.user_code.draws import Draws
from towerfeed_workers.user_code.tracebacks import blame

_RESERVED_BYTES_MAX = 32 << 20  # that a group takes for rows which may never come


class _Step(NamedTuple):
    """What the loop over elements needs of one stage, looked up once."""

    stage: BoundStage
    apply: Callable[..., Any]
    label: str
    is_random: bool
    uses_epoch: bool
    filters: bool
    splits: bool

    @staticmethod
    def of(stage: BoundStage) -> "_Step":
        apply, traits = cast(ElementOp, stage.op).apply, stage.traits
        filters, splits = traits.outputs == Traits.AT_MOST_ONE, traits.outputs == Traits.ANY
        return _Step(stage, apply, stage.label, traits.random, traits.uses_epoch, filters, splits)


class PythonElements(Segment):
    """Fused stages that run on one element at a time. Between them, an element may be any Python object."""

    times_itself = True

    def __init__(self, stages: Sequence[BoundStage], context: Context, own: slice = slice(None)) -> None:
        """A cache() divides the stages between two instances. Each runs its `own`, and elements pass as pickles."""
        self._stages, self._steps = stages, [_Step.of(stage) for stage in stages]
        self._seconds, self._on_random = context.seconds, context.on_random
        self._first, self._stop, _ = own.indices(len(stages))
        self._takes_pickles, self._gives_pickles = own.start is not None, own.stop is not None
        # The global generators are seeded as if there were no cache(), since the stages before one draw nothing.
        self._first_seeded = max((n + 1 for n in range(self._first) if self._steps[n].splits), default=0)
        self._draws = draws_of(stages, context, stages[own])
        self._may_draw = any(stage.op.user_objects(stage) for stage in stages)

    def __call__(self, rows: Rows, seeds: EpochSeeds) -> list[Rows]:
        return self._draws.run(lambda: self._transform(rows, seeds))

    def _transform(self, rows: Rows, seeds: EpochSeeds) -> list[Rows]:
        columns = _writable_columns(rows, self._stages[0])
        structure, last = rows.layout.structure, self._stages[-1]
        groups: list[_Group] = []
        for record_offset, key, *leaves in zip(rows.record_offsets.tolist(), rows.keys.tolist(), *columns, strict=True):
            given = pickle.loads(leaves[0]) if self._takes_pickles else structure.pack(leaves)
            for element, example in self._run(self._first, self._first_seeded, given, key, record_offset, seeds):
                element = self._pickled(element) if self._gives_pickles else element
                output, values = flatten(element)
                if not values:
                    raise RecordFailed(f"{last} returned no array, only {element!r}. Does it lack a return?")
                arrays = [to_array(value, last) for value in values]
                signature = output, [(array.dtype, array.shape) for array in arrays]
                if not groups or groups[-1].signature != signature:
                    groups.append(_Group(signature, expected=1 if groups else len(rows)))
                groups[-1].append(arrays, record_offset, example)
        return [group.rows() for group in groups]

    def _pickled(self, element: Any) -> bytes:
        try:
            return bytes(cloudpickle.dumps(element, 5))
        except Exception as error:
            raise PipelineError(
                f"cache() cannot store what {self._stages[self._stop - 1]} returned: {error}. Return arrays instead."
            ) from None

    def _run(
        self, first: int, seeded: int, element: Any, key: int, record_offset: int, seeds: EpochSeeds
    ) -> Iterator[tuple[Any, int]]:
        """Passes an element through the stages from `first` on. Yields each resulting element with its key.

        The generators get the seed of the stage at `seeded`.
        """
        if first < self._stop and self._may_draw:
            # They are seeded once for all these stages, because seeding costs more than many functions do.
            self._draws.seed(*seeds.seed(GLOBAL_GENERATORS - self._stages[seeded].number, key, record_offset))
        for index in range(first, self._stop):
            stage, apply, label, is_random, uses_epoch, filters, splits = self._steps[index]
            report_draws = self._on_random and global_rng.report_draws(stage, self._on_random)
            began = time.perf_counter()
            try:
                seed = _generator(seeds.seed(stage.number, key, record_offset)) if is_random else None
                function = stage.in_epoch(seeds.epoch).function if uses_epoch else stage.function
                result = apply(stage, function, element, seed)
                if filters and not result:
                    return
            except (RecordFailed, StageMisused):  # from the op itself, which has worded it already
                raise
            except (Exception, SystemExit) as error:
                raise blame(stage, error) from None
            finally:
                self._seconds[label] += time.perf_counter() - began
                if report_draws:
                    report_draws()
            if splits:
                for place, part in enumerate(result):
                    yield from self._run(index + 1, index + 1, part, example_key(key, place), record_offset, seeds)
                return
            if not filters:
                element = result
        yield element, key


class PythonRows(Segment):
    """One `map_rows` stage, whose function gets whole columns. It may return a list of rows that differ in shape."""

    def __init__(self, stage: BoundStage) -> None:
        self._stage = stage

    def __call__(self, rows: Rows, seeds: EpochSeeds) -> list[Rows]:
        given = rows.layout.structure.pack(_writable_columns(rows, self._stage))
        try:
            result = self._stage.function(*arguments(given))
        except (Exception, SystemExit) as error:
            raise blame(self._stage, error) from None
        structure, values = flatten(result)
        return [
            Rows(Layout(structure), [to_column(value, self._stage) for value in values], rows.record_offsets, rows.keys)
        ]


class _Group:
    """Consecutive rows of one structure, dtype and shape. Each is copied at once, as a function may reuse arrays."""

    def __init__(self, signature: tuple[Structure, list[tuple[np.dtype[Any], tuple[int, ...]]]], expected: int) -> None:
        """`expected` is a guess at the number of rows. Room for them is made once a second row has come."""
        self.signature, self._expected = signature, expected
        self._columns = [np.empty((1, *shape), dtype) for dtype, shape in signature[1]]
        self._record_offsets: list[int] = []
        self._keys: list[int] = []

    def append(self, arrays: list[Array], record_offset: int, key: int) -> None:
        if (row := len(self._keys)) == len(self._columns[0]):
            self._grow(row)
        for column, array in zip(self._columns, arrays, strict=True):
            column[row, ...] = array
        self._record_offsets.append(record_offset)
        self._keys.append(key)

    def rows(self) -> Rows:
        for column in self._columns:
            column.resize((len(self._keys), *column.shape[1:]), refcheck=False)  # gives the spare room back
        offsets, keys = np.array(self._record_offsets, np.intp), np.array(self._keys, np.uint64)
        return Rows(Layout(self.signature[0]), self._columns, offsets, keys)

    def _grow(self, rows: int) -> None:
        fitting = _RESERVED_BYTES_MAX * rows // (sum(column.nbytes for column in self._columns) or 1)
        room = max(2 * rows, min(self._expected, fitting))
        for number, column in enumerate(self._columns):
            self._columns[number] = np.empty((room, *column.shape[1:]), column.dtype)
            self._columns[number][:rows] = column


def draws_of(
    stages: Sequence[BoundStage],
    context: Context,
    running: Sequence[BoundStage] = (),
    on_random: Callable[[str], None] | None = None,
) -> Draws:
    """Returns the generators of fused stages. If only some of the stages are `running`, a draw is blamed on those.

    `on_random` hears of each draw in place of the context.
    """
    who, on_random = names(running or stages), on_random or context.on_random
    on_draw = on_random and (lambda generator: on_random(f"{who} draws from {generator}"))
    functions = [(stage.number, one) for stage in stages for one in stage.op.user_objects(stage)]
    return Draws(functions, lambda source: context.report_unseeded(f"{who} uses {source}"), on_draw)


def _generator(seed: tuple[int, int]) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed))


def _writable_columns(rows: Rows, stage: BoundStage) -> list[Array]:
    """Returns copies that a user's function may change in place. The same rows may have to be run again."""
    require_dense(rows.layout, str(stage))
    return [_deep_copies(column) if _holds_groups(column) else column.copy() for column in rows.columns]


def _deep_copies(column: Array) -> Array:
    """Copies each item by itself, since a record that a chunk has twice is one object."""
    return np.fromiter(map(copy.deepcopy, column.flat), object, column.size).reshape(column.shape)


def _holds_groups(column: Array) -> bool:
    return column.dtype == object and column.size > 0 and not isinstance(column.flat[0], bytes)
