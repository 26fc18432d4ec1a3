"""Acts on the passing of time: long, hung and straggling tasks, drains, and a pool with no worker."""

from towerfeed_protos.errors import ServiceError
from towerfeed_protos.limits import TURN_S
from towerfeed_service.jobs.attempt import Attempt
from towerfeed_service.scheduling.dispatcher import Dispatcher
from towerfeed_service.scheduling.leases import Leases
from towerfeed_service.scheduling.worker_state import JobProcess, Lease
from towerfeed_service.settings import Settings
from towerfeed_service.stream.tasks import Chunk

_OVERDUE_S = 1.0
_OVERDUE_FACTOR = 6  # a lease waits behind another of the same size, and records differ
_NO_WORKER_WARNINGS_S = (5, 60)  # the first after this long, then one this often


class Watchdog:
    """Checks every deadline of the pool, once a tick."""

    def __init__(self, settings: Settings, leases: Leases, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._settings = settings
        self._leases = leases
        self._without_workers: dict[int, tuple[float, float]] = {}  # attempt number: since when, and the next warning

    def check(self, now: float) -> None:
        self._check_workers(now)
        for attempt in self._leases.accounts:
            with attempt.isolated():
                self._check_straggler(attempt, now)
        self._check_empty_pool(now)

    def _check_workers(self, now: float) -> None:
        leases = self._leases
        leases.stuck.clear()
        for process in list(leases.processes.values()):
            self._check_process(process, now)
        for worker in list(leases.workers.values()):
            deadline = worker.drain_deadline
            if deadline is not None and (now > deadline or not (worker.leases or worker.held)):
                leases.remove_worker(worker, "it has drained", failures=0)
        for account in leases.accounts.values():
            account.excluded = {id: until for id, until in account.excluded.items() if until > now}

    def _check_process(self, process: JobProcess, now: float) -> None:
        leases, worker, attempt, limit_s = (
            self._leases,
            process.worker,
            process.attempt,
            self._settings.record_timeout_s,
        )
        running = next((lease for lease in worker.leases if lease.attempt is attempt and lease.sent), None)
        hung = [one for one in worker.background.values() if one.attempt is attempt and now - one.progressed > limit_s]
        if running and now - process.progressed > limit_s:
            leases.end_process(process, f"made no progress for {limit_s:g} s", failures=2)
        elif hung:
            # A thread cannot be stopped, so its whole process is. That is no failure of its other work.
            for background in hung:
                background.setup.failures += 2
            leases.end_process(process, f"hung while {hung[0].setup.doing}", failures=0)
        elif running:
            if now - process.progressed > _OVERDUE_S and now - process.progressed > _allowance_s(running):
                leases.stuck[process] = running
            if now - process.began > TURN_S and len(leases.accounts) > 1:
                leases.accounts[attempt].charge(running, max(running.charged_s, now - process.began))
                leases.set_aside(process)

    def _check_straggler(self, attempt: Attempt, now: float) -> None:
        """Leases the chunk that an attempt needs first to a second worker, if it is overdue."""
        head = attempt.backlog.head() if attempt.planned else None
        if head and len(head.workers) == 1:
            lease = next(lease for lease in self._leases.workers[head.workers[0]].leases if lease.work is head)
            # A chunk that has failed before and is running now is left to show whether it hangs.
            if now - lease.granted > _allowance_s(lease) and not (lease.failures and lease.sent):
                self._dispatcher.grant_again(attempt, head, now)

    def _check_empty_pool(self, now: float) -> None:
        first_s, every_s = _NO_WORKER_WARNINGS_S
        limit_s = self._settings.no_worker_timeout_s
        earlier, self._without_workers = self._without_workers, {}
        if self._leases.workers:
            return
        for attempt in self._leases.accounts:
            since, warn_at = earlier.get(attempt.number, (now, now + first_s))
            if now - since > limit_s:
                attempt.fail(
                    ServiceError(
                        f"The service has had no workers for {limit_s:g} s. Look at its log, and at whether the Ray "
                        "cluster has free CPUs; then resume from the last saved state."
                    )
                )
            elif now >= warn_at:
                attempt.warn(f"The service has no workers. Waiting up to {limit_s - (now - since):.0f} s more for one.")
                warn_at = now + every_s
            self._without_workers[attempt.number] = since, warn_at


def _allowance_s(lease: Lease) -> float:
    """Returns how long a lease may take before it is overdue."""
    # The latest estimate counts if it is lower. A slow worker's own last result may have raised the lease's estimate.
    work = lease.work
    expected_s = (
        lease.attempt.backlog.sizer(work).seconds(work.records) if isinstance(work, Chunk) else lease.expected_s
    )
    return _OVERDUE_S + _OVERDUE_FACTOR * min(lease.expected_s, expected_s)
