"""The picture shows a graph of ops, coloured by state, above the bytes that it holds over time."""

from collections.abc import Iterator

import numpy as np
from matplotlib.patches import Patch, Rectangle

from sparsegrad_lab._internal.units import MIB
from sparsegrad_lab.checkpointing.recompute import COMPUTED, Node
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Choice, Region, around, strips
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.recompute.experiment import Frame, Playback, RecomputeResult

LOOKS: dict[str, style.Look] = {
    "stored": {"facecolor": style.STORED, "edgecolor": style.STORED},
    "to be replayed": {"facecolor": style.PAPER, "edgecolor": style.RECOMPUTED, "linestyle": "--"},
    "replayed": {"facecolor": style.RECOMPUTED, "edgecolor": style.RECOMPUTED},
    "not needed": {"facecolor": style.DROPPED, "edgecolor": style.DROPPED},
    "not run yet": {"facecolor": style.PAPER, "edgecolor": style.DROPPED},
}
COLUMNS, MOST_MIB = 8, 7
TURN = 0.35  # where backward starts on the time axis


def _state(node: Node | None, frame: Frame) -> str:
    """Returns the node's state in this frame, as a key of LOOKS."""
    if node is None or not node.n_required:
        return "not run yet" if node is None else "not needed"
    if node.state != COMPUTED:
        return "to be replayed"
    return "replayed" if node.id in frame.replayed else "stored"


def _times(playback: Playback) -> np.ndarray:
    """Returns the edges of the frames. Forward and backward each keep their part of the axis."""
    ops, frames = len(playback.ops), len(playback.frames)
    return np.interp(range(frames + 1), [0, ops + 1, frames], [0, TURN, 1])


class RecomputeView(View[RecomputeResult]):
    height, narrow_height = 470, 490
    about = "A graph of ops, each stored or replayed, and the memory that it holds over time."
    hint = "Click a node to store or replay it. Click in the lower chart to go to that moment."

    def background(self, result: RecomputeResult) -> None:
        self.graph = self.blank((15, 50, 870, 190), (6, 50, 548, 180), ylim=(-1.25, 1.1))
        self.graph.set(title="The graph; × counts the reads to come", xlim=(-0.5, COLUMNS - 0.5))
        handles = [Patch(label=name, linewidth=1.5, **look) for name, look in LOOKS.items()]
        if self.narrow:
            self.graph.legend(handles=handles, ncols=5, loc=(0, -0.12), handletextpad=0.3)
        else:
            self.figure.legend(handles=handles, ncols=5, loc="upper right")
        self.store = self.panel((60, 295, 825, 140), (50, 315, 500, 140), ylim=(0, MOST_MIB))
        self.store.set(
            title="Memory held for backward; the dashed line is the plain peak", ylabel="MiB"
        )
        self.store.label_spans([0, TURN, 1], ["forward", "backward"])
        self.store.axvspan(TURN, 1, color=style.PALE, linewidth=0)

    def foreground(self, result: RecomputeResult) -> None:
        playback, frame = result.playback, result.playback.frames[result.step]
        self.graph.caption(result.formula, family="monospace", size=9)
        column = {node.id: index for index, node in enumerate(playback.nodes)}
        now = {node.id: node for node in frame.nodes}
        for x, node in enumerate(playback.nodes):
            for start in sorted({column[p] for p in node.parents if p in column}):
                self._draw_edge(start, x)
            current = now.get(node.id)
            state = _state(current, frame)
            self.graph.add_artist(Rectangle((x - 0.38, -0.3), 0.76, 0.6, lw=2, **LOOKS[state]))
            count = f"\n× {current.n_required}" if current and current.n_required else ""
            name = node.op if node.parents else "x"
            name = f"{name[:5]}." if self.narrow and len(name) > 6 else name
            ink = {"replayed": style.PAPER, "stored": style.ON_BRIGHT}.get(state, style.DENSE)
            self.graph.centred(x, 0, name + count, color=ink)
            if node.parents:
                plan = "store" if node.state == COMPUTED else "replay"
                ink = style.DENSE if node.n_required else style.MUTED  # or else it is never read
                self.graph.label(x, -0.62, f"{x}: {plan}", ha="center", size=9, color=ink)
            if node.id == frame.active:
                self.graph.mark(x, -0.9, "^", 9)

        times = _times(playback)
        held = [[f.held(replayed) / MIB for f in playback.frames] for replayed in (False, True)]
        self.store.stack(times, held, [style.STORED, style.RECOMPUTED])
        self.store.axhline(result.plain.peak_bytes / MIB, **style.DASHED)
        middle = times[result.step : result.step + 2].mean()
        self.store.axvline(middle, color=style.DENSE, linewidth=2.5)
        self.store.caption(frame.text)

    def _draw_edge(self, start: int, end: int) -> None:
        """Draws a straight arrow between neighbours, or an arc over the nodes between."""
        inset, y, bend = (
            (0.1, 0.3, -0.05 - 0.6 / (end - start)) if end - start > 1 else (0.38, 0, 0)
        )
        ends = (start + inset, y), (end - inset, y)
        self.graph.curved_arrow(ends, bend, mutation_scale=11, color=style.DENSE)

    def regions(self, result: RecomputeResult) -> Iterator[Region]:
        playback, frame = result.playback, result.playback.frames[result.step]
        now, texts = {node.id: node for node in frame.nodes}, []
        for x, node in enumerate(playback.nodes):
            current = now.get(node.id)
            text = f"node {x} ({node.op}), {node.bytes / MIB:g} MiB: {_state(current, frame)}"
            text += f"\nreads still to come: {current.n_required}" if current else ""
            if x and result.replays:
                if result.replays[x - 1] and node.state == COMPUTED:
                    text += "\nIt must be stored, since one of its inputs needs no gradient"
                text += f"\nClick to {'store' if result.replays[x - 1] else 'replay'} it"
            texts.append(text)

        def switch(x: int) -> Choice:
            return {f"replay_{x}": not result.replays[x - 1]} if x and result.replays else {}

        yield Region("nodes", self.graph, around(len(texts)), (-0.7, 0.35), texts, click=switch)
        texts = [
            f"{f.text}\n{f.held(False) / MIB:g} MiB stored, {f.held(True) / MIB:g} MiB replayed"
            for f in playback.frames
        ]
        yield strips("steps", self.store, _times(playback), texts, lambda step: {"step": step})
