"""Keeps one rank's gRPC stream to the coordinator, and joins again if it breaks or the coordinator restarts."""

import asyncio
import collections
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from towerfeed._fetch.fetcher import Fetcher
from towerfeed._fetch.meter import Meter
from towerfeed._fetch.step_buffer import StepBuffer
from towerfeed._fetch.step_queue import StepQueue
from towerfeed_protos.errors import Cancelled, Error, ServiceError, UsageError, from_failure, from_rpc_error, printable
from towerfeed_protos.limits import CONSUMPTION_EVERY_S
from towerfeed_protos.transport.channels import Credentials, split_address
from towerfeed_protos.transport.loop_thread import LoopThread
from towerfeed_protos.v1.coordinator_pb2 import Join, Leave, Plan, Progress, RankMessage, RankUpdate
from towerfeed_protos.v1.coordinator_pb2_grpc import CoordinatorStub

_RECONNECT_PAUSE_S = 0.25
_LINGER_AT_END_S = 10
_LINGER_S = 1
_GOODBYE_S = 1
_WARNINGS_KEPT = 1000
_PROGRESS, _CONSUMPTION = 0, -1  # kinds of report, which share a queue with the positive ids of workers


@dataclass(frozen=True)
class Endpoint:
    """Where a coordinator is, how to authenticate to it, and how long to wait for it if it goes away."""

    address: str
    credentials: Credentials
    rejoin_timeout_s: float


def adopt_plan(join: Join, plan: Plan) -> None:
    """Makes a join stand for the planned stream, so that it leads into no other after a restart of the coordinator."""
    if plan.HasField("start") and join.allow_changes:
        join.position.CopyFrom(plan.start)
    join.fingerprint.CopyFrom(plan.fingerprint)
    join.allow_changes = False


class ControlStream:
    """One rank's part in one attempt of a job. A seek closes it and makes another.

    It runs two threads. One talks to the coordinator; the other runs the `Fetcher`, which fills `step_queue`.
    """

    def __init__(self, endpoint: Endpoint, join: Join, timeout_s: float, meter: Meter) -> None:
        self.step_queue = StepQueue(join.position.step, timeout_s, meter)
        self.cancelled: Cancelled | None = None
        self._endpoint, self._join = endpoint, join
        self._progress = Progress(received=join.position.step)
        self._outgoing = _Outgoing(self._progress, self.step_queue)
        self._channel: grpc.Channel | None = None
        self._lock = threading.Lock()  # guards `_outgoing`, `_channel` and `_closing`
        self._closing = threading.Event()
        self._leave = Leave()
        self._warnings: collections.deque[str] = collections.deque(maxlen=_WARNINGS_KEPT)  # that have been shown
        self._pid = os.getpid()
        host = split_address(endpoint.address)[0]
        self._fetcher = Fetcher(join, self.step_queue, host, endpoint.credentials, self._received, self._unreachable)
        self._loop = LoopThread("towerfeed-fetcher", self._fetch)
        self._thread = threading.Thread(target=self._stay_joined, name="towerfeed-control", daemon=True)
        self._loop.start()
        self._thread.start()

    def take(self, timed: bool = True) -> StepBuffer | None:
        """Waits for the next step and returns it, or None at the end of the stream.

        When the stream ends or fails, this leaves the job, so that a program which then just exits is not reported as a
        lost rank.
        """
        if os.getpid() != self._pid:
            raise UsageError("A feed does not survive a fork. Open it in the process that reads it.")
        try:
            step = self.step_queue.take(timed)
        except Error as error:
            self.close(f"{type(error).__name__}: {error}")
            raise
        if step is None:
            self.close()
        # The queue is refilled once it is half empty, which takes fewer messages than a refill after every step.
        if self._fetcher.wants_room and len(self.step_queue.ready) <= self._fetcher.depth // 2:
            self._fetcher.wants_room = False
            self._loop.call(self._fetcher.pump)
        return step

    def take_if_ready(self) -> StepBuffer | None:
        """Returns the next step if it has arrived, or else None."""
        with self.step_queue.changing():  # otherwise a failure could come in between, and be raised a step early
            return self.take() if self.step_queue.ready and not self.step_queue.stopped else None

    def arrive(self) -> Callable[[], bool]:
        """Reports that this rank is at the epoch barrier. Returns a function that says whether all ranks are."""
        self._progress.barriers += 1
        self._outgoing.report_progress()
        step_queue, barriers, alone = self.step_queue, self._progress.barriers, self._join.world_size == 1
        return lambda: alone or step_queue.slowest.barriers >= barriers or step_queue.over

    def close(self, reason: str = "") -> None:
        """Leaves the job and ends both threads. The other ranks are told the `reason`."""
        if os.getpid() != self._pid or self._closing.is_set():
            return
        step_queue = self.step_queue
        step_queue.meter.pause()
        step_queue.stop(None, UsageError("The feed is closed."))
        try:
            if self._join.world_size > 1:
                # The others may still need this rank to rejoin a restarted coordinator, or its local service.
                step_queue.linger(_LINGER_AT_END_S if step_queue.ended else _LINGER_S)
        finally:
            with self._lock:
                self._leave = Leave(step=step_queue.taken, reason=printable(reason)[:1000])
                self._closing.set()
                self._outgoing.finish(RankMessage(leave=self._leave))
            self._wait_for_thread()
            with self._lock:
                if self._channel:
                    self._channel.close()
            self._wait_for_thread()
            self._loop.stop()
            step_queue.ready.clear()

    def _wait_for_thread(self) -> None:
        if threading.current_thread() is not self._thread:  # the garbage collector may close a feed from anywhere
            self._thread.join(_GOODBYE_S)

    async def _fetch(self) -> None:
        def fail(_: object, context: dict[str, Any]) -> None:
            error = context.get("exception")
            cause = error if isinstance(error, Error) else ServiceError(f"Fetching failed: {error or context!r}")
            self.step_queue.stop(None, cause)

        asyncio.get_running_loop().set_exception_handler(fail)
        try:
            while True:
                await asyncio.sleep(CONSUMPTION_EVERY_S)
                self._progress.received = max(self._progress.received, self._fetcher.reporter.take())
                self._outgoing.report_consumption()
        finally:
            self._fetcher.reset()

    def _received(self, step: int) -> None:
        self._progress.received = step
        self._outgoing.report_progress()

    def _unreachable(self, worker: int) -> None:
        self._outgoing.report_unreachable(worker)

    def _stay_joined(self) -> None:
        """Runs one gRPC stream after another, until the feed closes or fails, or the coordinator stays away."""
        broke_at = time.monotonic()
        try:
            while True:
                reached, error = self._run_stream()
                if isinstance(error, Cancelled):
                    self.cancelled = error
                if self._closing.is_set() or not self._prepare_rejoin():
                    break
                broke_at = time.monotonic() if reached else broke_at
                if not isinstance(error, _Broken) or time.monotonic() - broke_at >= self._patience_s(error):
                    # The steps already received are valid, and may be all that is left of the stream.
                    self.step_queue.stop(self._join.position.step, self._explain(error))
                    return
                if self._closing.wait(_RECONNECT_PAUSE_S):
                    break
            if isinstance(error, _Broken) and not error.hung_up and self._join.HasField("roster"):
                self._leave_again()
        finally:
            with self.step_queue.changing():
                self.step_queue.over = True

    def _patience_s(self, error: "_Broken") -> float:
        """Returns how long to try to join again. A local service whose port is closed will never be back."""
        return max(self._endpoint.rejoin_timeout_s, 0 if error.refused else self._join.reconnect_s)

    def _leave_again(self) -> None:
        """Leaves over a new stream, since the broken one may have lost the message. Without it, this rank has died."""
        credentials = self._endpoint.credentials
        messages = [RankMessage(join=self._join), RankMessage(leave=self._leave)]
        with credentials.channel(self._endpoint.address) as channel, contextlib.suppress(grpc.RpcError):
            for _ in CoordinatorStub(channel).Feed(iter(messages), metadata=credentials.metadata, timeout=_GOODBYE_S):
                pass

    def _run_stream(self) -> tuple[bool, "Error | _Broken"]:
        """Runs one gRPC stream to its end. Returns whether a coordinator answered, and why the stream ended."""
        with self._lock:
            if self._closing.is_set():
                return False, _Broken()
            self._channel = channel = self._endpoint.credentials.channel(self._endpoint.address)
            self._outgoing = outgoing = _Outgoing(self._progress, self.step_queue)
            stream = CoordinatorStub(channel).Feed(
                outgoing.messages(self._join), metadata=self._endpoint.credentials.metadata
            )
        reached = gathered = False
        try:
            for update in stream:
                reached = True
                if update.HasField("roster"):
                    gathered = True
                    self._join.roster.CopyFrom(update.roster)
                    outgoing.report_progress()  # the coordinator ignores progress that is reported before this
                if update.warnings:
                    self._drop_repeated_warnings(update)
                if update.HasField("plan"):
                    adopt_plan(self._join, update.plan)
                fatal = next((stop.failure for stop in update.stops if not stop.HasField("step")), None)
                if gathered:
                    self._loop.call(self._fetcher.apply, update)
                if fatal:
                    return True, from_failure(fatal)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.RESOURCE_EXHAUSTED):
                return reached, from_rpc_error(error, self._endpoint.address)
            return reached, _Broken(refused="Connection refused" in (error.details() or ""))
        finally:
            outgoing.finish(None)
            channel.close()
        return reached, _Broken(hung_up=True)

    def _drop_repeated_warnings(self, update: RankUpdate) -> None:
        if update.HasField("roster"):  # with which the coordinator repeats those that a broken stream may have lost
            update.warnings[:] = [text for text in update.warnings if text not in self._warnings]
        self._warnings.extend(update.warnings)

    def _prepare_rejoin(self) -> bool:
        """Resets the fetcher, and moves the join to the last step received. Returns False if the feed is closing."""
        done = threading.Event()
        self._loop.call(self._fetcher.reset)
        self._loop.call(done.set)
        while not done.wait(_GOODBYE_S):
            if self._closing.is_set():
                return False
        position = self._fetcher.position
        if position is not self._join.position:
            self._join.position.CopyFrom(position)
        self._progress.received = position.step
        return True

    def _explain(self, error: "Error | _Broken") -> Error:
        if isinstance(error, Error):
            return error
        waited_s = self._patience_s(error)
        waited = f" and did not come back within {waited_s:g} s" if waited_s else ""
        return ServiceError(
            f"The service at {self._endpoint.address} went away{waited}. "
            "Start it again, and resume from the last saved state."
        )


@dataclass(frozen=True)
class _Broken:
    """The end of a gRPC stream for which the coordinator gave no reason."""

    hung_up: bool = False  # the coordinator ended it in good order, as it does after a Leave
    refused: bool = False  # nothing listens at the address


class _Outgoing:
    """The messages that one gRPC stream has yet to send.

    Each kind of report is queued at most once and is filled in when it is sent, which bounds the queue.
    """

    def __init__(self, progress: Progress, step_queue: StepQueue) -> None:
        self._progress, self._step_queue = progress, step_queue
        self._queue: queue.SimpleQueue[RankMessage | int | None] = queue.SimpleQueue()
        self._queued: set[int] = set()  # kinds of report, and unreachable workers

    def report_progress(self) -> None:
        self._put(_PROGRESS)

    def report_consumption(self) -> None:
        self._put(_CONSUMPTION)

    def report_unreachable(self, worker: int) -> None:
        self._put(worker)

    def _put(self, kind: int) -> None:
        if kind not in self._queued:
            self._queued.add(kind)
            self._queue.put(kind)

    def finish(self, last: RankMessage | None) -> None:
        self._queue.put(last)
        self._queue.put(None)

    def messages(self, join: Join) -> Iterator[RankMessage]:
        yield RankMessage(join=join)
        while (item := self._queue.get()) is not None:
            if isinstance(item, int):
                self._queued.discard(item)
                item = self._message(item)
            yield item

    def _message(self, kind: int) -> RankMessage:
        if kind == _CONSUMPTION:
            consumption = self._step_queue.meter.read()
            consumption.step, consumption.queued_steps = self._step_queue.taken, len(self._step_queue.ready)
            consumption.received = self._progress.received
            return RankMessage(consumption=consumption)
        return RankMessage(progress=self._progress) if kind == _PROGRESS else RankMessage(unreachable=kind)
