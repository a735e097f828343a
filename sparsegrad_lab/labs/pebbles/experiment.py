"""Revolve's problem as a game: reverse a chain with few slots and few forward calls."""

from dataclasses import dataclass, replace
from functools import cached_property

import sparsegrad_lab as sg
from sparsegrad_lab.checkpointing import schedule as rules
from sparsegrad_lab.checkpointing.schedule import Action, Machine, Schedule
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.results import Result, Table
from sparsegrad_lab.labs.pebbles import recipe

MOVES = ("forward", "store", "free", "backward")


@dataclass(frozen=True)
class Game(Result):
    """A game as far as it has been played. A move gives a new `Game`."""

    steps: int
    slots: int
    moves: tuple[Action, ...] = ()
    refusal: str = ""  # why the last move tried was not made
    show_best: bool = False

    @property
    def schedule(self) -> Schedule:
        """Returns the moves as a schedule. A backward move first records its stage."""
        actions: list[Action] = []
        for move in self.moves:
            actions += [Action("record", move.stage), move] if move.kind == "backward" else [move]
        return Schedule(tuple(actions))

    @cached_property
    def calls(self) -> list[Call[str]]:  # type: ignore[override]
        return [call(recipe.describe, call(sg.revolve, self.steps, self.slots).named("schedule"))]

    @property
    def optimum(self) -> Schedule:
        return sg.revolve(self.steps, self.slots)

    @cached_property
    def machine(self) -> Machine:
        """Returns the state after the moves, and raises IllegalMove if one breaks a rule."""
        machine = Machine(rules.Chain([rules.Stage()] * self.steps), self.slots)
        for action in self.schedule.actions:
            machine.play(*action)
        return machine

    def after(self, kind: str, stage: int) -> "Game":
        """Returns the game after this move, or else the same game with a `refusal`."""
        if self.machine.next_backward < 0:
            return replace(self, refusal="The game is over. Undo, or start again.")
        if kind == "free" and stage == 0:
            return replace(self, refusal="x0 must stay, since nothing can compute it again.")
        if kind == "forward" and self.machine.next_backward <= stage < self.steps:
            return replace(self, refusal=f"Nothing needs x{stage + 1}, so this would waste a call.")
        held = self.machine.stored | {self.machine.in_hand or 0}
        latest = max(i for i in held if i <= self.machine.next_backward)
        if kind == "forward" and stage < latest:
            return replace(self, refusal=f"You have x{latest} already, so this would waste a call.")
        game = replace(self, moves=(*self.moves, Action(kind, stage)), refusal="")
        try:
            if kind == "backward" and stage != self.machine.next_backward:
                self.machine.play(kind, stage)  # raises: the order is the first thing to explain
            game.machine  # noqa: B018 (plays the moves)
        except rules.IllegalMove as error:
            return replace(self, refusal=f"Not now, because {error}.")
        return game

    @property
    def status(self) -> str:
        machine, calls = self.machine, self.schedule.forward_calls
        best = self.optimum.forward_calls
        if machine.next_backward < 0:
            verdict = "That is optimal." if calls == best else f"The optimum is {best}."
            return f"Done in {calls} forward calls. {verdict}"
        return f"{calls} forward call{'s' * (calls != 1)} so far; the optimum is {best}."

    def table(self) -> Table:
        yield "move", "stage"
        yield from (self.optimum if self.show_best else self.schedule).actions

    def __str__(self) -> str:
        machine = self.machine
        if machine.next_backward < 0:
            return self.status
        hand = "nothing" if machine.in_hand is None else f"x{machine.in_hand}"
        stored = ", ".join(f"x{i}" for i in sorted(machine.stored)) or "nothing"
        state = f"In hand: {hand}. Stored: {stored}. Next to reverse: stage {machine.next_backward}"
        return f"{state}. {self.status}\n{self.refusal}".rstrip()
