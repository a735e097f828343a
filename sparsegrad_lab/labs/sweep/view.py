"""Accuracy against work, a map of two settings, and the chosen point's masks."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MultipleLocator, NullLocator, PercentFormatter

from sparsegrad_lab.labs._shared.regions import Region, around
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    KEPT,
    KEPT_SHADES,
    MUTED,
    PALE,
    PAPER,
    RECOMPUTED,
    STORED,
    code_note,
    shades,
    shorten,
)
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.sweep.experiment import Point, SweepResult
from sparsegrad_lab.labs.sweep.recipe import Masks

SPAN = 0.3  # of accuracy on show, at most; the worst runs would squeeze the others into a line
DOT: dict[str, Any] = {"linestyle": "", "marker": "o", "markersize": 4.5}
LOOKS: dict[str, Any] = {
    "TinyProp": {"color": STORED, "markerfacecolor": "none", **DOT},
    "on the map": {"color": STORED, **DOT},
    "fixed share": {"color": KEPT, "marker": "s", "markersize": 5},
    "Pareto front": {"color": RECOMPUTED, "drawstyle": "steps-post", "linewidth": 2, "alpha": 0.6},
    "dense": {"color": DENSE, "linestyle": "--", "linewidth": 1},
}


def _limits(result: SweepResult) -> tuple[float, float]:
    found = [score.accuracy for score in (*result.scores.values(), result.dense) if score]
    if not found:
        return 1 - SPAN, 1
    top = math.ceil(50 * max(found) + 0.2) / 50
    return max(math.floor(50 * min(found) - 0.2) / 50, top - SPAN), top


def _least_work(result: SweepResult) -> float:
    return 0.7 * min(result.grid.shares[0] / 2, *(s.work for s in result.scores.values()), 1)


def _sides(result: SweepResult) -> list[str]:
    """The settings across the map and up it."""
    return [name for name in Point._fields if name != result.third]


def _cells(result: SweepResult) -> Iterator[tuple[int, int, Point | None]]:
    """Row by row. Where S_min would be above S_max, there is no point."""
    across, up = _sides(result)
    for row, y in enumerate(result.grid.values(up)):
        for column, x in enumerate(result.grid.values(across)):
            point = result.chosen._replace(**{across: x, up: y})
            yield column, row, point if point.S_min <= point.S_max else None


def _masks(result: SweepResult) -> tuple[Masks, ...]:
    return next((trial.masks for trial in result.trials[result.chosen.policy]), ())


def _places(result: SweepResult, points: list[Point]) -> tuple[list[float], list[float]]:
    floor, scores = _limits(result)[0], [result.scores[point] for point in points]
    return [score.work for score in scores], [max(score.accuracy, floor) for score in scores]


class SweepView(View[SweepResult]):
    height, narrow_height = 590, 850
    about = "Test accuracy against backward work for each policy, a map of two settings, and masks."
    hint = "Point at a dot or a cell for its figures. Click it for its masks and its policy."

    def layout(self, result: SweepResult) -> Hashable:
        return _limits(result), _least_work(result), result.grid, result.third, len(_masks(result))

    def background(self, result: SweepResult) -> None:
        self.head = self.axes((15, 6, 870, 24), (10, 6, 540, 24))
        self.head.set_axis_off()
        plot = self.plot = self.axes((72, 72, 420, 290), (68, 92, 475, 220), xscale="log")
        ticks = [
            t for t in (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1) if t > _least_work(result)
        ]
        plot.set_xticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
        plot.set(xlim=(_least_work(result), 1.1), ylim=_limits(result), ylabel="test accuracy")
        plot.set_xlabel("backward work of the sparse layers, against dense")
        plot.xaxis.set_minor_locator(NullLocator())
        low, high = _limits(result)
        plot.yaxis.set_major_locator(
            MultipleLocator(0.05 if high - low > 0.13 else 0.01 + 0.01 * (high - low > 0.07))
        )
        plot.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        handles = [Line2D([], [], label=label, **look) for label, look in LOOKS.items()]
        place = (-0.1, 1.02) if self.narrow else (-0.13, 1.03)
        plot.legend(
            handles=handles,
            ncols=3 if self.narrow else 5,
            loc=place,
            handletextpad=0.3,
            columnspacing=0.7,
        )

        self.map = self.axes((590, 72, 295, 290), (68, 410, 475, 185))
        for axis, name in zip("xy", _sides(result), strict=True):
            labels = [f"{value:.3g}" for value in result.grid.values(name)]
            look: Any = {"ticks": range(len(labels)), "ticklabels": labels, "label": name}
            look["lim"] = -0.5, len(labels) - 0.5
            self.map.set(**{axis + key: value for key, value in look.items()})

        self.below = self.axes((15, 412, 870, 24), (10, 645, 540, 44))
        self.below.set_axis_off()
        count, self.panels = max(len(_masks(result)), 1), []
        for i in range(count):
            wide, narrow = 830 / count, 505 / count
            boxes = (60 + i * wide, 460, wide - 15, 100), (45 + i * narrow, 715, narrow - 12, 105)
            self.panels.append(self.axes(*boxes, xticks=[], yticks=[], frame_on=False))
        self.panels[0].set_ylabel("samples, by error\nsmall to large", size=9)

    def foreground(self, result: SweepResult) -> None:
        self.head.text(0, 0.5, result.title, weight="bold", va="center")
        self._draw_points(result)
        self._draw_map(result)
        joint = "\n" if self.narrow else " "
        title = f"{result.chosen}{joint}at the end of training; blue entries are kept"
        self.below.text(0, 0.5, title, weight="bold", va="center")
        if not _masks(result):
            self.panels[0].text(0.5, 0.5, "Not run yet", ha="center")
        for axes, masks in zip(self.panels, _masks(result), strict=False):
            look: Any = {"extent": (0, 1, 0, 1), "aspect": "auto", "interpolation": "nearest"}
            axes.imshow(masks.marks, shades(PALE, KEPT), Normalize(0, 1), **look)
            name = shorten(masks.layer, 7 if self.narrow else 16)
            caption(axes, f"{name}: {masks.shares.mean():.1%} kept")
            entries = f"{masks.marks.shape[1]} of {masks.N:,} entries"
            axes.annotate(
                entries, (0, 0), (0, -4), "axes fraction", "offset points", va="top", size=9
            )

    def _draw_points(self, result: SweepResult) -> None:
        plot, floor = self.plot, _limits(result)[0]
        if not result.dense:
            plot.text(0.5, 0.5, "Press Run", ha="center", transform=plot.transAxes)
            return
        plot.axhline(max(result.dense.accuracy, floor), **LOOKS["dense"])
        mapped = {point for *_, point in _cells(result)}
        adapting = [p for p, s in result.scores.items() if not p.is_fixed and s.accuracy >= floor]
        for label, points in {
            "Pareto front": result.front,
            "fixed share": [point for point in result.scores if point.is_fixed],
            "TinyProp": [point for point in adapting if point not in mapped],
            "on the map": [point for point in adapting if point in mapped],
        }.items():
            scores = [result.scores[point] for point in points]
            plot.plot([s.work for s in scores], [s.accuracy for s in scores], **LOOKS[label])
        if lower := [point for point, score in result.scores.items() if score.accuracy < floor]:
            plot.plot(*_places(result, lower), "v", color=MUTED, markersize=5, clip_on=False)
            place: Any = {"ha": "right", "transform": plot.transAxes}
            plot.text(1, 0.04, f"▼ {len(lower)} below {floor:.0%}", color=MUTED, **place)
        if result.chosen in result.scores:
            ring: Any = {"markerfacecolor": "none", "markersize": 12, "clip_on": False}
            plot.plot(*_places(result, [result.chosen]), "o", color=DENSE, **ring)

    def _draw_map(self, result: SweepResult) -> None:
        level = getattr(result.chosen, result.third)
        caption(self.map, f"Accuracy (%) at {result.third} = {level:g}", weight="bold")
        above: Any = {"xycoords": "axes fraction", "textcoords": "offset points", "size": 9}
        self.map.annotate("Bold cells are on the front", (0, 1), (0, 19), color=MUTED, **above)
        colours, scale = shades(PALE, KEPT_SHADES[0]), Normalize(*_limits(result), clip=True)
        for column, row, point in _cells(result):
            if point is None:
                continue
            corner, score = (column - 0.5, row - 0.5), result.scores.get(point)
            fill = colours(float(scale(score.accuracy))) if score else PAPER
            self.map.add_artist(Rectangle(corner, 1, 1, facecolor=fill, edgecolor=PAPER))
            text = f"{100 * score.accuracy:.1f}" if score else "·"
            weight = "bold" if point in result.front else "normal"
            self.map.text(column, row, text, ha="center", va="center", size=9, weight=weight)
            if point == result.chosen:
                outline: Any = {"fill": False, "linewidth": 1.8, "zorder": 3, "clip_on": False}
                self.map.add_artist(Rectangle(corner, 1, 1, color=DENSE, **outline))

    def notes(self, result: SweepResult) -> str:
        figures = "".join(f"\n# {line}" for line in result.describe(result.chosen).splitlines())
        return code_note(f"policy = sg.{result.chosen}{figures}")

    def regions(self, result: SweepResult) -> Iterator[Region]:
        def text(point: Point | None) -> str:
            front = "\non the Pareto front" * (point in result.front)
            return f"{point}\n{result.describe(point)}{front}" if point else ""

        def region(
            name: str, points: list[Point | None], axes: Any, x: Any, y: Any, dots: bool
        ) -> Region:
            def click(i: int) -> dict[str, float]:
                return (points[i] or result.chosen)._asdict()

            return Region(name, axes, x, y, list(map(text, points)), dots=dots, click=click)

        if points := list(result.scores):
            yield region("points", [*points], self.plot, *_places(result, points), True)
        across, up = (around(len(result.grid.values(name))) for name in _sides(result))
        yield region("map", [point for *_, point in _cells(result)], self.map, across, up, False)
        for i, (axes, masks) in enumerate(zip(self.panels, _masks(result), strict=False)):
            texts = [
                f"{masks.layer}, the sample of rank {rank} by error\nkeeps {share:.1%}"
                for rank, share in enumerate(masks.shares, 1)
            ]
            yield Region(f"masks {i}", axes, (0, 1), np.linspace(1, 0, len(texts) + 1), texts)
