"""`towerfeed.keras` under MultiWorkerMirroredStrategy: `python -m tests.system.keras_on_hosts TABLE CHECKPOINTS`."""

import sys

import keras
import numpy as np
import tensorflow as tf

import towerfeed


def parse(line):
    row = np.array(line.split(b","), np.float32)
    return row[:3], row[3:]


with tf.distribute.MultiWorkerMirroredStrategy().scope():
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
rows = towerfeed.read_lines(sys.argv[1], skip_header_lines=1).map(parse, numpy=True)
with towerfeed.connect() as service:
    training, testing = service.feed(rows.shuffle().batch(32), job="a", epochs=3), service.feed(rows.batch(32), job="b")
    history = towerfeed.keras.fit(model, training, validation=testing, checkpoint_dir=sys.argv[2], verbose=0)
print(f"Weights: {model.get_weights()[0][:, 0].tolist()}\nError: {history.history['val_mae'][-1]}")
