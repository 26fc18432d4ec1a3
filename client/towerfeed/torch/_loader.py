"""The `Loader`, which stands where a DataLoader stood."""

import functools
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from towerfeed._arguments import whole_number
from towerfeed._batch import Batch
from towerfeed._feed.progress import SourceProgress, progress_at
from towerfeed._feed.stats import FeedStats
from towerfeed._pipeline.pipeline import Pipeline
from towerfeed._service.service import Service
from towerfeed.torch import _accelerate, _lightning
from towerfeed.torch._batches import Converter
from towerfeed.torch._callers import Caller, find_trainer_callback
from towerfeed.torch._cursor import Cursor
from towerfeed.torch._misuse import cannot_leave_process, refuse_stacking, refuse_wrappers
from towerfeed.torch._place import Place, Share
from towerfeed_protos.errors import StateError, UsageError

_MODEL_PARALLEL_DIMS = {"tp", "pp", "cp", "sp", "tensor_parallel", "pipeline_parallel", "context_parallel"}
_DATALOADER_ONLY = {
    "dataset": "Use loader.examples_per_epoch for len(loader.dataset), and load_state_dict to skip batches.",
    "sampler": "Call loader.set_epoch, or leave the call out: each iteration goes on to the next epoch by itself.",
    "batch_size": "The pipeline's batch(n) sets the size of a whole step, and loader.rows counts this rank's part.",
}


class Loader(torch.utils.data.IterableDataset[Any]):
    """Yields this rank's part of each batch, as dicts and tuples of tensors, with lists of `str` for text.

    Each iteration gives the rest of the current epoch. The loader joins its job when the first batch is asked for, so
    it may be made before the process group starts. It works in a plain loop, with Accelerate and with Lightning.

    A step's examples may not divide evenly over the ranks. Multiply a mean loss by `weight` to make it exact.

    Args:
        service: What `towerfeed.connect` or `towerfeed.local` returned.
        pipeline: A pipeline that ends in `batch` or `padded_batch`. Its batch size counts the examples of all ranks.
        device: The device to put the tensors on.
        collate_fn: If given, it gets this rank's examples as a list, and the loader yields what it returns.
        rewind: If True, every iteration gives the whole first epoch, as evaluation needs.
        mesh: The data-parallel part of a `DeviceMesh`, such as `mesh["dp"]`. It sets `data_rank` and `data_size`.
        **feed_options: Options of `Service.feed`, such as `job` and `seed`. By default `epochs` has no limit.
    """

    def __init__(
        self,
        service: Service,
        pipeline: Pipeline,
        *,
        device: torch.device | str | int = "cpu",
        collate_fn: Callable[[list[Any]], Any] | None = None,
        rewind: bool = False,
        mesh: Any = None,
        **feed_options: Any,
    ) -> None:
        options = {name: value for name, value in feed_options.items() if value is not None}
        if options.get("towers", 1) != 1:
            raise UsageError("A Loader feeds one device. Start a process for each device, and leave towers= out.")
        if mesh is not None:
            if {"data_rank", "data_size"} & {*options}:
                raise UsageError("Pass either mesh=, or data_rank= and data_size=.")
            options["data_rank"], options["data_size"] = _place_in(mesh)
        options["epochs"] = 1 if rewind else options.get("epochs")
        resume = options.pop("resume", None)
        self._converter = Converter(device, collate_fn)
        self._cursor = Cursor(service, pipeline, options, self._converter.start)
        self._place = Place(self._cursor, rewind)
        self._caller = Caller()  # of the latest iteration
        if resume is not None:
            self.load_state_dict({"state": resume})

    def __iter__(self) -> Iterator[Any]:
        refuse_wrappers(self)
        refuse_stacking(self)
        return self._iterate(None)

    def __len__(self) -> int:
        """Returns the number of steps in a whole epoch. Raises TypeError if that cannot be known."""
        if (plan := self._cursor.plan()) is None:
            raise TypeError("The number of steps in an epoch depends on the records, or has no end.")
        return plan.steps_per_epoch

    def __bool__(self) -> bool:
        return True

    @property
    def examples_per_epoch(self) -> int | None:
        """The number of examples in an epoch, over all ranks, or None if the loader has no `len`."""
        return plan.examples_per_epoch if (plan := self._cursor.plan()) else None

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next iteration gives. A resumed loop can start from it."""
        state = self._place.state
        return state["epoch"] if state and not self._place.rewinds else 0

    @property
    def batch(self) -> Batch:
        """The `Batch` that the model was given last, without its padding rows."""
        return self._last().batch

    @property
    def rows(self) -> int:
        """The number of real examples in this rank's part of the last batch. It is 0 if the one row is padding."""
        return self._last().rows

    @property
    def weight(self) -> float:
        """The factor for this rank's mean loss that makes DDP's average the mean over the last step's examples."""
        return self._last().weight

    @property
    def progress(self) -> dict[str, SourceProgress]:
        """What each named source of a mix has given, up to the last batch that the model was given."""
        return progress_at(self._place.state, self._cursor.spec)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration give epoch number `epoch`. Every rank must call this with the same number.

        Just after `load_state_dict`, the epoch that the state was saved in goes on from that state. The call does
        nothing with `rewind=True`, or if the pipeline repeats for ever.
        """
        self._place.set_epoch(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, str]:
        """Returns what resumes after the last batch that the model was given. It is the same on every rank.

        Its one key is "state". The value is the feed's state as JSON, or "" at the start of the run.
        """
        state = self._place.trained_state
        return {"state": json.dumps(state) if state else ""}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Moves the loader to where `state_dict` was taken. Every rank must load it. It may also be a feed's state."""
        state = state_dict.get("state", state_dict) if isinstance(state_dict, Mapping) else state_dict
        if state is None or (isinstance(state, Mapping) and "format" not in state):
            raise StateError(f"This is not a Loader's state: {state_dict!r:.200}. Pass what state_dict() returned.")
        self._place.load(None if state == "" else state)

    def stats(self) -> FeedStats:
        """Returns how much this rank has taken so far, and how long it has waited for each cause."""
        if not self._cursor.feed:
            raise UsageError("The loader has no statistics before its first batch.")
        return self._cursor.feed.stats()

    def close(self) -> None:
        """Leaves the job. A loader that is dropped, or whose service is closed, leaves it too."""
        self._cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A Loader has no {name!r}. {_DATALOADER_ONLY.get(name, '')}".rstrip())

    def __reduce__(self) -> str:
        raise cannot_leave_process(self)

    def _iterate(self, caller: Caller | None) -> Iterator[Any]:
        """Runs one iteration for `caller`, or else for the one that asks for the first batch."""
        place = self._place
        place.start_iteration()
        if place.has_finished_epoch:
            place.has_finished_epoch = False
            return
        caller = caller or _lightning.find(self) or find_trainer_callback(self) or _accelerate.find() or Caller()
        self._caller = caller
        place.unreached = caller.unreached
        caller.begin(place)
        has_padding, batch = False, None
        try:
            info = self._cursor.join()
            caller.check_split(info.data_size)
            bounds = functools.cache(functools.partial(info.split.bounds, data_rank=info.data_rank))
            while batch is None or not batch.last_in_epoch or caller.counts_steps:
                if self._caller is not caller:
                    raise UsageError("A newer iteration has taken this loader over. Make a Loader for each loop.")
                is_first, batch = batch is None, place.read()
                if batch is None:
                    if is_first:
                        warnings.warn("The loader has no epoch left. Pass a larger epochs=, or none.", stacklevel=2)
                    return
                start, stop = bounds(batch.count)
                share = Share(batch, stop - start, (stop - start) * info.data_size / batch.count)
                has_padding |= start == stop
                caller.receive(share)
                place.hand_over(share, caller.is_trained)
                yield self._converter.value(batch)
        finally:
            caller.end()
            if has_padding and not self._place.rows_are_heeded:
                warnings.warn(
                    f"Rank {info.rank} had no example in a step, so it got one row of padding, which was counted as an "
                    "example. Multiply the loss by loader.weight, and score only the first loader.rows rows.",
                    stacklevel=2,
                )

    def _last(self) -> Share:
        if not (share := self._place.reached):
            raise UsageError("The loader has not yielded a batch yet.")
        self._place.rows_are_heeded = True
        return share


def _place_in(mesh: Any) -> tuple[int, int]:
    """Returns this rank's number within a `DeviceMesh`, and the mesh's size."""
    if not hasattr(mesh, "get_coordinate") or (coordinate := mesh.get_coordinate()) is None:
        raise UsageError(f'mesh must be a DeviceMesh that holds this rank, such as mesh["dp"], not {mesh!r}.')
    if dims := sorted(_MODEL_PARALLEL_DIMS & {*(mesh.mesh_dim_names or ())}):
        raise UsageError(
            f"The mesh has the dimension {dims[0]!r}, along which ranks need the same rows. Pass only its "
            'data-parallel dimensions, such as mesh["dp"].'
        )
    return int(np.ravel_multi_index(coordinate, mesh.shape)), math.prod(mesh.shape)
