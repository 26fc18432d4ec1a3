"""A Keras run that kills itself: `python -m tests.client.keras_run SHARDS CHECKPOINTS STEP`."""

import os
import signal
import sys

import keras
import numpy as np

import towerfeed


def examples(folder):
    def example(record):
        features = np.random.default_rng(int(record)).normal(size=4).astype(np.float32)
        return features, int(features[:3].argmax())

    return towerfeed.read_tfrecords(folder).map(example, numpy=True)


def classifier(*middle, optimizer=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(8), *middle, keras.layers.Dense(3, activation="softmax")])
    model.compile(optimizer or keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def train(service, folder, checkpoints=None, callbacks=()):
    model = classifier(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1))
    with service.feed(examples(folder).shuffle().batch(6), epochs=3) as feed:
        steps = 3 if checkpoints else None
        towerfeed.keras.fit(model, feed, callbacks=callbacks, checkpoint_dir=checkpoints, checkpoint_steps=steps)
    return model


if __name__ == "__main__":
    steps = iter(range(int(sys.argv[3])))
    kill = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda index, logs: next(steps, None) is None and os.kill(os.getpid(), signal.SIGKILL)
    )
    train(towerfeed.connect(), sys.argv[1], sys.argv[2], [kill])
