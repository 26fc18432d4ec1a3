"""Makes Markdown tables of the runs: their medians, and how those stand against the targets."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Sequence

from benchmarks.contenders import CONTENDERS, LIMIT
from benchmarks.workloads import WORKLOADS

Runs = list[dict[str, float]]
Results = dict[str, dict[str, Runs]]  # by part, and by a contender's name with its setting in brackets

_UNCACHED_PEERS = ("tf.data", "tf.data service", "TF1 queues", "Grain", "DataLoader", "Ray Data")


def median(runs: Runs, key: str = "rate") -> float:
    return statistics.median(run[key] for run in runs)


def contender(name: str) -> str:
    return name.partition(" (")[0]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(part: str, results: dict[str, Runs]) -> str:
    if part not in WORKLOADS:
        keys = list(next(iter(results.values()))[0])
        rows = [
            [name, *(f"{number(median(runs, k))} ({_spread(runs, k)})" for k in keys)] for name, runs in results.items()
        ]
        return _markdown([part, *keys], rows)
    costs = {"cpu_us": "CPU µs an example", "trainer_cpu_us": "the trainer's", "memory_gb": "memory, GB"}
    rows = [
        [name, number(median(runs)), _spread(runs, "rate"), *(number(median(runs, key)) for key in costs)]
        for name, runs in sorted(results.items(), key=lambda item: -median(item[1]))
    ]
    return _markdown([f"`{part}`", "examples/s", "lowest to highest", *costs.values()], rows)


def targets(results: Results) -> str:
    def of(part: str, name: str, key: str = "rate") -> float:
        return median({contender(full): runs for full, runs in results[part].items()}[name], key)

    def over(part: str, ours: str, peers: Sequence[str], key: str = "rate") -> Callable[[], float]:
        return lambda: of(part, ours, key) / max(of(part, peer, key) for peer in peers)

    def over_all(part: str) -> Callable[[], float]:
        peers = [name for name in CONTENDERS[part] if name != LIMIT and not name.startswith("towerfeed")]
        return over(part, "towerfeed", peers)

    def shared(key: str) -> float:
        return of("sharing", "2 workers", key)

    def kept_up(case: str) -> float:
        return of("coordinator", case, "of_wanted")

    def cores_needed(case: str) -> float:
        return of("coordinator", case, "cores") / min(kept_up(case), 1)

    harms = ("hang", "spin", "segfault", "memory")
    tcp, service = "towerfeed over TCP", ["tf.data service"]
    at_least, at_most = 1, -1
    measures: list[tuple[str, Callable[[], float], int, float]] = [
        ("`wire` over TCP, against tf.data service", over("wire", tcp, service), at_least, 2.8),
        ("its trainer's CPU for each byte, likewise", over("wire", tcp, service, "trainer_cpu_us"), at_most, 0.33),
        ("`wire` in shared memory, against TCP", over("wire", "towerfeed", [tcp]), at_least, 1.3),
        ("`tokens`, against the faster tf.data", over("tokens", "towerfeed", ["tf.data", *service]), at_least, 4),
        ("`bin`, against the fastest peer", over_all("bin"), at_least, 5),
        (
            "the trainer's CPU µs for a step of `bin`",
            lambda: of("bin", "towerfeed", "trainer_cpu_us") * WORKLOADS["bin"].batch_size,
            at_most,
            100,
        ),
        ("`text`, against the tokeniser alone", over("text", "towerfeed", [LIMIT]), at_least, 0.9),
        ("`text`, against the fastest peer", over_all("text"), at_least, 1),
        ("`ragged`, against in-process tf.data", over("ragged", "towerfeed", ["tf.data"]), at_least, 1),
        ("`images`, against tf.data service", over("images", "towerfeed", service), at_least, 1.05),
        ("`images`, against in-process tf.data", over("images", "towerfeed", ["tf.data"]), at_least, 0.95),
        (
            "built-in stage, against the fastest peer",
            over("images", "towerfeed.image", _UNCACHED_PEERS),
            at_least,
            1.15,
        ),
        ("cached, against the same", over("images", "towerfeed.image, cached", _UNCACHED_PEERS), at_least, 3),
        ("`dataset`, against DataLoader", over("dataset", "towerfeed", ["DataLoader"]), at_least, 1),
        ("`video`, against tf.data service", over("video", "towerfeed", service), at_least, 1.1),
        ("`video`, against TF1 queues", over("video", "towerfeed", ["TF1 queues"]), at_least, 1.1),
        ("its memory, against theirs", over("video", "towerfeed", ["TF1 queues"], "memory_gb"), at_most, 0.25),
        ("waiting, % of the time", lambda: 100 * of("waiting", "steps of 20 ms", "waiting"), at_most, 1),
        ("µs that a Loader adds to a step", lambda: of("loader", "steps of 2 ms", "added_us"), at_most, 100),
        (
            "16 workers, against 16 times one",
            lambda: over("scaling", "16 workers", ["1 workers"])() / 16,
            at_least,
            0.9,
        ),
        ("the coordinator's cores, for 1,000 workers' full rate", lambda: cores_needed("1,000 workers"), at_most, 1),
        ("the same for 5,000", lambda: cores_needed("5,000 workers"), at_most, 1),
        ("the same with queues of 8 GB", lambda: cores_needed("5,000 workers, queues of 8 GB"), at_most, 1),
        ("of 200 steps a second, the share kept", lambda: kept_up("200 steps a second"), at_least, 0.99),
        ("of 1,000 workers' cheap records, the same", lambda: kept_up("cheap records"), at_least, 0.99),
        ("the same with queues of 16 GB", lambda: kept_up("cheap records, queues of 16 GB"), at_least, 0.99),
        ("indexing, millions a second a core", lambda: of("indexing", "tokens") / 1e6, at_least, 2),
        ("a mix of 256 sources, against 2", lambda: of("mixes", "towerfeed", "ratio"), at_least, 0.5),
        ("10 records repeated, against 10,000", lambda: of("passes", "towerfeed", "ratio"), at_least, 0.5),
        ("first batch, ten times the records", lambda: of("records", "towerfeed", "ratio"), at_most, 12),
        ("bytes a record on a host", lambda: of("records", "towerfeed", "bytes_a_record"), at_most, 24),
        ("first batch, ten times the shards", lambda: of("shards", "towerfeed", "ratio"), at_most, 12),
        ("the coordinator's longest pause, ms", lambda: of("block", "towerfeed", "pause_ms"), at_most, 100),
        (
            "start, against Ray's and an actor's",
            over("startup", "towerfeed without TensorFlow", ["Ray and an actor"], "seconds"),
            at_most,
            1.2,
        ),
        ("priorities of 3 and 1, % off 3 to 1", lambda: 100 * abs(shared("3 to 1") / 3 - 1), at_most, 10),
        ("longest stall beside a bad job, s", lambda: max(shared(f"stall s, {harm}") for harm in harms), at_most, 2),
        ("a cancelled job's processes end, s", lambda: shared("cancel s"), at_most, 2),
        ("a killed trainer is named, s", lambda: shared("killed trainer s"), at_most, 7),
        ("a new job's first batch, s", lambda: shared("first batch s"), at_most, 1),
        ("with TensorFlow, the service's first such job", lambda: shared("first TensorFlow job s"), at_most, 3),
        ("the same with --preload", lambda: of("sharing", "with --preload", "first TensorFlow job s"), at_most, 3),
        ("with TensorFlow, a later job", lambda: shared("later TensorFlow job s"), at_most, 3),
        (
            "start, against Ray's and TensorFlow's",
            over("startup", "towerfeed", ["Ray and TensorFlow"], "seconds"),
            at_most,
            1.3,
        ),
    ]
    rows = []
    for what, measure, sign, bound in measures:
        with contextlib.suppress(KeyError):  # its part was not run
            met = sign * (value := measure()) >= sign * bound
            rows.append([what, f"{value:.2f}", f"{'≥' if sign > 0 else '≤'} {bound:g}", "yes" if met else "**no**"])
    return _markdown(["what", "measured", "target", "met"], rows)


def _spread(runs: Runs, key: str) -> str:
    return " to ".join(number(bound(run[key] for run in runs)) for bound in (min, max))


def _markdown(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
