"""Tries again what may fail for a moment, such as a read from network storage."""

import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
TRIES = len(_PAUSES_S) + 1
_PATIENCE_S = 120
_PAUSE_S_MAX = 2


def with_backoff(action: Callable[[], _T], passing: type[Exception]) -> _T:
    """Calls `action` until it does not raise `passing`. The last try's exception gets out."""
    for pause_s in _PAUSES_S:
        try:
            return action()
        except passing:
            time.sleep(pause_s)
    return action()


def patiently(action: Callable[[], _T], passing: type[Exception]) -> _T:
    """For a server, which may take a while to be started again."""
    deadline, pause_s = time.monotonic() + _PATIENCE_S, 0.1
    while True:
        try:
            return action()
        except passing:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause_s := min(2 * pause_s, _PAUSE_S_MAX))
