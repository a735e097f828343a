"""For each technique, the call of its recipe on this model, or the reason why there is none."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab._internal.torch_private import members
from sparsegrad_lab.blocksparse.grouping import can_group
from sparsegrad_lab.labs._shared.calls import Call, Source, call
from sparsegrad_lab.labs._shared.recipe import models_own_loss
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs.model import recipe
from sparsegrad_lab.labs.model.anatomy import Anatomy
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm
from sparsegrad_lab.sparse.convert import convertible

BLOCK_SIZE = 32


@dataclass(frozen=True)
class Setting:
    """What is measured, and the controls that techniques read."""

    model: Source
    batch: Source
    loss_fn: Any
    overwrites_inputs: bool
    samples: int
    optimizer: str
    share: float
    pick: str
    budget: int  # percent of the plain peak

    def step(self, model: Call[nn.Module]) -> Call[Callable[[], None]]:
        step = call(recipe.step_of, model=model, batch=self.batch, loss_fn=self.loss_fn)
        step = step.having(optimizer=self.optimizer)
        return step.having(fresh_inputs=True) if self.overwrites_inputs else step

    @property
    def before(self) -> Call[Any]:
        """The meter's report on the plain step."""
        step = self.step(call(recipe.unchanged, self.model)).named("plain_step")
        return call(recipe.cost_of, step=step).named("before").kept(32)


@dataclass(frozen=True)
class Recipe:
    about: str
    step: Call[Callable[[], None]]
    saves: str = ""  # "memory" or "time"
    layers: tuple[str, ...] = ()  # in which it is to save time

    @property
    def changed(self) -> Call[nn.Module]:
        return dict(self.step.keywords)["model"]

    @property
    def code(self) -> str:
        """The lines that make the changed model, or the step if that is what changes."""
        return script(self.step if "how" in dict(self.step.keywords) else self.changed)


def _recipe(
    at: Setting, about: str, change: Call[nn.Module], saves: str = "", layers: Iterable[str] = ()
) -> Recipe:
    return Recipe(about, at.step(change.named("changed")).named("step"), saves, tuple(layers))


class DoesNotApply(Exception):
    pass


def _count(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"


def plain(found: Anatomy, at: Setting) -> Recipe:
    about = "Forward, backward and " + (
        "no update" if at.optimizer == "none" else f"{at.optimizer}"
    )
    return _recipe(at, about, call(recipe.unchanged, at.model))


def checkpoint(found: Anatomy, at: Setting) -> Recipe:
    if found.is_a_row:
        size = math.isqrt(len(members(found.model))) + 1
        about, change = (
            f"Around every {size} modules",
            call(recipe.with_segments, at.model, size=size),
        )
    elif len(found.blocks) > 1:
        about = f"Around each of {len(found.blocks)} blocks"
        change = call(recipe.with_checkpoints, at.model, tuple(found.blocks))
    else:
        raise DoesNotApply(
            "no repeated blocks were found. Call sg.checkpoint on parts of your forward yourself"
        )
    return _recipe(at, about, change, "memory")


def recompute(found: Anatomy, at: Setting) -> Recipe:
    change = call(recipe.with_recompute, at.model)
    return _recipe(at, "Replays cheap ops", change, "memory")


def fit_budget(found: Anatomy, at: Setting) -> Recipe:
    change = call(recipe.with_budget, at.model, at.batch, at.loss_fn, at.before)
    change = change.having(percent=at.budget)
    about = f"Within {at.budget}% of the peak, or as near as can be"
    return _recipe(at, about, change, "memory")


def micro_batches(found: Anatomy, at: Setting) -> Recipe:
    if at.samples == 1:
        raise DoesNotApply("one sample cannot be split")
    step = plain(found, at).step.having(how=recipe.micro_backward)
    return Recipe(
        f"In parts of {math.ceil(at.samples / 4)}, whose gradients add up", step, "memory"
    )


def grid_mlp(found: Anatomy, at: Setting) -> Recipe:
    if not found.wide_mlps:
        raise DoesNotApply("there is no wide Sequential(Linear, activation, Linear) inside")
    change = call(recipe.with_grid_mlps, at.model, tuple(found.wide_mlps))
    about = f"{_count(found.wide_mlps, 'block')}, in 4 slices"
    return _recipe(at, about, change, "memory")


def sparsify(found: Anatomy, at: Setting) -> Recipe:
    layers = convertible(found.model)
    if not layers:
        raise DoesNotApply("there is no plain Linear, Conv1d or Conv2d layer before the head")
    policy = sg.Fixed(at.share, pick=at.pick)
    change = call(recipe.with_sparse_gradients, at.model, at.batch, policy)
    about = f"{at.pick.capitalize()} {at.share:.0%} in {_count(layers, 'layer')}"
    names = (name for name, module in found.modules.items() if module in layers)
    return _recipe(at, about, change, "time", names)


def block_sparse(found: Anatomy, at: Setting) -> Recipe:
    names = [
        name
        for name, layer in found.modules.items()
        if type(layer) is nn.Linear
        and not any(size % BLOCK_SIZE for size in layer.weight.shape)
        and name in found.replaceable
    ]
    if not names:
        raise DoesNotApply(f"no free-standing Linear has sizes that are multiples of {BLOCK_SIZE}")
    change = call(recipe.with_blocks, at.model, tuple(names), BLOCK_SIZE, density=at.share)
    about = f"Prunes {_count(names, 'layer')} to {at.share:.0%}: another model"
    return _recipe(at, about, change, "time", names)


def group_param_grads(found: Anatomy, at: Setting) -> Recipe:
    names = [name for name, m in found.modules.items() if found.calls[name] > 1 and can_group(m)]
    if not names:
        raise DoesNotApply("no linear layer is called more than once in a step")
    about = f"{_count(names, 'reused layer')}, in groups of 8"
    return _recipe(at, about, call(recipe.with_groups, at.model), "time", names)


def _has_a_reduction(loss_fn: Any) -> bool:
    try:
        return hasattr(loss_fn, "reduction") or "reduction" in inspect.signature(loss_fn).parameters
    except ValueError:  # a built-in function does not tell its arguments
        return False


def clipped_grads(found: Anatomy, at: Setting) -> Recipe:
    try:
        refuse_batch_norm(found.model)
    except ValueError:
        raise DoesNotApply(
            "under batch norm a sample has no gradient of its own. Use GroupNorm"
        ) from None
    step = plain(found, at).step.having(how=recipe.clipped_backward)
    if at.loss_fn is models_own_loss:
        step = step.having(loss_fn=None)
    elif not _has_a_reduction(getattr(at.loss_fn, "value", at.loss_fn)):
        raise DoesNotApply("it needs a loss for each sample, and loss_fn has no `reduction`")
    return Recipe("Not a saving: the price of clipping each sample's gradient", step)


TECHNIQUES: dict[str, Callable[[Anatomy, Setting], Recipe]] = {
    "plain": plain,
    "checkpoint": checkpoint,
    "recompute": recompute,
    "fit_budget": fit_budget,
    "micro-batches": micro_batches,
    "GridMLP": grid_mlp,
    "sparsify": sparsify,
    "BlockSparseLinear": block_sparse,
    "group_param_grads": group_param_grads,
    "clipped_grads": clipped_grads,
}
