"""The two charts that more than one lab draws: speed against a share, and a schedule."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator
from matplotlib.transforms import ScaledTranslation

from sparsegrad_lab.checkpointing.schedule import Schedule
from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PALE, RECOMPUTED, STORED, TAPE

SLOWEST, FASTEST = 0.05, 30
MOVES = {"forward": DROPPED, "replay": RECOMPUTED, "backward": KEPT}


def speed_axes(axes: Axes, share: str) -> list[Line2D]:
    """Lay out logarithmic axes of speed against a share. Returns the two lines, for a legend."""
    axes.set(xlim=(0.008, 1.1), ylim=(SLOWEST, FASTEST), ylabel="speed, as a multiple of dense")
    shares, speeds = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1), (0.1, 0.2, 0.5, 1, 2, 5, 10, 20)
    axes.set_xticks(shares, [f"{share:.0%}" for share in shares])
    axes.set_yticks(speeds, [f"{speed:g}×" for speed in speeds])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    axes.axhspan(SLOWEST, 1, color=PALE, linewidth=0)
    return [
        axes.plot([0.01, 1], [100, 1], ":", color=DENSE, label=f"the limit, 1 / {share}")[0],
        axes.axhline(1, color=DENSE, linewidth=1, label="dense"),
    ]


def schedule_axes(axes: Axes, steps: int) -> None:
    axes.set(xlim=(0, 1), ylim=(-0.7, steps - 0.3), xticks=[], xlabel="time", ylabel="stage")
    axes.locator_params("y", integer=True)
    blocks = MOVES | {"recorded": TAPE}
    handles = [Patch(color=colour, label=name) for name, colour in blocks.items()]
    line = Line2D([], [], color=STORED, linewidth=3, label="input stored")
    below = axes.transAxes + ScaledTranslation(0, -0.2, axes.figure.dpi_scale_trans)
    place: Any = {"loc": "upper left", "bbox_to_anchor": (-0.02, 0), "bbox_transform": below}
    axes.legend(handles=[*handles, line], ncols=5, handletextpad=0.5, **place)


def _ticks(schedule: Schedule) -> Iterator[tuple[str, int, set[int], set[int]]]:
    """Each forward, replay or backward: its stage, and what is stored and recorded meanwhile."""
    stored, recorded, seen = {0}, set[int](), set[int]()
    for kind, i in schedule.actions:
        if kind in ("store", "free"):
            stored = stored ^ {i}
            continue
        move = "backward" if kind == "backward" else "replay" if i in seen else "forward"
        recorded = recorded | {i} if kind == "record" else recorded
        yield move, i, stored, recorded
        recorded = recorded - {i} if kind == "backward" else recorded
        seen.add(i)


def draw_schedule(axes: Axes, schedule: Schedule, least_ticks: int = 0) -> None:
    ticks = list(_ticks(schedule))
    width = max(len(ticks) + 1, least_ticks)

    def spans(held: Iterable[set[int]]) -> Iterator[tuple[float, float, int]]:
        """The stretches of time for which each stage is in these sets."""
        since: dict[int, int] = {}
        for time, stages in enumerate([*held, set[int]()]):
            for i in since.keys() - stages:
                yield since.pop(i) / width, time / width, i
            since = dict.fromkeys(stages, time) | since

    boxes = [(*span, TAPE) for span in spans(tick[3] for tick in ticks)]
    boxes += [(t / width, (t + 1) / width, i, MOVES[move]) for t, (move, i, *_) in enumerate(ticks)]
    corners = [[(a, i - 0.4), (b, i - 0.4), (b, i + 0.4), (a, i + 0.4)] for a, b, i, _ in boxes]
    colours = to_rgba_array([box[3] for box in boxes])
    axes.add_collection(PolyCollection(corners, facecolors=colours), autolim=False)
    lines = [[(a, i - 0.5), (b, i - 0.5)] for a, b, i in spans(tick[2] for tick in ticks)]
    axes.add_collection(LineCollection(lines, colors=STORED, linewidths=3), autolim=False)


def schedule_region(axes: Axes, schedule: Schedule, least_ticks: int = 0) -> Region:
    def listed(numbers: set[int], prefix: str = "") -> str:
        names = [f"{prefix}{i}" for i in sorted(numbers)]
        return ", ".join(names if len(names) <= 8 else [*names[:7], f"{len(names) - 7} more"])

    texts = [
        f"{move} of stage {i}\nstored: {listed(stored, 'x') or 'nothing'}\n"
        f"recorded: {listed(recorded) or 'nothing'}"
        for move, i, stored, recorded in _ticks(schedule)
    ]
    edges = np.arange(len(texts) + 1) / max(len(texts) + 1, least_ticks)
    return Region("moves", axes, edges, axes.get_ylim(), texts)
