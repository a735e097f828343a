"""Running a schedule on real tensors.

Forward is the schedule's first sweep, in which each stage that is not recorded is a `Run` that
forgets. When the gradient reaches such a stage, the schedule is played on up to its backward move.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from sparsegrad_lab._internal.torch_private import graph_is_retained, uncompiled, version
from sparsegrad_lab.checkpointing.replay.checkpoint import Run
from sparsegrad_lab.checkpointing.replay.snapshot import require_unchanged
from sparsegrad_lab.checkpointing.schedule import Action, Schedule

Stage = Callable[[Tensor], Tensor]


def is_chain(model: nn.Module) -> bool:
    """Returns whether the model only calls its members in turn, when no plan has taken it over."""
    forward = getattr(getattr(model.forward, "before_the_plan", model.forward), "__func__", None)
    return isinstance(model, nn.Sequential) and forward is nn.Sequential.forward


def in_turn(modules: Sequence[Stage]) -> Stage:
    """Returns a function that calls the modules one after the other."""
    # A new nn.Sequential would do, but Ctrl+C can be lost while a module is being deleted.
    return partial(_call_each, *modules)


def _call_each(*modules_and_input: Any) -> Tensor:
    *modules, x = modules_and_input
    for module in modules:
        x = module(x)
    return x


def in_segments(schedule: Schedule, keeps_input: Sequence[bool]) -> tuple[list[slice], Schedule]:
    """Returns the runs of stages that always move together, and the same schedule for those.

    One replay of several stages is quicker than several replays. It holds its input to the end, so
    a segment begins with a stage that would keep its input anyway. A segment that is only stored
    stays short, because a step that runs out of memory may have to replay it after all.
    """
    runs, firsts = schedule.runs, [0]
    stored = {i for kind, i in schedule.actions if kind == "store"}
    for i in range(1, len(runs)):
        is_full = runs[i] == 1 and (i - firsts[-1]) ** 2 >= len(runs)
        if i in stored or runs[i] != runs[i - 1] or is_full or not keeps_input[firsts[-1]]:
            firsts.append(i)
    numbers = {first: number for number, first in enumerate(firsts)}
    actions = tuple(Action(kind, numbers[i]) for kind, i in schedule.actions if i in numbers)
    return [slice(*ends) for ends in pairwise([*firsts, len(runs)])], Schedule(actions)


class ScheduledPass:
    """One forward pass and its backward. It lives as long as a forgotten tensor is wanted."""

    def __init__(self, stages: list[Stage], schedule: Schedule, on_arrival: Callable) -> None:
        self.stages, self.actions, self.on_arrival = stages, schedule.actions, on_arrival
        self.runs: dict[int, Run[Tensor]] = {}
        self.stored: dict[int, tuple[Tensor, int]] = {}  # Each input has its version beside it.
        self.roots: dict[int, tuple[Tensor, int]] = {}  # No replay can make these inputs again.
        self.position: int | None = None  # It is None until the first sweep is over.

    def forward(self, x: Tensor, record: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Plays the first sweep, in which `record(i, x)` runs a stage that is not forgotten."""
        self.stored[0] = x.detach(), version(x)
        turn = next(n for n, action in enumerate(self.actions) if action.kind == "backward")
        for kind, i in self.actions[:turn]:
            if kind == "store":
                self.stored[i] = x.detach(), version(x)
            elif kind == "free":
                del self.stored[i]
            else:
                x = record(i, x) if kind == "record" else self._forget(i, x)
        self.roots = {i: kept for i, kept in self.stored.items() if i - 1 not in self.runs}
        self.position = turn
        return x

    def _forget(self, i: int, x: Tensor) -> Tensor:
        def arrive(grad: Tensor) -> None:
            if (alive := this()) is not None and alive.position is not None:
                alive.on_arrival()
                alive.play_until(i)

        this, node = weakref.ref(self), x.grad_fn
        self.runs[i] = Run(self.stages[i], refills_each_time=False)
        y, arguments = self.runs[i].forward((x,), {}, partial(self.play_until, i))
        if i in self.stored and arguments:  # It is a copy if the stage overwrote its input.
            self.stored[i] = arguments[0].detach(), version(arguments[0])
        if y.grad_fn is not None and y.grad_fn is not node:
            y.register_hook(arrive)
        return y

    @uncompiled
    def play_until(self, stage: int) -> None:
        """Plays the moves that come before `stage`'s backward."""
        position, self.position = self.position, len(self.actions)  # An error makes it start anew.
        if position is None or ("backward", stage) not in self.actions[position:]:
            position, self.stored = 0, dict(self.roots)  # This is a second backward pass.
        in_hand: Any = None
        while (action := self.actions[position]) != ("backward", stage):
            kind, i = action
            if kind == "store":
                if in_hand is not None:
                    self.stored[i] = in_hand, version(in_hand)
            elif kind == "free":
                self.stored.pop(i, None)
                if not graph_is_retained():
                    self.roots.pop(i, None)
            elif i not in self.runs:  # It was recorded in the first sweep, and kept its tensors.
                in_hand = None
            elif kind == "backward":
                in_hand = None
                self.runs[i].forget()  # Its placeholders are still alive under retain_graph.
            else:
                in_hand = require_unchanged(*self.stored[i]) if i in self.stored else in_hand
                if in_hand is not None:
                    in_hand = self.runs[i].replay([in_hand], fill=kind == "record", to_the_end=True)
                    in_hand = in_hand.detach()
            position += 1
        self.position = position
