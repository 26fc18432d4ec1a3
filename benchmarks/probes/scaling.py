"""Examples a second from some number of workers, on a transform that sleeps and so needs no core of its own."""

import json
import sys
import time
from pathlib import Path

import towerfeed
from benchmarks.trial import take

_BATCH_SIZE = 16
_WARM_UP_S = 3


def _sleep(record: bytes) -> int:
    time.sleep(0.01)
    return len(record)


def measure(folder: Path, workers: int, seconds: float) -> dict[str, float]:
    pipeline = towerfeed.read_tfrecords(folder / "tfrecord").shuffle().map(_sleep, numpy=True).batch(_BATCH_SIZE)
    with towerfeed.local(workers=workers) as service, service.feed(pipeline, epochs=None) as feed:
        next(feed)
        take(feed, _WARM_UP_S)
        steps, elapsed_s = take(feed, seconds)
    return {"rate": steps * _BATCH_SIZE / elapsed_s}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))))
