"""Groups a pipeline's stages into segments, and runs records through them."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from towerfeed_protos.v1.pipeline_pb2 import Stage
from towerfeed_workers import generators
from towerfeed_workers.numpy_stages import PythonElements, PythonRows, require_dense
from towerfeed_workers.order import Draws
from towerfeed_workers.rows import Call, Layout, Rows, Segment
from towerfeed_workers.unbatch import Unbatch


class Program:
    def __init__(
        self, stages: Sequence[Stage], functions: Sequence[Any], records: Layout, warn: Callable[[str], None]
    ) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by stage, for the caller to take
        self._segments = _segments(stages, functions, warn, self.seconds)
        layout: Layout | None = records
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


class _Timed:
    def __init__(self, segment: Segment, calls: Sequence[Call], seconds: defaultdict[str, float]) -> None:
        self._segment, self._seconds = segment, seconds
        self._name = " + ".join(call.label for call in calls)

    def prepare(self, layout: Layout) -> Layout | None:
        return self._segment.prepare(layout)

    def __call__(self, rows: Rows, draws: Draws) -> list[Rows]:
        began = time.perf_counter()
        groups = self._segment(rows, draws)
        self._seconds[self._name] += time.perf_counter() - began
        return groups


class _Watched:
    """Stages that take many rows at once, where no draw can belong to one example."""

    def __init__(self, segment: Segment, calls: Sequence[Call], warn: Callable[[str], None]) -> None:
        self._segment, self._calls, self._warn = segment, calls, warn

    def prepare(self, layout: Layout) -> Layout | None:
        return self._segment.prepare(layout)

    def __call__(self, rows: Rows, draws: Draws) -> list[Rows]:
        before = generators.state()
        groups = self._segment(rows, draws)
        if generators.state() != before:
            self._warn(
                f"{', '.join(map(str, self._calls))} draws from Python's or NumPy's global generator for many rows at "
                "once, so the stream cannot be reproduced. Draw in a map."
            )
        return groups


def _segments(
    stages: Sequence[Stage], functions: Sequence[Any], warn: Callable[[str], None], seconds: defaultdict[str, float]
) -> list[Segment]:
    runs: list[tuple[str, list[Call]]] = []
    for number, (stage, function) in enumerate(zip(stages, functions, strict=True)):
        call = Call(number, stage.kind, stage.name, function)
        previous, earlier = runs[-1] if runs else ("", [])
        if stage.kind == Stage.UNBATCH:
            way = "python" if previous == "python" else "unbatch"
        elif stage.numpy:
            way = "python rows" if stage.kind == Stage.MAP_ROWS else "python"
        else:
            together = stage.kind == Stage.MAP_ROWS
            if stage.kind == Stage.PARSE_EXAMPLE:
                call, together = _tensorflow_stages().parser(call)
            way = "tensorflow rows" if together else "tensorflow"
        if way == previous and (way == "python" or (way.startswith("tensorflow") and earlier[-1].kind != Stage.FILTER)):
            earlier.append(call)
        else:
            runs.append((way, [call]))
    makers: dict[str, Callable[[list[Call]], Segment]] = {
        "unbatch": lambda calls: Unbatch(),
        "python rows": lambda calls: _Watched(PythonRows(calls[0]), calls, warn),
        "tensorflow": lambda calls: _tensorflow_stages().TensorFlowElements(calls, warn),
        "tensorflow rows": lambda calls: _Watched(_tensorflow_stages().TensorFlowRows(calls, warn), calls, warn),
    }
    return [
        PythonElements(calls, seconds) if way == "python" else _Timed(makers[way](calls), calls, seconds)
        for way, calls in runs
    ]


def _tensorflow_stages() -> Any:
    # Only on demand: a pipeline that is all NumPy never pays TensorFlow's seconds and 740 MB.
    from towerfeed_workers import tensorflow_stages

    return tensorflow_stages
