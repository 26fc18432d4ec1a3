"""Draws each workload's medians as bars, with a line from the lowest run to the highest."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import Results, contender, median, number
from benchmarks.workloads import WORKLOADS

_OURS, _PEER = "#1f6feb", "#afb8c1"


def draw(results: Results, path: Path) -> None:
    parts = {part: results[part] for part in WORKLOADS if part in results}
    if not parts:
        return
    sizes = [len(contenders) for contenders in parts.values()]
    figure = Figure(figsize=(8, 0.24 * sum(sizes) + 0.5 * len(parts)), layout="constrained")
    panels = figure.subplots(len(parts), squeeze=False, height_ratios=sizes)[:, 0]
    for axes, (part, contenders) in zip(panels, parts.items(), strict=True):
        for name, runs in sorted(contenders.items(), key=lambda item: median(item[1])):
            label, rates = contender(name), [run["rate"] for run in runs]
            axes.barh(label, median(runs), color=_OURS if name.startswith("towerfeed") else _PEER)
            axes.hlines(label, min(rates), max(rates), color="black", linewidth=1)
            axes.text(max(rates), label, f"  {number(median(runs))}", va="center")
        axes.set_title(f"{part}: examples a second", loc="left", fontweight="bold")
        axes.margins(x=0.12, y=0.02)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "towerfeed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
