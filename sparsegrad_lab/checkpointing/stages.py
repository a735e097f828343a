"""Measuring a chain of modules, so that the planner knows what each stage costs."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._ops import storage_of
from sparsegrad_lab._state import private_rng, untouched
from sparsegrad_lab._torch_private import version
from sparsegrad_lab.checkpointing.replay import Snapshot, writable
from sparsegrad_lab.checkpointing.schedule import Chain, Schedule, Stage, simulate
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory

# A stage's cost is counted and not timed, so that the same model always gets the same plan.
# On a CPU, making a byte takes about as long as this many FLOPs of a product.
FLOPS_PER_BYTE = 16
LOSS_BYTES = 32  # the loss and its gradient, which are alive all through backward


@dataclass(frozen=True)
class Profile:
    bounds: tuple[int, ...]  # stage i is modules[bounds[i] : bounds[i + 1]]
    chain: Chain
    replay_state: int  # bytes of old buffers and random state, if every stage is replayed
    summed: Chain  # the same stages, for `model(x).sum().backward()`, which needs the least

    def for_a_sum(self) -> "Profile":
        return replace(self, chain=self.summed)

    def peak(self, schedule: Schedule) -> int:
        replays = schedule.forward_calls > len(self.chain.stages)
        return simulate(schedule, self.chain).peak + replays * self.replay_state


def profile(
    model: nn.Module, modules: Sequence[nn.Module], x: Tensor, loss_fn: Callable[[Tensor], Tensor]
) -> Profile:
    """Needs the memory of one stage at a time, and leaves the model as it was."""
    with untouched(model), private_rng(), torch.enable_grad():
        if not model.training:
            model.train()
        bounds = _bounds(modules, x)
        stages: list[Stage] = []
        states = []
        for first, last in pairwise(bounds):
            block = nn.Sequential(*modules[first:last])
            later = {p for module in modules[last:] for p in module.parameters()}
            counted = {p for p in block.parameters() if p.requires_grad} - later
            gradients = sum(parameter.nbytes for parameter in counted)
            if last == len(modules):
                summed = Chain(
                    [*stages, _measure(block, x, gradients, Tensor.sum)[0]], LOSS_BYTES, False
                )
            stage, state, x = _measure(block, x, gradients, _Seed.apply)
            stages.append(stage)
            states.append(state)
        loss = trace_memory(lambda: torch.autograd.grad(loss_fn(x), x))
    # A replay works on a copy of its stage's state, and puts the current random state aside.
    state = sum(states) + 2 * max(states) + LOSS_BYTES
    return Profile(bounds, Chain(stages, loss.peak_bytes), state, summed)


def _bounds(modules: Sequence[nn.Module], x: Tensor) -> tuple[int, ...]:
    """Cut only at tensors that are worth storing and safe to store.

    A view or an in-place op joins the stage before it, and frozen layers the stage after them.
    """
    bounds, fresh = [0], False  # fresh: some module has made a tensor of its own
    x = writable(x, x.requires_grad)
    for index, module in enumerate(modules):
        before, needed_grad = version(x), x.requires_grad
        with _saving_nothing():
            y = module(x)
        if not isinstance(y, Tensor):
            raise TypeError(
                f"each module of sequential must return one tensor, but number {index} "
                f"({type(module).__name__}) returned a {type(y).__name__}; wrap it with the next"
            )
        if storage_of(y) is not storage_of(x) and version(x) == before:
            if fresh and needed_grad:
                bounds.append(index)
            fresh = True
        x = y
    if not x.requires_grad:
        raise ValueError("sequential must have a parameter that requires a gradient, got none")
    return (*bounds, len(modules))


class _Seed(torch.autograd.Function):
    """Stands in for the later stages: it hands back a fresh gradient, and keeps nothing."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.shape = y.shape
        return y.new_empty(0)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g.new_empty(ctx.shape).uniform_()


def _measure(
    block: nn.Module, x: Tensor, gradients: int, ending: Callable[[Tensor], Tensor]
) -> tuple[Stage, int, Tensor]:
    """The stage, the bytes that its replay has to put aside, and its output."""
    snapshot, given = Snapshot(), writable(x, x.requires_grad)
    outputs: list[Tensor] = []

    def forget() -> None:
        with _saving_nothing(), snapshot.watching(block):
            outputs.append(block(given))

    forward_peak = trace_memory(forget).peak_bytes
    y = outputs.pop().detach()
    output = storage_of(y).nbytes()
    state = sum(t.nbytes for t in (*snapshot.old_values.values(), *snapshot.generators.values()))

    given = writable(x, x.requires_grad)
    leaves = [t for t in (given, *block.parameters()) if t.requires_grad]
    saved: weakref.WeakSet[Any] = weakref.WeakSet()
    keeps: list[bool] = []

    def note(tensor: Tensor) -> Tensor:
        saved.add(storage_of(tensor))
        return tensor.detach()

    def record_and_reverse() -> None:
        with saved_tensors_hooks(note, lambda tensor: tensor):
            result = block(given)
        keeps.extend(storage_of(tensor) in saved for tensor in (given, result))
        seed = ending(result)
        del result
        torch.autograd.grad(seed, leaves, seed, allow_unused=True)

    events = [e for e in trace_memory(record_and_reverse).timeline if e.phase != "before"]
    live = list(accumulate(event.bytes for event in events))
    turn = next(i for i, event in enumerate(events) if event.phase == "backward")
    made = sum(max(event.bytes, 0) for event in events[:turn])
    with _saving_nothing():
        flops = count_flops(lambda: block(writable(x, x.requires_grad)))
    stage = Stage(
        cost=flops + FLOPS_PER_BYTE * made,
        output=output,
        inner=max(sum(event.bytes for event in events[:turn]) - keeps[1] * output, 0),
        keeps_input=keeps[0],
        keeps_output=keeps[1],
        forward_peak=forward_peak,
        record_peak=max(live[:turn], default=0),
        backward_peak=max(live[turn:]) + LOSS_BYTES,
        gradients=gradients,
    )
    return stage, state, y.requires_grad_()


def _saving_nothing() -> saved_tensors_hooks:
    return saved_tensors_hooks(lambda tensor: None, lambda _: torch.empty(0))
