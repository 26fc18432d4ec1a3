import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, Fault
from towerfeed_protos.v1.pipeline_pb2 import Extent, Failure, Pipeline, Position, Source
from towerfeed_service.ledger import Ledger

BAD = None


FIELDS = ["epoch", "step", "record", "example", "skipped", "examples"]


def oracle(epochs, records, batch, drop, skips_max, take):
    """Each step as (epoch, examples, position after it), and whether the stream ends in an error."""
    steps = []
    for epoch, counts in enumerate(epochs):
        examples, fatal = [], False
        for record, count in enumerate(counts):
            this_pass = counts[record - record % records : record + 1]
            fatal = this_pass.count(BAD) > skips_max or (records == len(this_pass) and not any(this_pass))
            examples += [(record, index) for index in range(count or 0)]
            if fatal or 0 < take <= len(examples):
                break
        examples = examples[: take or None]
        cuts = [examples[start : start + batch] for start in range(0, len(examples), batch)]
        cuts = [cut for cut in cuts if len(cut) == batch or not drop]
        for number, cut in enumerate(cuts[:-1], 1):
            record, index = cut[-1]
            record, index = (record + 1, 0) if index + 1 == counts[record] else (record, index + 1)
            skipped = counts[record - record % records : record].count(BAD)
            steps.append((epoch, cut, (epoch, len(steps) + 1, record, index, skipped, number * batch if take else 0)))
        if fatal or not cuts:
            return steps, True
        steps.append((epoch, cuts[-1], (epoch + 1, len(steps) + 1, 0, 0, 0, 0)))
    return steps, False


def run(ledger, epochs, random):
    """Plans chunks of random sizes, and finishes them in a random order."""
    steps, unfinished, made, retired = [], [], set(), set()
    while not ledger.finished and not ledger.error:
        if ledger.can_plan and (not unfinished or random.random() < 0.6):
            unfinished.append(ledger.plan(random.choice([1, 1, 2, 3, 7, 100]), random.random()))
        elif unfinished:
            chunk = unfinished.pop(random.randrange(len(unfinished)))
            made.add(chunk)
            if chunk.retired:
                continue
            if chunk.records > 1 and random.random() < 0.1:
                made.remove(chunk)
                unfinished += ledger.split(chunk)
                continue
            counts = epochs[chunk.epoch][chunk.start : chunk.stop]
            failure = Failure(kind=Failure.DATA, message="bad")
            faults = [
                Fault(offset=i, failure=failure, skippable=True) for i, count in enumerate(counts) if count is BAD
            ]
            counts = [] if set(counts) == {1} else [count or 0 for count in counts]
            ledger.record(chunk, ChunkResult(counts=counts, faults=faults))
        while step := ledger.cut():
            examples = []
            for chunk, start, count in step.pieces:
                assert chunk not in retired
                counts = epochs[chunk.epoch]
                rows = [(record, i) for record in range(chunk.start, chunk.stop) for i in range(counts[record] or 0)]
                examples += rows[start : start + count]
            after = step.after
            assert step.count == len(examples)
            steps.append((step.epoch, examples, tuple(getattr(after, name) for name in FIELDS)))
            retired.update(ledger.retire(after.step))
    if ledger.finished:
        assert retired | set(ledger.retire(ledger.step)) == made | set(unfinished)
    return steps, ledger.error is not None


@settings(max_examples=600)
@given(
    st.data(), st.integers(1, 16), st.integers(1, 9), st.booleans(), st.integers(0, 6), st.randoms(use_true_random=True)
)
def test_steps_equal_the_oracles_from_the_start_and_from_any_state(data, records, batch, drop, skips_max, random):
    count = st.sampled_from([1, 1, 1, 1, 0, 0, 2, 3, 11, BAD])
    passes, take = data.draw(st.sampled_from([1, 1, 2, 3])), data.draw(st.sampled_from([0, 0, 0, 1, 7, 18, 40]))
    epoch = st.lists(count, min_size=records * passes, max_size=records * passes)
    epochs = data.draw(st.lists(epoch, min_size=1, max_size=3))
    source, extent = Source(skip_bad_records=skips_max), Extent(passes=passes, epoch_examples=take)
    pipeline = Pipeline(batch_size=batch, drop_remainder=drop, source=source, extent=extent)
    steps, fails = oracle(epochs, records, batch, drop, skips_max, take)
    for done, start in enumerate([(0,) * len(FIELDS)] + [after for _, _, after in steps]):
        position = Position(**dict(zip(FIELDS, start, strict=True)))
        ledger = Ledger(pipeline, records, position, len(epochs), itertools.count(1))
        assert run(ledger, epochs, random) == (steps[done:], fails)
