"""Revolve's problem as a game: reverse a chain with few slots and few forward calls."""

from dataclasses import dataclass, replace

import sparsegrad_lab as sg
from sparsegrad_lab.checkpointing.schedule import (
    Action,
    Chain,
    IllegalMove,
    Machine,
    Schedule,
    Stage,
)
from sparsegrad_lab.labs._shared.calls import Call, call

MOVES = ("forward", "store", "free", "backward")


@dataclass(frozen=True)
class Game:
    steps: int
    slots: int
    moves: tuple[Action, ...] = ()
    refusal: str = ""  # why the last move tried was not made
    show_best: bool = False

    @property
    def schedule(self) -> Schedule:
        """A player's backward includes the forward call that records its stage."""
        actions: list[Action] = []
        for move in self.moves:
            actions += [Action("record", move.stage), move] if move.kind == "backward" else [move]
        return Schedule(tuple(actions))

    @property
    def best(self) -> Call[Schedule]:
        return call(sg.revolve, self.steps, self.slots).named("schedule")

    @property
    def machine(self) -> Machine:
        machine = Machine(Chain([Stage()] * self.steps), self.slots)
        for action in self.schedule.actions:
            machine.play(*action)
        return machine

    def after(self, kind: str, stage: int) -> "Game":
        game = replace(self, moves=(*self.moves, Action(kind, stage)), refusal="")
        try:
            if kind == "backward" and stage != self.machine.next_backward:
                self.machine.play(kind, stage)  # the order is the first thing to explain
            game.machine  # noqa: B018 (plays the moves)
        except IllegalMove as error:
            return replace(self, refusal=f"Not allowed: {error}.")
        return game

    def __str__(self) -> str:
        machine, calls = self.machine, self.schedule.forward_calls
        best = self.best.run().forward_calls
        if machine.next_backward < 0:
            verdict = "That is optimal." if calls == best else f"The optimum is {best}."
            return f"Done in {calls} forward calls. {verdict}"
        hand = "nothing" if machine.in_hand is None else f"x{machine.in_hand}"
        stored = ", ".join(f"x{i}" for i in sorted(machine.stored)) or "nothing"
        usable = {*machine.stored, self.steps if machine.in_hand is None else machine.in_hand}
        stuck = min(usable) > machine.next_backward
        advice = (
            "No way back to it: undo." if stuck else f"{calls} calls so far; the optimum is {best}."
        )
        state = (
            f"In hand: {hand}. Stored: {stored}. Next to reverse: stage {machine.next_backward}. "
        )
        return "\n".join(filter(None, [state + advice, self.refusal]))
