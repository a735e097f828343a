"""A learner's answer beside the right one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PALE, SKY, STORED, WRONG, shades
from sparsegrad_lab.labs._shared.view import View

MOST_ROWS, MOST_COLUMNS, MOST_BARS, ROW_PIXELS = 8, 12, 10, 30


def _scale(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def agree(yours: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Entry by entry: exactly for counts, and to float32's rounding for the rest."""
    if yours.shape != right.shape and (right.ndim or yours.size != 1):
        return np.array(False)
    if right.dtype.kind in "ib":
        return np.asarray(yours == right)
    tolerance = 1e-5 * _scale(right) + 1e-7
    return np.asarray(np.isclose(yours, right, rtol=1e-4, atol=tolerance, equal_nan=True))


@dataclass(frozen=True, eq=False)
class Grids:
    name: str
    yours: np.ndarray | None
    right: np.ndarray


@dataclass(frozen=True)
class Bars:
    arguments: str
    labels: list[str]
    yours: list[float]  # NaN where there is none
    right: list[float]


@dataclass(frozen=True)
class Goal:
    name: str
    unit: str
    yours: float
    plain: float
    limit: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.yours >= self.limit if self.at_least else self.yours <= self.limit


@dataclass(frozen=True)
class Budgets:
    goals: tuple[Goal, ...]


def _as_grid(values: np.ndarray) -> np.ndarray:
    """Matrices of a stack go side by side, and a long row is wrapped."""
    if values.ndim > 2:
        gaps = np.pad(values.reshape(-1, *values.shape[-2:]), ((0, 0), (0, 0), (0, 1)), "empty")
        gaps[..., -1] = np.nan
        return np.hstack(list(gaps))[:, :-1]
    if values.ndim == 1 and len(values) > MOST_COLUMNS:
        padded = np.append(values, [np.nan] * (-len(values) % 10))
        return padded.reshape(-1, 10)
    return np.atleast_2d(values)


class GridsView(View[Grids]):
    def __init__(self, result: Grids) -> None:
        drawn = (a for a in (result.yours, result.right) if a is not None and a.size)
        self.rows = min(max((len(_as_grid(a * 1.0)) for a in drawn), default=1), MOST_ROWS)
        self.height = 40 + ROW_PIXELS * self.rows
        super().__init__()

    def background(self, result: Grids) -> None:
        self.panels = [self.axes((left, 30, 420, self.height - 40)) for left in (15, 465)]
        sides = ("Yours", result.yours), ("Right", result.right)
        for axes, (title, values) in zip(self.panels, sides, strict=True):
            shape = "" if values is None or not values.ndim else f", of shape {values.shape}"
            axes.set_title(f"{title}: {result.name}{shape}")
            axes.set_axis_off()

    def foreground(self, result: Grids) -> None:
        scale = _scale(result.right) or 1
        if result.right.size:
            self._draw(self.panels[1], result.right, np.array(True), scale)
        if result.yours is not None and result.yours.size:
            self._draw(self.panels[0], result.yours, agree(result.yours, result.right), scale)
        else:
            self.panels[0].add_artist(Rectangle((0, 0), 1, 1, color=PALE))
            self.panels[0].text(0.5, 0.5, "nothing to draw yet", ha="center", va="center")

    def _draw(self, axes: Axes, values: np.ndarray, same: np.ndarray, scale: float) -> None:
        grid, good = (_as_grid(np.broadcast_to(a, values.shape) * 1.0) for a in (values, same))
        # Of a large result, show the part around the first wrong entry.
        top, left = next(iter(np.argwhere(good == 0)), (0, 0)) // np.array(
            [MOST_ROWS, MOST_COLUMNS]
        )
        window = np.s_[top * MOST_ROWS :, left * MOST_COLUMNS :]
        grid, good = (a[window][:MOST_ROWS, :MOST_COLUMNS] for a in (grid, good))
        axes.set(xlim=(-0.03, max(grid.shape[1], 6) + 0.03), ylim=(self.rows + 0.04, -0.04))
        signed = shades(STORED, "white", SKY)
        for (row, column), value in np.ndenumerate(grid):
            if not np.isnan(good[row, column]):
                fill = signed(0.5 + 0.4 * np.clip(np.nan_to_num(value / scale), -1, 1))
                edge: Any = {"ec": DROPPED} if good[row, column] else {"ec": WRONG, "lw": 2.5}
                box = Rectangle((column, row), 1, 1, fc=fill, zorder=2 - good[row, column], **edge)
                axes.add_artist(box)
                value = 0 if abs(value) < 1e-6 * scale else value
                text = f"{value:.{3 if grid.shape[1] <= 8 or abs(value) >= 100 else 2}g}"
                size = 9.5 if grid.shape[1] <= 8 else 7.5
                axes.text(column + 0.5, row + 0.54, text, ha="center", va="center", size=size)


class BarsView(View[Bars]):
    height = 220

    def background(self, result: Bars) -> None:
        self.top = 1.25 * max(result.right)
        self.plot = self.axes((15, 30, 870, 145), xlim=(-0.6, len(result.labels) - 0.4), yticks=[])
        self.plot.set(ylim=(0, 1.12 * self.top), xlabel=result.arguments)
        self.plot.set_xticks(range(len(result.labels)), result.labels)
        self.plot.spines["left"].set_visible(False)
        keys = {"yours": KEPT, "yours, wrong": WRONG, "right": DROPPED}
        boxes = [Rectangle((0, 0), 1, 1, color=colour) for colour in keys.values()]
        self.plot.legend(boxes, keys, loc=(0, 1.02), ncols=3)

    def foreground(self, result: Bars) -> None:
        for i, (yours, right) in enumerate(zip(result.yours, result.right, strict=True)):
            bars = (i - 0.2, yours, KEPT if yours == right else WRONG), (i + 0.2, right, DROPPED)
            for place, value, colour in bars:
                height = 0 if math.isnan(value) else float(np.clip(value, 0, self.top))
                self.plot.bar(place, height, 0.38, color=colour)
                text = "?" if math.isnan(value) else f"{value:,.7g}"
                self.plot.text(place, height + 0.02 * self.top, text, ha="center")


class BudgetsView(View[Budgets]):
    height = 150

    def background(self, result: Budgets) -> None:
        self.panels = []
        for i, goal in enumerate(result.goals):
            axes = self.axes(
                (55 + 290 * i, 32, 225, 70), xlim=(0, 1.5 * goal.plain), ylim=(1.6, -0.6)
            )
            bound = "at least" if goal.at_least else "at most"
            axes.set(title=f"{goal.name}: {bound} {goal.limit:g}", xlabel=goal.unit)
            axes.set_yticks([0, 1], ["plain", "yours"])
            if goal.at_least:
                axes.set(xlim=(0, 125), xticks=range(0, 101, 25))
            self.panels.append(axes)

    def foreground(self, result: Budgets) -> None:
        for axes, goal in zip(self.panels, result.goals, strict=True):
            bars = (goal.plain, DROPPED), (goal.yours, KEPT if goal.met else WRONG)
            for row, (value, colour) in enumerate(bars):
                length = min(value, 0.82 * axes.get_xlim()[1])
                axes.barh(row, length, 0.7, color=colour)
                axes.text(max(length, goal.limit), row, f" {value:.3g}", va="center")
            axes.axvline(goal.limit, color=DENSE, linestyle="--", linewidth=1)


def draw(picture: Grids | Bars | Budgets) -> bytes:
    if isinstance(picture, Grids):
        return GridsView(picture).render(picture)
    return (
        BarsView().render(picture) if isinstance(picture, Bars) else BudgetsView().render(picture)
    )
