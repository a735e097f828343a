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
from sparsegrad_lab.labs.model.take_home import BUDGET, FREEZING, PLAIN, for_each, inside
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
    change: str  # the code that makes the same change by hand, for `take_home`
    passes: str  # and the code of its forward and backward pass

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
        self._is_drawn = batch.name == "drawn"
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
        self,
        about: str,
        made: Call[nn.Module],
        saves: str,
        *layers: str,
        change: str = "",
        passes: str = PLAIN,
        **of_step: object,
    ) -> Recipe:
        changed = made.named("changed")
        step = self.step.having(model=changed, **of_step).named("step")
        return Recipe(about, changed, step, saves, layers, change, passes)

    def plain(self) -> Recipe:
        update = "no update" if self.settings.optimizer == "none" else self.settings.optimizer
        return self._recipe(f"Forward, backward and {update}", self.unchanged, "")

    def checkpoint(self) -> Recipe:
        model, blocks = self.anatomy.model, tuple(self.anatomy.blocks)
        if self.anatomy.is_a_row and isinstance(model, nn.Sequential):
            size = math.isqrt(len(model)) + 1
            made = call(recipe.with_segments, self.model, size=size)
            change = f"model.forward = partial(in_segments, nn.Sequential(*model), {size})"
            return self._recipe(f"Replays {size} modules at a time", made, "memory", change=change)
        if len(blocks) < 2:
            advice = "Call sg.checkpoint on parts of your forward yourself"
            raise DoesNotApply(f"no repeated blocks were found. {advice}")
        made = call(recipe.with_checkpoints, self.model, blocks)
        change = for_each(blocks, "layer.forward = partial(sg.checkpoint, layer.forward)")
        return self._recipe(f"Replays each of {len(blocks)} blocks", made, "memory", change=change)

    def recompute(self) -> Recipe:
        made, passes = call(recipe.with_recompute, self.model), inside("sg.recompute()")
        return self._recipe("Replays the cheap ops", made, "memory", passes=passes)

    def fit_budget(self) -> Recipe:
        percent = self.settings.budget
        made = call(recipe.with_budget, self.model, self.batch, self.loss_fn, self.before)
        about = f"Plans for {percent}% of the peak, or for the least that it can reach"
        fit = "within" if self._is_drawn else "sg.fit_budget"  # a loader's next batch may be longer
        change = (
            f"{BUDGET}  # in bytes, without the weights and the optimizer's state\n"
            f"model = {fit}(model, inputs, budget, loss_fn=lambda y: loss_fn(y, targets))"
        )
        return self._recipe(about, made.having(percent=percent), "memory", change=change)

    def micro_batches(self) -> Recipe:
        if self.settings.batch_size == 1:
            raise DoesNotApply("one sample cannot be split")
        about = "Runs the batch in up to four parts"
        how, passes = (
            recipe.micro_backward,
            "loss = micro_backward(model, inputs, targets, loss_fn)",
        )
        return self._recipe(about, self.unchanged, "memory", how=how, passes=passes)

    def grid_mlp(self) -> Recipe:
        if not (names := tuple(self.anatomy.wide_mlps)):
            raise DoesNotApply("there is no wide Sequential(Linear, activation, Linear) inside")
        made = call(recipe.with_grid_mlps, self.model, names)
        change = for_each(
            names,
            "quarter = math.ceil(layer[0].out_features / 4)",
            "model.set_submodule(name, sg.GridMLP.from_sequential(layer, quarter))",
        )
        about = f"Runs {_count(names, 'wide block')} in 4 slices"
        return self._recipe(about, made, "memory", change=change)

    def sparsify(self) -> Recipe:
        layers, share, pick = self._body(), self.settings.share, self.settings.pick
        made = call(
            recipe.with_sparse_gradients, self.model, self.batch, sg.Fixed(share, pick=pick)
        )
        which = "the largest" if pick == "top" else f"a {pick}"
        about = f"Keeps {which} {share:.0%} of the gradient in {_count(layers, 'layer')}"
        change = f'sg.sparsify(model, sg.Fixed({share}, pick="{pick}"), example=inputs)'
        return self._recipe(about, made, "time", *layers, change=change)

    def _body(self) -> list[str]:
        """Returns the names of the layers before the head that can be sparse."""
        if not (layers := convertible(self.anatomy.model)):
            raise DoesNotApply("there is no plain Linear, Conv1d or Conv2d layer before the head")
        return [name for name, module in self.anatomy.modules.items() if module in layers]

    def frozen_body(self) -> Recipe:
        made = call(with_frozen_body, self.model, self.batch, 0.33)
        about = "Trains only the last third of the layers"
        return self._recipe(about, made, "time", *self._body(), change=FREEZING)

    def bfloat16(self) -> Recipe:
        if not multiplies_bfloat16(device := next(self.anatomy.model.parameters()).device):
            raise DoesNotApply("this processor has no instructions for it, so it is far slower")
        layers = [n for n, m in self.anatomy.modules.items() if [*m.parameters(recurse=False)]]
        about, how = "Multiplies with numbers of 2 bytes", recipe.bfloat16_backward
        passes = inside(f'torch.autocast("{device.type}", torch.bfloat16)')
        return self._recipe(about, self.unchanged, "time", *layers, how=how, passes=passes)

    def block_sparse(self) -> Recipe:
        names = tuple(
            name
            for name, layer in self.anatomy.replaceable.items()
            if type(layer) is nn.Linear and not any(n % BLOCK_SIZE for n in layer.weight.shape)
        )
        if not names:
            raise DoesNotApply(
                f"no Linear layer that can be replaced has sizes that are multiples of {BLOCK_SIZE}"
            )
        share = self.settings.share
        made = call(recipe.with_blocks, self.model, names, BLOCK_SIZE, density=share)
        about = f"Changes the model: {_count(names, 'layer')} with {share:.0%} of the weights left"
        pruned = f"sg.BlockSparseLinear.from_linear(layer, {BLOCK_SIZE}, {share})"
        change = for_each(names, f"model.set_submodule(name, {pruned})")
        return self._recipe(about, made, "time", *names, change=change)

    def group_param_grads(self) -> Recipe:
        modules, calls = self.anatomy.modules, self.anatomy.calls
        names = [name for name, module in modules.items() if calls[name] > 1 and can_group(module)]
        if not names:
            raise DoesNotApply("no linear layer is called more than once in a step")
        about = f"Joins the weight gradients of 8 calls, in {_count(names, 'reused layer')}"
        made = call(recipe.with_groups, self.model)
        passes = inside("sg.group_param_grads(model, group_size=8)")
        return self._recipe(about, made, "time", *names, passes=passes)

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
        about = (
            "Clips each sample's gradient. It is not meant to save anything, and this is its cost"
        )
        passes = f"loss = clipped_backward(model, inputs, targets, {loss_fn and 'loss_fn'})"
        how = recipe.clipped_backward
        return self._recipe(about, self.unchanged, "", how=how, loss_fn=loss_fn, passes=passes)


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
