"""The coordinator's account of one worker: its job processes, its leases and its queue."""

from collections import Counter
from dataclasses import dataclass, field

from towerfeed_protos.limits import TURN_S
from towerfeed_protos.v1.coordinator_pb2 import Hello, Task, WorkerStatus
from towerfeed_service.jobs.attempt import Attempt
from towerfeed_service.stream.tasks import Chunk, SetupTask, Told, Work

_LEASES_MAX = 2  # one running and one at hand, so that the worker never waits for the coordinator
_JOB_SHARE = 4  # a job may fill this part of a queue, so that a paused one leaves room for others


@dataclass(eq=False)
class Lease:
    """One task that a worker has been given, and has not answered yet."""

    id: int
    attempt: Attempt
    work: Work
    task: Task
    granted: float
    failures: int  # of the work, when this was granted
    expected_s: float
    expected_bytes: int
    charged_s: float = 0.0  # to its attempt's account
    sent: bool = False
    beaten_s: float | None = None  # what another worker took to finish the same chunk first


@dataclass(eq=False)
class BackgroundLease:
    """A setup task that a worker runs beside its other leases."""

    attempt: Attempt
    setup: SetupTask
    progressed: float  # when it was granted, or its last heartbeat came


@dataclass(eq=False)
class JobProcess:
    """The process in which one worker runs one attempt's tasks and holds their rows. Ranks know it by its id."""

    id: int
    worker: "Worker"
    attempt: Attempt
    began: float = 0.0  # when its running task began
    progressed: float = 0.0  # when that task began, or last showed progress
    told: Told = field(default_factory=dict)

    @property
    def leases(self) -> list[Lease]:
        """Its leases, in the order in which it runs them."""
        return [lease for lease in self.worker.leases if lease.attempt is self.attempt]

    def is_on_time(self, now: float) -> bool:
        """Returns whether its running task has taken no longer than such tasks do."""
        return any(now - self.began < TURN_S + 2 * lease.expected_s for lease in self.leases[:1])


@dataclass(eq=False)
class Worker:
    """What the coordinator knows of one connected worker."""

    id: int
    hello: Hello
    leases: list[Lease] = field(default_factory=list)
    idle_since: float = 0.0  # if it has no lease
    processes: dict[Attempt, JobProcess] = field(default_factory=dict)
    aside: set[Attempt] = field(default_factory=set)  # whose running task has had its turn, so others run beside it
    held: dict[Chunk, Attempt] = field(default_factory=dict)
    held_bytes: Counter[Attempt] = field(default_factory=Counter)
    loaded: dict[Attempt, bool] = field(default_factory=dict)  # False while it is still loading
    drain_deadline: float | None = None
    races_lost: int = 0  # in a row, to a second worker with the same chunk
    chunks_done: int = 0
    background: dict[int, BackgroundLease] = field(default_factory=dict)  # by task
    last_background: int = 0  # the id of its latest background task, so that workers take turns
    idle_s: float = 0.0  # before `idle_since`
    awaited_s: float = 0.0  # in all, while a job's next step needed a chunk that it was making

    @property
    def in_turn(self) -> list[Lease]:
        """The leases that a new one would wait for."""
        return [lease for lease in self.leases if lease.attempt not in self.aside] if self.aside else self.leases

    @property
    def free(self) -> bool:
        """Whether it can take another lease."""
        return self.drain_deadline is None and _has_place(self.in_turn)

    def takes_more_of(self, attempt: Attempt) -> bool:
        """Returns whether a free worker can take a lease of this attempt, whose own may have been set aside."""
        return attempt not in self.aside or _has_place(self.processes[attempt].leases)

    def has_room(self, attempt: Attempt, size_bytes: int, queue_bytes_max: int) -> bool:
        """Returns whether a chunk of this size fits. An attempt's only chunk fits unless the queue is full."""
        own, total = self.held_bytes[attempt], sum(self.held_bytes.values())
        for lease in self.leases:
            total += lease.expected_bytes
            own += lease.expected_bytes if lease.attempt is attempt else 0
        if not own:
            return total < queue_bytes_max
        return own + size_bytes <= queue_bytes_max // _JOB_SHARE and total + size_bytes <= queue_bytes_max

    def hold(self, chunk: Chunk, attempt: Attempt) -> None:
        assert chunk.result is not None
        chunk.holder = self.processes[attempt].id
        self.held[chunk] = attempt
        self.held_bytes[attempt] += chunk.result.size_bytes

    def drop(self, chunk: Chunk) -> None:
        assert chunk.result is not None
        chunk.holder = 0
        self.held_bytes[self.held.pop(chunk)] -= chunk.result.size_bytes

    def idle_until(self, now: float) -> float:
        """Returns how long it has had no task, in all."""
        return self.idle_s + (0.0 if self.leases else max(0.0, now - self.idle_since))

    def status(self, now: float, queue_bytes_max: int) -> WorkerStatus:
        return WorkerStatus(
            hello=self.hello,
            queued_bytes=self.held_bytes.total(),
            queued_chunks=len(self.held),
            chunks_done=self.chunks_done,
            draining=self.drain_deadline is not None,
            queue_bytes_max=queue_bytes_max,
            idle_s=self.idle_until(now),
            awaited_s=self.awaited_s,
        )

    def __str__(self) -> str:
        return f"worker {self.hello.name} (pid {self.hello.pid} on {self.hello.host})"


def _has_place(leases: list[Lease]) -> bool:
    """Returns whether a lease may queue behind these. None queues behind work that has failed before."""
    return not leases or (len(leases) < _LEASES_MAX and not leases[-1].failures)
