"""Runs the trials and the probes, interleaved, and reports on them."""

import compileall
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import chart, report
from benchmarks.contenders import CONTENDERS, CORES
from benchmarks.probes import coordinator
from benchmarks.report import Results, Runs
from benchmarks.workloads import WORKLOADS, write_shards

_TIMEOUT_S = 600  # beyond a run's own seconds
_GROWTH = ("mixes", "passes", "records", "shards", "block")
_PROBES = (*_GROWTH, "waiting", "loader", "scaling", "coordinator", "indexing", "sharing", "startup")
_Command = Sequence[object]  # a module of this package, and its arguments


def _run(name: str, command: _Command, seconds: float) -> dict[str, float]:
    line = [sys.executable, "-m", f"benchmarks.{command[0]}", *map(str, command[1:])]
    done = subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=seconds + _TIMEOUT_S)
    results = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if done.returncode or not results:
        raise SystemExit(f"{name} failed:\n{done.stderr[-4000:]}")
    result: dict[str, float] = json.loads(results[-1])
    print(f"{name}: " + ", ".join(f"{key} {value:,.4g}" for key, value in result.items()), file=sys.stderr, flush=True)
    return result


def _interleaved(part: str, commands: Mapping[str, _Command], rounds: int, seconds: float) -> dict[str, Runs]:
    results: dict[str, Runs] = {name: [] for name in commands}
    names = list(commands)
    for turn in range(rounds):
        first = turn * len(names) // rounds  # nobody always goes first
        for name in names[first:] + names[:first]:
            results[name].append(_run(f"{part}, {name}", commands[name], seconds))
    return results


def _trials(workload: str, folder: Path, seconds: float, only: Sequence[str]) -> dict[str, _Command]:
    """Each contender, by its name and best setting."""
    commands: dict[str, _Command] = {}
    for name, contender in CONTENDERS[workload].items():
        if only and name not in only:
            continue
        best, *others = tried = {setting: ("trial", workload, name, setting, folder) for setting in contender.settings}
        if others:
            short = {s: _run(f"{workload}, trying {name} ({s})", (*tried[s], seconds / 2), seconds) for s in tried}
            best = max(short, key=lambda setting: short[setting]["rate"])
        commands[f"{name} ({best})"] = (*tried[best], seconds)
    return commands


def _compile_sources() -> None:
    """pip has compiled Ray and TensorFlow. It does the same for towerfeed, except in a checkout."""
    for package in ("towerfeed", "towerfeed_deploy", "towerfeed_protos", "towerfeed_service", "towerfeed_workers"):
        compileall.compile_dir(importlib.import_module(package).__path__[0], quiet=1)


def main(
    parts: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join([*WORKLOADS, *_PROBES])}.", show_default="all")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each contender.")] = 3,
    seconds: Annotated[float, typer.Option(min=0.1, help="The length of each.")] = 5,
    only: Annotated[list[str] | None, typer.Option(help="A contender to run.", show_default="all")] = None,
    jpegs: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help="Your own, for images.")] = None,
    svg: Annotated[Path | None, typer.Option(dir_okay=False, help="Where to draw the workloads' chart.")] = None,
) -> None:
    """Run towerfeed and its peers in turn, on the same records and cores. The peers need 14 GB of memory on video."""
    if unknown := set(parts or ()) - {*WORKLOADS, *_PROBES}:
        raise typer.BadParameter(f"there is no part {', '.join(unknown)}")
    os.environ.update(
        TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="-1", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true"
    )
    results: Results = {}
    with tempfile.TemporaryDirectory() as scratch:

        def data(workload: str) -> Path:
            if not (folder := Path(scratch, workload)).exists():
                write_shards(WORKLOADS[workload], folder, jpegs, {c.container for c in CONTENDERS[workload].values()})
                os.sync()  # or the disk would be written during the first trials
            return folder

        for part in parts or [*WORKLOADS, *_PROBES]:
            commands: dict[str, _Command]
            if part in WORKLOADS:
                commands = _trials(part, data(part), seconds, only or ())
            elif part == "waiting":
                commands = {"steps of 20 ms": ("probes.waiting", data("images"))}
            elif part == "loader":
                commands = {"steps of 2 ms": ("probes.loader", 2 * seconds)}
            elif part == "scaling":
                commands = {f"{n} workers": ("probes.scaling", data("wire"), n, 2 * seconds) for n in (1, 16)}
            elif part == "coordinator":
                commands = {
                    name: ("probes.coordinator", workers, ranks, 2 * seconds, job, queue_mb)
                    for name, (workers, ranks, job, queue_mb) in coordinator.CASES.items()
                }
            elif part == "indexing":
                commands = {"tokens": ("probes.indexing", data("tokens"))}
            elif part in _GROWTH:
                commands = {"towerfeed": ("probes.growth", part, seconds)}
            elif part == "sharing":
                probe = ("probes.sharing", 2 * seconds)
                commands = {"2 workers": probe, "with --preload": (*probe, "--preload=tensorflow")}
            else:
                _compile_sources()
                commands = {
                    "towerfeed": ("probes.startup", "images", data("images")),
                    "Ray and TensorFlow": ("probes.startup", "tensorflow"),
                    "towerfeed without TensorFlow": ("probes.startup", "plain"),
                    "Ray and an actor": ("probes.startup", "actor"),
                }
            results[part] = _interleaved(part, commands, rounds, seconds)
            print(f"\n{report.table(part, results[part])}", flush=True)
    print(f"\n{report.targets(results)}\n\nMedians of {rounds} runs of {seconds:g} s, on {CORES} cores.")
    if svg:
        chart.draw(results, svg)


if __name__ == "__main__":
    typer.run(main)
