"""The picture shows accuracy against work and time, and what the policies did to the layers."""

import math
from collections.abc import Hashable, Iterator

import numpy as np

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Box, Panel
from sparsegrad_lab.labs._shared.regions import Region, strips
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.race.experiment import RaceResult
from sparsegrad_lab.labs.race.recipe import OUTLIER_AT, READINGS

COLOURS = {
    "dense": style.DENSE,
    "frozen": style.FROZEN,
    "bfloat16": style.HALVED,
    "TinyProp": style.STORED,
    "top": style.KEPT,
    "random": style.WRONG,
    "sampled": style.RECOMPUTED,
    "shared": style.PINK,
}
DASHES = {"-": "—", "--": "- -", ":": "···"}  # a line style for each layer, and its sign in text


def _started(result: RaceResult) -> list[str]:
    """Returns the labels of the policies that have something to draw."""
    return [label for label, runs in result.runs.items() if runs]


def _mean(result: RaceResult, label: str, field: str) -> np.ndarray:
    """Returns a policy's curve of this field, as the mean over its seeds."""
    return np.mean([getattr(run, field) for run in result.drawn(label)], 0)


def _kept(result: RaceResult, label: str) -> dict[str, np.ndarray]:
    """Returns the mean curve of the share kept, for each of the first layers."""
    runs = result.drawn(label)
    names = list(runs[0].kept)[: len(DASHES)]
    return {name: np.mean([run.kept[name] for run in runs], 0) for name in names}


def _updated(result: RaceResult, label: str) -> np.ndarray:
    """Returns the share of the steps that update each unit of the first layer, largest first."""
    return np.mean([np.sort(run.updated)[::-1] for run in result.drawn(label)], 0)


def _axis_end(result: RaceResult, field: str) -> float:
    """Returns a round end for the axis of "flops" or "seconds", from where the runs are heading."""
    if field == "seconds" and (seconds := result.settings.seconds):
        return 1.06 * seconds
    runs = [run for runs in result.runs.values() for run in runs]
    ends = [getattr(run, field)[-1] * READINGS / (len(run.accuracy) - 1) for run in runs]
    end = max(ends, default=0) or (1e9 if field == "flops" else 1)
    step = 10 ** math.floor(math.log10(end)) / 2
    return step * math.ceil(1.03 * end / step)


def _floor(result: RaceResult) -> float:
    """Returns the bottom of the axes of accuracy."""
    runs = [run.accuracy for runs in result.runs.values() for run in runs]
    trained = min((accuracy[1:].min(initial=1) for accuracy in runs), default=1)  # is always seen
    seen = max(min((accuracy.min() for accuracy in runs), default=0) - 0.02, min(trained, 0))
    return max(min(0.5, math.floor(10 * trained - 0.2) / 10), min(math.floor(10 * seen) / 10, 0.9))


def _top(result: RaceResult) -> float:
    """Returns the top of those axes. More than all of a loss can go, if it falls below 0."""
    return math.ceil(
        max([1, *(run.accuracy.max() for runs in result.runs.values() for run in runs)])
    )


def _ceiling(result: RaceResult) -> float:
    """Returns the top of the axis of shares. The bundled rules seldom need all of it."""
    curves = [kept for label in _started(result) for kept in _kept(result, label).values()]
    return 1.03 if any((kept > 0.75).any() for kept in curves) else 0.75


def _title(result: RaceResult) -> str:
    """Returns the title. It counts the seeds that were run, which the slider may be ahead of."""
    head = "dense head" if result.settings.dense_head else "sparse head"
    done = max(len(result.finished(label)) for label in result.runs)
    seeds = f"seeds {done}" if done == result.seeds else f"{done} of {result.seeds} seeds run"
    return f"{result.settings.model}, {head}, {result.length}, {seeds}"


def _score(result: RaceResult, label: str) -> str:
    """Returns what the legend says about a policy's runs."""
    done = len(result.finished(label))
    if not (done and result.finished("dense")):
        return "part of a run" if result.runs[label] else "not run yet"
    fewer = done < max(len(result.finished(other)) for other in result.runs)
    seeds = f" ({done} seed{'s' * (done > 1)})" * fewer
    if result.settings.seconds:
        return f"{result.accuracy(label):.1%} in {result.steps(label):,.0f} steps{seeds}"
    digits = int((work := result.work(label)) < 0.01)
    return f"{result.accuracy(label):.1%} for {work:.{digits}%} of the work{seeds}"


class RaceView(View[RaceResult]):
    height, narrow_height = 560, 590
    about = "Test accuracy against backward work and against time, for each policy."
    hint = "Point at a curve for its values. With several seeds, a band shows their range."

    def layout(self, result: RaceResult) -> Hashable:
        ends = _axis_end(result, "flops"), _axis_end(result, "seconds")
        return (
            ends,
            _floor(result),
            _ceiling(result),
            self._extra(result),
            result.measured,
            _top(result),
        )

    def _extra(self, result: RaceResult) -> int:
        """Returns the pixels that the legend takes from the panels if it has over six entries."""
        return 18 * math.ceil(max(len(result.entrants) - 6, 0) / (1 if self.narrow else 2))

    def background(self, result: RaceResult) -> None:
        extra = self._extra(result)

        def chart(wide: Box, narrow: Box, title: str, row: int) -> Panel:
            x, y, width, height = narrow if self.narrow else wide
            panel = self.panel((x, y + extra * (1 - row / 2), width, height - extra / 2))
            panel.set_title(title, pad=20 if row else 6)
            panel.in_percent("xy" if row else "y")
            return panel

        self.work = chart((75, 112, 355, 165), (68, 165, 190, 150), "Against arithmetic", 0)
        self.work.set(xlim=(0, _axis_end(result, "flops") / 1e9), xlabel="backward work (GFLOP)")
        self.time = chart((520, 112, 355, 165), (340, 165, 195, 150), "Against time", 0)
        self.time.set(xlim=(0, _axis_end(result, "seconds")), xlabel="training time (seconds)")
        for panel in (self.work, self.time):
            panel.set(ylim=(_floor(result), _top(result)), ylabel=result.measured)
            if panel.get_xlim()[1] < 0.1:  # such ticks have long labels
                panel.locator_params("x", nbins=2 if self.narrow else 4)
        self.share = chart((75, 375, 355, 135), (68, 415, 190, 125), "Share kept in each layer", 1)
        self.share.set(
            xlabel="progress of training", ylabel="entries kept", ylim=(0, _ceiling(result))
        )
        self.units = chart((520, 375, 355, 135), (340, 415, 195, 125), "How often a unit learns", 1)
        self.units.set(xlabel="first layer's units, sorted", ylim=(0, 1.03))
        self.units.set_ylabel("share of the steps")
        self.head = self.blank((15, 6, 870, 78 + extra), (10, 6, 540, 130 + extra))
        self.head.set_ylim(1 + extra / (130 if self.narrow else 78), 0)

    def foreground(self, result: RaceResult) -> None:
        across, down = (1, 0.135) if self.narrow else (2, 0.23)
        self.head.text(0, down / 2, _title(result), weight="bold", va="center")
        self.work.remark(
            result.update.replace(", batch", "\nbatch"),
            1,
            0.13,
            ha="right",
            color=style.MUTED,
            size=9,
        )
        own_colours, layers = iter(style.OWN_COLOURS), list[str]()
        for index, label in enumerate(result.entrants):
            colour = next(own_colours) if label in result.own else COLOURS[label.split()[0]]
            name = style.shorten(" ".join(label.split()), 22) if label in result.own else label
            name += f", last {result.settings.trained:.0%} learn" * (label == "frozen body")
            x, y = index % across * 0.48, (1.7 + index // across) * down
            self.head.plot([x, x + 0.02], [y, y], color=colour, linewidth=4)
            self.head.text(x + 0.03, y, f"{name}: {_score(result, label)}", va="center", size=9)
            if result.runs[label]:
                self._draw_runs(result, label, colour)
                layers = list(_kept(result, label)) or layers
        names = [style.shorten(name, 6 if self.narrow else 11) for name in layers]
        self.share.caption("  ".join(map(" ".join, zip(DASHES.values(), names, strict=False))))
        if result.settings.outlier:
            self.share.axvline(OUTLIER_AT, **style.THIN)
            self.share.text(OUTLIER_AT, 0.6, " the outlier")
        if not _started(result):
            for panel in (self.work, self.time, self.share, self.units):
                panel.remark("Press Run", y=0.35)

    def notes(self, result: RaceResult) -> str:
        return result.complaint and style.code_note(result.complaint)

    def _draw_runs(self, result: RaceResult, label: str, colour: str) -> None:
        seeds = np.array([run.accuracy for run in result.drawn(label)])
        line: style.Look = {
            "color": colour,
            "linewidth": 3 if label == "dense" else 1.5,
        }  # rivals lie on it
        for panel, field, unit in ((self.work, "flops", 1e9), (self.time, "seconds", 1)):
            x = _mean(result, label, field) / unit
            panel.plot(x, seeds.mean(0), marker="o", markevery=[-1], markersize=4, **line)
            panel.fill_between(x, seeds.min(0), seeds.max(0), color=colour, alpha=0.2, linewidth=0)
        for kept, dashes in zip(_kept(result, label).values(), DASHES, strict=False):
            self.share.plot((np.arange(len(kept)) + 0.5) / READINGS, kept, dashes, color=colour)
        updated = _updated(result, label)
        self.units.plot(np.linspace(0, 1, len(updated)), updated, **line)

    def regions(self, result: RaceResult) -> Iterator[Region]:
        labels, floor = _started(result), _floor(result)
        dots, texts = [], []
        for label in labels:
            means = (_mean(result, label, field) for field in ("flops", "seconds", "accuracy"))
            for i, (flops, seconds, accuracy) in enumerate(zip(*means, strict=True)):
                if accuracy >= floor:
                    dots.append((flops / 1e9, seconds, accuracy))
                    texts.append(
                        f"{label}, after {i / READINGS:.0%} of training\n"
                        f"{result.measured} {accuracy:.1%}\n"
                        f"{flops / 1e9:.2f} GFLOP of backward work, {seconds:.2f} seconds"
                    )
        if dots:
            work, time, y = np.transpose(dots)
            yield Region("work", self.work, work, y, texts, dots=True)
            yield Region("time", self.time, time, y, texts, dots=True)

        tables = [""] * READINGS
        for label in labels:
            for name, kept in _kept(result, label).items():
                for i, share in enumerate(kept):
                    tables[i] += f"\n{label}\tlayer {name}\t{share:.1%}"
        texts = [
            t and f"Entries kept, from {i / READINGS:.0%} of training on{t}"
            for i, t in enumerate(tables)
        ]
        yield strips("shares", self.share, np.linspace(0, 1, READINGS + 1), texts)

        edges, curves = np.linspace(0, 1, 51), {label: _updated(result, label) for label in labels}
        texts = [
            f"A unit {x:.0%} of the way along the sorted list gets a gradient in"
            + "".join(f"\n{k}\t{y[int(x * len(y))]:.0%} of the steps" for k, y in curves.items())
            for x in edges[:-1]
        ]
        if curves:
            yield Region("units", self.units, edges, (0, 1), texts)
