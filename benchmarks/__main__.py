"""Runs the trials, interleaved, and prints their medians, spread and ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.contenders import CONTENDERS, CORES
from benchmarks.workloads import WORKLOADS, write_shards

Result = dict[str, float]
_TRIAL_TIMEOUT_S = 600
_progress = Console(stderr=True, highlight=False, markup=False)


def _trial(contender: str, setting: str, workload: str, folder: Path, seconds: float) -> Result:
    command = [sys.executable, "-m", "benchmarks.trial", contender, setting, workload, str(folder), str(seconds)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + _TRIAL_TIMEOUT_S)
    if done.returncode:
        raise SystemExit(f"{contender} ({setting}) failed on {workload}:\n{done.stderr[-4000:]}")
    result: Result = json.loads(done.stdout.splitlines()[-1])
    _progress.print(f"{workload}: {contender} ({setting}): {result['rate']:,.0f} examples/s")
    return result


def _best_setting(contender: str, workload: str, folder: Path, seconds: float) -> str:
    settings = list(CONTENDERS[contender])
    if len(settings) == 1:
        return settings[0]
    return max(settings, key=lambda setting: _trial(contender, setting, workload, folder, seconds)["rate"])


def _table(workload: str, settings: dict[str, str], results: dict[str, list[Result]]) -> Table:
    columns = (
        "examples/s",
        "spread",
        "towerfeed is",
        "CPU µs/example",
        "towerfeed's is",
        "trainer's CPU µs",
        "towerfeed's is",
    )
    table = Table(workload, *columns, box=box.MARKDOWN)
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()
    }
    for name, median in medians.items():
        rates = [run["rate"] for run in results[name]]
        ratios = {
            key: f"{medians['towerfeed'][key] / median[key]:.2f}x" if name != "towerfeed" else "" for key in median
        }
        table.add_row(
            f"{name} ({settings[name]})",
            f"{median['rate']:,.0f}",
            f"{min(rates):,.0f} to {max(rates):,.0f}",
            ratios["rate"],
            f"{median['cpu_us']:,.1f}",
            ratios["cpu_us"],
            f"{median['trainer_cpu_us']:,.2f}",
            ratios["trainer_cpu_us"],
        )
    return table


def main(
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(WORKLOADS)}.", show_default="all")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each contender.")] = 5,
    seconds: Annotated[float, typer.Option(min=0.1, help="The length of each.")] = 8,
    jpegs: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help="Your own, for images.")] = None,
) -> None:
    """Run towerfeed and its peers in turn, on the same files and cores."""
    if unknown := set(workloads or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"there is no workload {', '.join(unknown)}")
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="-1", NO_GCE_CHECK="true")
    for workload in workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, workload)
            write_shards(WORKLOADS[workload], folder, jpegs)
            record_bytes = sum(path.stat().st_size for path in folder.iterdir()) / WORKLOADS[workload].records
            settings = {name: _best_setting(name, workload, folder, seconds / 2) for name in CONTENDERS}
            results: dict[str, list[Result]] = {name: [] for name in CONTENDERS}
            names = list(CONTENDERS)
            for turn in range(rounds):
                for name in names[turn % len(names) :] + names[: turn % len(names)]:  # nobody always goes first
                    results[name].append(_trial(name, settings[name], workload, folder, seconds))
        print(f"\n{workload}: records of {record_bytes:,.0f} bytes, {CORES} cores, {rounds} runs of {seconds:g} s")
        Console(width=200).print(_table(workload, settings, results))


if __name__ == "__main__":
    typer.run(main)
