"""Lays an epoch's places over the passes through its source. This is part of the state format."""

from dataclasses import dataclass

from towerfeed_protos.v1.pipeline_pb2 import Extent

ENDLESS = 1 << 61  # records, which no run reaches
_ENDLESS_PASSES = 1 << 32


@dataclass(frozen=True)
class Passes:
    source_records: int  # that take part at all: the first ones in file order
    pass_records: int
    epoch_records: int
    per_epoch: int

    @staticmethod
    def of(extent: Extent, records: int) -> "Passes":
        source_records = min(records, extent.source_records or records)
        pass_records = min(source_records, extent.pass_records or source_records)
        per_epoch = _ENDLESS_PASSES if extent.endless else extent.passes or 1
        epoch_records = ENDLESS if extent.endless else min(pass_records * per_epoch, ENDLESS)
        return Passes(source_records, pass_records, min(epoch_records, extent.epoch_records or ENDLESS), per_epoch)

    def locate(self, epoch: int, place: int) -> tuple[int, int]:
        """The pass, counted over the whole run, which keys the order and the draws; and the place in that pass."""
        number, place = divmod(place, self.pass_records)
        return (epoch * self.per_epoch + number) % (1 << 63), place

    def pass_stop(self, place: int) -> int:
        """The place after the last of the pass that `place` is in."""
        return min(place - place % self.pass_records + self.pass_records, self.epoch_records)


def describe(extent: Extent) -> list[str]:
    """Stored states hold these words."""
    return [f"{field.name}={int(value)}" for field, value in extent.ListFields()]
