"""The arguments of the three public functions: a model, a batch and a loss.

The right answer is defined by running the model on each sample alone, so we must know how to cut
the batch into samples. A tensor that is B long along `batch_dim` holds one row for each sample.
Every other value among the inputs is *shared*: each sample is given all of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab import batches
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.layers import autocast_dtype, autocast_to
from sparsegrad_lab._internal.state import dry_run, initialize_lazy_layers, train_mode
from sparsegrad_lab.batches import DefaultLoss, LossFn
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm


@dataclass(frozen=True)
class Objective:
    """A model's loss on a batch, which can also be worked out for a part of that batch."""

    model: nn.Module
    parameters: dict[str, nn.Parameter]  # the trainable ones
    loss_fn: LossFn
    casts: dict[str, torch.dtype]  # the caller's autocast on each kind of device
    inputs: object
    batch_size: int
    batch_dim: int
    targets: Tensor | None = None
    target_dim: int = 0
    shared: tuple[Tensor, ...] = ()  # inputs that are as long as the batch only by chance

    def losses(self, model: Callable[..., object] | None = None) -> Tensor:
        """Runs the model, or a function in its place, and returns a loss for each sample.

        The default loss may instead be one number for the whole batch.
        """
        model, B = self.model if model is None else model, self.batch_size
        with self.autocast(enabled=True):
            loss = self.loss_fn(batches.forward(model, self.inputs), self.targets)
        got = tuple(loss.shape) if isinstance(loss, Tensor) else loss
        is_per_sample = isinstance(loss, Tensor) and got[:1] == (B,) and loss.numel() == B
        if is_per_sample or (isinstance(self.loss_fn, DefaultLoss) and got == ()):
            return loss
        raise ValueError(
            f"loss_fn must return one loss per sample, of shape ({B},), got {got}; use "
            'reduction="none" and sum over any other dimensions, or loss_fn=None for a model that '
            "computes its own loss"
        )

    @contextmanager
    def autocast(self, *, enabled: bool) -> Iterator[None]:
        """Turns the caller's autocast on or off. It is for the model and the loss, not for us."""
        with ExitStack() as stack:
            for device, dtype in self.casts.items():
                stack.enter_context(autocast_to(device, dtype if enabled else None))
            yield

    def has_samples(self, x: Tensor) -> bool:
        fits = x.dim() > self.batch_dim and x.shape[self.batch_dim] == self.batch_size
        return fits and not any(x is other for other in self.shared)

    def take(self, first: int, count: int) -> "Objective":
        """Returns the objective for `count` of the samples, with copies of their inputs."""
        return self.map_samples(lambda x, dim: x.narrow(dim, first, count), count)

    def map_samples(self, change: Callable[[Tensor, int], Tensor], batch_size: int) -> "Objective":
        """Returns the objective with `change(x, its batch dimension)` for each x that has samples.

        The inputs come first, and then the targets. All inputs are copied, since a model may
        overwrite them.
        """

        def copy(x: Tensor) -> Tensor:
            return (change(x, self.batch_dim) if self.has_samples(x) else x).clone()

        inputs = batches.each_tensor(copy, self.inputs)
        targets = None if self.targets is None else change(self.targets, self.target_dim)
        return replace(self, inputs=inputs, targets=targets, batch_size=batch_size)

    def with_shared_inputs(self) -> "Objective":
        """Returns the objective with `shared` filled in, for a batch as long as its sequences.

        Shapes cannot tell a causal mask of (T, T) from a padding mask of (B, T) then. So we try
        each choice, until a sample alone gives its own part of the batch's output.
        """
        B = self.batch_size
        tensors = [x for x in batches.tensors(self.inputs) if self.has_samples(x)]
        unclear = [x for x in tensors if {*x.shape} == {B}]
        if len(tensors) < 2 or not unclear or all(x.shape.count(B) < 2 for x in tensors):
            return self

        def scores(objective: Objective) -> Tensor:
            with dry_run(self.model), train_mode(self.model, training=False):
                return batches.tensors(objective.scores())[0]

        choices = (c for n in range(len(unclear) + 1) for c in combinations(unclear, n))
        with suppress(Exception):  # the loop will report the model's own error
            whole = scores(self.take(0, B))
            for candidate in (replace(self, shared=shared) for shared in choices):
                with suppress(Exception):
                    alone = scores(candidate.take(1, 1))
                    dim = next(d for d, size in enumerate(alone.shape) if size != whole.shape[d])
                    part = whole.narrow(dim, 1, 1)
                    if alone.shape == part.shape and (alone - part).norm() <= 1e-3 * part.norm():
                        return candidate
        return self

    def scores(self) -> Tensor | None:
        """Runs the model and returns its main output, such as the logits."""
        return batches.scores(batches.forward(self.model, self.inputs))

    def explain_failure(self, error: Exception) -> None:
        """Raises a ValueError if the model runs on the whole batch, after it failed on a sample."""
        try:
            with dry_run(self.model):
                self.take(0, self.batch_size).losses()
        except Exception:
            return
        tensors = {name: x for name, x in _named_parts(self.inputs) if isinstance(x, Tensor)}
        cut = ", ".join(name for name, x in tensors.items() if self.has_samples(x))
        shared = ", ".join(name for name, x in tensors.items() if not self.has_samples(x))
        raise ValueError(
            "inputs must be such that the model and the loss run on each sample alone, but they "
            f"run only on the whole batch. A sample is given its own row of {cut}"
            f"{' and all of ' if shared else ''}{shared}. If an input, such as the images, does "
            f"not have one row for each sample, pass one sample at a time ({error})"
        ) from error


def make_objective(
    model: nn.Module, loss_fn: LossFn | None, inputs: object, targets: Tensor | None, batch_dim: int
) -> Objective:
    """Checks the user's arguments, finds the batch in them, and returns them as an objective."""
    refuse_batch_norm(model)
    dim = checks.integer("batch_dim", batch_dim, 0)
    checks.optional_function("loss_fn", loss_fn)
    batches.refuse_packed(inputs)
    B, inputs = _batch_size(inputs, dim), batches.each_tensor(_detached, inputs)
    if not (targets is None or isinstance(targets, Tensor)):
        raise TypeError(f"targets must be a tensor or None, got {targets!r:.80}")
    initialize_lazy_layers(model, inputs)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise ValueError("model must have a parameter that requires a gradient, got none")
    devices = {"cpu" if p.is_cpu else p.device.type for p in parameters.values()}
    casts = {device: dtype for device in devices if (dtype := autocast_dtype(device))}
    loss_fn = DefaultLoss(inputs, targets) if loss_fn is None else loss_fn
    objective = Objective(model, parameters, loss_fn, casts, inputs, B, dim)
    _refuse_hidden_samples(objective)
    if targets is None:
        return objective
    target_dim = _target_dim(objective, targets)
    return replace(objective, targets=_detached(targets), target_dim=target_dim)


def _detached(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x.detach()  # autograd cannot save the former


def _batch_size(inputs: object, dim: int) -> int:
    """Returns the first length along `dim` such that all tensors of other lengths look shared."""
    tensors = batches.tensors(inputs)
    if not tensors:
        raise TypeError(
            f"inputs must be a tensor, or a tuple or mapping with tensors, got {inputs!r:.80}"
        )
    candidates = [x for x in tensors if x.dim() > dim]

    def row_type(x: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
        return x.dtype, (*x.shape[:dim], *x.shape[dim + 1 :])

    for size in (x.shape[dim] for x in candidates):
        row_types = {row_type(x) for x in candidates if x.shape[dim] == size}
        lengths = {length for _, shape in row_types for length in shape}
        others = [x for x in candidates if x.shape[dim] not in (1, size)]
        if size == 1 and any(row_type(x) in row_types for x in others):
            continue  # positions of (1, T), ahead of ids of (B, T)
        if all({*x.shape} <= lengths for x in others):  # positions of (T,), or a mask of (T, T)
            return size
    raise ValueError(
        f"inputs must all have the batch along dimension {dim}, or a size of 1 there if all "
        f"samples share them, got shapes {[tuple(x.shape) for x in tensors]} for "
        + ", ".join(name for name, x in _named_parts(inputs) if isinstance(x, Tensor))
    )


def _target_dim(objective: Objective, targets: Tensor) -> int:
    """Returns 0 or `batch_dim`. If the targets fit both, they follow the model's output."""
    B = objective.batch_size
    fits = [d for d in {0, objective.batch_dim} if targets.dim() > d and targets.shape[d] == B]
    if not fits:
        raise ValueError(f"targets must hold {B} samples, got shape {tuple(targets.shape)}")
    if len(fits) == 1 or B < 2:
        return max(fits)
    with dry_run(objective.model):
        scores = objective.take(0, 1).scores()
    return 0 if scores is None or len(scores) == 1 else objective.batch_dim


def _refuse_hidden_samples(objective: Objective) -> None:
    """Refuses a value that has a part for each sample, but is no tensor and so cannot be cut."""
    B = objective.batch_size
    for name, value in _named_parts(objective.inputs) if B > 1 else ():
        if isinstance(value, Tensor | Mapping | nn.Module | str | torch.Size):
            continue
        if isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim):
            is_cut = any(map(objective.has_samples, batches.tensors(value)))
            hides_samples = len(value) == B and not is_cut
        else:
            attributes = getattr(value, "__dict__", value)  # a dataclass may have slots instead
            hides_samples = any(map(objective.has_samples, batches.tensors(attributes)))
        if hides_samples:
            raise ValueError(
                f"{name} must not have a part for each of the {B} samples unless it is a tensor, "
                f"got {value!r:.80}; pass it as a tensor, or keep it on the model if all samples "
                "share it"
            )


def _named_parts(value: object, name: str = "inputs") -> Iterator[tuple[str, object]]:
    """Yields this value and all that it contains, each with the expression that leads to it."""
    yield name, value
    if isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_parts(part, f"{name}[{key!r}]")
