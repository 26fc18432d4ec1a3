"""Sets up each contender on a workload. Every one shuffles, runs without end, and has its best settings."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.workloads import SHARDS, WORKLOADS

CORES = len(os.sched_getaffinity(0))
_SHUFFLE_BUFFER = {"images": 1024, "tokens": 16_384, "wire": 16_384}


@contextlib.contextmanager
def _towerfeed(name: str, folder: Path, workers: int) -> Iterator[Iterator[Any]]:
    import towerfeed

    workload = WORKLOADS[name]
    source = towerfeed.read_tfrecords(folder).shuffle()
    stage = source.map_rows if workload.vectorised else source.random_map if name == "images" else source.map
    pipeline = stage(workload.function()).batch(workload.batch_size, drop_remainder=True)
    with towerfeed.local(workers=workers) as service, service.feed(pipeline, epochs=None) as feed:
        yield feed


def _dataset(name: str, folder: Path, parallel: bool) -> Any:
    import tensorflow as tf

    workload = WORKLOADS[name]
    calls = tf.data.AUTOTUNE if parallel else None
    files = tf.data.Dataset.from_tensor_slices(sorted(map(str, folder.iterdir()))).shuffle(SHARDS).repeat()
    records = files.interleave(
        lambda path: tf.data.TFRecordDataset(path, buffer_size=1 << 20), cycle_length=4, block_length=16
    ).shuffle(_SHUFFLE_BUFFER[name])
    if workload.vectorised:
        dataset = records.batch(workload.batch_size, drop_remainder=True).map(workload.function(), calls)
    else:
        dataset = records.map(workload.function(), calls).batch(workload.batch_size, drop_remainder=True)
    options = tf.data.Options()
    options.deterministic = False
    options.experimental_optimization.map_parallelization = parallel
    return dataset.prefetch(tf.data.AUTOTUNE).with_options(options)


@contextlib.contextmanager
def _tf_data(name: str, folder: Path, parallel: bool) -> Iterator[Iterator[Any]]:
    yield iter(_dataset(name, folder, parallel))


@contextlib.contextmanager
def _tf_data_service(name: str, folder: Path, workers: int, parallel: bool) -> Iterator[Iterator[Any]]:
    import tensorflow as tf

    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    command = [sys.executable, "-m", "benchmarks.tf_data_worker", dispatcher.target.partition("://")[2]]
    with contextlib.ExitStack() as stack:
        for _ in range(workers):
            worker = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(worker.kill)
            assert worker.stdout
            worker.stdout.readline()
        # Without sharding each worker shuffles all the files by itself: the service's fastest mode.
        distribute = service.distribute(service.ShardingPolicy.OFF, dispatcher.target, compression=None)
        yield iter(_dataset(name, folder, parallel).apply(distribute).prefetch(tf.data.AUTOTUNE))


# For each contender, its settings by name. A short trial picks a peer's best; towerfeed has only its default.
CONTENDERS: dict[str, dict[str, Callable[[str, Path], contextlib.AbstractContextManager[Iterator[Any]]]]] = {
    "towerfeed": {f"{CORES} workers": lambda name, folder: _towerfeed(name, folder, CORES)},
    "tf.data": {
        "parallel map": lambda name, folder: _tf_data(name, folder, parallel=True),
        "serial map": lambda name, folder: _tf_data(name, folder, parallel=False),
    },
    "tf.data service": {
        "1 worker, parallel map": lambda name, folder: _tf_data_service(name, folder, 1, parallel=True),
        f"{CORES} workers, parallel map": lambda name, folder: _tf_data_service(name, folder, CORES, parallel=True),
        f"{CORES} workers, serial map": lambda name, folder: _tf_data_service(name, folder, CORES, parallel=False),
    },
}
