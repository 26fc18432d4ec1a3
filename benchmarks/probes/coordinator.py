"""The coordinator's CPU time under a large job: the real server, and in another process the stand-ins that drive it."""

import asyncio
import contextlib
import json
import resource
import statistics
import sys
import time

from benchmarks.probes.stand_ins import JOBS
from towerfeed_protos.transport.channels import Credentials
from towerfeed_protos.v1.coordinator_pb2 import Status
from towerfeed_service.server import Server
from towerfeed_service.settings import Settings

_WARM_UP_S, _WARM_UP_S_MAX = 15, 30  # the first at the job's full pace, and the second by the clock
_START_S_MAX = 180

# The workers, ranks, job and queue's MB of each case. A larger queue allows larger chunks.
CASES = {
    "1,000 workers": (1000, 256, "images", 1024),
    "5,000 workers": (5000, 1024, "images", 1024),
    "5,000 workers, queues of 8 GB": (5000, 1024, "images", 8192),
    "200 steps a second": (100, 256, "fast", 1024),
    "cheap records": (1000, 256, "tokens", 1024),
    "cheap records, queues of 16 GB": (1000, 256, "tokens", 16384),
    "windows": (1000, 256, "windows", 1024),
    "a packed mix": (1000, 256, "packed", 1024),
}


def _steps(status: Status) -> int:
    return min((step for job in status.jobs for step in job.received.values()), default=0)


def _steps_per_s(before: Status, after: Status) -> float:
    """Returns the pace of the median rank, by its own clock."""
    ranks = zip(before.jobs[0].ranks, after.jobs[0].ranks, strict=True)
    return statistics.median((b.total.steps - a.total.steps) / (b.total.seconds - a.total.seconds) for a, b in ranks)


def _chunks(status: Status) -> int:
    return sum(worker.chunks_done for worker in status.workers)


async def measure(
    workers: int, ranks: int, seconds: float, job: str = "images", queue_mb: str = "1024"
) -> dict[str, float]:
    server = Server(Settings(queue_bytes_max=int(queue_mb) << 20), Credentials("token"), None)
    step_s = JOBS[job].steps(workers, ranks)[1]
    port = await server.start("127.0.0.1", 0)
    serving = asyncio.create_task(server.run())
    arguments = f"127.0.0.1:{port}", str(workers), str(ranks), job
    stand_ins = await asyncio.create_subprocess_exec(sys.executable, "-m", "benchmarks.probes.stand_ins", *arguments)

    async def until_step(step: float) -> None:
        while _steps(server.status()) < step:
            assert stand_ins.returncode is None, "the stand-ins have failed"
            await asyncio.sleep(1)

    try:
        await asyncio.wait_for(until_step(1), _START_S_MAX)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(until_step(_WARM_UP_S / step_s), _WARM_UP_S_MAX)
        before, began, began_cpu = server.status(), time.monotonic(), time.process_time()
        await asyncio.sleep(seconds)
        cpu_s, passed_s = time.process_time() - began_cpu, time.monotonic() - began
        status = server.status()
        assert len(status.workers) == workers and not status.jobs[0].leases_lost
    finally:
        serving.cancel()
        with contextlib.suppress(ProcessLookupError):
            stand_ins.kill()
        await stand_ins.wait()
    return {
        "cores": cpu_s / passed_s,
        "steps_per_s": _steps_per_s(before, status),
        "of_wanted": _steps_per_s(before, status) * step_s,
        "chunks_per_s": (_chunks(status) - _chunks(before)) / passed_s,
    }


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(json.dumps(asyncio.run(measure(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), *sys.argv[4:]))))
