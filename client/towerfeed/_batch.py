"""What a feed yields."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Batch:
    """One rank's part of a step or, from `Towers`, one tower's.

    The unmasked rows of rank 0, rank 1 and so on, in that order, are the step.
    """

    data: Any = field(repr=False)
    """The pipeline's own structure of arrays, which stay valid as long as they are referenced."""
    mask: Any = field(repr=False)
    """False for each row that is padding."""
    count: int
    """Real examples in the whole step, over all ranks."""
    epoch: int
    step: int
    """From 0, over the whole run."""
    last_in_epoch: bool
    state: dict[str, Any] = field(repr=False)
    """Resumes after this batch. It is JSON-able, and the same on every rank."""
    lengths: Any = field(default=None, repr=False)
    """After `padded_batch`, in the structure of `data`: each row's size on the first axis that is padded, or None."""


@dataclass(frozen=True)
class ArraySpec:
    """One array of `Batch.data`. The first axis is this rank's rows, a padded one is None, and strings are `object`."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
