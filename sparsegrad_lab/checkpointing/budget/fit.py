"""`fit_budget`: its search from the plain step to the leanest plan, and its refusal."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.units import UNIT_HINT, format_bytes, parse_bytes
from sparsegrad_lab.batches import arguments, count, tensors
from sparsegrad_lab.checkpointing.budget import blocks, chains, choices, fitted, plans
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep, OutputLoss, example_step
from sparsegrad_lab.checkpointing.budget.measuring import TEMPORARIES, Candidate, Measured
from sparsegrad_lab.checkpointing.budget.recording import Recording, size_of
from sparsegrad_lab.checkpointing.head.deferred import COPIES
from sparsegrad_lab.checkpointing.head.tiled import tile_rows
from sparsegrad_lab.checkpointing.replay.checks import ReplayMismatch
from sparsegrad_lab.checkpointing.schedule import store_all

Model = TypeVar("Model", bound=nn.Module)

MARGIN = 1.15  # An estimate from the recording may be this much above the real peak.


def fit_budget(
    model: Model,
    example: object,
    budget_bytes: float | str,
    *,
    loss_fn: OutputLoss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> Model:
    """Returns the same model, with a training step that fits in `budget_bytes`.

    `example` is the largest input that it will be given: a tensor, a tuple of arguments or a
    mapping of keywords. The budget is a number, or a text such as "1.5 GiB". It covers activations,
    gradients and the loss, as `measure`'s `peak_bytes` does. With `optimizer` it also covers the
    weights, the optimizer's state and its update. One that cannot be met raises a ValueError with
    the smallest that can.

    `loss_fn(output)` is the loss that you train with. Without it the plan goes by the model's own
    loss, or else leaves room for a mean square. A step that needs more than the example did
    replays more. If it still exceeds the budget, a warning says by how much, and why.
    """
    budget = parse_bytes("budget_bytes", budget_bytes)
    model, args = fitted.given(model), arguments(example)[0]
    if len(args) == 1 and isinstance(args[0], Tensor):
        example = args[0]
    with example_step(model, example, loss_fn, budget, optimizer) as step:
        return fitted.fitted(model, Search(step).plan(budget))


def _plain_step(
    step: ExampleStep, cut: blocks.Cut, chains: Any, evictable: bool, exact: bool = False
) -> Candidate:
    """Returns the step that replays nothing, as measured."""
    plan = choices.uniform(step, cut, plans.STORE)
    with suppress(ReplayMismatch):  # A chain that cannot be replayed still runs as it is.
        if chains:
            planner = chains(math.inf)
            plan = planner.plan(store_all(len(planner.chain.stages)))
    plan = replace(plan, head=None, keywords={}, evictable=evictable)
    found = Measured(step, plan, math.inf, exact).candidate()
    kept = sum(cut.kept(block, block.saves) for block in cut.blocks if evictable and plan.blocks)
    least = min(max(found.peak - kept, cut.estimate), found.peak)
    return found._replace(plan=replace(found.plan, least=least))


class Search:
    """Finds plans for one model. It remembers what it measured, so a second budget is quicker.

    `natural` is the cut into blocks that one would make by hand, and `lowest` is the one that needs
    the least memory. `chains` is None unless the model is a chain.
    """

    def __init__(self, step: ExampleStep) -> None:
        self.step, self.recording = step, Recording(step, use_cache=not step.cache)
        self.natural = blocks.natural(found := blocks.cuts(self.recording))
        self.lowest = min(self.natural, *found, key=lambda cut: cut.estimate)
        planner = cache(partial(chains.Chains, step, self.recording))
        self.chains: Any = planner if any(chains.bounds(self.recording)) else None
        self.chooser = cache(partial(choices.Chooser, step))
        self.plain = cache(partial(_plain_step, step, self.natural, self.chains))

    def plan(self, budget: int) -> plans.Plan:
        """Returns the first candidate that fits, or raises `BudgetTooSmall`."""
        misses, room = list[Candidate](), budget - self.step.held
        for candidate in chain(self._plain_steps(room), self._leaner_steps(room, misses)):
            if candidate.peak <= room:
                return self.finished(candidate.plan, budget)
            misses.append(candidate)
        raise self._refusal(budget, min(misses, key=lambda miss: miss.peak))

    def finished(self, plan: plans.Plan, budget: int) -> plans.Plan:
        """Returns the plan with all that its watch needs to know."""
        step, peak = self.step, plan.predicted_peak_bytes + self.step.held
        tighter = replace(plan, keywords=self.recording.keywords)
        is_coarse = plan.calls == choices.uniform(step, self.natural, plans.STORE).calls
        if plan.blocks and is_coarse and MARGIN * self.lowest.estimate < self.natural.estimate:
            tighter = choices.uniform(step, self.lowest, plans.STORE)
        tighter = replace(tighter, head=plan.head or step.head, evictable=True)
        plan = replace(plan, tighter=tighter, budget=budget, predicted_peak_bytes=peak)
        plan = replace(plan, example_shape=max(tensors(step.example), key=torch.numel).shape)
        return replace(plan, inputs=step.inputs, optimizer=step.optimizer, ops=dict(step.ops))

    def _plain_steps(self, budget: int) -> Iterator[Candidate]:
        """Yields the forms of the plain step, unless it is too large even to be measured."""
        step, recording = self.step, self.recording
        logits = (COPIES + recording.returns_logits) * step.head.bytes if step.head else 0
        saved = size_of(recording.root.saves) + logits
        if max(blocks.Cut(recording, []).estimate, saved) > MARGIN * budget:
            return
        near = self.plain(evictable=True)
        if 2 * near.peak <= budget:  # Even two forward passes fit, so no block will be evicted.
            yield near._replace(plan=replace(near.plan, evictable=False, least=near.peak))
        yield near
        if near.peak <= 2 * budget:  # It may fit if the blocks keep nothing for a replay.
            yield (near := self.plain(evictable=False))
        if near.peak <= budget + step.uncounted:  # Only the profiler can tell.
            yield self.plain(evictable=False, exact=True)

    def _leaner_steps(self, budget: int, misses: list[Candidate]) -> Iterator[Candidate]:
        """Yields plans that replay, with the leanest last. Each is measured when it is reached."""
        step, recording, lowest = self.step, self.recording, self.lowest
        if self.chains:
            yield from (self.chains(limit).best(budget) for limit in self._tile_limits(budget, 0))
        for cut in self.natural, lowest:
            may_be_the_floor = all(cut.estimate < miss.peak for miss in misses if miss.plan.moves)
            if cut.estimate <= MARGIN * max(budget, lowest.estimate * may_be_the_floor):
                limits = self._tile_limits(budget, cut.estimate)
                yield from (self.chooser(cut, limit).best(budget) for limit in limits)
        # A forward with few blocks may still gain from `recompute` around the whole of it.
        if size_of(recording.cheap(recording.root)[0]) < lowest.activations(recording.now):
            whole = (plans.Block("", 0, None, plans.CHEAP),)
            plan = replace(choices.uniform(step, lowest, plans.CHEAP), blocks=whole, calls={"": 1})
            yield Measured(step, plan, lowest.estimate).candidate()

    def _tile_limits(self, budget: int, estimate: int) -> list[float]:
        """Returns the memory that a head's tile may fill: the budget's, and then the floor's."""
        if (head := self.step.head) is None:
            return [math.inf]
        is_ample = budget >= estimate + (1 + COPIES) * 4 * head.classes * tile_rows(*head[1:3])
        return [math.inf if is_ample else max(budget, estimate), estimate]

    def _refusal(self, budget: int, leanest: Candidate) -> "BudgetTooSmall":
        """Returns an error that lists the parts of the floor, with remedies for the large ones."""
        optimizer, smallest = self.step.optimizer, self.step.held + leanest.peak
        parts = {"weights": self.step.held - optimizer.state, "optimizer state": optimizer.state}
        parts |= leanest.parts
        parts["activations"] = smallest - sum(parts.values())
        remedies = {
            "weights": "keep the weights in a smaller dtype",
            "optimizer state": "choose an optimizer with less state, such as Adafactor",
            TEMPORARIES: "give the optimizer fused=True" * optimizer.can_fuse,
            "gradients": "freeze some layers" + ", or use step_in_backward" * (not self.step.freed),
            "activations": f"use a smaller {'batch' if count(self.step.example) > 1 else 'input'}",
        }
        ranked = sorted((p for p in parts if parts[p] > smallest / 50), key=lambda p: -parts[p])
        why = "; ".join(f"{format_bytes(parts[part])} of {part}" for part in ranked)
        ways = [remedies[p] for p in ranked if parts[p] > smallest / 15 and remedies.get(p)]
        why += f". To lower it, {', or '.join(ways)}" * bool(ways)
        why = f"With that budget, the peak is at {leanest.where}, and consists of {why}"
        why = UNIT_HINT.format(budget) if 1 < budget < 1024 else why
        floor = f"the smallest possible budget is {smallest} bytes ({format_bytes(smallest)})"
        return BudgetTooSmall(f"budget_bytes={budget} cannot be met: {floor}. {why}", smallest)


class BudgetTooSmall(ValueError):
    """No plan fits. `smallest` is the least budget for which one does."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest
