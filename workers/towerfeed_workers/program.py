"""Groups a pipeline's stages into segments, and runs records through them."""

from collections.abc import Callable, Sequence
from typing import Any

from towerfeed_protos.structure import LEAF
from towerfeed_protos.v1.pipeline_pb2 import Stage
from towerfeed_workers.numpy_stages import PythonElements, PythonRows, require_dense
from towerfeed_workers.order import Draws
from towerfeed_workers.rows import Call, Layout, Rows, Segment
from towerfeed_workers.unbatch import Unbatch

RECORDS = Layout(LEAF)


class Program:
    def __init__(self, stages: Sequence[Stage], functions: Sequence[Any]) -> None:
        self._segments = _segments(stages, functions)
        layout: Layout | None = RECORDS
        for segment in self._segments:
            layout = layout and segment.prepare(layout)
        if layout:
            require_dense(layout, "batch()")

    def __call__(self, records: Rows, draws: Draws) -> list[Rows]:
        groups = [records]
        for segment in self._segments:
            groups = [made for group in groups for made in segment(group, draws) if len(made)]
        if groups:
            require_dense(groups[0].layout, "batch()")
        return groups


def _segments(stages: Sequence[Stage], functions: Sequence[Any]) -> list[Segment]:
    runs: list[tuple[Callable[[list[Call]], Segment], list[Call]]] = []
    for number, (stage, function) in enumerate(zip(stages, functions, strict=True)):
        call = Call(number, stage.kind, stage.name, function)
        previous, earlier = runs[-1] if runs else (None, [])
        make: Callable[[list[Call]], Segment]
        if stage.kind == Stage.UNBATCH:
            make = PythonElements if previous is PythonElements else lambda _: Unbatch()
        elif stage.numpy:
            make = (lambda calls: PythonRows(calls[0])) if stage.kind == Stage.MAP_ROWS else PythonElements
        else:
            # Only now: a pipeline that is all NumPy never pays TensorFlow's seconds and 740 MB.
            from towerfeed_workers import tensorflow_stages

            together = stage.kind == Stage.MAP_ROWS
            if stage.kind == Stage.PARSE_EXAMPLE:
                call, together = tensorflow_stages.parser(call)
            make = tensorflow_stages.TensorFlowRows if together else tensorflow_stages.TensorFlowElements
        if make is previous and (make is PythonElements or earlier[-1].kind != Stage.FILTER):
            earlier.append(call)
        else:
            runs.append((make, [call]))
    return [make(calls) for make, calls in runs]
