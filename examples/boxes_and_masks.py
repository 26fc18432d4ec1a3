"""Detection and segmentation: an image is flipped together with its boxes and its mask, by a function with no seed.

    python examples/boxes_and_masks.py

It draws its own pictures, feeds them for two epochs, and checks that every box and mask still lies on its object.
"""

import sys
import tempfile

import numpy as np
import tensorflow as tf

import towerfeed

SIZE, BOXES_MAX, PICTURES = 48, 3, 100
FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "mask": tf.io.FixedLenFeature([], tf.string),
    "boxes": tf.io.VarLenFeature(tf.int64),  # top, left, bottom and right of each
}


def decode_and_flip(example: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    image, mask = tf.io.decode_png(example["image"], 3), tf.io.decode_png(example["mask"], 1)
    boxes = tf.reshape(example["boxes"].values, [-1, 4])
    flipped = tf.random.uniform([]) < 0.5
    if flipped:
        image, mask = tf.image.flip_left_right(image), tf.image.flip_left_right(mask)
        top, left, bottom, right = tf.unstack(boxes, axis=1)
        boxes = tf.stack([top, SIZE - right, bottom, SIZE - left], axis=1)
    return {"image": image, "mask": mask[..., 0], "boxes": boxes, "flipped": flipped}


def fill(boxes: np.ndarray) -> np.ndarray:
    mask = np.zeros([SIZE, SIZE], np.uint8)
    for number, (top, left, bottom, right) in enumerate(boxes, 1):
        mask[top:bottom, left:right] = number
    return mask


def write_pictures(path: str) -> None:
    random = np.random.default_rng(0)
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(PICTURES):
            corners = random.integers(SIZE - 12, size=[random.integers(BOXES_MAX + 1), 2])
            boxes = np.concatenate([corners, corners + random.integers(4, 12, corners.shape)], axis=1)
            mask = fill(boxes)[..., None]
            example = tf.train.Example()
            for name, picture in (("image", mask.repeat(3, axis=2) * 80), ("mask", mask)):
                example.features.feature[name].bytes_list.value.append(tf.io.encode_png(picture).numpy())
            example.features.feature["boxes"].int64_list.value.extend(boxes.flat)
            writer.write(example.SerializeToString())


def main() -> None:
    seen = flipped = 0
    with tempfile.TemporaryDirectory() as folder, towerfeed.local(workers=0) as service:
        write_pictures(f"{folder}/pictures")
        pipeline = (
            towerfeed.read_tfrecords(folder).shuffle().parse_example(FEATURES).map(decode_and_flip).padded_batch(16)
        )
        for batch in service.feed(pipeline, epochs=2):
            for row in np.flatnonzero(batch.mask):
                one = {name: values[row] for name, values in batch.data.items()}
                expected = fill(one["boxes"][: batch.lengths["boxes"][row]])
                if (one["mask"] != expected).any() or (one["image"][..., 0] != expected * 80).any():
                    sys.exit("An image has parted from its boxes or its mask.")
                seen, flipped = seen + 1, flipped + one["flipped"]
    print(f"Boxes and masks lie on their objects in all {seen} examples, of which {flipped} were flipped.")


if __name__ == "__main__":
    main()
