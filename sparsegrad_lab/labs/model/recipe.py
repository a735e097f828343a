"""Each technique as a function from a model to a changed copy, and the step that is measured.

A changed model is the user's own class with the same state dict keys, unless layers are replaced.
It carries its saving with it, so it can be trained on any batch.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import forward
from sparsegrad_lab.labs._shared.recipe import first, seed


def backward(model: nn.Module, inputs: Any, targets: Tensor, loss_fn: Any) -> None:
    loss_fn(forward(model, inputs), targets).backward()


def clipped_backward(model: nn.Module, inputs: Any, targets: Tensor, loss_fn: Any) -> None:
    """Leaves in .grad the mean of the samples' gradients, each clipped to a norm of 1."""
    if hasattr(loss_fn, "reduction"):
        unreduced = copy.copy(loss_fn)
        unreduced.reduction = "none"
    else:
        unreduced = partial(loss_fn, reduction="none")

    def losses(outputs: Any, targets: Tensor) -> Tensor:
        return unreduced(outputs, targets).unsqueeze(-1).flatten(1).mean(1)

    for name, total in sg.clipped_grads(model, losses, inputs, targets, max_norm=1.0).items():
        model.get_parameter(name).grad = total.div_(len(targets))


def step_of(
    model: nn.Module, batch: Any, loss_fn: Any, how: Any = backward, fresh_inputs: bool = False
) -> Callable[[], None]:
    """Forward and backward. A model that overwrites its inputs needs fresh ones each time."""
    inputs, targets = batch

    def step() -> None:
        model.zero_grad()
        how(model, first(inputs) if fresh_inputs else inputs, targets, loss_fn)

    return step


def cost_of(step: Callable[[], None]) -> Any:
    seed()
    return sg.measure(step, repeats=1)


def describe(before: Any, after: Any) -> str:
    return (
        f"before: {before}\nafter:  {after}\n{after.peak_bytes / before.peak_bytes:.2f}× the "
        f"peak, and {after.flops / (before.flops or 1):.0%} of the FLOPs"
    )


def unchanged(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model)


def with_checkpoints(model: Any, blocks: Sequence[str]) -> nn.Module:
    model = copy.deepcopy(model)
    for block in map(model.get_submodule, blocks):
        block.forward = partial(sg.checkpoint, block.forward)
    return model


def chain_of(model: Any, names: Sequence[str | None]) -> nn.Sequential:
    """These submodules in a row, with a Flatten for None. With no names, the model's own row."""
    modules = [model.get_submodule(name) if name else nn.Flatten() for name in names]
    return nn.Sequential(*(modules or model))


def in_segments(chain: nn.Sequential, size: int, x: Tensor) -> Tensor:
    for start in range(0, len(chain), size):
        x = sg.checkpoint(chain[start : start + size], x)
    return x


def with_segments(model: Any, size: int, chain: Sequence[str | None] = ()) -> nn.Module:
    model = copy.deepcopy(model)
    model.forward = partial(in_segments, chain_of(model, chain), size)
    return model


def recomputed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sg.recompute():
        return function(*args, **kwargs)


def with_recompute(model: Any) -> nn.Module:
    model = copy.deepcopy(model)
    model.forward = partial(recomputed, model.forward)
    return model


def with_budget(
    model: Any, batch: Any, loss_fn: Any, plain: Any, percent: int, chain: Sequence[str | None] = ()
) -> nn.Module:
    """Within this percentage of the plain peak, for batches no larger than this one."""
    model, (inputs, targets) = copy.deepcopy(model), batch
    fit = partial(
        sg.fit_budget, chain_of(model, chain), inputs, loss_fn=lambda y: loss_fn(y, targets)
    )
    try:
        fitted = fit(plain.peak_bytes * percent // 100)
    except ValueError as error:
        if not hasattr(error, "smallest"):
            raise
        fitted = fit(error.smallest)  # as near as can be
    model.forward = fitted.forward
    return model


def with_grid_mlps(model: Any, names: Sequence[str]) -> nn.Module:
    model = copy.deepcopy(model)
    for name in names:
        mlp = model.get_submodule(name)
        quarter = math.ceil(mlp[0].out_features / 4)
        model.set_submodule(name, sg.GridMLP.from_sequential(mlp, quarter))
    return model


def with_sparse_gradients(model: nn.Module, batch: Any, policy: Any) -> nn.Module:
    return sg.sparsify(copy.deepcopy(model), policy, example=first(batch[0]))


def with_blocks(model: Any, names: Sequence[str], block_size: int, density: float) -> nn.Module:
    """This prunes the model, which then needs training again."""
    model = copy.deepcopy(model)
    for name in names:
        pruned = sg.BlockSparseLinear.from_linear(model.get_submodule(name), block_size, density)
        model.set_submodule(name, pruned)
    return model


def grouped(model: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sg.group_param_grads(model, group_size=8):
        return function(*args, **kwargs)


def with_groups(model: Any) -> nn.Module:
    model = copy.deepcopy(model)
    model.forward = partial(grouped, model, model.forward)
    return model
