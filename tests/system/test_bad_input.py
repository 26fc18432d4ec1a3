"""Each fault gets one error, on every rank, that names the cause and the remedy."""

import gzip
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import towerfeed
from tests import processes, shards, streams


def outcome(feed):
    """The steps that came before the error, and the error."""
    steps = 0
    with pytest.raises(towerfeed.Error) as raised:
        for _ in feed:
            steps += 1
    return steps, type(raised.value), str(raised.value)


def failure(service, pipeline, **options):
    one, other = streams.on_ranks(service, pipeline.batch(4), 2, outcome, **options)
    assert one == other
    return one


def test_a_pattern_that_matches_nothing(service, numbers):
    _, kind, message = failure(service, towerfeed.read_tfrecords([numbers(17), numbers(17) / "test-*"]))
    assert kind is towerfeed.DataError
    assert f"No shard matches {numbers(17)}/test-*" in message


def test_a_folder_of_folders(service, tmp_path):
    shards.write_numbers(tmp_path / "train", 5)
    assert "/**" in failure(service, towerfeed.read_tfrecords(tmp_path))[2]
    assert streams.values(service.feed(streams.ids(tmp_path / "**").batch(2))) == list(range(5))


def test_a_file_that_is_not_a_tfrecord(service, tmp_path):
    (shards.write_numbers(tmp_path, 9) / "README.md").write_text("# The numbers\n")
    _, kind, message = failure(service, towerfeed.read_tfrecords(tmp_path))
    assert kind is towerfeed.DataError
    assert "README.md is not a TFRecord file" in message


@pytest.mark.parametrize(
    ("damage", "steps", "text"),
    [
        (lambda data: data[:356] + b"?" + data[357:], 4, "record 17 (byte 340): the checksum does not match"),
        (lambda data: data[:340] + b"?" + data[341:], 0, "record 17 (byte 340): the checksum of its length does not"),
        (lambda data: data[:355], 0, "record 17 (byte 340): the shard is cut off"),
        (lambda data: data[:345], 0, "record 17 (byte 340): the shard is cut off"),
        (
            lambda data: gzip.compress(data, 0)[:365],
            0,
            "record 17 (byte 340 once inflated): the compressed shard is cut",
        ),
    ],
)
def test_damage_is_named_by_shard_record_and_byte(service, tmp_path, damage, steps, text):
    (tmp_path / "shard").write_bytes(damage(shards.encode(b"%04d" % number for number in range(30))))
    came, kind, message = failure(service, towerfeed.read_tfrecords(tmp_path))
    assert (came, kind) == (steps, towerfeed.CorruptRecord)
    assert message.startswith(f"{tmp_path}/shard, {text}")
    assert "Copy the shard again" in message


def invert(number):
    return 1 // (number - 11)


def invert_rows(numbers):
    return [invert(number) for number in numbers.tolist()]


@pytest.mark.parametrize("chunk_records", [1, 100])
@pytest.mark.parametrize("stage", ["map", "map_rows", "tensorflow map", "tensorflow map_rows"])
def test_an_exception_comes_with_its_traceback_and_its_record(tf, service, numbers, stage, chunk_records):
    source = towerfeed.read_tfrecords(numbers(17))
    pipeline = {
        "map": streams.ids(numbers(17)).map(invert, numpy=True),
        "map_rows": streams.ids(numbers(17)).map_rows(invert_rows, numpy=True),
        "tensorflow map": source.map(lambda record: tf.strings.to_number(record, tf.int64)).map(invert),
        "tensorflow map_rows": source.map_rows(lambda rows: tf.strings.to_number(rows, tf.int64)).map_rows(invert),
    }[stage]
    steps, kind, message = failure(service, pipeline, _chunk_records=chunk_records)
    assert (steps, kind) == (2, towerfeed.PipelineError)
    assert message.startswith(f"{numbers(17)}/part-002, record 0: {stage.split()[-1]}(invert")
    assert "by zero" in message
    assert f'File "{__file__}"' in message
    assert "return 1 // (number - 11)" in message
    assert "towerfeed_workers" not in message


def test_plain_python_without_numpy_true(tf, service, numbers):
    _, kind, message = failure(service, towerfeed.read_tfrecords(numbers(17)).map(lambda record: record.decode()))
    assert kind is towerfeed.PipelineError
    assert "has no attribute 'decode'" in message
    assert "record.decode()" in message
    assert "numpy=True" in message


@pytest.mark.parametrize("chunk_records", [1, 3, 100])
@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"x": np.zeros(3)}, "element['x'] has shape (3,), but (2,) in earlier rows"),
        ({"x": np.zeros(2, int)}, "element['x'] has dtype int64, but float64"),
        ({"y": np.zeros(2)}, "it holds element['y'], but earlier rows hold element['x']"),
    ],
)
def test_rows_that_differ(service, numbers, odd, text, chunk_records):
    pipeline = streams.ids(numbers(17)).map(lambda number: odd if number == 9 else {"x": np.zeros(2)}, numpy=True)
    steps, kind, message = failure(service, pipeline, _chunk_records=chunk_records)
    assert (steps, kind) == (2, towerfeed.PipelineError)
    assert message.startswith(f"{numbers(17)}/part-001, record 4: {text}")


@pytest.mark.parametrize(
    ("stages", "text"),
    [
        (lambda ids: ids.filter(lambda _: False, numpy=True), "Epoch 0 has no examples"),
        (lambda ids: ids.unbatch(), "unbatch() needs one leading axis"),
        (lambda ids: ids.map(lambda _: object(), numpy=True), "not an array of numbers or strings"),
        (lambda ids: ids.map(lambda _: None, numpy=True), "returned no array"),
        (lambda ids: ids.map_rows(lambda rows: rows[1:], numpy=True), "It must return one row for each"),
    ],
)
def test_stages_that_give_nothing_to_batch(service, numbers, stages, text):
    _, kind, message = failure(service, stages(streams.ids(numbers(17))), epochs=None)
    assert kind is towerfeed.PipelineError
    assert text in message


def test_an_epoch_too_small_for_a_step(service, numbers, tmp_path):
    with pytest.raises(towerfeed.PipelineError, match="17 examples, too few for one batch of 32"):
        list(service.feed(streams.ids(numbers(17)).batch(32, drop_remainder=True), epochs=None))
    (tmp_path / "empty").touch()
    assert "An epoch has no examples" in failure(service, towerfeed.read_tfrecords(tmp_path))[2]


@pytest.mark.parametrize(
    ("theirs", "term"),
    [
        ({"seed": 1}, "seed: rank 0 has 0, and rank 1 has 1"),
        ({"towers": 2}, "towers"),
        ({"epochs": None}, "epochs: rank 0 has 1, and rank 1 has None"),
        ({"world_size": 4}, "world_size: rank 0 has 2, and rank 1 has 4"),
        ({"pipeline": lambda numbers: streams.ids(numbers(17)).batch(8)}, "the batch size"),
        ({"pipeline": lambda numbers: streams.ids(numbers(17)).shuffle().batch(4)}, "the stages"),
        ({"pipeline": lambda numbers: streams.ids(numbers(41)).batch(4)}, "the files"),
    ],
)
def test_ranks_that_disagree_hear_on_what(service, numbers, theirs, term):
    ours = {"pipeline": lambda numbers: streams.ids(numbers(17)).batch(4), "job": "quarrel", "world_size": 2}
    options = [{**ours, "rank": 0}, {**ours, **theirs, "rank": 1}]
    feeds = [service.feed(**{**each, "pipeline": each["pipeline"](numbers)}) for each in options]
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(outcome, feeds)
    assert one == other
    assert one[1] is towerfeed.PeerError
    assert f"disagree on {term}" in one[2]


def test_ranks_that_never_come_are_named(service, numbers):
    feed = service.feed(streams.ids(numbers(17)).batch(4), job="alone", rank=1, world_size=4, join_timeout_s=0.2)
    with pytest.raises(towerfeed.PeerError, match="ranks 0, 2, 3 of 4 did not join"):
        next(feed)


def test_a_wrong_token(service):
    with pytest.raises(towerfeed.AuthError, match=r"token is wrong.*TOWERFEED_TOKEN"):
        towerfeed.connect(service.address, "guess")


def test_an_address_with_no_service():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(towerfeed.ServiceError, match="No towerfeed service answers"):
            towerfeed.connect(f"127.0.0.1:{reserved.getsockname()[1]}", "token", timeout_s=0.1)


def test_a_port_that_is_taken(service, tmp_path):
    command = ["-m", "towerfeed", "serve", "--port", service.address.rpartition(":")[2]]
    with processes.python(*command, env={"HOME": str(tmp_path)}, stderr=subprocess.PIPE) as serve:
        _, said = serve.communicate(timeout=60)
    assert serve.returncode == 1
    assert said.startswith(f"ServiceError: Cannot listen on {service.address}: Address already in use")


def test_far_more_local_workers_than_cpus():
    with pytest.raises(towerfeed.ServiceError, match="too many for this machine's"):
        towerfeed.local(workers=100_000)


def test_paths_as_people_have_them(service, tmp_path, monkeypatch):
    folder = shards.write_numbers(tmp_path / "données [v2]" / "train 数据", 9)
    for name, content in [("_SUCCESS", b""), (".part-000.crc", b"crc"), ("info.JSON", b"{}"), ("empty", b"")]:
        (folder / name).write_bytes(content)
    (folder / "part-002").rename(folder / os.fsdecode(b"part-\xff"))
    monkeypatch.chdir(folder.parent)
    parts = sorted(Path("train 数据").glob("part-*"), reverse=True)
    for given in [
        folder,
        "train 数据/",
        Path("train 数据"),
        "t*/part-*",
        "./train 数据/*",
        folder / "p*",
        parts + parts,
    ]:
        assert streams.values(service.feed(streams.ids(given).batch(4))) == list(range(9))
