"""An op graph coloured by state, above the bytes that it holds over time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.patches import FancyArrowPatch, Patch, Rectangle

from sparsegrad_lab.checkpointing.recompute import COMPUTED, Node
from sparsegrad_lab.labs._shared.regions import Choice, Region, around
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    DROPPED,
    ON_BRIGHT,
    PALE,
    PAPER,
    RECOMPUTED,
    STORED,
)
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.recompute.experiment import Frame, Playback, RecomputeResult

LOOKS: dict[str, dict[str, Any]] = {
    "stored": {"facecolor": STORED, "edgecolor": STORED},
    "a recipe only": {"facecolor": PAPER, "edgecolor": RECOMPUTED, "linestyle": "--"},
    "replayed": {"facecolor": RECOMPUTED, "edgecolor": RECOMPUTED},
    "not needed": {"facecolor": DROPPED, "edgecolor": DROPPED},
    "not run yet": {"facecolor": PAPER, "edgecolor": DROPPED},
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
    height, narrow_height = 470, 490
    about = "A graph of ops, each stored or replayed, and the memory that it holds over time."
    hint = "Click a node to store or replay it, and a moment below to go there."

    def background(self, result: RecomputeResult) -> None:
        self.graph = self.axes((15, 50, 870, 190), (6, 50, 548, 180), ylim=(-1.25, 1.1))
        self.graph.set_xlim(-0.5, COLUMNS - 0.5)
        self.graph.set_title("The graph, with each node's n_required", pad=22)
        self.graph.set_axis_off()
        handles = [Patch(label=name, linewidth=1.5, **look) for name, look in LOOKS.items()]
        if self.narrow:
            self.graph.legend(handles=handles, ncols=5, loc=(0, -0.12), handletextpad=0.4)
        else:
            self.figure.legend(handles=handles, ncols=5, loc="upper right")
        self.store = self.axes((60, 295, 825, 140), (50, 315, 500, 140), ylabel="MiB")
        self.store.set(xlim=(0, 1), ylim=(0, MOST_MIB))
        self.store.set_title("Held for backward. Dashed: plain autograd's most", pad=22)
        self.store.set_xticks([TURN / 2, (1 + TURN) / 2], ["forward", "backward"])
        self.store.tick_params("x", length=0)
        self.store.axvspan(TURN, 1, color=PALE, linewidth=0)

    def foreground(self, result: RecomputeResult) -> None:
        playback, frame = result.playback, result.playback.frames[result.step]
        caption(self.graph, result.formula, family="monospace", size=9)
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
            name = node.op if node.parents else "x"
            name = f"{name[:5]}." if self.narrow and len(name) > 6 else name
            ink = {"replayed": PAPER, "stored": ON_BRIGHT}.get(look, DENSE)
            self.graph.text(x, 0, name + count, ha="center", va="center", color=ink)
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

    def regions(self, result: RecomputeResult) -> Iterator[Region]:
        playback, frame = result.playback, result.playback.frames[result.step]
        now, texts = {node.id: node for node in frame.nodes}, []
        for x, node in enumerate(playback.nodes):
            current = now.get(node.id)
            text = f"{node.op}, {node.bytes / 2**20:g} MiB: {_look(current, frame)}"
            text += f"\nreads still to come: {current.n_required}" if current else ""
            if x and result.replays:
                if result.replays[x - 1] and node.state == COMPUTED:
                    text += "\nIt is stored even so: an operand needs no gradient"
                text += f"\nClick to {'store' if result.replays[x - 1] else 'replay'} it"
            texts.append(text)

        def switch(x: int) -> Choice:
            return {f"replay_{x}": not result.replays[x - 1]} if x and result.replays else {}

        yield Region("nodes", self.graph, around(len(texts)), (-0.7, 0.35), texts, click=switch)
        texts = [
            f"{f.text}\n{f.held(False) / 2**20:g} MiB stored, {f.held(True) / 2**20:g} MiB replayed"
            for f in playback.frames
        ]
        edges = _times(playback), (0, MOST_MIB)
        yield Region("steps", self.store, *edges, texts, click=lambda step: {"step": step})

    def _edge(self, start: int, end: int) -> None:
        ends, bend = ((start + 0.38, 0), (end - 0.38, 0)), 0.0
        if end - start > 1:
            ends, bend = ((start + 0.1, 0.3), (end - 0.1, 0.3)), -0.05 - 0.6 / (end - start)  # type: ignore[assignment]
        style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 11, "color": DENSE}
        self.graph.add_artist(FancyArrowPatch(*ends, connectionstyle=f"arc3,rad={bend}", **style))
