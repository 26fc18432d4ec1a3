"""Follows how far the model has come, which is behind the last batch read if the caller reads ahead."""

import collections
from collections.abc import Callable, Sized
from typing import NamedTuple

from towerfeed import _state
from towerfeed._batch import Batch
from towerfeed.torch._cursor import Cursor, State
from towerfeed_protos.errors import UsageError
from towerfeed_protos.pipeline.epochs import is_endless


class Share(NamedTuple):
    """A batch that a loader has yielded, with this rank's share of its examples."""

    batch: Batch
    rows: int
    weight: float


class Place:
    """The model's place in one loader's stream.

    Attributes:
        unreached: The latest batches, which the caller has taken and has not yet given to the model.
        is_fresh: Whether no batch has been read, and no state loaded.
        has_finished_epoch: Whether the next iteration is for an epoch that the loaded state had finished.
        rows_are_heeded: Whether the program has ever asked how many of a batch's rows are real.
    """

    def __init__(self, cursor: Cursor, rewinds: bool) -> None:
        self.cursor, self.rewinds = cursor, rewinds
        self.unreached: Sized = ()
        self.is_fresh, self.has_finished_epoch, self.rows_are_heeded = True, False, False
        # The batches that may not have been reached.
        self._handed: collections.deque[tuple[Share, Callable[[], bool] | None]] = collections.deque()
        self._reached: Share | None = None
        self._state: State = None  # after the batch that was reached
        self._trained: State = None  # after the last batch that the caller has finished with
        self._is_trained: Callable[[], bool] | None = None  # tells that of the batch that was reached, until it is so
        self._start: State = None
        self._is_just_loaded = False

    @property
    def state(self) -> State:
        """The state that resumes after the last batch that the model has reached."""
        self._catch_up()
        return self._state

    @property
    def trained_state(self) -> State:
        """The state for a checkpoint. It is behind `state` while the caller knows that a step is unfinished."""
        self._catch_up()
        return self._trained

    @property
    def reached(self) -> Share | None:
        """The last batch that the model has reached."""
        self._catch_up()
        return self._reached

    def read(self) -> Batch | None:
        """Returns the cursor's next batch, or None at the end of the stream."""
        # This frees old tensors, which lets go of the GIL. After the read, the fetching thread could be waiting for it.
        self._catch_up()
        return self.cursor.read()

    def hand_over(self, share: Share, is_trained: Callable[[], bool] | None) -> None:
        """Notes a batch that is being yielded. With no `is_trained`, it counts as trained on once it is reached."""
        self._handed.append((share, is_trained))
        self.is_fresh = self._is_just_loaded = False

    def start_iteration(self) -> None:
        """Prepares for a new iteration. Batches that the last caller took and never reached come again."""
        self._catch_up()
        self._handed.clear()
        if self.rewinds:
            self._move_to(None)
        self.cursor.state = self._state

    def start_over(self) -> None:
        """Goes back to where `load` or `set_epoch` last put the loader, or else to the start of the run."""
        self._move_to(self._start)

    def return_to_trained(self) -> None:
        """Goes back over the batches that were only looked at, or whose step was cut short."""
        self._move_to(self.trained_state)

    def load(self, state: _state.State | None) -> None:
        self._start = None
        if state is not None:
            fingerprint, position = _state.from_dict(state)
            self._start = _state.StateWriter(fingerprint, self.cursor.spec)(position)
        self.start_over()
        self.cursor.remember_if_epoch_start()
        self._is_just_loaded, self.is_fresh, self.has_finished_epoch = True, False, False

    def set_epoch(self, epoch: int) -> None:
        """Does what `Loader.set_epoch` describes."""
        cursor = self.cursor
        if self.rewinds or is_endless(cursor.spec):
            return
        self.start_iteration()
        # A state that was saved after an epoch's last batch stands at the start of the next epoch.
        self.has_finished_epoch = self._is_just_loaded and epoch == cursor.epoch - 1 and cursor.is_at_epoch_start
        if not self._is_just_loaded or epoch > cursor.epoch:
            cursor.move_to_epoch(epoch)
            self._start = cursor.state
            self.start_over()
        elif epoch < cursor.epoch and not self.has_finished_epoch:
            raise UsageError(
                f"The loaded state is in epoch {cursor.epoch}, and set_epoch({epoch}) would throw it away. "
                "Start the loop at loader.epoch."
            )

    def _catch_up(self) -> None:
        while True:
            if self._is_trained and self._is_trained():
                self._trained, self._is_trained = self._state, None
            if len(self._handed) <= len(self.unreached):
                return
            self._reached, self._is_trained = self._handed.popleft()
            self._state = self._reached.batch.state
            if not self._is_trained:
                self._trained = self._state

    def _move_to(self, state: State) -> None:
        self._catch_up()
        self._handed.clear()
        self._state = self._trained = self.cursor.state = state
        self._is_trained = None
