"""Judges a simulated run from what its ranks saw. It imports nothing of the product."""

import itertools
import random
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.system import oracle

BAD, KILLER = "bad", "killer"
LEAD_STEPS = 32


class Record(NamedTuple):
    component: int
    pass_number: int
    shard: int
    number: int


@dataclass
class Dataset:
    """A simulated job's data and pipeline. Within a window, the stand-in workers read shard after shard."""

    shards: list  # for each component of a mix, or for the one source: each shard's number of records
    windows: list  # for each of them: its window_shards, or 0
    weights: list  # empty unless it is a mix
    epoch_source: int
    blocks: tuple  # None, ("examples", n) or ("buckets", steps)
    seed: int
    epochs: int
    batch: int
    drop: bool
    skips_max: int
    outcomes: list  # each record gives one of these: a number of examples, or BAD
    group: int = 1  # the records in each group of a map_groups, which here reverses their examples
    skip: int = 0  # examples
    pack: tuple = None  # a row's length, and the block of best fit or 0
    periods: dict = None  # of a mix by examples: the weights, by the number of their first example
    take: int = 0  # rows, after packing or a mix by examples
    killer: Record = None  # it kills each worker that runs it
    known: dict = field(default_factory=dict)

    def count(self, record):
        if record not in self.known:
            self.known[record] = random.Random(hash((*record, *self.shards[0]))).choice(self.outcomes)
        if self.periods and not record.number:  # a pass without an example would end the job
            return 1
        return KILLER if record == self.killer else self.known[record]


@dataclass
class Launch:
    """One start of all of a job's ranks."""

    first_step: int
    towers: int
    parts: list  # for each rank: which part of a step it gets
    received: list  # for each rank: (epoch, count, rows) of each step
    endings: dict = field(default_factory=dict)  # rank: None at the proper end, or an error's text
    killed: list = field(default_factory=list)
    lead: int = 0  # the furthest that a rank ever was past the slowest


def length(row):
    record, example = row
    return (record.number * 7 + record.shard * 3 + example) % 5


def tokens(row):
    return [(row, token) for token in range(length(row) + 1)]


def endless_records(data, component, first_pass=0):
    shards = list(enumerate(data.shards[component]))
    seed = oracle.words(b"track", 1, data.seed, component)[0] >> 1 if data.weights else data.seed
    for pass_number in itertools.count(first_pass):
        order = oracle.permuted(shards, b"shards", seed, pass_number) if data.windows[component] else shards
        yield from (Record(component, pass_number, shard, n) for shard, records in order for n in range(records))


def epochs_of_records(data):
    components = [endless_records(data, component) for component in range(len(data.shards))]
    turns = oracle.turns_of(data.weights or [1])
    for _ in range(data.epochs):
        records, left = [], sum(data.shards[data.epoch_source])
        while left:
            records.append(next(components[component := next(turns)]))
            left -= component == data.epoch_source
        yield records


def as_rows(data, records):
    rows = ((record, example) for record in records for example in range(data.count(record)))
    if not data.pack:
        return rows
    length, block = data.pack
    return oracle.best_fit(map(tokens, rows), length, block) if block else oracle.packed(map(tokens, rows), length)


def epochs_of_rows(data):
    """Yields each epoch's rows where the job packs or mixes by examples. Such a job has no bad record."""

    def rows_of(component, epoch):
        if component != data.epoch_source:
            records = endless_records(data, component, epoch << 32)
            if not (data.pack and data.pack[1]):
                return as_rows(data, records)
            passes = itertools.groupby(records, lambda record: record.pass_number)  # a block ends with its pass
            return (row for _, one in passes for row in as_rows(data, one))
        return as_rows(data, itertools.islice(endless_records(data, component, epoch), sum(data.shards[component])))

    if data.periods:
        return itertools.islice(oracle.epochs_of_rows(rows_of, data.periods, data.epoch_source, data.take), data.epochs)
    return (list(as_rows(data, records))[: data.take or None] for records in epochs_of_records(data))


def epochs_of_examples(data):
    """Yields each epoch's examples, and a text that the error after them must hold, if there is one."""
    for records in epochs_of_records(data):
        rows, skipped, error = [], 0, None
        for group in oracle.cut(records, data.group):
            made = []
            for record in group:
                count = data.count(record)
                skipped += count == BAD
                if count == KILLER or skipped > data.skips_max:
                    named = group[0] if count == KILLER else record
                    error = f"{data.count(named)} {named}"
                    break
                made += [(record, example) for example in range(0 if count == BAD else count)]
            if error:
                break
            rows += made[::-1] if data.group > 1 else made
        yield rows[data.skip :], error


_GAVE_UP = re.compile("did not (come back after|join within)")


def true_steps(data):
    """The steps as (epoch, rows), and a text that the error after them must hold, if there is one."""
    steps = []
    in_rows = data.pack or data.periods
    for epoch, (rows, error) in enumerate(
        ((r, None) for r in epochs_of_rows(data)) if in_rows else epochs_of_examples(data)
    ):
        if data.blocks:
            kind, size = data.blocks
            if error:  # the block in which it falls is never complete
                rows = sum(oracle.cut(rows, size * data.batch if kind == "buckets" else size)[:-1], [])  # noqa: RUF017
            rows = oracle.reordered(rows, data.blocks, data.batch, length, data.seed, epoch)
        usable = len(rows) - len(rows) % data.batch if data.drop else len(rows)
        cuts = [(epoch, cut) for cut in oracle.cut(rows[:usable], data.batch)]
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
            part, parts = launch.parts[rank], len(set(launch.parts))
            expected = [
                (e, len(rows), share(rows, part, parts, launch.towers)) for e, rows in steps[launch.first_step :]
            ]
            assert received == expected[: len(received)], f"rank {rank} got {received}, not {expected}"
            if rank in launch.killed:
                continue
            assert rank in launch.endings, f"rank {rank} hangs"
            ending = launch.endings[rank]
            properly = len(received) == len(expected) and (error in ending if error and ending else ending == error)
            # Told of a dead rank, or of another that the death has since ended.
            bereft = launch.killed and ending and "rank" in ending.lower()
            # It has every step, but was cut off while the others heard of the end and left, and then the coordinator
            # was restarted. Nobody is left who knows of the end, so an error is all that it can get.
            # If it never heard which attempt it was in, it waits for the others as for new ranks.
            stranded = len(received) == len(expected) and _GAVE_UP.search(ending or "")
            others = [other for number, other in launch.endings.items() if number != rank]
            stranded = stranded and any(not _GAVE_UP.search(other or "") for other in others)
            assert properly or bereft or stranded, (
                f"rank {rank} ended after {len(received)} of {len(expected)} steps with {ending!r}"
            )
    assert not launches[-1].killed, "the job was never run to its end"
