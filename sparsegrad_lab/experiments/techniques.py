"""Each technique as the lines that apply it to a model, or the reason why there are none.

The lab runs these very lines, so the code that it hands out is the code that it measured. They may
use `model`, `inputs`, `targets`, `loss_fn`, and `plain`, the plain step's report.
"""

import inspect
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from sparsegrad_lab.blocksparse.grouping import can_group
from sparsegrad_lab.checkpointing.budget import MOST_MODULES
from sparsegrad_lab.checkpointing.grid_mlp import GridMLP
from sparsegrad_lab.experiments.anatomy import Anatomy
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm
from sparsegrad_lab.sparse.convert import convertible

BLOCK_SIZE = 32
IMPORTS = """import copy
from functools import partial

import torch
from torch import nn

import sparsegrad_lab as sg
"""


@dataclass(frozen=True)
class Options:
    share: float
    pick: str
    budget: int  # percent of the plain peak


@dataclass(frozen=True)
class Recipe:
    about: str
    step: str
    setup: str = ""
    saves: str = ""  # "memory" or "time"
    why_not: str = ""  # if it turns out not to

    @property
    def code(self) -> str:
        step = f"def step():\n    model.zero_grad()\n{textwrap.indent(self.step, '    ')}\n"
        return f"{self.setup}\n\n\n{step}".lstrip()


class DoesNotApply(Exception):
    pass


def loss(found: Anatomy, module: str = "model") -> str:
    inputs = found.work.inputs
    stars = "" if isinstance(inputs, Tensor) else "**" if isinstance(inputs, dict) else "*"
    return f"loss_fn({module}({stars}{_inputs(found)}), targets)"


def _inputs(found: Anatomy) -> str:
    return "copy.deepcopy(inputs)" if found.work.overwrites_inputs else "inputs"


def _backward(found: Anatomy, module: str = "model") -> str:
    return f"{loss(found, module)}.backward()"


def _names(names: Sequence[str | None]) -> str:
    return textwrap.fill(
        f"names = {list(names)!r}",
        96,
        subsequent_indent=9 * " ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _count(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"


def _chain(found: Anatomy) -> str:
    if found.chain is None:
        raise DoesNotApply(
            f"the model is not a row of up to {MOST_MODULES} modules that each take and return one "
            "tensor. Regroup it as an nn.Sequential"
        )
    if not found.chain:
        return "chain = nn.Sequential(*model)"
    modules = "model.get_submodule(name) if name else nn.Flatten() for name in names"
    return f"{_names(found.chain)}\nchain = nn.Sequential(*({modules}))"


def plain(found: Anatomy, options: Options) -> Recipe:
    return Recipe("Forward and backward, with no optimizer", _backward(found))


def checkpoint(found: Anatomy, options: Options) -> Recipe:
    why_not = "the peak lies within one block, or outside them all"
    if len(found.blocks) > 1:
        setup = f"""{_names(found.blocks)}
for block in map(model.get_submodule, names):
    block.forward = partial(sg.checkpoint, block.forward)"""
        about = f"Around each of {len(found.blocks)} blocks"
        return Recipe(about, _backward(found), setup, "memory", why_not)
    if found.chain is None:
        raise DoesNotApply(
            "no repeated blocks were found. Call sg.checkpoint on parts of your forward yourself"
        )
    size = math.isqrt(len(found.chain or found.work.model._modules)) + 1
    setup = f"""{_chain(found)}


def forward(x):
    for first in range(0, len(chain), {size}):
        x = sg.checkpoint(chain[first : first + {size}], x)
    return x"""
    return Recipe(
        f"Around every {size} modules", _backward(found, "forward"), setup, "memory", why_not
    )


def recompute(found: Anatomy, options: Options) -> Recipe:
    step = f"with sg.recompute():\n    loss = {loss(found)}\nloss.backward()"
    why_not = "products, norms and in-place ops stay stored, and replaying ReLU gains nothing"
    return Recipe("Replays cheap ops", step, "", "memory", why_not)


def fit_budget(found: Anatomy, options: Options) -> Recipe:
    setup = f"""{_chain(found)}
fit = partial(sg.fit_budget, chain, inputs, loss_fn=lambda outputs: loss_fn(outputs, targets))
try:
    fitted = fit(plain.peak_bytes * {options.budget} // 100)
except ValueError as error:
    if not hasattr(error, "smallest"):
        raise
    fitted = fit(error.smallest)"""
    about = f"Within {options.budget}% of the peak, or as near as can be"
    why_not = "one stage sets the peak"
    return Recipe(about, _backward(found, "fitted"), setup, "memory", why_not)


def _is_wide_mlp(module: nn.Module) -> bool:
    if type(module) is not nn.Sequential or [type(m) for m in module[::2]] != [nn.Linear] * 2:
        return False
    try:
        grid = GridMLP.from_sequential(module, 1)
    except ValueError:
        return False
    return grid.hidden >= 2 * grid.features


def grid_mlp(found: Anatomy, options: Options) -> Recipe:
    names = [n for n, m in found.modules.items() if _is_wide_mlp(m) and n in found.replaceable]
    if not names:
        raise DoesNotApply("there is no wide Sequential(Linear, activation, Linear) inside")
    setup = f"""{_names(names)}
for name in names:
    mlp = model.get_submodule(name)
    model.set_submodule(name, sg.GridMLP.from_sequential(mlp, -(-mlp[0].out_features // 4)))"""
    why_not = "their hidden layers are a small part of the peak"
    return Recipe(
        f"{_count(names, 'block')}, in 4 slices", _backward(found), setup, "memory", why_not
    )


def sparsify(found: Anatomy, options: Options) -> Recipe:
    layers = convertible(found.work.model)
    if not layers:
        raise DoesNotApply("there is no plain Linear, Conv1d or Conv2d layer before the head")
    policy = f"sg.Fixed({options.share}, pick={options.pick!r})"
    setup = f"sg.sparsify(model, {policy}, example={_inputs(found)})"
    about = f"{options.pick.capitalize()} {options.share:.0%} in {_count(layers, 'layer')}"
    why_not = "choosing the entries costs as much as these layers' products save"
    return Recipe(about, _backward(found), setup, "time", why_not)


def block_sparse(found: Anatomy, options: Options) -> Recipe:
    names = [
        name
        for name, layer in found.modules.items()
        if type(layer) is nn.Linear
        and not any(size % BLOCK_SIZE for size in layer.weight.shape)
        and name in found.replaceable
    ]
    if not names:
        raise DoesNotApply(f"no free-standing Linear has sizes that are multiples of {BLOCK_SIZE}")
    share = options.share
    setup = f"""{_names(names)}
for name in names:  # this prunes the model, which then needs training again
    pruned = sg.BlockSparseLinear.from_linear(model.get_submodule(name), {BLOCK_SIZE}, {share})
    model.set_submodule(name, pruned)"""
    about = f"Prunes {_count(names, 'layer')} to {share:.0%}: another model"
    why_not = "they are too small, or too small a part of the step"
    return Recipe(about, _backward(found), setup, "time", why_not)


def group_param_grads(found: Anatomy, options: Options) -> Recipe:
    names = [name for name, m in found.modules.items() if found.calls[name] > 1 and can_group(m)]
    if not names:
        raise DoesNotApply("no linear layer is called more than once in a step")
    step = f"with sg.group_param_grads(model, 8):\n    {_backward(found)}"
    why_not = "the weights are too small, or the batch too large"
    return Recipe(f"{_count(names, 'reused layer')}, in groups of 8", step, "", "time", why_not)


def clipped_grads(found: Anatomy, options: Options) -> Recipe:
    work = found.work
    try:
        refuse_batch_norm(work.model)
    except Exception:
        raise DoesNotApply(
            "under batch norm a sample has no gradient of its own. Use GroupNorm"
        ) from None
    if hasattr(work.loss_fn, "reduction"):
        setup = 'unreduced = copy.copy(loss_fn)\nunreduced.reduction = "none"'
    elif "reduction" in inspect.signature(work.loss_fn).parameters:
        setup = 'unreduced = partial(loss_fn, reduction="none")'
    else:
        raise DoesNotApply("it needs a loss for each sample, and loss_fn has no `reduction`")
    if isinstance(work.inputs, dict):
        raise DoesNotApply("it passes inputs by position. Give them as a tuple")
    setup += """


def losses(outputs, targets):
    return unreduced(outputs, targets).unsqueeze(-1).flatten(1).mean(1)"""
    step = """sums = sg.clipped_grads(model, losses, inputs, targets, max_norm=1.0)
for name, total in sums.items():
    model.get_parameter(name).grad = total.div_(len(targets))"""
    return Recipe("Not a saving: the price of clipping each sample's gradient", step, setup)


TECHNIQUES: dict[str, Callable[[Anatomy, Options], Recipe]] = {
    "plain": plain,
    "checkpoint": checkpoint,
    "recompute": recompute,
    "fit_budget": fit_budget,
    "GridMLP": grid_mlp,
    "sparsify": sparsify,
    "BlockSparseLinear": block_sparse,
    "group_param_grads": group_param_grads,
    "clipped_grads": clipped_grads,
}
