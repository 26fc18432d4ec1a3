"""Fetches pieces from one worker, over one pipelined connection."""

import asyncio
import collections
import contextlib
import ssl
from typing import NamedTuple, Protocol

from towerfeed._assembly import Assembly
from towerfeed_protos.channels import Credentials
from towerfeed_protos.errors import Error
from towerfeed_protos.link import Link
from towerfeed_protos.tensors import FrameError
from towerfeed_protos.v1.rows_pb2 import RowHeader

_SILENCE_S = 5
# Requests in flight must fit the sockets' buffers, or both ends could block in a send.
_IN_FLIGHT_BYTES_MAX = 16 << 10


class Request(NamedTuple):
    step: Assembly
    pieces: list[int]
    frame: bytes


class Listener(Protocol):
    def answered(self, client: "RowClient", request: Request, held: bool) -> None: ...

    def broke(self, client: "RowClient", error: Exception) -> None: ...


class RowClient:
    """Lives as long as its connection. It is a task, not a thread: a trainer may face a thousand workers."""

    def __init__(
        self, worker: int, address: str, credentials: Credentials, tls: ssl.SSLContext | None, listener: Listener
    ):
        self.worker = worker
        self._unsent: collections.deque[Request] = collections.deque()
        self._sent: collections.deque[Request] = collections.deque()
        self._wake = asyncio.Event()
        self._listener = listener
        self._task = asyncio.create_task(self._run(address, credentials, tls))

    def ask(self, request: Request) -> None:
        self._unsent.append(request)
        self._wake.set()

    def close(self) -> None:
        """Hands every unanswered piece back to its step."""
        self._task.cancel()
        for requests in (self._sent, self._unsent):
            for request in requests:
                request.step.unasked += request.pieces
            requests.clear()

    async def _run(self, address: str, credentials: Credentials, tls: ssl.SSLContext | None) -> None:
        try:
            with contextlib.closing(await Link.open(address, credentials, tls, _SILENCE_S)) as link:
                while True:
                    await self._wake.wait()
                    self._wake.clear()
                    while self._unsent or self._sent:
                        await self._send(link)
                        await self._receive(link)
        except (OSError, FrameError, Error, MemoryError) as error:
            self._listener.broke(self, error)

    async def _send(self, link: Link) -> None:
        frames = []
        room = _IN_FLIGHT_BYTES_MAX - sum(len(request.frame) for request in self._sent)
        while self._unsent and (not self._sent or len(self._unsent[0].frame) <= room):
            self._sent.append(self._unsent.popleft())
            frames.append(self._sent[-1].frame)
            room -= len(frames[-1])
        await link.send(frames)

    async def _receive(self, link: Link) -> None:
        header = await link.receive_message(RowHeader)
        request = self._sent[0]
        if not header.missing:
            await request.step.receive(link, request.pieces, header)
        self._sent.popleft()
        self._listener.answered(self, request, not header.missing)
