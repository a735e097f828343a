"""The picture shows the board with its legal moves, above the game so far as a schedule."""

from collections.abc import Hashable, Iterator

from sparsegrad_lab.checkpointing.schedule import Schedule
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.charts import draw_schedule, schedule_axes, schedule_region
from sparsegrad_lab.labs._shared.regions import Region, around
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.pebbles.experiment import Game

# The board has three bands, with room between them: forward arrows, values and backward arrows.
ABOVE, BETWEEN, BELOW = (0.72, 1.9), (-0.8, 0.45), (-2.3, -1.08)
# An arrow has a colour, a height, and a height for its label.
ARROWS = {"forward": (style.DENSE, 0.85, 1.6), "backward": (style.KEPT, -1.25, -2.0)}


def _slot_move(game: Game, i: int) -> str:
    """Returns the move that a click on the value i makes."""
    return "free" if i in game.machine.stored else "store"


def _told(game: Game, kind: str, i: int) -> str:
    """Returns the text under the pointer, which stays on a move after it was clicked."""
    name = f"{kind} {'stage ' if kind in ARROWS else 'x'}{i}"
    if game.moves[-1:] == ((kind, i),):
        return f"{name}\nYou have just made this move."
    after = game.after(kind, i)
    return f"{name}\n{after.refusal or 'Then: ' + after.status}"


def _drawn(game: Game) -> tuple[Schedule, int]:
    """Returns the schedule to draw, and the number of moves to leave room for."""
    best = game.optimum
    return best if game.show_best else game.schedule, best.forward_calls + game.steps + 3


class PebbleView(View[Game]):
    height = 480
    about = "The pebble game's board with its legal moves, and the moves so far against time."
    hint = "Click an arrow to run a stage, and a value to store or free it."

    def layout(self, result: Game) -> Hashable:
        return result.steps

    def background(self, result: Game) -> None:
        self.board = self.blank((15, 66, 870, 180), (8, 66, 544, 180))
        self.board.set(xlim=(-0.5, result.steps + 0.5), ylim=(BELOW[0], ABOVE[1]))
        key = "Orange: stored. Thick ring: in hand"
        self.board.annotate(key, (1, 1), (0, 33), "axes fraction", "offset points", ha="right")
        self.time = self.panel((55, 280, 830, 145), (50, 280, 498, 145))
        schedule_axes(self.time, result.steps)

    def foreground(self, result: Game) -> None:
        title = f"Reverse {result.steps} stages with {result.slots} slot{'s' * (result.slots > 1)}"
        self.board.caption(title, 33, weight="bold")
        self.board.caption(result.status, 19)
        self.board.caption(result.refusal, color=style.WRONG, size=9)
        for i in range(result.steps + 1):
            self._draw_value(result, i)
        for i in range(result.steps):
            self.board.centred(i + 0.5, 0, f"stage\n{i}", color=style.MUTED, size=9)
            self._draw_arrow(result, "forward", i)
            if i > result.machine.next_backward:
                self.board.centred(i + 0.5, -1.5, "✓", color=style.KEPT, size=13)
            else:
                self._draw_arrow(result, "backward", i)
        draw_schedule(self.time, *_drawn(result))
        best = f"A best game, in {result.optimum.forward_calls} forward calls"
        self.time.caption(best if result.show_best else "Your moves", weight="bold")
        if not (result.moves or result.show_best):
            start = 'None yet. Click the black "forward" arrow to start.'
            self.time.remark(start, va="center", color=style.MUTED, size=9)

    def _draw_value(self, game: Game, i: int) -> None:
        stored, in_hand = i in game.machine.stored, i == game.machine.in_hand
        edge, width = (style.DENSE, 3) if in_hand else (style.DROPPED, 1)
        fill = style.STORED if stored else style.PAPER
        self.board.mark(
            i,
            0,
            "o",
            17 if self.narrow and game.steps > 6 else 24,
            fill,
            edge=edge,
            linewidth=width,
        )
        ink = style.ON_BRIGHT if stored else style.DENSE if in_hand else style.MUTED
        self.board.centred(i, 0, f"x{i}", color=ink, weight="bold", size=9)
        if not game.after(move := _slot_move(game, i), i).refusal:
            self.board.centred(i, -0.62, move, size=9)

    def _draw_arrow(self, game: Game, kind: str, i: int) -> None:
        colour, y, label_y = ARROWS[kind]
        ends = [(i + 0.12, y), (i + 0.88, y)][:: 1 if kind == "forward" else -1]
        bend = -0.06 * (game.steps + 1) * (0.7 if self.narrow else 0.45)
        if game.after(kind, i).refusal:
            self.board.curved_arrow(ends, bend, mutation_scale=12, color=style.DROPPED, linewidth=1)
        else:
            self.board.curved_arrow(ends, bend, mutation_scale=12, color=colour, linewidth=2.5)
            self.board.centred(i + 0.5, label_y, kind, color=colour, size=9)

    def regions(self, result: Game) -> Iterator[Region]:
        stages = range(result.steps)
        for name, edges, heights, kinds in (
            ("forward", range(result.steps + 1), ABOVE, ["forward"] * result.steps),
            ("values", around(result.steps), BETWEEN, [_slot_move(result, i) for i in stages]),
            ("backward", range(result.steps + 1), BELOW, ["backward"] * result.steps),
        ):
            moves = [{"kind": kind, "stage": i} for i, kind in enumerate(kinds)]
            texts = [_told(result, kind, i) for i, kind in enumerate(kinds)]
            yield Region(name, self.board, edges, heights, texts, click=moves.__getitem__)
        yield schedule_region(self.time, *_drawn(result))
