"""Whatever one job's functions do to their process, the other jobs of the service go on as if alone."""

import ctypes
import functools
import gc
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import towerfeed
from tests import processes, streams

pytestmark = pytest.mark.filterwarnings("ignore:A batch of")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with (
        processes.Serve(
            tmp_path_factory.mktemp("home"), "--workers", 2, "--job-memory-mb", 900, "--preload", "pyarrow"
        ) as serve,
        serve.connect() as service,
    ):
        yield service


@pytest.fixture(scope="module")
def healthy(in_process, numbers):
    """Checks that a job gets its own stream from a service, and loses no work."""
    pipeline = streams.varied(numbers(300))
    expected = streams.stream(in_process, pipeline)

    def check(service):
        assert streams.stream(service, pipeline, job="healthy") == expected
        ended = streams.until(lambda: [job for job in service.status().ended[-3:] if job.name == "healthy"])
        assert ended[-1].leases_lost == 0

    return check


def workers(service):
    return sorted(worker.pid for worker in service.status().workers)


def job_processes(service):
    return processes.job_processes(*workers(service))


def test_a_preloaded_library_is_there_before_any_job_asks(service):
    def has_arrow(worker):
        servers = processes.alive(psutil.Process(worker).children(recursive=True))
        return any("libarrow" in path for server in servers for path in processes.mapped_files(server))

    assert streams.until(lambda: all(map(has_arrow, workers(service))))


def collects_garbage(_):
    import pyarrow  # noqa: F401

    return gc.isenabled()


def test_a_job_collects_garbage_although_its_library_was_imported_without(service):
    assert set(streams.values(service.feed(towerfeed.range(8).map(collects_garbage, numpy=True).batch(4)))) == {True}


def meddle(number):
    from PIL import ImageFile

    ImageFile.LOAD_TRUNCATED_IMAGES = True
    np.seterr(all="raise")
    os.environ["MEDDLED"] = "yes"
    os.chdir("/")
    return number


def settings(_):
    from PIL import ImageFile

    return repr((ImageFile.LOAD_TRUNCATED_IMAGES, np.geterr(), os.environ.get("MEDDLED"), os.getcwd()))


def test_a_jobs_settings_of_libraries_reach_no_other_job(service):
    observer = towerfeed.range(40).map(settings, numpy=True).batch(4)
    (alone,) = set(streams.values(service.feed(observer, _chunk_records=1)))
    with service.feed(towerfeed.range(1000).map(meddle, numpy=True).batch(100), epochs=None, _chunk_records=1) as other:
        next(other)
        assert set(streams.values(service.feed(observer, _chunk_records=1))) == {alone}
    assert set(streams.values(service.feed(observer, _chunk_records=1))) == {alone}


def hang_at(folder, hold_the_gil, number):
    (folder / str(os.getpid())).touch()
    (ctypes.PyDLL if hold_the_gil else ctypes.CDLL)(None).pause()


@pytest.mark.parametrize("hold_the_gil", [False, True])
def test_a_job_that_hangs_on_every_worker_holds_up_no_other_and_closing_it_ends_its_processes(
    service, healthy, tmp_path, hold_the_gil
):
    pipeline = towerfeed.range(100).map(functools.partial(hang_at, tmp_path, hold_the_gil), numpy=True).batch(10)
    before = workers(service)
    with service.feed(pipeline, job="hangs", priority=100):
        streams.until(lambda: len(os.listdir(tmp_path)) == 2)
        hung = [psutil.Process(int(name)) for name in os.listdir(tmp_path)]
        healthy(service)
        streams.until(lambda: any("has made no progress for" in job.verdict for job in service.status().jobs))
        assert processes.alive(hung) == hung
    streams.until(lambda: not processes.alive(hung), timeout_s=30)
    assert workers(service) == before


def segfault():
    ctypes.string_at(0)


def fill_the_memory():
    kept = []
    while True:
        kept.append(np.ones(1 << 20))
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (segfault, "was killed by SIGSEGV"),
        (functools.partial(os._exit, 3), "exited with code 3"),
        (fill_the_memory, "held over 900 MB"),
    ],
    ids=["segfault", "exit", "memory"],
)
def test_a_record_that_ends_its_process_is_named_and_costs_no_worker(service, healthy, numbers, harm, cause):
    pipeline = streams.ids(numbers(300)).map(lambda n: harm() if n == 123 else n, numpy=True).batch(10)
    before = workers(service)
    with service.feed(pipeline, job="deadly", _chunk_records=10) as feed:
        healthy(service)
        with pytest.raises(towerfeed.PipelineError, match=f"part-001, record 23: this record crashes .*{cause}"):
            list(feed)
    assert workers(service) == before
    assert any("in segfault" in line for line in service.logs("deadly")) == (harm is segfault)


def test_a_deadly_record_is_found_in_a_large_chunk_without_running_each_of_its_records_alone(service):
    pipeline = towerfeed.range(40_000).map(lambda n: segfault() if n == 30_800 else n, numpy=True).batch(1000)
    before = sum(worker.chunks_done for worker in service.status().workers)
    with pytest.raises(towerfeed.PipelineError, match="record 30800: this record crashes"):
        list(service.feed(pipeline, _chunk_records=40_000))
    assert sum(worker.chunks_done for worker in service.status().workers) - before < 1100


def test_a_crash_is_noticed_although_a_child_of_the_function_lives_on_and_that_child_is_ended(service, tmp_path):
    def fork_and_crash(_):
        if not (pid := os.fork()):
            signal.pause()
        (tmp_path / str(pid)).touch()
        os.abort()

    with pytest.raises(towerfeed.PipelineError, match="killed by SIGABRT"):
        list(service.feed(towerfeed.range(1).map(fork_and_crash, numpy=True).batch(1)))
    pids = list(map(int, os.listdir(tmp_path)))
    streams.until(lambda: not processes.alive(one for one in psutil.process_iter() if one.pid in pids), timeout_s=30)


@pytest.mark.parametrize("victim", ["job process", "fork server"])
def test_a_killed_job_process_is_replaced_and_leaves_the_stream_unchanged(service, in_process, numbers, victim):
    pipeline = streams.varied(numbers(1500), large=True)
    streams.until(lambda: not job_processes(service))
    with service.feed(pipeline, _chunk_records=20) as feed:
        steps = [next(feed) for _ in range(10)]
        for process in job_processes(service):
            (process if victim == "job process" else process.parent()).kill()
        steps += feed
    assert list(map(streams.summary, steps)) == streams.stream(in_process, pipeline)
    assert streams.until(lambda: not service.status().jobs) and service.status().ended[-1].leases_lost


def importer_of_pandas(_):
    import pandas

    return np.array([os.getppid(), id(pandas)])


def test_a_slow_library_is_imported_once_for_all_jobs_and_only_for_those_that_want_it(service):
    def parents(function):
        pipeline = towerfeed.range(200).map(function, numpy=True).batch(200)
        return {tuple(row) for row in streams.values(service.feed(pipeline, _chunk_records=1))}

    seen = set().union(*(parents(importer_of_pandas) for _ in range(4)))
    assert len(seen) <= 2  # one for each worker
    assert {psutil.Process(parent).parent().name() for parent, _ in seen} == {"towerfeed-fork"}
    assert parents(lambda _: np.array(["pandas" in sys.modules])) == {(False,)}


def test_a_variable_that_is_set_before_an_import_reaches_the_library(service):
    def threads(count, _):
        if count:
            os.environ["OPENCV_FOR_THREADS_NUM"] = str(count)
        import cv2

        return cv2.getNumThreads()

    for count in (0, 3, 0):
        pipeline = towerfeed.range(4).map(functools.partial(threads, count), numpy=True).batch(4)
        assert streams.values(service.feed(pipeline)) == [count or 1] * 4


def test_a_killed_worker_takes_its_job_processes_and_their_children_with_it(service, tmp_path):
    def start_and_hang(_):
        (tmp_path / str(subprocess.Popen(["sleep", "600"]).pid)).touch()
        ctypes.PyDLL(None).pause()

    with service.feed(towerfeed.range(1).map(start_and_hang, numpy=True).batch(1)):
        child = psutil.Process(int(streams.until(lambda: os.listdir(tmp_path))[0]))
        worker = next(parent for parent in child.parents() if parent.pid in workers(service))
        family = worker.children(recursive=True)
        worker.kill()
        streams.until(lambda: not processes.alive(family), timeout_s=30)


def test_a_job_process_serves_its_own_rows_on_a_port_of_the_range(service):
    with service.feed(towerfeed.range(100).repeat().batch(2)) as feed:
        next(feed)
        sockets = [one for process in job_processes(service) for one in process.net_connections("inet")]
    assert any(one.status == psutil.CONN_ESTABLISHED for one in sockets)
    assert all(7470 <= one.laddr.port <= 7725 for one in sockets)


def test_with_no_port_to_spare_the_workers_own_serves_all_of_its_jobs(in_process, numbers, tmp_path):
    (port,) = processes.free_ports(1)
    pipeline = streams.varied(numbers(300), large=True)
    with processes.Serve(tmp_path, "--workers", 1, "--worker-ports", port) as serve, serve.connect() as service:
        with service.feed(pipeline, epochs=None) as other:
            next(other)
            assert streams.stream(service, pipeline) == streams.stream(in_process, pipeline)
            assert not any(process.net_connections("inet") for process in job_processes(service))
        streams.until(lambda: not job_processes(service))
