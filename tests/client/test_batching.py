"""`towerfeed.batching`, against graphs of real TF1 queues."""

import contextlib
import gzip
import json
import threading

import numpy as np
import pytest

import towerfeed
from tests import processes, shards, streams


@pytest.fixture
def v1(tf, service, monkeypatch):
    monkeypatch.setenv("TOWERFEED_ADDRESS", service.address)
    monkeypatch.setenv("TOWERFEED_TOKEN", service.token)
    monkeypatch.setattr("sys.argv", ["program"])
    with tf.Graph().as_default():
        yield tf.compat.v1


def dataset(v1, files, reader=None, noisy=False, shaped=True, breaks_at=None):
    def spell(number):
        if number == breaks_at:
            raise KeyError(number)
        return np.array([b"%d/%d" % (number, clip) for clip in range(number % 3)], object)

    class Clips:
        """Record n gives n % 3 examples."""

        def data_files(self):
            return files

        def reader(self):
            return (reader or v1.TFRecordReader)()

        def parse_example_proto(self, serialized):
            number = v1.string_to_number(serialized, v1.int64)
            names = v1.py_func(spell, [number], v1.string)
            names.set_shape([None] if shaped else None)
            ids = v1.range(number % 3) + 10 * number
            return [v1.cast(v1.stack([ids, -ids], 1), v1.float32), names], [ids]

        def augmentation(self, train, net_inputs, net_outputs):
            if train and noisy:
                shift = v1.py_func(lambda: np.float32(np.random.rand()), [], v1.float32)
                net_inputs[0] += v1.random_uniform(v1.shape(net_inputs[0])) + v1.reshape(shift, [])
            return net_inputs, net_outputs

        def visualize(self, net_inputs, net_outputs):
            v1.summary.histogram("ids", net_outputs[0])

    return Clips()


def reference(v1, data, batch_size):
    _, record = data.reader().read(v1.train.string_input_producer(data.data_files(), shuffle=False))
    net_inputs, net_outputs = data.augmentation(False, *data.parse_example_proto(record))
    batch = v1.train.batch_join([net_inputs + net_outputs], batch_size, enqueue_many=True)
    return batch[: len(net_inputs)], batch[len(net_inputs) :]


@contextlib.contextmanager
def running(v1, *setup):
    with v1.Session() as session:
        session.run(setup)
        coordinator = v1.train.Coordinator()
        threads = v1.train.start_queue_runners(session, coordinator)
        try:
            yield session
        finally:
            coordinator.request_stop()
            coordinator.join(threads, stop_grace_period_secs=30)


def steps(session, pair, count):
    return [[[array.tolist() for array in part] for part in session.run(pair)] for _ in range(count)]


def files_of(folder):
    return [str(path) for path in folder.iterdir()]


@pytest.mark.parametrize("kind", ["tfrecord", "gzip", "lines", "fixed", "hop", "files"])
def test_inputs_are_what_tf1_queues_give_across_the_end_of_the_data(v1, tmp_path, kind):
    reader, save = {
        "tfrecord": (v1.TFRecordReader, shards.encode),
        "gzip": (lambda: v1.TFRecordReader(options="GZIP"), lambda r: gzip.compress(shards.encode(r))),
        "lines": (lambda: v1.TextLineReader(skip_header_lines=1), lambda r: b"\r\n".join([b"id", *r])),
        "fixed": (lambda: v1.FixedLengthRecordReader(2, 3, 1), lambda r: b"...%s7." % b"".join(r)),
        "hop": (
            lambda: v1.FixedLengthRecordReader(2, hop_bytes=3, encoding="GZIP"),
            lambda r: gzip.compress(b",".join(r)),
        ),
        "files": (v1.WholeFileReader, lambda r: r[0]),
    }[kind]
    for name, numbers in {"a": range(10, 15), "b": range(23, 25), "c": range(31, 37)}.items():
        (tmp_path / name).write_bytes(save([b"%d" % number for number in numbers]))
    data = dataset(v1, [str(tmp_path / name) for name in "cabc"], reader)
    ours, theirs = towerfeed.batching.inputs(data, 5), reference(v1, data, 5)
    assert [[(t.dtype, t.shape) for t in part] for part in ours] == [
        [(t.dtype, t.shape) for t in part] for part in theirs
    ]
    with running(v1) as session:
        assert steps(session, ours, 14) == steps(session, theirs, 14)


def test_training_is_shuffled_reproducible_and_goes_on_afresh_from_a_checkpoint(v1, numbers):
    pair = towerfeed.batching.distorted_inputs(dataset(v1, files_of(numbers(17)), noisy=True, shaped=False), 16)
    assert [tensor.shape for part in pair for tensor in part] == [[16, 2], [16], [16]]
    global_step, runs = v1.train.get_or_create_global_step(), []
    for restored in (0, 0, 500):
        with running(v1, global_step.assign(restored)) as session:
            runs.append(steps(session, pair, 2))
    assert runs[0] == runs[1] != runs[2]
    ((noisy, _), (first,)), ((again, _), (second,)) = runs[0]
    assert first != second
    assert sorted(first) == sorted(second) == [10 * n + clip for n in range(17) for clip in range(n % 3)]
    assert not set(np.ravel(noisy)) & set(np.ravel(again))


def test_a_monitored_session_saves_summaries_and_ends_cleanly(v1, numbers, tmp_path):
    _, (ids,) = towerfeed.batching.inputs(dataset(v1, files_of(numbers(17))))
    step = v1.train.get_or_create_global_step().assign_add(1)
    with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path), hooks=[v1.train.StopAtStepHook(3)]) as session:
        while not session.should_stop():
            assert session.run([ids, step])[0].shape == (32,)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("towerfeed-batching")]
    events = [event for path in tmp_path.glob("events*") for event in v1.train.summary_iterator(str(path))]
    assert {"ids", "queue/buffer_queue/fraction_of_4_full"} <= {v.tag for event in events for v in event.summary.value}


@pytest.mark.parametrize("monitored", [False, True])
def test_a_workers_exception_comes_out_of_join(v1, numbers, monitored):
    pair = towerfeed.batching.inputs(dataset(v1, sorted(files_of(numbers(17))), breaks_at=13), 2)
    with (
        pytest.raises(towerfeed.PipelineError, match=r"part-002, record 2: map\(Clips\) raised .*KeyError"),
        v1.train.MonitoredTrainingSession() if monitored else running(v1) as session,
    ):
        steps(session, pair, 100)


def test_a_stop_ends_the_wait_for_a_rank_that_never_comes(v1, service, numbers, monkeypatch):
    config = {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    towerfeed.batching.inputs(dataset(v1, files_of(numbers(17))), 2)
    with running(v1):
        (job,) = streams.until(lambda: [job for job in service.status().jobs if job.phase == "gathering"])
        assert (job.world_size, list(job.received)) == (2, [1])
    streams.until(lambda: job not in service.status().jobs)


def test_the_ranks_of_tf_config_each_get_their_part_of_a_step(v1, service, numbers):
    code = """
import sys, tensorflow.compat.v1 as tf
from absl import flags
flags.DEFINE_integer("batch_size", 3, "the program's own")
from towerfeed import batching
flags.DEFINE_integer("num_readers", 2, "so is this")
tf.disable_v2_behavior()
class Numbers:
    data_files = lambda self: sorted(tf.gfile.Glob(FOLDER + "/*"))
    reader = lambda self: tf.TFRecordReader()
    def parse_example_proto(self, record):
        number = tf.string_to_number(record, tf.int32)[None]
        return [number * number.shape[0].value], []
    augmentation = lambda self, train, *pair: pair
    visualize = lambda self, *pair: None
FOLDER = sys.argv[1]
(numbers,), () = batching.inputs(Numbers())
with tf.train.MonitoredSession() as session:
    print([session.run(numbers).tolist() for _ in range(3)])
"""
    with contextlib.ExitStack() as stack:
        configs = [{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": i}} for i in range(2)]
        ranks = [
            stack.enter_context(processes.python("-c", code, numbers(17), env={"TF_CONFIG": json.dumps(c)}))
            for c in configs
        ]
        assert [json.loads(rank.stdout.read()) for rank in ranks] == [
            [[0, 1, 2], [6, 7, 8], [12, 13, 14]],
            [[3, 4, 5], [9, 10, 11], [15, 16, 0]],
        ]
    # The workers have TensorFlow 2's shapes again for the next job.
    kinds = towerfeed.read_tfrecords(numbers(17)).map(lambda record: type(record[None].shape[0]).__name__).batch(17)
    assert set(streams.values(service.feed(kinds, _chunk_records=1))) == {b"int"}


def test_the_pipeline_is_one_exact_pass(tf, in_process, numbers):
    pipeline = towerfeed.batching.pipeline(dataset(tf.compat.v1, sorted(files_of(numbers(17)))), 5, train=False)
    names = [name for batch in in_process.feed(pipeline) for name in batch.data[0][1][batch.mask]]
    assert names == [b"%d/%d" % (number, clip) for number in range(17) for clip in range(number % 3)]


@pytest.mark.parametrize(
    ("files", "readers", "text"), [(None, 1, "No data"), ([], 1, "No data"), (["a"], 0, "num_readers")]
)
def test_value_errors(v1, files, readers, text):
    with pytest.raises(ValueError, match=text):
        towerfeed.batching.batch_inputs(dataset(v1, files), 4, True, num_readers=readers)


def test_the_flags_and_their_defaults(v1):
    defaults = {
        "batch_size": 32,
        "num_preprocess_threads": 4,
        "num_readers": 4,
        "shuffle_files_when_train": True,
        "num_batch_join": 4,
        "buffer_queue_capacity_multiply_factor": 1,
        "input_queue_memory_factor": 16,
        "examples_per_shard": 1024,
        "use_MIMO_inputs_pipeline": False,
    }
    assert {name: getattr(towerfeed.batching.FLAGS, name) for name in defaults} == defaults


def test_each_call_has_its_own_shuffle_and_the_dataset_as_it_was_then(v1, numbers):
    class Holding(type(dataset(v1, files_of(numbers(41))))):
        """Keeps parts of the trainer's graph, as TF1 code does."""

        def __init__(self):
            self.offset, self.scale = 0, v1.constant(1000, v1.int64)
            self.table = v1.lookup.StaticHashTable(v1.lookup.KeyValueTensorInitializer(["a"], [7]), 0)

        def augmentation(self, train, net_inputs, net_outputs):
            seven = v1.cast(self.table.lookup(v1.constant("a")), v1.int64)
            return [net_outputs[0]], [net_outputs[0] * 0 + self.offset * self.scale + seven]

        def visualize(self, net_inputs, net_outputs):
            self.summary = v1.summary.histogram("ids", net_inputs[0])

    data, pairs = Holding(), []
    for data.offset in (1, 2):
        pairs.append(towerfeed.batching.distorted_inputs(data, 8))
    data.offset = 3
    with running(v1) as session:
        ((first,), (ones,)), ((second,), (twos,)) = session.run(pairs)
    assert (set(ones), set(twos)) == ({1007}, {2007})
    assert first.tolist() != second.tolist()
    data.scale = v1.get_variable("scale", [], v1.int64, v1.zeros_initializer())
    with pytest.raises(towerfeed.PipelineError, match="PartOfTheTrainersGraph"):
        towerfeed.batching.inputs(data)
