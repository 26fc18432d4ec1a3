"""Makes epochs of the rows of separate streams: of the parts of a mix by examples, or of one packed stream."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from towerfeed_protos.errors import Error, StateError
from towerfeed_protos.ordering.permutations import Numbers
from towerfeed_protos.ordering.share_schedule import WHOLE, ShareSchedule
from towerfeed_protos.pipeline import tree
from towerfeed_protos.v1.pipeline_pb2 import Pipeline, Position, Shares
from towerfeed_service.stream.examples import EpochEnd, ExampleStream, Marks
from towerfeed_service.stream.runs import Runs

_SCHEDULED_MAX = 1 << 13  # in one call, which is about 10 ms of work
_ALONE = [Shares(weights=[WHOLE])]


def part_starts(pipeline: Pipeline, start: Position) -> list[Position]:
    """Takes a position apart into one for each part, with its cursors."""
    count = len(pipeline.parts) if pipeline.shares else 1
    if len(start.parts) != count and (start.parts or (pipeline.shares and start.cursors)):
        raise StateError("The state's parts do not fit this pipeline: it was altered.")
    starts = []
    for number, stored in enumerate(start.parts or [Position(epoch=start.epoch)] * count):
        starts.append(Position(cursors=start.cursors[number : number + 1] if pipeline.shares else start.cursors))
        starts[-1].MergeFrom(stored)
    return starts


class Mix:
    """An `ExampleStream` that interleaves others in the order of a `ShareSchedule`.

    An epoch ends with the last example of the epoch source. The other parts have no end, and go on in the next epoch
    from where they are, unless the pipeline has a `take`.

    Attributes:
        changed: The parts that may have more examples than when they were last asked. Their ledgers add to it.
        awaited: The part whose example is the first that is not ready.
    """

    def __init__(
        self, parts: Sequence[ExampleStream], starts: Sequence[Position], pipeline: Pipeline, start: Position
    ) -> None:
        self.is_busy = False
        self._parts, self._lead = parts, pipeline.lead if pipeline.shares else 0
        self._rows_max = pipeline.epoch_rows or tree.ENDLESS
        if start.examples + start.taken >= self._rows_max:
            raise StateError("The state lies past the end of the pipeline's take(): it was altered.")
        self._given = [one.given for one in starts]
        self._schedule = ShareSchedule(pipeline.shares or _ALONE, start.origin, self._given)
        self._order = np.empty(0, np.int16)  # the parts that give the next examples; NumPy sorts these in linear time
        self._end: EpochEnd | Error | None = None
        self.changed: set[int] = set()
        self.awaited = self._lead
        # Of the last want(): the number, where each part's examples come, and how far each part lets the mix go.
        self._wanted, self._places, self._reach = -1, dict[int, Numbers](), np.zeros(len(parts), np.int64)
        self._epoch, self._examples, self._origin, self._taken = start.epoch, start.examples, start.origin, start.taken
        self._cursors: list[Position] = [Position()] * len(parts)  # each part's position is kept as these two
        self._rests: list[Position] = [Position()] * len(parts)
        self._marks = [0] * len(parts)
        for number, own in enumerate(starts):
            self._note(number, own)

    @property
    def at_epoch_start(self) -> bool:
        return not self._examples and self._parts[self._lead].at_epoch_start

    def want(self, n: int) -> int:
        room = self._rows_max - self._examples
        wanted = min(n, room)
        if (lacking := min(wanted - len(self._order), _SCHEDULED_MAX)) > 0:
            more = np.fromiter(itertools.islice(self._schedule, lacking), np.int16, lacking)
            self._order = np.concatenate([self._order, more])
        self.is_busy, self._end = len(self._order) < wanted, None
        if self.is_busy:
            return 0
        if wanted != self._wanted:
            self._wanted, self._places = (
                wanted,
                {self._lead: np.empty(0, np.int64), **dict(_by_part(self._order[:wanted]))},
            )
            self._reach.fill(wanted)
            self.changed.update(self._places)
        asked = [number for number in self.changed if number in self._places]
        self.changed.clear()
        for number in asked:
            self._reach[number] = self._ask(number)
        ready = int(self._reach.min())
        self.awaited = self._lead if self._reach[self._lead] == ready else int(self._reach.argmin())
        self._end = EpochEnd() if ready == room else self._parts[self.awaited].end()
        return ready

    def _ask(self, number: int) -> int:
        """Asks a part for its share of the wanted examples. Returns how many of all those it does not hold up."""
        part, places = self._parts[number], self._places[number]
        if number == self._lead:  # what follows its example belongs to this epoch only if it has another
            count = part.want(len(places) + 1)
            reach = self._wanted if count > len(places) else int(places[count - 1]) + 1 if count else 0
        else:
            count = part.want(len(places))
            reach = self._wanted if count >= len(places) else int(places[count])
        if part.is_busy:
            self.is_busy = True
            self.changed.add(number)
        return reach

    def end(self) -> EpochEnd | Error | None:
        return self._end

    def peek(self, n: int) -> Runs:
        places = dict(_by_part(self._order[:n]))
        runs = Runs.concatenate([self._parts[number].peek(len(own)) for number, own in places.items()])
        return runs if len(places) == 1 else runs[np.concatenate([*places.values()]).argsort()]

    def consume(self, n: int) -> None:
        for number, own in _by_part(self._order[:n]):
            self._parts[number].consume(len(own))
            self._given[number] += len(own)
            self._note(number, self._parts[number].position())
        self._order, self._examples = self._order[n:], self._examples + n
        self._taken, self._wanted = 0, -1

    def position(self) -> Position:
        position = Position(epoch=self._epoch, examples=self._examples, origin=self._origin, taken=self._taken)
        for cursors in self._cursors:
            position.MergeFrom(cursors)
        position.parts.extend(self._rests)
        return position

    def next_epoch(self) -> None:
        for number in range(len(self._parts)) if self._rows_max < tree.ENDLESS else [self._lead]:
            self._parts[number].next_epoch()
            self._note(number, self._parts[number].position())
        self._epoch += 1
        self._examples, self._taken, self._wanted = 0, 0, -1

    def oldest_needed(self) -> Marks:
        return tuple(self._marks)

    def _note(self, number: int, position: Position) -> None:
        """Keeps a part's place, so that a step costs little for the parts that have no example in it."""
        self._cursors[number], self._rests[number] = Position(cursors=position.cursors), position
        position.ClearField("cursors")
        position.given = self._given[number]
        (self._marks[number],) = self._parts[number].oldest_needed()


def _by_part(order: NDArray[np.int16]) -> Iterator[tuple[int, Numbers]]:
    """Yields each part that occurs in an order, with its places."""
    places = order.argsort(kind="stable")
    firsts = np.flatnonzero(np.diff(order[places], prepend=-1)).tolist()
    for first, stop in itertools.pairwise([*firsts, len(order)]):
        yield int(order[places[first]]), places[first:stop]
