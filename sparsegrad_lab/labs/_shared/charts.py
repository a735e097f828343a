"""The two charts that more than one lab draws: speed against a share, and a schedule."""

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from sparsegrad_lab.checkpointing.schedule import Schedule
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PALE, RECOMPUTED, STORED

SLOWEST, FASTEST = 0.05, 30
TAPE = "#F8E3B8"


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
    blocks = {"forward": DROPPED, "replay": RECOMPUTED, "backward": KEPT, "recorded": TAPE}
    handles = [Patch(color=colour, label=name) for name, colour in blocks.items()]
    line = Line2D([], [], color=STORED, linewidth=3, label="input stored")
    axes.legend(handles=[*handles, line], ncols=5, loc="upper left", bbox_to_anchor=(-0.02, -0.08))


def draw_schedule(axes: Axes, schedule: Schedule, ticks: int = 0) -> None:
    """Each forward or backward takes one tick. The axes are at least `ticks` wide."""
    boxes: list[tuple[int, int, int, str]] = []
    lines, time, seen = [], 0, set()
    stored, recorded = {0: 0}, dict[int, int]()
    for kind, i in schedule.actions:
        if kind == "store":
            stored[i] = time
        elif kind == "free":
            lines.append((stored.pop(i), time, i))
        else:
            if kind == "backward":
                boxes.insert(0, (recorded.pop(i), time, i, TAPE))
            elif kind == "record":
                recorded[i] = time
            colour = KEPT if kind == "backward" else RECOMPUTED if i in seen else DROPPED
            boxes.append((time, time + 1, i, colour))
            seen.add(i)
            time += 1
    lines += [(since, time + 0.5, i) for i, since in stored.items()]  # type: ignore[misc]
    width = max(time + 1, ticks)
    corners = [
        [(a / width, i - 0.4), (b / width, i - 0.4), (b / width, i + 0.4), (a / width, i + 0.4)]
        for a, b, i, _ in boxes
    ]
    axes.add_collection(
        PolyCollection(corners, facecolors=[box[3] for box in boxes]), autolim=False
    )
    segments = [[(a / width, i - 0.5), (b / width, i - 0.5)] for a, b, i in lines]
    axes.add_collection(LineCollection(segments, colors=STORED, linewidths=3), autolim=False)
