"""A snapshot of a service, as plain data."""

import os
from dataclasses import dataclass

from towerfeed_protos.v1 import coordinator_pb2


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    host: str
    pid: int
    address: str
    """Of its row server. The host is empty if it is the coordinator's."""
    threads: int
    queued_bytes: int
    queued_chunks: int
    chunks_done: int
    draining: bool


@dataclass(frozen=True)
class SkippedRecord:
    epoch: int
    shard: str
    record: int
    """From 0, within the shard."""
    reason: str


@dataclass(frozen=True)
class JobStatus:
    """One attempt of a job."""

    name: str
    attempt: str
    phase: str
    """One of "gathering", "indexing", "running", "finished" and "failed"."""
    world_size: int
    received: dict[int, int]
    """The next step that each connected rank will receive."""
    enqueue_epoch: int
    dequeue_epoch: int
    leases_lost: int
    skipped_count: int
    skipped: tuple[SkippedRecord, ...]
    """The latest 1,000."""
    error: str | None


@dataclass(frozen=True)
class Status:
    workers: tuple[WorkerStatus, ...]
    jobs: tuple[JobStatus, ...]
    ended: tuple[JobStatus, ...]
    """The latest 64 attempts that are over, oldest first."""


def from_proto(status: coordinator_pb2.Status) -> Status:
    return Status(tuple(map(_worker, status.workers)), tuple(map(_job, status.jobs)), tuple(map(_job, status.ended)))


def _worker(worker: coordinator_pb2.WorkerStatus) -> WorkerStatus:
    return WorkerStatus(
        name=worker.hello.name,
        host=worker.hello.host,
        pid=worker.hello.pid,
        address=worker.hello.address,
        threads=worker.hello.threads,
        queued_bytes=worker.queued_bytes,
        queued_chunks=worker.queued_chunks,
        chunks_done=worker.chunks_done,
        draining=worker.draining,
    )


def _job(job: coordinator_pb2.JobStatus) -> JobStatus:
    return JobStatus(
        name=job.name,
        attempt=job.attempt,
        phase=job.phase,
        world_size=job.world_size,
        received=dict(sorted(job.received.items())),
        enqueue_epoch=job.enqueue_epoch,
        dequeue_epoch=job.dequeue_epoch,
        leases_lost=job.leases_lost,
        skipped_count=job.skipped_count,
        skipped=tuple(SkippedRecord(s.epoch, os.fsdecode(s.shard), s.record, s.reason) for s in job.skipped),
        error=job.error or None,
    )
