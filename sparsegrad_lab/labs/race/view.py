"""Accuracy against work and against time, with what the policies did to the first layers."""

import math
from collections.abc import Hashable

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from sparsegrad_lab.labs._shared.style import DENSE, KEPT, PINK, RECOMPUTED, STORED, WRONG, shorten
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.race.experiment import RaceResult
from sparsegrad_lab.labs.race.recipe import OUTLIER_AT, READINGS

COLOURS = {
    "dense": DENSE,
    "TinyProp": STORED,
    "top": KEPT,
    "random": WRONG,
    "sampled": RECOMPUTED,
    "shared": PINK,
}
DASHES = ("-", "--", ":")


def _extent(result: RaceResult, axis: str) -> float:
    """A round end for an axis, from where the runs so far are heading."""
    ends = [
        getattr(run, axis)[-1] * READINGS / (len(run.accuracy) - 1)
        for runs in result.runs.values()
        for run in runs
    ]
    end = max(ends, default=0) or (1e9 if axis == "flops" else 1)
    step = 10 ** math.floor(math.log10(end)) / 2
    return step * math.ceil(1.03 * end / step)


def _floor(result: RaceResult) -> float:
    finals = [run.accuracy[-1] for label in result.runs for run in result.finished(label)]
    return min(0.5, math.floor(10 * min(finals, default=1) - 0.5) / 10)


class RaceView(View[RaceResult]):
    height = 560

    def layout(self, result: RaceResult) -> Hashable:
        return _extent(result, "flops"), _extent(result, "seconds"), _floor(result)

    def background(self, result: RaceResult) -> None:
        accuracy = {"ylim": (max(_floor(result), 0), 1), "ylabel": "test accuracy"}
        self.work = self.axes(75, 112, 355, 165, xlabel="backward work (GFLOP)", **accuracy)
        self.work.set(xlim=(0, _extent(result, "flops") / 1e9), title="For the arithmetic")
        self.time = self.axes(520, 112, 355, 165, xlabel="seconds of whole steps", **accuracy)
        self.time.set(xlim=(0, _extent(result, "seconds")), title="For the time")
        whole = {"xlim": (0, 1), "ylim": (0, 1.03)}
        self.share = self.axes(75, 375, 355, 135, xlabel="training", ylabel="K / N", **whole)
        self.share.set_ylim(0, 0.75)
        self.share.set_title("Share kept in each layer", pad=20)
        self.units = self.axes(520, 375, 355, 135, ylabel="steps that reach it", **whole)
        self.units.set_title("How often each unit learns", pad=20)
        self.units.set_xlabel("units of the first layer, busiest first")
        for axes in (self.work, self.time, self.share, self.units):
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        for axes in (self.share, self.units):
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        self.key = self.axes(15, 6, 870, 78, xlim=(0, 1), ylim=(1, 0))
        self.key.set_axis_off()

    def foreground(self, result: RaceResult) -> None:
        dense, last = result.entrants["dense"], list(result.entrants.values())[-1]
        head = "dense head" if last.dense_head else "sparse head"
        title = f"{dense.model}, {head}, epochs {dense.epochs}, seeds {result.seeds}"
        self.key.text(0, 0.15, title + ". Bands span the seeds.", weight="bold", va="center")
        layers: list[str] = []
        for index, label in enumerate(result.entrants):
            colour = COLOURS[label.split()[0]]
            x, y = index % 2 * 0.52, 0.42 + index // 2 * 0.23
            self.key.add_artist(Line2D([x, x + 0.02], [y, y], color=colour, linewidth=4))
            score = "" if result.runs[label] else ": press Run"
            if result.finished(label) and result.finished("dense"):
                score = f": {result.accuracy(label):.1%} for {result.work(label):.0%} of the work"
            self.key.text(x + 0.028, y, label + score, va="center", size=9)
            if result.runs[label]:
                layers = self._draw_runs(result, label, colour) or layers
        caption(
            self.share, "    ".join(map(" ".join, zip(("—", "- -", "···"), layers, strict=False)))
        )
        if dense.outlier:
            self.share.axvline(OUTLIER_AT, color=DENSE, linewidth=0.8)
            self.share.text(OUTLIER_AT, 0.6, " a batch of one")
        if not any(result.runs.values()):
            for axes in (self.work, self.time, self.share, self.units):
                axes.text(0.5, 0.5, "Press Run", ha="center", transform=axes.transAxes)

    def _draw_runs(self, result: RaceResult, label: str, colour: str) -> list[str]:
        runs = result.finished(label) or result.runs[label][:1]
        accuracy = np.array([run.accuracy for run in runs])
        for axes, x in (
            (self.work, np.mean([run.flops for run in runs], 0) / 1e9),
            (self.time, np.mean([run.seconds for run in runs], 0)),
        ):
            axes.plot(x, accuracy.mean(0), color=colour, marker="o", markevery=[-1], markersize=4)
            axes.fill_between(
                x, accuracy.min(0), accuracy.max(0), color=colour, alpha=0.2, linewidth=0
            )
        names = list(runs[0].kept)[: len(DASHES)]
        for name, dashes in zip(names, DASHES, strict=False):
            kept = np.mean([run.kept[name] for run in runs], 0)
            self.share.plot((np.arange(len(kept)) + 0.5) / READINGS, kept, dashes, color=colour)
        updated = np.mean([np.sort(run.updated)[::-1] for run in runs], 0)
        self.units.plot(np.linspace(0, 1, len(updated)), updated, color=colour)
        return [shorten(name) for name in names]
