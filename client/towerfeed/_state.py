"""A feed's state as users store it. docs/guarantees.md gives the format, which every later release must open."""

import json
import numbers
from collections.abc import Mapping
from typing import Any

from towerfeed._arguments import INT64_MAX
from towerfeed_protos.errors import StateError
from towerfeed_protos.v1.pipeline_pb2 import Fingerprint, Position

FORMAT = 1
State = Mapping[str, Any] | str | bytes

_FINGERPRINT_FIELDS = ("seed", "stages", "shards", "records", "names", "sizes", "content")


def fingerprint_fields(fingerprint: Fingerprint) -> dict[str, Any]:
    return {name: getattr(fingerprint, name) for name in _FINGERPRINT_FIELDS}


def to_dict(fingerprint: Mapping[str, Any], position: Position) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "fingerprint": dict(fingerprint),
        "epoch": position.epoch,
        "step": position.step,
        "cursors": [{"epoch": position.epoch, "window": 0, "record": position.record, "example": position.example}],
        "taken": 0,
        "skipped": position.skipped,
        **({"examples": position.examples} if position.examples else {}),
    }


def from_dict(state: State) -> tuple[Fingerprint, Position]:
    if hasattr(state, "numpy"):  # the JSON tensor that a graph gives
        state = state.numpy()
    try:
        fields = json.loads(state) if isinstance(state, str | bytes) else state
        if not isinstance(fields, Mapping):
            raise TypeError(f"its type is {type(fields).__name__}, not dict")
        if _number(fields, "format") != FORMAT:
            raise StateError(
                f"The state has format {fields['format']}, and this release of towerfeed reads format {FORMAT}. "
                "Resume with the release that wrote it, or a later one."
            )
        (cursor,) = fields["cursors"]
        if (
            _number(cursor, "window")
            or _number(fields, "taken")
            or _number(cursor, "epoch") != _number(fields, "epoch")
        ):
            raise ValueError("its cursor does not fit this pipeline")
        stored = {name: fields["fingerprint"][name] for name in _FINGERPRINT_FIELDS}
        if None in stored.values():
            raise ValueError("its fingerprint is incomplete")
        position = Position(
            epoch=_number(fields, "epoch"),
            step=_number(fields, "step"),
            record=_number(cursor, "record"),
            example=_number(cursor, "example"),
            skipped=_number(fields, "skipped"),
            examples=_number(fields, "examples") if "examples" in fields else 0,
        )
        return Fingerprint(**stored), position
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise StateError(
            f"This is not a feed's state: {cause}. Pass a batch's `state`, or its JSON, unchanged."
        ) from None


def _number(fields: Mapping[str, Any], name: str) -> int:
    value = fields[name]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) <= INT64_MAX // 2:
        raise ValueError(f"its {name!r} is {value!r}")
    return int(value)
