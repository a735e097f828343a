"""Each technique as a function from a model to a changed copy, and the step that is measured.

A changed model is the user's own class with the same state dict keys, unless layers are replaced.
It carries its saving with it, so it can be trained on any batch.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.averaging import LossAverage
from sparsegrad_lab.batches import LossFn, count, forward, take
from sparsegrad_lab.labs._shared.recipe import OPTIMIZERS, Batch, first, seed


def backward(model: nn.Module, inputs: Batch, targets: Batch, loss_fn: LossFn) -> None:
    loss_fn(forward(model, inputs), targets).backward()


def bfloat16_backward(model: nn.Module, inputs: Batch, targets: Batch, loss_fn: LossFn) -> None:
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
        loss = loss_fn(forward(model, inputs), targets)
    loss.backward()


def micro_backward(model: nn.Module, inputs: Batch, targets: Batch, loss_fn: LossFn) -> Tensor:
    """Adds the batch's gradients to .grad, from up to four parts, and returns the batch's loss.

    Each part is weighted by what its mean loss divides by, such as its tokens without padding.
    """
    samples, average, total = count((inputs, targets)), LossAverage(model, loss_fn), 0.0
    earlier = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    least = 1 + any(hasattr(layer, "running_mean") for layer in model.modules())  # for batch norm
    parts = max(min(4, samples // least), 1)
    for i in range(parts):
        rows = slice(i * samples // parts, (i + 1) * samples // parts)
        loss, weight = average.add(*take((inputs, targets), rows))[1:]
        if weight:
            (loss if average.is_a_sum else weight * loss).backward()
            total += weight
    for parameter, grad in earlier.items():
        if parameter.grad is not None and not average.is_a_sum:
            parameter.grad /= total
        if grad is not None:
            parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)
    return torch.tensor(average.mean * (samples if average.is_a_sum else 1))


def clipped_backward(model: nn.Module, inputs: Batch, targets: Batch, loss_fn: Any) -> Tensor:
    """Returns the mean loss. Leaves in .grad the mean gradient, with each sample's clipped to 1."""

    def losses(outputs: object, targets: Tensor) -> Tensor:
        if hasattr(loss_fn, "reduction"):
            unreduced = copy.copy(loss_fn)
            unreduced.reduction = "none"
        else:
            unreduced = partial(loss_fn, reduction="none")
        return unreduced(outputs, targets).unsqueeze(-1).flatten(1).mean(1)

    each = None if loss_fn is None else losses  # None stands for the model's own
    clipped = sg.clipped_grads(model, each, inputs, targets, max_norm=1.0)
    for name, total in clipped.items():
        model.get_parameter(name).grad = total.div_(count((inputs, targets)))
    return clipped.losses.mean()


def step_of(
    model: nn.Module,
    batch: Batch,
    loss_fn: LossFn,
    optimizer: str = "none",
    how: Callable[..., object] = backward,
    fresh_inputs: bool = False,  # for a model that overwrites them
) -> Callable[[], None]:
    """Returns a function that runs forward, backward and an update, at a rate of 0."""
    (inputs, targets), make = batch, OPTIMIZERS.get(optimizer)
    updater = make(model.parameters(), lr=0.0) if make else None

    def step() -> None:
        model.zero_grad()
        how(model, first(inputs) if fresh_inputs else inputs, targets, loss_fn)
        if updater:
            for parameter in model.parameters():
                if parameter.grad is not None and parameter.grad.is_sparse:  # which Adam refuses
                    parameter.grad = parameter.grad.to_dense()
            updater.step()

    return step


def cost_of(step: Callable[[], None]) -> Any:
    step()  # creates the optimizer's state
    seed()
    return sg.measure(step, repeats=1)


def optimizer_bytes(report: Any) -> int:
    """Returns the size of the optimizer's state, which `peak_bytes` leaves out."""
    return sum(event.bytes for event in report.timeline if event.kind == "optimizer state")


def describe(before: Any, after: Any) -> str:
    plain, changed = (report.peak_bytes + optimizer_bytes(report) for report in (before, after))
    return (
        f"before: {before}\nafter:  {after}\nWith {optimizer_bytes(after) / 2**20:.1f} MiB of the "
        f"optimizer's state, {changed / plain:.2f}× the peak, and "
        f"{after.flops / (before.flops or 1):.0%} of the FLOPs"
    )


def unchanged(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model)


def with_checkpoints(model: nn.Module, blocks: Sequence[str]) -> nn.Module:
    model = copy.deepcopy(model)
    for block in map(model.get_submodule, blocks):
        block.forward = partial(sg.checkpoint, block.forward)
    return model


def in_segments(chain: nn.Sequential, size: int, x: Tensor) -> Tensor:
    for start in range(0, len(chain), size):
        x = sg.checkpoint(chain[start : start + size], x)
    return x


def with_segments(model: Any, size: int) -> nn.Module:
    model = copy.deepcopy(model)
    model.forward = partial(in_segments, nn.Sequential(*model), size)
    return model


def recomputed(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    with sg.recompute():
        return function(*args, **kwargs)


def with_recompute(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    model.forward = partial(recomputed, model.forward)
    return model


def within(model: Any, inputs: Batch, budget: int, loss_fn: Any) -> nn.Module:
    """Returns the model with a plan for this budget, or for the least that these inputs allow."""
    try:
        return sg.fit_budget(model, inputs, budget, loss_fn=loss_fn)
    except ValueError as error:
        if not hasattr(error, "smallest"):
            raise
        return sg.fit_budget(model, inputs, error.smallest, loss_fn=loss_fn)


def with_budget(model: Any, batch: Batch, loss_fn: LossFn, plain: Any, percent: int) -> nn.Module:
    """Returns a copy within this percentage of the plain peak, for batches up to this size."""
    (inputs, targets), budget = batch, plain.peak_bytes * percent // 100
    return within(copy.deepcopy(model), inputs, budget, lambda y: loss_fn(y, targets))


def with_grid_mlps(model: Any, names: Sequence[str]) -> nn.Module:
    model = copy.deepcopy(model)
    for name in names:
        mlp = model.get_submodule(name)
        quarter = math.ceil(mlp[0].out_features / 4)
        model.set_submodule(name, sg.GridMLP.from_sequential(mlp, quarter))
    return model


def with_sparse_gradients(model: nn.Module, batch: Batch, policy: sg.Policy) -> nn.Module:
    return sg.sparsify(copy.deepcopy(model), policy, example=first(batch[0]))


def with_blocks(model: Any, names: Sequence[str], block_size: int, density: float) -> nn.Module:
    """Returns a pruned copy, which then needs training again."""
    model = copy.deepcopy(model)
    for name in names:
        pruned = sg.BlockSparseLinear.from_linear(model.get_submodule(name), block_size, density)
        model.set_submodule(name, pruned)
    return model


def grouped(model: nn.Module, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    with sg.group_param_grads(model, group_size=8):
        return function(*args, **kwargs)


def with_groups(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    model.forward = partial(grouped, model, model.forward)
    return model
