"""Runs downloads, and reads ahead, beside a worker's tasks."""

import collections
import contextlib
import threading
from collections.abc import Callable

from towerfeed_protos.errors import Error

_THREADS = 4
_NAME = "towerfeed-background"


class Background:
    """Its threads are daemons, which a ThreadPoolExecutor's are not: a download must not hold up an exit."""

    def __init__(self) -> None:
        # The coordinator bounds what it waits for, and a job's shards the rest.
        self._owed: collections.deque[Callable[[], None]] = collections.deque()
        self._ahead: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._lock = threading.Lock()
        self._threads = 0

    def add(self, job: int, action: Callable[[], None], owed: bool = False) -> None:
        """What is not `owed` to the coordinator only saves a later task some time."""
        with self._lock:
            self._owed.append(action) if owed else self._ahead.append((job, action))
            if self._threads < _THREADS:
                self._threads += 1
                threading.Thread(target=self._run, name=_NAME, daemon=True).start()

    def forget(self, job: int) -> None:
        with self._lock:
            self._ahead = collections.deque(entry for entry in self._ahead if entry[0] != job)

    def stop(self) -> None:
        with self._lock:
            self._owed.clear()
            self._ahead.clear()

    def is_this_thread(self) -> bool:
        return threading.current_thread().name == _NAME

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._owed and not self._ahead:
                    self._threads -= 1
                    return
                action = self._owed.popleft() if self._owed else self._ahead.popleft()[1]
            with contextlib.suppress(Error, OSError):  # the task that needs the shard meets the same, and reports it
                action()
