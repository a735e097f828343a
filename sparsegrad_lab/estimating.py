"""`estimate`: the memory and the FLOPs of a training step, before anything is allocated.

For the time of one step the model gets fake weights (see `meters/fakes.py`), and a new optimizer of
the user's class is built for those. Then the real code runs: forward, the loss, backward and the
update. So the estimate knows no architecture, and follows whatever the model does.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.objects import tensors_inside
from sparsegrad_lab._internal.ops import Args, leaves_among, nodes_under
from sparsegrad_lab._internal.state import gradients_set_aside, private_rng, replaced, snapshot_of
from sparsegrad_lab._internal.units import GIB, bytes_unit, parse_bytes
from sparsegrad_lab.batches import count, each_tensor, forward, take, tensors
from sparsegrad_lab.checkpointing.budget import example_step, fitted
from sparsegrad_lab.checkpointing.replay.contexts import Contexts
from sparsegrad_lab.meters import optimizers
from sparsegrad_lab.meters.fakes import NEEDS_VALUES, WithoutData
from sparsegrad_lab.meters.flops import counting_flops
from sparsegrad_lab.meters.ledger import Block
from sparsegrad_lab.meters.memory import KINDS, MemoryEvent, summed_up
from sparsegrad_lab.updates import Updater, updaters

MOST_SAMPLES = 2**32


@dataclass(frozen=True, repr=False)
class Estimate:
    """What a training step would take. It prints as a table of `parts`."""

    peak_bytes: int  # The step's own tensors hold this much at most, as in `measure`.
    total_bytes: int  # This adds the weights and the optimizer's state.
    parts: dict[str, int]  # They add up to the total, and go by `measure`'s kinds.
    output_bytes: int  # A loop that keeps the output in a variable needs this much more.
    flops: int
    timeline: tuple[MemoryEvent, ...]
    step: "_Step" = field(compare=False)

    def __repr__(self) -> str:
        phase = max(self.timeline, key=lambda event: event.live_bytes).phase
        title = f"A step of {self.flops / 1e9:,.1f} GFLOP, at its peak in the {phase} phase"
        name, unit = ("GiB", GIB) if self.total_bytes >= GIB else bytes_unit(self.total_bytes)
        rows = self.parts | {"total": self.total_bytes}
        lines = [f"  {part:16}{size / unit:8.2f} {name}" for part, size in rows.items() if size]
        if self.output_bytes > self.total_bytes / 100:
            lines += [
                f"Keeping the output in a variable adds {self.output_bytes / unit:.2f} {name}"
            ]
        return "\n".join([title, *lines])

    def largest_batch(self, budget: float | str) -> int:
        """Returns the most samples whose `total_bytes` are within the budget, or 0 if none fit.

        It repeats the example's samples, and estimates a few sizes. The total grows along straight
        lines, so each guess comes from the line through the last two.
        """
        limit, fits, too_many = parse_bytes("budget", budget), 0, math.inf
        points = [(0, 0), (checks.integer("the example's samples", self.step.samples, 1), 0)]
        while too_many - fits > 1:
            samples = points[-1][0]
            checks.at_most("the batch that fits", samples, MOST_SAMPLES, "use a smaller budget")
            points[-1] = samples, (total := self.step.total_bytes(samples))
            fits, too_many = (samples, too_many) if total <= limit else (fits, samples)
            slope = (total - points[-2][1]) / (samples - points[-2][0])
            guess = min(8 * fits, (fits + too_many) / 2)
            if slope > 0 and len(points) < 10:  # After that, halving is surer.
                guess = samples + (limit - total) / slope
            points.append((int(min(max(guess, fits + 1), too_many - 1)), 0))
        return fits


def estimate(
    model: nn.Module,
    example: object,
    *,
    loss_fn: example_step.OutputLoss | None = None,
    optimizer: Optimizer | None = None,
) -> Estimate:
    """Returns the memory and the FLOPs of a training step, which it runs on tensors with no data.

    The arguments are those of `fit_budget`, but the model may be on the meta device. The step is
    `loss_fn(model(example)).backward()`, followed by the optimizer's update. To estimate for
    autocast or for `step_in_backward`, call this under that context. It changes nothing.
    """
    checks.optional_function("loss_fn", loss_fn)
    with example_step.in_training(model, example):
        if any(map(fitted.plan_of, model.modules())):
            raise TypeError(
                "model must have no plan, got a result of fit_budget. That has been measured, and "
                "its peak is model.predicted_peak_bytes"
            )
        optimizer = optimizer or next((updater.optimizer for updater in updaters()), None)
        step = _Step(model, example, loss_fn or example_step.usual_loss, optimizer)
    try:
        return step.run(step.samples)
    except RuntimeError as error:
        if "numpy()" not in str(error):  # Sparse layers choose their entries in NumPy.
            raise
        raise ValueError(NEEDS_VALUES.format(".numpy()")) from error


class _Changing(private.TransparentMode):
    """A function mode that hands each torch function `change(x)` in place of each tensor x."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change = change

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        return func(*each_tensor(self.change, args), **each_tensor(self.change, kwargs or {}))


class _Step:
    """A training step on fake weights, which can run at any batch size.

    It keeps the model's attributes and the contexts as they are now, so later changes do not count.
    """

    def __init__(self, model: nn.Module, example: object, loss_fn: Any, optimizer: Any) -> None:
        self.model, self.loss_fn, self.samples = model, loss_fn, count(example)
        weights = [*model.parameters(), *model.buffers()]
        real = (x.device for x in weights + tensors(example) if not x.is_meta)
        self.mode, self.contexts = WithoutData(next(real, torch.device("cpu"))), Contexts()
        self.caches_casts = torch.is_autocast_cache_enabled()
        self.in_backward = any(updater.optimizer is optimizer for updater in updaters())
        self.stand_in, self.optimizer = cache(self._stand_in), None
        self.stepped: dict[Tensor, object] = {}  # It has the state of each weight that is updated.
        with self.mode, private.without_autocast(), private_rng(), snapshot_of(model).restored():
            self.example = each_tensor(self.stand_in, example)
            for module in model.modules():
                tables = getattr(module, private.PARAMETERS), getattr(module, private.BUFFERS)
                for table in *tables, vars(module):
                    table |= {k: self.stand_in(x) for k, x in table.items() if torch.is_tensor(x)}
            self.snapshot = snapshot_of(model)
            if optimizer is not None:
                self.optimizer = self._twin(optimizer)
                weights += optimizers.trained_by(optimizer)
        dense = (x for x in dict.fromkeys(weights) if x.layout == torch.strided)
        self.weights = [Block(x.nbytes, "parameters", "", "before") for x in dense]

    def _stand_in(self, x: Tensor) -> Tensor:
        """Returns a fake for a weight, and else a copy, which has its values if it is small."""
        if isinstance(x, nn.Parameter):
            return nn.Parameter(self.mode.fake(x), x.requires_grad)
        if x.requires_grad:
            return self.mode.fake(x).requires_grad_()
        return x.clone() if x.layout == torch.strided else x

    def _twin(self, optimizer: Optimizer) -> Optimizer:
        """Returns an optimizer for the fake weights, with the state of a few steps."""
        optimizers.check_optimizer(optimizer)
        groups = [(g, [*map(self.stand_in, g["params"])]) for g in optimizer.param_groups]
        twin = optimizers.twin_of(optimizer, groups)

        def step() -> None:
            used = (p for p in optimizers.trained_by(twin) if p.grad is not None)
            self.stepped |= {p: twin.state[p] for p in used}
            with replaced(vars(self.mode), "updating", True):
                type(twin).step(twin)

        twin.step = step
        # A state has no values, so like weights can share one. That saves most of a first step.
        firsts: dict[object, Tensor] = {}
        like = {
            p: firsts.setdefault((id(group), p.shape, p.dtype), p)
            for group in twin.param_groups
            for p in group["params"]
            if p.requires_grad
        }
        for p in firsts.values():
            optimizers.give_gradient(twin, p, torch.empty_like(p))
        twin.step()
        twin.zero_grad()
        for p, first in like.items():
            twin.state[p] = twin.state[first]
            optimizers.skip_warm_up(twin.state[p])
        return twin

    def total_bytes(self, samples: int) -> int:
        """Returns the total at this batch size. The loss may have labels, which must grow too."""
        with suppress(Exception):
            return self.run(samples, has_labels=samples != self.samples).total_bytes
        try:
            return self.run(samples).total_bytes
        except Exception as error:
            error.add_note(f"This came from the example, repeated or cut to a batch of {samples}")
            raise

    def run(self, samples: int, has_labels: bool = False) -> Estimate:
        mode, optimizer, self.stepped = self.mode, self.optimizer, {}

        def resized(batch: Any) -> Any:
            is_other = count(batch) == self.samples != samples
            return take(batch, torch.arange(samples) % self.samples) if is_other else batch

        def for_the_loss(x: Tensor) -> Tensor:
            if isinstance(x, private.FakeTensor) or mode.block_of(x):
                return x
            x = self.stand_in(x) if x.requires_grad else x
            return resized(x) if has_labels and not isinstance(x, nn.Parameter) else x

        with ExitStack() as stack:
            for context in self.contexts.restored(), self.snapshot.restored(), private_rng(), mode:
                stack.enter_context(context)
            stack.enter_context(private.without_compiler())
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(self.caches_casts)
            for updater in updaters():  # The user's optimizer must not step.
                stack.enter_context(replaced(vars(updater), "stand_in", id))
            inputs = each_tensor(Tensor.clone, resized(self.example))
            mode.catch_up()
            mode.ledger.entries, counter = [], stack.enter_context(counting_flops())
            output = forward(self.model, inputs)
            with _Changing(for_the_loss):
                loss = example_step.checked(self.loss_fn(output))
            kept, output = {*map(mode.block_of, tensors_inside(output))}, None
            torch.clear_autocast_cache()
            stack.enter_context(gradients_set_aside(leaves_among(nodes_under([loss.grad_fn]))))
            stack.enter_context(private.without_autocast())
            with Updater(optimizer) if optimizer and self.in_backward else ExitStack():
                loss.backward()
            if optimizer:
                optimizer.step()
            mode.catch_up()
            return self._summed_up(kept, counter.flops)

    def _summed_up(self, kept: set[Block | None], flops: int) -> Estimate:
        """Returns the estimate from the ledger. `kept` has the blocks of the model's output."""
        ledger, states = self.mode.ledger, tensors([*self.stepped.values()])
        floor = self.weights + [Block(x.nbytes, "optimizer state", "", "before") for x in states]
        ledger.old = dict(enumerate(floor))
        made = {block for _, block, sign in ledger.entries if sign > 0}
        ledger.entries = [entry for entry in ledger.entries if entry[1] in made]
        memory, parts = summed_up(ledger), dict.fromkeys(KINDS, 0)
        totals = [event.live_bytes for event in memory.timeline]
        for event in memory.timeline[: totals.index(max(totals)) + 1]:
            parts[event.kind] += event.bytes
        changes = (b.size * sign for _, b, sign in ledger.entries if sign > 0 or b not in kept)
        more = max(accumulate(changes)) - memory.peak_bytes
        return Estimate(memory.peak_bytes, max(totals), parts, more, flops, memory.timeline, self)
