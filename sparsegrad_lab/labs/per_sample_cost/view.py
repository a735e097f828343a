"""Each method's time and memory against the batch size."""

from collections.abc import Iterator
from typing import Any

from matplotlib.ticker import NullLocator

from sparsegrad_lab.labs._shared.regions import Region, columns
from sparsegrad_lab.labs._shared.style import DENSE, PINK, RECOMPUTED, STORED, WRONG
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.per_sample_cost.experiment import BATCH_SIZES, CostResult
from sparsegrad_lab.labs.per_sample_cost.recipe import METHODS


class CostView(View[CostResult]):
    height = 370
    about = "The time and the memory of five ways to gradients, against the batch size."
    hint = "Point at a batch size for every method's figures."
    looks = ((DENSE, "o"), (WRONG, "v"), (PINK, "s"), (STORED, "^"), (RECOMPUTED, "D"))

    def background(self, result: CostResult) -> None:
        self.panels = []
        for wide, narrow, title, unit in (
            (70, 66, "Best time on this machine", "ms"),
            (525, 345, "Peak memory", "MiB"),
        ):
            axes = self.axes((wide, 50, 355, 235), (narrow, 50, 205, 220), xlabel="batch size")
            axes.set(xscale="log", yscale="log", xlim=(3.3, 155), ylim=(0.1, 1000), ylabel=unit)
            axes.set_title(title, pad=22)
            axes.set_xticks(BATCH_SIZES, list(map(str, BATCH_SIZES)))
            axes.set_yticks([0.1, 1, 10, 100, 1000], ["0.1", "1", "10", "100", "1000"])
            axes.xaxis.set_minor_locator(NullLocator())
            self.panels.append(axes)
        handles = [axes.plot([], [], color=colour, marker=mark)[0] for colour, mark in self.looks]
        self.figure.legend(handles, METHODS, ncols=3 if self.narrow else 5, loc="lower center")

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

    def regions(self, result: CostResult) -> Iterator[Region]:
        texts = [
            f"batch {size}"
            + "".join(
                f"\n{m}\t{1e3 * times[m]:.2f} ms\t{peaks[m] / 2**20:.1f} MiB" for m in METHODS
            )
            for size, times, peaks in zip(
                BATCH_SIZES, result.seconds, result.peak_bytes, strict=False
            )
        ]
        for name, axes in zip(("time", "memory"), self.panels, strict=True):
            yield columns(name, axes, BATCH_SIZES, texts)
