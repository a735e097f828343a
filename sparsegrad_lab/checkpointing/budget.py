"""`fit_budget`: measure a model's stages, plan a schedule, and train by it."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._torch_private import backward_pass, copy_hooks, members, uncompiled
from sparsegrad_lab.checkpointing.assumptions import Assumptions
from sparsegrad_lab.checkpointing.executor import Step, in_turn
from sparsegrad_lab.checkpointing.planners import store_all
from sparsegrad_lab.checkpointing.rotor import BudgetTooSmall, optimal
from sparsegrad_lab.checkpointing.schedule import Schedule
from sparsegrad_lab.checkpointing.stages import LOSS_BYTES, Profile, profile

MOST_MODULES = 256


class Scheduled(nn.Module):
    """A Sequential's modules, under the same names, with `schedule` for their training step."""

    def __init__(
        self,
        sequential: nn.Sequential,
        measured: Profile,
        schedule: Schedule,
        example: Tensor,
        budget: int,
    ) -> None:
        super().__init__()
        members(self).update(members(sequential))
        copy_hooks(sequential, self)
        self.training = sequential.training
        self.bounds, self.schedule, self.example_shape = measured.bounds, schedule, example.shape
        self.predicted_peak_bytes = measured.peak(schedule)
        self.assumed = Assumptions.of(self, example, measured, schedule, budget)

    def __setstate__(self, state: dict[str, Any]) -> None:
        room = LOSS_BYTES if state.pop("_counts_on_a_sum", False) else math.inf
        super().__setstate__(state)
        if "assumed" not in state:
            self.assumed = Assumptions.of_a_shape(self, self.example_shape, room)

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        modules = list(members(self).values())
        if not torch.is_grad_enabled():
            return in_turn(modules)(input)
        as_planned = backward_pass() is None and self.assumed.check(self, input)  # not in a replay
        stages = [in_turn(modules[a:b]) for a, b in pairwise(self.bounds)]
        output = Step(stages, self.schedule).forward(input)
        if as_planned:
            self.assumed.watch_loss(output)
        return output

    def extra_repr(self) -> str:
        return f"{self.schedule}, predicted peak {self.predicted_peak_bytes / 2**20:.1f} MiB"


def is_chain(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


def check_chain(name: str, model: nn.Sequential) -> None:
    _checks.module(name, model, nn.Sequential)
    if not is_chain(model) or not 0 < len(model) <= MOST_MODULES:
        raise ValueError(
            f"{name} must run 1 to {MOST_MODULES} modules in order, with no forward of its "
            f"own, got a {type(model).__name__} of {len(model)}; group them into blocks"
        )


def mean_square(output: Tensor) -> Tensor:
    return output.square().mean()


def plan(measured: Profile, budget: int) -> Schedule:
    chain, state = measured.chain, measured.replay_state + measured.lasting
    plain = store_all(len(chain.stages))
    plain_peak = measured.peak(plain)
    if plain_peak <= budget:
        return plain
    try:
        return optimal(chain, budget - state)
    except BudgetTooSmall as error:
        raise BudgetTooSmall(budget, min(error.smallest + state, plain_peak)) from None


def fit_budget(
    sequential: nn.Sequential,
    example: Tensor,
    budget_bytes: int,
    *,
    loss_fn: Callable[[Tensor], Tensor] | None = None,
) -> Scheduled:
    """A module with the same parameters whose forward and backward fit in `budget_bytes`.

    The budget is `measure`'s `peak_bytes` for input like `example`: activations, gradients and the
    loss, but not the parameters or the optimizer. A budget that cannot be met raises a ValueError
    with the smallest that can.

    `loss_fn(output)` is run once, to see what the loss needs. Without it the plan leaves room for
    a mean square. A step that may need more than was planned for gets a warning that says why.
    """
    check_chain("sequential", sequential)
    if not isinstance(example, Tensor):
        raise TypeError(f"example must be one input batch as a tensor, got {example!r:.80}")
    if isinstance(budget_bytes, float) and budget_bytes < float("inf"):
        budget_bytes = int(budget_bytes)  # 1.5 * 2**20 is a natural thing to write
    budget = _checks.integer("budget_bytes", budget_bytes, 0)
    measured = profile(sequential, list(sequential), example, loss_fn or mean_square)
    return Scheduled(sequential, measured, plan(measured, budget), example, budget)
