"""The board with its legal moves, above the game so far as a schedule."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from matplotlib.patches import FancyArrowPatch

from sparsegrad_lab.checkpointing.schedule import Schedule
from sparsegrad_lab.labs._shared.charts import draw_schedule, schedule_axes, schedule_region
from sparsegrad_lab.labs._shared.regions import Region, around
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    DROPPED,
    KEPT,
    MUTED,
    ON_BRIGHT,
    PAPER,
    RECOMPUTED,
    STORED,
    WRONG,
)
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.pebbles.experiment import Game

# Heights on the board: the forward arrows, the values, and the backward arrows.
ABOVE, BETWEEN, BELOW = (0.45, 1.7), (-0.75, 0.45), (-1.9, -0.75)
CENTRED: dict[str, Any] = {"ha": "center", "va": "center", "size": 9}


def _with_slot(game: Game, i: int) -> str:
    return "free" if i in game.machine.stored else "store"


def _is_legal(game: Game, kind: str, i: int) -> bool:
    return not game.after(kind, i).refusal


def _drawn(game: Game) -> tuple[Schedule, int]:
    """The schedule to draw, and the ticks to leave room for."""
    best = game.optimum
    return best if game.show_best else game.schedule, best.forward_calls + game.steps + 3


class PebbleView(View[Game]):
    height = 450
    about = "The pebble game's board with its legal moves, and the moves so far against time."
    hint = "Click an arrow to run a stage, and a value to store or free it."

    def layout(self, result: Game) -> Hashable:
        return result.steps

    def background(self, result: Game) -> None:
        self.board = self.axes((15, 66, 870, 150), (8, 66, 544, 150), ylim=(BELOW[0], ABOVE[1]))
        self.board.set_xlim(-0.5, result.steps + 0.5)
        self.board.set_axis_off()
        self.time = self.axes((55, 250, 830, 145), (50, 250, 498, 145))
        schedule_axes(self.time, result.steps)

    def foreground(self, result: Game) -> None:
        title = f"Reverse {result.steps} stages with {result.slots} slot{'s' * (result.slots > 1)}"
        for text, rise, font in (
            (title, 33, {"weight": "bold"}),
            (result.status, 19, {}),
            (result.refusal, 5, {"color": WRONG, "size": 9}),
        ):
            self.board.annotate(text, (0, 1), (0, rise), "axes fraction", "offset points", **font)  # type: ignore[arg-type]
        key = "Orange: stored. Ring: in hand"
        self.board.annotate(key, (1, 1), (0, 33), "axes fraction", "offset points", ha="right")
        for i in range(result.steps + 1):
            self._draw_value(result, i)
        for i in range(result.steps):
            self._draw_stage(result, i)
        draw_schedule(self.time, *_drawn(result))
        best = f"Revolve's way, in {result.optimum.forward_calls} calls"
        caption(self.time, best if result.show_best else "Your moves", weight="bold")
        if not (result.moves or result.show_best):
            start = 'None yet. Click the green "forward" arrow to start.'
            self.time.text(0.5, 0.5, start, color=MUTED, transform=self.time.transAxes, **CENTRED)

    def _draw_value(self, game: Game, i: int) -> None:
        stored, in_hand = i in game.machine.stored, i == game.machine.in_hand
        edge = {
            "markeredgecolor": DENSE if in_hand else DROPPED,
            "markeredgewidth": 1 + 2 * in_hand,
        }
        self.board.plot(i, 0, "o", markersize=24, color=STORED if stored else PAPER, **edge)  # type: ignore[arg-type]
        ink = ON_BRIGHT if stored else DENSE if in_hand else MUTED
        self.board.text(i, 0, f"x{i}", color=ink, weight="bold", **CENTRED)
        if _is_legal(game, move := _with_slot(game, i), i):
            self.board.text(i, -0.62, move, **CENTRED)

    def _draw_stage(self, game: Game, i: int) -> None:
        arrows = {"forward": (RECOMPUTED, 0.5, 1.3), "backward": (KEPT, -0.9, -1.65)}
        for kind, (colour, y, label) in arrows.items():
            legal, done = _is_legal(game, kind, i), i > game.machine.next_backward
            ends: Any = [(i + 0.12, y), (i + 0.88, y)][:: 1 if kind == "forward" else -1]
            bend = f"arc3,rad={-0.06 * (game.steps + 1) * (0.7 if self.narrow else 0.45)}"
            look: Any = {"color": colour if legal else DROPPED, "linewidth": 2.5 if legal else 1}
            if kind == "backward" and done:
                self.board.text(i + 0.5, -1.15, "✓", color=KEPT, ha="center", va="center", size=13)
                continue
            self.board.add_artist(
                FancyArrowPatch(
                    *ends, arrowstyle="-|>", mutation_scale=12, connectionstyle=bend, **look
                )
            )
            if legal:
                self.board.text(i + 0.5, label, kind, color=colour, **CENTRED)

    def regions(self, result: Game) -> Iterator[Region]:
        stages = range(result.steps)
        for name, edges, heights, kinds in (
            ("forward", np.arange(result.steps + 1), ABOVE, ["forward"] * result.steps),
            ("values", around(result.steps), BETWEEN, [_with_slot(result, i) for i in stages]),
            ("backward", np.arange(result.steps + 1), BELOW, ["backward"] * result.steps),
        ):
            moves = [{"kind": kind, "stage": i} for i, kind in enumerate(kinds)]
            games = [result.after(kind, i) for i, kind in enumerate(kinds)]
            texts = [
                f"{kind} {'x' * (name == 'values')}{i}\n{game.refusal or 'Then: ' + game.status}"
                for i, (kind, game) in enumerate(zip(kinds, games, strict=True))
            ]
            yield Region(name, self.board, edges, heights, texts, click=moves.__getitem__)
        yield schedule_region(self.time, *_drawn(result))
