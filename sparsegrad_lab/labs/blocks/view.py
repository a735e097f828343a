"""The picture shows a layout with one row's lookup table, beside speed against density."""

from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.colors import ListedColormap

from sparsegrad_lab._internal.units import KIB
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.charts import LIMIT_LINE, SLOWEST, speed_axes
from sparsegrad_lab.labs._shared.regions import Choice, Region, columns
from sparsegrad_lab.labs._shared.results import break_even
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.blocks.experiment import DENSITIES, BlocksResult
from sparsegrad_lab.labs.blocks.recipe import BATCH_SIZE, RIVALS, WIDTH

COLOURS = dict(zip(RIVALS, (style.KEPT, style.PINK, style.DROPPED), strict=True))
MOST_LINES = 14


class BlocksView(View[BlocksResult]):
    height, narrow_height = 440, 675
    about = "A block-sparse layout, one row's lookup table, and speed against density."
    hint = "Click a block to switch it on or off, and point at the timings for their figures."

    def layout(self, result: BlocksResult) -> Hashable:
        return result.block_size

    def background(self, result: BlocksResult) -> None:
        side = WIDTH // result.block_size
        self.grid = self.panel((62, 52, 256, 256), title=f"A {WIDTH} × {WIDTH} weight")
        self.grid.set(xlim=(0, side), xticks=np.linspace(0, side, 5), xlabel="input block")
        self.grid.set(ylim=(side, 0), yticks=np.linspace(0, side, 5), ylabel="output block")
        self.table = self.blank((334, 52, 184, 290), (345, 52, 200, 290))
        self.table.set(title="One row's lookup table", ylim=(MOST_LINES + 1, 0))
        self.plot = self.panel((598, 52, 280, 256), (66, 467, 285, 160), xlabel="density")
        self.plot.set(title="Speed of forward and backward", ylabel="speed, as a multiple of dense")
        speed_axes(self.plot)
        key = {name: {"color": colour, "marker": "o"} for name, colour in COLOURS.items()}
        key["ideal: 1 / density"] = LIMIT_LINE
        self.plot.key(key, ncols=1, loc=(1.04, 0.3) if self.narrow else (0, -0.5))

    def foreground(self, result: BlocksResult) -> None:
        layout, b, row = result.blocks.layout, result.block_size, result.row
        cells = layout.astype(int)
        cells[row] *= 2
        colours = ListedColormap([style.PALE, style.KEPT, style.STORED])
        self.grid.image(cells, colours, (0, 2))
        self.grid.outline((0, row, len(layout), 1), style.STORED)
        if result.switched:
            y, x = np.transpose(result.switched) + 0.5
            self.grid.plot(x, y, "x", color=style.WRONG, markersize=4)
        self.grid.caption(f"{len(result.blocks):,} of {layout.size:,} blocks of {b} × {b}")
        ours, dense = (4 * count / KIB for count in (len(result.blocks) * b * b, WIDTH**2))
        notes = f"Weights: {ours:,.0f} KiB, against {dense:,.0f} dense.\n"
        notes += f"Applied repeatedly, {result.mixing}."
        self.grid.remark(notes, -0.12, -0.22, ha="left", va="top", linespacing=1.6)

        self.table.caption(f"y[{row * b}:{(row + 1) * b}] is the sum of")
        lines = [f"x[{c * b}:{(c + 1) * b}] @ W[{block}].T" for block, c in result.entries]
        if len(lines) > MOST_LINES:
            lines[MOST_LINES - 1 :] = [f"and {len(lines) - MOST_LINES + 1} more"]
        text = "\n".join(lines) or "nothing: only\nthe bias is left"
        self.table.text(0, 0.2, text, va="top", family="monospace", size=9, linespacing=1.4)
        self._draw_speeds(result)

    def _draw_speeds(self, result: BlocksResult) -> None:
        densities = DENSITIES[: len(result.speeds)]
        speeds = {name: [point[name] for point in result.speeds] for name in RIVALS}
        self.plot.axvline(result.blocks.layout.mean(), **style.THIN)
        for name in reversed(RIVALS):
            visible = np.clip(speeds[name], 1.1 * SLOWEST, None)
            self.plot.plot(densities, visible, "o-", color=COLOURS[name], markersize=4)
        even = break_even(densities, speeds[RIVALS[0]])
        verdict = f"; blocks beat dense below {even:.0%}" if even else ""
        self.plot.caption(f"batch {BATCH_SIZE}{verdict}", size=9)
        if not result.speeds:
            self.plot.remark("Press Run", 0.78, 0.25, backgroundcolor=style.PALE)

    def regions(self, result: BlocksResult) -> Iterator[Region]:
        layout, b, side = result.blocks.layout, result.block_size, len(result.blocks.layout)

        def switch(place: int) -> Choice:
            return {"row": place // side, "column": place % side}

        slices = [f"{i * b}:{(i + 1) * b}" for i in range(side)]
        state = layout, ("missing. Click to add it", "present. Click to remove it")
        fields = (np.arange(side), slices), (np.arange(side)[:, None], slices), state
        edges, text = range(side + 1), "x[{0}] to y[{1}]\nThis block is {2}"
        yield Region("blocks", self.grid, edges, edges, text, fields, click=switch)
        texts = [
            f"at {density:.0%}, against dense"
            + "".join(f"\n{name}\t{speed:.2f}×" for name, speed in speeds.items())
            for density, speeds in zip(DENSITIES, result.speeds, strict=False)
        ]
        yield columns("speeds", self.plot, DENSITIES, texts)
