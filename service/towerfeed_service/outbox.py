"""Collects what the core wants sent and done, until the server takes it after a poll."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from towerfeed_protos.errors import Error, to_failure
from towerfeed_protos.v1.coordinator_pb2 import Profile, RankUpdate, WorkerUpdate


@dataclass
class Commands:
    """The outcome of one poll. A connection is named by the id that the server gave it."""

    to_ranks: defaultdict[int, RankUpdate] = field(default_factory=lambda: defaultdict(RankUpdate))
    to_workers: defaultdict[int, WorkerUpdate] = field(default_factory=lambda: defaultdict(WorkerUpdate))
    profiles: dict[int, Profile] = field(default_factory=dict)
    hang_up: list[int] = field(default_factory=list)  # after the updates are sent
    replace: list[str] = field(default_factory=list)  # names of workers for the pool to kill and start anew
    pool_size: int | None = None  # applied before `replace`
    poll_in_s: float = math.inf  # at the latest, even if nothing happens

    def poll_by(self, seconds: float) -> None:
        self.poll_in_s = min(self.poll_in_s, seconds)


class Outbox:
    """The commands since the last poll. All that is said to one peer in that time becomes one message."""

    def __init__(self) -> None:
        self.commands = Commands()
        self._deferred: defaultdict[int, list[int]] = defaultdict(list)  # released chunks, by worker

    def rank(self, connection: int) -> RankUpdate:
        return self.commands.to_ranks[connection]

    def worker(self, connection: int) -> WorkerUpdate:
        update = self.commands.to_workers[connection]
        if deferred := self._deferred.pop(connection, None):
            update.released.extend(deferred)
        return update

    def release_later(self, connection: int, chunk: int) -> None:
        """Releases a chunk with the worker's next update. The worker makes no new rows before that update."""
        self._deferred[connection].append(chunk)

    def release_now(self, is_idle: Callable[[int], bool]) -> None:
        """Sends the deferred releases of idle workers, which may get no other update."""
        for connection in list(filter(is_idle, self._deferred)):
            self.worker(connection)

    def refuse(self, connection: int, error: Error) -> None:
        """Stops a rank at once."""
        self.rank(connection).stops.add(failure=to_failure(error))
        self.commands.hang_up.append(connection)

    def take(self) -> Commands:
        commands, self.commands = self.commands, Commands()
        return commands
