"""The part of its time that a trainer with steps of 20 ms spends getting batches, across several epochs' ends."""

import json
import sys
import time
from pathlib import Path

import towerfeed
from benchmarks.contenders import CORES
from benchmarks.graph_functions import decode_and_augment

_STEP_S = 0.02
_IMAGES_PER_CORE = 8  # in a step, which leaves the workers over a third of their time to spare
_EPOCHS = 4


def measure(folder: Path) -> dict[str, float]:
    source = towerfeed.read_tfrecords(folder / "tfrecord").shuffle()
    pipeline = source.map(decode_and_augment).batch(_IMAGES_PER_CORE * CORES)
    with towerfeed.local(workers=CORES) as service, service.feed(pipeline, epochs=1 + _EPOCHS) as feed:
        for _ in feed.epoch():  # in which the workers start
            time.sleep(_STEP_S)
        began, model_s = time.perf_counter(), 0.0
        for _ in range(_EPOCHS):
            for _ in feed.epoch():
                step_began = time.perf_counter()
                time.sleep(_STEP_S)
                model_s += time.perf_counter() - step_began
        return {"waiting": 1 - model_s / (time.perf_counter() - began)}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
