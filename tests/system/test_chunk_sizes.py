"""Chunks whose rows or reads turn out larger than they were planned for."""

import numpy as np

import towerfeed
from tests import hosts, streams

MIB = 1 << 20


def test_large_rows_after_a_long_run_of_filtered_records_stay_within_the_queue(numbers, tmp_path):
    kept = streams.ids(numbers(801)).filter(lambda number: number >= 600, numpy=True)
    pipeline = kept.map(lambda number: np.full(MIB // 4, number, np.int16), numpy=True).batch(2)
    seen, queued = [], []
    with hosts.service(tmp_path, count=1, queue_bytes_max=16 * MIB) as service, service.feed(pipeline) as feed:
        for batch in feed:
            seen += batch.data[batch.mask, 0].tolist()
            queued += [worker.queued_bytes for worker in service.status().workers]
    assert seen == list(range(600, 801))
    assert 0 < max(queued) <= 16 * MIB


def test_a_lost_chunk_runs_again_although_its_cached_outputs_are_too_large_for_one_read(numbers, tmp_path, monkeypatch):
    monkeypatch.setattr("towerfeed_workers.execution.cache_entries.READ_BYTES_MAX", 1000)
    (tmp_path / "0").mkdir()
    (tmp_path / "1").symlink_to("0")  # the second worker finds what the first one has cached
    pipeline = towerfeed.read_tfrecords(numbers(201)).map(int, numpy=True).cache().batch(1)
    with hosts.service(tmp_path) as service, service.feed(pipeline, _chunk_records=201) as feed:
        first = next(feed).data.tolist()
        (holder,) = (worker.name for worker in service.status().workers if worker.queued_chunks)
        service.workers[int(holder.removeprefix("host-"))].stop()
        assert first + streams.values(feed) == list(range(201))


def test_a_chunk_that_is_too_large_for_one_read_takes_several_and_stays_whole(numbers, tmp_path, monkeypatch):
    monkeypatch.setattr("towerfeed_service.jobs.chunk_size.READ_BYTES_MAX", 1000)
    calls = tmp_path / "calls"

    def note(records):
        with calls.open("a") as file:
            print(len(records), file=file)
        return np.array(list(map(int, records)))

    pipeline = towerfeed.read_tfrecords(numbers(1001)).map_rows(note, numpy=True).batch(100)
    with hosts.service(tmp_path, count=1) as service, service.feed(pipeline, _chunk_records=250) as feed:
        assert streams.values(feed) == list(range(1001))
        assert service.status().workers[0].chunks_done == 5
    assert 1 < max(map(int, calls.read_text().split()[-5:])) < 250
