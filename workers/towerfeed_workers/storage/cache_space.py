"""Keeps a cache folder within its budget and its disk, for all the processes that share the folder."""

import contextlib
import fcntl
import math
import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ENTRY = re.compile(r"[0-9a-f]{32}\.(index|data|raw|outputs)")
_OURS = re.compile(ENTRY.pattern + r"(\.\w+\.part|\.lock)?")  # nothing else in the folder is ever removed
_USAGE_FILE = "towerfeed.usage"
_USAGE = struct.Struct("<qq")  # the bytes in the folder, and how many more may be written before the next sweep
_LOCK_WAIT_S = 20
_PAUSE_MIN_S, _PAUSE_MAX_S = 0.00001, 0.001  # between tries for the lock, which is mostly held for microseconds
# A sweep lists the whole folder, so each one makes room for this part of the budget in advance.
_SWEEPS_PER_BUDGET = 64


class _Entry(NamedTuple):
    """A finished entry. Entries sort in the order of their eviction."""

    used_ns: int
    name: str
    size_bytes: int


class CacheSpace:
    """One process's access to the count of the bytes in a cache folder. The count is in a file, under a lock.

    A writer reserves bytes and extends its file to hold them while it has the lock, and writes them afterwards. So a
    sweep, which counts the files' sizes anew, misses no write that is under way.
    """

    def __init__(self, folder: Path, budget_bytes: int, trusted_since: float = math.inf) -> None:
        """The first write sweeps the folder, unless another process has updated the count since the given time."""
        self._folder, self._budget_bytes, self._trusted_since = folder, budget_bytes, trusted_since
        self._thread_lock = threading.Lock()
        self._usage = -1  # the descriptor of the usage file, while the lock is held
        self._has_swept = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other threads and processes from reserving or sweeping. Makes the folder if it is missing."""
        with self._thread_lock:
            self._usage = self._lock_usage_file()
            try:
                yield
            finally:
                # A process that was forked meanwhile shares the lock, so closing alone might not release it.
                fcntl.flock(self._usage, fcntl.LOCK_UN)
                os.close(self._usage)

    def reserve(self, size_bytes: int, unused_since_ns: float = math.inf) -> bool:
        """Counts `size_bytes` as used, and evicts entries if need be. Returns False if they do not fit the budget.

        Only entries that were last used before `unused_since_ns` are evicted. The caller holds the lock.
        """
        stored = os.pread(self._usage, _USAGE.size, 0)
        self._has_swept = self._has_swept or os.fstat(self._usage).st_mtime > self._trusted_since
        used_bytes, room_bytes = _USAGE.unpack(stored) if self._has_swept and len(stored) == _USAGE.size else (0, -1)
        # Another service may have stored the count, and its budget may be larger.
        if size_bytes > min(room_bytes, self._budget_bytes - used_bytes):
            used_bytes, room_bytes = self._sweep(size_bytes, unused_since_ns)
        fits: bool = size_bytes <= room_bytes
        if fits:
            used_bytes, room_bytes = used_bytes + size_bytes, room_bytes - size_bytes
        os.pwrite(self._usage, _USAGE.pack(used_bytes, room_bytes), 0)
        return fits

    def evict(self, size_bytes: int) -> bool:
        """Evicts at least `size_bytes` if it can, for a write that found the disk full. Returns whether it evicted any.

        This takes no lock, since a full disk may have no room for the usage file. The count is then too high until the
        next sweep, which is safe.
        """
        entries = self._survey()[1]
        for entry in entries:
            remove(self._folder / entry.name)
            if (size_bytes := size_bytes - entry.size_bytes) <= 0:
                break
        return any(not (self._folder / entry.name).exists() for entry in entries[:1])

    def _lock_usage_file(self) -> int:
        path, deadline = self._folder / _USAGE_FILE, time.monotonic() + _LOCK_WAIT_S
        pause_s = _PAUSE_MIN_S
        while True:
            if not os.path.isdir(self._folder):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
                if try_lock(descriptor):
                    stack.pop_all()
                    return descriptor
            if time.monotonic() > deadline:
                # The holder is frozen. The others go on with a new file, which costs one sweep.
                path.unlink(missing_ok=True)
                deadline = time.monotonic() + _LOCK_WAIT_S
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _PAUSE_MAX_S)

    def _sweep(self, size_bytes: int, unused_since_ns: float) -> tuple[int, int]:
        """Evicts until `size_bytes` fit the budget and the disk. Returns the bytes in use, and the room for more."""
        used_bytes, entries = self._survey()
        disk_bytes = self._disk_free_bytes()
        spare_bytes = int(min(self._budget_bytes, used_bytes + disk_bytes)) // _SWEEPS_PER_BUDGET
        wanted_bytes = max(size_bytes, spare_bytes)
        for entry in entries:
            # The disk keeps some space for others. Its space comes back late if the evicted file is still open.
            fits = used_bytes + wanted_bytes <= self._budget_bytes and wanted_bytes + spare_bytes <= disk_bytes
            if fits or entry.used_ns >= unused_since_ns:
                break
            remove(self._folder / entry.name)
            used_bytes -= entry.size_bytes
            disk_bytes += entry.size_bytes
        self._has_swept = True
        # Only the budget refuses a write in advance. Whether the disk has room shows when the bytes are written.
        return used_bytes, min(wanted_bytes, self._budget_bytes - used_bytes)

    def _survey(self) -> tuple[int, list[_Entry]]:
        """Removes what killed writers left. Returns the bytes in the folder, and its entries, least recent first."""
        used_bytes, entries = _USAGE.size, []
        for name in filter(_OURS.fullmatch, os.listdir(self._folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._folder / name)
                if ENTRY.fullmatch(name):
                    entries.append(_Entry(status.st_mtime_ns, name, status.st_size))
                else:
                    with open(self._folder / name, "r+b") as file:  # NFS locks only a file that is open for writing
                        if try_lock(file.fileno()):
                            remove(self._folder / name)
                            continue
                used_bytes += status.st_size
        return used_bytes, sorted(entries)

    def _disk_free_bytes(self) -> float:
        disk = os.statvfs(self._folder)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf  # some file systems report no size


def try_lock(descriptor: int) -> bool:
    """Takes the exclusive lock on a file that is open for writing, unless another has it. Returns whether it did."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
