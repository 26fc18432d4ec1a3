"""The program of a fork server: a process that has imported libraries, never uses them, and forks when it is asked to.

Its argument is the descriptor of a socket to the worker. It says "ready" there, and then answers one request at a time:

- `job`, with descriptors, forks a job process. The answer is its pid.
- `library NAME`, with a socket, forks another server that also imports that library. The answer is its pid.
- `end PID` kills a child and all that it started. The answer is its exit code, or "running" if it has yet to end.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from towerfeed_workers.processes import job_main, linux

_REQUEST_BYTES_MAX, _DESCRIPTORS_MAX = 256, 4


def serve(descriptor: int) -> None:
    """Answers requests until the worker hangs up, and then kills every child."""
    linux.set_name("towerfeed-fork")
    gc.freeze()  # otherwise each child's collector would touch, and so copy, every page of the libraries' objects
    gc.enable()  # `_serve_with` has turned it off
    children: set[int] = set()  # each keeps its pid until it is reaped here, so a kill cannot hit a stranger
    with socket.socket(fileno=descriptor) as worker, contextlib.suppress(ConnectionError):
        worker.send(b"ready")
        while (received := socket.recv_fds(worker, _REQUEST_BYTES_MAX, _DESCRIPTORS_MAX))[0]:
            (kind, _, argument), descriptors = received[0].decode().partition(" "), received[1]
            if kind == "end":
                worker.send(_end(int(argument), children).encode())
                continue
            for one in descriptors:
                os.set_inheritable(one, False)
            if not (pid := os.fork()):
                worker.close()
                _become(*((job_main.run,) if kind == "job" else (_serve_with, argument)), *descriptors)
            children.add(pid)
            for one in descriptors:
                os.close(one)
            worker.send(str(pid).encode())
    for pid in list(children):
        _end(pid, children)


def _become(program: Callable[..., None], *arguments: object) -> NoReturn:
    """Runs a child's program, and exits without returning into the parent's loop."""
    try:
        os.setpgid(0, 0)
        linux.die_with_parent()
        program(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve_with(library: str, descriptor: int) -> None:
    gc.disable()  # an import leaves little garbage, and looking for it takes up to a tenth of the time
    importlib.import_module(library)
    sys.stdout.flush()  # or each child would print it again
    if threading.active_count() == 1:  # a fork would leave a thread's locks held for ever
        serve(descriptor)


def _end(pid: int, children: set[int]) -> str:
    for kill in (os.kill, os.killpg):  # a child that has only just been forked has no group yet
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    ended, status = os.waitpid(pid, os.WNOHANG)
    children.discard(ended)
    return str(os.waitstatus_to_exitcode(status)) if ended else "running"


if __name__ == "__main__":
    linux.wake_when_parent_ends()  # it must see the socket's end, and kill its children
    os.set_inheritable(int(sys.argv[1]), False)
    serve(int(sys.argv.pop()))
    os._exit(0)
