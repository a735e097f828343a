"""The picture shows each method's time and memory against the batch size."""

from collections.abc import Iterator

from sparsegrad_lab._internal.units import MIB
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Region, columns
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.per_sample_cost.experiment import BATCH_SIZES, CostResult
from sparsegrad_lab.labs.per_sample_cost.recipe import METHODS

COLOURS = style.DENSE, style.WRONG, style.PINK, style.STORED, style.RECOMPUTED
LOOKS: dict[str, style.Look] = {
    method: {"color": colour, "marker": marker}
    for method, colour, marker in zip(METHODS, COLOURS, "ovs^D", strict=True)
}


class CostView(View[CostResult]):
    height = 370
    about = "The time and the memory of five ways to gradients, against the batch size."
    hint = "Point at a batch size for every method's figures."

    def background(self, result: CostResult) -> None:
        self.time = self.panel((70, 50, 355, 235), (66, 50, 205, 220))
        self.time.set(title="Best time on this machine", ylabel="ms (log scale)")
        self.memory = self.panel((525, 50, 355, 235), (345, 50, 205, 220))
        self.memory.set(title="Peak memory", ylabel="MiB (log scale)")
        for panel in (self.time, self.memory):
            panel.set(xlim=(3.3, 155), xlabel="batch size", ylim=(0.1, 1000), yscale="log")
            panel.log_axis("x", {size: str(size) for size in BATCH_SIZES})
            panel.set_yticks([0.1, 1, 10, 100, 1000], ["0.1", "1", "10", "100", "1000"])
        self.key(LOOKS, ncols=3 if self.narrow else 5, loc="lower center")

    def foreground(self, result: CostResult) -> None:
        sizes = BATCH_SIZES[: len(result.seconds)]
        for method, look in LOOKS.items():
            self.time.plot(sizes, [1e3 * row[method] for row in result.seconds], **look)
            self.memory.plot(sizes, [row[method] / MIB for row in result.peak_bytes], **look)
        for panel in (self.time, self.memory):
            panel.caption(result.model)
            if not sizes:
                panel.remark("Press Run")

    def regions(self, result: CostResult) -> Iterator[Region]:
        texts = []
        for size, times, peaks in zip(BATCH_SIZES, result.seconds, result.peak_bytes, strict=False):
            table = (f"\n{m}\t{1e3 * times[m]:.2f} ms\t{peaks[m] / MIB:.1f} MiB" for m in METHODS)
            texts.append(f"batch {size}{''.join(table)}")
        yield columns("time", self.time, BATCH_SIZES, texts)
        yield columns("memory", self.memory, BATCH_SIZES, texts)
