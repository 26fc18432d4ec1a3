"""Workers and ranks that say to a coordinator what real ones say, each on its own connection, and move no rows.

The batch is as large as keeps 92% of the workers busy.
"""

import asyncio
import gc
import math
import sys
import time
from typing import Any, NamedTuple

import grpc
import numpy as np

from towerfeed._fetch.fetcher import prefetch_steps
from towerfeed._fetch.progress import ProgressReporter
from towerfeed_protos import PROTOCOL_VERSION
from towerfeed_protos.limits import BATCH_SIZE_MAX, CONSUMPTION_EVERY_S
from towerfeed_protos.ordering.share_schedule import whole_weights
from towerfeed_protos.transport.channels import CLIENT_OPTIONS, Credentials
from towerfeed_protos.v1.coordinator_pb2 import (
    ChunkResult,
    Consumption,
    Hello,
    Join,
    Progress,
    RankMessage,
    Span,
    Task,
    TaskResult,
    WorkerMessage,
)
from towerfeed_protos.v1.coordinator_pb2_grpc import CoordinatorStub
from towerfeed_protos.v1.pipeline_pb2 import Pipeline, Shard, Shares, Shuffle, Source
from towerfeed_protos.v1.rows_pb2 import Column, ElementSpec
from towerfeed_workers.known_windows import KnownWindows

_ROW_TOKENS, _DOCUMENT_TOKENS = 2048, 1000


class _Job(NamedTuple):
    step_s: float
    record_s: float
    row_bytes: int
    record_bytes: int
    shard_records: int
    window_shards: int = 0  # with windows, each shard is in one host's cache
    packed_sources: int = 0  # of a mix by rows; a record is then a document, and a row of a chunk one token

    @property
    def example_records(self) -> float:
        return _ROW_TOKENS / _DOCUMENT_TOKENS if self.packed_sources else 1

    def steps(self, workers: int, ranks: int) -> tuple[int, float]:
        """Returns the batch size and a step's seconds. A step is shorter than `step_s` if no batch is large enough."""
        examples_per_s = workers * _BUSY / self.record_s / self.example_records
        batch_size = min(int(examples_per_s * self.step_s), BATCH_SIZE_MAX) // ranks * ranks
        return batch_size, min(self.step_s, BATCH_SIZE_MAX / examples_per_s)

    def pipeline(self, batch_size: int) -> Pipeline:
        shuffle = Shuffle(window_shards=self.window_shards, run=1 if self.window_shards else 0)
        pipeline = Pipeline(source=Source(patterns=[b"/data"]), shuffle=shuffle)
        if count := self.packed_sources:
            pipeline.packing.length = _ROW_TOKENS
            pipeline.stages.add(op="pack")
            shares = Shares(weights=whole_weights(range(1, count + 1)))
            pipeline = Pipeline(parts=[pipeline] * count, weights=range(1, count + 1), shares=[shares])
        pipeline.batch_size = batch_size
        return pipeline


JOBS = {
    "images": _Job(0.1, 0.0014, 224 * 224 * 3, 110_000, 12_500),  # like ImageNet
    "fast": _Job(0.005, 1e-4, 4096, 4096, 1_000_000),
    "tokens": _Job(0.1, 1.25e-6, 1024, 350, 10_000_000),
    "windows": _Job(0.1, 0.0014, 224 * 224 * 3, 110_000, 12_500, window_shards=128),
    "packed": _Job(0.1, 0.002, 4 * _DOCUMENT_TOKENS, 4096, 1_000_000, packed_sources=16),
}
_BUSY = 0.92
_SHARDS = 1024
_SLEEP_S = 0.1  # one process could not wake 256 ranks for each of 200 steps a second
_connecting = asyncio.Semaphore(100)  # nor could it use thousands of new connections before they are closed as idle


async def _stream(address: str, call: str, first: WorkerMessage | RankMessage) -> Any:
    async with _connecting:
        stub = CoordinatorStub(channel := grpc.aio.insecure_channel(address, CLIENT_OPTIONS))
        stream = getattr(stub, call)(metadata=Credentials("token").metadata, wait_for_ready=True)
        stream.channel = channel
        await stream.write(first)
    return stream


def _result(task: Task, job: _Job) -> TaskResult:
    result = TaskResult(task=task.id)
    if task.HasField("list"):
        size_bytes = job.shard_records * job.record_bytes
        result.shards.shards.extend(Shard(path=b"/data/%05d" % n, size_bytes=size_bytes) for n in range(_SHARDS))
    elif task.HasField("index"):
        for shard in task.index.shards:
            cached_bytes = shard.size_bytes if job.window_shards else 0
            result.shards.shards.add(records=job.shard_records, digest=bytes(32), cached_bytes=cached_bytes).MergeFrom(
                shard
            )
    elif task.HasField("chunk"):
        offsets = _own_offsets(task.chunk.spans[0]) if job.window_shards else None
        records = sum(span.stop - span.start for span in task.chunk.spans) if offsets is None else len(offsets)
        result.seconds = records * job.record_s
        spec = ElementSpec(structure={}, columns=[Column(dtype="uint8", shape=[job.row_bytes])])
        chunk = ChunkResult(spec=spec, first_row="/data/00000, record 0", stage_s={"decode": result.seconds})
        chunk.size_bytes, chunk.read_bytes = records * job.row_bytes, records * job.record_bytes
        if offsets is not None:
            chunk.partial = True
            chunk.offsets.extend(offsets)
        if job.packed_sources:
            counts = np.full(records, _DOCUMENT_TOKENS)
            chunk.sizes = np.stack([np.cumsum(counts) - counts, counts], axis=1).tobytes()
        result.chunk.CopyFrom(chunk)
    return result


def _own_offsets(span: Span) -> list[int]:
    """Returns this host's records of a slice, where the window's shards take turns."""
    others, width = set(span.others), len(span.shards)
    firsts = ((slot - span.start) % width for slot, shard in enumerate(span.shards) if shard not in others)
    return sorted(offset for first in firsts for offset in range(first, span.stop - span.start, width))


async def _worker(address: str, number: int, job: _Job) -> None:
    tasks = asyncio.Queue[Task]()
    host = f"10.0.{number // 4096}.{number // 16 % 256}"
    hello = Hello(protocol_version=PROTOCOL_VERSION, name=f"worker-{number}", cache=host, cache_bytes=1 << 44)
    hello.address = f"{host}:{7470 + number % 16}"
    stream = await _stream(address, "Work", WorkerMessage(hello=hello))

    async def work() -> None:
        while True:
            result = _result(await tasks.get(), job)
            await asyncio.sleep(result.seconds)
            await stream.write(WorkerMessage(result=result))

    async with asyncio.TaskGroup() as group:
        group.create_task(work())
        windows = KnownWindows()
        async for update in stream:
            windows.complete(update)
            for task in update.tasks:
                tasks.put_nowait(task)


class _Trainer:
    """Counts the steps of a trainer that takes one every `step_s`, while its rank fetches a few ahead at no cost."""

    def __init__(self, step_s: float, depth: int) -> None:
        self.listed = 0  # the steps whose manifests have come
        self.taken = 0
        self._step_s, self._depth = step_s, depth
        self._next_at = time.monotonic()

    def received(self) -> int:
        """Returns the steps that the rank has by now. Call it before `listed` grows, so that a wait is not made up."""
        now = time.monotonic()
        steps = min(self.listed - self.taken, max(0, math.floor((now - self._next_at) / self._step_s) + 1))
        self.taken += steps
        self._next_at += steps * self._step_s
        if self.taken == self.listed:
            self._next_at = max(self._next_at, now)
        return min(self.listed, self.taken + self._depth)


async def _rank(address: str, rank: int, ranks: int, batch_size: int, job: _Job) -> None:
    outgoing = asyncio.Queue[RankMessage]()
    join = Join(protocol_version=PROTOCOL_VERSION, job="large", rank=rank, world_size=ranks, towers=1, member=rank)
    join.MergeFrom(Join(pipeline=job.pipeline(batch_size), join_timeout_s=120, cuts_steps=True))
    stream = await _stream(address, "Feed", RankMessage(join=join))
    step_bytes = int(batch_size // ranks * job.row_bytes * job.example_records)
    trainer, slowest, told = _Trainer(job.step_s, prefetch_steps(step_bytes)), Progress(), 0
    reporter = ProgressReporter(
        0, ranks, lambda step: outgoing.put_nowait(RankMessage(progress=Progress(received=step)))
    )

    def fetch() -> None:
        nonlocal told
        if (step := trainer.received()) > told:
            reporter.received(step, (step - told) * step_bytes, step == trainer.listed, slowest)
            told = step

    async def train() -> None:
        while True:
            await asyncio.sleep(CONSUMPTION_EVERY_S / 2 if slowest.unhurried else _SLEEP_S)
            fetch()

    async def measure() -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(CONSUMPTION_EVERY_S)
            fetch()
            totals = Consumption(seconds=time.monotonic() - began, steps=trainer.taken, received=reporter.take())
            outgoing.put_nowait(RankMessage(consumption=totals))

    async def send() -> None:
        while True:
            await stream.write(await outgoing.get())

    async with asyncio.TaskGroup() as group:
        for activity in (train, measure, send):
            group.create_task(activity())
        async for update in stream:
            assert not update.stops, update.stops
            if update.HasField("slowest"):
                slowest.CopyFrom(update.slowest)
            trainer.received()
            trainer.listed += len(update.manifests)
            fetch()


async def main(address: str, workers: int, ranks: int, job: _Job) -> None:
    batch_size, step_s = job.steps(workers, ranks)
    job = job._replace(step_s=step_s)
    await asyncio.gather(
        *(_worker(address, number, job) for number in range(workers)),
        *(_rank(address, rank, ranks, batch_size, job) for rank in range(ranks)),
    )


if __name__ == "__main__":
    gc.disable()  # this process must keep up with the coordinator, and lives for only a minute
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), JOBS[sys.argv[4]]))
