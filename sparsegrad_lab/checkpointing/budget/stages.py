"""Measuring a chain of modules, so that the planner knows what each stage costs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal.layers import autocast_dtype
from sparsegrad_lab._internal.ops import leaves_among, nodes_under, storage_of
from sparsegrad_lab._internal.state import WeakIdDict, mode
from sparsegrad_lab._internal.torch_private import members, next_node_number, version
from sparsegrad_lab.checkpointing.budget.assumptions import Needs, estimate, in_training
from sparsegrad_lab.checkpointing.budget.executor import in_turn
from sparsegrad_lab.checkpointing.budget.recording import FLOPS_PER_BYTE
from sparsegrad_lab.checkpointing.budget.rehearsal import OutputLoss, Rehearsal
from sparsegrad_lab.checkpointing.replay.checkpoint import Run, checkpoint
from sparsegrad_lab.checkpointing.replay.snapshot import writable_copy
from sparsegrad_lab.checkpointing.schedule import Chain, Schedule, Stage, simulate, store_all
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory

LOSS_BYTES = 32  # the loss and its gradient, which are alive all through backward
RANDOM_BYTES = 5056  # a generator's state, which a replay reads before it begins

Sizes = dict[int, int]  # the bytes of some leaves' gradients, by the leaf's id


@dataclass(frozen=True)
class Profile:
    names: tuple[str, ...]  # of the modules
    bounds: tuple[int, ...]  # stage i is modules[bounds[i] : bounds[i + 1]]
    chain: Chain
    replay_state: int  # bytes of old buffers and their copies, if every stage is replayed
    loss: Needs  # as `estimate` sees the loss that was measured
    lasting: int  # bytes that outlive a stage, whatever the schedule
    training: frozenset[int]  # the places in `model.modules()` of those that were in training mode

    def peak(self, schedule: Schedule) -> int:
        replays = schedule.forward_calls > len(self.chain.stages)
        return simulate(schedule, self.chain).peak + replays * self.replay_state + self.lasting

    @property
    def plain_peak(self) -> int:
        return self.peak(store_all(len(self.chain.stages)))

    def room(self, schedule: Schedule, budget: int) -> Needs:
        """What is left for the loss."""
        chain, peak = self.chain, self.peak(schedule)
        spare = max(budget - peak, 0)
        # With a loss that outweighs all else, the peak tells what is held beside it.
        beside = replace(self, chain=replace(chain, loss_peak=peak)).peak(schedule) - peak
        return Needs(max(peak + spare - beside, self.loss.peak), chain.loss_gradients + spare)


class _Measured(NamedTuple):
    stage: Stage
    gradients: Sizes
    state: int  # what its replay has to put aside
    lasting: int  # what its modules keep, as pruning keeps the masked weight


class NoChain(TypeError):
    """The modules do not each take one tensor, and return one."""


def profile(
    rehearsal: Rehearsal, modules: Sequence[nn.Module] = (), loss_fn: OutputLoss | None = None
) -> Profile:
    """Of all the modules, or of the first few. It needs the memory of one stage at a time."""
    model = rehearsal.model
    names, modules = tuple(members(model)), modules or [*members(model).values()]
    casts = _cached_casts(model, rehearsal.example.device.type)
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)  # as in a replay
        with ExitStack() as first_take:
            bounds = _bounds(model, modules, *first_take.enter_context(rehearsal.take())[0])
        (x,), measured = stack.enter_context(rehearsal.take())[0], []
        for first, last in pairwise(bounds):
            try:
                each, x = _measure(in_turn(modules[first:last]), x)
            except RuntimeError as error:
                raise NoChain(
                    f"modules {first} to {last - 1} do not run on their own. All that they need of "
                    "earlier ones must be in their input; put a skip connection in a block"
                ) from error
            measured.append(each)
        loss_peak, touched, needs = _measure_loss(loss_fn or rehearsal.loss_fn, x)
    states = [each.state for each in measured]
    state = sum(states) + max(states) + RANDOM_BYTES + LOSS_BYTES
    chain = Chain(_with_gradients(measured, touched), loss_peak, sum(touched.values()))
    lasting = casts + sum(m.lasting for m in measured)
    return Profile(names, bounds, chain, state, needs, lasting, in_training(model))


def _cached_casts(model: nn.Module, device: str) -> int:
    """Autocast keeps a copy of each trainable weight until its block ends."""
    if (dtype := autocast_dtype(device)) is None or not torch.is_autocast_cache_enabled():
        return 0
    weights = (p for p in model.parameters() if p.requires_grad and p.dtype == torch.float32)
    return sum(p.numel() for p in weights) * dtype.itemsize


def _with_gradients(measured: list[_Measured], waiting: Sizes) -> list[Stage]:
    """A weight's gradient stays from its last use on. At each earlier use, two make a third."""
    stages = []
    for stage, gradients, *_ in reversed(measured):
        new = sum(size for leaf, size in gradients.items() if leaf not in waiting)
        total = max((size for leaf, size in gradients.items() if leaf in waiting), default=0)
        stages.append(replace(stage, gradients=new, backward_peak=stage.backward_peak + total))
        waiting = waiting | gradients
    return stages[::-1]


def _bounds(model: nn.Module, modules: Sequence[nn.Module], x: Tensor) -> tuple[int, ...]:
    """Cut only at tensors that are worth storing and safe to store.

    A view or an in-place op joins the stage before it, and frozen layers the stage after them.
    """
    cuts, overwritten = _cuts(modules, x)
    with mode(model, training=False):  # now dropout hands its input on, maybe to an in-place op
        overwritten |= _cuts(modules, x)[1]
    return (0, *sorted(cuts - overwritten), len(modules))


def _cuts(modules: Sequence[nn.Module], x: Tensor) -> tuple[set[int], set[int]]:
    """The modules that make a tensor of their own, and those whose input is later overwritten."""
    cuts, overwritten, fresh = set(), set[int](), False
    given: list[int] = []  # the modules that were given the memory that x has
    x = writable_copy(x, x.requires_grad)
    for index, module in enumerate(modules):
        before, needed_grad = version(x), x.requires_grad
        y = _forgetting(Run(module), x)
        if not isinstance(y, Tensor):
            raise NoChain(
                f"each module of the chain must return one tensor, but number {index} "
                f"({type(module).__name__}) returned a {type(y).__name__}; wrap it with the next"
            )
        given.append(index)
        if version(x) != before:
            overwritten.update(given)
        if storage_of(y) is not storage_of(x):
            if fresh and needed_grad:
                cuts.add(index)
            fresh, given = True, []
        x = y
    if not x.requires_grad:
        raise NoChain("the chain must have a parameter that requires a gradient, got none")
    return cuts, overwritten


def _forgetting(run: Run[Any], x: Tensor) -> Any:
    return run.forward((x,), {}, lambda: None)[0]


class _Seed(torch.autograd.Function):
    """Stands in for the later stages: it hands back a fresh gradient, and keeps nothing."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.shape = y.shape
        return y.new_empty(0)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g.new_empty(ctx.shape).uniform_()


def _differentiate(output: Tensor, x: Tensor, seed: Tensor | None = None) -> tuple[Sizes, int]:
    """The gradients of all leaves but x, and the largest that `.grad` would have to copy."""
    leaves = leaves_among(nodes_under([output.grad_fn]))
    found = torch.autograd.grad(output, leaves, seed, allow_unused=True) if leaves else ()
    others = [(leaf, g) for leaf, g in zip(leaves, found, strict=True) if leaf is not x]
    copied = (leaf.nbytes for leaf, g in others if g is not None and g.stride() != leaf.stride())
    return {id(leaf): leaf.nbytes for leaf, _ in others}, max(copied, default=0)


def _measure(block: Callable[[Tensor], Tensor], x: Tensor) -> tuple[_Measured, Tensor]:
    """The stage, and its output."""
    x = x.detach().requires_grad_(x.requires_grad)
    run, results = Run(block), list[Any]()

    def forget() -> None:
        given = x.clone()  # in the count, since a module may keep it
        results.append(storage_of(_forgetting(run, given)).nbytes())

    forgetting, output = trace_memory(forget), results.pop()
    left = sum(event.bytes for event in forgetting.timeline if event.phase != "before")

    given = x.clone()
    saved: WeakIdDict[bool] = WeakIdDict()
    keeps: list[bool] = []

    def note(tensor: Tensor) -> Tensor:
        saved[storage_of(tensor)] = True
        return tensor.detach()

    def record_and_reverse() -> None:
        with ExitStack() as stack:
            stack.enter_context(saved_tensors_hooks(note, lambda tensor: tensor))
            result = block(given)
        keeps.extend(bool(saved.get(storage_of(tensor))) for tensor in (given, result))
        seed = _Seed.apply(result)
        del result
        results.extend(_differentiate(seed, x, seed))

    events = [e for e in trace_memory(record_and_reverse).timeline if e.phase != "before"]
    live = list(accumulate(event.bytes for event in events))
    # Not the first event of backward, since the stage may call autograd itself.
    turn = 1 + max((i for i, event in enumerate(events) if event.phase == "forward"), default=-1)
    made = sum(max(event.bytes, 0) for event in events[:turn])
    record_peak, (gradients, copied) = max(live[:turn], default=0), results
    # Last, since the loss may use a side result of this call, and needs a graph that works.
    flops = count_flops(lambda: results.append(checkpoint(block, x.clone())))
    stage = Stage(
        cost=flops + FLOPS_PER_BYTE * made,
        output=output,
        inner=max(sum(event.bytes for event in events[:turn]) - keeps[1] * output, 0),
        keeps_input=keeps[0],
        keeps_output=keeps[1],
        forward_peak=max(forgetting.peak_bytes - x.nbytes, record_peak * run.calls_autograd),
        record_peak=record_peak,
        backward_peak=max(live[turn:], default=0) + copied + LOSS_BYTES,
    )
    held = run.state_bytes()
    state = held + x.nbytes * run.snapshot.arguments[0].was_overwritten
    lasting = max(left - held, 0)
    return _Measured(stage, gradients, state, lasting), results.pop().detach().requires_grad_()


def _measure_loss(loss_fn: OutputLoss, y: Tensor) -> tuple[int, Sizes, Needs]:
    found: list[Any] = []

    def step() -> None:
        first, loss = next_node_number(), loss_fn(output)
        found.extend([estimate([loss.grad_fn], first), _differentiate(loss, y)[0]])

    output = y.clone()
    return trace_memory(step).peak_bytes, found[-1], found[-2]
