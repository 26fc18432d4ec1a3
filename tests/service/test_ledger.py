import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, Fault
from towerfeed_protos.v1.pipeline_pb2 import Failure, Pipeline, Position, Source
from towerfeed_service.ledger import Ledger

BAD = None


def oracle(epochs, batch, drop, skips_max):
    """Each step as (epoch, examples, position after it), and whether the stream ends in an error."""
    steps = []
    for epoch, counts in enumerate(epochs):
        bad = [record for record, count in enumerate(counts) if count is BAD]
        fatal = bad[skips_max] if len(bad) > skips_max else None
        examples = [(record, index) for record, count in enumerate(counts[:fatal]) for index in range(count or 0)]
        cuts = [examples[start : start + batch] for start in range(0, len(examples), batch)]
        cuts = [cut for cut in cuts if len(cut) == batch or not drop]
        for cut in cuts[:-1]:
            record, index = cut[-1]
            cursor = (record + 1, 0) if index + 1 == counts[record] else (record, index + 1)
            steps.append((epoch, cut, (epoch, len(steps) + 1, *cursor, sum(b < cursor[0] for b in bad))))
        if fatal is not None or not cuts:
            return steps, True
        steps.append((epoch, cuts[-1], (epoch + 1, len(steps) + 1, 0, 0, 0)))
    return steps, False


def run(ledger, epochs, random):
    """Plans chunks of random sizes, and finishes them in a random order."""
    steps, unfinished, made, retired = [], [], set(), set()
    while not ledger.finished and not ledger.error:
        if ledger.can_plan and (not unfinished or random.random() < 0.6):
            unfinished.append(ledger.plan(random.choice([1, 1, 2, 3, 7, 100]), random.random()))
        elif unfinished:
            chunk = unfinished.pop(random.randrange(len(unfinished)))
            if chunk.records > 1 and random.random() < 0.1:
                unfinished += ledger.split(chunk)
                continue
            counts = epochs[chunk.epoch][chunk.start : chunk.stop]
            failure = Failure(kind=Failure.DATA, message="bad")
            faults = [
                Fault(offset=i, failure=failure, skippable=True) for i, count in enumerate(counts) if count is BAD
            ]
            counts = [] if set(counts) == {1} else [count or 0 for count in counts]
            ledger.record(chunk, ChunkResult(counts=counts, faults=faults))
            made.add(chunk)
        while step := ledger.cut():
            examples = []
            for chunk, start, count in step.pieces:
                assert chunk not in retired
                counts = epochs[chunk.epoch]
                rows = [(record, i) for record in range(chunk.start, chunk.stop) for i in range(counts[record] or 0)]
                examples += rows[start : start + count]
            after = step.after
            assert step.count == len(examples)
            steps.append((step.epoch, examples, (after.epoch, after.step, after.record, after.example, after.skipped)))
            retired.update(ledger.retire(after.step))
    if ledger.finished:
        assert retired | set(ledger.retire(ledger.step)) == made
    return steps, ledger.error is not None


@settings(max_examples=600)
@given(
    st.data(), st.integers(1, 25), st.integers(1, 9), st.booleans(), st.integers(0, 6), st.randoms(use_true_random=True)
)
def test_steps_equal_the_oracles_from_the_start_and_from_any_state(data, records, batch, drop, skips_max, random):
    count = st.sampled_from([1, 1, 1, 1, 0, 0, 2, 3, 11, BAD])
    epochs = data.draw(st.lists(st.lists(count, min_size=records, max_size=records), min_size=1, max_size=3))
    pipeline = Pipeline(batch_size=batch, drop_remainder=drop, source=Source(skip_bad_records=skips_max))
    steps, fails = oracle(epochs, batch, drop, skips_max)
    for done, start in enumerate([(0, 0, 0, 0, 0)] + [after for _, _, after in steps]):
        position = Position(**dict(zip(["epoch", "step", "record", "example", "skipped"], start, strict=True)))
        ledger = Ledger(pipeline, records, position, len(epochs), itertools.count(1))
        assert run(ledger, epochs, random) == (steps[done:], fails)
