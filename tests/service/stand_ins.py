"""The simulator's workers and ranks: they keep to the protocol, and a row is only its own name."""

import copy
import itertools
import struct

from tests.service.checker import BAD, KILLER, Launch, Record, length, tokens
from tests.service.random_jobs import pipeline_of, random_dataset
from tests.system.oracle import cut
from towerfeed_protos import PROTOCOL_VERSION
from towerfeed_protos.ordering.batch_split import BatchSplit, data_rank_of
from towerfeed_protos.ordering.mix_schedule import schedule
from towerfeed_protos.v1.coordinator_pb2 import Hello, Join, Leave, Progress, RankMessage, TaskResult, WorkerMessage
from towerfeed_protos.v1.pipeline_pb2 import Failure, Position
from towerfeed_workers.known_windows import KnownWindows


class Worker:
    def __init__(self, world, name):
        self.name, self.core, self.running = name, world.core, True
        self.slowness, self.unreachable_until = 1, 0
        self.incarnation, self.hangs_next_download, self.hangs_next_task = None, False, False
        self.held, self.jobs, self.inboxes = {}, {}, {}  # chunk: process and rows; process: its data; and its tasks
        self._world, self._wanted, self._windows = world, set(), KnownWindows()
        self._connection = world.connect_worker(self)
        hello = Hello(protocol_version=PROTOCOL_VERSION, name=name, address=name, cache_bytes=1 << 30)
        hello.cache = f"host-{world.random.randrange(3)}"
        self._connection.send(WorkerMessage(hello=hello))

    def die(self, noticed_s=0):
        self.running = False
        self._connection.close(noticed_s)
        self._world.after(noticed_s + 0.25, self._world.replace, self)

    def drain(self):
        self._connection.send(WorkerMessage(draining=True))

    def crash(self, id):
        """Ends a job process as a segfault would."""
        self._end(id)
        self._connection.send(WorkerMessage(process=id, crashed="crashed"))

    def receive(self, _, update):
        if update is None:
            self.running = False
        if not self.running:
            return
        self.incarnation = self.incarnation or update.incarnation
        self._windows.complete(update)
        self.inboxes.update({start.id: [] for start in update.starts})
        for chunk in update.released:
            self.held.pop(chunk, None)
            self._wanted.discard(chunk)
        for task in (task for task in update.tasks if task.job in self.inboxes):
            self._wanted.add(task.chunk.chunk)
            if not task.background:
                (inbox := self.inboxes[task.job]).append(task)
                assert len(inbox) <= 2, "more than two leases"
                if len(inbox) == 1:
                    self._begin(task.job)
            elif self.hangs_next_download:
                self.hangs_next_download = False
            else:
                self._world.after(min(self._world.random.expovariate(20) * self.slowness, 20), self._download, task)
        for id in update.unloaded:
            self._end(id)

    def _end(self, id):
        self.inboxes.pop(id, None)
        self.jobs.pop(id, None)
        self.held = {chunk: entry for chunk, entry in self.held.items() if entry[0] != id}

    def _begin(self, id):
        if self.hangs_next_task:
            self.hangs_next_task = False
        elif inbox := self.inboxes[id]:
            seconds = self._world.random.expovariate(50) * self.slowness
            self._world.after(min(seconds, 20), self._finish, id, seconds, inbox[0].chunk.chunk in self._wanted)

    def _finish(self, id, seconds, wanted):
        if not self.running or id not in self.inboxes:
            return
        task = self.inboxes[id].pop(0)
        result = TaskResult(task=task.id, seconds=seconds)
        if task.HasField("list"):
            data, component = self._data(task.list)
            for number in range(len(data.shards[component])):
                result.shards.shards.add(path=b"/%d" % number, size_bytes=1)
        elif task.HasField("index"):
            self._index(task.index, result)
        elif task.HasField("load"):
            pipeline = task.load.pipeline
            self.jobs[task.job], _ = self._data((pipeline.parts or [pipeline])[0].source)
        elif wanted and not self._compute(task.job, task.chunk, result.chunk):
            # A record that takes a whole worker down could rightly be taken for another job's.
            return self.die() if len(self._world.jobs) == 1 and self._world.random.random() < 0.5 else self.crash(id)
        self._connection.send(WorkerMessage(result=result))
        if self.inboxes[id]:
            self._begin(id)

    def _download(self, task):
        if self.running and task.job in self.inboxes:
            self._index(task.index, result := TaskResult(task=task.id))
            self._connection.send(WorkerMessage(result=result))

    def _index(self, task, result):
        data, component = self._data(task.sources[0])
        for shard in task.shards:
            number = int(shard.path[1:])
            # Most shards of a window go into their host's cache, so that a range has a chunk for each host.
            cached_bytes = int(data.windows[component] and number % 4 != 3)
            records = data.shards[component][number]
            result.shards.shards.add(
                path=shard.path, size_bytes=1, records=records, digest=b"d", cached_bytes=cached_bytes
            )

    def _data(self, source):
        name, component = source.directory.decode().split()
        return next(job.data for job in self._world.jobs if job.name == name), int(component)

    def _compute(self, job, task, result):
        """Returns False if a record kills what runs it."""
        data, rows, over = self.jobs[job], [], False
        size, records = sum(span.stop - span.start for span in task.spans), own_records(data, task)
        if task.bytes_max and len(records) > max(4, data.group) and task.spans[0].start % 3 == 1:
            result.oversized = True  # to read
            return True
        if len(records) < size:
            result.partial = True
            result.offsets.extend(offset for offset, _ in records)
        for offset, record in records:
            count = 0 if over else data.count(record)
            if count == KILLER and not task.blame:
                return False
            if count in (BAD, KILLER) or task.blame:
                failure = Failure(kind=Failure.DATA, message=f"{count} {record}")
                result.faults.add(offset=offset, record=record.number, failure=failure, skippable=not task.blame)
                count, over = 0, len(result.faults) > data.skips_max
            result.counts.append(count)
            rows += [(record, example) for example in range(count)]
        if data.group > 1:
            assert len(records) == size and not task.start % data.group, "a group was divided"
            groups, left = cut(list(result.counts), data.group), iter(rows)
            rows = [row for counts in groups for row in list(itertools.islice(left, sum(counts)))[::-1]]
            result.counts[:] = [n for counts in groups for n in [sum(counts), *[0] * (len(counts) - 1)]]
        result.size_bytes = len(rows)
        if task.bytes_max and len(records) > data.group and len(rows) > 12:
            result.oversized = True  # to keep
        elif rows:
            self.held[task.chunk] = job, rows
            result.spec.columns.add(dtype="int64")
            if data.pack:
                counts = [len(tokens(row)) for row in rows]
                result.sizes = b"".join(map(struct.Struct("<2q").pack, itertools.accumulate(counts, initial=0), counts))
                self.held[task.chunk] = job, [token for row in rows for token in tokens(row)]
            elif data.blocks and data.blocks[0] == "buckets":
                result.sizes = struct.pack(f"<{len(rows)}q", *map(length, rows))
        return True


def own_records(data, task):
    """The records of a chunk that are not left to other hosts, in order, each with its offset in the range."""
    mix, counters, records = schedule(tuple(data.weights)), {}, []
    for span in task.spans:
        counts, counter = data.shards[span.track], counters.setdefault(span.track, itertools.count())
        window = [(shard, n) for shard in span.shards or range(len(counts)) for n in range(counts[shard])]
        assert [shard.records for shard in span.indexed] == [counts[shard] for shard in span.shards]
        for shard, number in window[span.start : span.stop]:
            offset = next(counter) if data.periods else mix.offset(span.track, task.phase, next(counter))
            if not span.left and shard not in span.others:
                records.append((offset, Record(span.track, span.turn, shard, number)))
    return sorted(records)


class Job:
    """Starts its ranks, and after a death starts them again, on any number, from the last step that all received."""

    def __init__(self, world, name):
        self.name, self.done, self.launches = name, False, []
        self.data = random_dataset(world.random)
        self._world = world
        self._launch(Position(), None)

    def _launch(self, position, fingerprint):
        rng, data = self._world.random, self.data
        world_size, towers = rng.randint(1, 3), rng.randint(1, 2)
        data_size = rng.choice([0, rng.randint(1, world_size)])  # with 0, each rank has a part of its own
        parts = [rank % (data_size or world_size) for rank in range(world_size)]
        if data_size:
            rng.shuffle(parts)
        self.launches.append(Launch(position.step, towers, parts, [[] for _ in range(world_size)]))
        terms = {
            "protocol_version": PROTOCOL_VERSION,
            "job": self.name,
            "world_size": world_size,
            "data_size": data_size,
            "towers": towers,
            "epochs": data.epochs,
            "seed": data.seed,
            "pipeline": pipeline_of(self.name, data),
            "position": position,
            "fingerprint": fingerprint,
            "join_timeout_s": 90,
            "cuts_steps": rng.random() < 0.7,
            "priority": rng.choice([0, 0.5, 3]),
            "chunk_records": rng.choice([0, 0, 1, 2, 5, 100]),
        }
        joins = [
            Join(rank=rank, data_rank=part if data_size else 0, member=rng.getrandbits(64), **terms)
            for rank, part in enumerate(parts)
        ]
        self.ranks = [Rank(self._world, self, join) for join in joins]

    def kill_rank(self):
        rank = self._world.random.choice(self.ranks)
        if rank.running:
            self.launches[-1].killed.append(rank.join.rank)
            rank.exit(noticed_s=self._world.random.choice([0, 11]))

    def rank_exited(self):
        if any(rank.running for rank in self.ranks):
            return
        if self.launches[-1].killed:
            slowest = min((rank.join for rank in self.ranks), key=lambda join: join.position.step)
            # Past the time that it takes to notice a silent rank, which until then could be gathered with new ones.
            self._world.after(
                12, self._launch, slowest.position, slowest.fingerprint if slowest.position.step else None
            )
        else:
            self.done = True


def packed_rows(segments, length):
    """Groups segments, each after its place, into rows. A row has no gap before its end."""
    rows = []
    for place, segment in segments:
        rows += [[]] * (place % length == 0)
        assert place == (len(rows) - 1) * length + sum(map(len, rows[-1]))
        rows[-1].append(segment)
    return rows


class Rank:
    def __init__(self, world, job, join):
        self.join, self.running = join, True
        self._world, self._job, self._launch = world, job, job.launches[-1]
        self._connection, self._stop, self._cut_until = None, None, 0
        self._answered = None  # the latest connection on which an update came
        self._fetching, self._slowest = False, join.position.step
        self._pause_s = world.random.choice([0.001, 0.001, 0.02, 0.5])
        world.after(world.random.random() * 0.05, self._connect)

    def exit(self, noticed_s=0):
        self.running = False
        if self._connection:
            self._connection.close(noticed_s)
        self._job.rank_exited()

    def cut_off(self, seconds):
        """Resets the connection or, for over 0 s, drops its packets. Each end notices in its own time."""
        world, connection = self._world, self._connection
        # A cut that follows a reset at once is taken for a death, and two cuts in a row are too long.
        if connection and (not seconds or (not self._cut_until and self._answered is connection)):
            self._cut_until = world.now + seconds
            self._connection, self._manifests, connection.silent = None, [], True
            connection.close(world.random.uniform(8, 11) if seconds else world.random.random() * 0.5)
            world.after(world.random.random() * 0.3, self._connect)

    def _connect(self):
        self._manifests, self._addresses = [], {}
        if self.running and (not self._world.core or self._world.now < self._cut_until):
            self._world.after(0.25, self._connect)
        elif self.running:
            self._connection = self._world.connect_rank(self)
            self._connection.send(RankMessage(join=self.join))

    def receive(self, connection, update):
        if not self.running or connection is not self._connection:
            return
        if update is None:
            self._connection = None
            return self._connect()
        self._answered = connection
        if update.HasField("roster"):
            self.join.roster.CopyFrom(update.roster)
        if update.HasField("plan"):
            self.join.fingerprint.CopyFrom(update.plan.fingerprint)
            self._incarnation = update.plan.incarnation
        self._addresses.update(update.workers)
        for manifest in update.manifests:
            self._manifests.append(own := copy.deepcopy(manifest))
            BatchSplit.of(self.join).cut(own, data_rank_of(self.join))
        for worker in update.gone:
            assert self._addresses.pop(worker, None), "a worker is gone that the rank was never told of"
        for manifest in self._manifests if update.moved else ():
            manifest.workers[:] = [
                update.moved.get(c, w) for c, w in zip(manifest.chunks, manifest.workers, strict=True)
            ]
        self._slowest = max(self._slowest, update.slowest.received)
        for stop in update.stops:
            ending = stop.failure.message or None
            if not stop.HasField("step"):
                complete = self._stop and self._stop[0] <= self.join.position.step
                return self._end(self._stop[1] if complete else ending)
            if not self._stop or stop.step < self._stop[0]:
                self._stop = stop.step, ending
        self._advance()

    def _advance(self):
        step = self.join.position.step
        if self._stop and self._stop[0] <= step:
            if self._slowest >= self._stop[0]:
                self._end(self._stop[1])
        elif self._manifests and not self._fetching:
            self._fetching = True
            self._world.after(self._pause_s, self._fetch)

    def _end(self, ending):
        self._launch.endings[self.join.rank] = ending
        self._connection.send(RankMessage(leave=Leave(step=self.join.position.step)), last=True)
        self._connection = None
        self.exit()

    def _fetch(self):
        self._fetching = False
        if not self.running or not self._manifests:
            return
        manifest, rows = self._manifests[0], []
        for chunk, id, start, count in zip(
            manifest.chunks, manifest.workers, manifest.starts, manifest.counts, strict=True
        ):
            worker = self._world.workers.get(self._addresses.get(id))
            if worker and worker.running and worker.unreachable_until > self._world.now:
                self._connection.send(RankMessage(unreachable=id))
                self._fetching = True
                return self._world.after(2, self._fetch)
            if not (worker and worker.running and worker.incarnation == self._incarnation and chunk in worker.held):
                return  # only news from the coordinator can help, so a lost chunk that it overlooks is a hang
            numbers = manifest.rows[start : start + count] if manifest.rows else range(start, start + count)
            held = worker.held[chunk][1]
            if manifest.lengths:
                rows += [held[n : n + size] for n, size in zip(numbers, manifest.lengths[start:], strict=False)]
            else:
                rows += [held[number] for number in numbers]
        if manifest.lengths:
            rows = packed_rows(sorted(zip(manifest.places, rows, strict=True)), self._job.data.pack[0])
        elif manifest.places:
            rows = [row for _, row in sorted(zip(manifest.places, rows, strict=True))]
        del self._manifests[0]
        received = self._launch.received
        received[self.join.rank].append((manifest.epoch, manifest.count, rows))
        self._launch.lead = max(self._launch.lead, len(received[self.join.rank]) - min(map(len, received)))
        self.join.position.CopyFrom(manifest.after)
        self._connection.send(RankMessage(progress=Progress(received=manifest.after.step)))
        self._advance()
