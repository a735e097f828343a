"""The picture shows accuracy against work, a map of two settings, and the chosen point's masks."""

import math
from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.colors import Normalize, to_hex
from matplotlib.ticker import MultipleLocator

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Choice, Region, around
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.sweep.experiment import Point, SweepResult
from sparsegrad_lab.labs.sweep.recipe import Masks

SPAN = 0.3  # the most accuracy on show, since the worst runs would squeeze the others into a line
WORK_TICKS = 0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1
DOT: style.Look = {"color": style.STORED, "linestyle": "", "marker": "o", "markersize": 4.5}
LOOKS: dict[str, style.Look] = {
    "TinyProp": DOT | {"markerfacecolor": "none"},
    "in the table": DOT,
    "fixed share": {"color": style.KEPT, "marker": "s", "markersize": 5},
    "Pareto front": {"color": style.RECOMPUTED, "drawstyle": "steps-post", "lw": 2, "alpha": 0.6},
    "dense": style.DASHED,
}


def _limits(result: SweepResult) -> tuple[float, float]:
    """Returns the bottom and the top of the axis of accuracy."""
    found = [score.accuracy for score in (*result.scores.values(), result.dense) if score]
    if not found:
        return 1 - SPAN, 1
    top = math.ceil(50 * max(found) + 0.2) / 50
    return max(math.floor(50 * min(found) - 0.2) / 50, top - SPAN), top


def _least_work(result: SweepResult) -> float:
    """Returns the left end of the axis of work."""
    return 0.7 * min(result.grid.shares[0] / 2, *(s.work for s in result.scores.values()), 1)


def _sides(result: SweepResult) -> dict[str, tuple[float, ...]]:
    """Returns the setting that runs across the map and the one that runs up it, with values."""
    return {name: result.grid.values(name) for name in Point._fields if name != result.third}


def _cells(result: SweepResult) -> Iterator[tuple[int, int, Point | None]]:
    """Yields the map's columns, rows and points, row by row. No point has S_min above S_max."""
    (across, xs), (up, ys) = _sides(result).items()
    for row, y in enumerate(ys):
        for column, x in enumerate(xs):
            point = result.chosen._replace(**{across: x, up: y})
            yield column, row, point if point.S_min <= point.S_max else None


def _masks(result: SweepResult) -> tuple[Masks, ...]:
    """Returns each layer's masks from the chosen point's first run, if there is one."""
    return next((trial.masks for trial in result.trials[result.policy]), ())


def _places(result: SweepResult, points: list[Point]) -> tuple[list[float], list[float]]:
    """Returns the points' work and accuracy. A point below the axes is lifted to their bottom."""
    floor, scores = _limits(result)[0], [result.scores[point] for point in points]
    return [score.work for score in scores], [max(score.accuracy, floor) for score in scores]


class SweepView(View[SweepResult]):
    height, narrow_height = 590, 850
    about = "Test accuracy against backward work for each policy, a map of two settings, and masks."
    hint = "Point at a dot or a cell for its figures. Click it for its masks and its policy."

    def layout(self, result: SweepResult) -> Hashable:
        return (
            _limits(result),
            _least_work(result),
            result.grid,
            result.third,
            len(_masks(result)),
            result.measured,
        )

    def background(self, result: SweepResult) -> None:
        self.head = self.blank((15, 6, 870, 24), (10, 6, 540, 24))
        (low, high), least = _limits(result), _least_work(result)
        plot = self.plot = self.panel((72, 72, 420, 290), (68, 92, 475, 220))
        plot.set(xlim=(least, 1.1), xlabel="backward work, as a share of the dense work")
        plot.log_axis("x", {tick: f"{100 * tick:g}%" for tick in WORK_TICKS if tick > least})
        plot.set(ylim=(low, high), ylabel=result.measured)
        step = 0.05 if high - low > 0.13 else 0.02 if high - low > 0.07 else 0.01
        plot.yaxis.set_major_locator(MultipleLocator(step))
        plot.in_percent("y")
        loc, ncols = ((-0.1, 1.02), 3) if self.narrow else ((-0.13, 1.03), 5)
        plot.key(LOOKS, loc=loc, ncols=ncols, handletextpad=0.3, columnspacing=0.7)

        (across, xs), (up, ys) = _sides(result).items()
        self.map = self.panel((590, 72, 295, 290), (68, 410, 475, 185), xlabel=across, ylabel=up)
        self.map.set(xlim=(-0.5, len(xs) - 0.5), ylim=(-0.5, len(ys) - 0.5))
        self.map.set_xticks(range(len(xs)), [f"{x:.3g}" for x in xs])
        self.map.set_yticks(range(len(ys)), [f"{y:.3g}" for y in ys])
        self.map.caption("Bold cells are on the Pareto front", 19, color=style.MUTED, size=9)

        self.below = self.blank((15, 412, 870, 24), (10, 645, 540, 44))
        count = max(len(_masks(result)), 1)
        wide, narrow = 830 / count, 505 / count
        self.layers = [
            self.blank(
                (60 + i * wide, 460, wide - 15, 100), (45 + i * narrow, 715, narrow - 12, 105)
            )
            for i in range(count)
        ]
        self.layers[0].set_ylabel("samples, largest\nerror on top", size=9)

    def foreground(self, result: SweepResult) -> None:
        self.head.text(0, 0.5, result.title, weight="bold", va="center")
        self._draw_points(result)
        self._draw_map(result)
        joint = "\n" if self.narrow else " "
        title = f"{result.chosen}{joint}at the end of training; blue entries are kept"
        self.below.text(0, 0.5, title, weight="bold", va="center")
        if not _masks(result):
            self.layers[0].remark("Not run yet")
        for panel, masks in zip(self.layers, _masks(result), strict=False):
            panel.image(masks.marks, style.shades(style.PALE, style.KEPT), (0, 1))
            name = style.shorten(masks.layer, 7 if self.narrow else 16)
            panel.caption(f"{name}: {masks.shares.mean():.1%} kept")
            text = f"{masks.marks.shape[1]} of {masks.N:,} shown"
            panel.annotate(text, (0, 0), (0, -4), "data", "offset points", va="top", size=9)

    def _draw_points(self, result: SweepResult) -> None:
        plot, floor = self.plot, _limits(result)[0]
        plot.remark(f"lr {result.lr:g}", 1, 0.12, ha="right", color=style.MUTED)
        if not result.dense:
            plot.remark("Press Run")
            return
        plot.axhline(max(result.dense.accuracy, floor), **LOOKS["dense"])
        mapped = {point for *_, point in _cells(result)}
        adapting = [p for p, s in result.scores.items() if not p.is_fixed and s.accuracy >= floor]
        for label, points in {
            "Pareto front": result.front,
            "fixed share": [point for point in result.scores if point.is_fixed],
            "TinyProp": [point for point in adapting if point not in mapped],
            "in the table": [point for point in adapting if point in mapped],
        }.items():
            scores = [result.scores[point] for point in points]
            plot.plot([s.work for s in scores], [s.accuracy for s in scores], **LOOKS[label])
        if lower := [point for point, score in result.scores.items() if score.accuracy < floor]:
            plot.mark(*_places(result, lower), "v", 5, style.MUTED)
            plot.remark(f"▼ {len(lower)} below {floor:.0%}", 1, 0.04, ha="right", color=style.MUTED)
        if result.chosen in result.scores:
            plot.mark(*_places(result, [result.chosen]), "o", 12, fill="none")

    def _draw_map(self, result: SweepResult) -> None:
        level = getattr(result.chosen, result.third)
        self.map.caption(
            f"{result.measured[5:].capitalize()} (%) at {result.third} = {level:g}", weight="bold"
        )
        colours = style.shades(style.PALE, style.KEPT_SHADES[0])
        scale = Normalize(*_limits(result), clip=True)
        for column, row, point in _cells(result):
            if point is None:
                continue
            box, score = (column - 0.5, row - 0.5, 1, 1), result.scores.get(point)
            fill = to_hex(colours(float(scale(score.accuracy)))) if score else style.PAPER
            self.map.box(box, fill, edge=style.PAPER)
            text = f"{100 * score.accuracy:.1f}" if score else "·"
            weight = "bold" if point in result.front else "normal"
            self.map.centred(column, row, text, size=9, weight=weight)
            if point == result.chosen:
                self.map.outline(box, linewidth=1.8, zorder=3)

    def notes(self, result: SweepResult) -> str:
        figures = "".join(f"\n# {line}" for line in result.describe(result.chosen).splitlines())
        is_usual = (result.grid.pick, result.grid.decay) == ("top", 1)
        code = f"policy = sg.{result.chosen if is_usual else result.policy}{figures}"
        return style.code_note(result.complaint or code)

    def regions(self, result: SweepResult) -> Iterator[Region]:
        def describe(point: Point | None) -> str:
            front = "\non the Pareto front" * (point in result.front)
            return f"{point}\n{result.describe(point)}{front}" if point else ""

        if points := list(result.scores):
            places, texts = _places(result, points), list(map(describe, points))
            choices: list[Choice] = [point._asdict() for point in points]
            yield Region("points", self.plot, *places, texts, dots=True, click=choices.__getitem__)
        cells = [point for *_, point in _cells(result)]
        x, y = (around(len(values)) for values in _sides(result).values())
        choices = [(point or result.chosen)._asdict() for point in cells]
        yield Region("map", self.map, x, y, list(map(describe, cells)), click=choices.__getitem__)
        for i, (panel, masks) in enumerate(zip(self.layers, _masks(result), strict=False)):
            texts = [
                f"{masks.layer}, the sample of rank {rank} by error\nkeeps {share:.1%}"
                for rank, share in enumerate(masks.shares, 1)
            ]
            yield Region(f"masks {i}", panel, (0, 1), np.linspace(1, 0, len(texts) + 1), texts)
