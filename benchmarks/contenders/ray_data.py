"""Ray Data, on Parquet with a column for each feature: shuffled files, and a shuffle buffer on the trainer."""

import contextlib
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import python_functions
from benchmarks.contenders import CORES
from benchmarks.workloads import TOKENS, WORKLOADS, paths
from towerfeed_deploy.cluster import init_on_loopback

_EPOCHS = 64  # in one dataset, so that none starts within a trial
_OBJECT_STORE_BYTES = 4 << 30


def _images(rows: dict[str, Any]) -> dict[str, Any]:
    return {"image": np.stack(list(map(python_functions.decode_and_augment, rows["image"]))), "label": rows["label"]}


def _tokens(table: Any) -> dict[str, Any]:
    return {"tokens": table["tokens"].combine_chunks().flatten().to_numpy().reshape(-1, TOKENS)}


def _wire(rows: dict[str, Any]) -> dict[str, Any]:
    return {"row": np.stack(list(map(python_functions.give_a_row, rows["id"])))}


@contextlib.contextmanager
def batches(name: str, folder: Path) -> Iterator[Iterator[Any]]:
    workload, files = WORKLOADS[name], paths(folder, "parquet")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as scratch:
        init_on_loopback(Path(scratch), CORES, _OBJECT_STORE_BYTES)
        import ray.data  # only now, since Ray reads its settings on import

        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            order = [file for _ in range(_EPOCHS) for file in random.sample(files, len(files))]
            dataset = ray.data.read_parquet(order, override_num_blocks=len(order))
            if name == "tokens":
                dataset = dataset.map_batches(_tokens, batch_size=None, batch_format="pyarrow")
            else:
                dataset = dataset.map_batches(_images if name == "images" else _wire, batch_size=workload.batch_size)
            # Its buffer holds finished rows, so on `wire` it gets none: 16,384 of those would be 2.5 GB.
            buffer = None if name == "wire" else workload.shuffle_buffer
            yield iter(dataset.iter_batches(batch_size=workload.batch_size, local_shuffle_buffer_size=buffer))
        finally:
            ray.shutdown()
