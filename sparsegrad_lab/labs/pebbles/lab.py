"""The controls of `PebbleLab`."""

from dataclasses import replace

from sparsegrad_lab._internal import checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.regions import Choice
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.pebbles.experiment import MOVES, Game
from sparsegrad_lab.labs.pebbles.view import PebbleView


class PebbleLab(Lab[Game]):
    """Reverse `steps` stages with `slots` stored values. Each size of game keeps its own moves."""

    def __init__(self, **settings: object) -> None:
        self._games: dict[tuple[int, int], Game] = {}
        panel = {
            "steps": controls.count("stages", 5, 2, 8, "The length of the chain"),
            "slots": controls.count(
                "slots", 2, 1, 4, "How many values can be stored, including x0"
            ),
            "show_best": controls.tick("show a best game", False, "Draw Revolve's moves below"),
        }
        super().__init__(panel, PebbleView, settings)
        self._bar.children = (
            controls.button("undo", "Take back the last move", self.undo),
            controls.button("start again", "Take back every move", lambda: self.undo(None)),
        )

    def move(self, kind: str, stage: int) -> None:
        """Tries a move. An illegal one is not made, and the summary says why."""
        checks.one_of("kind", kind, MOVES)
        self._choose({"kind": kind, "stage": checks.integer("stage", stage, 0)})
        self._refresh()

    def undo(self, moves: int | None = 1) -> None:
        """Takes back that many moves, or with None all of them."""
        game = self.result
        kept = game.moves[:-moves] if moves else ()
        self._games[game.steps, game.slots] = replace(game, moves=kept, refusal="")
        self._refresh()

    def _choose(self, choice: Choice) -> None:
        self._games[self.result.steps, self.result.slots] = self.result.after(**choice)

    def _run(self, settings: Settings) -> Game:
        size = settings.steps, settings.slots
        return replace(self._games.get(size, Game(*size)), show_best=settings.show_best)
