"""Functions written for tf.data, with no seed in them, run unchanged and come out reproducible."""

import os
import signal

import numpy as np
import pytest

import towerfeed
from tests import streams


def inception(folder):
    import tensorflow as tf

    jpeg = tf.io.encode_jpeg(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)).numpy()

    def augment(_):
        image = tf.image.convert_image_dtype(tf.io.decode_jpeg(jpeg, 3), tf.float32)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.shape(image), tf.zeros([1, 0, 4]), use_image_if_no_bounding_boxes=True
        )
        image = tf.image.random_flip_left_right(tf.image.resize(tf.slice(image, start, size), [16, 16]))
        if tf.random.uniform([], maxval=2, dtype=tf.int32) == 0:
            image = tf.image.random_saturation(tf.image.random_brightness(image, 0.1), 0.5, 1.5)
        else:
            image = tf.image.random_contrast(tf.image.random_hue(image, 0.2), 0.5, 1.5)
        return image

    return towerfeed.read_tfrecords(folder).map(augment).batch(8)


def test_an_inception_augmentation_is_the_same_anywhere_and_new_each_epoch(tf, in_process, service, numbers, caplog):
    steps = streams.stream(in_process, inception(numbers(41)), epochs=2, _chunk_records=100)
    assert streams.stream(service, inception(numbers(41)), 2, epochs=2, _chunk_records=1) == steps
    assert len({row for step in steps for row in step["rows"]}) == 2 * 41
    assert not caplog.messages


@pytest.mark.slow
def test_it_is_the_same_with_three_workers_of_which_one_is_killed(tf, in_process, numbers):
    pipeline = inception(numbers(1500))
    with towerfeed.local(workers=3) as service, service.feed(pipeline, _chunk_records=40) as feed:
        steps = [streams.summary(next(feed))]
        os.kill(streams.until(lambda: [w.pid for w in service.status().workers if w.queued_chunks])[0], signal.SIGKILL)
        steps += map(streams.summary, feed)
    assert steps == streams.stream(in_process, pipeline)
    with towerfeed.local(workers=1) as service:
        assert steps == streams.stream(service, pipeline)


def test_every_op_loop_turn_branch_and_call_draws_for_itself(tf, in_process, service, numbers):
    @tf.function
    def called():
        return tf.random.normal([], dtype=tf.float64)

    called()

    def draw(_):
        turns = tf.TensorArray(tf.float64, size=3)
        for turn in tf.range(3):
            turns = turns.write(turn, called() if turn > 0 else tf.random.uniform([], dtype=tf.float64))
        singles = [
            called(),
            called(),
            tf.switch_case(tf.random.uniform([], maxval=2, dtype=tf.int32), [called, lambda: -called()]),
            tf.random.truncated_normal([], dtype=tf.float64, seed=1),
            tf.cast(tf.random.uniform([], maxval=2**52, dtype=tf.int64), tf.float64),
        ]
        draws = tf.concat([turns.stack(), tf.stack(singles)], 0)
        return tf.ensure_shape(draws, [8]), tf.random.shuffle(tf.range(20)), tf.random.categorical([[0.0] * 9], 20)

    def again(draws, *rest):
        return tf.concat([draws, [called()]], 0), *rest

    pipeline = towerfeed.read_tfrecords(numbers(17)).map(draw).map(again).batch(17)
    assert streams.stream(service, pipeline, _chunk_records=1) == streams.stream(
        in_process, pipeline, _chunk_records=99
    )
    draws, shuffled, chosen = next(in_process.feed(pipeline)).data
    assert len(set(draws.flat)) == 17 * 9
    assert (np.sort(shuffled) == np.arange(20)).all()
    assert len(np.unique(shuffled, axis=0)) == len(np.unique(chosen, axis=0)) == 17


def test_keras_layers_and_lookup_tables_travel_and_follow_the_seed(tf, in_process, service, numbers, caplog):
    noise = tf.keras.layers.GaussianNoise(1.0)
    noise(tf.zeros([2]), training=True)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([b"1", b"2"], [10, 20]), -1)
    pipeline = (
        towerfeed.read_tfrecords(numbers(17)).map(lambda r: (table[r], noise(tf.zeros([2]), training=True))).batch(17)
    )
    assert streams.stream(service, pipeline, _chunk_records=1) == streams.stream(
        in_process, pipeline, _chunk_records=99
    )
    found, drawn = next(in_process.feed(pipeline)).data
    assert found[:4].tolist() == [-1, 10, 20, -1]
    assert len(set(drawn.flat)) == 34
    assert not caplog.messages


def test_one_seed_on_two_ops_or_layers_keeps_an_image_with_its_mask(tf, in_process, numbers):
    layers = [tf.keras.layers.RandomTranslation(0.4, 0.4, seed=seed) for seed in (7, 7, 8)]

    def augment(_):
        image = tf.reshape(tf.range(64.0), [8, 8, 1])
        flipped = [tf.image.random_flip_left_right(image, seed=seed) for seed in (0, 0, 4)]
        return tuple(flipped), tuple(layer(image) for layer in layers)

    for image, mask, other in next(in_process.feed(towerfeed.read_tfrecords(numbers(41)).map(augment).batch(41))).data:
        assert (image == mask).all()
        assert (image != other).any()
        assert (image != image[0]).any()


@pytest.mark.parametrize(("stage", "op"), [("map", "RandomGamma"), ("map_rows", "RandomGamma, RandomUniform")])
def test_what_stays_stateful_draws_one_warning_that_names_it(tf, service, numbers, caplog, stage, op):
    def noisy(records):
        return tf.random.gamma(tf.shape(records), 1.0) + tf.random.uniform([])

    pipeline = getattr(towerfeed.read_tfrecords(numbers(17)), stage)(noisy).batch(4)
    assert len(streams.values(service.feed(pipeline))) == 17
    (warning,) = caplog.messages
    assert warning.startswith(f"{stage}(noisy) uses {op}, which")


@pytest.mark.parametrize("inside", ["py_function", "dataset"])
def test_a_draw_that_the_rewrite_cannot_reach_is_warned_of(tf, service, numbers, caplog, inside):
    def noisy(_):
        if inside == "dataset":
            return tf.data.Dataset.range(1).map(lambda _: tf.random.normal([])).get_single_element()
        return tf.py_function(lambda: tf.random.normal([]), [], tf.float32)

    list(service.feed(towerfeed.read_tfrecords(numbers(17)).map(noisy).batch(4)))
    (warning,) = caplog.messages
    assert warning.startswith("map(noisy) uses RandomStandardNormal, which")
