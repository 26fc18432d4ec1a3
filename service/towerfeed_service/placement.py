"""Keeps work on the hosts whose caches hold its shards."""

from collections import Counter
from collections.abc import Iterable, Sequence

from towerfeed_service.work import Chunk, Errand
from towerfeed_service.workers import Worker

_BACKGROUND_MAX = 4  # on each worker


def near(chunk: Chunk, free: list[Worker], sound: Iterable[Worker]) -> list[Worker]:
    """Those of the free workers that may run it. It waits for its host as long as that has a worker to wait for."""
    if chunk.cache and any(worker.hello.cache == chunk.cache for worker in sound):
        return [worker for worker in free if worker.hello.cache == chunk.cache]
    return free


def fetcher(errand: Errand, workers: Sequence[Worker]) -> Worker | None:
    """Gives each host a share of a window that fits its workers and, within that, the shards that it had before."""
    sizes = Counter(worker.hello.cache for worker in workers)
    lacking = {cache for cache, size in sizes.items() if errand.placed[cache] * len(workers) < errand.siblings * size}
    caches = lacking & {errand.cache} or lacking or sizes.keys()
    able = [w for w in workers if w.hello.cache in caches and len(w.background) < _BACKGROUND_MAX]
    return min(able, key=lambda worker: worker.last_background, default=None)
