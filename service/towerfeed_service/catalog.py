"""Has a job's shards listed and indexed, and says whether a state belongs to them."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable

from towerfeed_protos import passes
from towerfeed_protos.errors import DataError, StateError, printable
from towerfeed_protos.v1.coordinator_pb2 import IndexTask, Task
from towerfeed_protos.v1.pipeline_pb2 import Fingerprint, Pipeline, Shard, Source, Stage
from towerfeed_service.work import Errand

_SHARDS_PER_TASK_MAX = 64
# Stored states hold these words.
_ORDERING_STAGES = {Stage.FILTER: "filter", Stage.UNBATCH: "unbatch"}


class Catalog:
    def __init__(self, pipeline: Pipeline) -> None:
        self.todo = deque([Errand(task=Task(list=pipeline.source), doing="listing the shards")])
        self.shards: list[Shard] = []
        self._pipeline = pipeline
        self._unanswered = 1

    @property
    def complete(self) -> bool:
        return not self._unanswered

    def answer(self, errand: Errand, shards: Iterable[Shard], workers: int) -> None:
        self._unanswered -= 1
        if errand.task.HasField("index"):
            self.shards[errand.first_shard : errand.first_shard + len(errand.task.index.shards)] = shards
            return
        self.shards = list(shards)
        if self._pipeline.source.format == Source.FILES:
            return  # each is one record
        size = max(1, min(len(self.shards) // (4 * workers), _SHARDS_PER_TASK_MAX))
        for first in range(0, len(self.shards), size):
            task = Task(index=IndexTask(source=self._pipeline.source, shards=self.shards[first : first + size]))
            doing = f"indexing the shards from {printable(self.shards[first].path)} on"
            self.todo.append(Errand(task=task, doing=doing, first_shard=first))
            self._unanswered += 1

    def fingerprint(self, seed: int) -> Fingerprint:
        """Part of the state format: a change here makes every stored state look foreign."""
        records = sum(shard.records for shard in self.shards)
        if not records:
            raise DataError(
                f"An epoch has no examples: {printable(self.shards[0].path)} is empty"
                + (f", and so are the other {len(self.shards) - 1} shards" if len(self.shards) > 1 else "")
                + ". Check the pattern, and that the program which writes them has finished."
            )
        folder = os.path.commonpath([os.path.dirname(shard.path) for shard in self.shards])
        stages = ["shuffle"] if self._pipeline.HasField("shuffle") else []
        stages += [_ORDERING_STAGES[stage.kind] for stage in self._pipeline.stages if stage.kind in _ORDERING_STAGES]
        stages += passes.describe(self._pipeline.extent)
        return Fingerprint(
            seed=seed,
            stages=",".join(stages) if len(stages) <= 32 else _short_hash(map(str.encode, stages)),
            shards=len(self.shards),
            records=records,
            names=_short_hash(shard.path[len(folder) :].lstrip(b"/") for shard in self.shards),
            sizes=_short_hash(b"%d" % shard.size_bytes for shard in self.shards),
            content=_short_hash(shard.digest for shard in self.shards),
        )


def check_same_stream(stored: Fingerprint, now: Fingerprint) -> None:
    differences = []
    if stored.seed != now.seed:
        differences.append(f"the seed was {stored.seed} and is now {now.seed}")
    if stored.stages != now.stages:
        differences.append(f"the ordering stages were [{stored.stages}] and are now [{now.stages}]")
    if stored.shards != now.shards:
        differences.append(f"there were {stored.shards} shards and are now {now.shards}")
    elif stored.names != now.names:
        differences.append("the shards' names have changed")
    elif stored.sizes != now.sizes:
        differences.append("the shards' sizes have changed")
    elif stored.content != now.content:
        differences.append("the shards' contents have changed")
    if stored.records != now.records:
        differences.append(f"there were {stored.records:,} records and are now {now.records:,}")
    if differences:
        raise StateError(
            f"The state comes from another stream: {'; '.join(differences)}. "
            "Restore what the run was started with, or start a new run without the state."
        )


def _short_hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
