"""The arguments of the three per-sample functions, checked once and shared by every route."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from operator import eq
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab import batches
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.layers import autocast_dtype, autocast_to
from sparsegrad_lab._internal.state import dry_run, give_shapes, mode
from sparsegrad_lab.batches import DefaultLoss, LossFn
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    parameters: dict[str, nn.Parameter]  # the trainable ones
    loss_fn: LossFn
    inputs: Any
    targets: Tensor | None
    size: int
    batch_dim: int
    target_dim: int = 0
    # The caller's autocast on each kind of device. It holds for the model and the loss alone.
    casts: dict[str, torch.dtype] = field(default_factory=dict)
    is_new: bool = False  # whether this is the model's first check, which watches it more closely
    shared: tuple[Tensor, ...] = ()  # inputs that are as long as the batch only by chance
    ops: list[str] = field(default_factory=list)  # that the batch went through under the rules

    @property
    def has_default_loss(self) -> bool:
        return isinstance(self.loss_fn, DefaultLoss)

    def has_samples(self, x: Tensor) -> bool:
        """Any other tensor among the inputs is shared, and every sample is given all of it."""
        fits = x.dim() > self.batch_dim and x.shape[self.batch_dim] == self.size
        return fits and not any(x is other for other in self.shared)

    def with_shared_inputs(self) -> "Problem":
        """The problem with its `shared` inputs found, for a batch that is as long as a sequence.

        Shapes cannot tell a causal mask of (T, T) from a padding mask of (B, T) then. But only with
        the right reading does a sample alone give its own part of the batch's output.
        """
        given = [x for x in batches.tensors(self.inputs) if self.has_samples(x)]
        unclear = [x for x in given if {*x.shape} == {self.size}]
        if len(given) < 2 or not unclear or all(x.shape.count(self.size) < 2 for x in given):
            return self

        def scores(problem: Problem, rows: slice) -> Any:
            index = (slice(None),) * self.batch_dim + (rows,)
            inputs = batches.each_tensor(Tensor.clone, problem.with_samples(lambda x: x[index]))
            with dry_run(self.model), mode(self.model, training=False):
                return batches.scores(batches.forward(self.model, inputs))

        with suppress(Exception):  # the loop will report the model's own error
            whole = scores(self, slice(None))
            for shared in (c for n in range(len(unclear) + 1) for c in combinations(unclear, n)):
                with suppress(Exception):
                    one = scores(reading := replace(self, shared=shared), slice(1, 2))
                    part = whole.narrow([*map(eq, one.shape, whole.shape)].index(False), 1, 1)
                    if one.shape == part.shape and (one - part).norm() <= 1e-3 * part.norm():
                        return reading
        return self

    def with_samples(self, change: Callable[[Tensor], Tensor]) -> Any:
        """The inputs, with each tensor that holds samples changed."""
        return batches.each_tensor(lambda x: change(x) if self.has_samples(x) else x, self.inputs)

    def loss(self, model: Callable[..., Any], inputs: Any, targets: Any, count: int) -> Tensor:
        """A loss for each of `count` samples. The default loss is one number for them all."""
        with ExitStack() as stack:
            for device, dtype in self.casts.items():
                stack.enter_context(autocast_to(device, dtype))
            loss = self.loss_fn(batches.forward(model, inputs), targets)
        got = tuple(loss.shape) if isinstance(loss, Tensor) else loss
        is_each = isinstance(loss, Tensor) and got[:1] == (count,) and loss.numel() == count
        if is_each or (self.has_default_loss and got == ()):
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
        target = None if target is None else target.unsqueeze(self.target_dim)
        return self.loss(model, batches.each_tensor(Tensor.clone, inputs), target, 1).sum()

    def part(self, rows: Any) -> tuple[list[Tensor], Any]:
        """These rows of the tensors that hold samples, with the batch dimension first."""
        tensors = filter(self.has_samples, batches.tensors(self.inputs))
        targets = None if self.targets is None else self.targets.movedim(self.target_dim, 0)[rows]
        return [x.movedim(self.batch_dim, 0)[rows] for x in tensors], targets

    def explain_failure(self, error: Exception) -> None:
        """Raise a ValueError if the model runs on the whole batch, after it failed on a sample."""
        try:
            with dry_run(self.model):
                inputs = batches.each_tensor(Tensor.clone, self.inputs)
                self.loss(self.model, inputs, self.targets, self.size)
        except Exception:
            return
        found = [(name, x) for name, x in _named(self.inputs) if isinstance(x, Tensor)]
        cut, shared = ([n for n, x in found if self.has_samples(x) == has] for has in (True, False))
        raise ValueError(
            "inputs must be such that the model and the loss run on each sample alone, but they "
            f"run only on the whole batch. A sample is given its own row of {', '.join(cut)}"
            f"{' and all of ' * bool(shared)}{', '.join(shared)}. If something is listed apart "
            f"from the rows, such as images, pass one sample at a time ({error})"
        ) from error

    def first_two(self) -> "Problem":
        inputs = self.with_samples(lambda x: x.narrow(self.batch_dim, 0, 2).clone())
        targets = None if self.targets is None else self.targets.narrow(self.target_dim, 0, 2)
        return replace(self, inputs=inputs, targets=targets, size=2)


def _detached(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x.detach()  # autograd cannot save the former


def _named(value: Any, name: str = "inputs") -> list[tuple[str, Any]]:
    """This value and all that it contains, each with the expression that leads to it."""
    items = enumerate(value) if isinstance(value, tuple | list) else ()
    pairs = value.items() if isinstance(value, Mapping) else items
    return [(name, value), *(each for key, x in pairs for each in _named(x, f"{name}[{key!r}]"))]


def _refuse_hidden_rows(problem: Problem) -> None:
    """Every sample is given all of a value that is no tensor, so it must not have a part each."""
    for name, value in _named(problem.inputs)[1:] if problem.size > 1 else ():
        if isinstance(value, Tensor | Mapping | nn.Module | str | torch.Size):
            continue
        if isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim):
            is_cut = any(map(problem.has_samples, batches.tensors(value)))
            has_rows = len(value) == problem.size and not is_cut
        else:
            has_rows = any(
                map(problem.has_samples, batches.tensors(getattr(value, "__dict__", ())))
            )
        if has_rows:
            raise ValueError(
                f"{name} must not have a part for each of the {problem.size} samples unless it is "
                f"a tensor, got {value!r:.80}; pass it as a tensor, or keep it on the model if all "
                "samples share it"
            )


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
        f"samples share them, got shapes {[tuple(x.shape) for x in tensors]} for "
        + ", ".join(name for name, x in _named(inputs) if isinstance(x, Tensor))
    )


def pose(
    model: nn.Module, loss_fn: LossFn | None, inputs: Any, targets: Any, batch_dim: int
) -> Problem:
    refuse_batch_norm(model)
    dim = checks.integer("batch_dim", batch_dim, 0)
    checks.optional_function("loss_fn", loss_fn)
    batches.refuse_packed(inputs)
    size, inputs = _batch_size(inputs, dim), batches.each_tensor(_detached, inputs)
    if not (targets is None or isinstance(targets, Tensor)):
        raise TypeError(f"targets must be a tensor or None, got {targets!r:.80}")
    give_shapes(model, inputs)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise ValueError("model must have a parameter that requires a gradient, got none")
    devices = {"cpu" if p.is_cpu else p.device.type for p in parameters.values()}
    casts = {device: dtype for device in devices if (dtype := autocast_dtype(device))}
    loss_fn = DefaultLoss(inputs, targets) if loss_fn is None else loss_fn
    problem = Problem(model, parameters, loss_fn, inputs, None, size, dim, casts=casts)
    _refuse_hidden_rows(problem)
    if targets is None:
        return problem
    fits = [d for d in {0, dim} if targets.dim() > d and targets.shape[d] == size]
    if not fits:
        raise ValueError(f"targets must hold {size} samples, got shape {tuple(targets.shape)}")
    target_dim = max(fits)
    if len(fits) > 1 and size > 1:  # both fit: take the one that the output uses
        with dry_run(model):
            one = problem.with_samples(lambda x: x.narrow(dim, 0, 1).clone())
            scores = batches.scores(batches.forward(model, one))
        target_dim = 0 if scores is None or len(scores) == 1 else dim
    return replace(problem, targets=_detached(targets), target_dim=target_dim)
