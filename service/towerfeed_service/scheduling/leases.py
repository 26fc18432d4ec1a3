"""Records which worker has which work: grants leases, takes results, and takes back what workers lose."""

import itertools
import logging
from collections.abc import Iterator

from towerfeed_protos.errors import PipelineError, from_failure
from towerfeed_protos.v1.coordinator_pb2 import Hello, Task, TaskResult
from towerfeed_service.jobs.attempt import Attempt
from towerfeed_service.outbox import Outbox
from towerfeed_service.scheduling.accounts import Account
from towerfeed_service.scheduling.worker_state import BackgroundLease, JobProcess, Lease, Worker
from towerfeed_service.settings import Settings
from towerfeed_service.stream.tasks import FAILURES_TO_FAIL, Chunk, SetupTask, Work

_log = logging.getLogger(__name__)
_SETUP_S = 0.25  # what a setup task is expected to take
_EXCLUDE_S = 300
_SLOW_FACTOR = 4
_RACES_LOST_MAX = 3


class Leases:
    """The pool's workers, with the work and the rows that each one has. The `Dispatcher` decides what to grant."""

    def __init__(self, settings: Settings, outbox: Outbox, incarnation: int) -> None:
        self.workers: dict[int, Worker] = {}
        self.processes: dict[int, JobProcess] = {}
        self.addresses: dict[int, str] = {}  # of the row servers of the processes that have loaded their jobs
        self.now = 0.0  # as of the latest event
        self.accounts: dict[Attempt, Account] = {}
        self.stuck: dict[JobProcess, Lease] = {}  # with a lease that is overdue; the watchdog keeps this
        self.free: dict[Worker, None] = {}  # an ordered set of the workers that can take another lease
        self.hosts: dict[str, list[Worker]] = {}  # by the cache that they share
        self._settings, self._outbox, self._incarnation = settings, outbox, incarnation
        self._ids: Iterator[int] = itertools.count(1)

    def add_worker(self, id: int, hello: Hello, now: float) -> None:
        self.workers[id] = worker = Worker(id, hello, idle_since=now)
        self.free[worker] = None
        self.hosts.setdefault(hello.cache, []).append(worker)
        self._outbox.worker(id).incarnation = self._incarnation

    def add_attempt(self, attempt: Attempt) -> None:
        self.accounts[attempt] = Account(attempt.priority, min((a.used_s for a in self.accounts.values()), default=0.0))

    def remove_attempt(self, attempt: Attempt) -> None:
        """Has an attempt's processes killed, whatever they are doing."""
        del self.accounts[attempt]
        if attempt.planned:
            for chunk in attempt.backlog.live.values():
                chunk.retired = True
                self.release(chunk)
        for worker in self.workers.values():
            if process := worker.processes.get(attempt):
                self._outbox.worker(worker.id).unloaded.append(process.id)
                self._take_back(process, [], failures=0)
                self._send(worker)

    def release(self, chunk: Chunk) -> None:
        """Has every worker drop the chunk, or not start it."""
        for id in chunk.workers:
            self._outbox.worker(id).released.append(chunk.id)
        if process := self.processes.get(chunk.holder):
            holder = process.worker
            self._outbox.release_later(holder.id, chunk.id)
            holder.drop(chunk)
            self._note_free_worker(holder)

    def tell_idle_workers(self) -> None:
        """Tells idle workers of their released chunks. Busy ones hear of theirs with their next task."""
        self._outbox.release_now(lambda id: id not in self.workers or not self.workers[id].leases)

    def grant(self, worker: Worker, attempt: Attempt, work: Work, now: float) -> None:
        """Leases work to a worker, behind whatever that worker already has."""
        # Before anything is changed, so that an error here leaves the worker's other jobs as they were.
        if isinstance(work, Chunk):
            sizer = attempt.backlog.sizer(work)
            task = Task(chunk=work.task(sizer.bytes_limit))
            task.chunk.read_records = sizer.read_records(work.records)
            expected_s, expected_bytes = sizer.seconds(work.records), sizer.queued_bytes(work.records)
        else:
            task, expected_s, expected_bytes = work.task, _SETUP_S, 0
        lease = Lease(next(self._ids), attempt, work, task, now, work.failures, expected_s, expected_bytes)
        self.accounts[attempt].charge(lease, expected_s)
        work.workers.append(worker.id)
        if not worker.leases:
            worker.idle_s = worker.idle_until(now)
        if not (process := self._process(worker, attempt)).leases:
            process.began = process.progressed = now
        worker.leases.append(lease)
        self._send(worker)

    def grant_background(self, worker: Worker, attempt: Attempt, setup: SetupTask, now: float) -> None:
        """Has a worker run a setup task beside its leases."""
        worker.last_background = id = next(self._ids)
        worker.background[id] = BackgroundLease(attempt, setup, progressed=now)
        setup.placed[worker.hello.cache] += 1
        process = self._process(worker, attempt)
        self._outbox.worker(worker.id).tasks.add(id=id, job=process.id).MergeFrom(setup.task)

    def set_aside(self, process: JobProcess) -> None:
        """Lets other jobs use a worker while one job's long task goes on there."""
        process.worker.aside.add(process.attempt)
        self._send(process.worker)

    def finish(self, worker: Worker, result: TaskResult, now: float) -> None:
        """Takes a task's result. A repeated or late one is ignored."""
        if lease := next((lease for lease in worker.leases if lease.id == result.task), None):
            self._end(worker, lease, now)
            attempt, work = lease.attempt, lease.work
        elif background := worker.background.pop(result.task, None):
            attempt, work = background.attempt, background.setup
        else:
            return
        if lease:
            self.accounts[attempt].charge(lease, result.seconds)
        for warning in result.warnings:
            attempt.warn_once(warning)
        with attempt.isolated():
            if result.HasField("failure"):
                raise from_failure(result.failure)
            if lease and isinstance(work, Chunk):
                self._finish_chunk(worker, lease, work, result)
            elif isinstance(work, SetupTask) and work.done:
                attempt.catalog.workers = len(self.workers)
                work.done(result.shards.shards, worker.hello)
                if not attempt.planned and attempt.catalog.complete:
                    attempt.plan(self._incarnation)
            else:
                worker.loaded[attempt], work.failures = True, 0
                self.addresses[worker.processes[attempt].id] = result.address or worker.hello.address
                self._note_free_worker(worker)

    def awaited(self) -> set[Worker]:
        """Returns the workers that are making what some job's next step needs."""
        heads = [attempt.awaited for attempt in self.accounts if attempt.planned and attempt.starved]
        return {self.workers[id] for chunks in heads for chunk in chunks for id in chunk.workers}

    def drain(self, worker: Worker, now: float) -> None:
        """Gives a worker no more work. The watchdog dismisses it once its rows are fetched."""
        if worker.drain_deadline is None:
            _log.info("Draining %s.", worker)
            worker.drain_deadline = now + self._settings.drain_timeout_s
            self.free.pop(worker, None)

    def exclude(self, process: JobProcess, rank: int, now: float) -> None:
        """Moves an attempt's chunks off a worker that one of its ranks cannot reach, if there is any other."""
        worker, attempt, address = process.worker, process.attempt, self.addresses.get(process.id)
        excluded = self.accounts[attempt].excluded
        if any(id != worker.id and excluded.get(id, 0) <= now for id in self.workers):
            excluded[worker.id] = now + _EXCLUDE_S
            attempt.warn_once(f"Rank {rank} cannot reach {worker} at {address}. Other workers take over.")
            for chunk in [chunk for chunk, owner in worker.held.items() if owner is attempt]:
                self.release(chunk)
                self._put_back(worker, attempt, chunk)

    def end_process(self, process: JobProcess, how: str, failures: int) -> None:
        """Takes everything back from a job process that has crashed or hung. The job's next task there starts another.

        Args:
            process: The process, which is killed if it is still there.
            how: Completes "its process ...".
            failures: They count against the task that it was running.
        """
        worker, attempt = process.worker, process.attempt
        self.accounts[attempt].last_loss = f"The last time, its process {how}."
        attempt.warn_once(f"The job's process on {worker} {how}. A new one takes its work over.")
        self._outbox.worker(worker.id).unloaded.append(process.id)
        self._take_back(process, process.leases[:1], failures)
        self._send(worker)

    def remove_worker(self, worker: Worker, why: str, failures: int) -> None:
        """Takes everything back from a worker, and has it replaced. `failures` count against what it was running."""
        if failures:
            _log.warning("Lost %s: %s.", worker, why)
        else:
            _log.info("Dismissed %s: %s.", worker, why)
        del self.workers[worker.id]
        self.free.pop(worker, None)
        self.hosts[worker.hello.cache].remove(worker)
        if not self.hosts[worker.hello.cache]:
            del self.hosts[worker.hello.cache]
        self._outbox.commands.hang_up.append(worker.id)
        self._outbox.commands.replace.append(worker.hello.name)
        for account in self.accounts.values():
            account.excluded.pop(worker.id, None)
        # A death may have swallowed the result of the task before the one that caused it, so both are suspects. A task
        # that takes a whole worker down, as by filling its memory, has mostly run for long.
        suspects = [lease for lease in worker.leases if lease.attempt in worker.aside] or list(worker.leases)
        for process in list(worker.processes.values()):
            self._take_back(process, suspects, failures)

    def _process(self, worker: Worker, attempt: Attempt) -> JobProcess:
        """Returns an attempt's process on a worker, and has the worker start one if there is none."""
        if attempt not in worker.processes:
            process = JobProcess(next(self._ids), worker, attempt)
            worker.processes[attempt] = self.processes[process.id] = process
            self._outbox.worker(worker.id).starts.add(
                id=process.id, attempt=attempt.id, environment=attempt.join.environment
            )
        return worker.processes[attempt]

    def _take_back(self, process: JobProcess, suspects: list[Lease], failures: int) -> None:
        """Forgets a job process, and offers its rows and its tasks again unless its attempt is over."""
        worker, attempt, leases = process.worker, process.attempt, process.leases
        del self.processes[process.id], worker.processes[attempt]
        self.addresses.pop(process.id, None)
        self.stuck.pop(process, None)
        worker.aside.discard(attempt)
        was_loading = worker.loaded.pop(attempt, None) is not None
        if account := self.accounts.get(attempt):
            account.loads -= was_loading
            account.free_workers.forget(worker)
            attempt.ranks.announce_gone(process.id)
        for chunk in [chunk for chunk, owner in worker.held.items() if owner is attempt]:
            worker.drop(chunk)
            self._put_back(worker, attempt, chunk)
        worker.held_bytes.pop(attempt, None)
        for lease in leases:
            self._remove(worker, lease)
            if lease.sent and lease in suspects:
                lease.work.failures = max(lease.work.failures, lease.failures + failures)
            self._put_back(worker, attempt, lease.work)
        for id in [id for id, background in worker.background.items() if background.attempt is attempt]:
            setup = worker.background.pop(id).setup
            setup.failures += bool(failures and not suspects)  # with a lease, a record may have been the cause
            self._put_back(worker, attempt, setup)

    def _put_back(self, worker: Worker, attempt: Attempt, work: Work) -> None:
        if attempt not in self.accounts:
            return
        attempt.leases_lost += 1
        with attempt.isolated():
            if isinstance(work, Chunk):
                attempt.backlog.put_back(work)
            elif work.failures >= FAILURES_TO_FAIL:
                loss = self.accounts[attempt].last_loss
                raise PipelineError(f"Workers keep dying or hanging while {work.doing}; the last was {worker}. {loss}")
            elif work.done:
                attempt.catalog.queue(work, first=True)

    def _finish_chunk(self, worker: Worker, lease: Lease, chunk: Chunk, result: TaskResult) -> None:
        attempt = lease.attempt
        if not result.HasField("chunk"):
            attempt.backlog.put_back(chunk)  # it was released before it ran, and may have been lost since
        elif not chunk.wanted:
            self._outbox.worker(worker.id).released.append(chunk.id)
            if lease.beaten_s is not None and result.seconds > _SLOW_FACTOR * lease.beaten_s + 0.5:
                worker.races_lost += 1
            if worker.races_lost >= _RACES_LOST_MAX:
                self.remove_worker(worker, "it is much slower than the others", failures=0)
        elif result.chunk.oversized and chunk.result is None:
            attempt.backlog.split_oversized(chunk, result)
        elif lease.beaten_s is not None:
            # The winner is lost, but this worker has been told to drop its rows.
            self._outbox.worker(worker.id).released.append(chunk.id)
            attempt.backlog.put_back(chunk)
        else:
            again = chunk.result is not None
            attempt.backlog.computed(chunk, result)
            attempt.throughput.add_chunk(result)
            worker.chunks_done += 1
            worker.races_lost = 0
            for rival in (other for id in chunk.workers for other in self.workers[id].leases if other.work is chunk):
                rival.beaten_s = result.seconds
            self.release(chunk)
            if chunk.rows:
                worker.hold(chunk, attempt)
                if again:
                    attempt.ranks.announce_move(chunk.id, chunk.holder)

    def _note_free_worker(self, worker: Worker) -> None:
        if worker in self.free:
            for attempt, loaded in worker.loaded.items():
                if loaded and (account := self.accounts.get(attempt)):
                    account.free_workers.note(worker)

    def _end(self, worker: Worker, lease: Lease, now: float) -> None:
        self._remove(worker, lease)
        process = worker.processes[lease.attempt]
        process.began = process.progressed = now
        worker.aside.discard(lease.attempt)
        self.stuck.pop(process, None)
        self._send(worker)

    def _remove(self, worker: Worker, lease: Lease) -> None:
        worker.leases.remove(lease)
        lease.work.workers.remove(worker.id)
        worker.idle_since = self.now

    def _send(self, worker: Worker) -> None:
        """Sends a worker the leases that it may start, and drops those that are no longer wanted."""
        for lease in list(worker.leases):
            if lease.sent or (lease.failures and lease not in worker.in_turn[:1]):
                continue  # work that has failed before waits until it has the worker to itself
            if isinstance(lease.work, Chunk) and not lease.work.wanted:
                self._remove(worker, lease)
                continue
            lease.sent, process = True, worker.processes[lease.attempt]
            if lease.failures:
                process.began = process.progressed = self.now
            task = self._outbox.worker(worker.id).tasks.add(id=lease.id, job=process.id)
            task.MergeFrom(lease.task)
            if isinstance(lease.work, Chunk):
                lease.work.list_shards(task.chunk, process.told)
            if isinstance(lease.work, Chunk) and lease.work.failures >= FAILURES_TO_FAIL and lease.work.result is None:
                task.chunk.blame = (
                    "this record crashes each worker that runs it, or hangs it for over "
                    f"{self._settings.record_timeout_s:g} s. Remove the record or mend the function; "
                    "towerfeed.local(workers=0) runs it under a debugger. " + self.accounts[lease.attempt].last_loss
                ).strip()
        if worker.free:
            self.free[worker] = None
            self._note_free_worker(worker)
        else:
            self.free.pop(worker, None)
