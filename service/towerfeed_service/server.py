"""The gRPC server around the coordinator's core. It owns the sockets and the clock, and decides nothing."""

import asyncio
import contextlib
import gc
import hmac
import itertools
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from towerfeed_protos import CLIENT_VERSIONS, PROTOCOL_VERSION
from towerfeed_protos.errors import AuthError, ServiceError, UsageError, status_code
from towerfeed_protos.transport.channels import SERVER_OPTIONS, Credentials, address_family, join_address
from towerfeed_protos.v1 import coordinator_pb2_grpc
from towerfeed_protos.v1.coordinator_pb2 import (
    CancelReply,
    CancelRequest,
    DescribeRequest,
    Description,
    Logs,
    LogsRequest,
    Profile,
    ProfileRequest,
    Status,
)
from towerfeed_service.core import TICK_S, Coordinator
from towerfeed_service.settings import Settings

_SERVICE_NAME = "towerfeed.v1.Coordinator"
# Among many peers, events gather for a moment, so that one poll and one message to each serve several.
_GATHER_FROM_STREAMS = 100
_GATHER_S_PER_STREAM = 20e-6
_OBJECTS_PER_STREAM = 30  # more than its messages, tasks and futures amount to at any time
# A call needs several turns of the event loop. After a long poll it gets them all, and not one between two polls.
_LONG_POLL_S, _BREATH_S = 0.008, 0.001
_Context = grpc.aio.ServicerContext[Any, Any]


class Pool(Protocol):
    """Whatever starts and stops the workers' processes."""

    size: int | None

    def resize(self, size: int) -> None: ...

    def replace(self, name: str) -> None: ...


class Server:
    """One coordinator on one port. It passes messages to the core, and carries out the core's commands."""

    def __init__(self, settings: Settings, credentials: Credentials, pool: Pool | None) -> None:
        self._settings = settings
        self._core = Coordinator(settings, secrets.randbits(64))
        self._pool = pool
        self._grpc = grpc.aio.server(interceptors=[_TokenCheck(credentials)], options=SERVER_OPTIONS)
        self._ids = itertools.count(1)
        # The prefetch limit bounds a rank's queue, and its leases a worker's. None in a queue ends the stream.
        self._streams: dict[int, asyncio.Queue[Any]] = {}
        self._wake = asyncio.Event()
        self._handlers: set[asyncio.Task[Any]] = set()
        self._broken: BaseException | None = None
        self._stopped = False
        self._thresholds = self._usual_thresholds = gc.get_threshold()

    async def start(self, host: str, port: int, tls: grpc.ServerCredentials | None = None) -> int:
        """Starts listening. Returns the port, which the system picks if `port` is 0."""
        # grpc.aio wakes every loop in the process for each event, and those that come second find nothing to read.
        asyncio.get_running_loop().set_exception_handler(_ignore_empty_wakeup)
        coordinator_pb2_grpc.add_CoordinatorServicer_to_server(self, self._grpc)
        checks = health.aio.HealthServicer()
        await checks.set(_SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._grpc)
        address = join_address(host, port)
        try:
            # gRPC would not say why a bind failed, and is content with one of a host's two address families.
            socket.create_server((host, port), family=address_family(host)).close()
            port = self._grpc.add_secure_port(address, tls) if tls else self._grpc.add_insecure_port(address)
        except (OSError, RuntimeError) as error:
            cause = error.strerror.partition(" (while")[0] if isinstance(error, OSError) and error.strerror else error
            raise ServiceError(
                f"Cannot listen on {address}: {cause}. Stop what has the port, or choose another --port or --host."
            ) from None
        await self._grpc.start()
        return port

    async def run(self) -> None:
        """Serves until it is cancelled. Peers then see only a broken connection, as after a crash."""
        loop = asyncio.get_running_loop()
        try:
            poll_in_s = TICK_S
            while not self._broken:
                timer = loop.call_later(min(poll_in_s, TICK_S), self._wake.set)
                await self._wake.wait()
                timer.cancel()
                if len(self._streams) >= _GATHER_FROM_STREAMS:
                    await asyncio.sleep(min(_GATHER_S_PER_STREAM * len(self._streams), TICK_S))
                self._fit_collector()
                self._wake.clear()
                began = loop.time()
                poll_in_s = self._flush()
                if loop.time() - began > _LONG_POLL_S:
                    await asyncio.sleep(_BREATH_S)
            raise self._broken
        finally:
            self.ignore_peers()
            await self._grpc.stop(None)
            del self._grpc  # gRPC's polling thread lives as long as this does
            if self._handlers:
                await asyncio.wait(self._handlers, timeout=1)

    def ignore_peers(self) -> None:
        """Takes no more notice of messages or hang-ups, so that workers which stop with it are not logged as lost."""
        self._stopped = True

    def status(self) -> Status:
        status = self._core.status()
        status.workers_wanted = (self._pool.size or 0) if self._pool else len(status.workers)
        return status

    def cancel(self, request: CancelRequest) -> CancelReply:
        self._wake.set()
        return self._core.cancel(request)

    def logs(self, request: LogsRequest) -> Logs:
        return self._core.logs(request)

    async def Describe(self, request: DescribeRequest, context: _Context) -> Description:
        """Answers with the client's own protocol version if the service can speak it."""
        version = request.protocol_version or 1
        return Description(
            protocol_version=version if version in CLIENT_VERSIONS else PROTOCOL_VERSION,
            rejoin_timeout_s=self._settings.rejoin_timeout_s,
        )

    async def GetStatus(self, request: object, context: _Context) -> Status:
        return self.status()

    async def Cancel(self, request: CancelRequest, context: _Context) -> CancelReply:
        async with _refusing(context):
            return self.cancel(request)

    async def GetLogs(self, request: LogsRequest, context: _Context) -> Logs:
        async with _refusing(context):
            return self.logs(request)

    async def GetProfile(self, request: ProfileRequest, context: _Context) -> Profile:
        connection = next(self._ids)
        answer: asyncio.Queue[Profile] = self._streams.setdefault(connection, asyncio.Queue())
        try:
            async with _refusing(context):
                self._core.profile(connection, request, time.monotonic())
            self._wake.set()
            return await answer.get()  # the core gives up on late workers
        finally:
            del self._streams[connection]

    async def Feed(self, messages: AsyncIterator[Any], context: _Context) -> None:
        await self._converse(messages, context, self._core.from_rank)

    async def Work(self, messages: AsyncIterator[Any], context: _Context) -> None:
        await self._converse(messages, context, self._core.from_worker)

    async def _converse(
        self, messages: AsyncIterator[Any], context: _Context, deliver: Callable[[int, Any, float], None]
    ) -> None:
        connection = next(self._ids)
        updates = self._streams.setdefault(connection, asyncio.Queue())

        async def listen() -> None:
            try:
                async for message in messages:
                    self._tell_core(deliver, connection, message, time.monotonic())
            finally:
                updates.put_nowait(None)

        listener = asyncio.create_task(listen())
        if handler := asyncio.current_task():
            self._handlers.add(handler)
            handler.add_done_callback(self._handlers.discard)
        try:
            with contextlib.suppress(grpc.aio.BaseError, grpc.aio.InternalError):  # the peer left during a write
                while (update := await updates.get()) is not None:
                    await context.write(update)
        finally:
            listener.cancel()
            del self._streams[connection]
            self._tell_core(self._core.disconnected, connection, time.monotonic())

    def _tell_core(self, event: Callable[..., None], *args: object) -> None:
        if self._stopped:
            return
        try:
            event(*args)
        except Exception as error:
            # The core contains each job's errors, so this one is in the state that all jobs share. Ending is safe:
            # ranks take their jobs to the next coordinator.
            self._broken = error
        self._wake.set()

    def _fit_collector(self) -> None:
        """Has Python collect garbage less often among many peers, whose messages would cost a tenth more time.

        Full collections stay about as frequent as usual, since only they free a job that has ended.
        """
        streams = len(self._streams)
        wanted = (_OBJECTS_PER_STREAM * streams, 1, 1) if streams >= _GATHER_FROM_STREAMS else self._usual_thresholds
        if wanted != self._thresholds:
            gc.set_threshold(*wanted)
            self._thresholds = wanted

    def _flush(self) -> float:
        commands = self._core.poll(time.monotonic())
        updates: list[tuple[int, Any]] = [
            *commands.to_workers.items(),
            *commands.to_ranks.items(),
            *commands.profiles.items(),
        ]
        for connection, update in updates + [(connection, None) for connection in commands.hang_up]:
            if stream := self._streams.get(connection):
                stream.put_nowait(update)
        if self._pool:
            if commands.pool_size is not None:
                self._pool.resize(commands.pool_size)
            for name in commands.replace:
                self._pool.replace(name)
        return commands.poll_in_s


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call whose metadata lacks the token, before any of its messages is parsed."""

    def __init__(self, credentials: Credentials) -> None:
        ((self._key, value),) = credentials.metadata
        self._value = value.encode()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        # Kubernetes' probes cannot send a token, and learn nothing but that the port is served.
        if details.method == "/grpc.health.v1.Health/Check":
            return await continuation(details)
        given = next((value for key, value in details.invocation_metadata or () if key == self._key), "")
        if hmac.compare_digest(given.encode() if isinstance(given, str) else given, self._value):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


@contextlib.asynccontextmanager
async def _refusing(context: _Context) -> AsyncIterator[None]:
    """Ends a call with the core's reason for refusing it."""
    try:
        yield
    except UsageError as error:
        # The reason travels in a header, which gRPC limits to 8 KB after escaping.
        await context.abort(status_code(error), str(error).encode()[:2500].decode(errors="ignore"))


async def _refuse(messages: object, context: Any) -> None:
    error = AuthError("the token is wrong. Pass the service's token as token=, or set TOWERFEED_TOKEN.")
    await context.abort(status_code(error), str(error))


def _ignore_empty_wakeup(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
