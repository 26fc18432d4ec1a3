"""Seconds from `towerfeed.local` to the first batch of a TensorFlow pipeline or, with no folder, of what that needs."""

import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

import towerfeed
from towerfeed_deploy.cluster import init_on_loopback


def first_batch(folder: Path) -> float:
    from benchmarks.contenders.ours import pipeline  # which imports TensorFlow, as a trainer has by then

    images, began = pipeline("images", folder), time.perf_counter()
    with towerfeed.local(workers=2) as service, service.feed(images) as feed:
        next(feed)
        return time.perf_counter() - began


def ray_and_tensorflow() -> float:
    """Ray starts without its dashboard and monitor, as it does for towerfeed."""
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        init_on_loopback(Path(scratch), 2, 80 << 20)
        importlib.import_module("tensorflow")
        seconds = time.perf_counter() - began
        sys.modules["ray"].shutdown()
    return seconds


if __name__ == "__main__":
    print(json.dumps({"seconds": first_batch(Path(sys.argv[1])) if sys.argv[1:] else ray_and_tensorflow()}))
