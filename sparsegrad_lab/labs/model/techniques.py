"""For each technique, the call of its recipe on this model, or the reason why there is none."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab._internal.torch_private import multiplies_bfloat16
from sparsegrad_lab.blocksparse.grouping import can_group
from sparsegrad_lab.labs._shared.calls import Call, call, value_of
from sparsegrad_lab.labs._shared.recipe import models_own_loss, resized, with_frozen_body
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.model import recipe
from sparsegrad_lab.labs.model.anatomy import Anatomy
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm
from sparsegrad_lab.sparse.convert import convertible

BLOCK_SIZE = 32


class DoesNotApply(Exception):
    """Says why a technique cannot be used on this model."""


@dataclass(frozen=True)
class Recipe:
    """One technique as it is applied to one model."""

    about: str
    changed: Call[nn.Module]  # makes the changed copy of the model
    step: Call[Callable[[], None]]  # makes the training step of that copy
    saves: str  # "memory", "time" or nothing
    layers: Sequence[str]  # in which it is to save time

    @property
    def how(self) -> object:
        """Returns the function that replaces the backward pass, or None if there is none."""
        return dict(self.step.keywords).get("how")


class Techniques:
    """Makes each technique's `Recipe` for one setting of the controls.

    `before` is the call that measures the plain step, with which every technique is compared.
    """

    def __init__(self, work: Workload, settings: Settings) -> None:
        self.model, batch, self.loss_fn = work[settings.model]
        self.anatomy = call(Anatomy, self.model, batch, self.loss_fn).kept(8).run()
        self.batch = call(resized, batch, settings.batch_size).named("part")
        self.settings, self.unchanged = settings, call(recipe.unchanged, self.model)
        step = call(recipe.step_of, model=self.unchanged, batch=self.batch, loss_fn=self.loss_fn)
        self.step = step.having(optimizer=settings.optimizer)
        if work.checked(settings.model).overwrites_inputs:
            self.step = self.step.having(fresh_inputs=True)
        before = call(recipe.cost_of, step=self.step.named("plain_step"))
        self.before = before.named("before").kept(32)

    def _recipe(
        self, about: str, change: Call[nn.Module], saves: str, *layers: str, **of_step: object
    ) -> Recipe:
        changed = change.named("changed")
        step = self.step.having(model=changed, **of_step).named("step")
        return Recipe(about, changed, step, saves, layers)

    def plain(self) -> Recipe:
        update = "no update" if self.settings.optimizer == "none" else self.settings.optimizer
        return self._recipe(f"Forward, backward and {update}", self.unchanged, "")

    def checkpoint(self) -> Recipe:
        model, blocks = self.anatomy.model, tuple(self.anatomy.blocks)
        if self.anatomy.is_a_row and isinstance(model, nn.Sequential):
            size = math.isqrt(len(model)) + 1
            change = call(recipe.with_segments, self.model, size=size)
            return self._recipe(f"Around every {size} modules", change, "memory")
        if len(blocks) < 2:
            advice = "Call sg.checkpoint on parts of your forward yourself"
            raise DoesNotApply(f"no repeated blocks were found. {advice}")
        change = call(recipe.with_checkpoints, self.model, blocks)
        return self._recipe(f"Around each of {len(blocks)} blocks", change, "memory")

    def recompute(self) -> Recipe:
        return self._recipe("Replays cheap ops", call(recipe.with_recompute, self.model), "memory")

    def fit_budget(self) -> Recipe:
        change = call(recipe.with_budget, self.model, self.batch, self.loss_fn, self.before)
        about = f"Within {self.settings.budget}% of the peak, or as near as can be"
        return self._recipe(about, change.having(percent=self.settings.budget), "memory")

    def micro_batches(self) -> Recipe:
        if self.settings.batch_size == 1:
            raise DoesNotApply("one sample cannot be split")
        about = f"In parts of {math.ceil(self.settings.batch_size / 4)}, whose gradients add up"
        return self._recipe(about, self.unchanged, "memory", how=recipe.micro_backward)

    def grid_mlp(self) -> Recipe:
        if not (names := tuple(self.anatomy.wide_mlps)):
            raise DoesNotApply("there is no wide Sequential(Linear, activation, Linear) inside")
        change = call(recipe.with_grid_mlps, self.model, names)
        return self._recipe(f"{_count(names, 'block')}, in 4 slices", change, "memory")

    def sparsify(self) -> Recipe:
        if not (layers := convertible(self.anatomy.model)):
            raise DoesNotApply("there is no plain Linear, Conv1d or Conv2d layer before the head")
        share, pick = self.settings.share, self.settings.pick
        policy = sg.Fixed(share, pick=pick)
        change = call(recipe.with_sparse_gradients, self.model, self.batch, policy)
        about = f"{pick.capitalize()} {share:.0%} in {_count(layers, 'layer')}"
        return self._recipe(about, change, "time", *self._names(layers))

    def _names(self, layers: Sequence[nn.Module]) -> list[str]:
        return [name for name, module in self.anatomy.modules.items() if module in layers]

    def frozen_body(self) -> Recipe:
        if not (layers := convertible(self.anatomy.model)):
            raise DoesNotApply("there is no plain Linear, Conv1d or Conv2d layer before the head")
        change = call(with_frozen_body, self.model, self.batch, 0.33)
        about = "Only the last third of the layers learns"
        return self._recipe(about, change, "time", *self._names(layers))

    def bfloat16(self) -> Recipe:
        if not multiplies_bfloat16(next(self.anatomy.model.parameters()).device):
            raise DoesNotApply("this processor has no instructions for it, so it is far slower")
        layers = [m for m in self.anatomy.modules.values() if [*m.parameters(recurse=False)]]
        about, how = "Dense products under autocast", recipe.bfloat16_backward
        return self._recipe(about, self.unchanged, "time", *self._names(layers), how=how)

    def block_sparse(self) -> Recipe:
        names = tuple(
            name
            for name, layer in self.anatomy.replaceable.items()
            if type(layer) is nn.Linear and not any(n % BLOCK_SIZE for n in layer.weight.shape)
        )
        if not names:
            raise DoesNotApply(
                f"no free-standing Linear has sizes that are multiples of {BLOCK_SIZE}"
            )
        share = self.settings.share
        change = call(recipe.with_blocks, self.model, names, BLOCK_SIZE, density=share)
        about = f"Prunes {_count(names, 'layer')} to {share:.0%}: another model"
        return self._recipe(about, change, "time", *names)

    def group_param_grads(self) -> Recipe:
        modules, calls = self.anatomy.modules, self.anatomy.calls
        names = [name for name, module in modules.items() if calls[name] > 1 and can_group(module)]
        if not names:
            raise DoesNotApply("no linear layer is called more than once in a step")
        about = f"{_count(names, 'reused layer')}, in groups of 8"
        return self._recipe(about, call(recipe.with_groups, self.model), "time", *names)

    def clipped_grads(self) -> Recipe:
        try:
            refuse_batch_norm(self.anatomy.model)
        except ValueError:
            raise DoesNotApply(
                "under batch norm a sample has no gradient of its own. Use GroupNorm"
            ) from None
        loss_fn = None if self.loss_fn is models_own_loss else self.loss_fn
        if loss_fn is not None and not _has_a_reduction(value_of(loss_fn)):
            raise DoesNotApply("it needs a loss for each sample, and loss_fn has no `reduction`")
        about = "Not a saving: the price of clipping each sample's gradient"
        return self._recipe(about, self.unchanged, "", how=recipe.clipped_backward, loss_fn=loss_fn)


TECHNIQUES: dict[str, Callable[[Techniques], Recipe]] = {
    "plain": Techniques.plain,
    "checkpoint": Techniques.checkpoint,
    "recompute": Techniques.recompute,
    "fit_budget": Techniques.fit_budget,
    "micro-batches": Techniques.micro_batches,
    "GridMLP": Techniques.grid_mlp,
    "sparsify": Techniques.sparsify,
    "frozen body": Techniques.frozen_body,
    "bfloat16": Techniques.bfloat16,
    "BlockSparseLinear": Techniques.block_sparse,
    "group_param_grads": Techniques.group_param_grads,
    "clipped_grads": Techniques.clipped_grads,
}


def _count(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"


def _has_a_reduction(loss_fn: Any) -> bool:
    try:
        return hasattr(loss_fn, "reduction") or "reduction" in inspect.signature(loss_fn).parameters
    except ValueError:  # a built-in function does not tell its arguments
        return False
