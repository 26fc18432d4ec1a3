"""Costs that should grow slowly: with the sources of a mix, the passes of a repeat, records, shards, and a block."""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import towerfeed
from benchmarks.trial import take
from towerfeed_protos.limits import BLOCK_EXAMPLES_MAX
from towerfeed_workers.processes.link import NAME
from towerfeed_workers.sources.formats.tfrecord import framed

_BATCH_SIZE = 256
_RECORDS = 10_000  # in each source of a mix


def _write(folder: Path, shards: int, records: int) -> towerfeed.Pipeline:
    folder.mkdir()
    for shard in range(shards):
        (folder / f"{shard:06}").write_bytes(framed(b"%8d" % shard) * records)
    return towerfeed.read_tfrecords(folder).shuffle()


def _rate(service: towerfeed.Service, pipeline: towerfeed.Pipeline, seconds: float) -> float:
    with service.feed(pipeline.batch(_BATCH_SIZE), epochs=None) as feed:
        next(feed)
        take(feed, seconds / 2)
        steps, elapsed_s = take(feed, seconds)
    return steps * _BATCH_SIZE / elapsed_s


def mixes(service: towerfeed.Service, folder: Path, seconds: float) -> dict[str, float]:
    sources = [_write(folder / str(number), 1, _RECORDS).map(int, numpy=True) for number in range(256)]
    # A wide mix has chunks of over a second, and they take several seconds to grow to that.
    many, two = (_rate(service, towerfeed.mix(sources[:count]), 4 * seconds) for count in (256, 2))
    return {"ratio": many / two, "small": two, "large": many}


def passes(service: towerfeed.Service, folder: Path, seconds: float) -> dict[str, float]:
    sources = (_write(folder / str(records), 1, records).map(int, numpy=True) for records in (10, _RECORDS))
    few, many = (_rate(service, source.repeat(), seconds) for source in sources)
    return {"ratio": few / many, "small": few, "large": many}


def _start(service: towerfeed.Service, source: towerfeed.Pipeline) -> tuple[float, float]:
    """Returns the seconds to the first batch, and the bytes that job processes have gained 200 steps later."""
    began = time.perf_counter()
    with service.feed(source.batch(_BATCH_SIZE), epochs=None) as feed:
        next(feed)
        seconds = time.perf_counter() - began
        take(feed, 0, 200)
        jobs = [one for one in psutil.Process().children(True) if one.name() == NAME]
        # A page that several of them share counts once. The shards' own pages are the page cache's.
        maps = [mapped for job in jobs for mapped in job.memory_maps()]
        return seconds, sum(one.pss for one in maps if not one.path.startswith("/") or one.path.endswith(".index"))


def records(service: towerfeed.Service, folder: Path, _: float) -> dict[str, float]:
    sizes = (2_000_000, 20_000_000)
    (small_s, small), (large_s, large) = (_start(service, _write(folder / str(n), 100, n // 100)) for n in sizes)
    each = (large - small) / (sizes[1] - sizes[0])
    return {"ratio": large_s / small_s, "small": small_s, "large": large_s, "bytes_a_record": each}


def shards(service: towerfeed.Service, folder: Path, _: float) -> dict[str, float]:
    small_s, large_s = (_start(service, _write(folder / str(count), count, 10))[0] for count in (10_000, 100_000))
    return {"ratio": large_s / small_s, "small": small_s, "large": large_s}


def block(service: towerfeed.Service, _: Path, __: float) -> dict[str, float]:
    """The longest time that the coordinator takes to answer, while it serves blocks of the largest size."""
    pipeline = towerfeed.range(3 * BLOCK_EXAMPLES_MAX).shuffle_examples(BLOCK_EXAMPLES_MAX).batch(16_384)
    (reader := threading.Thread(target=lambda: sum(1 for _ in service.feed(pipeline)))).start()
    times = [time.perf_counter()]
    while reader.is_alive():
        service.status()
        times.append(time.perf_counter())
    return {"pause_ms": 1000 * float(np.diff(times).max())}


CASES = {case.__name__: case for case in (mixes, passes, records, shards, block)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, towerfeed.local(workers=2) as local:
        _rate(local, towerfeed.range(_BATCH_SIZE), 0)  # the workers have started
        print(json.dumps(CASES[sys.argv[1]](local, Path(scratch), float(sys.argv[2]))))
