"""Counting right answers. Where a batch does not show what a right answer is, the count is NaN.

With one label a sample there is no doubt. With a label for each position, the loss decides what
a score is compared with: a causal language model's takes the label of the *next* position.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab.batches import LossFn, class_axes, labels_of, own_loss, scores


def _is_torch_loss(output: Any, loss_fn: LossFn | None) -> bool:
    if loss_fn is None:
        return own_loss(output) is None
    function = getattr(loss_fn, "func", loss_fn)  # inside a partial
    return function in (F.cross_entropy, F.nll_loss) or type(function) in (
        nn.CrossEntropyLoss,
        nn.NLLLoss,
    )


def hits(output: Any, inputs: Any, targets: Any, loss_fn: LossFn | None) -> tuple[float, int]:
    """How many labels the highest score got right, and of how many. Ignored ones do not count."""
    labels = labels_of(inputs, targets)
    found = scores(output)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or found is None:
        return math.nan, 0
    axes = class_axes(found, labels)
    as_in_torch = isinstance(output, Tensor) and axes == [1]
    is_clear = labels.dim() == 1 or as_in_torch or _is_torch_loss(output, loss_fn)
    if not (axes and is_clear) or (classes := found.shape[axes[0]]) < 2:
        return math.nan, 0
    options = getattr(loss_fn, "keywords", {})
    ignored = getattr(loss_fn, "ignore_index", options.get("ignore_index", -100))
    labels = labels.long()
    counts = (labels >= 0) & (labels < classes) & (labels != ignored)
    return int((counts & (found.argmax(axes[0]) == labels)).sum()), int(counts.sum())
