"""`cache()` saves the work before it, and never changes the stream."""

import functools
import logging
import os
import random
import shutil

import numpy as np
import pytest

import towerfeed
from tests import hosts, shards, streams

RUN = {"seed": 3, "epochs": 3}


@pytest.fixture
def cached(tmp_path):
    """A service, and its cache's folder."""
    with towerfeed.local(workers=0, cache_dir=tmp_path / "cache") as service:
        yield service, tmp_path / "cache"


def counted(log):
    """A stage that leaves a line in a file for each call."""

    def note(element):
        with open(log, "a") as file:
            print(file=file)
        return element

    log.touch()
    return note, lambda: len(log.read_text())


def spread(number):
    return {"id": np.arange(number % 4) + 10 * number, "row": np.full((number % 4, 5000), number, np.float32)}


def shake(element, rng):
    return element, rng.random(), np.random.rand(), random.random()


def between_python_stages(records, cache, tf):
    made = cache(records.map(lambda n: {n, -n}, numpy=True).map(lambda pair: [max(pair), "text"], numpy=True))
    return made.map(lambda pair: (pair[0], pair[1].upper(), np.random.rand()), numpy=True).batch(7)


def after_unbatch_and_filter(records, cache, tf):
    made = records.map(spread, numpy=True).unbatch().filter(lambda clip: clip["id"] % 3, numpy=True)
    return cache(made).random_map(shake, numpy=True).batch(7)


def before_unbatch(records, cache, tf):
    return cache(records.map(spread, numpy=True)).unbatch().random_map(shake, numpy=True).cast("float16").batch(7)


def last(records, cache, tf):
    return cache(records.map(spread, numpy=True).unbatch()).shuffle_examples(20).batch(7)


def between_tensorflow_stages(records, cache, tf):
    made = records.map(lambda n: (tf.RaggedTensor.from_row_lengths(tf.range(n % 5), [n % 5]), tf.fill([70_000], n)))
    made = cache(made.map(lambda ragged, large: (ragged, tf.numpy_function(np.negative, [large], tf.int64))))
    return made.map(lambda ragged, large: (ragged, large[-1], tf.random.uniform([]))).padded_batch(7, -1)


def before_buckets(records, cache, tf):
    made = cache(records.map(lambda n: tf.sparse.from_dense(tf.range(n % 6))))
    return made.bucket_by_length(tf.size, 2).padded_batch(7, -1)


def in_a_zip(records, cache, tf):
    source = towerfeed.read_tfrecords(records._spec.source.patterns[0].decode())
    return towerfeed.zip(cache(source.map(int, numpy=True)), source).shuffle().random_map(shake, numpy=True).batch(7)


def after_a_zip(records, cache, tf):
    source = towerfeed.read_tfrecords(records._spec.source.patterns[0].decode())
    pairs = towerfeed.zip({"b": source.map(int, numpy=True), "a": source}).shuffle(window_shards=2)
    return cache(pairs).random_map(shake, numpy=True).batch(7)


def after_a_mix(records, cache, tf):
    mixed = towerfeed.mix([records, records.map(lambda n: -n, numpy=True)], [2, 1])
    return cache(mixed.map(spread, numpy=True)).unbatch().random_map(shake, numpy=True).batch(7)


PLACES = [
    between_python_stages,
    after_unbatch_and_filter,
    before_unbatch,
    last,
    between_tensorflow_stages,
    before_buckets,
    in_a_zip,
    after_a_zip,
    after_a_mix,
]


@pytest.mark.parametrize("place", PLACES)
def test_the_stream_is_the_same_without_with_and_after_losing_the_cache(cached, numbers, tf, place):
    service, folder = cached
    records = streams.ids(numbers(40)).shuffle()
    expected = streams.stream(service, place(records, lambda made: made, tf), **RUN)
    pipeline = place(records, lambda made: made.cache("key"), tf)
    assert streams.stream(service, pipeline, **RUN, _chunk_records=9) == expected
    first, second, *_ = folder.glob("*.outputs")
    first.unlink()
    shards.flip(second, 3)
    shards.flip(second, -20)
    assert streams.stream(service, pipeline, **RUN, resume=expected[1]["state"]) == expected[2:]


@pytest.mark.parametrize("kind", ["gzip", "lines", "parquet", "webdataset"])
def test_later_epochs_and_other_jobs_on_other_workers_compute_nothing_again(service, tmp_path, kind):
    note, calls = counted(tmp_path / "log")
    records = shards.write_source(tmp_path / "data", kind, [range(30), range(30, 50)])
    kept = records.map(note, numpy=True).filter(lambda n: n % 5, numpy=True).cache("key")
    assert streams.values(service.feed(kept.batch(8))) == [n for n in range(50) if n % 5]
    assert (computed := calls()) >= 50  # a chunk that starts slowly also runs on a second worker
    noisy = kept.shuffle().random_map(lambda n, rng: n + rng.random(), numpy=True).batch(8)
    values = streams.values(service.feed(noisy, epochs=2, _chunk_records=3))
    assert calls() == computed
    assert len(set(values)) == 80 and list(map(int, values[:40])) != list(map(int, values[40:]))


def test_a_job_with_other_shards_shares_those_that_it_can_and_draws_as_without(cached, numbers):
    service, _ = cached
    for unbatch in (lambda made: made, towerfeed.Pipeline.unbatch):
        for pattern in ("*", "part-00[12]"):
            made = unbatch(streams.ids(numbers(40) / pattern).map(lambda n: np.array([n, -n]), numpy=True))
            plain, kept = (one.random_map(shake, numpy=True).batch(7) for one in (made, made.cache("key")))
            assert streams.stream(service, kept) == streams.stream(service, plain)


def test_another_key_function_setting_or_file_is_computed_anew(cached, tmp_path):
    service, _ = cached
    note, calls = counted(tmp_path / "log")
    (data := tmp_path / "data").mkdir()
    (data / "a").write_bytes(b"1")

    def run(function, key="key"):
        pipeline = towerfeed.read_files(data).map(note, numpy=True).map(function, numpy=True).cache(key).batch(1)
        return *streams.values(service.feed(pipeline)), calls()

    def times(factor):
        return lambda record: int(record) * factor

    assert [run(times(2)), run(times(2)), run(times(2), "other"), run(times(3))] == [(2, 1), (2, 1), (2, 2), (3, 3)]
    assert [run(lambda record: int(record) + 4), run(lambda record: int(record) + 5)] == [(5, 4), (6, 5)]
    assert [run(functools.partial(int, base=base))[1] for base in (8, 8, 9)] == [6, 6, 7]
    (data / "b").write_bytes(b"7")
    shutil.copystat(data / "a", data / "b")
    os.replace(data / "b", data / "a")
    assert run(times(2)) == (14, 8)


def test_a_stage_on_the_other_part_of_a_zip_is_another_pipeline(cached, numbers):
    plain = towerfeed.read_tfrecords(numbers(40))
    for place in (0, 1):
        parts = [plain.map(lambda record: record + b"0", numpy=True), plain][:: 1 - 2 * place]
        assert next(cached[0].feed(towerfeed.zip(parts).cache().batch(2))).data[place].tolist() == [b"00", b"10"]


def test_a_bad_record_is_skipped_in_every_epoch_on_either_side(cached, numbers):
    service, _ = cached
    before = streams.ids(numbers(40), skip_bad_records=2).map(lambda n: np.array([n, n + 0 // (n - 7)]), numpy=True)
    pipeline = before.unbatch().cache().map(lambda n: int(n) + 0 // int(n - 9), numpy=True).batch(8)
    expected = [n for n in range(40) for _ in range(2) if n not in (7, 9)]
    assert streams.values(service.feed(pipeline, epochs=2)) == 2 * expected


def test_what_does_not_fit_the_budget_is_computed_again_with_a_warning(numbers, tmp_path, caplog):
    note, calls = counted(tmp_path / "log")
    kept = streams.ids(numbers(100)).map(note, numpy=True).map(lambda n: np.full(1000, n), numpy=True).cache("large")
    with hosts.service(tmp_path, 1, cache_bytes=400_000) as service, caplog.at_level(logging.WARNING, "towerfeed"):
        rows = streams.values(service.feed(kept.batch(10), epochs=3, _chunk_records=5))
    assert [row[0] for row in rows] == 3 * list(range(100))
    assert 200 <= calls() <= 230
    assert sum(path.stat().st_size for path in (tmp_path / "0").iterdir()) <= 400_000
    assert "cache(large) holds only a part of the records" in caplog.text


def test_a_windows_shards_go_back_to_the_hosts_that_hold_their_outputs(tmp_path):
    records = shards.write_source(tmp_path / "data", "plain", [range(n, n + 10) for n in range(0, 80, 10)])
    with hosts.service(tmp_path) as service:
        values = streams.values(service.feed(records.shuffle(window_shards=8).cache().batch(8), epochs=3))
    assert sorted(values) == sorted(3 * list(range(80)))
    assert [len(list((tmp_path / host).glob("*.outputs"))) for host in "01"] == [4, 4]


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        (lambda records, tf: records.random_map(shake, numpy=True), "the random stage shake"),
        (lambda records, tf: records.map(towerfeed.image.random_resized_crop(8)), "random_resized_crop"),
        (lambda records, tf: records.map(lambda r: tf.random.uniform([])), "uses RandomUniform"),
        (lambda records, tf: records.map_rows(tf.random.shuffle), "uses RandomShuffle"),
        (lambda records, tf: records.map(lambda r: r == b"33" and random.random() > 2, numpy=True), "global generator"),
        (lambda records, tf: records.map_rows(lambda r: np.random.rand(len(r)), numpy=True), "global generator"),
        (lambda records, tf: records.map(lambda r: tf.numpy_function(draw, [], tf.float64)), "a py_func draws"),
        (lambda records, tf: towerfeed.zip(records.map(lambda r: draw(), numpy=True), records), "global generator"),
        (lambda records, tf: records.cache("earlier"), "passed a cache.. already"),
        (lambda records, tf: records.map(lambda r: (n for n in r), numpy=True), "cannot store what map"),
    ],
)
def test_what_cannot_be_cached_is_refused_and_never_skipped(cached, numbers, tf, stage, text):
    with pytest.raises(towerfeed.PipelineError, match=text):
        list(cached[0].feed(stage(towerfeed.read_tfrecords(numbers(40), skip_bad_records=99), tf).cache().batch(4)))


def draw():
    return np.random.rand()


def test_jobs_that_differ_only_after_a_cache_each_get_their_own_kind_of_rows(tf, in_process, tmp_path):
    example = tf.train.Example()
    example.features.feature["ids"].int64_list.value.extend([3, 4])
    (tmp_path / "shard").write_bytes(shards.encode([example.SerializeToString()]))
    records = towerfeed.read_tfrecords(tmp_path)

    def first(pipeline):
        return next(in_process.feed(pipeline.padded_batch(1))).data

    assert first(records.cache().parse_example({"ids": tf.io.FixedLenFeature([2], tf.int64)}))["ids"].tolist() == [
        [3, 4]
    ]
    assert first(records.cache()).tolist() == [example.SerializeToString()]
    sparse = records.parse_example({"ids": tf.io.VarLenFeature(tf.int64)}).cache()
    assert first(sparse)["ids"].tolist() == [[3, 4]]
    assert first(sparse.map(lambda row: row["ids"].values)).tolist() == [[3, 4]]
