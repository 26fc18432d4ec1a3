"""Checks numbers that users pass."""

import numbers
from typing import Any

from towerfeed_protos.errors import LimitError, UsageError

INT64_MAX = (1 << 63) - 1


def whole_number(name: str, value: Any, least: int, most: int = INT64_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UsageError(f"{name} must be an int, not {value!r}.")
    number = int(value)
    if number < least:
        raise UsageError(f"{name} must be at least {least:,}, not {number:,}.")
    if number > most:
        raise LimitError(f"{name} is {number:,}, over the limit of {most:,}.")
    return number


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < 1e9:
        raise UsageError(f"{name} must be a number above zero and below a billion, not {value!r}.")
    return float(value)
