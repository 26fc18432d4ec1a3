import errno
import gzip
import os
import threading

import numpy as np
import pytest

import towerfeed
from tests import processes, shards, streams


def picky(record):
    if int(record) % 25 == 13:
        raise ValueError("unlucky")
    return int(record)


@pytest.fixture
def folder(tmp_path):
    """Records 13 and 38 make `picky` raise, and 7 and 31 fail their checksums."""
    for shard in (0, 1):
        (tmp_path / f"part-{shard}").write_bytes(shards.encode(b"%04d" % (30 * shard + n) for n in range(30)))
    shards.flip(tmp_path / "part-0", 7 * 20 + 13)
    shards.flip(tmp_path / "part-1", 1 * 20 + 17)
    return tmp_path


def skipping(folder, most):
    return towerfeed.read_tfrecords(folder, skip_bad_records=most).shuffle().map(picky, numpy=True).batch(4)


def test_the_same_records_are_skipped_on_every_run_and_listed(service, folder, caplog):
    runs = [streams.stream(service, skipping(folder, 4), 2, epochs=2, _chunk_records=size) for size in (1, 7, 100)]
    assert runs[0] == runs[1] == runs[2]
    with service.feed(skipping(folder, 4), epochs=2, job="skips") as feed:
        assert sorted(streams.values(feed)) == sorted([*(set(range(60)) - {7, 13, 31, 38})] * 2)
    job = streams.until(lambda: next((job for job in service.status().ended if job.name == "skips"), None))
    places = [("part-0", 7), ("part-0", 13), ("part-1", 1), ("part-1", 8)]
    assert (job.phase, job.skipped_count) == ("finished", 8)
    assert sorted((s.epoch, s.shard, s.record) for s in job.skipped) == [
        (epoch, str(folder / shard), record) for epoch in (0, 1) for shard, record in places
    ]
    assert f"Skipped in epoch 1: {folder}/part-1, record 8: map(picky) raised ValueError: unlucky" in caplog.messages
    assert f"Skipped in epoch 0: {folder}/part-0, record 7 (byte 140): the checksum does not match." in caplog.messages


def test_one_too_many_fails_at_the_same_place_with_or_without_a_resume(service, folder):
    def run(**options):
        states = []
        with pytest.raises(towerfeed.Error, match="used up skip_bad_records=3") as raised:
            states.extend(batch.state for batch in service.feed(skipping(folder, 3), **options))
        return states, str(raised.value)

    states, message = run()
    assert states[-1]["skipped"] >= 2
    for done, state in enumerate(states, 1):
        assert run(resume=state, _chunk_records=done) == (states[done:], message)


def test_a_vectorised_call_loses_only_its_bad_rows(tf, in_process, tmp_path):
    (tmp_path / "shard").write_bytes(shards.encode(b"x" if n in (0, 40, 41, 99) else b"%d" % n for n in range(100)))
    pipeline = towerfeed.read_tfrecords(tmp_path, skip_bad_records=4).map_rows(tf.strings.to_number).batch(8)
    assert streams.values(in_process.feed(pipeline, _chunk_records=100)) == [*range(1, 40), *range(42, 99)]


@pytest.mark.parametrize("record", [0, 20])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_damaged_length_costs_the_rest_of_its_shard_and_says_so(service, tmp_path, caplog, compress, record):
    (tmp_path / "a").write_bytes(shards.encode(b"%04d" % number for number in range(30)))
    shards.flip(tmp_path / "a", record * 20)
    (tmp_path / "a").write_bytes(compress((tmp_path / "a").read_bytes()))
    (tmp_path / "b").write_bytes(shards.encode([b"99"]))
    assert streams.values(service.feed(streams.ids(tmp_path, skip_bad_records=1).batch(4))) == [*range(record), 99]
    assert f"a, record {record} (byte {record * 20}" in caplog.text
    assert "the rest of the shard cannot be read" in caplog.text


def test_a_shard_that_is_away_for_a_moment_is_waited_for(in_process, tmp_path, monkeypatch):
    folder, real_open, missed = shards.write_numbers(tmp_path / "data", 600), os.open, threading.Semaphore(0)

    def watched_open(*arguments, **options):
        try:
            return real_open(*arguments, **options)
        except FileNotFoundError:
            missed.release()
            raise

    with in_process.feed(streams.ids(folder, skip_bad_records=9999).batch(2), _chunk_records=2) as feed:
        seen = streams.values([next(feed)])
        monkeypatch.setattr(os, "open", watched_open)
        folder.rename(tmp_path / "away")
        reader = threading.Thread(target=lambda: seen.extend(streams.values(feed)))
        reader.start()
        assert missed.acquire(timeout=60)
        (tmp_path / "away").rename(folder)
        reader.join()
    assert seen == list(range(600))


def test_io_errors_are_tried_again_and_never_skipped(in_process, numbers, tmp_path, monkeypatch):
    monkeypatch.setattr("towerfeed_workers.retries._PAUSES_S", (0.001,) * 7)

    def flaky(number, failures):
        if number == 5 and len(os.listdir(tmp_path)) < failures:
            (tmp_path / str(len(os.listdir(tmp_path)))).touch()
            raise OSError(errno.EIO, "Input/output error")
        return number

    source = streams.ids(numbers(17), skip_bad_records=17)
    passing = source.map(lambda number: flaky(number, 5), numpy=True).batch(4)
    assert streams.values(in_process.feed(passing, _chunk_records=1)) == list(range(17))
    with pytest.raises(towerfeed.PipelineError, match=r"(?s)part-001, record 0.*Input/output error.*never skipped"):
        list(in_process.feed(source.map(lambda number: flaky(number, 999), numpy=True).batch(4)))

    folder = shards.write_numbers(tmp_path / "data", 600)
    with in_process.feed(streams.ids(folder, skip_bad_records=9999).batch(2), _chunk_records=2) as feed:
        next(feed)
        (folder / "part-002").unlink()
        with pytest.raises(towerfeed.DataError, match=r"part-002 cannot be read .* after 8 tries: No such file"):
            list(feed)


def test_an_io_error_inside_a_graph_is_never_skipped_either(tf, in_process, numbers, monkeypatch):
    monkeypatch.setattr("towerfeed_workers.retries._PAUSES_S", (0.001,) * 7)

    def fetch(record):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    source = towerfeed.read_tfrecords(numbers(17), skip_bad_records=17)
    with pytest.raises(towerfeed.PipelineError, match=r"(?s)Stale file handle.*never skipped"):
        list(in_process.feed(source.map(lambda record: tf.numpy_function(fetch, [record], tf.int64)).batch(4)))


def test_two_services_share_a_cache_that_is_smaller_than_the_data(tmp_path):
    (data := tmp_path / "data").mkdir()
    for shard in range(12):
        (data / f"{shard:02}").write_bytes(
            gzip.compress(shards.encode(b"%5000d" % (10 * shard + n) for n in range(10)))
        )
    flags = "--workers", 1, "--cache-dir", tmp_path / "cache", "--cache-gb", 0.0003
    with processes.Serve(tmp_path, *flags) as one, processes.Serve(tmp_path, *flags) as other:
        feeds = [serve.connect().feed(streams.ids(data).shuffle().batch(6), epochs=2) for serve in (one, other)]
        first, second = map(streams.values, feeds)
    assert first == second
    assert sorted(first) == sorted([*range(120)] * 2)
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 300_000


@pytest.mark.parametrize("records", [17, 4001])
def test_a_step_over_the_limit_is_refused_before_it_is_made(service, numbers, records):
    def row(number):
        assert number < 1000
        return np.zeros(1 << 20, np.uint8)

    with pytest.raises(towerfeed.LimitError, match="part of a step is 104,857,600,000 bytes"):
        next(service.feed(streams.ids(numbers(records)).map(row, numpy=True).batch(100_000)))


def test_large_records_after_small_ones_are_not_read_by_the_chunkful(service, tmp_path):
    (tmp_path / "a").write_bytes(shards.encode([b"small"] * 50))
    (tmp_path / "b").write_bytes(shards.encode([bytes(15_000_000)] * 20))

    def sizes(rows):
        return [(len(row), sum(map(len, rows))) for row in rows]

    pipeline = towerfeed.read_tfrecords(tmp_path).map_rows(sizes, numpy=True).batch(8)
    own, at_once = zip(*streams.values(service.feed(pipeline, _chunk_records=100)), strict=True)
    assert own == (5,) * 50 + (15_000_000,) * 20
    assert max(at_once) == 15_000_000


@pytest.mark.parametrize("way", ["parse_example", "map"])
def test_a_record_that_tensorflow_quotes_and_that_is_not_text_is_skipped(in_process, tf, tmp_path, way):
    (tmp_path / "shard").write_bytes(shards.encode([b"", b"\x0a\x7f\xff", b""]))
    features = {"n": tf.io.FixedLenFeature([], tf.int64, 0)}

    def steps(skips):
        records = towerfeed.read_tfrecords(tmp_path, skip_bad_records=skips)
        parse = features if way == "parse_example" else lambda record: tf.io.parse_single_example(record, features)
        return list(in_process.feed(getattr(records, way)(parse).batch(3)))

    assert steps(1)[0].count == 2
    with pytest.raises(towerfeed.PipelineError, match=r"(?s)record 1: .*Could not parse example input.*xff"):
        steps(0)
