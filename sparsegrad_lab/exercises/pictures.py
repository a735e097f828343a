"""These pictures show a learner's answer beside the right one.

An exercise describes its picture as `Grids`, `Bars` or `Budgets`. Each of the three has a view.
A check's output cannot ask the kernel for another layout, so all are drawn for a narrow window.
"""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_hex

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Panel
from sparsegrad_lab.labs._shared.view import NARROW, Screen, View

MOST_ROWS, MOST_COLUMNS, MOST_BARS, ROW_PIXELS = 8, 10, 10, 28
SCREEN = Screen(NARROW, density=2)
RIGHT_EDGE = {"edge": style.DROPPED}
WRONG_EDGE = {"edge": style.WRONG, "linewidth": 2.5, "zorder": 2}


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
    """Draws the two arrays side by side if they are narrow, and otherwise one above the other."""

    def __init__(self, result: Grids) -> None:
        drawn = (a for a in (result.yours, result.right) if a is not None and a.size)
        rows, columns = np.max([(1, 1), *(_as_grid(a * 1.0).shape for a in drawn)], 0)
        self.rows, self.columns = min(rows, MOST_ROWS), 5 if columns <= 5 else MOST_COLUMNS
        self.height = 30 + (28 + ROW_PIXELS * self.rows) * self.columns // 5
        super().__init__(SCREEN)

    def background(self, result: Grids) -> None:
        width, height = 53 * self.columns, ROW_PIXELS * self.rows
        second = (288, 50) if self.columns == 5 else (8, 78 + height)
        self.panels = [self.blank((*corner, width, height)) for corner in ((8, 50), second)]
        self.panels[0].caption(result.name[:1].upper() + result.name[1:], 22, weight="bold")
        sides = ("Yours", result.yours), ("Correct", result.right)
        for panel, (title, values) in zip(self.panels, sides, strict=True):
            shape = "" if values is None or not values.ndim else f", of shape {values.shape}"
            panel.caption(title + shape)

    def foreground(self, result: Grids) -> None:
        scale = _scale(result.right) or 1
        if result.right.size:
            self._draw(self.panels[1], result.right, np.array(True), scale)
        if result.yours is not None and result.yours.size:
            self._draw(self.panels[0], result.yours, agree(result.yours, result.right), scale)
        else:
            self.panels[0].box((0, 0, 1, 1), style.PALE)
            self.panels[0].centred(0.5, 0.5, "nothing to draw yet")

    def _draw(self, panel: Panel, values: np.ndarray, same: np.ndarray, scale: float) -> None:
        grid, good = (_as_grid(np.broadcast_to(a, values.shape) * 1.0) for a in (values, same))
        # A large result shows only the part around its first wrong entry.
        row, column = next(iter(np.argwhere(good == 0)), (0, 0))
        top, left = row - row % MOST_ROWS, column - column % MOST_COLUMNS
        grid, good = (a[top : top + MOST_ROWS, left : left + MOST_COLUMNS] for a in (grid, good))
        panel.set(xlim=(-0.03, self.columns + 0.03), ylim=(self.rows + 0.04, -0.04))
        signed = style.shades(style.STORED, "white", style.SKY)
        for (row, column), value in np.ndenumerate(grid):
            if not np.isnan(good[row, column]):
                fill = signed(0.5 + 0.4 * np.clip(np.nan_to_num(value / scale), -1, 1))
                edge = RIGHT_EDGE if good[row, column] else WRONG_EDGE
                panel.box((column, row, 1, 1), to_hex(fill), **edge)
                value = 0 if abs(value) < 1e-6 * scale else value
                text = f"{value:.{3 if 0.1 <= abs(value) < 1000 else 2}g}"
                panel.centred(column + 0.5, row + 0.54, text, size=9)


class BarsView(View[Bars]):
    def __init__(self, result: Bars) -> None:
        self.height = 36 + 38 * len(result.labels)
        super().__init__(SCREEN)

    def background(self, result: Bars) -> None:
        self.most, left = 1.25 * max(result.right), 24 + 8 * max(map(len, result.labels))
        self.plot = self.blank((left, 30, 550 - left, self.height - 36), xlim=(0, 1.3 * self.most))
        self.plot.label_rows(result.labels)
        self.figure.text(0.015, 1 - 20 / self.height, result.arguments, weight="bold")
        self.key({"yours": style.KEPT, "yours, wrong": style.WRONG, "correct": style.DROPPED})

    def foreground(self, result: Bars) -> None:
        for i, (yours, right) in enumerate(zip(result.yours, result.right, strict=True)):
            self._draw_bar(i - 0.21, yours, style.KEPT if yours == right else style.WRONG)
            self._draw_bar(i + 0.21, right, style.DROPPED)

    def _draw_bar(self, y: float, value: float, colour: str) -> None:
        length = 0 if math.isnan(value) else float(np.clip(value, 0, self.most))
        self.plot.box((0, y - 0.19, length, 0.38), colour)
        text = "?" if math.isnan(value) else f"{value:,.9g}"
        self.plot.label(length + 0.02 * self.most, y, text, va="center", size=9)


class BudgetsView(View[Budgets]):
    height = 290

    def background(self, result: Budgets) -> None:
        self.panels = []
        for i, goal in enumerate(result):
            panel = self.panel((55, 26 + 95 * i, 485, 42), xlim=(0, 1.5 * goal.plain))
            bound = "at least" if goal.at_least else "at most"
            panel.set_title(f"{goal.name}: {bound} {goal.limit:g} {goal.unit}", pad=6)
            panel.label_rows(["plain", "yours"])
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
        return BarsView(picture).render(picture)
    return BudgetsView(SCREEN).render(picture)
