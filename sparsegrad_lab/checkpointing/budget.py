"""`fit_budget`: measure a model's stages, plan a schedule, and train by it."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import isqrt

import torch
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._ops import storage_of
from sparsegrad_lab._torch_private import members
from sparsegrad_lab.checkpointing.executor import Run
from sparsegrad_lab.checkpointing.planners import square_root, store_all
from sparsegrad_lab.checkpointing.rotor import BudgetTooSmall, optimal
from sparsegrad_lab.checkpointing.schedule import Schedule, simulate
from sparsegrad_lab.checkpointing.stages import Profile, profile

MOST_MODULES = 256


class Scheduled(nn.Module):
    """A Sequential's modules, under the same names, with `schedule` for their training step."""

    def __init__(
        self, sequential: nn.Sequential, measured: Profile, schedule: Schedule, example: Tensor
    ) -> None:
        super().__init__()
        members(self).update(members(sequential))
        self.training = sequential.training
        self.bounds, self.schedule, self.example_shape = measured.bounds, schedule, example.shape
        self.predicted_peak_bytes = measured.peak(schedule)
        self._counts_on_a_sum = not measured.chain.holds_output

    def forward(self, input: Tensor) -> Tensor:
        modules = list(members(self).values())
        if not torch.is_grad_enabled():
            return nn.Sequential(*modules).forward(input)
        stages = [nn.Sequential(*modules[a:b]).forward for a, b in pairwise(self.bounds)]
        if input.numel() > self.example_shape.numel():
            warnings.warn(
                f"input of shape {tuple(input.shape)} is larger than the example, "
                f"{tuple(self.example_shape)}, so the step may exceed its budget; "
                "call fit_budget again with the largest input",
                stacklevel=4,
            )
        output = Run(stages, self.schedule).forward(input)
        if self._counts_on_a_sum and output.requires_grad:
            output.register_hook(partial(_warn_unless_summed, weakref.ref(output)))
        return output

    def extra_repr(self) -> str:
        return f"{self.schedule}, predicted peak {self.predicted_peak_bytes / 2**20:.1f} MiB"


def _warn_unless_summed(output: weakref.ref[Tensor], grad: Tensor) -> None:
    if output() is not None or storage_of(grad).nbytes() > grad.element_size():
        warnings.warn(
            "this schedule was planned for model(x).sum().backward(). The loss needs more, or the "
            "output is kept, so the step may exceed its budget; pass loss_fn= to fit_budget",
            stacklevel=2,
        )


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
    chain, state = measured.chain, measured.replay_state
    plain = store_all(len(chain.stages))
    plain_peak = simulate(plain, chain).peak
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
    a mean square, unless plain equal segments would then replay less. In that case it leaves room
    only for `model(x).sum()`, and warns in backward if the loss turns out to need more.
    """
    check_chain("sequential", sequential)
    if not isinstance(example, Tensor):
        raise TypeError(f"example must be one input batch as a tensor, got {example!r:.80}")
    if isinstance(budget_bytes, float) and budget_bytes < float("inf"):
        budget_bytes = int(budget_bytes)  # 1.5 * 2**20 is a natural thing to write
    budget = _checks.integer("budget_bytes", budget_bytes, 0)
    measured = profile(sequential, list(sequential), example, loss_fn or mean_square)
    if loss_fn is torch.sum:
        measured = measured.for_a_sum()
    schedule = plan(measured, budget)
    if loss_fn is None and _segments_do_better(measured.for_a_sum(), schedule, budget):
        measured = measured.for_a_sum()
        schedule = plan(measured, budget)
    return Scheduled(sequential, measured, schedule, example)


def _segments_do_better(measured: Profile, schedule: Schedule, budget: int) -> bool:
    chain, n = measured.chain, len(measured.chain.stages)
    cost = simulate(schedule, chain).cost
    segmented = (square_root(n, count) for count in range(1, min(n, 3 * isqrt(n)) + 1))
    return any(measured.peak(s) <= budget and simulate(s, chain).cost < cost for s in segmented)
