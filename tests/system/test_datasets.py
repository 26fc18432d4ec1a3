"""Every source and stage for real datasets keeps the promises: one stream anywhere, from any state, through a kill."""

import os
import signal

import numpy as np
import pytest

import towerfeed
from tests import hosts, shards, streams


def noisy(id, random):
    return {"id": id, "noise": random.random(id % 4, np.float32)}


def pipelines(folder, scale=1):
    def source(kind, first=0, sizes=(7, 0, 12, 3, 9)):
        ends = np.cumsum([0, *sizes]) * scale + first
        return shards.write_source(folder / f"{kind}{first}", kind, list(map(list, map(range, ends, ends[1:]))))

    def rows(pipeline):
        return pipeline.random_map(noisy, numpy=True).padded_batch(6)

    clips = source("tfrecord").shuffle().random_map(streams.clips, numpy=True).unbatch()
    made = {kind: rows(source(kind).shuffle()) for kind in ("parquet", "webdataset", "custom")}
    return made | {
        "windows": rows(source("gzip").shuffle(window_shards=2, run=2)),
        "zip": rows(towerfeed.zip(source("lines"), source("gzip", 50)).shuffle().map(np.add, numpy=True)),
        "mix": rows(
            towerfeed.mix([source("lines").shuffle(window_shards=2), source("gzip", 9000, [4])], [3, 2]).shuffle()
        ),
        "shuffle_examples": clips.shuffle_examples(10).cast("bfloat16").batch(6),
        "bucket_by_length": (
            source("tfrecord")
            .shuffle()
            .random_map(noisy, numpy=True)
            .bucket_by_length(lambda row: len(row["noise"]), 2, numpy=True)
            .cast("float16", "noise")
            .padded_batch(6, pad_to_multiple=2)
        ),
    }


NAMES = ["parquet", "webdataset", "custom", "windows", "zip", "mix", "shuffle_examples", "bucket_by_length"]


@pytest.mark.parametrize("name", NAMES)
def test_the_stream_is_the_same_anywhere_and_from_every_state(service, in_process, two_hosts, tmp_path, name):
    pipeline = pipelines(tmp_path)[name]
    steps = streams.stream(in_process, pipeline, epochs=2)
    assert streams.stream(service, pipeline, 3, epochs=2, _chunk_records=1) == steps
    assert streams.stream(two_hosts, pipeline, 1, epochs=2, towers=2, _chunk_records=100) == steps
    for done, step in enumerate(steps, 1):
        assert streams.stream(service, pipeline, 1 + done % 2, epochs=2, resume=step["state"]) == steps[done:]


@pytest.mark.slow
def test_a_killed_worker_leaves_each_stream_unchanged(in_process, tmp_path):
    made = pipelines(tmp_path, scale=20)
    with towerfeed.local(workers=2) as service:
        for name in NAMES:
            with service.feed(made[name], job=name, _chunk_records=16) as feed:
                steps = [streams.summary(next(feed))]
                os.kill(
                    streams.until(lambda: [w.pid for w in service.status().workers if w.queued_chunks])[0],
                    signal.SIGKILL,
                )
                steps += map(streams.summary, feed)
            assert steps == streams.stream(in_process, made[name]), name
            streams.until(lambda: not any(worker.queued_chunks for worker in service.status().workers))
            assert service.status().ended[-1].leases_lost, name


@pytest.mark.slow
def test_a_record_that_kills_its_worker_is_named_in_a_window_too(tmp_path):
    source = shards.write_source(tmp_path, "gzip", [list(range(n, n + 10)) for n in range(0, 40, 10)])
    pipeline = source.shuffle(window_shards=2).map(lambda id: os._exit(1) if id == 23 else id, numpy=True).batch(4)
    with (
        towerfeed.local(workers=2) as service,
        pytest.raises(towerfeed.PipelineError, match="0002, record 3: this record crashes"),
    ):
        list(service.feed(pipeline, _chunk_records=8))


def test_zip_keeps_records_together_and_loses_them_together(tf, service, tmp_path):
    for name, factor in (("a", 1), ("b", 2)):
        shards.write_source(tmp_path / name, "lines", [[factor * n for n in range(s, s + 10)] for s in (0, 10)])
    left = towerfeed.read_lines(tmp_path / "a").map(lambda line: tf.strings.to_number(line, tf.int64))
    right = towerfeed.read_lines(tmp_path / "b", skip_bad_records=1).map(
        lambda x: int(x) + 0 // (int(x) - 14), numpy=True
    )
    (batch,) = service.feed(towerfeed.zip(left, right).shuffle().map(lambda a, b: (a, b - a)).batch(19))
    assert batch.data[0].tolist() == batch.data[1].tolist() != sorted(batch.data[0].tolist())
    assert set(range(20)) - set(batch.data[0].tolist()) == {7}
    assert service.status().ended[-1].skipped[0].shard.endswith("b/0000")


@pytest.mark.parametrize(
    ("other", "text"),
    [
        ([[1, 2], [3]], r"a/0001, which has 2 records, with .*b/0001, which has 1\."),
        ([[1, 2, 3, 4]], "there are 2 from .* and 1 from"),
    ],
)
def test_zip_refuses_unequal_counts(in_process, tmp_path, other, text):
    sources = (
        shards.write_source(tmp_path / "a", "lines", [[1, 2], [3, 4]]),
        shards.write_source(tmp_path / "b", "lines", other),
    )
    with pytest.raises(towerfeed.DataError, match=text):
        next(in_process.feed(towerfeed.zip(*sources).batch(1)))


def test_a_mix_is_within_one_record_of_its_shares_at_every_example(in_process, tmp_path):
    sizes = {"web": 1003, "code": 5000, "books": 11}
    sources = {
        name: shards.write_source(tmp_path / name, "lines", [[10_000 * i + n for n in range(size)]]).shuffle()
        for i, (name, size) in enumerate(sizes.items())
    }
    batches = list(in_process.feed(towerfeed.mix(sources, {"books": 0.1, "web": 0.7, "code": 0.2}).batch(32), epochs=3))
    ids = np.array(streams.values(batches))
    for index, share in enumerate([0.7, 0.2, 0.1]):
        assert np.abs(np.cumsum(ids // 10_000 == index) - share * np.arange(1, len(ids) + 1)).max() < 1
    for epoch in range(3):
        own = streams.values(batch for batch in batches if batch.epoch == epoch)
        assert sorted(id for id in own if id < 10_000) == list(range(1003))
    code, books = ids[ids // 10_000 == 1], whole_passes(ids[ids // 10_000 == 2], 11)
    assert len(set(code)) == len(code)
    assert {frozenset(one) for one in books} == {frozenset(range(20_000, 20_011))}
    assert len(set(books)) == len(books)


def whole_passes(ids, size):
    return [tuple(ids[start : start + size]) for start in range(0, len(ids) - size + 1, size)]


def test_the_parts_of_a_mix_draw_apart_and_must_agree_in_form(in_process, numbers):
    source = towerfeed.read_tfrecords(numbers(17))
    drawn = streams.values(
        in_process.feed(towerfeed.mix([source, source]).random_map(lambda _, r: r.random(), numpy=True).batch(8))
    )
    assert len(set(drawn)) == len(drawn) == 33
    with pytest.raises(towerfeed.PipelineError, match="dtype int64, but string"):
        next(in_process.feed(towerfeed.mix([source, source.map(int, numpy=True)]).batch(8)))


def test_shuffle_examples_parts_the_clips_of_a_record_and_resumes_with_another_batch(in_process, numbers):
    clips = streams.ids(numbers(300)).map(lambda id: 10 * id + np.arange(8), numpy=True).unbatch().shuffle_examples(400)
    batches = list(in_process.feed(clips.batch(32)))
    ids = np.array(streams.values(batches))
    assert (np.sort(ids.reshape(6, 400)).ravel() == [10 * id + clip for id in range(300) for clip in range(8)]).all()
    assert (np.diff(ids // 10) == 0).mean() < 0.04
    assert streams.values(in_process.feed(clips.batch(7), resume=batches[20].state)) == ids[21 * 32 :].tolist()


@pytest.mark.slow
def test_buckets_cut_padding_to_under_a_tenth(service, numbers):
    count = 2 * 512 * 32 + 5000
    lengths = np.ceil(np.random.default_rng(0).lognormal(4, 1, count)).astype(int)
    rows = streams.ids(numbers(count)).shuffle().map(lambda id: (id, np.ones(lengths[id], np.uint8)), numpy=True)
    shares = []
    for pipeline in (rows, rows.bucket_by_length(lambda id, tokens: len(tokens), numpy=True)):
        ranks = streams.on_ranks(service, pipeline.padded_batch(32), 2)
        assert [batch.data[1].shape for batch in ranks[0]] == [batch.data[1].shape for batch in ranks[1]]
        assert sorted(id for rank in ranks for batch in rank for id in batch.data[0][batch.mask]) == list(range(count))
        shares.append(1 - lengths.sum() / sum(batch.data[1].size for rank in ranks for batch in rank))
    print(f"Padding is {shares[0]:.1%} of the tokens without buckets, and {shares[1]:.1%} with them.")
    assert shares[1] < 0.1 < 0.7 < shares[0]
    widths = [batch.data[1].shape[1] for batch in ranks[0][:512]]
    assert abs(np.corrcoef(np.argsort(np.argsort(widths)), range(512))[0, 1]) < 0.2


def test_a_full_shuffle_of_inflated_shards_that_overflow_the_cache_is_warned_of(tmp_path, caplog):
    source = shards.write_source(tmp_path / "data", "gzip", [[7] * 500] * 12)  # of 8,500 bytes each
    with hosts.service(tmp_path, count=1, cache_bytes=70_000) as service:
        assert next(service.feed(source.shuffle().batch(4))).count == 4
    (warning,) = [record.message for record in caplog.records if record.name == "towerfeed"]
    assert "Write .shuffle(window_shards=2)" in warning


def test_the_shards_of_a_host_that_is_lost_are_read_by_the_other(in_process, tmp_path):
    lists = [list(range(start, start + 50)) for start in range(0, 2000, 50)]
    pipeline = (
        shards.write_source(tmp_path / "data", "gzip", lists).shuffle(window_shards=8).shuffle_examples(30).batch(4)
    )
    with hosts.service(tmp_path) as service, service.feed(pipeline, _chunk_records=10) as feed:
        steps = [streams.summary(next(feed))]
        service.workers[0].stop()
        assert steps + list(map(streams.summary, feed)) == streams.stream(in_process, pipeline)


def test_a_part_of_a_mix_skips_only_if_it_may(in_process, numbers):
    def inverse(skips):
        return towerfeed.read_tfrecords(numbers(17), skip_bad_records=skips).map(lambda r: 1 / int(r), numpy=True)

    assert len(streams.values(in_process.feed(towerfeed.mix([inverse(1), inverse(1)]).batch(4)))) == 31
    with pytest.raises(towerfeed.PipelineError, match="ZeroDivisionError"):
        next(in_process.feed(towerfeed.mix([inverse(5), inverse(0)]).batch(4)))
