"""The coordinator as a state machine with no I/O: events and the time go in, and commands come out."""

import functools
import itertools

from towerfeed_protos import PROTOCOL_VERSION, limits
from towerfeed_protos.errors import Cancelled, LimitError
from towerfeed_protos.v1.coordinator_pb2 import (
    CancelReply,
    CancelRequest,
    Join,
    Logs,
    LogsRequest,
    ProfileRequest,
    Progress,
    RankMessage,
    Status,
    WorkerMessage,
)
from towerfeed_service.jobs.attempt import Attempt
from towerfeed_service.jobs.isolation import isolated
from towerfeed_service.jobs.join_checks import check_join
from towerfeed_service.jobs.register import Register
from towerfeed_service.jobs.rendezvous import Joiner, Rendezvous
from towerfeed_service.outbox import Commands, Outbox
from towerfeed_service.report import describe_jobs
from towerfeed_service.scheduling.autoscaler import Autoscaler
from towerfeed_service.scheduling.dispatcher import Dispatcher
from towerfeed_service.scheduling.leases import Leases
from towerfeed_service.scheduling.profiler import Profiler
from towerfeed_service.scheduling.watchdog import Watchdog
from towerfeed_service.scheduling.worker_state import Worker
from towerfeed_service.settings import Settings

TICK_S = 0.1  # `poll` must be called at least this often
_TICK_S_PER_WORKER = 0.0005  # a tick looks at every worker and chunk, so a large pool gets fewer


class Coordinator:
    """All the state of one running service.

    Its caller gives each connection an id above zero that is never used again, passes on each event, and calls `poll`
    afterwards. An exception while one job is served fails that job alone.
    """

    def __init__(self, settings: Settings, incarnation: int) -> None:
        """`incarnation` is a random number that tells this coordinator's chunks from those of an earlier one."""
        self._incarnation = incarnation
        self._ids = itertools.count(1)
        self._outbox = Outbox()
        self._rendezvous = Rendezvous(self._outbox, settings.regather_timeout_s)
        self._leases = Leases(settings, self._outbox, incarnation)
        self._dispatcher = Dispatcher(settings, self._leases)
        self._watchdog = Watchdog(settings, self._leases, self._dispatcher)
        self._autoscaler = Autoscaler(settings, self._leases, self._outbox)
        self._settings = settings
        self._profiler = Profiler(self._leases, self._outbox)
        self._register = Register()
        self._ranks: dict[int, tuple[Attempt, int]] = {}  # the attempt and the rank of each connection
        self._awaited: set[Worker] = set()  # as of the last poll
        self._heard: dict[int, float] = {}  # when each rank's latest message came, or each worker's first
        self._next_tick = self._polled = 0.0
        self._has_news = False  # since the last poll

    def from_rank(self, connection: int, message: RankMessage, now: float) -> None:
        self._note_event(now)
        body = message.WhichOneof("body")
        is_first, self._heard[connection] = connection not in self._heard, now
        if body == "join" and is_first:
            self._outbox.rank(connection)  # even an empty update tells the rank that it has reached a coordinator
            with isolated(message.join.job, functools.partial(self._outbox.refuse, connection)):
                self._join(connection, message.join, now)
            return
        if member := self._member(connection):
            with member[0].isolated():
                self._from_present_rank(*member, message, now)
        elif body == "leave":
            self._rendezvous.remove(connection)
            self._outbox.commands.hang_up.append(connection)

    def from_worker(self, connection: int, message: WorkerMessage, now: float) -> None:
        self._note_event(now)
        body, worker = message.WhichOneof("body"), self._leases.workers.get(connection)
        process = self._leases.processes.get(message.process)
        if body == "hello" and connection not in self._heard:
            self._heard[connection] = now
            if message.hello.protocol_version == PROTOCOL_VERSION:
                self._leases.add_worker(connection, message.hello, now)
            else:
                self._outbox.commands.hang_up.append(connection)
        elif worker and body == "result":
            self._leases.finish(worker, message.result, now)
        elif process and body == "advancing":
            process.progressed = now
        elif process and body == "crashed":
            self._leases.end_process(process, message.crashed, failures=1)
        elif body == "output":
            self._register.add_output(message.output)
        elif body == "samples":
            self._profiler.add(message.samples)
        elif worker and body == "background_advancing" and message.background_advancing in worker.background:
            worker.background[message.background_advancing].progressed = now
        elif worker and body == "draining":
            self._leases.drain(worker, now)

    def disconnected(self, connection: int, now: float) -> None:
        self._note_event(now)
        unheard_s = now - self._heard.pop(connection, now)
        self._rendezvous.remove(connection)
        if worker := self._leases.workers.get(connection):
            self._leases.remove_worker(worker, "its connection ended", failures=1)
        if member := self._member(connection):
            member[0].ranks.disconnect(member[1], unheard_s, now)
        self._ranks.pop(connection, None)

    def poll(self, now: float) -> Commands:
        """Acts on the events since the last call, and on the time. Returns what is to be sent and done."""
        passed_s, self._polled, self._leases.now = now - self._polled, now, now
        for worker in self._awaited:
            worker.awaited_s += passed_s
        if now >= self._next_tick:
            self._tick(now)
        for attempt in list(self._register.live.values()):
            if attempt.ranks.present and attempt.ranks.are_due(now, self._has_news):
                with attempt.isolated():
                    self._advance(attempt, now)
            if not attempt.needs_workers and attempt in self._leases.accounts:
                self._leases.remove_attempt(attempt)
            if not attempt.ranks.present:
                self._register.end(attempt)
        self._dispatcher.grant_all(now)
        self._awaited, self._has_news = self._leases.awaited(), False
        return self._outbox.take()

    def status(self) -> Status:
        workers, queue_bytes_max = self._leases.workers.values(), self._settings.queue_bytes_max
        return Status(
            workers=[worker.status(self._polled, queue_bytes_max) for worker in workers],
            jobs=describe_jobs(self._register.live.values(), self._leases, self._settings) + self._rendezvous.status(),
            ended=self._register.ended,
        )

    def cancel(self, request: CancelRequest) -> CancelReply:
        """Stops a job's ranks. This and the next two raise UsageError unless the request names exactly one attempt."""
        gathering = self._rendezvous.status()
        id = self._register.find(request.job, gathering)
        by = "".join(filter(str.isprintable, request.by[: 3 * limits.NAME_CHARS_MAX])) or "somebody"
        if attempt := self._register.live.get(id):
            attempt.fail(Cancelled(f"Job {attempt.name!r} was cancelled by {by}."))
            return CancelReply(job=attempt.status())
        job = next(job for job in gathering if job.attempt == id)
        self._rendezvous.cancel(id, error := Cancelled(f"Job {job.name!r} was cancelled by {by}."))
        job.phase, job.error, job.verdict = "cancelled", str(error), ""
        self._register.keep(job, error, [])
        return CancelReply(job=job)

    def logs(self, request: LogsRequest) -> Logs:
        return self._register.logs(request, self._rendezvous.status())

    def profile(self, connection: int, request: ProfileRequest, now: float) -> None:
        """Starts a profile. A later poll's commands have it under `connection`."""
        self._profiler.start(connection, self._register.live[self._register.find(request.job)], request.seconds, now)

    def _note_event(self, now: float) -> None:
        self._leases.now, self._has_news = now, True

    def _member(self, connection: int) -> tuple[Attempt, int] | None:
        """Returns a connection's attempt and rank, unless that rank has left or has moved to another connection."""
        attempt, number = self._ranks.get(connection, (None, 0))
        rank = attempt.ranks.present.get(number) if attempt else None
        return (attempt, number) if attempt and rank and rank.connection == connection else None

    def _from_present_rank(self, attempt: Attempt, rank: int, message: RankMessage, now: float) -> None:
        body = message.WhichOneof("body")
        if body == "progress":
            attempt.ranks.report(rank, message.progress)
        elif body == "consumption":
            attempt.throughput.add_report(rank, message.consumption)
            attempt.ranks.report(rank, Progress(received=message.consumption.received))
        elif body == "leave":
            attempt.leave(rank, message.leave)
        elif (process := self._leases.processes.get(message.unreachable)) and process.attempt is attempt:
            self._leases.exclude(process, rank, now)

    def _tick(self, now: float) -> None:
        workers = self._leases.workers
        self._next_tick = now + max(TICK_S / 2, _TICK_S_PER_WORKER * len(workers))
        self._leases.tell_idle_workers()
        self._rendezvous.expire(now)
        self._watchdog.check(now)
        self._profiler.check(now)
        for attempt in self._register.live.values():
            with attempt.isolated():
                attempt.check_cut_off(now)
                attempt.fit_pause(len(workers))
            attempt.throughput.tick(now, sum(worker.loaded.get(attempt, False) for worker in workers.values()))
        self._autoscaler.check(now)

    def _advance(self, attempt: Attempt, now: float) -> None:
        attempt.ranks.update_slowest(now)
        if attempt.planned and attempt in self._leases.accounts:
            for chunk in attempt.advance():
                self._leases.release(chunk)
        attempt.ranks.announce_slowest(now)

    def _join(self, connection: int, join: Join, now: float) -> None:
        check_join(join)
        if attempt := self._register.rejoined_by(join):
            attempt.rejoin(Joiner(connection, join, now, timeout_s=0))
            self._ranks[connection] = attempt, join.rank
            return
        if not self._rendezvous.awaits(join) and len(self._register.live) + len(self._rendezvous) >= limits.JOBS_MAX:
            raise LimitError(f"The service is at its limit of {limits.JOBS_MAX} jobs. Close a feed, or start another.")
        if joiners := self._rendezvous.add(connection, join, now):
            with self._rendezvous.isolated(joiners):
                self._start(joiners)

    def _start(self, joiners: list[Joiner]) -> None:
        before_restart = max(joiner.join.roster.attempt for joiner in joiners)
        id = before_restart or f"{self._incarnation:016x}"[:12] + f"-{next(self._ids)}"
        attempt = Attempt(id, joiners, self._outbox, self._ids, self._leases.addresses, self._settings.queue_bytes_max)
        self._register.add(attempt)
        self._leases.add_attempt(attempt)
        self._ranks.update({joiner.connection: (attempt, joiner.join.rank) for joiner in joiners})
