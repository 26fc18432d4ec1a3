"""Serves the queue's rows to trainers, and cached indexes to other workers, all on one thread."""

import asyncio
import contextlib
import socket
import ssl

from towerfeed_protos.channels import Credentials
from towerfeed_protos.limits import GIB
from towerfeed_protos.link import Link, frame
from towerfeed_protos.loop_thread import LoopThread
from towerfeed_protos.tensors import FrameError
from towerfeed_protos.v1.rows_pb2 import RowHeader, RowRequest
from towerfeed_workers.cache import Cache
from towerfeed_workers.queue import Queue

_STRANGERS_MAX = 256  # connections that have not shown the token yet
_ACCEPT_PAUSE_S = 0.1
_PEER_SILENCE_S = 2
_INDEX_BYTES_MAX = 4 * GIB
# A trainer may rightly be quiet for hours, so the kernel is left to notice one whose host has gone.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class RowServer:
    def __init__(
        self, listener: socket.socket, queue: Queue, cache: Cache, credentials: Credentials, tls: ssl.SSLContext | None
    ) -> None:
        self._queue, self._cache, self._credentials, self._tls = queue, cache, credentials, tls
        self._listener = listener
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._strangers: dict[asyncio.Task[None], None] = {}  # oldest first
        self._conversations: set[asyncio.Task[None]] = set()
        self._thread = LoopThread("towerfeed-rows", self._accept)
        self._thread.start()

    def close(self) -> None:
        self._thread.stop()
        self._listener.close()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                sock, _ = await loop.sock_accept(self._listener)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE.items():
                    if hasattr(socket, option):
                        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
                link = Link(sock, silence_s=None)
            except OSError:  # out of descriptors, or reset before it was accepted
                await asyncio.sleep(_ACCEPT_PAUSE_S)
                continue
            task = asyncio.create_task(self._converse(link))
            self._conversations.add(task)
            task.add_done_callback(self._conversations.discard)
            self._strangers[task] = None
            if len(self._strangers) > _STRANGERS_MAX:
                next(iter(self._strangers)).cancel()
            await asyncio.sleep(0)  # a flood of connections must not starve the ones being served

    async def _converse(self, link: Link) -> None:
        with contextlib.closing(link), contextlib.suppress(OSError, FrameError):
            try:
                await link.admit(self._credentials, self._tls)
            finally:
                del self._strangers[asyncio.current_task()]  # type: ignore[arg-type]
            while True:
                await self._answer(link, await link.receive_message(RowRequest))

    async def _answer(self, link: Link, request: RowRequest) -> None:
        if not request.index:
            header, payload = self._queue.answer(request)
        elif index := self._cache.read(request.index) if request.index.endswith(".index") else None:
            header, payload = RowHeader(packed_bytes=[len(index)]), [index]
        else:
            header, payload = RowHeader(missing=True), []
        await link.send([frame(header), *payload])


class Peers:
    """Asks other workers for indexes. Any failure means only that this worker scans the shard itself."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._tls = credentials.tls_context()
        self._silent: set[str] = set()

    def ask(self, address: str, name: str) -> bytes | None:
        if address in self._silent:
            return None
        try:
            return asyncio.run(self._fetch(address, name))
        except (OSError, FrameError):
            self._silent.add(address)
            return None

    async def _fetch(self, address: str, name: str) -> bytes | None:
        with contextlib.closing(await Link.open(address, self._credentials, self._tls, _PEER_SILENCE_S)) as link:
            await link.send([frame(RowRequest(index=name))])
            header = await link.receive_message(RowHeader)
            if len(header.packed_bytes) != 1 or header.packed_bytes[0] > _INDEX_BYTES_MAX:
                return None
            return bytes(await link.receive(header.packed_bytes[0]))
