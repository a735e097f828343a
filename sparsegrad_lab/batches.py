"""The one form of batch and loss, for every function and lab that takes a model.

A model's *inputs* are a tensor, a tuple or list of arguments, or a mapping of keywords, such as a
tokenizer returns. A *batch* is a pair (inputs, targets), or else inputs alone, for a model that
computes its own loss. `DefaultLoss` is the one rule for the loss when the user gives none.
"""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

LossFn = Callable[[Any, Any], Tensor]  # of the model's output and the targets


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    are_several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    return tuple(inputs) if are_several else (inputs,), {}


def forward(model: Callable[..., Any], inputs: Any) -> Any:
    args, kwargs = arguments(inputs)
    return model(*args, **kwargs)


def split(batch: Any) -> tuple[Any, Any]:
    """The inputs, and the targets or None."""
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    return (batch[0], batch[1]) if is_pair else (batch, None)


def labels_of(inputs: Any, targets: Any) -> Any:
    """The targets, or else the inputs' `labels`, if they have any."""
    return inputs.get("labels") if targets is None and isinstance(inputs, Mapping) else targets


def each_value(change: Callable[[Any], Any], value: Any, kind: Any) -> Any:
    """`value` with each part of this `kind` changed. A mapping comes back as a dict."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        return {key: each_value(change, item, kind) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    items = [each_value(change, item, kind) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def each_tensor(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with each tensor changed."""
    return each_value(change, value, Tensor)


def _parts(value: Any, kind: Any) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value
    is_nested = isinstance(value, Mapping | tuple | list)
    return [part for item in items for part in _parts(item, kind)] if is_nested else []


def tensors(value: Any) -> list[Tensor]:
    has_fields = is_dataclass(value) and not isinstance(value, Mapping)
    return _parts([getattr(value, f.name) for f in fields(value)] if has_fields else value, Tensor)


def count(value: Any) -> int:
    """The number of samples: the length that most of its tensors have, or 0 if none has one."""
    if isinstance(value, Tensor):
        return value.shape[0] if value.dim() else 0
    for packed in _parts(value, PackedSequence):
        return int(packed.batch_sizes[0])
    return statistics.mode([len(tensor) for tensor in tensors(value) if tensor.dim()] or [0])


def refuse_packed(value: Any) -> None:
    """Raise a TypeError for a PackedSequence, whose rows are time steps and not samples."""
    if _parts(value, PackedSequence):
        raise TypeError(
            "inputs must be tensors that can be cut into samples, got a PackedSequence; pass the "
            "padded sequences and a tensor of their lengths, and pack them inside the model"
        )


def take(value: Any, index: Any) -> Any:
    """These samples. A tensor of another length, such as a causal mask, belongs to them all."""
    refuse_packed(value)
    samples = count(value)
    return each_tensor(lambda x: x[index] if x.shape[:1] == (samples,) else x, value)


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def own_loss(output: Any, *, anywhere: bool = False) -> Tensor | None:
    """The output's `loss`, as a key or an attribute. Or a bare number, alone or ahead of others.

    One that comes later may be a mere penalty, so it counts only with `anywhere`.
    """
    if isinstance(loss := _field(output, "loss"), Tensor):
        return loss
    items = output if isinstance(output, tuple | list) else [output]
    found = [x for x in items if isinstance(x, Tensor) and x.dim() == 0 and x.is_floating_point()]
    return found[0] if found and (found[0] is items[0] or (anywhere and len(found) == 1)) else None


def scores(output: Any) -> Tensor | None:
    """The output's `logits`, or else its first tensor that is more than a number."""
    if isinstance(output, Tensor):
        return output if output.dim() else None
    if isinstance(logits := _field(output, "logits"), Tensor):
        return logits
    return next((tensor for tensor in tensors(output) if tensor.dim()), None)


def class_axes(output: Any, labels: Tensor) -> list[int]:
    """Where the classes of the output's scores may lie: second, as torch has them, or last."""
    if (found := scores(output)) is None or found.dim() < 2:
        return []
    shape, axes = found.shape, sorted({1, found.dim() - 1})
    axes = [axis for axis in axes if shape[:axis] + shape[axis + 1 :] == labels.shape]
    # A `ModelOutput` is a mapping with attributes, and its logits are (batch, tokens, classes).
    is_model_output = isinstance(output, Mapping) and hasattr(output, "logits")
    return [2] if is_model_output and axes == [1, 2] else axes


def _needs_loss_fn(output: Any, targets: Any, reason: str) -> ValueError:
    def describe(x: Any) -> str:
        return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"{x!r:.60}"

    return ValueError(
        f"loss_fn is None, and no default loss fits the output, {describe(scores(output))}, and "
        f"the targets, {describe(targets)}: {reason}"
    )


def cross_entropy(
    output: Any, targets: Tensor, reduction: str = "mean", axis: int | None = None
) -> Tensor:
    """The cross-entropy of the output's scores. `axis` has the classes if the shapes allow two."""
    found: Any = scores(output)
    if targets.is_floating_point():
        axes = [1] if found.shape == targets.shape else []
    else:
        axes, targets = class_axes(output, targets), targets.long()
    if not axes or found.shape[axes[0]] < 2:
        raise _needs_loss_fn(
            output,
            targets,
            "cross-entropy needs the scores of two or more classes for each label, and no "
            "dimension for the classes in the labels. For a single score, pass "
            "loss_fn=nn.BCEWithLogitsLoss() or loss_fn=nn.MSELoss()",
        )
    if (axis := axes[0] if len(axes) == 1 else axis) is None:
        raise _needs_loss_fn(
            output,
            targets,
            "the classes could be the second dimension or the last. Pass loss_fn=F.cross_entropy "
            "for the second, or a loss_fn that calls logits.movedim(-1, 1) first for the last",
        )
    return F.cross_entropy(
        found.movedim(axis, 1) if axis > 1 else found, targets, reduction=reduction
    )


def squared_error(output: Any, targets: Tensor, reduction: str = "mean") -> Tensor:
    """The squared error of the output's scores. A column of scores fits a vector of targets."""
    found: Any = scores(output)
    if found.shape not in (targets.shape, (*targets.shape, 1), targets.squeeze(-1).shape):
        raise _needs_loss_fn(
            output,
            targets,
            "the squared error needs equal shapes. Give labels as integers, or pass a loss_fn",
        )
    dtype = torch.promote_types(found.dtype, torch.float32)
    return F.mse_loss(found.to(dtype), targets.to(dtype).reshape(found.shape), reduction=reduction)


def _loss_for(targets: Any) -> Callable[..., Tensor] | None:
    """The loss that these targets call for, or None if they leave it open."""
    if not isinstance(targets, Tensor) or targets.is_complex():
        return None
    if not targets.is_floating_point():
        return cross_entropy

    def are_probabilities(dim: int) -> bool:
        has_classes = targets.dim() > 1 and targets.shape[dim] > 1 and targets.min() >= 0
        return bool(has_classes and ((targets.sum(dim) - 1).abs() < 0.01).all())

    if targets.numel() and are_probabilities(1):
        return cross_entropy
    is_open = ((targets == 0) | (targets == 1)).all() or are_probabilities(-1)
    return None if is_open else squared_error


class DefaultLoss:
    """The `loss_fn(output, targets)` of a batch for which the user gave none.

    It is the model's own loss if there is one. Otherwise it is the cross-entropy for integer labels
    and for probabilities of classes, and the mean squared error for other real numbers. `earlier`
    is the loss of the batch before, so that a run keeps to one loss and to one axis of classes.
    """

    def __init__(self, inputs: Any, targets: Any, earlier: "DefaultLoss | None" = None) -> None:
        self.has_targets = targets is not None
        # A model that was not shown the targets cannot have computed a loss from them.
        shown = (x for x in arguments(inputs)[0][1:] if isinstance(x, Tensor))
        self.model_has_labels = (
            not isinstance(targets, Tensor)
            or labels_of(inputs, None) is not None
            or any(x.device == targets.device and torch.equal(x, targets) for x in shown)
        )
        self.of_scores = _loss_for(targets)
        self.axis: int | None = earlier.axis if earlier else None
        if earlier and earlier.of_scores not in (None, self.of_scores):
            self.of_scores = squared_error if earlier.of_scores is squared_error else None

    def own(self, output: Any) -> Tensor | None:
        """The model's own loss, or None. A number ahead of the scores may be a mere penalty."""
        is_sure = self.model_has_labels or _field(output, "loss") is not None
        if is_sure or scores(output) is None:
            return own_loss(output, anywhere=not self.has_targets)
        return None

    def __call__(self, output: Any, targets: Any) -> Tensor:
        if (loss := self.own(output)) is not None:
            return loss
        if targets is None or scores(output) is None:
            raise ValueError(
                f"loss_fn is None, and the model returned a {type(output).__name__} with no loss; "
                "put the labels among its inputs, or give (inputs, targets), or pass a loss_fn"
            )
        if self.of_scores is None:
            raise _needs_loss_fn(
                output,
                targets,
                "these targets could call for several losses. Pass one, such as "
                "loss_fn=nn.BCEWithLogitsLoss() for targets of 0 and 1, or loss_fn=nn.MSELoss()",
            )
        if self.of_scores is squared_error:
            return squared_error(output, targets)
        if len(axes := class_axes(output, targets)) == 1:
            self.axis = axes[0]
        return cross_entropy(output, targets, axis=self.axis)


def loss_of(output: Any, targets: Any, loss_fn: LossFn | None) -> Tensor:
    """The loss by `loss_fn`, or by the default rule if that is None."""
    return (DefaultLoss(None, targets) if loss_fn is None else loss_fn)(output, targets)
