import pytest

from towerfeed_protos import PROTOCOL_VERSION
from towerfeed_protos.limits import GIB, MIB
from towerfeed_protos.v1.coordinator_pb2 import Hello, Join, Progress, RankMessage, TaskResult, WorkerMessage
from towerfeed_protos.v1.pipeline_pb2 import Pipeline
from towerfeed_service.core import Coordinator
from towerfeed_service.jobs.chunk_size import ChunkSizer
from towerfeed_service.scheduling.worker_state import Worker
from towerfeed_service.settings import Settings


@pytest.mark.parametrize(
    ("seconds", "row_bytes", "workers", "queue_bytes", "expected"),
    [
        (2e-6, 1024, 2, GIB, 30_720),  # tokens
        (1.5e-3, 150_528, 2, GIB, 166),  # images
        (1.5e-3, 150_528, 300, GIB, 400),
        (2e-6, 1024, 50, GIB, 50_000),
        (1.5e-3, 150_528, 9000, GIB, 594),
        (1.5e-3, 150_528, 5000, 8 * GIB, 4755),
        (1e-6, 8, 2, GIB, 250_000),
        (1e-7, 8, 2, GIB, 1 << 18),
        (1e-6, 8, 1000, GIB, 1 << 20),
        (1.5e-3, 150_528, 2, 24 * MIB, 13),
        (0.14, 56_000_000, 2, GIB, 1),  # videos
    ],
)
def test_chunks_settle_at_a_size_that_follows_from_their_cost(seconds, row_bytes, workers, queue_bytes, expected):
    sizing, sizes = ChunkSizer(0, queue_bytes), []
    for _ in range(10):
        sizes.append(records := sizing.chunk_records(workers))
        sizing.measure(records, records * seconds, records, records * row_bytes, records * row_bytes // 3)
    assert sizes[0] == 1
    assert sizes[-1] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("share", "workers", "expected"), [(0.1, 2, 31), (0.1, 250, 500), (1e-6, 500, 31)])
def test_a_small_part_of_a_mix_gets_short_chunks_unless_a_large_pool_has_room_for_long_ones(share, workers, expected):
    sizing = ChunkSizer(0, GIB, share)
    sizing.measure(1000, 1, 1000, 1000 * 2000, 0)
    assert sizing.chunk_records(workers) == pytest.approx(expected, abs=1)


def test_a_large_pool_with_full_queues_is_not_searched_and_hears_of_releases_with_its_tasks(monkeypatch):
    core, looks, rank = Coordinator(Settings(queue_bytes_max=400), 1), [], 10_000
    has_room = Worker.has_room
    monkeypatch.setattr(Worker, "has_room", lambda *arguments: looks.append(1) or has_room(*arguments))

    def settle():
        """Answers every task at once. Gives the updates that workers got."""
        updates = []
        while (commands := core.poll(0)).to_workers:
            updates += commands.to_workers.values()
            for worker, task in ((id, task) for id, update in commands.to_workers.items() for task in update.tasks):
                result = TaskResult(task=task.id, seconds=0.01)
                if task.HasField("chunk"):
                    result.chunk.size_bytes = 100
                elif not task.HasField("load"):
                    result.shards.shards.add(path=b"/shard", size_bytes=1, records=10**6)
                core.from_worker(worker, WorkerMessage(result=result), 0)
        return updates

    for worker in range(1, 501):
        core.from_worker(worker, WorkerMessage(hello=Hello(protocol_version=PROTOCOL_VERSION)), 0)
    join = Join(protocol_version=PROTOCOL_VERSION, world_size=1, towers=1, chunk_records=1, join_timeout_s=9)
    join.pipeline.CopyFrom(Pipeline(batch_size=20))
    core.from_rank(rank, RankMessage(join=join), 0)
    settle()
    looks.clear()
    core.from_rank(rank, RankMessage(progress=Progress(received=1)), 0)
    updates = settle()
    assert [(len(update.released), len(update.tasks)) for update in updates] == [(1, 1)] * 20
    assert len(looks) <= 3 * 20
