"""More than one lab draws these two charts: speed against a share, and a schedule."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.transforms import ScaledTranslation

from sparsegrad_lab.checkpointing.schedule import Schedule
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Key, Panel
from sparsegrad_lab.labs._shared.regions import Region, strips

SLOWEST, FASTEST = 0.05, 30
LIMIT_LINE: style.Look = {"color": style.DENSE, "linestyle": ":"}
DENSE_LINE: style.Look = {"color": style.DENSE, "linewidth": 1}
MOVES = {"forward": style.DROPPED, "replay": style.RECOMPUTED, "backward": style.KEPT}


def speed_axes(panel: Panel) -> None:
    """Lays out speed against a share, with a line at the dense speed and one at 1 / share."""
    panel.set(xlim=(0.008, 1.1), ylim=(SLOWEST, FASTEST))
    panel.log_axis("x", {share: f"{share:.0%}" for share in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)})
    panel.log_axis("y", {speed: f"{speed:g}×" for speed in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20)})
    panel.axhspan(SLOWEST, 1, color=style.PALE, linewidth=0)
    panel.plot([0.01, 1], [100, 1], **LIMIT_LINE)
    panel.axhline(1, **DENSE_LINE)


def schedule_axes(panel: Panel, stages: int) -> None:
    """Lays out stages against time, with a legend below."""
    panel.set(xlim=(0, 1), ylim=(-0.7, stages - 0.3), xticks=[], xlabel="time", ylabel="stage")
    panel.locator_params("y", integer=True)
    line = {"color": style.STORED, "linewidth": 3}
    key: Key = {**MOVES, "recorded": style.RECORDED, "input stored": line}
    below = panel.transAxes + ScaledTranslation(0, -0.2, panel.figure.dpi_scale_trans)
    place = {"loc": "upper left", "bbox_to_anchor": (-0.02, 0), "bbox_transform": below}
    panel.key(key, handletextpad=0.5, **place)


class _Move(NamedTuple):
    kind: str  # one of MOVES
    stage: int
    stored: set[int]  # the stages whose input is stored during the move
    recorded: set[int]  # the stages whose activations wait for backward


def _moves(schedule: Schedule) -> Iterator[_Move]:
    """Yields the actions that take time. To store or to free an input takes none."""
    stored, recorded, seen = {0}, set[int](), set[int]()
    for action, i in schedule.actions:
        if action in ("store", "free"):
            stored = stored ^ {i}
            continue
        kind = "backward" if action == "backward" else "replay" if i in seen else "forward"
        recorded = recorded | {i} if action == "record" else recorded
        yield _Move(kind, i, stored, recorded)
        recorded = recorded - {i} if action == "backward" else recorded
        seen.add(i)


def draw_schedule(panel: Panel, schedule: Schedule, least_moves: int = 0) -> None:
    """Draws a box for each move. The time axis has room for `least_moves` moves or more."""
    moves = list(_moves(schedule))
    width = max(len(moves) + 1, least_moves)

    def spans(held: Iterable[set[int]]) -> Iterator[tuple[float, float, int]]:
        """Yields the start, the end and the stage of each stay of a stage in these sets."""
        since: dict[int, int] = {}
        for time, stages in enumerate([*held, set[int]()]):
            for i in since.keys() - stages:
                yield since.pop(i) / width, time / width, i
            since = dict.fromkeys(stages, time) | since

    boxes = [(*span, style.RECORDED) for span in spans(move.recorded for move in moves)]
    boxes += [(t / width, (t + 1) / width, m.stage, MOVES[m.kind]) for t, m in enumerate(moves)]
    corners = [[(a, i - 0.4), (b, i - 0.4), (b, i + 0.4), (a, i + 0.4)] for a, b, i, _ in boxes]
    colours = to_rgba_array([colour for *_, colour in boxes])
    panel.add_collection(PolyCollection(corners, facecolors=colours), autolim=False)
    lines = [[(a, i - 0.5), (b, i - 0.5)] for a, b, i in spans(move.stored for move in moves)]
    panel.add_collection(LineCollection(lines, colors=style.STORED, linewidths=3), autolim=False)


def schedule_region(panel: Panel, schedule: Schedule, least_moves: int = 0) -> Region:
    """Returns the region of the moves that `draw_schedule` drew."""

    def listed(numbers: set[int], prefix: str = "") -> str:
        names = [f"{prefix}{i}" for i in sorted(numbers)] or ["nothing"]
        return ", ".join(names if len(names) <= 8 else [*names[:7], f"{len(names) - 7} more"])

    texts = [
        f"{kind} of stage {i}\nstored inputs: {listed(stored, 'x')}\n"
        f"recorded stages: {listed(recorded)}"
        for kind, i, stored, recorded in _moves(schedule)
    ]
    edges = np.arange(len(texts) + 1) / max(len(texts) + 1, least_moves)
    return strips("moves", panel, edges, texts)
