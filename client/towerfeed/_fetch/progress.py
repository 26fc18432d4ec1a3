"""Decides when a rank tells the coordinator which steps it has received."""

import asyncio
import time
from collections.abc import Callable

from towerfeed_protos.limits import LEAD_STEPS, MIB, ranks_pause_s
from towerfeed_protos.v1.coordinator_pb2 import Progress

_DELAY_S = 0.25
_DELAY_WHEN_IDLE_S = 0.02
_BYTES_MAX = 64 * MIB  # of unreported steps, whose rows the workers cannot free yet


class ProgressReporter:
    """Merges one rank's reports of progress, since a message costs more than a small step does."""

    def __init__(self, step: int, world_size: int, send: Callable[[int], None]) -> None:
        self._received = self._reported = step
        self._pause_s, self._send = ranks_pause_s(world_size), send
        self._unreported_bytes = 0
        self._reported_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def received(self, step: int, size_bytes: int, idle: bool, slowest: Progress) -> None:
        """Notes that every step before `step` has arrived, and reports that now or soon.

        `idle` means that the rank has no manifest left, so the coordinator may be holding the next for this report.
        `slowest` is the coordinator's latest word on the job's progress.
        """
        self._received = step
        self._unreported_bytes += size_bytes
        now = time.monotonic()
        due = now if self._unreported_bytes >= _BYTES_MAX else now + (_DELAY_WHEN_IDLE_S if idle else _DELAY_S)
        due = max(due, self._reported_at + self._pause_s)
        if step - self._reported >= (slowest.lead or LEAD_STEPS) // 2 or (due <= now and not slowest.unhurried):
            self._report()
        elif not slowest.unhurried and (not self._timer or due < self._timer.when()):
            self._stop_timer()
            self._timer = asyncio.get_running_loop().call_at(due, self._report)

    def take(self) -> int:
        """Returns the first step that has not arrived, for a report that the caller sends."""
        self._stop_timer()
        self._reported, self._unreported_bytes, self._reported_at = self._received, 0, time.monotonic()
        return self._reported

    def _report(self) -> None:
        self._send(self.take())

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
