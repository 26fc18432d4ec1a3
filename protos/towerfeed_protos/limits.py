"""The limits that docs/guarantees.md states."""

from towerfeed_protos.errors import LimitError

MIB = 1 << 20
GIB = 1 << 30

RECORD_BYTES_MAX = 1 * GIB
READ_BYTES_MAX = 256 * MIB  # what one chunk of several records may read
INFLATED_SHARD_BYTES_MAX = 64 * GIB
STEP_BYTES_MAX = 4 * GIB  # one rank's part of a step
HEADER_BYTES_MAX = 32 * MIB
PIPELINE_BYTES_MAX = 128 * MIB
MESSAGE_BYTES_MAX = 2 * PIPELINE_BYTES_MAX  # a pipeline and its list of shards
BATCH_SIZE_MAX = 1 << 20
BLOCK_EXAMPLES_MAX = 1 << 22
PACK_LENGTH_MAX = 1 << 24
PACK_BLOCK_MAX = 1 << 16  # the coordinator packs a block in one go, and serves no other job meanwhile
SOURCES_MAX = 4096
LATER_WEIGHTS_MAX = 1 << 18  # in all of a mix's sets of weights
MIX_PERIOD_MAX = 100_000  # what a mix's weights may add up to, as whole numbers
WINDOW_SHARDS_MAX = 4096
SHARDS_MAX = 500_000
FILES_MAX = 20_000_000  # of a source that reads each file as one record
RANKS_MAX = 4096
TOWERS_MAX = 1024
JOBS_MAX = 256
SKIPPED_RECORDS_MAX = 1_000_000
PRIORITY_MIN, PRIORITY_MAX = 0.001, 1000
NAME_CHARS_MAX = 256  # of a job, a user or a host
LOG_LINES_MAX = 1000  # that are kept for each attempt
LOG_LINE_CHARS_MAX = 1000
PROFILE_S_MAX = 300
PROFILE_GRACE_S = 10  # how long the coordinator waits for a worker's samples once they are due

# A worker runs one task at a time. Once a task has run for this long, other jobs' tasks may run beside it.
TURN_S = 0.5
# How long a job waits for a rank whose connection was reset, and by default for one whose connection fell silent.
RESET_WAIT_S = 5
RECONNECT_S = 60

# The prefetch limit: a rank may fetch this many steps past the last one that the slowest rank has received.
LEAD_STEPS = 32
# It grows with the speed of a job that has one rank, which cannot drift, or so many that they report only rarely.
LEAD_STEPS_MAX = 1024
CONSUMPTION_EVERY_S = 1  # how often a rank reports what it has measured


def ranks_pause_s(world_size: int) -> float:
    """Returns the least time between two messages to or from a rank. A job then sends about 1,000 a second each way."""
    return min((world_size - 1) / 1000, 0.25)


def check_bytes(what: str, size_bytes: int, limit_bytes: int, remedy: str) -> None:
    if size_bytes > limit_bytes:
        raise LimitError(f"{what} is {size_bytes:,} bytes, over the limit of {limit_bytes:,}. {remedy}")


def check_step_bytes(size_bytes: int) -> None:
    check_bytes("One rank's part of a step", size_bytes, STEP_BYTES_MAX, "Use a smaller batch, or more ranks.")
