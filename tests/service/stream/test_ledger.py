import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from towerfeed_protos.v1.coordinator_pb2 import ChunkResult, Fault
from towerfeed_protos.v1.pipeline_pb2 import Cursor, Extent, Failure, Pipeline, Position, Source
from towerfeed_service.stream.batcher import Batcher
from towerfeed_service.stream.ledger import Ledger
from towerfeed_service.stream.planner import Planner, Window

BAD = None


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


class OneWindow:
    windows = 1

    def __init__(self, records):
        self._window = Window(records)

    def window(self, turn, number):
        return self._window

    def release(self, turn, number):
        pass


def run(ledger, batcher, epochs, records, random):
    """Plans chunks of random sizes, and finishes them in a random order."""
    passes = len(epochs[0]) // records
    steps, unfinished, made, retired = [], [], {}, set()
    while not batcher.finished and not batcher.error:
        if ledger.can_plan and (not unfinished or random.random() < 0.6):
            unfinished += ledger.plan(random.choice([1, 1, 2, 3, 7, 100]), random.random())
        elif unfinished:
            chunk = unfinished.pop(random.randrange(len(unfinished)))
            span = chunk.task(0).spans[0]
            first = span.turn % passes * records + span.start
            made[chunk.id] = chunk, range(first, first + chunk.records)
            if chunk.retired:
                continue
            if chunk.records > 1 and random.random() < 0.1:
                unfinished += ledger.split(chunk, random.randint(1, 2), 1)
                continue
            counts = epochs[span.turn // passes][first : first + chunk.records]
            failure = Failure(kind=Failure.DATA, message="bad")
            faults = [
                Fault(offset=i, failure=failure, skippable=True) for i, count in enumerate(counts) if count is BAD
            ]
            counts = [] if set(counts) == {1} else [count or 0 for count in counts]
            ledger.record(chunk, ChunkResult(counts=counts, faults=faults))
        while step := batcher.cut():
            examples = []
            for id, start, count in step.runs.table.tolist():
                assert made[id][0] not in retired
                rows = [(record, i) for record in made[id][1] for i in range(epochs[step.epoch][record] or 0)]
                examples += rows[start : start + count]
            after, (cursor,) = step.after, step.after.cursors
            assert step.runs.examples == len(examples)
            record = (cursor.turn - after.epoch * passes) * records + cursor.record
            steps.append(
                (step.epoch, examples, (after.epoch, after.step, record, cursor.example, after.skipped, after.examples))
            )
            retired.update(ledger.retire(*batcher.oldest_needed(after.step)))
    if batcher.finished:
        assert retired | set(ledger.retire(*batcher.oldest_needed(batcher.step))) == {
            chunk for chunk, _ in made.values()
        } | set(unfinished)
    return steps, batcher.error is not None


@settings(max_examples=600)
@given(
    st.data(),
    st.integers(1, 16),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([0, 0, 0, 1, 2, 4, 6]),
    st.randoms(use_true_random=True),
)
def test_steps_equal_the_oracles_from_the_start_and_from_any_state(data, records, batch, drop, skips_max, random):
    count = st.sampled_from(data.draw(st.sampled_from([[1, 1, 1, 1, 0, 0, 2, 3, 11, BAD], [0, 0, 1, 2]])))
    passes, take = data.draw(st.sampled_from([1, 1, 2, 3, 5])), data.draw(st.sampled_from([0, 0, 0, 1, 7, 18, 40]))
    epoch = st.lists(count, min_size=records * passes, max_size=records * passes)
    epochs = data.draw(st.lists(epoch, min_size=1, max_size=3))
    source, extent = Source(skip_bad_records=skips_max), Extent(passes=passes, epoch_examples=take)
    pipeline = Pipeline(batch_size=batch, drop_remainder=drop, source=source, extent=extent)
    steps, fails = oracle(epochs, records, batch, drop, skips_max, take)
    for done, (epoch, step, record, example, skipped, examples) in enumerate([(0,) * 6] + [s[2] for s in steps]):
        cursor = Cursor(turn=epoch * passes + record // records, record=record % records, example=example)
        start = Position(epoch=epoch, step=step, cursors=[cursor], skipped=skipped, examples=examples)
        planner = Planner(pipeline, [OneWindow(records)], start, len(epochs))
        ledger = Ledger(pipeline, planner, start, itertools.count(1))
        batcher = Batcher(ledger, pipeline, start, len(epochs))
        assert run(ledger, batcher, epochs, records, random) == (steps[done:], fails)


def mix_steps(start, weights, lead, epochs_with_examples, passes):
    """The positions after each step of a mix by records, and its error. From some epoch on, all is filtered out."""
    parts = [Pipeline(source=Source()) for _ in weights]
    pipeline = Pipeline(batch_size=1, weights=weights, lead=lead, extent=Extent(passes=passes), parts=parts)
    planner = Planner(pipeline, [OneWindow(2) for _ in weights], start, 4)
    ledger = Ledger(pipeline, planner, start, itertools.count(1))
    batcher, positions = Batcher(ledger, pipeline, start, 4), []
    while not batcher.finished and not batcher.error:
        for chunk in ledger.plan(3, 1):
            count = chunk.record_range.epoch < epochs_with_examples
            ledger.record(chunk, ChunkResult(counts=[int(count)] * chunk.records))
        while step := batcher.cut():
            positions.append(step.after)
    return positions, str(batcher.error)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("epochs", [1, 2, 3])
@pytest.mark.parametrize(("weights", "lead"), [([1, 1], 0), ([1, 3], 0), ([2, 3, 5], 1), ([5, 1], 1)])
def test_a_resumed_mix_reports_an_empty_epoch_as_an_unbroken_run_does(weights, lead, epochs, passes):
    positions, error = mix_steps(Position(), weights, lead, epochs, passes)
    assert f"poch {epochs} has no examples" in error
    for done, position in enumerate(positions, 1):
        assert mix_steps(position, weights, lead, epochs, passes) == (positions[done:], error)
