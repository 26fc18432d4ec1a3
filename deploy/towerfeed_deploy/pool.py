"""Keeps a number of worker actors alive."""

import itertools
import logging
import queue
import threading
import time
from dataclasses import dataclass
from typing import Any

from towerfeed_protos.errors import ServiceError
from towerfeed_workers.worker import WorkerSettings

_log = logging.getLogger(__name__)
_POLL_S = 0.25
_PAUSE_S_MAX = 5  # between actors that cannot start


@dataclass
class _Actor:
    handle: Any
    running: Any  # the reference that is ready once the worker has ended


class Pool:
    """Ray's own restarts would not cover an actor that is frozen, hung or cut off, so every end is treated alike."""

    def __init__(self, cpus_per_worker: int) -> None:
        self.starting = True  # until the first workers are up, one that fails is an error and not bad luck
        self._cpus = cpus_per_worker
        self._dismissed: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._numbers = itertools.count()

    def replace(self, name: str) -> None:
        self._dismissed.put(name)

    def run(self, size: int, settings: WorkerSettings, stop: threading.Event) -> None:
        import ray

        from towerfeed_workers.actor import TowerfeedWorker

        remote: Any = ray.remote(num_cpus=self._cpus, num_gpus=0, scheduling_strategy="SPREAD")(TowerfeedWorker)
        actors: dict[str, _Actor] = {}
        pause_s = start_at = 0.0
        while not stop.is_set():
            while len(actors) < size and time.monotonic() >= start_at:
                name, handle = f"worker-{next(self._numbers)}", remote.remote()
                actors[name] = _Actor(handle, handle.run.remote(settings, name, self._cpus))
            try:
                name = self._dismissed.get(timeout=_POLL_S)
                pause_s = 0.0  # it had reached the coordinator, so actors can start
                if actor := actors.pop(name, None):
                    ray.kill(actor.handle)
                continue
            except queue.Empty:
                running = [actor.running for actor in actors.values()]
            ended = ray.wait(running, num_returns=len(running), timeout=0)[0] if running else []
            for name in [name for name, actor in actors.items() if actor.running in ended]:
                actor = actors.pop(name)
                try:
                    ray.get(actor.running)
                except Exception as error:
                    if self.starting:
                        raise ServiceError(f"A worker could not start: {error}") from None
                    _log.warning("%s ended: %s", name, error)
                    pause_s = min(2 * pause_s + _POLL_S, _PAUSE_S_MAX)
                    start_at = time.monotonic() + pause_s
                ray.kill(actor.handle)
        for actor in actors.values():
            ray.kill(actor.handle)
