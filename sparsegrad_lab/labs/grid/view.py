"""A tiled weight matrix with each tile's gradient error, one tile's gradient, and memory."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from sparsegrad_lab.labs._shared.regions import Region, around
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    DROPPED,
    KEPT,
    ON_BRIGHT,
    PALE,
    PAPER,
    PINK,
    STORED,
    WRONG,
    YELLOW,
    shades,
)
from sparsegrad_lab.labs._shared.view import Box, View, caption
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


def _pair(result: GridResult) -> tuple[np.ndarray | None, np.ndarray]:
    return result.gradients[result.settings.tile], result.true_gradients[result.settings.tile]


def _verdict(error: Any) -> str:
    if np.isnan(error):
        return "no gradient"
    return "the gradient is right" if error < 1e-9 else f"the gradient is {error:.0%} off"


class GridView(View[GridResult]):
    height, narrow_height = 540, 740
    about = "A weight matrix in tiles with each gradient's error, and the memory that tiling takes."
    hint = "Click a tile to light its slices, and to see its gradient beside the true one."

    def layout(self, result: GridResult) -> Hashable:
        return result.linear_bars[0], result.mlp_bars[0]

    def background(self, result: GridResult) -> None:
        self.grid = self.axes((15, 50, 496, 300), (15, 50, 530, 270), xlim=(-1.4, INPUTS + 2.6))
        self.grid.set_ylim(DX_ROW + 1.2, -1.7)
        self.grid.set_title("Gradient error of each tile, against plain autograd", pad=22)
        self.grid.set_axis_off()
        for row, label in ((X_ROW + 0.5, "x"), (OUTPUTS / 2, "dW"), (DX_ROW + 0.5, "dx")):
            self.grid.text(-0.4, row, label, ha="right", va="center", weight="bold")
        self.grid.text(Y_COLUMN + 1.4, OUTPUTS / 2, "y", va="center", weight="bold")
        meanings = {
            "right": KEPT,
            "wrong": WRONG,
            "no gradient": DROPPED,
            "this tile's slices": YELLOW,
        }
        handles = [Patch(color=colour, label=label) for label, colour in meanings.items()]
        self.grid.legend(handles=handles, ncols=4, loc=(0.07, -0.09))
        bare = {"xticks": [], "yticks": [], "xlim": (0, 1), "ylim": (1, 0)}
        self.pair = [self.axes((x, 415, 195, 110), (x, 378, 210, 88), **bare) for x in (58, 290)]
        for axes in self.pair:
            axes.spines[:].set(visible=True, color=DROPPED, position=("outward", 1))

        sizes = f"{SCALE * INPUTS} → {SCALE * OUTPUTS}"
        box = (125, 500, 420, 64) if self.narrow else (650, 70, 235, 110)
        self.linear = self._bar_axes(box, f"One linear layer, {sizes}", result.linear_bars, 3.2)
        sizes = f"{FEATURES} → {HIDDEN} → {FEATURES}"
        box = (125, 615, 420, 96) if self.narrow else (650, 285, 235, 165)
        self.mlp = self._bar_axes(box, f"MLP, {sizes}", result.mlp_bars, 1.25)
        handles = [
            Patch(color=STORED, label="saved for backward"),
            Patch(color=DENSE, label="peak"),
        ]
        title = f"MiB, at batch {BATCH_SIZE}"
        if self.narrow:
            self.linear.legend(handles=handles, loc="center right", title=title, alignment="left")
        else:
            self.figure.legend(handles=handles, ncols=2, loc="upper right")
            self.linear.set_xlabel(title)
            self.mlp.set_xlabel(title)

    def _bar_axes(self, box: Box, title: str, bars: tuple[MemoryBar, ...], room: float) -> Axes:
        limits: Any = {
            "xlim": (0, room * bars[0].peak_bytes / MIB),
            "ylim": (len(bars) - 0.5, -0.5),
        }
        axes = self.axes(box, title=title, **limits)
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
        self._draw_pair(result)

        for axes, bars in ((self.linear, result.linear_bars), (self.mlp, result.mlp_bars)):
            for row, bar in enumerate(bars):
                sizes = [bar.saved_bytes / MIB, bar.peak_bytes / MIB]
                axes.barh([row - 0.22, row + 0.22], sizes, 0.4, color=[STORED, DENSE])
                for offset, value in zip((-0.2, 0.25), sizes, strict=True):
                    axes.text(value, row + offset, f" {value:.1f}", va="center", size=9)

    def _draw_pair(self, result: GridResult) -> None:
        """On one scale, so that a sum of many tiles' gradients looks as large as it is."""
        pair = _pair(result)
        largest = max(np.abs(each).max() for each in pair if each is not None)
        names = f"Tile {result.settings.tile}'s gradient", "The true one"
        for axes, values, name in zip(self.pair, pair, names, strict=True):
            caption(axes, name)
            if values is None:
                axes.text(0.5, 0.5, "None", ha="center", va="center")
                continue
            look: Any = {"extent": (0, 1, 1, 0), "aspect": "auto", "interpolation": "nearest"}
            axes.imshow(values, shades(PINK, PAPER, KEPT), vmin=-largest, vmax=largest, **look)
            if len(values) <= 4 and values.shape[1] <= 6:
                for index, value in np.ndenumerate(values):
                    y, x = (np.array(index) + 0.5) / values.shape
                    ink = PAPER if value > 0.6 * largest else DENSE
                    axes.text(x, y, str(round(value)), ha="center", va="center", size=9, color=ink)

    def regions(self, result: GridResult) -> Iterator[Region]:
        lefts, tops = np.cumsum([0, *result.in_lengths]), np.cumsum([0, *result.out_lengths])
        numbers = np.arange(result.tile_errors.size).reshape(result.tile_errors.shape).T
        texts = [
            f"tile {number}: x[{lefts[i]}:{lefts[i + 1]}] to y[{tops[o]}:{tops[o + 1]}]\n"
            + _verdict(result.tile_errors[i, o])
            for (o, i), number in np.ndenumerate(numbers)
        ]
        yield Region(
            "tiles", self.grid, lefts, tops, texts, click=lambda i: {"tile": int(numbers.flat[i])}
        )
        texts = [
            f"dx[{lefts[i]}:{lefts[i + 1]}]\n{_verdict(error)}"
            for i, error in enumerate(result.input_errors)
        ]
        yield Region("dx", self.grid, lefts, (DX_ROW, DX_ROW + 1), texts)
        ours, true = _pair(result)
        edges = [np.linspace(0, 1, size + 1) for size in true.shape[::-1]]
        fields = "None" if ours is None else ours, true
        for name, axes in zip(("gradient", "true gradient"), self.pair, strict=True):
            yield Region(name, axes, edges[0], edges[1], "this tile\t{0}\ntrue\t{1}", fields)
        for name, bars in (("linear", result.linear_bars), ("mlp", result.mlp_bars)):
            texts = [f"{x}\nsaved\t{a / MIB:.2f} MiB\npeak\t{b / MIB:.2f} MiB" for x, a, b in bars]
            axes = getattr(self, name)
            yield Region(name, axes, axes.get_xlim(), around(len(bars)), texts)

    def _slice(
        self, left: float, top: float, width: int, height: int, text: str, lit: bool
    ) -> None:
        fill, ink = (YELLOW, ON_BRIGHT) if lit else (PALE, DENSE)
        self._box((left, top, width, height), fill, text, size=9, color=ink)

    def _error(self, left: float, top: float, width: int, height: int, error: float) -> None:
        box = left, top, width, height
        if np.isnan(error):
            self._box(box, DROPPED, "None")
        else:
            self._box(
                box, KEPT if error < 1e-9 else WRONG, f"{error:.0%}", color=PAPER, weight="bold"
            )

    def _box(self, box: tuple[float, float, int, int], fill: str, text: str, **font: Any) -> None:
        left, top, width, height = box
        self.grid.add_artist(
            Rectangle((left, top), width, height, facecolor=fill, edgecolor=PAPER, linewidth=2)
        )
        self.grid.text(left + width / 2, top + height / 2, text, ha="center", va="center", **font)
