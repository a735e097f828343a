"""The picture shows a step's memory over time, stacked by kind, and the parts of one moment."""

from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.markers import CARETDOWN

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Region, strips
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.memory.experiment import PHASES, MemoryResult, Timeline
from sparsegrad_lab.meters.memory import KINDS

COLOURS = [style.KIND_COLOURS[kind] for kind in KINDS]
PHASE_EDGES = (0, 0.33, 0.82, 1)  # each phase keeps its part of the axis, whatever the model
MOST_MOMENTS, TIP_ROWS, TABLE_ROWS = 520, 5, 8


def _positions(timeline: Timeline) -> np.ndarray:
    """Returns where each allocation and each release lies on the time axis."""
    return np.interp(timeline.progress, range(len(PHASE_EDGES)), PHASE_EDGES)


class MemoryView(View[MemoryResult]):
    height, narrow_height = 400, 490
    about = "The memory of a training step over time, stacked by kind, and one moment's parts."
    hint = "Point at any moment to see its largest tensors, and click to choose it for the table."

    def layout(self, result: MemoryResult) -> Hashable:
        return result.axis_bytes

    def background(self, result: MemoryResult) -> None:
        self.unit_name, self.unit = bytes_unit(result.axis_bytes)
        top = result.axis_bytes / self.unit
        left = 67 if top > 850 else 58  # ticks of four digits need more room
        self.time = self.panel((left + 7, 50, 578 - left, 295), (left, 50, 548 - left, 210))
        self.time.set(title="One training step", xlabel="time, counted in tensors made and freed")
        self.time.set(ylim=(0, 1.17 * top), ylabel=f"memory in use ({self.unit_name})")
        self.time.label_spans(PHASE_EDGES, PHASES)
        self.time.tick_params("x", labelsize=10)
        self.time.axvspan(*PHASE_EDGES[1:3], color=style.PALE, linewidth=0)

        self.parts = self.panel((735, 50, 150, 295), (150, 335, 390, 108), xlabel=self.unit_name)
        self.parts.set(xlim=(0, 1.25 * top), ylim=(-0.6, len(KINDS) - 0.4))
        self.parts.set_yticks(range(len(KINDS)), KINDS)
        self.parts.tick_params("y", length=0, pad=18)
        for row, colour in enumerate(COLOURS):  # the bars' labels are the legend too
            self.parts.beside_row(row, -0.03 if self.narrow else -0.08, "s", 9, colour)

    def foreground(self, result: MemoryResult) -> None:
        timeline, plain, panel = result.timeline, result.plain, self.time
        positions, totals = _positions(timeline), timeline.total / self.unit
        panel.stack(np.append(positions, 1), timeline.by_kind / self.unit, COLOURS)
        saved = f"{self._size(timeline.saved_bytes)} stored"
        if result.settings.segments > 1:
            panel.step(_positions(plain), plain.total / self.unit, where="post", **style.THIN)
            panel.caption(
                f"{saved}, {result.extra_flops:.0%} more FLOPs. Thin line: no checkpoints"
            )
        else:
            panel.caption(f"{saved} for backward")
        if result.can_zoom and plain.total.max() < 0.1 * result.axis_bytes:
            panel.remark('To enlarge this, tick "zoom to fit"')

        x, peak = positions[timeline.peak], totals[timeline.peak]
        where = f" in {style.shorten(timeline.peak_layer, 20)}" if timeline.peak_layer else ""
        panel.mark(x, peak, CARETDOWN, 8)
        panel.annotate(
            f"peak {peak:.1f} {self.unit_name}{where}",
            (x, peak),
            (0, 12),
            textcoords="offset points",
            ha="right" if x > 0.78 else "left" if x < 0.2 else "center",
            weight="bold",
            bbox={"facecolor": style.PAPER, "edgecolor": "none", "alpha": 0.85, "pad": 1.5},
        )

        x, height = positions[result.pinned], totals[result.pinned]
        panel.plot([x, x], [0, height], color=style.DENSE, linewidth=1.5, clip_on=False)
        panel.mark(x, 0, "o", 5)
        at_peak = result.pinned == timeline.peak
        self.parts.caption(
            "At the peak" if at_peak else "At the vertical line", weight="bold", size=10
        )
        for row, size in enumerate(timeline.by_kind[:, result.pinned] / self.unit):
            self.parts.box((0, row - 0.35, size, 0.7), COLOURS[row])
            self.parts.text(size, row, f" {size:.1f}", va="center")

    def _size(self, size_bytes: int) -> str:
        """Returns a size in the unit of the axes."""
        return f"{size_bytes / self.unit:.1f} {self.unit_name}"

    def _heading(self, timeline: Timeline, moment: int) -> str:
        event = timeline.memory.timeline[moment]
        return f"{self._size(event.live_bytes)} in use, during {event.phase}"

    def notes(self, result: MemoryResult) -> str:
        live = result.timeline.memory.live(result.pinned)
        heading = self._heading(result.timeline, result.pinned)
        table = live[:TABLE_ROWS]._repr_html_()
        return f"<b>{heading}. The largest of {len(live)} tensors:</b>{table}"

    def regions(self, result: MemoryResult) -> Iterator[Region]:
        timeline = result.timeline
        x = _positions(timeline)[timeline.moments]
        # Where several moments share a pixel, the fullest stands for them.
        fullest = np.argsort(-timeline.total[timeline.moments], kind="stable")
        shown = fullest[np.unique((x[fullest] * MOST_MOMENTS).astype(int), return_index=True)[1]]
        texts = []
        for moment in timeline.moments[shown].tolist():
            live = timeline.memory.live(moment)[:TIP_ROWS]
            rows = (  # the kind stands in for the op of a tensor that is older than the step
                "\t".join([*looks, layer, op or f"({kind})", waiting])
                for *looks, kind, layer, op, waiting in (live.COLUMNS, *live.rows())
            )
            texts.append("\n".join([self._heading(timeline, moment), *rows]))
        edges = np.append(x[shown] - 0.5 / MOST_MOMENTS, 1)
        offsets = timeline.offsets[shown].tolist()
        yield strips("moments", self.time, edges, texts, lambda i: {"moment": offsets[i]})
