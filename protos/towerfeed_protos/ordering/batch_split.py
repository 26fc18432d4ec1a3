"""Splits a step's rows over ranks and towers."""

import functools
from dataclasses import dataclass

from towerfeed_protos.v1.coordinator_pb2 import Join, Manifest


def data_rank_of(join: Join) -> int:
    """Returns which part of each step a rank gets. Several ranks may get the same part."""
    return join.data_rank if join.data_size else join.rank


@dataclass(frozen=True)
class BatchSplit:
    """How a global batch is divided. Each tower gets consecutive examples, and the first towers get any extra ones."""

    batch_size: int
    data_size: int  # the number of parts, which is the number of ranks unless some share their rows
    towers: int  # in each part

    @classmethod
    def of(cls, join: Join) -> "BatchSplit":
        return cls(join.pipeline.batch_size, join.data_size or join.world_size, join.towers)

    @functools.cached_property
    def tower_rows(self) -> int:
        """The number of rows that each tower gets in every step, padding included."""
        return -(-self.batch_size // (self.data_size * self.towers))

    def bounds(self, count: int, data_rank: int) -> list[int]:
        """Returns where each of a part's towers starts in a step of `count` examples, and where the last stops."""
        each, extra = divmod(count, self.data_size * self.towers)
        first = data_rank * self.towers
        return [tower * each + min(tower, extra) for tower in range(first, first + self.towers + 1)]

    def fetched(self, count: int, data_rank: int) -> tuple[int, int]:
        """Returns where the examples that a part fetches start and stop. An empty part gets the first, to pad with."""
        start, *_, stop = self.bounds(count, data_rank)
        return (start, stop) if start < stop else (0, 1)

    def cut(self, manifest: Manifest, data_rank: int) -> None:
        """Leaves only one part's pieces in a manifest, if it has those of the whole step."""
        if not manifest.whole:
            return
        (start, stop), kept = self.fetched(manifest.count, data_rank), []
        fields = manifest.chunks, manifest.workers, manifest.starts, manifest.counts
        for chunk, worker, first, count in zip(*fields, strict=True):
            if (rows := min(stop, count) - max(start, 0)) > 0:
                kept.append((chunk, worker, first + max(start, 0), rows))
            start, stop = start - count, stop - count
        for field, values in zip(fields, zip(*kept, strict=True), strict=True):
            field[:] = values
        manifest.whole = False
