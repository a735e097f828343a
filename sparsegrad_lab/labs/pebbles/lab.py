"""The controls of `PebbleLab`."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import ipywidgets

from sparsegrad_lab._internal import checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.regions import Choice
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.pebbles import recipe
from sparsegrad_lab.labs.pebbles.experiment import MOVES, Game
from sparsegrad_lab.labs.pebbles.view import PebbleView

MOST_STEPS = 8


class PebbleLab(Lab):
    """Reverse `steps` stages with `slots` stored values. Each size of game keeps its own moves."""

    result: Game

    def __init__(self, **settings: Any) -> None:
        self._games: dict[tuple[int, int], Game] = {}
        widgets = {
            "steps": controls.count("stages", 5, 2, MOST_STEPS, "The length of the chain"),
            "slots": controls.count("slots", 2, 1, 4, "Values that can be stored, x0 included"),
            "show_best": controls.tick("show Revolve's way", False, "Draw an optimal game below"),
        }
        super().__init__(widgets, PebbleView, **settings)
        self._bar.children = (
            controls.button("undo", "Take back the last move", self.undo),
            controls.button("start again", "Take back every move", partial(self.undo, None)),
        )

    @cached_property
    def buttons(self) -> dict[tuple[str, int], ipywidgets.Button]:
        """A button for each (kind, stage), for a layout of your own."""
        moves = product(MOVES, range(MOST_STEPS))
        return {
            (kind, i): controls.button(f"{kind} {i}", "Try this move", partial(self.move, kind, i))
            for kind, i in moves
        }

    def move(self, kind: str, stage: int) -> None:
        """Try a move. An illegal one is not made, and the summary says why."""
        checks.one_of("kind", kind, MOVES)
        self._play(self.result.after(kind, checks.integer("stage", stage, 0)))

    def undo(self, moves: int | None = 1) -> None:
        """Take back that many moves, or with None all of them."""
        self._play(
            replace(self.result, moves=self.result.moves[:-moves] if moves else (), refusal="")
        )

    def _play(self, game: Game) -> None:
        self._games[game.steps, game.slots] = game
        self._refresh()

    def _choose(self, choice: Choice) -> None:
        self._games[self.result.steps, self.result.slots] = self.result.after(**choice)

    def _run(self, values: SimpleNamespace) -> Game:
        size = values.steps, values.slots
        return replace(self._games.get(size, Game(*size)), show_best=values.show_best)

    def code(self) -> str:
        return script(call(recipe.describe, self.result.best))
