"""Grain, on ArrayRecord files of one record a group, which is what it asks for to shuffle globally."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
from absl import flags

from benchmarks.contenders import CORES
from benchmarks.python_functions import FUNCTIONS
from benchmarks.workloads import WORKLOADS, paths


@contextlib.contextmanager
def batches(name: str, folder: Path, processes: int) -> Iterator[Iterator[Any]]:
    flags.FLAGS.mark_as_parsed()
    source = grain.sources.ArrayRecordDataSource(paths(folder, "arrayrecord"))
    examples = grain.MapDataset.source(source).shuffle(seed=0).repeat().map(FUNCTIONS[name])
    # Its default of 16 threads is for remote files. These are in memory, where threads only contend for the GIL.
    reading = grain.ReadOptions(0, 0) if processes else grain.ReadOptions(CORES)
    dataset = examples.to_iter_dataset(reading).batch(WORKLOADS[name].batch_size, drop_remainder=True)
    yield iter(dataset.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=2)))
