import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import towerfeed
from tests import hosts, streams
from tests.processes import job_processes
from towerfeed_protos.transport.channels import Credentials

LEAD, PREFETCH = 32, 16  # as docs/guarantees.md states them


def pair(service, pipeline, job, **options):
    return [service.feed(pipeline, job=job, rank=rank, world_size=2, **options) for rank in (0, 1)]


def job_status(service, name):
    return next((job for job in service.status().jobs if job.name == name), None)


def test_a_sleeping_rank_holds_the_other_within_the_lead_and_memory_stays_flat(service, numbers):
    pipeline = streams.ids(numbers(4001)).map(lambda number: np.full(50_000, number, np.int16), numpy=True).batch(8)
    workers = [worker.pid for worker in service.status().workers]
    fast, sleeper = pair(service, pipeline, "sleep", epochs=None)
    taken, resident = [-1], []

    def run():
        with pytest.raises(towerfeed.Error):
            for batch in fast:
                taken[0] = batch.step

    with ThreadPoolExecutor(1) as pool, fast, sleeper:
        running = pool.submit(run)
        for naps in range(1, 5):
            for _ in range(500):
                next(sleeper)
            received = streams.until(
                lambda: (
                    (job := job_status(service, "sleep")) and taken[0] + 1 == job.received[1] + LEAD and job.received
                )
            )
            assert received[1] <= 500 * naps + PREFETCH
            assert all(worker.queued_bytes <= 256 << 20 for worker in service.status().workers)
            families = [[psutil.Process()], *([psutil.Process(pid), *job_processes(pid)] for pid in workers)]
            resident.append([sum(process.memory_info().rss for process in family) for family in families])
    running.result()
    # 1.2 GB went through after the first reading.
    assert (np.subtract(resident[-1], resident[0]) < 150e6).all()


def test_ranks_that_report_only_once_a_second_get_the_same_stream(numbers, tmp_path, monkeypatch):
    monkeypatch.setattr("towerfeed_service.jobs.ranks._UNHURRIED_RANKS", 2)
    monkeypatch.setattr("towerfeed_service.jobs.ranks._UNHURRIED_CHUNK_S", 0)
    pipeline = streams.ids(numbers(201)).batch(4)
    with hosts.service(tmp_path) as service:
        first, second = pair(service, pipeline, "slow", epochs=None)
        with first, second:
            seen = [value for _ in range(50) for feed in (first, second) for value in next(feed).data.tolist()]
            streams.until(lambda: min(job_status(service, "slow").received.values()) >= 50)
    assert seen == list(range(200))


def test_a_step_of_200_mb_goes_through_queues_smaller_than_itself(numbers, tmp_path):
    from tests.processes import Serve

    pipeline = streams.ids(numbers(41)).map(lambda number: np.full(10_000_000, number, np.uint8), numpy=True).batch(20)
    with Serve(tmp_path, "--workers", 2, "--queue-mb", 16) as serve, serve.connect() as service:
        seen = []
        for batch in service.feed(pipeline):
            assert batch.data.nbytes == 200_000_000
            assert (batch.data.min(axis=1) == batch.data.max(axis=1)).all()
            seen += batch.data[batch.mask, 0].tolist()
    assert seen == list(range(41))


def test_epoch_is_a_barrier_behind_which_workers_and_trainers_run_ahead(service, numbers):
    early, late = pair(service, streams.ids(numbers(17)).batch(4), "barrier", epochs=9)
    passed = threading.Event()
    with ThreadPoolExecutor(1) as pool, early, late:
        first = pool.submit(lambda: (next(early.epoch()).step, passed.set())[0])
        streams.until(lambda: (job := job_status(service, "barrier")) and min(job.received.values()) > 5)
        job = job_status(service, "barrier")
        assert job.enqueue_epoch >= job.dequeue_epoch >= 1
        assert not passed.is_set()
        assert [batch.step for batch in late.epoch()] == [0, 1, 2, 3, 4]
        assert first.result() == 0


def test_a_rank_that_leaves_lets_the_others_take_what_it_took(service, numbers):
    leaver, other = pair(service, streams.ids(numbers(4001)).batch(4), "leave")
    with pytest.raises(KeyError), leaver:
        for _ in range(20):
            next(leaver)
        raise KeyError("oops")
    streams.until(lambda: list(job_status(service, "leave").received) == [1])
    streams.until(lambda: other._reader._control.step_queue._stop_step == 20)
    assert [next(other).step for _ in range(20)] == list(range(20))
    with pytest.raises(towerfeed.PeerError, match="Rank 0 of job 'leave' left before step 20 because of KeyError"):
        next(other)


def test_the_newest_join_of_a_rank_wins(service, numbers):
    pipeline = streams.ids(numbers(17)).batch(4)
    stale = service.feed(pipeline, job="twice", rank=0, world_size=2, seed=99)
    streams.until(lambda: job_status(service, "twice"))
    fresh = service.feed(pipeline, job="twice", rank=0, world_size=2)
    with pytest.raises(towerfeed.PeerError, match="taken this one's place"):
        next(stale)
    with fresh, service.feed(pipeline, job="twice", rank=1, world_size=2) as other:
        assert streams.values([next(fresh), next(other)]) == [0, 1, 2, 3]


def test_jobs_run_side_by_side_and_free_their_memory(service, numbers):
    paused = service.feed(streams.varied(numbers(300)), epochs=None)
    next(paused)
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda job: streams.stream(service, streams.varied(numbers(300)), 2, job=job), "abc"))
    assert runs[0] == runs[1] == runs[2]
    assert streams.summary(next(paused)) == runs[0][1]
    del paused
    streams.until(lambda: not (status := service.status()).jobs and not any(w.queued_bytes for w in status.workers))


def test_a_wait_has_a_bound(service, numbers):
    waiting, absent = pair(service, streams.ids(numbers(17)).batch(4), "bound", timeout_s=1)
    with absent, pytest.raises(towerfeed.PeerError, match=r"for every rank to call epoch\(\)"):
        next(waiting.epoch())


def test_the_standard_health_check_needs_no_token(service):
    with Credentials("").channel(service.address) as channel:
        for name in ("", "towerfeed.v1.Coordinator"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name), timeout=30)
            assert answer.status == answer.SERVING
