"""The arguments of the three per-sample functions, checked once and shared by every route."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._state import give_shapes, private_rng, untouched
from sparsegrad_lab._torch_private import tensors_in
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm

LossFn = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    loss_fn: LossFn
    inputs: tuple[Tensor, ...]
    targets: Tensor | None
    batch_dim: int
    target_dim: int

    @property
    def size(self) -> int:
        return self.inputs[0].shape[self.batch_dim]

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def losses(self, outputs: Any, targets: Any, count: int) -> Tensor:
        losses = self.loss_fn(outputs, targets)
        if (
            not isinstance(losses, Tensor)
            or losses.shape[:1] != (count,)
            or losses.numel() != count
        ):
            got = tuple(losses.shape) if isinstance(losses, Tensor) else losses
            raise ValueError(
                f"loss_fn must return one loss per sample, of shape ({count},), got {got}; "
                'use reduction="none", and sum over any other dimensions'
            )
        return losses

    def loss_of_one(self, parameters: dict[str, Tensor], inputs: Any, target: Any) -> Tensor:
        batch = tuple(x.unsqueeze(self.batch_dim).clone() for x in inputs)
        outputs = torch.func.functional_call(self.model, parameters, batch)
        return self.losses(
            outputs, None if target is None else target.unsqueeze(self.target_dim), 1
        ).sum()

    def only(self, samples: list[int]) -> "Problem":
        def chosen(x: Tensor, dim: int) -> Tensor:
            return x.index_select(dim, torch.tensor(samples, device=x.device))

        targets = None if self.targets is None else chosen(self.targets, self.target_dim)
        inputs = tuple(chosen(x, self.batch_dim) for x in self.inputs)
        return replace(self, inputs=inputs, targets=targets)

    def part(self, first: int, count: int) -> tuple[Any, Any]:
        """These samples, with the batch dimension first."""
        inputs = tuple(x.movedim(self.batch_dim, 0)[first : first + count] for x in self.inputs)
        if self.targets is None:
            return inputs, None
        return inputs, self.targets.movedim(self.target_dim, 0)[first : first + count]


def _detached(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x.detach()  # autograd cannot save the former


def pose(model: nn.Module, loss_fn: LossFn, inputs: Any, targets: Any, batch_dim: int) -> Problem:
    refuse_batch_norm(model)
    dim = _checks.integer("batch_dim", batch_dim, 0)
    tensors = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"inputs must be a tensor or a tuple of tensors, got {inputs!r:.80}")
    if not (targets is None or isinstance(targets, Tensor)):
        raise TypeError(f"targets must be a tensor or None, got {targets!r:.80}")
    sizes = {x.shape[dim] if x.dim() > dim else None for x in tensors}
    if len(sizes) > 1 or None in sizes:
        shapes = [tuple(x.shape) for x in tensors]
        raise ValueError(
            f"inputs must all have the batch along dimension {dim}, got shapes {shapes}"
        )
    tensors, target_dim = tuple(map(_detached, tensors)), 0
    give_shapes(model, tensors)
    if targets is not None:
        targets = _detached(targets)
        fits = [d for d in {0, dim} if targets.dim() > d and targets.shape[d] in sizes]
        if not fits:
            raise ValueError(
                f"targets must hold {sizes.pop()} samples, got shape {tuple(targets.shape)}"
            )
        target_dim = max(fits)
        if len(fits) > 1 and len(targets) > 1:  # both fit: take the one that the output uses
            with untouched(model), private_rng(), torch.no_grad():
                output = tensors_in([model(*(x.narrow(dim, 0, 1).clone() for x in tensors))])[0]
            target_dim = 0 if len(output) == 1 else dim
    problem = Problem(model, loss_fn, tensors, targets, dim, target_dim)
    if not problem.parameters:
        raise ValueError("model must have a parameter that requires a gradient, got none")
    return problem
