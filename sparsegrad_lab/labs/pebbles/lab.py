"""The controls of `PebbleLab`."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import ipywidgets

from sparsegrad_lab import _checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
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
        self.buttons = {
            (kind, i): _button(f"{kind} {'x' * (kind in ('store', 'free'))}{i}", self.move, kind, i)
            for kind in MOVES
            for i in range(MOST_STEPS)
        }
        rows = [[self.buttons[kind, i] for i in range(MOST_STEPS)] for kind in MOVES]
        rows.append([_button("undo", self.undo), _button("start again", self.undo, None)])
        widgets = {
            "steps": controls.count("stages", 5, 2, MOST_STEPS),
            "slots": controls.count("slots", 2, 1, 4),
            "show_best": controls.tick("show Revolve's way", False),
        }
        super().__init__(widgets, PebbleView(), **settings)
        self.widget.children = (self._panel, *map(ipywidgets.HBox, rows), *self.widget.children[1:])

    def move(self, kind: str, stage: int) -> None:
        """Try a move. An illegal one is not made, and the summary says why."""
        _checks.one_of("kind", kind, MOVES)
        self._play(self.result.after(kind, _checks.integer("stage", stage, 0)))

    def undo(self, moves: int | None = 1) -> None:
        """Take back that many moves, or with None all of them."""
        self._play(
            replace(self.result, moves=self.result.moves[:-moves] if moves else (), refusal="")
        )

    def _play(self, game: Game) -> None:
        self._games[game.steps, game.slots] = game
        self._refresh()

    def _carry(self, moved: str) -> None:
        for (_, stage), button in self.buttons.items():
            button.layout.display = None if stage < self._values.steps else "none"

    def _run(self, values: SimpleNamespace) -> Game:
        size = values.steps, values.slots
        return replace(self._games.get(size, Game(*size)), show_best=values.show_best)

    def code(self) -> str:
        return script(call(recipe.describe, self.result.best))


def _button(label: str, action: Any, *arguments: Any) -> ipywidgets.Button:
    button = ipywidgets.Button(description=label, layout={"width": "100px", "padding": "0"})
    button.on_click(lambda _: action(*arguments))
    return button
