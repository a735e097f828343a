"""These pictures show a learner's answer beside the right one.

An exercise describes its picture as `Grids`, `Bars` or `Budgets`. Each of the three has a view.
"""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_hex

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Panel
from sparsegrad_lab.labs._shared.view import View

MOST_ROWS, MOST_COLUMNS, MOST_BARS, ROW_PIXELS = 8, 12, 10, 30
RIGHT_EDGE = {"edgecolor": style.DROPPED}
WRONG_EDGE = {"edgecolor": style.WRONG, "linewidth": 2.5, "zorder": 2}


def _scale(values: np.ndarray) -> float:
    """Returns the largest finite magnitude."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def agree(yours: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns which entries agree: exactly for counts, and to float32's rounding for the rest."""
    if yours.shape != right.shape and (right.ndim or yours.size != 1):
        return np.array(False)
    if right.dtype.kind in "ib":
        return np.asarray(yours == right)
    tolerance = 1e-5 * _scale(right) + 1e-7
    return np.asarray(np.isclose(yours, right, rtol=1e-4, atol=tolerance, equal_nan=True))


@dataclass(frozen=True, eq=False)
class Grids:
    """Holds two arrays, which are drawn side by side, entry by entry."""

    name: str
    yours: np.ndarray | None
    right: np.ndarray


@dataclass(frozen=True)
class Bars:
    """Holds two numbers for each of several arguments, which are drawn as pairs of bars."""

    arguments: str
    labels: list[str]
    yours: list[float]  # NaN where there is none
    right: list[float]


@dataclass(frozen=True)
class Goal:
    """Holds a figure of a challenge, with the plain step's figure and the limit to meet."""

    name: str
    unit: str
    yours: float
    plain: float
    limit: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.yours >= self.limit if self.at_least else self.yours <= self.limit


Budgets = tuple[Goal, ...]  # the goals of a challenge, each of which gets a panel


def _as_grid(values: np.ndarray) -> np.ndarray:
    """Returns a matrix. The matrices of a stack go side by side, and a long row is wrapped."""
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
        self.panels = [self.blank((left, 30, 420, self.height - 40)) for left in (15, 465)]
        sides = ("Yours", result.yours), ("Right", result.right)
        for panel, (title, values) in zip(self.panels, sides, strict=True):
            shape = "" if values is None or not values.ndim else f", of shape {values.shape}"
            panel.set_title(f"{title}: {result.name}{shape}", pad=6)

    def foreground(self, result: Grids) -> None:
        scale = _scale(result.right) or 1
        if result.right.size:
            self._draw(self.panels[1], result.right, np.array(True), scale)
        if result.yours is not None and result.yours.size:
            self._draw(self.panels[0], result.yours, agree(result.yours, result.right), scale)
        else:
            self.panels[0].box((0, 0, 1, 1), style.PALE, edgecolor=style.PALE)
            self.panels[0].centred(0.5, 0.5, "nothing to draw yet")

    def _draw(self, panel: Panel, values: np.ndarray, same: np.ndarray, scale: float) -> None:
        grid, good = (_as_grid(np.broadcast_to(a, values.shape) * 1.0) for a in (values, same))
        # A large result shows only the part around its first wrong entry.
        row, column = next(iter(np.argwhere(good == 0)), (0, 0))
        top, left = row - row % MOST_ROWS, column - column % MOST_COLUMNS
        grid, good = (a[top : top + MOST_ROWS, left : left + MOST_COLUMNS] for a in (grid, good))
        panel.set(xlim=(-0.03, max(grid.shape[1], 6) + 0.03), ylim=(self.rows + 0.04, -0.04))
        signed = style.shades(style.STORED, "white", style.SKY)
        for (row, column), value in np.ndenumerate(grid):
            if not np.isnan(good[row, column]):
                fill = signed(0.5 + 0.4 * np.clip(np.nan_to_num(value / scale), -1, 1))
                edge = RIGHT_EDGE if good[row, column] else WRONG_EDGE
                panel.box((column, row, 1, 1), to_hex(fill), **edge)
                value = 0 if abs(value) < 1e-6 * scale else value
                text = f"{value:.{3 if grid.shape[1] <= 8 or abs(value) >= 100 else 2}g}"
                size = 9.5 if grid.shape[1] <= 8 else 7.5
                panel.centred(column + 0.5, row + 0.54, text, size=size)


class BarsView(View[Bars]):
    height = 220

    def background(self, result: Bars) -> None:
        self.top = 1.25 * max(result.right)
        self.plot = self.panel((15, 30, 870, 145), ylim=(0, 1.12 * self.top), yticks=[])
        self.plot.set(xlim=(-0.6, len(result.labels) - 0.4), xlabel=result.arguments)
        self.plot.set_xticks(range(len(result.labels)), result.labels)
        self.plot.spines["left"].set_visible(False)
        key = {"yours": style.KEPT, "yours, wrong": style.WRONG, "right": style.DROPPED}
        self.plot.key(key, loc=(0, 1.02))

    def foreground(self, result: Bars) -> None:
        for i, (yours, right) in enumerate(zip(result.yours, result.right, strict=True)):
            self._draw_bar(i - 0.2, yours, style.KEPT if yours == right else style.WRONG)
            self._draw_bar(i + 0.2, right, style.DROPPED)

    def _draw_bar(self, x: float, value: float, colour: str) -> None:
        height = 0 if math.isnan(value) else float(np.clip(value, 0, self.top))
        self.plot.bar(x, height, 0.38, color=colour)
        text = "?" if math.isnan(value) else f"{value:,.7g}"
        self.plot.text(x, height + 0.02 * self.top, text, ha="center")


class BudgetsView(View[Budgets]):
    height = 150

    def background(self, result: Budgets) -> None:
        self.panels = []
        for i, goal in enumerate(result):
            panel = self.panel((55 + 290 * i, 32, 225, 70), xlabel=goal.unit)
            bound = "at least" if goal.at_least else "at most"
            panel.set_title(f"{goal.name}: {bound} {goal.limit:g}", pad=6)
            panel.set(xlim=(0, 1.5 * goal.plain), ylim=(1.6, -0.6))
            panel.set_yticks([0, 1], ["plain", "yours"])
            if goal.at_least:
                panel.set(xlim=(0, 125), xticks=range(0, 101, 25))
            self.panels.append(panel)

    def foreground(self, result: Budgets) -> None:
        for panel, goal in zip(self.panels, result, strict=True):
            bars = (
                (goal.plain, style.DROPPED),
                (goal.yours, style.KEPT if goal.met else style.WRONG),
            )
            for row, (value, colour) in enumerate(bars):
                length = min(value, 0.82 * panel.get_xlim()[1])
                panel.barh(row, length, 0.7, color=colour)
                panel.text(max(length, goal.limit), row, f" {value:.3g}", va="center")
            panel.axvline(goal.limit, **style.DASHED)


def draw(picture: Grids | Bars | Budgets) -> bytes:
    """Returns the picture as a PNG."""
    if isinstance(picture, Grids):
        return GridsView(picture).render(picture)
    if isinstance(picture, Bars):
        return BarsView().render(picture)
    return BudgetsView().render(picture)
