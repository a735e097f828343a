"""Accuracy against work and against time, with what the policies did to the first layers."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    KEPT,
    OWN_COLOURS,
    PINK,
    RECOMPUTED,
    STORED,
    WRONG,
    shorten,
)
from sparsegrad_lab.labs._shared.view import Box, View, caption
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
    if axis == "seconds" and (seconds := result.entrants["dense"].seconds):
        return 1.06 * seconds
    end = max(ends, default=0) or (1e9 if axis == "flops" else 1)
    step = 10 ** math.floor(math.log10(end)) / 2
    return step * math.ceil(1.03 * end / step)


def _floor(result: RaceResult) -> float:
    finals = [run.accuracy[-1] for label in result.runs for run in result.finished(label)]
    return min(0.5, math.floor(10 * min(finals, default=1) - 0.5) / 10)


def _title(result: RaceResult) -> str:
    """It counts the seeds that were run, which the slider may be ahead of."""
    dense, last = result.entrants["dense"], list(result.entrants.values())[-1]
    head = "dense head" if last.dense_head else "sparse head"
    done = max(len(result.finished(label)) for label in result.runs)
    seeds = f"seeds {done}" if done == result.seeds else f"{done} of {result.seeds} seeds run"
    return f"{dense.model}, {head}, {dense.length}, {seeds}"


def _score(result: RaceResult, label: str) -> str:
    done = len(result.finished(label))
    if not (done and result.finished("dense")):
        return ": part of a run" if result.runs[label] else ": not run yet"
    fewer = done < max(len(result.finished(other)) for other in result.runs)
    seeds = f" ({done} seed{'s' * (done > 1)})" * fewer
    if result.entrants[label].seconds:
        return f": {result.accuracy(label):.1%} in {result.steps(label):,.0f} steps{seeds}"
    return f": {result.accuracy(label):.1%} for {result.work(label):.0%} of the work{seeds}"


def _colours(result: RaceResult) -> dict[str, str]:
    own = iter(OWN_COLOURS)
    return {
        label: next(own) if entrant.is_yours else COLOURS[label.split()[0]]
        for label, entrant in result.entrants.items()
    }


def _mean(result: RaceResult, label: str, field: str) -> np.ndarray:
    return np.mean([getattr(run, field) for run in result.drawn(label)], 0)


def _kept(result: RaceResult, label: str) -> dict[str, np.ndarray]:
    runs = result.drawn(label)
    names = list(runs[0].kept)[: len(DASHES)]
    return {name: np.mean([run.kept[name] for run in runs], 0) for name in names}


def _ceiling(result: RaceResult) -> float:
    """The top of the axis of shares. The bundled rules seldom need all of it."""
    curves = [_kept(result, label).values() for label, runs in result.runs.items() if runs]
    return 1.03 if any((kept > 0.75).any() for each in curves for kept in each) else 0.75


def _updated(result: RaceResult, label: str) -> np.ndarray:
    return np.mean([np.sort(run.updated)[::-1] for run in result.drawn(label)], 0)


class RaceView(View[RaceResult]):
    height, narrow_height = 560, 590
    about = "Test accuracy against backward work and against time, for each policy."
    hint = "Point at a curve for its values. Lines are means, and bands span the seeds."

    def layout(self, result: RaceResult) -> Hashable:
        return (
            _extent(result, "flops"),
            _extent(result, "seconds"),
            _floor(result),
            _ceiling(result),
            self._extra(result),
        )

    def _extra(self, result: RaceResult) -> int:
        """The pixels that the key needs beyond its usual six entries. The panels give them up."""
        return 18 * math.ceil(max(len(result.entrants) - 6, 0) / (1 if self.narrow else 2))

    def background(self, result: RaceResult) -> None:
        extra = self._extra(result)

        def panel(wide: Box, narrow: Box, row: int, **options: Any) -> Axes:
            down = extra * (1 - row / 2)
            wide, narrow = ((x, y + down, w, h - extra / 2) for x, y, w, h in (wide, narrow))
            return self.axes(wide, narrow, **options)

        accuracy = {"ylim": (max(_floor(result), 0), 1), "ylabel": "test accuracy"}
        self.work = panel((75, 112, 355, 165), (68, 165, 190, 150), 0, **accuracy)
        self.work.set(xlim=(0, _extent(result, "flops") / 1e9), title="For the arithmetic")
        self.work.set_xlabel("backward work (GFLOP)")
        self.time = panel((520, 112, 355, 165), (340, 165, 195, 150), 0, **accuracy)
        self.time.set(xlim=(0, _extent(result, "seconds")), title="For the time")
        self.time.set_xlabel("seconds of whole steps")
        for axes in (self.work, self.time):
            if axes.get_xlim()[1] < 0.1:  # such ticks have long labels
                axes.locator_params("x", nbins=2 if self.narrow else 4)
        whole = {"xlim": (0, 1), "ylim": (0, 1.03)}
        self.share = panel((75, 375, 355, 135), (68, 415, 190, 125), 1, **whole)
        self.share.set(xlabel="training", ylabel="K / N")
        self.share.set_ylim(0, _ceiling(result))
        self.share.set_title("Share kept in each layer", pad=20)
        self.units = panel((520, 375, 355, 135), (340, 415, 195, 125), 1, **whole)
        self.units.set_title("How often a unit learns", pad=20)
        self.units.set_xlabel("first layer's units, busiest first")
        self.units.set_ylabel("share of steps" if self.narrow else "steps that reach it")
        for axes in (self.work, self.time, self.share, self.units):
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        for axes in (self.share, self.units):
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        self.key = self.axes((15, 6, 870, 78 + extra), (10, 6, 540, 130 + extra), xlim=(0, 1))
        self.key.set_ylim(1 + extra / (130 if self.narrow else 78), 0)
        self.key.set_axis_off()

    def foreground(self, result: RaceResult) -> None:
        across, down = (1, 0.135) if self.narrow else (2, 0.23)
        self.key.text(0, down / 2, _title(result), weight="bold", va="center")
        layers: list[str] = []
        for index, (label, colour) in enumerate(_colours(result).items()):
            x, y = index % across * 0.48, (1.7 + index // across) * down
            self.key.add_artist(Line2D([x, x + 0.02], [y, y], color=colour, linewidth=4))
            name = (
                shorten(" ".join(label.split()), 22) if result.entrants[label].is_yours else label
            )
            self.key.text(x + 0.03, y, name + _score(result, label), va="center", size=9)
            if result.runs[label]:
                self._draw_runs(result, label, colour)
                layers = [
                    shorten(name, 6 if self.narrow else 11) for name in _kept(result, label)
                ] or layers
        caption(
            self.share, "  ".join(map(" ".join, zip(("—", "- -", "···"), layers, strict=False)))
        )
        if result.entrants["dense"].outlier:
            self.share.axvline(OUTLIER_AT, color=DENSE, linewidth=0.8)
            self.share.text(OUTLIER_AT, 0.6, " the outlier")
        if not any(result.runs.values()):
            for axes in (self.work, self.time, self.share, self.units):
                axes.text(0.5, 0.35, "Press Run", ha="center", transform=axes.transAxes)

    def _draw_runs(self, result: RaceResult, label: str, colour: str) -> None:
        accuracy = np.array([run.accuracy for run in result.drawn(label)])
        for axes, x in (
            (self.work, _mean(result, label, "flops") / 1e9),
            (self.time, _mean(result, label, "seconds")),
        ):
            axes.plot(x, accuracy.mean(0), color=colour, marker="o", markevery=[-1], markersize=4)
            axes.fill_between(
                x, accuracy.min(0), accuracy.max(0), color=colour, alpha=0.2, linewidth=0
            )
        for kept, dashes in zip(_kept(result, label).values(), DASHES, strict=False):
            self.share.plot((np.arange(len(kept)) + 0.5) / READINGS, kept, dashes, color=colour)
        updated = _updated(result, label)
        self.units.plot(np.linspace(0, 1, len(updated)), updated, color=colour)

    def regions(self, result: RaceResult) -> Iterator[Region]:
        labels = [label for label, runs in result.runs.items() if runs]
        readings, floor = [], _floor(result)
        for label in labels:
            means = (_mean(result, label, field) for field in ("flops", "seconds", "accuracy"))
            for i, (flops, seconds, accuracy) in enumerate(zip(*means, strict=True)):
                text = (
                    f"{label}, after {i / READINGS:.0%} of training\ntest accuracy {accuracy:.1%}\n"
                    f"{flops / 1e9:.2f} GFLOP of backward work, {seconds:.2f} seconds"
                )
                if accuracy >= floor:
                    readings.append((flops / 1e9, seconds, accuracy, text))
        if readings:
            work, time, y, texts = map(list, zip(*readings, strict=True))
            yield Region("work", self.work, work, y, texts, dots=True)
            yield Region("time", self.time, time, y, texts, dots=True)

        texts = [f"K / N in tenth {i + 1} of training" for i in range(READINGS)]
        for label in labels:
            for name, kept in _kept(result, label).items():
                for i, share in enumerate(kept):
                    texts[i] += f"\n{label}\tlayer {name}\t{share:.1%}"
        texts = [text * ("\n" in text) for text in texts]
        tenths = np.linspace(0, 1, READINGS + 1), (0, _ceiling(result))
        yield Region("shares", self.share, *tenths, texts)

        edges, curves = np.linspace(0, 1, 51), {label: _updated(result, label) for label in labels}
        texts = [
            f"The unit that {x:.0%} are busier than learns in"
            + "".join(f"\n{k}\t{y[int(x * len(y))]:.0%} of the steps" for k, y in curves.items())
            for x in edges[:-1]
        ]
        if curves:
            yield Region("units", self.units, edges, (0, 1), texts)
