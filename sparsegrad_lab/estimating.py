"""`estimate`: the memory and the FLOPs of a training step, before anything is allocated.

For the time of one step the model gets fake weights (see `meters/fakes.py`), and a new optimizer of
the user's class is built for those. Then the real code runs: forward, the loss, backward and the
update. So the estimate knows no architecture, and follows whatever the model does.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from sparsegrad_lab._internal import checks, state
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.objects import ObjectSnapshot, tensors_inside
from sparsegrad_lab._internal.ops import Args, leaves_among, nodes_under
from sparsegrad_lab._internal.units import GIB, bytes_unit, parse_bytes
from sparsegrad_lab.batches import count, each_tensor, forward, take, tensors
from sparsegrad_lab.checkpointing.budget import example_step, fitted
from sparsegrad_lab.checkpointing.replay.contexts import Contexts
from sparsegrad_lab.meters import optimizers
from sparsegrad_lab.meters.fakes import NEEDS_VALUES, WithoutData
from sparsegrad_lab.meters.flops import counting_flops
from sparsegrad_lab.meters.ledger import Block
from sparsegrad_lab.meters.memory import KINDS, MemoryEvent, summed_up
from sparsegrad_lab.updates import Updater, optimizer_in_use, updaters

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
        samples = checks.integer("the example's samples", self.step.samples, 1)
        points: list[tuple[int, float]] = [(0, 0), (samples, self.total_bytes)]
        while True:
            (before, total_before), (samples, total) = points[-2:]
            fits, too_many = (samples, too_many) if total <= limit else (fits, samples)
            if too_many - fits <= 1:
                return fits
            slope = (total - total_before) / (samples - before)
            guess = min(8 * fits, (fits + too_many) / 2)
            if 0 < slope < math.inf and len(points) < 10:  # After that, halving is surer.
                guess = samples + (limit - total) / slope
            samples = int(min(max(guess, fits + 1), too_many - 1))
            checks.at_most("the batch that fits", samples, MOST_SAMPLES, "use a smaller budget")
            points.append((samples, self.step.total_bytes(samples)))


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
    example_step.check_step(model, example)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("model must contain no ScriptModule; use the Python module it came from")
    if any(map(fitted.plan_of, model.modules())):
        raise TypeError(
            "model must not be a result of fit_budget, which has already been measured. Read "
            "model.predicted_peak_bytes, or pass the model that you gave to fit_budget"
        )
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
        self.mode = WithoutData(next(real, torch.device("cpu")))
        self.caches_casts = torch.is_autocast_cache_enabled()
        optimizer, self.in_backward = optimizer_in_use(optimizer)
        self.stand_in, self.optimizer = cache(self._stand_in), None
        self.stepped: dict[Tensor, object] = {}  # It has the state of each weight that is updated.
        present = state.snapshot_of(model)
        with self.mode, state.private_rng(), present.restored():
            self.example = each_tensor(self.stand_in, example)
            for module in model.modules():
                for name, value in [*vars(module).items()]:  # Its parameters are in one of these.
                    if isinstance(value, Tensor | dict | list | tuple) and tensors(value):
                        vars(module)[name] = each_tensor(self.stand_in, value)
            with example_step.in_training(model, example):  # A model's `train` may need a device.
                self.snapshot, self.contexts = state.snapshot_of(model), Contexts()
            if optimizer is not None:
                self.optimizer = self._twin(optimizer)
                weights += optimizers.trained_by(optimizer)
        dense = (x for x in dict.fromkeys(weights) if x.layout == torch.strided)
        self.weights = [Block(x.nbytes, "parameters", "", "before") for x in dense]

    def _stand_in(self, x: Tensor) -> Tensor:
        """Returns a fake for a weight. A counter is copied, so that it may count with values."""
        if isinstance(x, nn.Parameter):
            return nn.Parameter(self.mode.fake(x), x.requires_grad)
        if x.requires_grad or x.is_meta:
            return self.mode.fake(x).requires_grad_(x.requires_grad)
        return x.clone() if x.numel() == 1 else x

    def _twin(self, optimizer: Optimizer) -> Optimizer:
        """Returns an optimizer for the fake weights, with the state of a few steps."""
        optimizers.check_optimizer(optimizer)
        groups = [(g, [*map(self.stand_in, g["params"])]) for g in optimizer.param_groups]
        twin = optimizers.twin_of(optimizer, groups)

        def step() -> None:
            used = (p for p in optimizers.trained_by(twin) if p.grad is not None)
            self.stepped |= {p: twin.state[p] for p in used}
            with state.replaced(vars(self.mode), "updating", True), private.without_autocast():
                type(twin).step(twin)

        twin.step = step
        # A state has no values, so weights of one shape can share it, which saves time.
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
        for p in firsts.values():
            optimizers.skip_warm_up(twin.state[p])
        twin.state.update({p: twin.state[first] for p, first in like.items()})
        return twin

    def total_bytes(self, samples: int) -> float:
        """Returns the total at this batch size. Labels that the loss holds have to grow too.

        Labels are as long as the batch, but class weights may be too. So we try each kind in turn.
        """
        for is_label in lambda x: x.dim() > 1 or not x.is_floating_point(), lambda x: True:
            with suppress(Exception):
                return self.run(samples, is_label).total_bytes
        try:
            return self.run(samples).total_bytes
        except Exception as error:
            if samples == 1:  # Batch norm may need two.
                return math.inf
            error.add_note(
                f"This came from a batch of {samples}, which was made by repeating or cutting the "
                f"rows of each tensor in the example whose first dimension is {self.samples}"
            )
            raise

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Inside, the model has its fake weights. What the step does to any object is undone."""
        before = ObjectSnapshot()
        before.record_callable(self.loss_fn)
        before.record_arguments(self.example, lambda x: x)
        with ExitStack() as stack:
            stack.enter_context(self.mode)
            stack.enter_context(self.contexts.restored())
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(self.caches_casts)
            stack.enter_context(self.snapshot.restored())
            stack.callback(before.restore)
            stack.enter_context(
                register_module_forward_pre_hook(lambda m, _: before.record_module(m))
            )
            stack.callback(lambda: state.set_random_state(self.mode.random))
            for updater in updaters():  # The user's optimizer must not step.
                stack.enter_context(state.replaced(vars(updater), "stand_in", id))
            with state.private_rng(), state.other_rngs_kept(), private.without_compiler():
                yield

    def run(self, samples: int, is_label: Callable[[Tensor], bool] = lambda x: False) -> Estimate:
        mode, optimizer, self.stepped, self.mode.random = self.mode, self.optimizer, {}, {}

        def resized(batch: Any) -> Any:
            is_other = count(batch) == self.samples != samples
            return take(batch, torch.arange(samples) % self.samples) if is_other else batch

        def for_the_loss(x: Tensor) -> Tensor:
            if isinstance(x, private.FakeTensor) or mode.block_of(x):
                return x
            if isinstance(x, nn.Parameter):
                return self.stand_in(x)
            x = self.stand_in(x) if x.requires_grad else x
            return resized(x) if is_label(x) else x

        with self._leaving_no_trace(), counting_flops() as counter:
            inputs = each_tensor(Tensor.clone, resized(self.example))
            mode.catch_up()
            mode.ledger.entries = []
            output = forward(self.model, inputs)
            with _Changing(for_the_loss):
                loss = example_step.checked(self.loss_fn(output))
            kept, output = {*map(mode.block_of, tensors_inside(output))}, None
            torch.clear_autocast_cache()
            leaves = leaves_among(nodes_under([loss.grad_fn]))
            with state.gradients_set_aside(leaves), private.without_autocast():
                with Updater(optimizer) if optimizer and self.in_backward else nullcontext():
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
