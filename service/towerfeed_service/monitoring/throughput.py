"""Keeps what a job's ranks and workers have measured, in total and over the last seconds."""

import math
import operator
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from towerfeed_protos.v1.coordinator_pb2 import Consumption, JobStatus, TaskResult

_SAMPLE_EVERY_S = 1
_SAMPLES = 15
_SAME_POOL = 0.15  # a pool whose size changes by a larger fraction is measured afresh
_SUMS = ("seconds", "steps", "examples", "bytes", "workers_s", "network_s", "ranks_s", "full_s")
_sums = operator.attrgetter(*_SUMS)


@dataclass(frozen=True)
class Sample:
    """Totals at one moment or, as the difference of two, amounts over some seconds."""

    seconds: float
    busy_s: float
    read_s: float
    stage_s: Counter[str]
    ranks: dict[int, Consumption]

    def __sub__(self, earlier: "Sample") -> "Sample":
        ranks = {}
        for rank, now in self.ranks.items():
            if (then := earlier.ranks.get(rank)) and now.seconds > then.seconds:
                ranks[rank] = Consumption(**{name: getattr(now, name) - getattr(then, name) for name in _SUMS})
        return Sample(
            self.seconds - earlier.seconds,
            self.busy_s - earlier.busy_s,
            self.read_s - earlier.read_s,
            self.stage_s - earlier.stage_s,
            ranks,
        )

    @property
    def busy_workers(self) -> float:
        return self.busy_s / self.seconds if self.seconds else 0.0

    @property
    def workers_wait(self) -> float:
        """The fraction of its time that the rank which waited least spent waiting on workers.

        If one rank does not wait, that rank sets the pace, and more workers would not help.
        """
        return min((min(rank.workers_s / rank.seconds, 1.0) for rank in self.ranks.values()), default=0.0)


class Throughput:
    """The measurements of one attempt: its totals, and a sample of them from each of the last seconds."""

    def __init__(self) -> None:
        self._busy_s = self._read_s = 0.0
        self._stage_s: Counter[str] = Counter()
        self._workers = 0  # that had the job loaded when the samples began
        self._ranks: dict[int, Consumption] = {}
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES + 1)

    def add_chunk(self, result: TaskResult) -> None:
        self._busy_s += result.seconds
        self._read_s += result.chunk.read_s
        for stage in (stage_s := result.chunk.stage_s):
            self._stage_s[stage] += stage_s[stage]  # type: ignore[assignment]

    def add_report(self, rank: int, report: Consumption) -> None:
        """Stores a rank's totals, unless they are out of date or impossible."""
        known = self._ranks.get(rank) or Consumption()
        # A total that is NaN, or lower than in an earlier report, fails this test.
        if all(map(operator.le, _sums(known), sums := _sums(report))) and math.inf not in sums:
            self._ranks[rank] = report

    def tick(self, now: float, workers: int) -> None:
        """Takes a sample if one is due. `workers` is how many have the job loaded."""
        if abs(workers - self._workers) > _SAME_POOL * self._workers:
            self._workers = workers
            self._samples.clear()  # they say little about a pool of another size
        if not self._samples or now - self._samples[-1].seconds >= _SAMPLE_EVERY_S:
            if self._samples and not any(rank.seconds for rank in self._samples[-1].ranks.values()):
                self._samples.clear()  # the job was still starting
            self._samples.append(self.sample(now))

    def sample(self, now: float) -> Sample:
        return Sample(now, self._busy_s, self._read_s, self._stage_s.copy(), dict(self._ranks))

    def recent(self) -> Sample:
        """Returns the amounts between the oldest sample and the newest."""
        return self._samples[-1] - self._samples[0] if self._samples else Sample(0.0, 0.0, 0.0, Counter(), {})

    def describe(self, status: JobStatus, data_ranks: Mapping[int, int]) -> None:
        """Fills in the measured fields of a status. The examples of ranks with one data rank are counted once."""
        status.read_s = self._read_s
        status.stage_s.update(self._stage_s)
        recent = self.recent().ranks
        for rank in sorted(status.received):
            status.ranks.add(rank=rank, total=self._ranks.get(rank), recent=recent.get(rank))
        parts = {data_ranks.get(number, -1 - number): rank for number, rank in recent.items()}
        status.examples_per_s = sum(rank.examples / rank.seconds for rank in parts.values())
        status.bytes_per_s = sum(rank.bytes / rank.seconds for rank in recent.values())
