"""The one form of batch and loss, for every function and lab that takes a model.

A model's *inputs* are a tensor, a tuple or list of arguments, or a mapping of keywords, such as a
tokenizer returns. A *batch* is a pair (inputs, targets), or else inputs alone, for a model that
computes its own loss.
"""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

LossFn = Callable[[Any, Any], Tensor]  # of the model's output and the targets


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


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


def each_tensor(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with each tensor changed. A mapping comes back as a dict, and other values as is."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: each_tensor(change, item) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    items = [each_tensor(change, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    has_fields = is_dataclass(value) and not isinstance(value, Mapping)
    each_tensor(
        found.append, [getattr(value, f.name) for f in fields(value)] if has_fields else value
    )
    return found


def count(value: Any) -> int:
    """The number of samples: the length that most of its tensors have, or 0 if none has one."""
    return statistics.mode([len(tensor) for tensor in tensors(value) if tensor.dim()] or [0])


def take(value: Any, index: Any) -> Any:
    """These samples. A tensor of another length, such as a causal mask, belongs to them all."""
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
    if isinstance(logits := _field(output, "logits"), Tensor):
        return logits
    return next((tensor for tensor in tensors(output) if tensor.dim()), None)


def class_axes(scores: Tensor, labels: Tensor) -> list[int]:
    """Where the classes may lie, going by the shapes: second, as torch has them, or last."""
    shape, axes = scores.shape, {1, scores.dim() - 1} if scores.dim() > 1 else set()
    return [axis for axis in sorted(axes) if shape[:axis] + shape[axis + 1 :] == labels.shape]


def cross_entropy(scores: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """torch's, which also takes the classes last where they cannot be second."""
    axes = class_axes(scores, targets)
    scores = scores.movedim(-1, 1) if axes and axes[0] > 1 else scores
    return F.cross_entropy(scores, targets, reduction=reduction)


def loss_of(
    output: Any, targets: Any, loss_fn: LossFn | None, usual: LossFn = cross_entropy
) -> Tensor:
    """By `loss_fn`. With none, the model's own, or else the `usual` one of its scores."""
    if loss_fn is not None:
        return loss_fn(output, targets)
    if (loss := own_loss(output, anywhere=targets is None)) is not None:
        return loss
    if targets is None or (found := scores(output)) is None:
        raise ValueError(
            f"loss_fn is None, and the model returned a {type(output).__name__} with no loss; put "
            "the labels among its inputs, or give (inputs, targets), or pass a loss_fn"
        )
    return usual(found, targets)
