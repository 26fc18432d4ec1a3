"""The kinds of work that are leased to workers: setup tasks and chunks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, ChunkTask, Hello, Task
from towerfeed_protos.v1.pipeline_pb2 import Shard
from towerfeed_service.stream.planner import RecordRange, Window, WindowSlice

# Work counts one failure when its process or its worker dies while running it, and two when it hangs. After a failure
# it runs alone, so that the next death is surely its own doing.
FAILURES_TO_SPLIT = 2
FAILURES_TO_FAIL = 4

# By component: the windows in a process's latest task, each with the chunk's `cache` and `takes_the_rest`.
Told = dict[int, set[tuple[Window, str, bool]]]


@dataclass(eq=False, kw_only=True)
class _Leasable:
    """What the scheduler keeps about any work."""

    failures: int = 0
    workers: list[int] = field(default_factory=list)  # that hold a lease on it now
    cache: str = ""  # the host cache that has its shards, or had them last


@dataclass(eq=False, kw_only=True)
class SetupTask(_Leasable):
    """Work that comes before a job's chunks: listing shards, indexing them, or loading the pipeline."""

    task: Task
    doing: str  # describes the task in messages
    done: Callable[[Sequence[Shard], Hello], None] | None = None  # is called with the answer; a load has none
    # For the indexing of a window: how many tasks the window has, and how many of them each cache has been given.
    siblings: int = 1
    placed: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False, kw_only=True)
class Chunk(_Leasable):
    """A record range or, where several hosts cache its shards, the records of it that one host has."""

    id: int
    record_range: RecordRange
    records: int  # this and `rows` are estimates until there is a result
    rows: float
    serial: int = 0  # it grows in the order in which ranges are planned, and is kept when a range is split
    takes_the_rest: bool = True  # it also has the records that are in no cache
    result: ChunkResult | None = None  # the first one, which any later one must match
    holder: int = 0  # the job process that has its rows, if any does
    retired: bool = False  # no rank will ask for it again

    @property
    def place(self) -> tuple[int, int]:
        """A key that sorts chunks in the order in which the stream needs them."""
        return self.serial, self.record_range.start

    @property
    def wanted(self) -> bool:
        """Whether a worker has yet to compute it, for the first time or again."""
        return not self.retired and (self.result is None or (self.rows > 0 and not self.holder))

    def task(self, bytes_max: int) -> ChunkTask:
        """Returns the message for a worker. `bytes_max` holds only for a first run: later, steps name its rows."""
        task = ChunkTask(chunk=self.id, bytes_max=bytes_max if self.result is None else 0)
        task.epoch, task.start, task.phase = self.record_range.epoch, self.record_range.start, self.record_range.phase
        for component, ((pass_number, number, start), records, window) in self._slices():
            span = task.spans.add(track=component, turn=pass_number, window=number, start=start, stop=start + records)
            if not self.takes_the_rest and not window.shards:
                span.left = True
        return task

    def list_shards(self, task: ChunkTask, told: Told) -> None:
        """Adds the shards of each window to a task as it is sent, unless its process was `told` them last time."""
        if not any(window.shards for _, (_, _, window) in self._slices()):
            return
        latest: Told = {}
        for span, (component, (_, _, window)) in zip(task.spans, self._slices(), strict=True):
            if not window.shards:
                continue
            listing = window, self.cache, self.takes_the_rest
            latest.setdefault(component, set()).add(listing)
            if listing in told.get(component, ()):
                span.as_before = True
                continue
            span.shards.extend(window.shards)
            span.indexed.extend(window.indexed)
            if self.cache:
                own = (self.cache, "") if self.takes_the_rest else (self.cache,)
                span.others.extend(n for n, cache in zip(window.shards, window.caches, strict=True) if cache not in own)
        told.update(latest)

    def _slices(self) -> Iterator[tuple[int, WindowSlice]]:
        for component, slices in enumerate(self.record_range.slices, self.record_range.part):
            for one in slices:
                yield component, one


Work = SetupTask | Chunk


def chunks_of(
    record_range: RecordRange, rows_per_record: float, ids: Iterator[int], whole: bool = False, serial: int = 0
) -> list[Chunk]:
    """Returns a chunk for each host that caches shards of a range, or one chunk if none does or if `whole` is set."""
    if not record_range.records:
        return []
    shares: defaultdict[str, float] = defaultdict(float)  # of the records, by cache
    for slices in record_range.slices:
        for _, records, window in slices:
            for cache, share in window.shares.items():
                shares[cache] += records * share
    uncached = shares.pop("", 0)
    if whole or not shares:
        shares, uncached = defaultdict(float, {"": record_range.records}), 0
    chunks: list[Chunk] = []
    for cache, share in shares.items():
        share += 0 if chunks else uncached
        chunk = Chunk(id=next(ids), record_range=record_range, records=round(share), rows=share * rows_per_record)
        chunk.cache, chunk.takes_the_rest = cache, not chunks
        chunk.serial = serial or (chunks[0].id if chunks else chunk.id)
        chunks.append(chunk)
    return chunks
