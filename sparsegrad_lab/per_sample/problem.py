"""The arguments of the three per-sample functions, checked once and shared by every route."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab import _checks, batches
from sparsegrad_lab._state import give_shapes, private_rng, untouched
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    parameters: dict[str, nn.Parameter]  # the trainable ones
    loss_fn: LossFn | None
    inputs: Any
    targets: Tensor | None
    size: int
    batch_dim: int
    target_dim: int = 0

    def has_samples(self, x: Tensor) -> bool:
        """Any other tensor among the inputs is shared, and every sample is given all of it."""
        return x.dim() > self.batch_dim and x.shape[self.batch_dim] == self.size

    def with_samples(self, change: Callable[[Tensor], Tensor]) -> Any:
        """The inputs, with each tensor that holds samples changed."""
        return batches.each_tensor(lambda x: change(x) if self.has_samples(x) else x, self.inputs)

    def loss(self, outputs: Any, targets: Any, count: int) -> Tensor:
        """One for each of `count` samples. With no `loss_fn`, one number for them all."""
        loss = batches.loss_of(outputs, targets, self.loss_fn)
        got = tuple(loss.shape) if isinstance(loss, Tensor) else loss
        is_each = isinstance(loss, Tensor) and got[:1] == (count,) and loss.numel() == count
        if is_each or (self.loss_fn is None and got == ()):
            return loss
        raise ValueError(
            f"loss_fn must return one loss per sample, of shape ({count},), got {got}; use "
            'reduction="none" and sum over any other dimensions, or loss_fn=None for a model that '
            "computes its own loss"
        )

    def loss_of_one(self, model: Callable[..., Any], sample: list[Tensor], target: Any) -> Tensor:
        """`sample` and `target` are one row of what `part` returns."""
        rows = iter(sample)
        inputs = self.with_samples(lambda _: next(rows).unsqueeze(self.batch_dim))
        outputs = batches.forward(model, batches.each_tensor(Tensor.clone, inputs))
        target = None if target is None else target.unsqueeze(self.target_dim)
        return self.loss(outputs, target, 1).sum()

    def part(self, rows: Any) -> tuple[list[Tensor], Any]:
        """These rows of the tensors that hold samples, with the batch dimension first."""
        tensors = filter(self.has_samples, batches.tensors(self.inputs))
        targets = None if self.targets is None else self.targets.movedim(self.target_dim, 0)[rows]
        return [x.movedim(self.batch_dim, 0)[rows] for x in tensors], targets

    def first_two(self) -> "Problem":
        inputs = self.with_samples(lambda x: x.narrow(self.batch_dim, 0, 2).clone())
        targets = None if self.targets is None else self.targets.narrow(self.target_dim, 0, 2)
        return replace(self, inputs=inputs, targets=targets, size=2)


def _detached(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x.detach()  # autograd cannot save the former


def _batch_size(inputs: Any, dim: int) -> int:
    """That of the first tensor such that each of the others agrees with it, or looks shared."""
    tensors = batches.tensors(inputs)
    if not tensors:
        raise TypeError(
            f"inputs must be a tensor, or a tuple or mapping with tensors, got {inputs!r:.80}"
        )
    long = [x for x in tensors if x.dim() > dim]

    def rest(x: Tensor) -> tuple[Any, ...]:
        return *x.shape[:dim], *x.shape[dim + 1 :]

    for size in (x.shape[dim] for x in long):
        kinds = {(x.dtype, rest(x)) for x in long if x.shape[dim] == size}
        lengths = {length for _, shape in kinds for length in shape}
        others = [x for x in long if x.shape[dim] not in (1, size)]
        if size == 1 and any((x.dtype, rest(x)) in kinds for x in others):
            continue  # positions of (1, T), ahead of ids of (B, T)
        if all({*x.shape} <= lengths for x in others):  # positions of (T,), or a mask of (T, T)
            return size
    raise ValueError(
        f"inputs must all have the batch along dimension {dim}, or a size of 1 there if all "
        f"samples share them, got shapes {[tuple(x.shape) for x in tensors]}"
    )


def pose(
    model: nn.Module, loss_fn: LossFn | None, inputs: Any, targets: Any, batch_dim: int
) -> Problem:
    refuse_batch_norm(model)
    dim = _checks.integer("batch_dim", batch_dim, 0)
    if not (loss_fn is None or callable(loss_fn)):
        raise TypeError(f"loss_fn must be a function or None, got {loss_fn!r:.80}")
    size, inputs = _batch_size(inputs, dim), batches.each_tensor(_detached, inputs)
    if not (targets is None or isinstance(targets, Tensor)):
        raise TypeError(f"targets must be a tensor or None, got {targets!r:.80}")
    give_shapes(model, inputs)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise ValueError("model must have a parameter that requires a gradient, got none")
    problem = Problem(model, parameters, loss_fn, inputs, None, size, dim)
    if targets is None:
        return problem
    fits = [d for d in {0, dim} if targets.dim() > d and targets.shape[d] == size]
    if not fits:
        raise ValueError(f"targets must hold {size} samples, got shape {tuple(targets.shape)}")
    target_dim = max(fits)
    if len(fits) > 1 and size > 1:  # both fit: take the one that the output uses
        with untouched(model), private_rng(), torch.no_grad():
            one = problem.with_samples(lambda x: x.narrow(dim, 0, 1).clone())
            scores = batches.scores(batches.forward(model, one))
        target_dim = 0 if scores is None or len(scores) == 1 else dim
    return replace(problem, targets=_detached(targets), target_dim=target_dim)
