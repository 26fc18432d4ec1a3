"""Plain Python that draws from `random` and `np.random`, with no seed in it."""

import random
from random import getrandbits, uniform

import numpy as np
import pytest
from numpy.random import rand

import towerfeed
from tests import streams


def draws(*_):
    return np.array([random.random(), uniform(0, 1), getrandbits(50), np.random.normal(), rand(), np.random.ranf()])


def in_python(tf, source):
    return source.map(lambda _: np.stack([draws(), draws()]), numpy=True).unbatch().map(pair, numpy=True)


def pair(first):
    return np.concatenate([first, draws()])


def by_value(tf, source):
    return source.map(lambda _: [uniform(0, 1), getrandbits(50), rand()], numpy=True)


def in_py_funcs(tf, source):
    def stage(record):
        turns = tf.TensorArray(tf.float64, size=2)
        for turn in tf.range(2):
            turns = turns.write(turn, tf.numpy_function(draws, [turn], tf.float64))
        others = [tf.compat.v1.py_func(draws, [record], tf.float64), tf.py_function(draws, [], tf.float64)]
        return tf.concat([turns.concat(), *others], 0)

    return source.map(stage)


@pytest.mark.parametrize("stages", [in_python, by_value, in_py_funcs])
def test_draws_are_the_same_anywhere_and_differ_for_each_example(tf, service, in_process, numbers, stages, caplog):
    pipeline = stages(tf, towerfeed.read_tfrecords(numbers(17))).batch(6)
    assert streams.stream(service, pipeline, _chunk_records=1) == streams.stream(in_process, pipeline, _chunk_records=9)
    drawn = np.concatenate([streams.values(service.feed(pipeline, epochs=2, seed=seed)) for seed in (0, 1)])
    assert len(np.unique(drawn)) == drawn.size
    assert not [record for record in caplog.records if record.name == "towerfeed"]


def test_without_workers_the_trainers_own_draws_are_left_alone(service, in_process, numbers):
    def own():
        random.seed(1)
        np.random.seed(1)
        return (draws().tolist() for _ in range(300))

    pipeline = towerfeed.read_tfrecords(numbers(300)).map(draws, numpy=True).batch(1)
    alone = list(own())
    beside = list(zip(own(), in_process.feed(pipeline, _chunk_records=3), strict=True))
    assert [drawn for drawn, _ in beside] == alone
    assert streams.values(batch for _, batch in beside) == streams.values(service.feed(pipeline))


def test_a_draw_made_while_tracing_is_one_constant_everywhere(tf, service, in_process, numbers):
    pipeline = towerfeed.read_tfrecords(numbers(41)).map(lambda _: np.random.rand() + random.random()).batch(41)
    assert len({v for s in (service, in_process) for v in streams.values(s.feed(pipeline, _chunk_records=1))}) == 1


def test_a_draw_for_many_rows_at_once_is_warned_of(service, numbers, caplog):
    def noise(rows):
        return rand(len(rows))

    list(service.feed(towerfeed.read_tfrecords(numbers(17)).map_rows(noise, numpy=True).batch(4)))
    (warning,) = caplog.messages
    assert warning.startswith("map_rows(noise) draws from Python's or NumPy's global generator")


def test_strings_hash_alike_on_every_worker(service, numbers):
    assert set(streams.values(service.feed(streams.hashes(numbers(41)), _chunk_records=1))) == {streams.HASH}
