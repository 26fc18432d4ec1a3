"""The simulator's workers and ranks: they keep to the protocol, and a row is only its own name."""

from tests.service.checker import BAD, KILLER, Dataset, Launch
from towerfeed_protos import PROTOCOL_VERSION
from towerfeed_protos.v1.coordinator_pb2 import Hello, Join, Leave, Progress, RankMessage, TaskResult, WorkerMessage
from towerfeed_protos.v1.pipeline_pb2 import Failure, Pipeline, Position, Shard, Source


class Worker:
    def __init__(self, world, name):
        self.name, self.core, self.running = name, world.core, True
        self.slowness, self.unreachable_until = 1, 0
        self.incarnation = None
        self.held, self.jobs = {}, {}  # chunk: job and rows; job: its data
        self._world, self._inbox, self._wanted = world, [], set()
        self._connection = world.connect_worker(self)
        self._connection.send(WorkerMessage(hello=Hello(protocol_version=PROTOCOL_VERSION, name=name, address=name)))

    def die(self, noticed_s=0):
        self.running = False
        self._connection.close(noticed_s)
        self._world.after(noticed_s + 0.25, self._world.replace, self)

    def drain(self):
        self._connection.send(WorkerMessage(draining=True))

    def receive(self, _, update):
        if update is None:
            self.running = False
        if not self.running:
            return
        self.incarnation = self.incarnation or update.incarnation
        for chunk in update.released:
            self.held.pop(chunk, None)
            self._wanted.discard(chunk)
        self._wanted.update(task.chunk.chunk for task in update.tasks)
        idle = not self._inbox
        self._inbox += [*update.tasks, *update.unloaded]
        assert sum(not isinstance(item, int) for item in self._inbox) <= 2, "more than two leases"
        if idle:
            self._begin()

    def _begin(self):
        while self._inbox and isinstance(self._inbox[0], int):
            job = self._inbox.pop(0)
            self.jobs.pop(job, None)
            self.held = {chunk: entry for chunk, entry in self.held.items() if entry[0] != job}
        if self._inbox:
            seconds = self._world.random.expovariate(50) * self.slowness
            self._world.after(min(seconds, 20), self._finish, seconds, self._inbox[0].chunk.chunk in self._wanted)

    def _finish(self, seconds, wanted):
        if not self.running:
            return
        task = self._inbox.pop(0)
        result = TaskResult(task=task.id, seconds=seconds)
        if task.HasField("list"):
            result.shards.shards.extend(Shard(path=b"/%d" % shard, size_bytes=1) for shard in range(2))
        elif task.HasField("index"):
            records = len(self._data(task.index.sources[0]).counts[0])
            result.shards.shards.extend(
                Shard(path=s.path, records=records * (s.path == b"/0")) for s in task.index.shards
            )
        elif task.HasField("load"):
            self.jobs[task.job] = self._data(task.load.pipeline.source)
        elif wanted and not self._compute(task.job, task.chunk, result.chunk):
            return self.die()
        self._connection.send(WorkerMessage(result=result))
        self._begin()

    def _data(self, source):
        return next(job.data for job in self._world.jobs if job.name.encode() == source.directory)

    def _compute(self, job, task, result):
        data, rows, over = self.jobs[job], [], False
        (span,) = task.spans
        if span.stop - span.start > 4 and span.start % 3 == 1:
            result.oversized = True
            return True
        for offset, record in enumerate(range(span.start, span.stop)):
            count = 0 if over else data.counts[span.turn][record]
            if count == KILLER and not task.blame:
                return False
            if count in (BAD, KILLER) or task.blame:
                failure = Failure(kind=Failure.DATA, message=f"{count} record {record} of epoch {span.turn}")
                result.faults.add(offset=offset, record=record, failure=failure, skippable=not task.blame)
                count, over = 0, len(result.faults) > data.skips_max
            result.counts.append(count)
            rows += [(span.turn, record, example) for example in range(count)]
        if rows:
            self.held[task.chunk] = job, rows
            result.size_bytes = len(rows)
            result.spec.columns.add(dtype="int64")
        return True


class Job:
    """Starts its ranks, and after a death starts them again, on any number, from the last step that all received."""

    def __init__(self, world, name):
        rng = world.random
        self.name, self.done, self.launches = name, False, []
        records, choices = rng.randint(1, 14), rng.choice([[1], [0, 1, 1, 2, 5], [0, 0, 0, 1], [1] * 8 + [3, BAD]])
        counts = [[rng.choice(choices) for _ in range(records)] for _ in range(rng.randint(1, 2))]
        self.has_killer = rng.random() < 0.05
        if self.has_killer:
            rng.choice(counts)[rng.randrange(records)] = KILLER
        self.data = Dataset(counts, rng.choice([1, 2, 3, 4, 6, 9]), rng.random() < 0.2, rng.choice([0, 1, 9]))
        self._world = world
        self._launch(Position(), None)

    def _launch(self, position, fingerprint):
        rng, data = self._world.random, self.data
        world_size, towers = rng.randint(1, 3), rng.randint(1, 2)
        self.launches.append(Launch(position.step, towers, [[] for _ in range(world_size)]))
        source = Source(directory=self.name.encode(), skip_bad_records=data.skips_max)
        terms = {
            "protocol_version": PROTOCOL_VERSION,
            "job": self.name,
            "world_size": world_size,
            "towers": towers,
            "epochs": len(data.counts),
            "pipeline": Pipeline(source=source, batch_size=data.batch, drop_remainder=data.drop),
            "position": position,
            "fingerprint": fingerprint,
            "join_timeout_s": 30,
            "chunk_records": rng.choice([0, 0, 1, 2, 5, 100]),
        }
        joins = [Join(rank=rank, member=rng.getrandbits(64), **terms) for rank in range(world_size)]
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


class Rank:
    def __init__(self, world, job, join):
        self.join, self.running = join, True
        self._world, self._job, self._launch = world, job, job.launches[-1]
        self._connection = self._stop = None
        self._fetching, self._slowest = False, join.position.step
        self._pause_s = world.random.choice([0.001, 0.001, 0.02, 0.5])
        world.after(world.random.random() * 0.05, self._connect)

    def exit(self, noticed_s=0):
        self.running = False
        if self._connection:
            self._connection.close(noticed_s)
        self._job.rank_exited()

    def _connect(self):
        self._manifests, self._addresses = [], {}
        if self.running and not self._world.core:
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
        if update.HasField("roster"):
            self.join.roster.CopyFrom(update.roster)
        if update.HasField("plan"):
            self.join.fingerprint.CopyFrom(update.plan.fingerprint)
            self._incarnation = update.plan.incarnation
        self._addresses.update(update.workers)
        self._manifests += update.manifests
        for worker in update.gone:
            del self._addresses[worker]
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
            rows += worker.held[chunk][1][start : start + count]
        del self._manifests[0]
        received = self._launch.received
        received[self.join.rank].append((manifest.epoch, manifest.count, rows))
        self._launch.lead = max(self._launch.lead, len(received[self.join.rank]) - min(map(len, received)))
        self.join.position.CopyFrom(manifest.after)
        self._connection.send(RankMessage(progress=Progress(received=manifest.after.step)))
        self._advance()
