import json
import signal

import numpy as np
import pytest

import towerfeed
from tests import processes

DEVICES = ["/CPU:0", "/CPU:1", "/CPU:2"]


@pytest.fixture
def run(tf):
    from tests.client import keras_run

    return keras_run


def arrays(service, pipeline, **options):
    return [tuple(part[batch.mask] for part in batch.data) for batch in service.feed(pipeline, **options)]


def assert_same_weights(model, other):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("replicas", [1, 3])
def test_fit_takes_every_step_and_padding_weighs_nothing(tf, run, in_process, numbers, replicas):
    pipeline = run.examples(numbers(41)).shuffle().batch(39 if replicas > 1 else 12)  # two rows for three replicas
    plain = run.classifier(optimizer="sgd")
    plain.build([None, 4])
    with (tf.distribute.MirroredStrategy(DEVICES) if replicas > 1 else tf.distribute.get_strategy()).scope():
        model = run.classifier(optimizer="sgd")
        model.build([None, 4])
    model.set_weights(plain.get_weights())
    steps = arrays(in_process, pipeline, epochs=3)
    for x, y in steps:
        plain.train_on_batch(x, y)
    history = towerfeed.keras.fit(model, in_process.feed(pipeline, epochs=3, towers=replicas), verbose=0)
    assert int(model.optimizer.iterations.numpy()) == len(steps)
    assert history.epoch == [0, 1, 2]
    assert_same_weights(model, plain)


def test_a_run_that_is_killed_in_mid_epoch_resumes_to_the_same_weights(tf, run, service, numbers, tmp_path):
    env = {"TOWERFEED_ADDRESS": service.address, "TOWERFEED_TOKEN": service.token}
    with processes.python("-m", "tests.client.keras_run", numbers(41), tmp_path, 10, env=env) as child:
        child.stdout.read()
        assert child.wait() == -signal.SIGKILL
    (saved,) = tmp_path.iterdir()
    assert json.loads((saved / "feed.json").read_text())["step"] == 9  # of 7 an epoch
    seen = []
    note = tf.keras.callbacks.LambdaCallback(on_train_batch_end=lambda index, logs: seen.append(index))
    resumed = run.train(service, numbers(41), tmp_path, [note])
    assert seen == [*range(2, 7), *range(7)]
    assert_same_weights(resumed, run.train(service, numbers(41)))


@pytest.mark.parametrize("replicas", [1, 3])
def test_evaluate_counts_each_of_1001_examples_once_every_time(tf, run, in_process, numbers, replicas):
    ((x, y),) = arrays(in_process, run.examples(numbers(1001)).batch(1001))
    with (tf.distribute.MirroredStrategy(DEVICES) if replicas > 1 else tf.distribute.get_strategy()).scope():
        model = run.classifier()
    feed = in_process.feed(run.examples(numbers(1001)).batch(333), towers=replicas)
    results = [towerfeed.keras.evaluate(model, feed) for _ in range(3)]
    chances = model(x).numpy()
    expected = {"accuracy": (chances.argmax(1) == y).mean(), "loss": -np.log(chances[np.arange(1001), y]).mean()}
    assert results == [pytest.approx(expected, abs=1e-6)] * 3


def test_callbacks_can_evaluate_and_stop_and_know_the_state(tf, run, in_process, numbers):
    def train(*callbacks):
        model, feed = run.classifier(), in_process.feed(run.examples(numbers(41)).batch(6), epochs=None)
        stop = tf.keras.callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)
        listeners = [stop, *(make(model, feed) for make in callbacks)]
        return towerfeed.keras.fit(model, feed, validation=testing, callbacks=listeners, verbose=2).history

    def evaluating(model, feed):
        def evaluate(index, logs):
            seen[feed.state["step"]] = towerfeed.keras.evaluate(model, testing, verbose=0)["loss"]

        return tf.keras.callbacks.LambdaCallback(on_train_batch_end=evaluate)

    testing, seen = in_process.feed(run.examples(numbers(17)).batch(6)), {}
    history = train(evaluating)
    assert history == train()
    assert list(seen) == list(range(1, 15))
    assert [seen[7], seen[14]] == history["val_loss"]


def test_mistakes_say_what_to_do(tf, run, in_process, numbers):
    pipeline = run.examples(numbers(17))
    with pytest.raises(towerfeed.UsageError, match=r"model\.compile"):
        towerfeed.keras.fit(tf.keras.Sequential(), in_process.feed(pipeline.batch(6)))
    with pytest.raises(towerfeed.UsageError, match="a tower for each"):
        towerfeed.keras.fit(run.classifier(), in_process.feed(pipeline.batch(6), towers=2))
    with pytest.raises(towerfeed.UsageError, match="repeats for ever"):
        towerfeed.keras.evaluate(run.classifier(), in_process.feed(pipeline.repeat().batch(6)))
    with pytest.raises(towerfeed.UsageError, match="checkpoint_dir="):
        backup = tf.keras.callbacks.BackupAndRestore("unused")
        towerfeed.keras.fit(run.classifier(), in_process.feed(pipeline.batch(6)), callbacks=[backup])


def test_evaluating_on_the_training_feed_leaves_its_place_alone(tf, run, in_process, numbers):
    model, feed = run.classifier(), in_process.feed(run.examples(numbers(17)).batch(6), epochs=3)
    towerfeed.keras.evaluate(model, feed, verbose=0)
    assert towerfeed.keras.fit(model, feed, validation=feed, verbose=0).epoch == [0, 1, 2]
    assert int(model.optimizer.iterations.numpy()) == 9
    with pytest.warns(UserWarning, match="no step left"):
        towerfeed.keras.fit(model, feed, verbose=0)


def test_a_replica_with_no_row_does_not_spoil_a_loss_that_is_a_mean(tf, run, in_process, numbers):
    class Penalty(tf.keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**2))
            return x

    with tf.distribute.MirroredStrategy(DEVICES).scope():
        model = run.classifier(Penalty())
    feed = in_process.feed(run.examples(numbers(17)).batch(15), towers=3)
    loss = towerfeed.keras.evaluate(model, feed, verbose=0)["loss"]
    ((x, y),) = arrays(in_process, run.examples(numbers(17)).batch(17))
    chosen = model(x).numpy()[np.arange(17), y]
    assert loss == pytest.approx(-np.log(chosen).mean() + np.square(model.layers[0](x)).mean(), abs=1e-5)
