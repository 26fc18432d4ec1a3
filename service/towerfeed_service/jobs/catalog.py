"""Asks workers to list and index a job's shards, all at the start or a window at a time, and keeps the answers."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence

from towerfeed_protos.errors import DataError, LimitError, changed, printable
from towerfeed_protos.ordering import permutations, selections
from towerfeed_protos.pipeline import tree
from towerfeed_protos.pipeline.shard_hashes import Hashed, shard_hashes
from towerfeed_protos.pipeline.traits import has_cache
from towerfeed_protos.v1.coordinator_pb2 import HashTask, Hello, IndexTask, Task
from towerfeed_protos.v1.pipeline_pb2 import Fingerprint, Pipeline, Shard, Source
from towerfeed_service.jobs.pairing import pair_shards
from towerfeed_service.stream.planner import Window
from towerfeed_service.stream.tasks import SetupTask

_SHARDS_PER_TASK_MAX = 64
_WINDOWS_IN_CACHE = 4  # the one that is being read, those on either side of it, and room for shards that differ


class Catalog:
    """What the coordinator knows of one job's shards, and the setup tasks that wait for a worker."""

    def __init__(self, pipeline: Pipeline, seed: int, warn: Callable[[str], None]) -> None:
        self.todo: deque[SetupTask] = deque()
        self.background: deque[SetupTask] = deque()
        self.workers = 1  # a rough count, by which index tasks are sized
        self.keeps_outputs = has_cache(pipeline)  # if so, even a shard that is read in place is tied to a host
        self.components = [
            Component(node, own_seed, self)
            for node, own_seed in zip(tree.components(pipeline), tree.seeds(pipeline, seed), strict=True)
        ]
        self._widths = [len(component.sources) for component in self.components if tree.source_names(pipeline)]
        self.warn = warn
        self._hashes: Fingerprint | None = None  # from a worker

    @property
    def complete(self) -> bool:
        """Whether the stream can start."""
        return self.is_indexed and (self._hashes is not None or not self._has_lists)

    @property
    def is_indexed(self) -> bool:
        # From the last, which is answered last: this is asked after every answer, and a mix may have thousands.
        return not any(component.unanswered for component in reversed(self.components))

    @property
    def _has_lists(self) -> bool:
        return any(component.shards[0][0].is_list for component in self.components)

    def hashes(self) -> Fingerprint:
        """Returns the hashes of the shards' names, sizes and digests, once the catalog is complete."""
        if self._hashes is not None:
            return self._hashes
        sources = [(shards, bool(one.window_shards)) for one in self.components for shards in one.shards]
        in_windows = [windows for _, windows in sources]
        return shard_hashes(lambda: [Hashed.of(shards) for shards, _ in sources], in_windows, self._widths)

    def ask_for_hashes(self) -> None:
        """Has a worker compute the hashes, if all shards are indexed and only the workers know some of them."""
        if not self.is_indexed or not self._has_lists:
            return
        task = HashTask(widths=self._widths)
        for component in self.components:
            for source, shards in zip(component.sources, component.shards, strict=True):
                task.sources.append(source if shards[0].is_list else Source())
                task.shards.add(shards=shards)
                task.in_windows.append(bool(component.window_shards))
        self.queue(SetupTask(task=Task(hash=task), doing="hashing the list of files", done=self._hashed))

    def _hashed(self, answer: Sequence[Shard], worker: Hello) -> None:
        self._hashes = answer[0].hashes

    def queue(self, setup: SetupTask, first: bool = False) -> None:
        setups = self.background if setup.task.background else self.todo
        if first:
            setups.appendleft(setup)
        else:
            setups.append(setup)

    def check_cache(self, cache_bytes: int, indexed: bool) -> None:
        """Refuses or warns if a shuffle needs more cache than a host has.

        It is called before anything is downloaded, and again once the sizes of unpacked shards are known.
        """
        sizes = [component.cached_sizes for component in self.components]
        needs = [component.cache_need(size) for component, size in zip(self.components, sizes, strict=True)]
        if sum(needs) <= cache_bytes:
            return
        component, size = max(zip(self.components, sizes, strict=True), key=lambda pair: pair[0].cache_need(pair[1]))
        fitting = max(1, cache_bytes * len(size) // (_WINDOWS_IN_CACHE * len(self.components) * sum(size)))
        text = (
            f"Shuffling {printable(component.shards[0][0].path)} and the shards with it takes "
            f"{sum(needs) / 1e9:.3g} GB of cache, and each host has {cache_bytes / 1e9:.3g}, so they would be "
            "fetched or inflated over and over. "
            f"Write .shuffle(window_shards={fitting}), or give the service a larger --cache-gb."
        )
        if not indexed and not component.window_shards:
            raise LimitError(text)
        self.warn(text)


class Component:
    """The shards of one source, or of several that are zipped and so share their order."""

    def __init__(self, node: Pipeline, seed: int, catalog: Catalog) -> None:
        self.sources = tree.sources(node)
        self.shards: list[list[Shard]] = [[] for _ in self.sources]
        self.window_shards = node.shuffle.window_shards
        self.unanswered = len(self.sources)  # setup tasks that the first step waits for
        self._node, self._seed, self._catalog = node, seed, catalog
        self._windows: dict[tuple[int, int], tuple[Window, set[int]]] = {}  # with the shards that each waits for
        self._caches: dict[int, str] = {}  # the host's cache that last held each shard
        for number, source in enumerate(self.sources):
            task = Task(list=source, accepts_list=len(self.sources) == 1 and not self.window_shards)
            catalog.queue(
                SetupTask(task=task, doing="listing the shards", done=functools.partial(self._listed, number))
            )

    @property
    def windows(self) -> int:
        return -(-len(self.shards[0]) // self.window_shards) if self.window_shards else 1

    @functools.cached_property
    def records(self) -> int:
        """The number of records in all the shards, or 0 if only windows are indexed."""
        return 0 if self.window_shards else sum(shard.records for shard in self.shards[0])

    @functools.cached_property
    def pass_records(self) -> int:
        """The number of records in one pass, after any selection, take() and skip()."""
        extent, selected = self._node.extent, selections.counts(self._node.selections, self.records)[-1]
        records = min(selected, extent.source_records or selected) - extent.pass_skip
        if self.records and records <= 0:
            raise DataError(
                f"An epoch has no examples: skip() or split() leaves none of the {self.records:,} records of "
                f"{printable(self.shards[0][0].path)} and any shards with it. Skip fewer, or split off more."
            )
        return min(records, extent.pass_records or records)

    @functools.cached_property
    def _whole(self) -> Window:
        return Window(self.pass_records)

    @property
    def cached_sizes(self) -> list[int]:
        """The bytes of cache that each shard takes, together with the shards that it is zipped with."""
        return [sum(shard.cached_bytes for shard in zipped) for zipped in zip(*self.shards, strict=True)]

    def cache_need(self, sizes: Sequence[int]) -> int:
        """Returns the bytes that a host must hold at once for the shuffle to fetch no shard twice."""
        if tree.is_in_file_order(self._node):
            return 0
        return min(sum(sizes), 2 * self.window_shards * sum(sizes) // len(sizes)) if self.window_shards else sum(sizes)

    def window(self, pass_number: int, number: int) -> Window | None:
        """Returns a window of a pass, or None until its shards are indexed. The first call queues that work."""
        if not self.window_shards:
            return self._whole
        if (pass_number, number) not in self._windows:
            shards = permutations.window_shards(
                len(self.shards[0]), self.window_shards, self._seed, pass_number, number
            ).tolist()
            window = Window(0, shards, caches=[""] * len(shards))
            self._windows[pass_number, number] = window, (waiting := set(shards))
            placed: Counter[str] = Counter()
            for shard in shards:
                if setup := self._setup([shard], functools.partial(self._window_indexed, window, waiting, shard)):
                    setup.cache, setup.placed, setup.siblings = self._caches.get(shard, ""), placed, len(shards)
                    self._catalog.queue(setup)
                else:
                    self._arrived(window, waiting, shard)
        window, waiting = self._windows[pass_number, number]
        return None if waiting else window

    def release(self, pass_number: int, number: int) -> None:
        """Forgets the windows that come before this one."""
        for key in [key for key in self._windows if key < (pass_number, number)]:
            del self._windows[key]

    def _listed(self, source: int, shards: Sequence[Shard], worker: Hello) -> None:
        self.shards[source] = list(shards)
        self.unanswered -= 1
        if self.unanswered:
            return
        self.shards = pair_shards(self._node, self.shards, self._catalog.warn)
        first = self.shards[0]
        if not any(shard.size_bytes or shard.records for shard in first):
            raise self.empty()
        size = (
            1 if any(self.cached_sizes) else min(len(first) // (4 * self._catalog.workers), _SHARDS_PER_TASK_MAX) or 1
        )
        for start in range(0, 0 if self.window_shards else len(first), size):
            numbers = list(range(start, min(start + size, len(first))))
            if setup := self._setup(numbers, functools.partial(self._indexed, numbers)):
                self._catalog.queue(setup)
                self.unanswered += 1
        if all(all(component.shards) for component in reversed(self._catalog.components)):
            self._catalog.check_cache(worker.cache_bytes, indexed=False)
        self._catalog.ask_for_hashes()

    def _setup(self, numbers: list[int], done: Callable[[Sequence[Shard], Hello], None]) -> SetupTask | None:
        """Returns the task that indexes these shards of every source, or None if they need no indexing."""
        shards = [listed[number] for number in numbers for listed in self.shards]
        if all(shard.counted and not shard.cached_bytes for shard in shards):
            self._store(numbers, shards)  # the listing told all that there is to know
            return None
        if all(shard.digest and not shard.cached_bytes for shard in shards) and not self._catalog.keeps_outputs:
            return None  # it was indexed in an earlier pass, and is read where it lies
        # A source with code needs the job's modules, which only the thread that runs a worker's tasks can have.
        may_overlap = self.window_shards or any(tree.is_url(shard.path) for shard in shards)
        background = bool(may_overlap) and not any(source.HasField("code") for source in self.sources)
        task = Task(index=IndexTask(sources=self._sources_to_index, shards=shards), background=background)
        return SetupTask(task=task, doing=f"indexing the shards from {printable(shards[0].path)} on", done=done)

    @functools.cached_property
    def _sources_to_index(self) -> list[Source]:
        sources = [Source.FromString(source.SerializeToString()) for source in self.sources]
        for source in sources:
            source.ClearField("patterns")  # they may name every shard, which would bloat each task
        return sources

    def _indexed(self, numbers: list[int], shards: Sequence[Shard], worker: Hello) -> None:
        self._store(numbers, shards)
        self.unanswered -= 1
        if self._catalog.is_indexed:
            self._catalog.check_cache(worker.cache_bytes, indexed=True)
        self._catalog.ask_for_hashes()

    def _window_indexed(self, window: Window, waiting: set[int], shard: int, found: Sequence[Shard], by: Hello) -> None:
        self._store([shard], found)
        if self._catalog.keeps_outputs or any(one.cached_bytes for one in found):
            window.caches[window.shards.index(shard)] = self._caches[shard] = by.cache
        self._arrived(window, waiting, shard)

    def _arrived(self, window: Window, waiting: set[int], shard: int) -> None:
        """Notes that one of a window's shards is counted, and completes the window if it was the last."""
        waiting.remove(shard)
        if waiting:
            return
        found = [listed[number] for number in window.shards for listed in self.shards]
        window.indexed = [Shard(records=one.records, digest=one.digest, indexed_at=one.indexed_at) for one in found]
        window.records = sum(self.shards[0][number].records for number in window.shards)
        if not window.records and all(
            (shard.digest or shard.counted) and not shard.records for shard in self.shards[0]
        ):
            raise self.empty()

    def _store(self, numbers: list[int], shards: Sequence[Shard]) -> None:
        """Keeps an index task's results. Raises if a shard has changed, or if zipped shards differ in length."""
        width = len(self.sources)
        for position, number in enumerate(numbers):
            first, *others = zipped = shards[position * width : (position + 1) * width]
            for listed, shard in zip(self.shards, zipped, strict=True):
                if listed[number].digest not in (b"", shard.digest):
                    raise changed(shard.path)
                listed[number] = shard
            if other := next((other for other in others if other.records != first.records), None):
                raise DataError(
                    f"zip pairs {printable(first.path)}, which has {first.records:,} records, with "
                    f"{printable(other.path)}, which has {other.records:,}. Write both with the same sharding."
                )

    def empty(self) -> DataError:
        """Returns the error for a source that has no records."""
        first, *others = self.shards[0]
        return DataError(
            f"An epoch has no examples: {printable(first.path)} is empty"
            + (f", and so are the other {len(others)} shards" if others else "")
            + ". Check the pattern, and that the program which writes them has finished."
        )
