"""What can be known of a pipeline's epochs before any record is read."""

from towerfeed_protos.ordering.mix_schedule import schedule
from towerfeed_protos.pipeline import tree
from towerfeed_protos.pipeline.traits import group_records, is_one_for_one
from towerfeed_protos.v1.pipeline_pb2 import Pipeline, Position


def is_endless(pipeline: Pipeline) -> bool:
    """Returns whether the first epoch never ends."""
    extent = pipeline.extent
    return extent.endless and not has_take(pipeline)


def has_take(pipeline: Pipeline) -> bool:
    """Returns whether a `take` may end an epoch before its passes do."""
    return bool(pipeline.extent.epoch_records or pipeline.extent.epoch_examples or pipeline.epoch_rows)


def counts_examples(pipeline: Pipeline) -> bool:
    """Returns whether a position must say how many of its epoch's examples lie before it."""
    return bool(pipeline.extent.epoch_examples or pipeline.extent.epoch_skip) or pipeline.HasField("blocks")


def counts_records(pipeline: Pipeline) -> bool:
    """Returns whether a position must say how many of its epoch's records lie before it."""
    return bool(pipeline.extent.epoch_records) or group_records(pipeline) > 1


def may_have_length(pipeline: Pipeline) -> bool:
    """Returns whether the number of records in a pass would tell the length of an epoch."""
    if pipeline.weights or pipeline.HasField("packing"):
        return False
    return not (tree.skips_max(pipeline) or is_endless(pipeline)) and is_one_for_one(pipeline)


def examples_per_epoch(pipeline: Pipeline, pass_records: int) -> int | None:
    """Returns the number of examples in an epoch's steps, or None if that depends on the records."""
    if not pass_records or not may_have_length(pipeline):
        return None
    extent = pipeline.extent
    records = min(
        tree.ENDLESS if extent.endless else pass_records * (extent.passes or 1), extent.epoch_records or tree.ENDLESS
    )
    if records >= tree.ENDLESS:
        return None
    records = max(records - extent.epoch_skip, 0)
    return records - records % pipeline.batch_size if pipeline.drop_remainder else records


def is_at_start(pipeline: Pipeline, position: Position, pass_shift: int) -> bool:
    """Returns whether a position lies before the first record of its epoch's source."""
    if position.taken or position.examples or position.records:
        return False
    lead = pipeline.lead
    fresh = start_of(pipeline, position.epoch).cursors[lead]
    fresh.turn += pass_shift
    return bool(position.parts) or position.cursors[lead : lead + 1] == [fresh]


def is_between_passes(pipeline: Pipeline, position: Position) -> bool:
    """Returns whether no example of the epoch source's current pass lies before a position.

    In a mix, the other components' examples count too. A pass begins just after the last record of the pass before, or
    at phase 0 if the mix starts afresh. The position must come from a mix with this pipeline's weights.
    """
    lead = position.cursors[pipeline.lead]
    if lead.window or lead.record or any(cursor.example for cursor in position.cursors):
        return False
    return not position.phase or bool(schedule(tuple(pipeline.weights)).count(pipeline.lead, position.phase - 1, 1))


def start_of(pipeline: Pipeline, epoch: int) -> Position:
    """Returns the start of an epoch in which every component begins a new pass."""
    position = Position(epoch=epoch)
    for component in range(len(tree.components(pipeline))):
        is_lead = component == pipeline.lead
        position.cursors.add(
            turn=first_pass(pipeline, epoch) if is_lead else tree.first_pass(epoch, tree.ENDLESS_PASSES)
        )
    return position


def first_pass(pipeline: Pipeline, epoch: int) -> int:
    """Returns the number of the epoch source's first pass in an epoch."""
    return tree.first_pass(epoch, tree.passes_per_epoch(pipeline.extent)) + pipeline.pass_shift
