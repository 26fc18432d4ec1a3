"""Judges a simulated run from what its ranks saw. It imports nothing of the product."""

from dataclasses import dataclass, field

BAD, KILLER = "bad", "killer"
LEAD_STEPS = 32


@dataclass
class Dataset:
    counts: list  # for each epoch and record: its examples, BAD or KILLER
    batch: int
    drop: bool
    skips_max: int


@dataclass
class Launch:
    """One start of all of a job's ranks."""

    first_step: int
    towers: int
    received: list  # for each rank: (epoch, count, rows) of each step
    endings: dict = field(default_factory=dict)  # rank: None at the proper end, or an error's text
    killed: list = field(default_factory=list)
    lead: int = 0  # the furthest that a rank ever was past the slowest


def true_steps(data):
    """The steps as (epoch, rows), and a text that the error after them must hold, if there is one."""
    steps = []
    for epoch, counts in enumerate(data.counts):
        rows, skipped, error = [], 0, None
        for record, count in enumerate(counts):
            skipped += count == BAD
            if count == KILLER or skipped > data.skips_max:
                error = f"{count} record {record} of epoch {epoch}"
                break
            rows += [(epoch, record, example) for example in range(0 if count == BAD else count)]
        usable = len(rows) - len(rows) % data.batch if data.drop else len(rows)
        cuts = [(epoch, rows[start : start + data.batch]) for start in range(0, usable, data.batch)]
        if error or not cuts:
            return steps + cuts[:-1], error or f"Epoch {epoch} has"
        steps += cuts
    return steps, None


def share(rows, rank, world_size, towers):
    dealt = [len(rows[tower :: world_size * towers]) for tower in range(world_size * towers)]
    start = sum(dealt[: rank * towers])
    return rows[start : start + sum(dealt[rank * towers : (rank + 1) * towers])] or rows[:1]


def check(data, launches):
    steps, error = true_steps(data)
    for launch in launches:
        assert launch.lead <= LEAD_STEPS, f"a rank was {launch.lead} steps ahead"
        for rank, received in enumerate(launch.received):
            world_size = len(launch.received)
            expected = [
                (e, len(rows), share(rows, rank, world_size, launch.towers)) for e, rows in steps[launch.first_step :]
            ]
            assert received == expected[: len(received)], f"rank {rank} got {received}, not {expected}"
            if rank in launch.killed:
                continue
            assert rank in launch.endings, f"rank {rank} hangs"
            ending = launch.endings[rank]
            properly = len(received) == len(expected) and (error in ending if error and ending else ending == error)
            # Told of a dead rank, or of another that the death has since ended.
            bereft = launch.killed and ending and "rank" in ending.lower()
            assert properly or bereft, (
                f"rank {rank} ended after {len(received)} of {len(expected)} steps with {ending!r}"
            )
    assert not launches[-1].killed, "the job was never run to its end"
