"""A report's times as a chart, with a panel for each workload."""

import math
import textwrap
from pathlib import Path
from typing import Any

_OURS, _PEER = "#d9480f", "#868e96"
_COLUMNS = 3


def check_chart(file: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ImportError("--chart needs matplotlib. Run `pip install 'ringlet[plot]'`.") from error
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--chart {file} isn't named like a picture. End it in .png or .svg.")


def draw_chart(report: dict[str, Any], file: Path, peers: set[str]) -> None:
    from matplotlib.figure import Figure

    workloads = report["workloads"]
    columns, rows = min(len(workloads), _COLUMNS), math.ceil(len(workloads) / _COLUMNS)
    figure = Figure((4.6 * columns, 0.4 + 2.3 * rows), layout="constrained")
    figure.suptitle(f"Milliseconds on {report['device']}; shorter is better", fontsize=11)
    for number, workload in enumerate(workloads, 1):
        timed = [result for result in workload["results"] if result["ms"]][::-1]
        colours = [_PEER if x["name"].split(",")[0] in peers else _OURS for x in timed]
        axes = figure.add_subplot(rows, columns, number)
        names = [textwrap.fill(result["name"], 20) for result in timed]
        bars = axes.barh(names, [result["ms"] for result in timed], color=colours)
        axes.bar_label(bars, fmt=lambda ms: f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}", padding=3)
        axes.set_title(textwrap.fill(workload["name"], 36), fontsize=10, loc="left")
        axes.margins(x=0.18)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110)
