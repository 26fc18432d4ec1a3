"""Keeps a loader's place in the stream, and opens, moves or reopens the feed to match it."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from towerfeed import _state
from towerfeed._batch import Batch
from towerfeed._feed.device_prefetch import DevicePrefetch, StartCopy
from towerfeed._feed.feed import Feed, plan_of, require_feed
from towerfeed._feed.reader import FeedInfo
from towerfeed._pipeline.message import require_batched
from towerfeed._pipeline.pipeline import Pipeline
from towerfeed._service import launchers
from towerfeed._service.local import is_unshared
from towerfeed._service.service import Service
from towerfeed_protos.errors import UsageError
from towerfeed_protos.pipeline import epochs
from towerfeed_protos.v1.coordinator_pb2 import Plan

_log = logging.getLogger("towerfeed")
# In a larger job the ranks ask for the length together, since a job for each could fill the service.
_RANKS_THAT_ASK_ALONE_MAX = 32

State = dict[str, Any] | None


class Cursor:
    """A place in one pipeline's stream, from which batches can be read.

    Moving it costs nothing, and involves no other rank, until the next batch is read.

    Attributes:
        state: The place, as the state that resumes there.
        feed: The feed, once a batch has been read.
    """

    def __init__(self, service: Service, pipeline: Pipeline, options: Mapping[str, Any], start_copy: StartCopy) -> None:
        if not isinstance(service, Service):
            raise UsageError(f"Loader takes what towerfeed.connect() gives and then a pipeline, not {type(service)}.")
        if unknown := sorted({*options} - {*inspect.signature(service.feed).parameters}):
            raise UsageError(
                f"Loader takes no {unknown[0]}=. The pipeline sets the batch size and the order, with .batch(n) and "
                ".shuffle(), and the service has the workers. Other options are those of service.feed."
            )
        self.spec = require_batched(pipeline)
        self.state: State = None
        self.feed: Feed | None = None
        self._service, self._pipeline, self._options, self._start_copy = service, pipeline, options, start_copy
        self._launch: launchers.Launch | None = None  # as it was when the feed was opened
        self._batches: DevicePrefetch | None = None
        self._plan: Plan | None = None
        self._epoch_start: State = None  # the latest one that was read past or loaded
        self._closed = False

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return _epoch_of(self.state)

    @property
    def is_at_epoch_start(self) -> bool:
        if self.state is None:
            return True
        fingerprint, position = _state.from_dict(self.state)
        return epochs.is_at_start(self.spec, position, fingerprint.pass_shift)

    def plan(self) -> Plan | None:
        """Returns the stream's plan if it holds the length of an epoch, and otherwise None."""
        if not epochs.may_have_length(self.spec):
            return None
        if self._plan is None:
            launch = launchers.find()
            if self.feed or (launch and launch.world_size > _RANKS_THAT_ASK_ALONE_MAX):
                self._plan = plan_of(self.feed or self._open())
            else:  # the other ranks may not ask at all, as when only rank 0 shows a progress bar
                kept = ("job", "seed", "timeout_s", "priority", "runtime_env")  # counting may need the job's variables
                options = {name: self._options[name] for name in kept if name in self._options}
                with self._service.feed(self._pipeline, epochs=0, world_size=1, **options) as feed:
                    self._plan = plan_of(feed)
        return self._plan if self._plan.HasField("steps_per_epoch") else None

    def join(self) -> FeedInfo:
        """Opens the feed, or opens it again if a process group has started or ended since. Returns its settings."""
        return require_feed("Loader", self._current_feed())

    def read(self) -> Batch | None:
        """Returns the next batch and moves past it, or returns None at the end of the stream."""
        feed = self.feed or self._open()
        if feed.state is not self.state and feed.state != self.state:
            feed.seek(self.state)
        assert self._batches
        if batch := next(self._batches, None):
            self.state = batch.state
            if batch.last_in_epoch:
                self._epoch_start = batch.state
        return batch

    def remember_if_epoch_start(self) -> None:
        """Lets `move_to_epoch` come back to a loaded state that stands at the start of its epoch."""
        if self.state and self.is_at_epoch_start:
            self._epoch_start = self.state

    def move_to_epoch(self, epoch: int) -> None:
        """Moves to the start of an epoch. Every rank must do the same."""
        # A known start comes first, since a mix looks as if it were at one until its epoch source gives a record.
        if epoch in (0, _epoch_of(self._epoch_start)):
            self.state = self._epoch_start if epoch else None
        elif epoch == self.epoch and self.is_at_epoch_start:
            return
        elif not self.spec.weights:
            plan = plan_of(self._current_feed())
            # Where the epochs' lengths are not known, the steps are numbered on from here.
            step = epoch * plan.steps_per_epoch or (self.state["step"] if self.state else 0)
            self.state = _state.StateWriter(plan.fingerprint, self.spec).epoch_start(epoch, step)
        else:
            self._read_up_to(epoch)

    def close(self) -> None:
        self._closed = True
        if self.feed:
            self.feed.close()

    def _read_up_to(self, epoch: int) -> None:
        """Reads and drops batches, since the start of a mix's epoch depends on all the epochs before it."""
        if self.epoch >= epoch:
            self.state = None
        _log.warning(
            "A mix cannot jump to epoch %d, so the loader reads up to it from epoch %d. To resume at once, use "
            "load_state_dict. To make epochs shorter, use take(n).",
            epoch,
            self.epoch,
        )
        self.join()
        while self.epoch < epoch and self.read():
            pass

    def _current_feed(self) -> Feed:
        return self.feed if self.feed and launchers.find() == self._launch else self._open()

    def _open(self) -> Feed:
        if self._closed:
            raise UsageError("The loader is closed.")
        if self.feed:
            self.feed.close()
        self._launch, options = launchers.find(), self._options
        if self._launch and self._launch.world_size > 1 and is_unshared(self._service) and "world_size" not in options:
            # No other rank can join this service. Every service makes the same stream, so each rank keeps its own part.
            rank, size, _ = self._launch
            options = {"data_rank": rank, "data_size": size, **options, "rank": 0, "world_size": 1}
            if not rank:
                _log.warning(
                    "Each of the %d ranks has its own towerfeed.local(), so each preprocesses every example. To do "
                    "that work once, run `towerfeed serve` and use towerfeed.connect().",
                    size,
                )
        self.feed = self._service.feed(self._pipeline, resume=self.state, **options)
        self._batches = DevicePrefetch(self.feed, self._start_copy)
        return self.feed


def _epoch_of(state: State) -> int:
    return state["epoch"] if state else 0
