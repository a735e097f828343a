"""`fit_budget`, and its search among the plans for a model that is no chain.

The search decides where to cut the model into blocks, whether to tile the head, and whether the
model keeps its KV cache.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.batches import arguments, tensors
from sparsegrad_lab.checkpointing.budget import chains
from sparsegrad_lab.checkpointing.budget.assumptions import Assumptions, by_name, in_training
from sparsegrad_lab.checkpointing.budget.blocks import cuts, natural
from sparsegrad_lab.checkpointing.budget.choices import Chooser, MeasuredPlan
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep, OutputLoss, example_step
from sparsegrad_lab.checkpointing.budget.fitted import fitted, given
from sparsegrad_lab.checkpointing.budget.floor import BudgetTooSmall, explain, unit_hint
from sparsegrad_lab.checkpointing.budget.plans import STORE, BlockPlan, Plan
from sparsegrad_lab.checkpointing.budget.recording import Recording

Model = TypeVar("Model", bound=nn.Module)


def fit_budget(
    model: Model,
    example: object,
    budget_bytes: int,
    *,
    loss_fn: OutputLoss | None = None,
) -> Model:
    """Returns the same model, with a forward and backward pass that fit in `budget_bytes`.

    `example` is the largest input that it will be given: a tensor, a tuple of arguments or a
    mapping of keywords. The budget is `measure`'s `peak_bytes`: activations, gradients and the
    loss, but not the parameters or the optimizer. One that cannot be met raises a ValueError with
    the smallest that can.

    `loss_fn(output)` is the loss that you train with. Without it the plan goes by the model's own
    loss, or else leaves room for a mean square. A step that may need more than was planned for
    gets a warning that says why.
    """
    checks.module("model", model)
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
    budget = checks.integer("budget_bytes", budget_bytes, 0)
    model, args = given(model), arguments(example)[0]
    if len(args) == 1 and isinstance(args[0], Tensor):
        example = args[0]
    with example_step(model, example, loss_fn) as step:
        plan = _plan(step, budget)
    return fitted(model, plan)


def _plan(step: ExampleStep, budget: int) -> Plan:
    """Returns a chain's plan if there is one that fits, and otherwise a plan for blocks."""
    try:
        plan = chains.plan_for(step, budget)
    except BudgetTooSmall as error:
        if not chains.has_inner_blocks(step):
            raise
        floor = error.args[1:]
    else:
        return plan or Search(step).plan(budget)
    try:
        return Search(step).plan(budget)
    except BudgetTooSmall as error:
        raise BudgetTooSmall(budget, *min(floor, error.args[1:])) from None


CUT_MARGIN = 1.15  # a cut's estimate may be this much above its real peak


class Search:
    """Finds plans for one model. It remembers what it measured, so a second budget is quicker."""

    def __init__(self, step: ExampleStep) -> None:
        self.step, self.recording = step, Recording(step)
        # From the plainest to the leanest, each with the least budget at which it is worth a try.
        self.choosers: dict[Chooser, float] = {}
        recordings = [self.recording, *self._without_a_cache()]
        for recording in recordings:
            peaks = {cut: cut.estimate() for cut in cuts(recording)}
            lowest = min(peaks, key=peaks.__getitem__)
            for cut in dict.fromkeys([natural([*peaks]), lowest]):
                is_last = recording is recordings[-1] and peaks[cut] <= CUT_MARGIN * peaks[lowest]
                least = 0 if is_last else peaks[cut] / CUT_MARGIN
                self.choosers[Chooser(step, cut, step.head)] = least
        self.untiled = Chooser(step, next(iter(self.choosers)).cut, None)

    def _without_a_cache(self) -> Iterator[Recording]:
        """Yields a recording with use_cache=False, if that drops a KV cache and keeps the loss.

        A cache in the output lasts through backward, and training has no use for it.
        """
        step, first = self.step, self.recording
        inputs = by_name(step.model.forward, *arguments(step.example))
        if first.has_a_cache and inputs.get("use_cache") is None:
            try:
                second = Recording(step, use_cache=False)
            except TypeError:
                return
            if not second.has_a_cache and math.isclose(first.loss, second.loss, rel_tol=1e-6):
                yield second

    def _candidates(self, budget: int) -> Iterator[MeasuredPlan]:
        """Yields measured plans, from the plainest to the leanest."""
        if self.step.head and self.recording.untiled_peak(self.step.head) <= budget:
            yield self.untiled.all(STORE)
        choosers = [chooser for chooser, least in self.choosers.items() if least <= budget]
        for chooser in choosers:
            yield chooser.best(budget)
        yield from choosers[-1].cheap_throughout()

    def plan(self, budget: int) -> BlockPlan:
        """Returns the first candidate that fits, or raises `BudgetTooSmall`."""
        model, example, misses = self.step.model, self.step.example, []
        for measured in self._candidates(budget):
            if measured.peak <= budget:
                room = measured.room_for_the_loss(budget)
                assumed = Assumptions.of(model, example, room, in_training(model))
                return replace(measured.plan, predicted_peak_bytes=measured.peak, assumed=assumed)
            misses.append(measured)
        leanest = min(misses, key=lambda miss: miss.peak)
        raise BudgetTooSmall(budget, leanest.peak, explain(*leanest.floor()))
