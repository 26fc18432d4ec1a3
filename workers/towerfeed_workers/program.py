"""Groups a pipeline's stages into segments, and runs records through them."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from towerfeed_protos.order import Draws
from towerfeed_protos.ragged import Ragged
from towerfeed_protos.v1.pipeline_pb2 import Stage
from towerfeed_workers import generators
from towerfeed_workers.casting import Cast
from towerfeed_workers.numpy_stages import PythonElements, PythonRows
from towerfeed_workers.rows import WHOLE_MAP, Call, Layout, Rows, Segment, uniform
from towerfeed_workers.unbatch import Unbatch


class Program:
    def __init__(
        self,
        calls: Sequence[Call],
        records: Layout | None,
        densify: Callable[[Any], Any] | None,
        warn: Callable[[str], None],
        seconds: defaultdict[str, float],
    ) -> None:
        """`densify` follows a last stage that may give sparse or ragged tensors. `seconds` gets each one's time."""
        self._segments = _segments(calls, densify, warn, seconds)
        self._takes_ragged = [call.kind for call in calls] == [Stage.CAST] * len(calls)
        self.output = records
        for segment in self._segments:
            self.output = self.output and segment.prepare(self.output)

    def __call__(self, records: Rows, draws: Draws) -> list[Rows]:
        for column in records.columns if self._segments else ():
            # A Python stage then gets a copy, and a second try sees the same records.
            (column.values if isinstance(column, Ragged) else column).flags.writeable = False
        groups = [records] if self._takes_ragged else uniform(records)
        for segment in self._segments:
            groups = [made for group in groups for made in segment(group, draws) if len(made)]
        return groups


class _Timed:
    def __init__(self, segment: Segment, calls: Sequence[Call], seconds: defaultdict[str, float]) -> None:
        self._segment, self._seconds = segment, seconds
        self._name = " + ".join(call.label for call in calls if call.kind != WHOLE_MAP) or "padded_batch"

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


def densify_after(calls: Sequence[Call]) -> int:
    """How many stages there are up to the last that makes the element, if that may give sparse or ragged tensors."""
    end = len(calls)
    while end and calls[end - 1].kind in (Stage.LENGTH, Stage.CAST):
        end -= 1
    if not end or (last := calls[end - 1]).numpy or last.kind in (Stage.UNBATCH, Stage.MAP_ROWS):
        return 0
    return 0 if last.kind == Stage.PARSE_EXAMPLE and _tensorflow_stages().parser(last)[1] else end


def _segments(
    calls: Sequence[Call],
    densify: Callable[[Any], Any] | None,
    warn: Callable[[str], None],
    seconds: defaultdict[str, float],
) -> list[Segment]:
    calls = list(calls)
    if densify and (end := densify_after(calls)):
        calls.insert(end, calls[end - 1]._replace(kind=WHOLE_MAP, function=densify))
    runs: list[tuple[str, list[Call]]] = []
    for call in calls:
        previous, earlier = runs[-1] if runs else ("", [])
        if call.kind == Stage.UNBATCH:
            way = "python" if previous == "python" else "unbatch"
        elif call.kind == Stage.CAST:
            way = "cast"
        elif call.numpy:
            way = "python rows" if call.kind == Stage.MAP_ROWS else "python"
        else:
            together = call.kind == Stage.MAP_ROWS
            if call.kind in (Stage.PARSE_EXAMPLE, Stage.PARSE_SEQUENCE_EXAMPLE):
                call, together = _tensorflow_stages().parser(call)
            way = "tensorflow rows" if together else "tensorflow"
        if way == previous and (way == "python" or (way.startswith("tensorflow") and earlier[-1].kind != Stage.FILTER)):
            earlier.append(call)
        else:
            runs.append((way, [call]))
    makers: dict[str, Callable[[list[Call]], Segment]] = {
        "cast": lambda calls: Cast(*calls[0].function),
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
