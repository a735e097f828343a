"""A layout with one row's lookup table, beside measured speed against density."""

from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from sparsegrad_lab.labs._shared.charts import SLOWEST, speed_axes
from sparsegrad_lab.labs._shared.regions import Region, columns
from sparsegrad_lab.labs._shared.results import break_even
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PALE, PINK, STORED, WRONG
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.blocks.experiment import DENSITIES, BlocksResult
from sparsegrad_lab.labs.blocks.recipe import BATCH_SIZE, RIVALS, WIDTH

COLOURS = dict(zip(RIVALS, (KEPT, PINK, DROPPED), strict=True))
MOST_LINES = 14


class BlocksView(View[BlocksResult]):
    height, narrow_height = 440, 675
    about = "A block-sparse layout, one row's lookup table, and speed against density."
    hint = "Click a block to switch it on or off, and point at the timings for their figures."

    def layout(self, result: BlocksResult) -> Hashable:
        return result.block_size

    def background(self, result: BlocksResult) -> None:
        side = WIDTH // result.block_size
        self.grid = self.axes((62, 52, 256, 256), xlim=(0, side), ylim=(side, 0))
        self.grid.set(xlabel="input block", ylabel="output block")
        self.grid.set_title(f"A {WIDTH} × {WIDTH} weight", pad=22)
        ticks = np.linspace(0, side, 5)
        self.grid.set(xticks=ticks, yticks=ticks)
        self.table = self.axes((334, 52, 184, 290), (345, 52, 200, 290), ylim=(MOST_LINES + 1, 0))
        self.table.set_title("One row's lookup table", pad=22)
        self.table.set_axis_off()
        self.plot = self.axes((598, 52, 280, 256), (66, 467, 285, 160), xscale="log", yscale="log")
        limit, _ = speed_axes(self.plot, "density")
        self.plot.set(xlabel="density", ylabel="speed against dense")
        self.plot.set_title("A step of this pattern, timed here", pad=22)
        lines = [Line2D([], [], color=c, marker="o", label=name) for name, c in COLOURS.items()]
        self.plot.legend(handles=[*lines, limit], loc=(1.04, 0.3) if self.narrow else (0, -0.5))

    def foreground(self, result: BlocksResult) -> None:
        layout, b, row = result.blocks.layout, result.block_size, result.row
        cells = layout.astype(int)
        cells[row] *= 2
        colours, side = ListedColormap([PALE, KEPT, STORED]), len(layout)
        self.grid.imshow(
            cells, colours, vmin=0, vmax=2, extent=(0, side, side, 0), interpolation="none"
        )
        self.grid.add_artist(
            Rectangle((0, row), side, 1, fill=False, edgecolor=STORED, clip_on=False)
        )
        if result.switched:
            rows, across = np.transpose(result.switched) + 0.5
            self.grid.plot(across, rows, "x", color=WRONG, markersize=4)
        caption(self.grid, f"{len(result.blocks):,} of {layout.size:,} blocks of {b} × {b}")
        ours, dense = (4 * count / 1024 for count in (len(result.blocks) * b * b, WIDTH**2))
        notes = f"Weights: {ours:,.0f} KiB, against {dense:,.0f} dense.\n"
        notes += f"Reused over time, {result.mixing}."
        self.grid.text(
            -0.12, -0.22, notes, va="top", transform=self.grid.transAxes, linespacing=1.6
        )

        entries = result.entries
        caption(self.table, f"y[{row * b}:{(row + 1) * b}] is the sum of")
        lines = [f"W[{block}] @ x[{c * b}:{(c + 1) * b}]" for block, c in entries[:MOST_LINES]]
        if len(entries) > MOST_LINES:
            lines[-1] = f"and {len(entries) - MOST_LINES + 1} more"
        text = "\n".join(lines) or "nothing: only\nthe bias is left"
        self.table.text(0, 0.2, text, va="top", family="monospace", size=9, linespacing=1.4)
        self._draw_speeds(result)

    def _draw_speeds(self, result: BlocksResult) -> None:
        axes, densities = self.plot, DENSITIES[: len(result.speeds)]
        axes.axvline(result.blocks.layout.mean(), color=DENSE, linewidth=0.8)
        note = f"batch {BATCH_SIZE}"
        for name, colour in reversed(COLOURS.items()):
            speeds = [point[name] for point in result.speeds]
            axes.plot(
                densities, np.clip(speeds, 1.1 * SLOWEST, None), "o-", color=colour, markersize=4
            )
            if name == RIVALS[0] and (even := break_even(densities, speeds)):
                note += f"; blocks break even at {even:.0%}"
        caption(axes, note)
        if not result.speeds:
            axes.text(
                0.78, 0.25, "Press Run", ha="center", backgroundcolor=PALE, transform=axes.transAxes
            )

    def regions(self, result: BlocksResult) -> Iterator[Region]:
        layout, b = result.blocks.layout, result.block_size
        side = len(layout)
        slices = [f"{i * b}:{(i + 1) * b}" for i in range(side)]
        fields = (
            (np.arange(side), slices),
            (np.arange(side)[:, None], slices),
            (layout, ("missing. Click to add it", "present. Click to remove it")),
        )
        yield Region(
            "blocks",
            self.grid,
            range(side + 1),
            range(side + 1),
            "x[{0}] to y[{1}]\nThis block is {2}",
            fields,
            click=lambda i: {"row": i // side, "column": i % side},
        )
        texts = [
            f"at {density:.0%}, against dense"
            + "".join(f"\n{k}\t{x:.2f}×" for k, x in speeds.items())
            for density, speeds in zip(DENSITIES, result.speeds, strict=False)
        ]
        yield columns("speeds", self.plot, DENSITIES, texts)
