"""What the contenders that run plain Python do to a record. OpenCV is faster at it than Pillow."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from benchmarks.workloads import CROP, constant_row

cv2.setNumThreads(0)  # the contenders keep every core busy themselves
_row = functools.cache(constant_row)


def decode_and_augment(jpeg: bytes) -> np.ndarray:
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    for _ in range(10):
        area, ratio = random.uniform(0.08, 1) * image.size / 3, (4 / 3) ** random.uniform(-1, 1)
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if height <= image.shape[0] and width <= image.shape[1]:
            top, left = random.randint(0, image.shape[0] - height), random.randint(0, image.shape[1] - width)
            image = image[top : top + height, left : left + width]
            break
    image = cv2.resize(image, (CROP, CROP))
    return cv2.flip(image, 1) if random.random() < 0.5 else image


def give_a_row(record: object) -> np.ndarray:
    return _row()


@functools.cache
def _example_class() -> Any:
    from tensorflow.core.example.example_pb2 import Example

    return Example


def _image(record: bytes) -> tuple[np.ndarray, int]:
    features = _example_class().FromString(record).features.feature
    return decode_and_augment(features["image"].bytes_list.value[0]), features["label"].int64_list.value[0]


def _tokens(record: bytes) -> np.ndarray:
    return np.array(_example_class().FromString(record).features.feature["tokens"].int64_list.value)


FUNCTIONS: dict[str, Callable[[bytes], Any]] = {"images": _image, "tokens": _tokens, "wire": give_a_row}
