"""A tiled weight matrix with each tile's gradient error, beside measured memory."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PALE, STORED, WRONG, YELLOW
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.grid.experiment import GridResult
from sparsegrad_lab.labs.grid.recipe import (
    BATCH_SIZE,
    FEATURES,
    HIDDEN,
    INPUTS,
    MIB,
    OUTPUTS,
    SCALE,
    MemoryBar,
)

X_ROW, DX_ROW, Y_COLUMN = -1.5, OUTPUTS + 0.5, INPUTS + 0.5


class GridView(View[GridResult]):
    height = 450

    def layout(self, result: GridResult) -> Hashable:
        return result.linear_bars[0], result.mlp_bars[0]

    def background(self, result: GridResult) -> None:
        self.grid = self.axes(15, 50, 496, 360, xlim=(-1.8, INPUTS + 3), ylim=(DX_ROW + 1.2, -1.7))
        self.grid.set_title("Gradient error of each tile, against plain autograd", pad=22)
        self.grid.set_axis_off()
        for row, label in ((X_ROW + 0.5, "x"), (OUTPUTS / 2, "dW"), (DX_ROW + 0.5, "dx")):
            self.grid.text(-0.4, row, label, ha="right", va="center", weight="bold")
        self.grid.text(Y_COLUMN + 1.3, OUTPUTS / 2, "y", va="center", weight="bold")
        meanings = {
            "right": KEPT,
            "wrong": WRONG,
            "no gradient": DROPPED,
            "this tile's slices": YELLOW,
        }
        handles = [Patch(color=colour, label=label) for label, colour in meanings.items()]
        self.grid.legend(handles=handles, ncols=4, loc=(0.1, -0.08))

        sizes = f"{SCALE * INPUTS} → {SCALE * OUTPUTS}"
        self.linear = self._bar_axes(50, f"One linear layer, {sizes}", result.linear_bars, 3.2)
        sizes = f"{FEATURES} → {HIDDEN} → {FEATURES}"
        self.mlp = self._bar_axes(240, f"MLP, {sizes}", result.mlp_bars, 1.25)
        self.mlp.set_xlabel(f"MiB, at batch {BATCH_SIZE}")
        handles = [
            Patch(color=STORED, label="saved for backward"),
            Patch(color=DENSE, label="peak"),
        ]
        self.figure.legend(handles=handles, ncols=2, loc="upper right")

    def _bar_axes(self, top: int, title: str, bars: tuple[MemoryBar, ...], room: float) -> Axes:
        limits = {"xlim": (0, room * bars[0].peak_bytes / MIB), "ylim": (len(bars) - 0.5, -0.5)}
        axes = self.axes(650, top + 10, 235, 50 * len(bars), title=title, xlabel="MiB", **limits)
        axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
        return axes

    def foreground(self, result: GridResult) -> None:
        caption(self.grid, result.verdict[0].upper() + result.verdict[1:])
        lefts, tops = np.cumsum([0, *result.in_lengths]), np.cumsum([0, *result.out_lengths])
        lit_in, lit_out = divmod(result.settings.tile, len(result.out_lengths))
        for i, width in enumerate(result.in_lengths):
            self._slice(lefts[i], X_ROW, width, 1, f"{lefts[i]}:{lefts[i + 1]}", i == lit_in)
            self._error(lefts[i], DX_ROW, width, 1, result.input_errors[i])
            for o, height in enumerate(result.out_lengths):
                self._error(lefts[i], tops[o], width, height, result.tile_errors[i, o])
        for o, height in enumerate(result.out_lengths):
            self._slice(Y_COLUMN, tops[o], 1, height, f"{tops[o]}:{tops[o + 1]}", o == lit_out)
        size = result.in_lengths[lit_in], result.out_lengths[lit_out]
        for colour, width in ((DENSE, 5), (YELLOW, 3)):
            outline = Rectangle(
                (lefts[lit_in], tops[lit_out]), *size, fill=False, color=colour, linewidth=width
            )
            self.grid.add_artist(outline)

        for axes, bars in ((self.linear, result.linear_bars), (self.mlp, result.mlp_bars)):
            for row, bar in enumerate(bars):
                sizes = [bar.saved_bytes / MIB, bar.peak_bytes / MIB]
                axes.barh([row - 0.19, row + 0.19], sizes, 0.36, color=[STORED, DENSE])
                for offset, value in zip((-0.17, 0.21), sizes, strict=True):
                    axes.text(value, row + offset, f" {value:.1f}", va="center", size=9)

    def _slice(
        self, left: float, top: float, width: int, height: int, text: str, lit: bool
    ) -> None:
        self._box((left, top, width, height), YELLOW if lit else PALE, text, size=8.5)

    def _error(self, left: float, top: float, width: int, height: int, error: float) -> None:
        box = left, top, width, height
        if np.isnan(error):
            self._box(box, DROPPED, "None")
        else:
            self._box(
                box, KEPT if error < 1e-9 else WRONG, f"{error:.0%}", color="white", weight="bold"
            )

    def _box(self, box: tuple[float, float, int, int], fill: str, text: str, **font: Any) -> None:
        left, top, width, height = box
        self.grid.add_artist(
            Rectangle((left, top), width, height, facecolor=fill, edgecolor="white", linewidth=2)
        )
        self.grid.text(left + width / 2, top + height / 2, text, ha="center", va="center", **font)
