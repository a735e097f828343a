"""Planning for a chain, whose modules we can call ourselves, and so replay in nested runs.

`profile` measures what each stage costs, and `plan_for` gives those costs to the `rotor` planner.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.layers import autocast_dtype
from sparsegrad_lab._internal.ops import leaves_among, nodes_under, storage_of
from sparsegrad_lab._internal.state import WeakIdDict, train_mode
from sparsegrad_lab._internal.torch_private import members, next_node_number, version
from sparsegrad_lab.batches import tensors
from sparsegrad_lab.checkpointing.budget.assumptions import (
    Assumptions,
    Needs,
    estimate,
    in_training,
)
from sparsegrad_lab.checkpointing.budget.blocks import cuts, natural
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep, OutputLoss
from sparsegrad_lab.checkpointing.budget.executor import in_turn, is_chain
from sparsegrad_lab.checkpointing.budget.floor import BudgetTooSmall, explain
from sparsegrad_lab.checkpointing.budget.plans import ChainPlan
from sparsegrad_lab.checkpointing.budget.recording import FLOPS_PER_BYTE, Recording
from sparsegrad_lab.checkpointing.head.deferred import Head
from sparsegrad_lab.checkpointing.replay.checkpoint import Run, checkpoint
from sparsegrad_lab.checkpointing.replay.snapshot import writable_copy
from sparsegrad_lab.checkpointing.rotor import leanest, optimal
from sparsegrad_lab.checkpointing.schedule import Chain, Schedule, Stage, simulate, store_all
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory

MOST_MODULES = 256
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
        """Returns what is left for the loss."""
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
    step: ExampleStep, modules: Sequence[nn.Module] = (), loss_fn: OutputLoss | None = None
) -> Profile:
    """Returns the costs of all modules, or of those given. It holds one stage at a time."""
    model = step.model
    names, modules = tuple(members(model)), modules or [*members(model).values()]
    casts = _cached_casts(model, tensors(step.example)[0].device.type)
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)  # as in a replay
        with step.fresh_inputs() as (args, _):
            bounds = _bounds(model, modules, *args)
        (x,), measured = stack.enter_context(step.fresh_inputs())[0], []
        for first, last in pairwise(bounds):
            try:
                each, x = _measure(in_turn(modules[first:last]), x)
            except RuntimeError as error:
                raise NoChain(
                    f"modules {first} to {last - 1} do not run on their own. All that they need of "
                    "earlier ones must be in their input; put a skip connection in a block"
                ) from error
            measured.append(each)
        loss_peak, touched, needs = _measure_loss(loss_fn or step.loss_fn, x)
    states = [each.state for each in measured]
    state = sum(states) + max(states) + RANDOM_BYTES + LOSS_BYTES
    chain = Chain(_with_gradients(measured, touched), loss_peak, sum(touched.values()))
    lasting = casts + sum(m.lasting for m in measured)
    return Profile(names, bounds, chain, state, needs, lasting, in_training(model))


def _cached_casts(model: nn.Module, device: str) -> int:
    """Returns the bytes of the trainable weights' copies, which autocast keeps until it ends."""
    if (dtype := autocast_dtype(device)) is None or not torch.is_autocast_cache_enabled():
        return 0
    weights = (p for p in model.parameters() if p.requires_grad and p.dtype == torch.float32)
    return sum(p.numel() for p in weights) * dtype.itemsize


def _with_gradients(measured: list[_Measured], waiting: Sizes) -> list[Stage]:
    """Returns the stages with the bytes of their weights' gradients.

    A weight's gradient stays from its last use on. At each earlier use, two make a third.
    """
    stages = []
    for stage, gradients, *_ in reversed(measured):
        new = sum(size for leaf, size in gradients.items() if leaf not in waiting)
        total = max((size for leaf, size in gradients.items() if leaf in waiting), default=0)
        stages.append(replace(stage, gradients=new, backward_peak=stage.backward_peak + total))
        waiting = waiting | gradients
    return stages[::-1]


def _bounds(model: nn.Module, modules: Sequence[nn.Module], x: Tensor) -> tuple[int, ...]:
    """Returns where the stages meet, which is at tensors that are worth storing and safe to store.

    A view or an in-place op joins the stage before it, and frozen layers the stage after them.
    """
    cuts, overwritten = _cuts(modules, x)
    with train_mode(model, training=False):  # dropout now hands its input to an in-place op
        overwritten |= _cuts(modules, x)[1]
    return (0, *sorted(cuts - overwritten), len(modules))


def _cuts(modules: Sequence[nn.Module], x: Tensor) -> tuple[set[int], set[int]]:
    """Returns the modules that make a new tensor, and those whose input is later overwritten."""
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
    """Returns the sizes of all gradients but x's, and the largest that `.grad` has to copy."""
    leaves = leaves_among(nodes_under([output.grad_fn]))
    found = torch.autograd.grad(output, leaves, seed, allow_unused=True) if leaves else ()
    others = [(leaf, g) for leaf, g in zip(leaves, found, strict=True) if leaf is not x]
    copied = (leaf.nbytes for leaf, g in others if g is not None and g.stride() != leaf.stride())
    return {id(leaf): leaf.nbytes for leaf, _ in others}, max(copied, default=0)


def _measure(block: Callable[[Tensor], Tensor], x: Tensor) -> tuple[_Measured, Tensor]:
    """Returns what the block costs as a stage, and its output."""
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
        with saved_tensors_hooks(note, lambda tensor: tensor):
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

    def run() -> None:
        first, loss = next_node_number(), loss_fn(output)
        found.extend([estimate([loss.grad_fn], first), _differentiate(loss, y)[0]])

    output = y.clone()
    return trace_memory(run).peak_bytes, found[-1], found[-2]


def check_chain(name: str, model: nn.Sequential) -> None:
    checks.module(name, model, nn.Sequential)
    if not is_chain(model) or not 0 < len(model) <= MOST_MODULES:
        raise ValueError(
            f"{name} must run 1 to {MOST_MODULES} modules in order, with no forward of its "
            f"own, got a {type(model).__name__} of {len(model)}; group them into blocks"
        )


def schedule_for(measured: Profile, budget: int) -> Schedule:
    chain, state = measured.chain, measured.replay_state + measured.lasting
    plain = store_all(len(chain.stages))
    if measured.plain_peak <= budget:
        return plain
    try:
        return optimal(chain, budget - state)
    except BudgetTooSmall:
        lean = min(plain, leanest(chain)[1], key=measured.peak)
    peak, i = measured.peak(lean), simulate(lean, chain).peak_turn
    gradients = min(chain.loss_gradients + sum(s.gradients for s in chain.stages[i:]), peak)
    where = repr(measured.names[measured.bounds[i]])
    why = explain(where, {"gradients": gradients, "stage": peak - gradients})
    raise BudgetTooSmall(budget, peak, why)


def plan_of(
    model: nn.Module, x: Tensor, measured: Profile, schedule: Schedule, budget: int
) -> ChainPlan:
    return ChainPlan(
        names=measured.names,
        bounds=measured.bounds,
        schedule=schedule,
        example_shape=x.shape,
        predicted_peak_bytes=measured.peak(schedule),
        assumed=Assumptions.of(model, x, measured.room(schedule, budget), measured.training),
    )


def plan_for(step: ExampleStep, budget: int) -> ChainPlan | None:
    """Returns a plan, or None if the model is no chain of modules from one tensor to another."""
    model: Any = step.model
    x = step.example
    if not (is_chain(model) and len(model) <= MOST_MODULES and isinstance(x, Tensor)):
        return None
    try:
        measured, head = _profile_and_head(step, budget)
    except NoChain:
        return None
    return replace(plan_of(model, x, measured, schedule_for(measured, budget), budget), head=head)


def _profile_and_head(step: ExampleStep, budget: int) -> tuple[Profile, Head | None]:
    """Returns the profile, and the head if it has to be tiled for the step to fit."""
    if (head := step.head) is None:
        return profile(step), None
    recording = Recording(step)
    if recording.untiled_peak(head) <= budget and (whole := profile(step)).plain_peak <= budget:
        return whole, None
    if len(calls := recording.root.children) < 2 or not calls[-1].holds_the_head:
        raise NoChain
    return _up_to(head, step), head


def _up_to(head: Head, step: ExampleStep) -> Profile:
    """Returns a profile in which the last module is part of the loss, and is never replayed."""
    model = step.model
    *modules, last = members(model).values()
    weight = model.get_parameter(head.weight)

    def loss_fn(y: Tensor) -> Tensor:
        with head.deferred(model):
            return step.loss_fn(last(y))

    measured = profile(step, modules, loss_fn)
    # Logits that outlive the step take a copy of the weights along, or their own values.
    return replace(measured, lasting=measured.lasting + min(weight.nbytes, head.bytes))


def has_inner_blocks(step: ExampleStep) -> bool:
    """Returns whether a stage holds several blocks, so that planning by those may get lower."""
    names = {(b.name, b.part) for b in natural(cuts(Recording(step))).blocks if b.name}
    return len(names) > len({name.partition(".")[0] for name, _ in names})
