"""Counting right answers. Where a batch does not show what a right answer is, the count is NaN.

With one label a sample there is no doubt. With a label for each position, the loss decides what
a score is compared with: a causal language model's takes the label of the *next* position.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab.batches import DefaultLoss, LossFn, class_axes, labels_of, scores


def _is_torch_loss(loss_fn: LossFn) -> bool:
    function = getattr(loss_fn, "func", loss_fn)  # inside a partial
    return function in (F.cross_entropy, F.nll_loss) or type(function) in (
        nn.CrossEntropyLoss,
        nn.NLLLoss,
    )


def hits(output: Any, inputs: Any, targets: Any, loss_fn: LossFn) -> tuple[float, int]:
    """How many labels the highest score got right, and of how many. Ignored ones do not count."""
    labels = labels_of(inputs, targets)
    found = scores(output)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or found is None:
        return math.nan, 0
    axes = class_axes(output, labels)
    if isinstance(loss_fn, DefaultLoss) and loss_fn.axis is not None:
        axis = loss_fn.axis
    elif _is_torch_loss(loss_fn) or labels.dim() == 1 or (found is output and axes == [1]):
        axis = 1
    else:
        return math.nan, 0
    if axis not in axes or (classes := found.shape[axis]) < 2:
        return math.nan, 0
    options = getattr(loss_fn, "keywords", {})
    ignored = getattr(loss_fn, "ignore_index", options.get("ignore_index", -100))
    labels = labels.long()
    counts = (labels >= 0) & (labels < classes) & (labels != ignored)
    return int((counts & (found.argmax(axis) == labels)).sum()), int(counts.sum())
