"""Connects to a running service, and opens feeds on it."""

import contextlib
import os
import re
import ssl
import time
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import grpc

from towerfeed._arguments import INT64_MAX, positive_number, whole_number
from towerfeed._feed.changes import ChangeWatch
from towerfeed._feed.control_stream import Endpoint
from towerfeed._feed.feed import Feed
from towerfeed._pipeline.message import to_proto
from towerfeed._pipeline.pipeline import Pipeline
from towerfeed._service import job_options, launchers
from towerfeed._service.status import JobStatus, Status, from_proto, job_from_proto
from towerfeed._state import State
from towerfeed_protos import PROTOCOL_VERSION, limits
from towerfeed_protos.errors import AuthError, ServiceError, UsageError, from_rpc_error
from towerfeed_protos.ordering.batch_split import BatchSplit
from towerfeed_protos.owners import describe_owner
from towerfeed_protos.transport.channels import DEFAULT_PORT, Credentials, split_address
from towerfeed_protos.v1.coordinator_pb2 import (
    CancelRequest,
    DescribeRequest,
    Join,
    Logs,
    LogsRequest,
    Profile,
    ProfileRequest,
    StatusRequest,
)
from towerfeed_protos.v1.coordinator_pb2_grpc import CoordinatorStub

_CALL_TIMEOUT_S = 10
_CONNECT_PAUSE_S = 0.2


class Service:
    """A handle on a running service, from which a trainer opens feeds. `connect` and `local` return one.

    It is a context manager. Closing it closes the feeds that it opened.
    """

    def __init__(self, address: str, credentials: Credentials, timeout_s: float) -> None:
        self._address, self._credentials = address, credentials
        self._in_process = False  # whether its workers are threads of this process
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._closed = False
        description = self._call("Describe", DescribeRequest(protocol_version=PROTOCOL_VERSION), patience_s=timeout_s)
        if description.protocol_version != PROTOCOL_VERSION:
            older = "service" if description.protocol_version < PROTOCOL_VERSION else "client"
            raise ServiceError(
                f"The service at {address} speaks protocol version {description.protocol_version} and this client "
                f"{PROTOCOL_VERSION}. The {older} is the older of the two: upgrade towerfeed there."
            )
        self._endpoint = Endpoint(address, credentials, description.rejoin_timeout_s)

    @property
    def address(self) -> str:
        """The "host:port" of the service."""
        return self._address

    def feed(
        self,
        pipeline: Pipeline,
        *,
        job: str | None = None,
        seed: int = 0,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int | None = None,
        data_rank: int | None = None,
        data_size: int | None = None,
        towers: int = 1,
        resume: State | None = None,
        allow_changes: bool = False,
        priority: float = 1,
        runtime_env: Mapping[str, Any] | None = None,
        join_timeout_s: float = 600,
        reconnect_s: float = limits.RECONNECT_S,
        timeout_s: float = 7200,
        _chunk_records: int = 0,
    ) -> Feed:
        """Joins a job as one rank, and returns the `Feed` of that rank's batches.

        This call returns at once. The first batch waits until the other ranks have joined.

        Args:
            pipeline: The pipeline to run. It must end in `batch` or `padded_batch`.
            job: A name that all the ranks of one run share. It is required when `world_size` is above 1.
            seed: Decides the order of the records and every random value.
            epochs: The number of epochs in the whole run, including any before `resume`. With None the feed never ends.
            rank: This trainer's number, from 0. The default comes from Ray Train's context, torchrun's variables or
                TF_CONFIG, or else, if `job` is given, from a running torch.distributed or jax.distributed.
            world_size: The number of trainers that share each step. The default comes from the same places, or else is
                1.
            data_rank: Which of the `data_size` parts of each step this rank gets. The default is `rank`. Ranks that
                hold pieces of one copy of the model, as in tensor or pipeline parallelism, pass the same number.
            data_size: The number of parts that each step is split into. The default is `world_size`.
            towers: The number of devices that each rank trains on. Every tower gets the same number of rows.
            resume: The `state` of a batch, or its JSON. The feed starts just after that batch.
            allow_changes: Whether `resume` may come from a mix of named sources that had other weights or sources.
                Each source that is unchanged goes on from where it was. A warning lists the changes.
            priority: Jobs that compete for the workers get their time in proportion to this number. Rank 0's counts.
            runtime_env: Variables and packages for this job's functions alone, in Ray's spelling:
                `{"env_vars": {"NAME": "value"}, "pip": ["pillow==11.0.0"]}`. Rank 0's counts.
            join_timeout_s: How long to wait for the other ranks to join.
            reconnect_s: How long the job waits for this rank once its connection has fallen silent. After a reset,
                which is also what a killed trainer causes, the job waits 5 seconds.
            timeout_s: How long to wait for any one batch. Allow for pauses, such as while another rank evaluates.
        """
        self._require_open()
        alone_on_purpose = world_size == 1 or data_size is not None
        rank, world_size = launchers.complete(job, rank, world_size)
        if world_size in (None, 1) and not alone_on_purpose:
            launchers.warn_if_among_others()
        join = Join(
            protocol_version=PROTOCOL_VERSION,
            cuts_steps=True,
            job=_job_name(job),
            world_size=whole_number("world_size", 1 if world_size is None else world_size, 1, limits.RANKS_MAX),
            rank=whole_number("rank", 0 if rank is None else rank, 0, limits.RANKS_MAX),
            towers=whole_number("towers", towers, 1, limits.TOWERS_MAX),
            seed=whole_number("seed", seed, -INT64_MAX - 1),
            epochs=None if epochs is None else whole_number("epochs", epochs, 0),
            join_timeout_s=positive_number("join_timeout_s", join_timeout_s),
            reconnect_s=positive_number("reconnect_s", reconnect_s),
            owner=job_options.this_process(),
            priority=job_options.checked_priority(priority),
            environment=job_options.environment(runtime_env),
            allow_changes=bool(allow_changes),
            chunk_records=_chunk_records,
            pipeline=to_proto(pipeline),
        )
        if join.rank >= join.world_size:
            raise UsageError(f"rank must be below world_size, which is {join.world_size}, not {join.rank}.")
        if join.world_size > 1 and (not job or rank is None):
            raise UsageError("With world_size above 1, pass rank=, and as job= a name that all the ranks share.")
        if (data_rank is None) != (data_size is None):
            raise UsageError("Pass data_rank= and data_size= together, or neither.")
        if data_size is not None:
            join.data_size = whole_number("data_size", data_size, 1, limits.RANKS_MAX)
            join.data_rank = whole_number("data_rank", data_rank, 0, limits.RANKS_MAX)
            if join.data_rank >= join.data_size:
                raise UsageError(f"data_rank must be below data_size, which is {data_size}, not {data_rank}.")
        _check_split(BatchSplit.of(join), join.pipeline.drop_remainder)
        if self._in_process and (join.environment.variables or join.environment.pip):
            raise UsageError(
                "With workers=0, functions run in this process, so runtime_env cannot apply. Use workers=1."
            )
        if join.rank:
            join.pipeline.ClearField("code")
            join.ClearField("environment")
        watch = None if join.rank else ChangeWatch(pipeline._functions, shares_modules=self._in_process)
        feed = Feed(self, self._endpoint, join, resume, positive_number("timeout_s", timeout_s), watch)
        self._feeds.add(feed)
        return feed

    def status(self) -> Status:
        """Returns a snapshot of the service's workers and jobs."""
        self._require_open()
        return from_proto(self._call("GetStatus", StatusRequest()))

    def cancel(self, job: str) -> JobStatus:
        """Stops a job and frees its workers. Each of its ranks raises `towerfeed.Cancelled`, which says who asked.

        Args:
            job: The job's name or, if several jobs have that name, its `attempt` from `status()`.

        Returns:
            The job's last status.
        """
        self._require_open()
        request = CancelRequest(job=_named(job), by=describe_owner(job_options.this_process()))
        return job_from_proto(self._call("Cancel", request).job)

    def logs(self, job: str) -> list[str]:
        """Returns the latest 1,000 lines that a job's functions have printed or logged on the workers, oldest first.

        Args:
            job: As for `cancel`. If no job of that name is running, it means the latest one that has ended.
        """
        return list(self._logs(job).lines)

    def close(self) -> None:
        """Closes the feeds that this handle opened. The service itself keeps running."""
        self._closed = True
        with contextlib.ExitStack() as stack:
            for feed in list(self._feeds):
                stack.callback(feed.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<towerfeed.{type(self).__name__} at {self._address}>"

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("The service is closed. Use it inside its `with` block.")

    def _logs(self, job: str, start: int = 0) -> Logs:
        self._require_open()
        logs: Logs = self._call("GetLogs", LogsRequest(job=_named(job), start=start))
        return logs

    def _profile(self, job: str, seconds: float) -> Profile:
        self._require_open()
        request = ProfileRequest(job=_named(job), seconds=seconds)
        profile: Profile = self._call("GetProfile", request, takes_s=seconds + limits.PROFILE_GRACE_S)
        return profile

    def _call(self, method: str, request: Any, patience_s: float = 0, takes_s: float = 0) -> Any:
        """Makes one call on a channel of its own, so that a handle holds no thread or socket between calls.

        It tries for `patience_s` to reach the service. `takes_s` is how long the service itself needs for the answer.
        """
        deadline = time.monotonic() + patience_s
        while True:
            timeout_s = min(_CALL_TIMEOUT_S, max(deadline - time.monotonic(), 1)) if patience_s else _CALL_TIMEOUT_S
            with self._credentials.channel(self._address) as channel:
                try:
                    call = getattr(CoordinatorStub(channel), method)
                    return call(request, metadata=self._credentials.metadata, timeout=timeout_s + takes_s)
                except grpc.RpcError as error:
                    absent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
                    if not absent or time.monotonic() >= deadline:
                        raise from_rpc_error(error, self._address) from None
            time.sleep(_CONNECT_PAUSE_S)


def connect(
    address: str | None = None,
    token: str | None = None,
    *,
    tls_ca: str | os.PathLike[str] | None = None,
    timeout_s: float = 30,
) -> Service:
    """Connects to a service that `towerfeed serve` or `towerfeed.local` runs, and returns a handle on it.

    Args:
        address: The service's "host:port". The default is the variable TOWERFEED_ADDRESS.
        token: The service's secret token. The default is the variable TOWERFEED_TOKEN.
        tls_ca: A PEM file with the certificate to trust. Giving one turns TLS on. The default is the variable
            TOWERFEED_TLS_CA.
        timeout_s: How long to wait for a service that is not up yet.
    """
    address = address or os.environ.get("TOWERFEED_ADDRESS")
    if not address:
        raise UsageError(
            "No address: pass one such as 'towerfeed:7460', set TOWERFEED_ADDRESS, or use towerfeed.local()."
        )
    parts = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(?::(\d{1,5}))?", str(address).strip())
    if not parts or not 0 < int(parts[2] or DEFAULT_PORT) < 65536:
        raise UsageError(f"The address must be 'host:port', such as 'towerfeed:7460', not {address!r}.")
    address = f"{parts[1]}:{parts[2] or DEFAULT_PORT}"
    token = token or os.environ.get("TOWERFEED_TOKEN", "")
    if not isinstance(token, str) or not token.strip():
        raise AuthError(
            "No token: pass it as a string, or set TOWERFEED_TOKEN. `towerfeed serve` says where it keeps its own."
        )
    tls_ca = tls_ca or os.environ.get("TOWERFEED_TLS_CA")
    try:
        pem = Path(tls_ca).read_text("utf-8-sig") if tls_ca else None
        credentials = Credentials(token.strip(), pem, split_address(address)[0])
        credentials.tls_context()
    except (OSError, ssl.SSLError, TypeError, ValueError) as error:
        raise UsageError(f"tls_ca must be a PEM file of certificates, and {tls_ca} is not: {error}") from None
    return Service(address, credentials, positive_number("timeout_s", timeout_s))


def _job_name(job: str | None) -> str:
    if job is not None and not (isinstance(job, str) and job.isprintable() and len(job) <= limits.NAME_CHARS_MAX):
        raise UsageError(f"job must be a string of up to {limits.NAME_CHARS_MAX} printable characters, not {job!r}.")
    return job or ""


def _named(job: str) -> str:
    if not job:
        raise UsageError("Name the job: pass its name or its attempt, as service.status().jobs gives them.")
    return _job_name(job)


def _check_split(split: BatchSplit, drop_remainder: bool) -> None:
    """Warns if every step will have padding rows, or raises if `drop_remainder` forbids them."""
    size, towers = split.batch_size, split.data_size * split.towers
    even = split.tower_rows * towers
    if even == size:
        return
    problem = f"A batch of {size} does not divide evenly over {towers} towers in all"
    if drop_remainder:
        raise UsageError(f"{problem}, and drop_remainder=True allows no padding. Use a batch of {even}.")
    warnings.warn(
        f"{problem}, so every step has padding rows. Apply batch.mask or a Loader's weight, or use a batch of {even}.",
        stacklevel=3,
    )
