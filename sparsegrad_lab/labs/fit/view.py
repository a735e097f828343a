"""The picture shows a step's memory by kind against a line for the RAM, and what would lower it."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.collections import PolyCollection

from sparsegrad_lab._internal.units import GIB
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Panel
from sparsegrad_lab.labs._shared.regions import Region, rows
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.fit.experiment import CHANGES, FitResult
from sparsegrad_lab.labs.fit.recipe import KINDS, PHASES, size_text

RAM: style.Look = {"color": style.WRONG, "linewidth": 1.6}
MEASURED: style.Look = {"color": style.DENSE, "marker": "D", "markeredgecolor": style.PAPER}
BEHIND: style.Look = {"facecolor": style.PAPER, "linewidth": 0, "pad": 0.3}  # for text on a line


def _bars(result: FitResult) -> tuple[list[list[int]], list[list[int]]]:
    """Returns the parts of each phase, and those of the peak after each change. Some have none."""
    phases = [result.peaks.parts.get(phase, []) if result.peaks else [] for phase in PHASES]
    after = map(result.after.get, result.changes)
    return phases, [max(peaks.parts.values(), key=sum) if peaks else [] for peaks in after]


def _text(name: str, parts: list[int]) -> str:
    sizes = {"total": sum(parts)} | dict(zip(KINDS, parts, strict=False))
    return name + "".join(f"\n{kind}\t{size_text(x)}" for kind, x in sizes.items() if x > 1024)


class FitView(View[FitResult]):
    height = 520
    about = "A step's memory by kind in each phase, and after each single change, beside the RAM."
    hint = "Point at a bar for its parts. Click a change to make it."

    def layout(self, result: FitResult) -> tuple[float, int, tuple[str, ...]]:
        """The axis stays as it is until a bar outgrows it, and then becomes three times as long."""
        most = result.peaks.total / result.ram if result.peaks else 1
        times = 3 ** math.ceil(math.log(max(most / 1.6, 1), 3))
        return 2 * times * result.ram / GIB, result.ram, (*result.changes,)

    def background(self, result: FitResult) -> None:
        limits = 0, self.layout(result)[0]
        self.phases = self.panel((150, 107, 730, 84), (140, 107, 400, 84), xlim=limits, xticks=[])
        self.phases.label_rows(PHASES)
        self.phases.set_title("The most memory in each phase of a step")
        self.changes = self.panel((150, 247, 730, 225), (140, 247, 400, 225), xlim=limits)
        self.changes.label_rows([*result.changes])
        self.changes.set(title="The peak after one change", xlabel="memory (GiB)")
        key = style.KIND_COLOURS | {"your RAM": RAM, "measured": MEASURED | {"linestyle": ""}}
        self.key(key, ncols=3 if self.narrow else 4, loc="upper center")

    def _draw_bars(self, panel: Panel, bars: list[list[int]]) -> None:
        boxes, colours, limit = [], [], panel.get_xlim()[1]
        for y, parts in enumerate(bars):
            edges = np.cumsum([0, *parts]) / GIB
            for kind, a, b in zip(KINDS, edges, edges[1:], strict=False):
                boxes.append([(a, y - 0.36), (b, y - 0.36), (b, y + 0.36), (a, y + 0.36)])
                colours.append(style.KIND_COLOURS[kind])
            if parts:
                end = min(edges[-1], 0.8 * limit) + 0.014 * limit
                panel.text(end, y, size_text(sum(parts)), va="center", bbox=BEHIND)
        panel.add_collection(PolyCollection(boxes, facecolors=colours), autolim=False)

    def foreground(self, result: FitResult) -> None:
        phases, changes = _bars(result)
        self._draw_bars(self.phases, phases)
        self._draw_bars(self.changes, changes)
        self.phases.caption(f"{result.title}. {result.verdict}")
        self.changes.caption(result.advice)
        for panel in self.phases, self.changes:
            panel.axvline(result.ram / GIB, **RAM)
        for y, label in enumerate(result.changes):
            if label == result.best:
                self.changes.axhspan(y - 0.5, y + 0.5, xmin=0.003, color=style.PALE, zorder=0)
            if label not in result.steps:
                text = "in use: click to undo" if label in CHANGES else "the batch is 1 already"
                text = text if result.has(result.changes[label]) else "your model fails with this"
                look: style.Look = {"va": "center", "color": style.MUTED, "bbox": BEHIND}
                self.changes.text(self.changes.get_xlim()[1] / 70, y, text, **look)
        for phase, parts in result.measured.parts.items() if result.measured else ():
            self.phases.plot(sum(parts) / GIB, PHASES.index(phase), zorder=4, **MEASURED)

    def regions(self, result: FitResult) -> Iterator[Region]:
        (phases, changes), choices = _bars(result), [*map(result.on_click, result.changes.values())]
        texts = [*map(_text, PHASES, phases)]
        for phase, parts in result.measured.parts.items() if result.measured else ():
            texts[PHASES.index(phase)] += f"\nmeasured total\t{size_text(sum(parts))}"
        yield rows("phases", self.phases, texts)
        texts = [*map(_text, result.changes, changes)]
        yield rows("changes", self.changes, texts, choices.__getitem__)
