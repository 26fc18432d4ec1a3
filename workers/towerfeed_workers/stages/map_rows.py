"""The op of `map_rows`, which calls a function on many rows at once."""

import dataclasses
from collections.abc import Callable, Sequence

from towerfeed_protos.elements.ragged import Ragged
from towerfeed_protos.errors import PipelineError
from towerfeed_protos.functions import tokenisers
from towerfeed_protos.ordering.permutations import EpochSeeds
from towerfeed_workers.rows import Layout, Rows
from towerfeed_workers.stages.op import BoundStage, Context, Op, Segment, names
from towerfeed_workers.stages.runners.halves import HalvesTrial
from towerfeed_workers.stages.runners.python import PythonRows, draws_of
from towerfeed_workers.user_code import global_rng

_GROUPS = "To mix rows, as MixUp does, use map_groups(fn, size), whose groups are the same in every run."
_BY_ITSELF = f"Treat each row by itself. {_GROUPS}"
_PADDING = "Turn its padding off and use pack() or padded_batch(), or pad to a fixed length."


class MapRows(Op):
    """The op of `map_rows`. Consecutive traced stages run as one graph, and Python stages run one by one."""

    def fuses_with(self, stage: BoundStage, previous: Sequence[BoundStage]) -> bool:
        return isinstance(previous[0].op, MapRows) and not previous[0].numpy and not stage.numpy

    def build(self, stages: Sequence[BoundStage], context: Context) -> Segment:
        if stages[0].numpy:
            return _Checked(lambda _: PythonRows(stages[0]), stages, context)
        from towerfeed_workers.stages.runners.tf_graph import TensorFlowRows  # loads TensorFlow

        return _Checked(lambda own: TensorFlowRows(stages, own), stages, context)


class _Checked(Segment):
    """A segment of `map_rows` stages, checked for the things that would make its output depend on chunk sizes.

    It must return one row for each that it gets, must not draw from a generator, and must treat each row by itself.
    """

    def __init__(self, build: Callable[[Context], Segment], stages: Sequence[BoundStage], context: Context) -> None:
        self._stages, self._context = stages, context
        own = dataclasses.replace(context, warn=self._warn_of_unseeded)
        self._draws = draws_of(stages, own, on_random=self._report_draw)
        self._trial: HalvesTrial | None = HalvesTrial()
        self._segment = build(own)

    def prepare(self, layout: Layout) -> Layout | None:
        return self._segment.prepare(layout)

    def __call__(self, rows: Rows, seeds: EpochSeeds) -> list[Rows]:
        made = self._draws.run(lambda: self._transform(rows, seeds))
        # The trial alone would miss this where its few texts all reach the length at which they are truncated.
        if self._trial and any(map(tokenisers.pads_to_the_longest, self._draws.tokenisers)):
            self._warn_of_mixing("has a tokeniser that pads to the longest text of each call", _PADDING)
        if self._trial and (sample := self._trial.sample(rows)):
            trial = self._trial
            if difference := self._draws.run(lambda: trial.run(sample, lambda part: self._transform(part, seeds))):
                self._warn_of_mixing(f"{difference} when it gets the same rows in two halves", _BY_ITSELF)
        return [made]

    def _transform(self, rows: Rows, seeds: EpochSeeds) -> Rows:
        has_drawn = global_rng.watch()
        (made,) = self._segment(rows, seeds)
        for path, column in zip(made.layout.structure.paths(), made.columns, strict=True):
            shape = (len(column),) if isinstance(column, Ragged) else column.shape
            if shape[:1] != (len(rows),):
                raise PipelineError(
                    f"{self._stages[-1]} was given {len(rows)} rows, and returned {path} with shape {shape}. "
                    "It must return one row for each that it gets; to change their number, use filter or unbatch."
                )
        if has_drawn():
            which = "a global generator" if self._context.on_random else "Python's or NumPy's global generator"
            self._report_draw(f"{names(self._stages)} draws from {which}")
        return made

    def _report_draw(self, draw: str) -> None:
        self._trial = None  # the draws alone would make the halves differ
        if self._context.on_random:
            self._context.on_random(draw)
        else:
            self._context.warn(
                f"{draw} for many rows at once, so the stream cannot be reproduced. Draw in a map. {_GROUPS}"
            )

    def _warn_of_unseeded(self, text: str) -> None:
        self._trial = None  # that alone would make the halves differ
        self._context.warn(text)

    def _warn_of_mixing(self, sign: str, remedy: str) -> None:
        if self._trial:
            self._context.warn(
                f"{names(self._stages)} {sign}. map_rows passes any number of rows at once, so the stream cannot be "
                f"reproduced. {remedy}"
            )
        self._trial = None
