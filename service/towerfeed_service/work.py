"""The things that are leased to workers."""

from dataclasses import dataclass, field

from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, Task

# Work gets a strike when a worker dies under it, and two when it hangs one. With a strike it runs alone, so that the
# next death is surely its own.
STRIKES_TO_SPLIT = 2
STRIKES_TO_FAIL = 4


@dataclass(eq=False, kw_only=True)
class Work:
    strikes: int = 0
    workers: list[int] = field(default_factory=list)  # that hold a lease on it now


@dataclass(eq=False, kw_only=True)
class Errand(Work):
    """Listing, indexing or loading: what comes before a job's chunks."""

    task: Task
    doing: str
    first_shard: int = 0


@dataclass(eq=False, kw_only=True)
class Chunk(Work):
    """Records `start` to `stop` of an epoch's order."""

    id: int
    epoch: int
    start: int
    stop: int
    rows: float  # an estimate until there is a result
    result: ChunkResult | None = None  # the first one, which later ones must match
    holder: int = 0  # the worker that has its rows, if any
    retired: bool = False  # no rank will ask for it again

    @property
    def records(self) -> int:
        return self.stop - self.start

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.start

    @property
    def wanted(self) -> bool:
        """Whether a worker has yet to compute it, for the first time or again."""
        return not self.retired and (self.result is None or (self.rows > 0 and not self.holder))
