"""Planning for a chain, whose modules we can call ourselves, and so replay in nested runs."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.torch_private import members
from sparsegrad_lab.checkpointing.budget.assumptions import Assumptions
from sparsegrad_lab.checkpointing.budget.blocks import cuts, natural
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.checkpointing.budget.floor import BudgetTooSmall, explain
from sparsegrad_lab.checkpointing.budget.plans import ChainPlan
from sparsegrad_lab.checkpointing.budget.recording import Recording
from sparsegrad_lab.checkpointing.budget.rehearsal import Rehearsal
from sparsegrad_lab.checkpointing.budget.stages import NoChain, Profile, profile
from sparsegrad_lab.checkpointing.head.deferred import Head
from sparsegrad_lab.checkpointing.rotor import leanest, optimal
from sparsegrad_lab.checkpointing.schedule import Schedule, simulate, store_all

MOST_MODULES = 256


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


def plan_for(rehearsal: Rehearsal, budget: int) -> ChainPlan | None:
    """None if the model is no chain of modules that each take and return one tensor."""
    model: Any = rehearsal.model
    x = rehearsal.example
    if not (is_chain(model) and len(model) <= MOST_MODULES and isinstance(x, Tensor)):
        return None
    try:
        measured, head = _measure(rehearsal, budget)
    except NoChain:
        return None
    return replace(plan_of(model, x, measured, schedule_for(measured, budget), budget), head=head)


def _measure(rehearsal: Rehearsal, budget: int) -> tuple[Profile, Head | None]:
    """With the head in tiles, unless the plain step fits."""
    if (head := rehearsal.head) is None:
        return profile(rehearsal), None
    recording = Recording(rehearsal)
    if (
        recording.untiled_peak(head) <= budget
        and (whole := profile(rehearsal)).plain_peak <= budget
    ):
        return whole, None
    if len(calls := recording.root.children) < 2 or not calls[-1].holds_the_head:
        raise NoChain
    return _up_to(head, rehearsal), head


def _up_to(head: Head, rehearsal: Rehearsal) -> Profile:
    """The last module counts as part of the loss, and so is never replayed."""
    model = rehearsal.model
    *modules, last = members(model).values()
    weight = model.get_parameter(head.weight)

    def loss_fn(y: Tensor) -> Tensor:
        with head.deferred(model):
            return rehearsal.loss_fn(last(y))

    measured = profile(rehearsal, modules, loss_fn)
    # Logits that outlive the step take a copy of the weights along, or their own values.
    return replace(measured, lasting=measured.lasting + min(weight.nbytes, head.bytes))


def has_inner_blocks(rehearsal: Rehearsal) -> bool:
    """Does a stage hold several blocks? Then planning by those may get lower."""
    names = {(b.name, b.part) for b in natural(cuts(Recording(rehearsal))).blocks if b.name}
    return len(names) > len({name.partition(".")[0] for name, _ in names})
