"""The benchmark's datasets, and the functions that every contender runs on them."""

import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SHARDS = 8
CROP = 224
_JPEG_SIZE = (500, 375)
_JPEG_BYTES = 110_000
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry")


@dataclass(frozen=True)
class Workload:
    batch_size: int
    records: int
    make: Callable[[Path | None], Iterator[bytes]]  # endless
    vectorised: bool  # whether `function` takes many records at once
    function: Callable[[], Callable[[Any], Any]]


def write_shards(workload: Workload, folder: Path, jpegs: Path | None) -> None:
    import tensorflow as tf

    folder.mkdir(parents=True)
    records = workload.make(jpegs)
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(str(folder / f"train-{shard:05}-of-{SHARDS:05}")) as writer:
            for record in itertools.islice(records, workload.records // SHARDS):
                writer.write(record)


def _example(**features: bytes | list[int]) -> bytes:
    import tensorflow as tf

    example = tf.train.Example()
    for name, value in features.items():
        if isinstance(value, bytes):
            example.features.feature[name].bytes_list.value.append(value)
        else:
            example.features.feature[name].int64_list.value.extend(value)
    return bytes(example.SerializeToString())


def _photographs() -> Iterator[bytes]:
    """Random cuts of scikit-image's photographs, each at the quality that comes nearest to ImageNet's mean size."""
    import skimage.data
    from PIL import Image

    random = np.random.default_rng(0)
    for pixels in itertools.cycle([getattr(skimage.data, name)() for name in _PHOTOGRAPHS]):
        height, width = pixels.shape[:2]
        across = int(min(width, height * 4 / 3) * random.uniform(0.85, 1))
        left, top = random.integers(width - across + 1), random.integers(height - across * 3 // 4 + 1)
        image = Image.fromarray(pixels).crop((left, top, left + across, top + across * 3 // 4)).resize(_JPEG_SIZE)
        encodings = []
        for quality in range(95, 101):
            image.save(encoded := io.BytesIO(), "JPEG", quality=quality)
            encodings.append(encoded.getvalue())
        yield min(encodings, key=lambda jpeg: abs(len(jpeg) - _JPEG_BYTES))


def _image_records(folder: Path | None) -> Iterator[bytes]:
    if folder:
        paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if not paths:
            raise SystemExit(f"{folder} holds no .jpg or .jpeg file.")
        jpegs = (path.read_bytes() for path in itertools.cycle(paths))
    else:
        jpegs = _photographs()
    return (_example(image=jpeg, label=[number % 1000]) for number, jpeg in enumerate(jpegs))


def _image_function() -> Callable[[Any], Any]:
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def decode_and_augment(record: Any, seed: Any = None) -> Any:
        example = tf.io.parse_single_example(record, features)
        shape = tf.io.extract_jpeg_shape(example["image"])[:2]
        size = tf.minimum(shape, CROP)
        draws = tf.random.uniform([3]) if seed is None else tf.random.stateless_uniform([3], seed)
        corner = tf.cast(draws[:2] * tf.cast(shape - size + 1, tf.float32), tf.int32)
        image = tf.io.decode_and_crop_jpeg(example["image"], tf.concat([corner, size], 0), channels=3)
        image = tf.pad(image, [[0, CROP - size[0]], [0, CROP - size[1]], [0, 0]])
        image = tf.cond(draws[2] < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
        return tf.ensure_shape(image, [CROP, CROP, 3]), example["label"]

    return decode_and_augment


def _token_records(_: Path | None) -> Iterator[bytes]:
    random = np.random.default_rng(0)
    while True:
        yield _example(tokens=random.integers(32_000, size=128).tolist())


def _token_function() -> Callable[[Any], Any]:
    import tensorflow as tf

    return lambda records: tf.io.parse_example(records, {"tokens": tf.io.FixedLenFeature([128], tf.int64)})


def _wire_records(_: Path | None) -> Iterator[bytes]:
    return (b"%d" % number for number in itertools.count())


def _wire_function() -> Callable[[Any], Any]:
    import tensorflow as tf

    row = np.random.default_rng(0).integers(256, size=(CROP, CROP, 3), dtype=np.uint8)
    return lambda record: tf.constant(row)


WORKLOADS = {
    "images": Workload(64, 2048, _image_records, False, _image_function),
    "tokens": Workload(512, 409_600, _token_records, True, _token_function),
    "wire": Workload(64, 65_536, _wire_records, False, _wire_function),
}
