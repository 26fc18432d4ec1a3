import math

import pytest

from towerfeed_protos.limits import CONSUMPTION_EVERY_S, LEAD_STEPS, LEAD_STEPS_MAX
from towerfeed_protos.v1.coordinator_pb2 import Join, Progress
from towerfeed_service.jobs.ranks import Ranks
from towerfeed_service.jobs.rendezvous import Joiner
from towerfeed_service.outbox import Outbox


@pytest.mark.parametrize(
    ("world_size", "version", "steps_per_s", "lead"),
    [
        (1, 2, 100, LEAD_STEPS),
        (1, 2, 2000, 200),
        (1, 2, 100_000, LEAD_STEPS_MAX),
        (1, 1, 2000, LEAD_STEPS),
        (2, 2, 2000, LEAD_STEPS),
        (32, 2, 2000, LEAD_STEPS),
        (256, 2, 10, LEAD_STEPS),
        (256, 2, 200, 220),
    ],
)
def test_the_prefetch_limit_grows_only_for_a_fast_job_of_one_rank_or_very_many(world_size, version, steps_per_s, lead):
    terms = {"protocol_version": version, "world_size": world_size, "towers": 1}
    ranks = Ranks([Joiner(rank, Join(rank=rank, **terms), 0, 0) for rank in range(world_size)], Outbox(), {})
    for second in range(1, 4):
        for rank in range(world_size):
            ranks.report(rank, Progress(received=second * steps_per_s))
        ranks.update_slowest(second)
    assert ranks.prefetch_limit - 3 * steps_per_s == pytest.approx(lead, abs=1)


def test_a_pause_ends_with_a_poll_only_if_there_is_news():
    outbox = Outbox()
    ranks = Ranks([Joiner(rank, Join(rank=rank, world_size=11, towers=1), 0, 0) for rank in range(11)], outbox, {})
    assert ranks.are_due(1, has_news=True)
    assert not ranks.are_due(1.001, has_news=False)
    assert outbox.take().poll_in_s == math.inf
    for now, has_news in [(1.002, True), (1.004, False)]:
        assert not ranks.are_due(now, has_news)
        assert now + outbox.take().poll_in_s == pytest.approx(1.01)


@pytest.mark.parametrize(
    ("world_size", "version", "chunk_s", "unhurried"),
    [(256, 2, 5, True), (256, 2, 1, False), (256, 1, 5, False), (64, 2, 5, False)],
)
def test_very_many_ranks_with_long_chunks_pause_for_a_second_except_at_the_barrier(
    world_size, version, chunk_s, unhurried
):
    terms = {"protocol_version": version, "world_size": world_size, "towers": 1}
    ranks = Ranks([Joiner(rank, Join(rank=rank, **terms), 0, 0) for rank in range(world_size)], Outbox(), {})
    ranks.fit_pause(lambda: chunk_s)
    ranks.update_slowest(0)
    assert ranks.slowest.unhurried == unhurried
    assert ranks.are_due(0, has_news=True)
    assert ranks.are_due(CONSUMPTION_EVERY_S / 2, has_news=True) != unhurried
    ranks.report(0, Progress(barriers=1))
    assert ranks.are_due(CONSUMPTION_EVERY_S * 0.9, has_news=True)
