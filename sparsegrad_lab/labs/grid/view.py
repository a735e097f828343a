"""The picture shows each tile's gradient error, one tile's gradient, and the memory of tiling."""

from collections.abc import Hashable, Iterator

import numpy as np

from sparsegrad_lab._internal.units import MIB
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Box
from sparsegrad_lab.labs._shared.regions import Region, rows
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.grid.experiment import GridResult
from sparsegrad_lab.labs.grid.recipe import BATCH_SIZE, FEATURES, HIDDEN, INPUTS, OUTPUTS, SCALE

# The slices of x lie above the weight, those of dx below it, and those of y to its right.
X_ROW, DX_ROW, Y_COLUMN = -1.5, OUTPUTS + 0.5, INPUTS + 0.5
ERRORS = {"right": style.KEPT, "wrong": style.WRONG, "no gradient": style.DROPPED}
BARS = {"stored for backward": style.STORED, "peak": style.DENSE}


def _pair(result: GridResult) -> tuple[np.ndarray | None, np.ndarray]:
    """Returns the chosen tile's gradient, if it has one, and the true gradient."""
    return result.gradients[result.settings.tile], result.true_gradients[result.settings.tile]


def _edges(result: GridResult) -> tuple[np.ndarray, np.ndarray]:
    """Returns the edges of the tiles along the inputs, and along the outputs."""
    return np.cumsum([0, *result.in_lengths]), np.cumsum([0, *result.out_lengths])


def _verdict(error: float) -> str:
    if np.isnan(error):
        return "no gradient"
    return "the gradient is right" if error < 1e-9 else f"the gradient is {error:.0%} off"


class GridView(View[GridResult]):
    height, narrow_height = 540, 740
    about = "A weight matrix in tiles with each gradient's error, and the memory that tiling takes."
    hint = "Click a tile to highlight its slices, and to see its gradient beside the true one."

    def layout(self, result: GridResult) -> Hashable:
        return result.linear_bars[0], result.mlp_bars[0]

    def background(self, result: GridResult) -> None:
        self.grid = self.blank((15, 50, 496, 300), (15, 50, 530, 270))
        self.grid.set(xlim=(-2.8, INPUTS + 2.6), ylim=(DX_ROW + 1.2, -1.7))
        self.grid.set_title("How far each gradient is from the true one")
        names = {
            X_ROW + 0.5: "input x",
            OUTPUTS / 2: "gradient\nof W",
            DX_ROW + 0.5: "gradient\nof x",
        }
        for row, label in names.items():
            self.grid.text(-0.3, row, label, ha="right", va="center", weight="bold")
        self.grid.text(Y_COLUMN + 1.4, OUTPUTS / 2, "y", va="center", weight="bold")
        self.grid.key(ERRORS | {"this tile's slices": style.YELLOW}, loc=(0.1, -0.09))
        self.pair = [self.blank((x, 415, 195, 110), (x, 378, 210, 88)) for x in (58, 290)]
        for panel in self.pair:
            panel.set_ylim(1, 0)
            panel.frame()

        self.linear = self.panel((650, 70, 235, 110), (125, 500, 420, 64))
        self.linear.set_title(f"One linear layer, {SCALE * INPUTS} → {SCALE * OUTPUTS}", pad=6)
        self.mlp = self.panel((650, 285, 235, 165), (125, 615, 420, 96))
        self.mlp.set_title(f"MLP, {FEATURES} → {HIDDEN} → {FEATURES}", pad=6)
        unit = f"MiB, at batch {BATCH_SIZE}"
        charts = (self.linear, result.linear_bars, 3.2), (self.mlp, result.mlp_bars, 1.25)
        for panel, bars, room in charts:
            panel.set(xlim=(0, room * bars[0].peak_bytes / MIB), xlabel="" if self.narrow else unit)
            panel.label_rows([bar.label for bar in bars])
        if self.narrow:
            self.linear.key(BARS, ncols=1, loc="center right", title=unit, alignment="left")
        else:
            self.key(BARS)

    def foreground(self, result: GridResult) -> None:
        self.grid.caption(result.verdict[0].upper() + result.verdict[1:])
        lefts, tops = _edges(result)
        lit_in, lit_out = divmod(result.settings.tile, len(result.out_lengths))
        for i, width in enumerate(result.in_lengths):
            self._slice((lefts[i], X_ROW, width, 1), f"{lefts[i]}:{lefts[i + 1]}", i == lit_in)
            self._error((lefts[i], DX_ROW, width, 1), result.input_errors[i])
            for o, height in enumerate(result.out_lengths):
                self._error((lefts[i], tops[o], width, height), result.tile_errors[i, o])
        for o, height in enumerate(result.out_lengths):
            self._slice((Y_COLUMN, tops[o], 1, height), f"{tops[o]}:{tops[o + 1]}", o == lit_out)
        lit = lefts[lit_in], tops[lit_out], result.in_lengths[lit_in], result.out_lengths[lit_out]
        self.grid.outline(lit, linewidth=5)
        self.grid.outline(lit, style.YELLOW, linewidth=3)
        self._draw_pair(result)

        for panel, bars in ((self.linear, result.linear_bars), (self.mlp, result.mlp_bars)):
            for row, bar in enumerate(bars):
                sizes = [bar.saved_bytes / MIB, bar.peak_bytes / MIB]
                panel.barh([row - 0.22, row + 0.22], sizes, 0.4, color=list(BARS.values()))
                for offset, size in zip((-0.2, 0.25), sizes, strict=True):
                    panel.text(size, row + offset, f" {size:.1f}", va="center", size=9)

    def _slice(self, box: Box, text: str, lit: bool) -> None:
        fill, ink = (style.YELLOW, style.ON_BRIGHT) if lit else (style.PALE, style.DENSE)
        self._cell(box, fill, text, {"size": 9, "color": ink})

    def _error(self, box: Box, error: float) -> None:
        if np.isnan(error):
            self._cell(box, ERRORS["no gradient"], "None", {})
        else:
            fill = ERRORS["right" if error < 1e-9 else "wrong"]
            self._cell(box, fill, f"{error:.0%}", {"color": style.PAPER, "weight": "bold"})

    def _cell(self, box: Box, fill: str, text: str, font: style.Look) -> None:
        left, top, width, height = box
        self.grid.box(box, fill, edge=style.PAPER, linewidth=2)
        self.grid.centred(left + width / 2, top + height / 2, text, **font)

    def _draw_pair(self, result: GridResult) -> None:
        """Draws both on one scale, so that a sum of many gradients looks as large as it is."""
        pair, colours = _pair(result), style.shades(style.PINK, style.PAPER, style.KEPT)
        largest = max(np.abs(each).max() for each in pair if each is not None)
        names = f"Tile {result.settings.tile}'s gradient", "The true one"
        for panel, values, name in zip(self.pair, pair, names, strict=True):
            panel.caption(name)
            if values is None:
                panel.centred(0.5, 0.5, "None")
                continue
            panel.image(values, colours, (-largest, largest))
            if len(values) <= 4 and values.shape[1] <= 6:
                for index, value in np.ndenumerate(values):
                    y, x = (np.array(index) + 0.5) / values.shape
                    ink = style.PAPER if value > 0.6 * largest else style.DENSE
                    panel.centred(x, y, str(round(value)), size=9, color=ink)

    def regions(self, result: GridResult) -> Iterator[Region]:
        lefts, tops = _edges(result)
        numbers = np.arange(result.tile_errors.size).reshape(result.tile_errors.shape).T
        texts = [
            f"tile {number}: x[{lefts[i]}:{lefts[i + 1]}] to y[{tops[o]}:{tops[o + 1]}]\n"
            + _verdict(result.tile_errors.item(i, o))
            for (o, i), number in np.ndenumerate(numbers)
        ]
        tiles = numbers.ravel().tolist()
        yield Region("tiles", self.grid, lefts, tops, texts, click=lambda i: {"tile": tiles[i]})
        verdicts = map(_verdict, result.input_errors)
        texts = [
            f"the gradient of x[{lefts[i]}:{lefts[i + 1]}]\n{text}"
            for i, text in enumerate(verdicts)
        ]
        yield Region("dx", self.grid, lefts, (DX_ROW, DX_ROW + 1), texts)
        ours, true = _pair(result)
        y, x = (np.linspace(0, 1, size + 1) for size in true.shape)
        fields = "None" if ours is None else ours, true
        for name, panel in zip(("gradient", "true gradient"), self.pair, strict=True):
            yield Region(name, panel, x, y, "this tile\t{0}\ntrue\t{1}", fields)
        charts = ("linear", self.linear, result.linear_bars), ("mlp", self.mlp, result.mlp_bars)
        for name, panel, bars in charts:
            texts = [f"{n}\nstored\t{a / MIB:.2f} MiB\npeak\t{b / MIB:.2f} MiB" for n, a, b in bars]
            yield rows(name, panel, texts)
