"""The one form of batch and loss, for every function and lab that takes a model.

A model's *inputs* are a tensor, a tuple or list of arguments, or a mapping of keywords, such as a
tokenizer returns. A *batch* is a pair (inputs, targets), or else inputs alone, for a model that
computes its own loss. The *scores* are the tensor in a model's output that a loss compares with
the targets. `DefaultLoss` is the one rule for the loss when the user gives none.
"""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

# A user's batch, inputs, targets or output: tensors and other values, in tuples, lists or mappings.
Nested: TypeAlias = Any
LossFn = Callable[[Nested, Nested], Tensor]  # takes the model's output and the targets
Part = TypeVar("Part")


def arguments(inputs: object) -> tuple[tuple[Nested, ...], dict[str, Nested]]:
    """Returns the inputs as positional arguments and keywords."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
        return tuple(inputs), {}
    return (inputs,), {}


def forward(model: Callable[..., Nested], inputs: object) -> Nested:
    """Calls the model on the inputs, and returns its output."""
    args, kwargs = arguments(inputs)
    return model(*args, **kwargs)


def split(batch: Nested) -> tuple[Nested, Nested]:
    """Returns the inputs of a batch, and its targets or None."""
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    return (batch[0], batch[1]) if is_pair else (batch, None)


def labels_of(inputs: object, targets: object) -> Nested:
    """Returns the targets, or else the inputs' `labels`, or else None."""
    return inputs.get("labels") if targets is None and isinstance(inputs, Mapping) else targets


def each_value(change: Callable[[Any], object], value: Nested, kind: type | UnionType) -> Nested:
    """Returns `value` with each part of this `kind` changed. A mapping comes back as a dict."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        return {key: each_value(change, item, kind) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    items = [each_value(change, item, kind) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def each_tensor(change: Callable[[Tensor], object], value: Nested) -> Nested:
    """Returns `value` with each tensor changed."""
    return each_value(change, value, Tensor)


def _parts(value: object, kind: type[Part]) -> list[Part]:
    """Returns the parts of this `kind`. Unlike `each_value`, it calls no user's constructor."""
    if isinstance(value, kind):
        return [value]
    if not isinstance(value, Mapping | tuple | list):
        return []
    items = value.values() if isinstance(value, Mapping) else value
    return [part for item in items for part in _parts(item, kind)]


def tensors(value: object) -> list[Tensor]:
    """Returns the tensors in `value`, in order. It may also be a dataclass."""
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = [getattr(value, field.name) for field in fields(value)]
    return _parts(value, Tensor)


def count(value: object) -> int:
    """Returns the number of samples: the length that most of the tensors have, or else 0."""
    if isinstance(value, Tensor):
        return value.shape[0] if value.dim() else 0
    if packed := _parts(value, PackedSequence):
        return int(packed[0].batch_sizes[0])
    return statistics.mode([len(tensor) for tensor in tensors(value) if tensor.dim()] or [0])


def refuse_packed(value: object) -> None:
    """Raises a TypeError for a PackedSequence, whose rows are time steps and not samples."""
    if _parts(value, PackedSequence):
        raise TypeError(
            "inputs must be tensors that can be cut into samples, got a PackedSequence; pass the "
            "padded sequences and a tensor of their lengths, and pack them inside the model"
        )


def take(value: Nested, index: int | slice | list[int] | Tensor) -> Nested:
    """Returns these samples. A tensor of another length, such as a causal mask, stays whole."""
    refuse_packed(value)
    samples = count(value)
    return each_tensor(lambda x: x[index] if x.shape[:1] == (samples,) else x, value)


def _field(output: object, name: str) -> object:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def own_loss(output: object, *, anywhere: bool = False) -> Tensor | None:
    """Returns the loss that the model computed itself, or None if its output has none.

    That is the key or attribute `loss`, or else a single number, alone or first in a tuple. A
    number that comes later may be only a penalty, so it counts only with `anywhere`.
    """
    if isinstance(loss := _field(output, "loss"), Tensor):
        return loss
    items = output if isinstance(output, tuple | list) else [output]
    numbers = [x for x in items if isinstance(x, Tensor) and x.dim() == 0 and x.is_floating_point()]
    is_first = bool(numbers) and numbers[0] is items[0]
    return numbers[0] if is_first or (anywhere and len(numbers) == 1) else None


def scores(output: object) -> Tensor | None:
    """Returns the output's `logits`, or else its first tensor that is more than one number."""
    if isinstance(output, Tensor):
        return output if output.dim() else None
    if isinstance(logits := _field(output, "logits"), Tensor):
        return logits
    return next((tensor for tensor in tensors(output) if tensor.dim()), None)


def class_axes(output: object, labels: Tensor) -> list[int]:
    """Returns where the scores may have their classes: second, as torch has them, or last."""
    if (found := scores(output)) is None or found.dim() < 2:
        return []
    shape, axes = found.shape, sorted({1, found.dim() - 1})
    axes = [axis for axis in axes if shape[:axis] + shape[axis + 1 :] == labels.shape]
    # A `ModelOutput` is a mapping with attributes, and its logits are (batch, tokens, classes).
    is_model_output = isinstance(output, Mapping) and hasattr(output, "logits")
    return [2] if is_model_output and axes == [1, 2] else axes


def _needs_loss_fn(output: object, targets: object, reason: str) -> ValueError:
    """Returns the error for a batch that no default loss fits."""

    def describe(x: object) -> str:
        return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"{x!r:.60}"

    return ValueError(
        f"loss_fn is None, and no default loss fits the output, {describe(scores(output))}, and "
        f"the targets, {describe(targets)}: {reason}"
    )


def cross_entropy(
    output: object, targets: Tensor, reduction: str = "mean", axis: int | None = None
) -> Tensor:
    """Returns the cross-entropy of the scores. If the shapes allow two axes, `axis` decides."""
    found = scores(output)
    if targets.is_floating_point():  # they are probabilities
        axes = [1] if found is not None and found.shape == targets.shape else []
    else:
        axes, targets = class_axes(output, targets), targets.long()
    if found is None or not axes or found.shape[axes[0]] < 2:
        reason = (
            "cross-entropy needs the scores of two or more classes for each label, and no "
            "dimension for the classes in the labels. For a single score, pass "
            "loss_fn=nn.BCEWithLogitsLoss() or loss_fn=nn.MSELoss()"
        )
        raise _needs_loss_fn(output, targets, reason)
    axis = axes[0] if len(axes) == 1 else axis
    if axis is None:
        reason = (
            "the classes could be the second dimension or the last. Pass loss_fn=F.cross_entropy "
            "for the second, or a loss_fn that calls logits.movedim(-1, 1) first for the last"
        )
        raise _needs_loss_fn(output, targets, reason)
    classes_second = found.movedim(axis, 1) if axis > 1 else found
    return F.cross_entropy(classes_second, targets, reduction=reduction)


def squared_error(output: object, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Returns the squared error of the scores. A column and a vector count as equal shapes."""
    found = scores(output)
    fitting_shapes = targets.shape, (*targets.shape, 1), targets.squeeze(-1).shape
    if found is None or found.shape not in fitting_shapes:
        reason = "the squared error needs equal shapes. Give labels as integers, or pass a loss_fn"
        raise _needs_loss_fn(output, targets, reason)
    dtype = torch.promote_types(found.dtype, torch.float32)
    return F.mse_loss(found.to(dtype), targets.to(dtype).reshape(found.shape), reduction=reduction)


def _loss_for(targets: object) -> Callable[..., Tensor] | None:
    """Returns the loss that these targets call for, or None if several could be meant."""
    if not isinstance(targets, Tensor) or targets.is_complex():
        return None

    def are_probabilities(dim: int) -> bool:
        has_classes = targets.dim() > 1 and targets.shape[dim] > 1 and targets.min() >= 0
        return bool(has_classes and ((targets.sum(dim) - 1).abs() < 0.01).all())

    if not targets.is_floating_point() or (targets.numel() and are_probabilities(1)):
        return cross_entropy
    are_binary = ((targets == 0) | (targets == 1)).all()
    return None if are_binary or are_probabilities(-1) else squared_error


class DefaultLoss:
    """The `loss_fn(output, targets)` of a batch for which the user gave none.

    It is the model's own loss if there is one. Otherwise it is the cross-entropy for integer labels
    and for probabilities of classes, and the mean squared error for other real numbers. `earlier`
    is the loss of the batch before, so that a run keeps to one loss and to one axis of classes.
    """

    def __init__(self, inputs: object, targets: object, earlier: "DefaultLoss | None" = None):
        self.has_targets = targets is not None
        # A model that was not shown the targets cannot have computed a loss from them.
        later_arguments = (x for x in arguments(inputs)[0][1:] if isinstance(x, Tensor))
        self.model_has_labels = (
            not isinstance(targets, Tensor)
            or labels_of(inputs, None) is not None
            or any(x.device == targets.device and torch.equal(x, targets) for x in later_arguments)
        )
        self.of_scores = _loss_for(targets)  # the loss to use if the model has none of its own
        self.axis: int | None = earlier.axis if earlier else None  # of the classes, once known
        if earlier and earlier.of_scores not in (None, self.of_scores):
            # Any real values suit the squared error, even if a batch looks like probabilities.
            self.of_scores = squared_error if earlier.of_scores is squared_error else None

    def own(self, output: object) -> Tensor | None:
        """Returns the model's own loss, or None. A number ahead of the scores may be a penalty."""
        if self.model_has_labels or _field(output, "loss") is not None or scores(output) is None:
            return own_loss(output, anywhere=not self.has_targets)
        return None

    def __call__(self, output: object, targets: Nested) -> Tensor:
        if (loss := self.own(output)) is not None:
            return loss
        if targets is None or scores(output) is None:
            raise ValueError(
                f"loss_fn is None, and the model returned a {type(output).__name__} with no loss; "
                "put the labels among its inputs, or give (inputs, targets), or pass a loss_fn"
            )
        if self.of_scores is None:
            reason = (
                "these targets could call for several losses. Pass one, such as "
                "loss_fn=nn.BCEWithLogitsLoss() for targets of 0 and 1, or loss_fn=nn.MSELoss()"
            )
            raise _needs_loss_fn(output, targets, reason)
        if self.of_scores is squared_error:
            return squared_error(output, targets)
        if len(axes := class_axes(output, targets)) == 1:
            self.axis = axes[0]
        return cross_entropy(output, targets, axis=self.axis)


def loss_of(output: object, targets: object = None, loss_fn: LossFn | None = None) -> Tensor:
    """Returns the loss by `loss_fn` or the default rule. `loss_of(output)` is the model's own."""
    return (DefaultLoss(None, targets) if loss_fn is None else loss_fn)(output, targets)
