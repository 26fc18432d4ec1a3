"""Fetches the rows of each step from the workers, a bounded number of steps ahead of the trainer.

The coordinator sends a manifest for each step. It lists the step's pieces: runs of rows, each in one chunk on one
worker.
"""

import asyncio
import collections
import contextlib
import logging
import ssl
import time
from collections.abc import Callable, Iterator

from towerfeed._fetch.layout import BatchLayout
from towerfeed._fetch.meter import Cause
from towerfeed._fetch.packed_buffer import PackedBuffer
from towerfeed._fetch.progress import ProgressReporter
from towerfeed._fetch.row_client import Request, RowClient
from towerfeed._fetch.step_buffer import StepBuffer
from towerfeed._fetch.step_queue import StepQueue
from towerfeed_protos.elements.structure import describe_difference
from towerfeed_protos.errors import Error, PipelineError, ServiceError, from_failure
from towerfeed_protos.limits import MIB
from towerfeed_protos.transport.channels import Credentials, join_address, split_address
from towerfeed_protos.v1.coordinator_pb2 import Join, Manifest, RankUpdate
from towerfeed_protos.v1.pipeline_pb2 import Position

_log = logging.getLogger("towerfeed")

# A rank holds as many steps as fit these bytes, within these counts.
PREFETCH_BYTES = 64 * MIB
PREFETCH_STEPS_MIN = 2
PREFETCH_STEPS_MAX = 16

_RETRY_S = 0.2
_REPORT_UNREACHABLE_S = 3
_UNREACHABLE_TIMEOUT_S = 120


def prefetch_steps(step_bytes: int) -> int:
    """Returns how many steps of this size a rank may hold or be fetching."""
    return min(max(PREFETCH_BYTES // max(step_bytes, 1), PREFETCH_STEPS_MIN), PREFETCH_STEPS_MAX)


def _allow_connections(count: int) -> None:
    """Raises the process's limit on open files if it needs to. Most systems start a process with 1,024."""
    # Windows has no such limit, and macOS may refuse a value that its hard limit allows.
    with contextlib.suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 2 * count > soft > 0 and soft != hard:
            resource.setrlimit(resource.RLIMIT_NOFILE, (4 * count if hard == resource.RLIM_INFINITY else hard, hard))


class Fetcher:
    """Fills one rank's `StepQueue` from the coordinator's manifests. All of its methods run on one event loop."""

    def __init__(
        self,
        join: Join,
        step_queue: StepQueue,
        service_host: str,
        credentials: Credentials,
        report_received: Callable[[int], None],
        report_unreachable: Callable[[int], None],
    ) -> None:
        self.position: Position = join.position  # after the last step that was received
        self.depth = PREFETCH_STEPS_MIN
        self.wants_room = False
        self._join = join
        self._step_queue = step_queue
        self._service_host, self._credentials, self._tls = service_host, credentials, credentials.tls_context()
        self.reporter = ProgressReporter(join.position.step, join.world_size, report_received)
        self._report_unreachable = report_unreachable
        self._manifests: collections.deque[Manifest] = (
            collections.deque()
        )  # the coordinator's prefetch limit bounds these
        self._fetching: collections.deque[StepBuffer] = collections.deque()
        self._addresses: dict[int, str] = {}
        self._clients: dict[int, RowClient] = {}
        self._failing: dict[int, tuple[float, float]] = {}  # worker: its first and its latest failure
        self._near_a_worker = False
        self._waking: asyncio.Handle | None = None
        self._retry: asyncio.TimerHandle | None = None

    def apply(self, update: RankUpdate) -> None:
        """Takes in an update from the coordinator, and starts the requests that it makes possible."""
        step_queue = self._step_queue
        with step_queue.changing():
            step_queue.gathered |= update.HasField("roster")
            if update.HasField("plan"):
                step_queue.plan = update.plan
            if update.HasField("slowest"):
                step_queue.slowest = update.slowest
        if update.HasField("spec"):
            if step_queue.layout is None:
                assert step_queue.plan
                layout = BatchLayout(update.spec, step_queue.plan.fingerprint, self._join)
                with step_queue.changing():
                    step_queue.layout = layout
            elif step_queue.layout.spec != update.spec:
                difference = describe_difference(step_queue.layout.spec, update.spec)
                raise PipelineError(f"After step {self.position.step - 1}, {difference}")
        self._addresses.update(update.workers)
        if update.workers:
            _allow_connections(len(self._addresses))
        for manifest in update.manifests:
            assert step_queue.layout
            step_queue.layout.split.cut(manifest, step_queue.layout.data_rank)
            self._manifests.append(manifest)
        for worker in update.gone:
            self._addresses.pop(worker, None)
            self._failing.pop(worker, None)
            if client := self._clients.pop(worker, None):
                client.close()
        for manifest in self._open_manifests() if update.moved else ():
            manifest.workers[:] = [
                update.moved.get(c, w) for c, w in zip(manifest.chunks, manifest.workers, strict=True)
            ]
        for warning in update.warnings:
            _log.warning("%s", warning)
        for stop in update.stops:
            error = from_failure(stop.failure) if stop.HasField("failure") else None
            step_queue.stop(stop.step if stop.HasField("step") else None, error)
        self.pump()

    def reset(self) -> None:
        """Forgets everything that came from a coordinator which has gone, except the steps already received."""
        for client in self._clients.values():
            client.close()
        for collection in (self._clients, self._addresses, self._failing, self._manifests, self._fetching):
            collection.clear()
        if self._step_queue.layout:
            self._step_queue.layout.drop_memory()

    def pump(self) -> None:
        """Starts fetching as many steps as there is room for, and requests every piece that is not yet requested."""
        step_queue = self._step_queue
        # This is set before the count is read, so that a step taken in between still leads to another call.
        self.wants_room = True
        if count := max(0, min(len(self._manifests), self.depth - len(self._fetching) - len(step_queue.ready))):
            assert step_queue.layout
            memory = step_queue.layout.memory() if self._near_a_worker else None
            kind = PackedBuffer if step_queue.layout.is_packed else StepBuffer
            self._fetching.extend(kind(step_queue.layout, self._manifests.popleft(), memory) for _ in range(count))
        self.wants_room = bool(self._manifests)
        for step in self._fetching:
            if step.unrequested:
                self._ask(step)
        self._tell_meter()

    def answered(self, client: RowClient, request: Request, held: bool) -> None:
        """Handles a worker's reply, and queues the steps that are now complete. `held` says if it had the rows."""
        self._failing.pop(client.worker, None)
        self._near_a_worker |= client.is_local
        if not held:  # the chunk is being computed elsewhere, and the coordinator will say where
            request.step.unrequested += request.pieces
            self._retry_soon()
            return
        depth = self.depth
        while self._fetching and not self._fetching[0].missing:
            step = self._fetching.popleft()
            step.finish()
            self.position, self.depth = step.manifest.after, prefetch_steps(step.size_bytes)
            self._step_queue.ready.append(step)
            # The trainer is woken after all the replies at hand. Waking it for each would make it compete for the GIL.
            self._waking = self._waking or asyncio.get_running_loop().call_soon(self._wake_trainer)
            idle = not (self._fetching or self._manifests)
            self.reporter.received(self.position.step, step.size_bytes, idle, self._step_queue.slowest)
        if self.depth > depth:
            self.pump()
        elif not self._fetching or self._fetching[0].unrequested:
            self._tell_meter()

    def broke(self, client: RowClient, error: Exception) -> None:
        """Handles a lost connection. It retries at first, then tells the coordinator, and in the end fails the feed."""
        worker, now = client.worker, time.monotonic()
        if self._clients.get(worker) is not client:
            return
        self._clients.pop(worker).close()
        first, latest = self._failing.get(worker, (now, now))
        first = now if now - latest > _UNREACHABLE_TIMEOUT_S / 4 else first
        self._failing[worker] = first, now
        if isinstance(error, Error):
            self._step_queue.stop(None, error)
        elif now - first > _UNREACHABLE_TIMEOUT_S or isinstance(error, ssl.SSLCertVerificationError | MemoryError):
            message = (
                f"Rank {self._join.rank} cannot fetch rows from the worker at {self._address(worker)}: {error!r}. "
                "Trainers must be able to reach every worker's port, not only the coordinator's."
            )
            self._step_queue.stop(None, ServiceError(message))
        else:
            if now - first > _REPORT_UNREACHABLE_S:
                self._report_unreachable(worker)
            self._retry_soon()

    def _wake_trainer(self) -> None:
        with self._step_queue.changing():
            self._waking = None

    def _tell_meter(self) -> None:
        """Tells the meter what the next step is waiting for."""
        step_queue = self._step_queue
        if self._fetching:  # a piece that is not requested was lost, and is being computed again
            cause = Cause.WORKERS if self._fetching[0].unrequested and not self._failing else Cause.NETWORK
        else:
            cause = (
                Cause.RANKS if self.position.step >= step_queue.slowest.received + step_queue.lead else Cause.WORKERS
            )
        step_queue.meter.note(cause, full=bool(self._manifests) and not self._fetching)

    def _ask(self, step: StepBuffer) -> None:
        """Sends each worker one request for the step's pieces that it holds."""
        manifest, plan = step.manifest, self._step_queue.plan
        assert plan
        by_worker: dict[int, list[int]] = {}
        for piece in step.unrequested:
            by_worker.setdefault(manifest.workers[piece], []).append(piece)
        step.unrequested = []
        for worker, pieces in by_worker.items():
            if worker not in self._addresses:
                step.unrequested += pieces
                continue
            if worker not in self._clients:
                # After a failure, shared memory is not tried, since it may have been the cause.
                may_share = bool(step.layout.shareable) and worker not in self._failing
                self._clients[worker] = RowClient(
                    worker, self._address(worker), self._credentials, self._tls, self, may_share
                )
            request = step.request(pieces)
            request.incarnation = plan.incarnation
            self._clients[worker].ask(step, pieces, request)

    def _address(self, worker: int) -> str:
        host, port = split_address(self._addresses[worker])
        return join_address(host or self._service_host, port)

    def _open_manifests(self) -> Iterator[Manifest]:
        yield from (step.manifest for step in self._fetching)
        yield from self._manifests

    def _retry_soon(self) -> None:
        def retry() -> None:
            self._retry = None
            self.pump()

        self._retry = self._retry or asyncio.get_running_loop().call_later(_RETRY_S, retry)
