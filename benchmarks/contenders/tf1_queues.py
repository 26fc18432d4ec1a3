"""TensorFlow 1's queue runners: a reader fills a RandomShuffleQueue of records, and `batch_join` runs the threads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from benchmarks.graph_functions import FUNCTIONS
from benchmarks.workloads import WORKLOADS, paths


@contextlib.contextmanager
def batches(name: str, folder: Path, threads: int) -> Iterator[Iterator[Any]]:
    workload, function = WORKLOADS[name], FUNCTIONS[name]
    with tf.Graph().as_default():
        files = tf.train.string_input_producer(paths(folder, "tfrecord"))
        least = workload.shuffle_buffer
        records = tf.RandomShuffleQueue(least + 3 * workload.batch_size, least, tf.string, shapes=[[]])
        reader = tf.TFRecordReader()
        if name == "tokens":
            fill = records.enqueue_many(reader.read_up_to(files, workload.batch_size)[1])
            outputs = [function(records.dequeue_many(workload.batch_size)) for _ in range(threads)]
        else:
            fill = records.enqueue(reader.read(files)[1])
            outputs = [tf.nest.flatten(function(records.dequeue())) for _ in range(threads)]
        tf.train.add_queue_runner(tf.train.QueueRunner(records, [fill]))
        batch = tf.train.batch_join(
            outputs, workload.batch_size, capacity=2 * threads * workload.batch_size, enqueue_many=name != "images"
        )
        session = tf.Session()
        tf.train.start_queue_runners(session)
        yield (session.run(batch) for _ in iter(int, 1))
