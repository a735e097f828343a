"""`fit_budget`: rehearse a model's step, plan it within some bytes, and train by that plan."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._torch_private import members
from sparsegrad_lab.batches import arguments, tensors
from sparsegrad_lab.checkpointing import chains
from sparsegrad_lab.checkpointing.assumptions import Assumptions, by_name, in_training
from sparsegrad_lab.checkpointing.blocks import cuts, natural
from sparsegrad_lab.checkpointing.chains import MOST_MODULES, check_chain, is_chain  # noqa: F401
from sparsegrad_lab.checkpointing.choices import Chooser, Trial
from sparsegrad_lab.checkpointing.fitted import fitted, fitted_class, given, own
from sparsegrad_lab.checkpointing.floor import BudgetTooSmall, explain
from sparsegrad_lab.checkpointing.plans import STORE, BlockPlan, ChainPlan, Plan
from sparsegrad_lab.checkpointing.recording import Recording
from sparsegrad_lab.checkpointing.rehearsal import OutputLoss, Rehearsal, rehearsing
from sparsegrad_lab.checkpointing.stages import LOSS_BYTES

Model = TypeVar("Model", bound=nn.Module)

ROUGHLY = 1.15  # a cut's estimate may be this much above its real peak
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
        return plan or _by_blocks(rehearsal, budget)
    try:
        return _by_blocks(rehearsal, budget)
    except BudgetTooSmall as error:
        raise BudgetTooSmall(budget, *min(floor, error.args[1:])) from None


def _by_blocks(rehearsal: Rehearsal, budget: int) -> BlockPlan:
    misses: list[Trial] = []
    for chooser in _choosers(rehearsal, budget):
        if (head := chooser.head) and chooser.plain_peak + 2 * head.bytes <= budget:  # it may fit
            untiled = Chooser(rehearsal, chooser.cut, None).all(STORE)
            if untiled.peak <= budget:
                return _settled(rehearsal, untiled, budget)
        if (trial := chooser.best(budget)).peak <= budget:
            return _settled(rehearsal, trial, budget)
        misses.append(trial)
    leanest = min(misses, key=lambda trial: trial.peak)
    raise BudgetTooSmall(budget, leanest.peak, explain(*leanest.floor()))


def _choosers(rehearsal: Rehearsal, budget: int) -> Iterator[Chooser]:
    """From the plainest to the leanest: the natural blocks or the best, with a cache or without."""
    first = Recording(rehearsal)
    recordings = [first, *_without_a_cache(rehearsal, first)]
    for recording in recordings:
        found = cuts(recording)
        peaks = {cut: cut.estimate() for cut in found}
        for cut in dict.fromkeys([natural(found), min(found, key=peaks.__getitem__)]):
            is_last = recording is recordings[-1] and peaks[cut] <= ROUGHLY * min(peaks.values())
            if peaks[cut] <= ROUGHLY * budget or is_last:
                yield Chooser(rehearsal, cut, rehearsal.head)


def _without_a_cache(rehearsal: Rehearsal, first: Recording) -> Iterator[Recording]:
    """A KV cache in the output lasts through backward, and a training step has no use for it."""
    inputs = by_name(rehearsal.model.forward, *arguments(rehearsal.example))
    if first.has_a_cache and inputs.get("use_cache") is None:
        try:
            second = Recording(rehearsal, use_cache=False)
        except TypeError:
            return
        if not second.has_a_cache and math.isclose(first.loss, second.loss, rel_tol=1e-6):
            yield second


def _settled(rehearsal: Rehearsal, trial: Trial, budget: int) -> BlockPlan:
    model, room = rehearsal.model, trial.room_for_the_loss(budget)
    assumed = Assumptions.of(model, rehearsal.example, room, in_training(model))
    return replace(trial.plan, predicted_peak_bytes=trial.peak, assumed=assumed)


class Scheduled(fitted_class(nn.Sequential)):  # type: ignore[misc]
    """The class that earlier versions pickled a fitted chain under."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = "bounds", "schedule", "example_shape", "predicted_peak_bytes"
        fields, assumed = {name: state.pop(name) for name in names}, state.pop("assumed", None)
        room = LOSS_BYTES if state.pop("_counts_on_a_sum", False) else math.inf
        nn.Module.__setstate__(self, state)
        assumed = assumed or Assumptions.of_a_shape(self, fields["example_shape"], room)
        own(self)["plan"] = ChainPlan(names=tuple(members(self)), assumed=assumed, **fields)
