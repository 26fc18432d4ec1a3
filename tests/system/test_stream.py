"""The promise: the stream depends only on the data, the pipeline and the seed."""

import gzip
import hashlib
import json

import numpy as np
import pytest

import towerfeed
from tests import processes, shards, streams

pytestmark = pytest.mark.filterwarnings("ignore:A batch of")


@pytest.fixture(scope="module", params=[0, 1, 3], ids="{} workers".format)
def sized(request):
    with towerfeed.local(workers=request.param) as service:
        assert len(service.status().workers) == max(request.param, 1)
        yield service


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_workers_trainer_processes_and_chunks_leave_the_stream_unchanged(in_process, sized, numbers, world_size):
    expected = streams.stream(in_process, streams.varied(numbers(300)), seed=5, epochs=2)
    assert len(expected) > 40
    for chunk_records in (1, 100_000):
        options = {"seed": 5, "epochs": 2, "_chunk_records": chunk_records}
        with processes.Trainers(sized, "varied", [numbers(300)], world_size, **options) as trainers:
            assert trainers.rest() == expected


def test_the_same_holds_for_tensorflow_functions(tf, in_process, sized, numbers):
    pipeline = streams.traced(numbers(120))
    expected = streams.stream(in_process, pipeline, epochs=2)
    assert len(expected) > 15
    for world_size, towers, chunk_records in [(1, 1, 1), (2, 3, 100_000), (3, 2, 7)]:
        options = {"epochs": 2, "towers": towers, "_chunk_records": chunk_records}
        assert streams.stream(sized, pipeline, world_size, **options) == expected


def test_sharding_and_compression_leave_the_stream_unchanged(service, numbers, tmp_path):
    for path in shards.write_numbers(tmp_path, 300, shards=17).iterdir():
        path.write_bytes(gzip.compress(path.read_bytes()))
    ours, theirs = (streams.stream(service, streams.varied(folder)) for folder in (numbers(300), tmp_path))
    assert [step["rows"] for step in ours] == [step["rows"] for step in theirs]


@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_ranks_take_equal_steps_and_see_each_example_once(service, numbers, world_size):
    ranks = streams.on_ranks(service, streams.ids(numbers(4001)).shuffle().batch(32), world_size, epochs=2)
    assert [len(batches) for batches in ranks] == [2 * 126] * world_size
    assert {batch.data.shape for batches in ranks for batch in batches} == {(-(-32 // world_size),)}
    for epoch in (0, 1):
        seen = streams.values(batch for batches in ranks for batch in batches if batch.epoch == epoch)
        assert sorted(seen) == list(range(4001))
    for step in zip(*ranks, strict=True):
        assert {value for batch in step for value in batch.data} == set(streams.values(step))  # padding is real
    assert [batch.step for batch in ranks[-1] if batch.last_in_epoch] == [125, 251]


def test_epochs_and_seeds_have_orders_of_their_own(service, numbers):
    pipeline = streams.ids(numbers(4001)).shuffle().batch(32)
    with service.feed(pipeline, seed=3, epochs=2) as feed:
        first, second = streams.values(feed.epoch()), streams.values(feed.epoch())
    next_seed = streams.values(service.feed(pipeline, seed=4))
    for one, other in [(first, second), (second, next_seed), (first, next_seed)]:
        assert np.equal(one, other).sum() < 10


def test_shards_sorted_by_label_come_out_as_mixed_as_a_true_permutation(service, numbers):
    def mixing(order):
        batches = np.reshape(order[:4000], (-1, 32)) // 401
        return np.mean([np.square(np.bincount(labels, minlength=10)).sum() for labels in batches])

    random = np.random.default_rng(0)
    truly = [mixing(random.permutation(4001)) for _ in range(300)]
    with service.feed(streams.ids(numbers(4001)).shuffle().batch(32), epochs=5) as feed:
        ours = [mixing(streams.values(feed.epoch())) for _ in range(5)]
    assert abs(np.mean(ours) - np.mean(truly)) < 3 * np.std(truly) / 5**0.5


def test_padding_is_spread_over_the_towers(service, numbers):
    ranks = streams.on_ranks(service, streams.ids(numbers(17)).batch(12), 2, towers=2)
    assert [batches[1].mask.tolist() for batches in ranks] == [[1, 1, 0, 1, 0, 0], [1, 0, 0, 1, 0, 0]]
    assert streams.values(batches[1] for batches in ranks) == [12, 13, 14, 15, 16]


def test_padding_in_every_step_draws_a_warning(service, numbers):
    with pytest.warns(UserWarning, match="every step has padding"):
        service.feed(streams.ids(numbers(17)).batch(5), towers=2).close()


def test_drop_remainder_gives_only_full_steps(service, numbers):
    with service.feed(streams.ids(numbers(17)).batch(5, drop_remainder=True), epochs=2) as feed:
        assert feed.steps_per_epoch == 3
        assert streams.values(feed) == list(range(15)) * 2


@pytest.mark.parametrize("name", ["genome", "mnist", "not-examples", "ranking", "robot-episodes", "taxi"])
def test_real_files_come_through_whole(service, corpus, name):
    records = streams.values(service.feed(towerfeed.read_tfrecords(corpus / name).batch(64)))
    found = {"records": len(records), "sha256": hashlib.sha256(b"".join(records)).hexdigest()}
    assert found == json.loads((corpus / "expected.json").read_text())[name]
