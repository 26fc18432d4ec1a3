"""One of the demo's two trainers. It prints a line of JSON for each step."""

import json
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import tensorflow as tf

import towerfeed
from towerfeed._demo import images
from towerfeed._demo.run import BATCH_SIZE, EPOCHS, RANKS, TOWERS
from towerfeed.tensorflow import Towers


def train(folder: Path, rank: int, peer: Connection) -> None:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * TOWERS)
    devices = [f"/CPU:{tower}" for tower in range(TOWERS)]
    tf.keras.utils.set_random_seed(0)  # both ranks start from the same weights
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input([images.CROP, images.CROP, 3]),
            layers.Rescaling(1 / 64, offset=-2),
            layers.Conv2D(16, 5, strides=2, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(images.CLASSES),
        ]
    )
    optimizer = tf.keras.optimizers.Adam(0.01)

    def gradients(batches: list[towerfeed.Batch]) -> Any:
        with tf.GradientTape() as tape:
            total = 0.0
            for device, batch in zip(devices, batches, strict=True):
                with tf.device(device):
                    logits = model(tf.cast(batch.data["image"], tf.float32))
                    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch.data["label"], logits)
                    total += tf.reduce_sum(losses * tf.cast(batch.mask, tf.float32)) / tf.cast(batch.count, tf.float32)
        return [total, *tape.gradient(total, model.trainable_variables)]

    compute, apply = tf.function(gradients, autograph=False), tf.function(optimizer.apply)
    optimizer.build(model.trainable_variables)
    pipeline = images.pipeline(folder, BATCH_SIZE)
    with towerfeed.connect() as service:
        feed = service.feed(pipeline, job="demo", epochs=EPOCHS, rank=rank, world_size=RANKS, towers=TOWERS)
        with Towers(feed, devices) as towers:
            for batches in towers:
                loss, *summed = _all_reduce([tensor.numpy() for tensor in compute(batches)], rank, peer)
                apply(summed)
                ids = [id for batch in batches for id in batch.data["id"].numpy()[batch.mask.numpy()].tolist()]
                print(json.dumps({"epoch": batches[0].epoch, "loss": float(loss), "ids": ids}), flush=True)


def _all_reduce(own: list[Any], rank: int, peer: Connection) -> list[Any]:
    if rank == 0:
        peer.send(own)
        return list(peer.recv())
    summed = [theirs + ours for theirs, ours in zip(peer.recv(), own, strict=True)]
    peer.send(summed)
    return summed


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), Connection(int(sys.argv[3])))
