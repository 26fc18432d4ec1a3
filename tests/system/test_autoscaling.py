import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import towerfeed
from tests import processes, streams

pytestmark = pytest.mark.slow


def sleepy(folder, pause_s):
    def transform(record, random):
        time.sleep(pause_s)
        return int(record), random.random()

    return towerfeed.read_tfrecords(folder).shuffle().random_map(transform, numpy=True).batch(10)


def test_the_pool_grows_until_the_trainer_hardly_waits_and_shrinks_when_that_slows(in_process, numbers, tmp_path):
    flags = ["--min-workers", 0, "--max-workers", 10, "--grow-after", 3, "--shrink-after", 5]
    with (
        processes.Serve(tmp_path, *flags) as serve,
        serve.connect() as service,
        service.feed(sleepy(numbers(300), 0.02), epochs=None) as feed,
        in_process.feed(sleepy(numbers(300), 0), epochs=None) as expected,
    ):
        sizes = []

        def train(steps, step_s):
            before = feed.stats()
            for batch in itertools.islice(feed, steps):
                assert streams.summary(batch) == streams.summary(next(expected))
                time.sleep(step_s)
            sizes.append(service.status().workers_wanted)
            return (feed.stats() - before).wait_fraction

        assert train(10, 0.05) > 0.5  # a step takes the model 50 ms, and one worker 200
        streams.until(lambda: train(60, 0.05) < 0.05, timeout_s=120)
        grown = len(sizes)
        assert sizes == sorted(sizes)
        assert 4 <= sizes[-1] <= 8
        streams.until(lambda: train(4, 0.5) < 1 and len(service.status().workers) == 1, timeout_s=120)
        assert train(10, 0.5) < 0.05
        assert sizes[grown:] == sorted(sizes[grown:], reverse=True)
        assert sizes[-1] == 1


@pytest.mark.parametrize("pauses_s", [(0.002, 0.002), (0.002, 0.3)])
def test_two_jobs_on_a_saturated_pool_each_get_their_share(service, numbers, pauses_s):
    done = threading.Event()

    def train(name, pause_s):
        with service.feed(sleepy(numbers(300), pause_s), job=name, epochs=None) as feed:
            while not done.is_set():
                next(feed)

    def used():
        jobs = {job.name: job.stage_s.get("transform", 0) for job in service.status().jobs}
        return [jobs.get(name, 0) for name in "ab"]

    with service.feed(sleepy(numbers(300), 0), job="paused", epochs=None) as paused, ThreadPoolExecutor(2) as pool:
        next(paused)
        running = [pool.submit(train, name, pause_s) for name, pause_s in zip("ab", pauses_s, strict=True)]
        try:
            before = streams.until(lambda: all(now := used()) and now)
            after = streams.until(lambda: sum(now := used()) > sum(before) + 14 and now)
        finally:
            done.set()
        for job in running:
            job.result()
    gained = [now - then for now, then in zip(after, before, strict=True)]
    assert min(gained) / sum(gained) >= 0.4
