"""Each method's time and memory against the batch size."""

from typing import Any

from matplotlib.ticker import NullLocator

from sparsegrad_lab.labs._shared.style import DENSE, PINK, RECOMPUTED, STORED, WRONG
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.per_sample_cost.experiment import BATCH_SIZES, CostResult
from sparsegrad_lab.labs.per_sample_cost.recipe import METHODS


class CostView(View[CostResult]):
    height = 370
    looks = ((DENSE, "o"), (WRONG, "v"), (PINK, "s"), (STORED, "^"), (RECOMPUTED, "D"))

    def background(self, result: CostResult) -> None:
        self.panels = []
        for left, title, unit in (
            (70, "Best time on this machine", "ms"),
            (525, "Peak memory", "MiB"),
        ):
            axes = self.axes(left, 50, 355, 235, xscale="log", yscale="log", xlabel="batch size")
            axes.set(xlim=(3.3, 155), ylim=(0.1, 1000), ylabel=unit)
            axes.set_title(title, pad=22)
            axes.set_xticks(BATCH_SIZES, list(map(str, BATCH_SIZES)))
            axes.set_yticks([0.1, 1, 10, 100, 1000], ["0.1", "1", "10", "100", "1000"])
            axes.xaxis.set_minor_locator(NullLocator())
            self.panels.append(axes)
        handles = [axes.plot([], [], color=colour, marker=mark)[0] for colour, mark in self.looks]
        self.figure.legend(handles, METHODS, ncols=5, loc="lower center")

    def foreground(self, result: CostResult) -> None:
        sizes = BATCH_SIZES[: len(result.seconds)]
        rows: Any
        for axes, rows, unit in zip(
            self.panels, (result.seconds, result.peak_bytes), (1e-3, 2**20), strict=True
        ):
            caption(axes, result.model)
            for method, (colour, mark) in zip(METHODS, self.looks, strict=True):
                axes.plot(sizes, [row[method] / unit for row in rows], color=colour, marker=mark)
            if not sizes:
                axes.text(0.5, 0.5, "Press Run", ha="center", transform=axes.transAxes)
