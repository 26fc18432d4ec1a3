"""Lays out a job's records, one range at a time, through windows, passes, the components of a mix, and epochs.

A component is one source or one zip, with an order of its own. A pipeline that is no mix has one. In a mix, the epoch
source is the component whose passes make the epochs. Stored states resume into the layout that this module computes.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from towerfeed_protos.errors import StateError
from towerfeed_protos.ordering.mix_schedule import schedule
from towerfeed_protos.ordering.permutations import Numbers
from towerfeed_protos.pipeline import tree
from towerfeed_protos.pipeline.epochs import counts_records, first_pass, has_take, start_of
from towerfeed_protos.pipeline.traits import group_records
from towerfeed_protos.v1.pipeline_pb2 import Pipeline, Position, Shard

# Of one component in one range. A slice of a window lists the window's shards, and a pass without windows costs little.
_SLICES_MAX, _PASSES_MAX = 16, 256


@dataclass(eq=False)
class Window:
    """The shards of a component that are shuffled together. Without `window_shards` that is all of them."""

    records: int
    # Only with window_shards: the shards' numbers, what indexing found, and the cache that holds each, if one does.
    shards: list[int] = field(default_factory=list)
    indexed: list[Shard] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)

    @functools.cached_property
    def shares(self) -> dict[str, float]:
        """The fraction of an indexed window's shards that each cache holds. Those in no cache are under ""."""
        return {cache: count / len(self.caches) for cache, count in Counter(self.caches).items()} or {"": 1.0}


class Component(Protocol):
    """What the planner needs to know of a component's shards."""

    @property
    def windows(self) -> int:
        """The number of windows in each pass."""

    def window(self, pass_number: int, number: int) -> Window | None:
        """Returns a window, or None until it is indexed. Asking for it starts the indexing."""

    def release(self, pass_number: int, number: int) -> None:
        """Says that no window before this one will be asked for again."""


class Cursor(NamedTuple):
    """The place of a record in a component's order."""

    pass_number: int
    window: int
    record: int


class WindowSlice(NamedTuple):
    """Consecutive records of one window's order."""

    start: Cursor
    records: int
    window: Window


@dataclass(frozen=True, eq=False)
class RecordRange:
    """Consecutive records of one epoch, within one window of the epoch source. An empty window gives an empty range.

    With `map_groups`, a range is whole groups. A group that spans windows is a range by itself. A range may also hold
    several passes of a small source, unless something is counted by the pass.
    """

    epoch: int
    start: int  # counted from the epoch's start, or from where the job resumed
    records: int
    phase: int  # the first record's place in the mix's schedule
    cursors: tuple[Cursor, ...]  # of each component, at the range's start
    slices: tuple[list[WindowSlice], ...]  # of each component
    pass_number: int  # of the epoch source, at the start of the range as it was planned
    pass_ends: tuple[int, ...] = ()  # the offsets before which a pass of the epoch source ends
    following: Position | None = None  # the next epoch's start, if this range ends its own
    part: int = 0  # of a mix by examples, which is the number of the range's only component


class Planner:
    """Walks through one job's records from its start position on, ahead of the steps."""

    def __init__(
        self, pipeline: Pipeline, components: Sequence[Component], start: Position, epochs: int | None, part: int = 0
    ) -> None:
        """In a mix by examples each `part` has a planner of its own, whose `pipeline` is only that part."""
        self.part_number = part
        self._components, self._epoch_source, self._extent = components, pipeline.lead, pipeline.extent
        self._schedule = schedule(tuple(pipeline.weights))
        self._passes = tree.passes_per_epoch(pipeline.extent)
        self._pipeline, self._epochs = pipeline, epochs
        self.group_records, self._counts_records = group_records(pipeline), counts_records(pipeline)
        self._joins_passes = not (self.group_records > 1 or tree.skips_max(pipeline) or pipeline.packing.block)
        self._cursors: list[Cursor] = []  # of each component, at the start of the next range
        self._move_to(start if start.cursors else self.fresh(start.epoch))
        if (
            len(self._cursors) != len(components)
            or not self._is_in_epoch(self._cursors[self._epoch_source].pass_number, start.epoch)
            or any(cursor.window >= own.windows for cursor, own in zip(self._cursors, components, strict=True))
            or start.records >= (self._extent.epoch_records or tree.ENDLESS)
            or start.records % self.group_records
            or start.examples + start.taken >= (self._extent.epoch_examples or tree.ENDLESS)
        ):
            raise StateError("The state's cursors do not fit this pipeline: it was altered.")

    @property
    def over(self) -> bool:
        """Whether every epoch of the run is planned."""
        return self._epochs is not None and self.epoch >= self._epochs

    def first_pass(self, epoch: int) -> int:
        """Returns the number of the epoch source's first pass in an epoch."""
        return first_pass(self._pipeline, epoch)

    def sources(self, record_range: RecordRange) -> Numbers:
        """Returns the part of the mix that each record of a range comes from."""
        return self._schedule.components(record_range.phase, record_range.records) + self.part_number

    def fresh(self, epoch: int) -> Position:
        """Returns the start of an epoch in which every component begins a new pass."""
        return start_of(self._pipeline, epoch)

    def plan(self, wanted: int) -> RecordRange | None:
        """Returns the next range of up to `wanted` records, or None while a window that it needs is being indexed."""
        source, mix, phase = self._epoch_source, self._schedule, self._phase
        cursor = self._cursors[source]
        if (window := self._window(source, cursor)) is None:
            return None
        slices: list[list[WindowSlice]] = [[] for _ in self._components]
        size = 0
        if window.records:
            slices[source].append(WindowSlice(cursor, window.records - cursor.record, window))
            left = (self._extent.epoch_records or tree.ENDLESS) - self._place
            if self._joins_passes and not window.shards and wanted > window.records - cursor.record:
                self._add_passes(slices[source], mix.count(source, phase, min(wanted, left)))
            size = min(max(wanted, self.group_records), left, self._reach(slices[source]))
            if size < min(self.group_records, left):
                if self._complete_group(slices[source]):
                    left = min(left, self._reach(slices[source]))
                size = min(self.group_records, left, self._reach(slices[source]))
            for component in range(len(self._components)):
                if component != source:
                    slices[component] = own = self._slices_ahead(component, mix.count(component, phase, size))
                    size = min(size, mix.offset(component, phase, sum(one.records for one in own)))
            if size < left:  # only an epoch's last group may be short
                size -= size % self.group_records
            if not size:
                return None
        # Its slices run to the ends of their windows, and `part` trims them.
        untrimmed = RecordRange(
            self.epoch, self._place, size, phase, tuple(self._cursors), tuple(slices), cursor.pass_number
        )
        return self._move_past(self.part(untrimmed, 0, size))

    def part(self, whole: RecordRange, start: int, stop: int) -> RecordRange:
        """Returns the records of a range from offset `start` to `stop`, as a range of their own."""
        slices = []
        for component, own in enumerate(whole.slices):
            first, last = (self._schedule.count(component, whole.phase, offset) for offset in (start, stop))
            kept = []
            for cursor, records, window in own:
                if (count := min(last, records) - max(first, 0)) > 0:
                    at = cursor._replace(record=cursor.record + first) if first > 0 else cursor
                    kept.append(WindowSlice(at, count, window))
                first, last = first - records, last - records
            slices.append(kept)
        return RecordRange(
            whole.epoch,
            whole.start + start,
            stop - start,
            (whole.phase + start) % self._schedule.period,
            tuple(self._cursors_at(whole, start)) if start else whole.cursors,
            tuple(slices),
            whole.pass_number,
            whole.pass_ends and tuple(end - start for end in whole.pass_ends if start < end <= stop),
            whole.following if stop == whole.records else None,
            self.part_number,
        )

    def position(self, record_range: RecordRange, offset: int, example: int) -> Position:
        """Returns the position at an example of the record at `offset` in a range."""
        position = Position(epoch=record_range.epoch, phase=(record_range.phase + offset) % self._schedule.period)
        position.records = record_range.start + offset if self._counts_records else 0
        for component, (pass_number, window, record) in enumerate(self._cursors_at(record_range, offset)):
            has_the_record = example and self._schedule.count(component, position.phase, 1)
            position.cursors.add(
                turn=pass_number, window=window, record=record, example=example if has_the_record else 0
            )
        return position

    def abandon(self, epoch: int) -> None:
        """Plans no more of an epoch, because a `take` has all the examples that it wants."""
        if self.epoch == epoch:
            self._move_to(self.fresh(epoch + 1))

    def _is_in_epoch(self, pass_number: int, epoch: int) -> bool:
        return 0 <= pass_number - self.first_pass(epoch) < self._passes

    def _move_past(self, record_range: RecordRange) -> RecordRange:
        """Moves the cursors past a range. Returns the range, marked with the passes or the epoch that it ends."""
        source, size = self._epoch_source, record_range.records
        cursors, place = self._cursors_at(record_range, size), record_range.start + size
        if not size:
            cursors[source] = self._next_window(source, self._cursors[source])
        pass_number, phase = cursors[source].pass_number, (record_range.phase + size) % self._schedule.period
        pass_ends = self._pass_ends(record_range, pass_number - record_range.pass_number)
        is_in_epoch = pass_number == record_range.pass_number or self._is_in_epoch(pass_number, self.epoch)
        if is_in_epoch and not 0 < self._extent.epoch_records <= place:
            self._phase, self._place = phase, place
            self._set_cursors(cursors)
            return dataclasses.replace(record_range, pass_ends=pass_ends) if pass_ends else record_range
        # A mix goes on from where it is, so that its shares hold across epochs. A take may end the epoch at any
        # example, and then that place would not be known in time.
        if has_take(self._pipeline):
            following = self.fresh(self.epoch + 1)
        else:
            following = Position(epoch=self.epoch + 1, phase=phase)
            for cursor in cursors:
                following.cursors.add(turn=cursor.pass_number, window=cursor.window, record=cursor.record)
        self._move_to(following)
        return dataclasses.replace(record_range, pass_ends=pass_ends, following=following)

    def _pass_ends(self, record_range: RecordRange, passes: int) -> tuple[int, ...]:
        """Returns where so many passes end in a range. Those that end within a group count as one, at its end."""
        slices = record_range.slices[self._epoch_source]
        if not (passes and self._joins_passes and slices):
            return (record_range.records,) if passes else ()
        counts = itertools.accumulate(one.records for one in slices[:passes])
        return tuple(self._schedule.offset(self._epoch_source, record_range.phase, count - 1) + 1 for count in counts)

    def _move_to(self, position: Position) -> None:
        self.epoch, self._phase, self._place = position.epoch, position.phase, position.records
        self._set_cursors([Cursor(cursor.turn, cursor.window, cursor.record) for cursor in position.cursors])

    def _set_cursors(self, cursors: list[Cursor]) -> None:
        self._cursors = cursors
        for component, cursor in zip(self._components, self._cursors, strict=False):
            component.release(cursor.pass_number, cursor.window)

    def _reach(self, slices: list[WindowSlice]) -> int:
        """Returns the size of the next range if it ends with the last record of these slices of the epoch source."""
        return self._schedule.offset(self._epoch_source, self._phase, sum(one.records for one in slices) - 1) + 1

    def _add_passes(self, slices: list[WindowSlice], wanted: int) -> None:
        """Adds whole passes of a source without windows to its first slice, while the `wanted` records have room."""
        (cursor, records, window), after_epoch = slices[0], self.first_pass(self.epoch) + self._passes
        stop = cursor.pass_number + min(1 + (wanted - records) // window.records, _PASSES_MAX)
        later = range(cursor.pass_number + 1, min(stop, after_epoch))
        slices += (WindowSlice(Cursor(number, 0, 0), window.records, window) for number in later)

    def _complete_group(self, slices: list[WindowSlice]) -> bool:
        """Adds the epoch source's next windows until they fill a group. Returns whether the epoch ends before that."""
        source, cursor = self._epoch_source, slices[-1].start
        while self._reach(slices) < self.group_records:
            if not self._is_in_epoch((cursor := self._next_window(source, cursor)).pass_number, self.epoch):
                return True
            if (window := self._window(source, cursor)) is None:
                break
            if window.records:
                slices.append(WindowSlice(cursor, window.records, window))
        return False

    def _slices_ahead(self, component: int, wanted: int) -> list[WindowSlice]:
        """Returns the rest of a component's window and the next ones, until they hold `wanted` records or run out."""
        slices: list[WindowSlice] = []
        cursor, slices_max = self._cursors[component], 1
        while wanted > 0 and len(slices) < slices_max and (window := self._window(component, cursor)):
            slices_max = max(_SLICES_MAX if window.shards else _PASSES_MAX, self.group_records)
            if window.records:
                slices.append(WindowSlice(cursor, window.records - cursor.record, window))
                wanted -= slices[-1].records
            cursor = self._next_window(component, cursor)
        return slices

    def _window(self, component: int, cursor: Cursor) -> Window | None:
        """Returns the window at a cursor if it is indexed, and then has the next one indexed too."""
        if (window := self._components[component].window(cursor.pass_number, cursor.window)) is None:
            return None
        if window.shards:  # only now, so that the first step waits for one window and not for two
            ahead = self._next_window(component, cursor)
            is_last_epoch = self.epoch + 1 == self._epochs
            if component != self._epoch_source or not is_last_epoch or self._is_in_epoch(ahead.pass_number, self.epoch):
                self._components[component].window(ahead.pass_number, ahead.window)
        if cursor.record and cursor.record >= window.records:
            raise StateError(f"The state stands at record {cursor.record} of {window.records}: it was altered.")
        return window

    def _next_window(self, component: int, cursor: Cursor) -> Cursor:
        passes, window = divmod(cursor.window + 1, self._components[component].windows)
        return Cursor(cursor.pass_number + passes, window, 0)

    def _cursors_at(self, record_range: RecordRange, offset: int) -> list[Cursor]:
        """Returns, for each component, the cursor just after its last record before `offset`."""
        cursors = list(record_range.cursors)
        for component, slices in enumerate(record_range.slices):
            left = self._schedule.count(component, record_range.phase, offset)
            for start, records, window in slices:
                if 0 < left <= records:
                    record = start.record + left
                    is_inside = record < window.records
                    cursors[component] = (
                        Cursor(start.pass_number, start.window, record)
                        if is_inside
                        else self._next_window(component, start)
                    )
                if (left := left - records) <= 0:
                    break
        return cursors
