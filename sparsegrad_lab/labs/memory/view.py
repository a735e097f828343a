"""A step's memory stacked by kind over time, and what one moment is made of."""

from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.axes import Axes

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.style import DENSE, KIND_COLOURS, PALE, PAPER, shorten
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.memory.experiment import PHASES, MemoryResult, Timeline
from sparsegrad_lab.meters.memory import KINDS

PHASE_EDGES = (0, 0.33, 0.82, 1)  # each phase keeps its part of the axis, whatever the model
MOST_MOMENTS, TIP_ROWS, TABLE_ROWS = 520, 5, 8


def position(timeline: Timeline) -> np.ndarray:
    return np.interp(timeline.progress, range(len(PHASE_EDGES)), PHASE_EDGES)


def phase_axes(axes: Axes, top_bytes: float) -> int:
    """Lay out a timeline's axes, and return the bytes in one unit of its height."""
    name, unit = bytes_unit(top_bytes)
    axes.set(xlim=(0, 1), ylim=(0, 1.17 * top_bytes / unit), ylabel=f"memory in use ({name})")
    axes.set_xticks(np.convolve(PHASE_EDGES, [0.5, 0.5], "valid"), PHASES)
    axes.tick_params("x", length=0, labelsize=10)
    axes.set_xlabel("allocations and releases, in order")
    axes.axvspan(*PHASE_EDGES[1:3], color=PALE, linewidth=0)
    return unit


def draw_stack(axes: Axes, timeline: Timeline, unit: int) -> None:
    x = np.append(position(timeline), 1)
    heights = np.pad(timeline.by_kind / unit, ((0, 0), (0, 1)), "edge")
    axes.stackplot(
        x, heights, colors=[KIND_COLOURS[kind] for kind in KINDS], step="post", linewidth=0
    )


class MemoryView(View[MemoryResult]):
    height, narrow_height = 400, 490
    about = "The memory of a training step over time, stacked by kind, and one moment's parts."
    hint = "Point at any moment to see its largest tensors, and click to pin it."

    def layout(self, result: MemoryResult) -> Hashable:
        return result.axis_bytes

    def background(self, result: MemoryResult) -> None:
        left = 67 if result.axis_bytes > 850 * bytes_unit(result.axis_bytes)[1] else 58  # 4 digits
        self.timeline = self.axes((left + 7, 50, 578 - left, 295), (left, 50, 548 - left, 210))
        self.timeline.set_title("One training step", pad=22)
        self.unit = phase_axes(self.timeline, result.axis_bytes)
        self.unit_name = bytes_unit(result.axis_bytes)[0]
        limits = {
            "xlim": (0, 1.25 * result.axis_bytes / self.unit),
            "ylim": (-0.6, len(KINDS) - 0.4),
        }
        self.parts = self.axes(
            (735, 50, 150, 295), (150, 335, 390, 108), xlabel=self.unit_name, **limits
        )
        self.parts.set_yticks(range(len(KINDS)), KINDS)
        self.parts.tick_params("y", length=0, pad=18)
        for row, kind in enumerate(KINDS):  # the bars' labels double as the legend
            place = self.parts.get_yaxis_transform()
            self.parts.plot(
                -0.03 if self.narrow else -0.08,
                row,
                "s",
                color=KIND_COLOURS[kind],
                markersize=9,
                transform=place,
                clip_on=False,
            )

    def foreground(self, result: MemoryResult) -> None:
        timeline, axes = result.timeline, self.timeline
        draw_stack(axes, timeline, self.unit)
        note = f"{timeline.saved_bytes / self.unit:.1f} {self.unit_name} saved for backward"
        if result.settings.segments > 1:
            plain = result.plain
            axes.step(
                position(plain), plain.total / self.unit, where="post", color=DENSE, linewidth=0.8
            )
            note = note.removesuffix(" for backward")
            note += f", for {result.extra_flops:.0%} more FLOPs. Line: no checkpoints"
        caption(axes, note)
        if result.can_zoom and result.plain.total.max() < 0.1 * result.axis_bytes:
            axes.text(0.5, 0.5, 'Small: tick "zoom to fit"', ha="center", transform=axes.transAxes)

        x, peak = position(timeline)[timeline.peak], timeline.total[timeline.peak] / self.unit
        where = f" in {shorten(timeline.peak_layer, 20)}" if timeline.peak_layer else ""
        axes.plot(x, peak, marker=7, color=DENSE, markersize=8, clip_on=False)
        axes.annotate(
            f"peak {peak:.1f} {self.unit_name}{where}",
            (x, peak),
            (0, 12),
            textcoords="offset points",
            ha="right" if x > 0.78 else "left" if x < 0.2 else "center",
            weight="bold",
            bbox={"facecolor": PAPER, "edgecolor": "none", "alpha": 0.85, "pad": 1.5},
        )

        pin = position(timeline)[result.pinned], timeline.total[result.pinned] / self.unit
        axes.plot([pin[0]] * 2, [0, pin[1]], color=DENSE, linewidth=1.5, clip_on=False)
        axes.plot(pin[0], 0, "o", color=DENSE, markersize=5, clip_on=False)
        at_peak = result.pinned == timeline.peak
        caption(self.parts, "At the peak" if at_peak else "At the pin", weight="bold", size=10)
        sizes = timeline.by_kind[:, result.pinned] / self.unit
        self.parts.barh(range(len(KINDS)), sizes, 0.7, color=[KIND_COLOURS[kind] for kind in KINDS])
        for row, size in enumerate(sizes):
            self.parts.text(size, row, f" {size:.1f}", va="center")

    def _heading(self, timeline: Timeline, moment: int) -> str:
        event = timeline.memory.timeline[moment]
        return f"{event.live_bytes / self.unit:.1f} {self.unit_name} in use, during {event.phase}"

    def notes(self, result: MemoryResult) -> str:
        live = result.timeline.memory.live(result.pinned)
        heading = self._heading(result.timeline, result.pinned)
        table = live[:TABLE_ROWS]._repr_html_()
        return f"<b>{heading}. The largest of {len(live)} tensors:</b>{table}"

    def regions(self, result: MemoryResult) -> Iterator[Region]:
        timeline = result.timeline
        x = position(timeline)[timeline.moments]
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
        edges = np.append(x[shown] - 0.5 / MOST_MOMENTS, 1), self.timeline.get_ylim()
        offsets = timeline.offsets[shown].tolist()
        yield Region(
            "moments", self.timeline, *edges, texts, click=lambda i: {"moment": offsets[i]}
        )
