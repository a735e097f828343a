"""`fit_budget`: rehearse a model's step, plan it within some bytes, and train by that plan."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._torch_private import members
from sparsegrad_lab.batches import arguments, tensors
from sparsegrad_lab.checkpointing import chains
from sparsegrad_lab.checkpointing.assumptions import Assumptions
from sparsegrad_lab.checkpointing.fitted import fitted, fitted_class, given, own
from sparsegrad_lab.checkpointing.floor import BudgetTooSmall, unit_hint
from sparsegrad_lab.checkpointing.plans import ChainPlan, Plan
from sparsegrad_lab.checkpointing.rehearsal import OutputLoss, Rehearsal, rehearsing
from sparsegrad_lab.checkpointing.search import Search
from sparsegrad_lab.checkpointing.stages import LOSS_BYTES

Model = TypeVar("Model", bound=nn.Module)

_NOT_GIVEN: Any = None


def fit_budget(
    model: Model = _NOT_GIVEN,
    example: Any = _NOT_GIVEN,
    budget_bytes: int = _NOT_GIVEN,
    *,
    loss_fn: OutputLoss | None = None,
    sequential: Any = _NOT_GIVEN,
) -> Model:
    """The same model, with a forward and backward pass that fit in `budget_bytes`.

    `example` is the largest input that it will be given: a tensor, a tuple of arguments or a
    mapping of keywords. The budget is `measure`'s `peak_bytes`: activations, gradients and the
    loss, but not the parameters or the optimizer. One that cannot be met raises a ValueError with
    the smallest that can. `sequential` is another name for `model`.

    `loss_fn(output)` is the loss that you train with. Without it the plan goes by the model's own
    loss, or else leaves room for a mean square. A step that may need more than was planned for
    gets a warning that says why.
    """
    if model is not None and sequential is not None:
        raise TypeError("pass model or sequential, not both")
    model = sequential if model is None else model
    _checks.module("model", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model must be written in Python, got a ScriptModule; pass its source")
    if not tensors(example):
        raise TypeError(
            "example must be one input: a tensor, or a tuple or a mapping with tensors in it, got "
            f"{example!r:.80}"
        )
    if isinstance(budget_bytes, float) and budget_bytes < float("inf"):
        if 0 < budget_bytes < 1024:
            raise ValueError(
                f"budget_bytes is too small, got {budget_bytes}. {unit_hint(budget_bytes)}"
            )
        budget_bytes = int(budget_bytes)  # 1.5 * 2**20 is a natural thing to write
    budget = _checks.integer("budget_bytes", budget_bytes, 0)
    model, args = given(model), arguments(example)[0]
    if len(args) == 1 and isinstance(args[0], Tensor):
        example = args[0]
    with rehearsing(model, example, loss_fn) as rehearsal:
        plan = _plan(rehearsal, budget)
    return fitted(model, plan)


def _plan(rehearsal: Rehearsal, budget: int) -> Plan:
    try:
        plan = chains.plan_for(rehearsal, budget)
    except BudgetTooSmall as error:
        if not chains.has_inner_blocks(rehearsal):
            raise
        floor = error.args[1:]
    else:
        return plan or Search(rehearsal).plan(budget)
    try:
        return Search(rehearsal).plan(budget)
    except BudgetTooSmall as error:
        raise BudgetTooSmall(budget, *min(floor, error.args[1:])) from None


class Scheduled(fitted_class(nn.Sequential)):  # type: ignore[misc]
    """The class that earlier versions pickled a fitted chain under."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = "bounds", "schedule", "example_shape", "predicted_peak_bytes"
        fields, assumed = {name: state.pop(name) for name in names}, state.pop("assumed", None)
        room = LOSS_BYTES if state.pop("_counts_on_a_sum", False) else math.inf
        nn.Module.__setstate__(self, state)
        assumed = assumed or Assumptions.of_a_shape(self, fields["example_shape"], room)
        own(self)["plan"] = ChainPlan(names=tuple(members(self)), assumed=assumed, **fields)
