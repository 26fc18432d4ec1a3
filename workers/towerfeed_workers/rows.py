"""Rows on their way through a pipeline, and the ways in which a stage can fail on them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from towerfeed_protos.structure import Structure
from towerfeed_protos.tensors import Array, dtype_name
from towerfeed_protos.v1.pipeline_pb2 import Stage
from towerfeed_protos.v1.rows_pb2 import Column, ElementSpec
from towerfeed_workers.order import Draws, Keys


class RecordFailed(Exception):
    """A stage failed on one of the records that it was given, as it would on every run."""


class Interrupted(Exception):
    """A stage failed for a reason outside its records, such as I/O or memory."""


class Layout(NamedTuple):
    """What is known of rows before any is seen."""

    structure: Structure
    specs: tuple[Any, ...] | None = None  # a tf.TypeSpec for each leaf, if TensorFlow made the rows


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one shape. Where shapes vary, a chunk is a list of these."""

    layout: Layout
    columns: list[Array]  # one for each leaf; a sparse or ragged leaf has one for each of its parts
    origins: NDArray[np.intp]  # the place in the chunk of each row's record
    keys: Keys  # what each row's random draws depend on

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, which: slice | Array) -> "Rows":
        columns = [column[which] for column in self.columns]
        return dataclasses.replace(self, columns=columns, origins=self.origins[which], keys=self.keys[which])

    def spec(self) -> ElementSpec:
        columns = [Column(dtype=dtype_name(column.dtype), shape=column.shape[1:]) for column in self.columns]
        return ElementSpec(structure=self.layout.structure.to_proto(), columns=columns)


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    columns = [np.concatenate(same) for same in zip(*(part.columns for part in parts), strict=True)]
    origins, keys = np.concatenate([part.origins for part in parts]), np.concatenate([part.keys for part in parts])
    return Rows(parts[0].layout, columns, origins, keys)


class Call(NamedTuple):
    """A stage with its function."""

    number: int  # among the pipeline's stages
    kind: int
    name: str
    function: Any

    @property
    def label(self) -> str:
        """For timings: the function's name, or else what tells the stage from others."""
        kind = Stage.Kind.Name(self.kind).lower()
        return f"{kind} (stage {self.number + 1})" if self.name == "<lambda>" else self.name or kind

    def __str__(self) -> str:
        return f"{Stage.Kind.Name(self.kind).lower()}({self.name})"


class Segment(Protocol):
    """Consecutive stages that run as one."""

    def prepare(self, layout: Layout) -> Layout | None:
        """Does now what the first rows would otherwise wait for. Gives the output's layout if it can be known."""

    def __call__(self, rows: Rows, draws: Draws) -> list[Rows]: ...
