"""An op graph coloured by state, above the bytes that it holds over time."""

from typing import Any

import numpy as np
from matplotlib.patches import FancyArrowPatch, Patch, Rectangle

from sparsegrad_lab.checkpointing.recompute.trace import COMPUTED, Node
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, PALE, RECOMPUTED, STORED
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.recompute.experiment import Frame, Playback, RecomputeResult

LOOKS: dict[str, dict[str, Any]] = {
    "stored": {"facecolor": STORED, "edgecolor": STORED},
    "a recipe only": {"facecolor": "white", "edgecolor": RECOMPUTED, "linestyle": "--"},
    "replayed": {"facecolor": RECOMPUTED, "edgecolor": RECOMPUTED},
    "not needed": {"facecolor": DROPPED, "edgecolor": DROPPED},
    "not run yet": {"facecolor": "white", "edgecolor": DROPPED},
}
COLUMNS, MOST_MIB, TURN = 8, 7, 0.35


def _look(node: Node | None, frame: Frame) -> str:
    if node is None or not node.n_required:
        return "not run yet" if node is None else "not needed"
    if node.state != COMPUTED:
        return "a recipe only"
    return "replayed" if node.id in frame.replayed else "stored"


def _times(playback: Playback) -> np.ndarray:
    """Forward and backward each keep their part of the axis. The last entry ends the last frame."""
    ops, frames = len(playback.ops), len(playback.frames)
    return np.interp(range(frames + 1), [0, ops + 1, frames], [0, TURN, 1])


class RecomputeView(View[RecomputeResult]):
    height = 470

    def background(self, result: RecomputeResult) -> None:
        self.graph = self.axes(15, 50, 870, 190, xlim=(-0.5, COLUMNS - 0.5), ylim=(-1.25, 1.1))
        self.graph.set_title("The graph, with each node's n_required", pad=22)
        self.graph.set_axis_off()
        handles = [Patch(label=name, linewidth=1.5, **look) for name, look in LOOKS.items()]
        self.figure.legend(handles=handles, ncols=5, loc="upper right")
        self.store = self.axes(60, 295, 825, 140, xlim=(0, 1), ylim=(0, MOST_MIB), ylabel="MiB")
        self.store.set_title(
            "Held for backward. Dashed: the most that plain autograd holds", pad=22
        )
        self.store.set_xticks([TURN / 2, (1 + TURN) / 2], ["forward", "backward"])
        self.store.tick_params("x", length=0)
        self.store.axvspan(TURN, 1, color=PALE, linewidth=0)

    def foreground(self, result: RecomputeResult) -> None:
        playback, frame = result.playback, result.playback.frames[result.step]
        caption(self.graph, result.formula, family="monospace")
        column = {node.id: index for index, node in enumerate(playback.nodes)}
        now = {node.id: node for node in frame.nodes}
        for node in playback.nodes:
            x, current = column[node.id], now.get(node.id)
            for start in sorted({column[p] for p in node.parents if p in column}):
                self._edge(start, x)
            look = _look(current, frame)
            self.graph.add_artist(
                Rectangle((x - 0.38, -0.3), 0.76, 0.6, linewidth=2, **LOOKS[look])
            )
            count = f"\n× {current.n_required}" if current and current.n_required else ""
            name, colour = (
                node.op if node.parents else "x",
                "white" if look == "replayed" else DENSE,
            )
            self.graph.text(
                x, 0, name + count, ha="center", va="center", weight="bold", color=colour
            )
            if node.parents:
                plan = "store" if node.state == COMPUTED else "replay"
                self.graph.text(x, -0.62, f"{x}: {plan}", ha="center", size=9)
            if node.id == frame.active:
                self.graph.plot(x, -0.9, "^", color=DENSE, markersize=9)

        held = [[f.held(again) / 2**20 for f in playback.frames] for again in (False, True)]
        times, heights = _times(playback), np.pad(held, ((0, 0), (0, 1)), "edge")
        self.store.stackplot(times, heights, colors=[STORED, RECOMPUTED], step="post")
        self.store.axhline(
            result.plain.peak_bytes / 2**20, color=DENSE, linestyle="--", linewidth=1
        )
        self.store.axvline(times[result.step : result.step + 2].mean(), color=DENSE, linewidth=2.5)
        caption(self.store, frame.text)

    def _edge(self, start: int, end: int) -> None:
        ends, bend = ((start + 0.38, 0), (end - 0.38, 0)), 0.0
        if end - start > 1:
            ends, bend = ((start + 0.1, 0.3), (end - 0.1, 0.3)), -0.05 - 0.6 / (end - start)  # type: ignore[assignment]
        style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 11, "color": DENSE}
        self.graph.add_artist(FancyArrowPatch(*ends, connectionstyle=f"arc3,rad={bend}", **style))
