"""Each sample's loss, from a model that returns one number for the batch.

That number is no mean of the samples' own losses if, say, padding gives them unequal counts of
tokens. So we note the ops that made it: those that reduce the batch to a number, and the arithmetic
on such numbers. Afterwards we run them again, with every reduction kept within its sample.
"""

import torch
from torch import Tensor

from sparsegrad_lab._internal.ops import ELEMENTWISE, facts
from sparsegrad_lab._internal.torch_private import (
    argument_names,
    gradient_hooks,
    tensors_in,
    version,
)
from sparsegrad_lab.per_sample.axes import Tracker
from sparsegrad_lab.per_sample.refusals import Unsupported, refuse_mixed
from sparsegrad_lab.per_sample.taps import is_custom

NONE, MEAN, SUM = range(3)  # the `reduction` of torch's primitive losses


def split_by_sample(tracker: Tracker, loss: Tensor) -> Tensor:
    """(B,): what `loss` would be for each sample alone."""
    return _alone(tracker, loss)[0]


def _alone(tracker: Tracker, number: Tensor) -> tuple[Tensor, bool]:
    """Also says whether the number is a sum, which grows with the batch."""
    op, args, kwargs, versions = tracker.numbers.get(number) or (None, [], {}, [])
    changed = version(number) or versions != [*map(version, tensors_in(args))]
    if op is None or changed or gradient_hooks(number)[0] or is_custom(number.grad_fn):
        raise Unsupported("the model's own loss cannot be split by sample")
    name, names = facts(op).name, argument_names(op)
    if name in ("sum", "mean") and not args[0].dim():
        return _alone(tracker, args[0])
    if name in ("sum", "mean"):
        return _reduced(tracker, args[0].to(number.dtype), name == "mean"), name == "sum"
    if "reduction" in names and args[0].dim():
        given = dict(zip(names[1:], args[1:], strict=False)) | kwargs
        is_mean = given.get("reduction", MEAN) == MEAN
        each = tensors_in([op(args[0], **given | {"reduction": NONE})])[0]
        if not (is_mean and name.startswith("nll_loss")):
            return _reduced(tracker, each, is_mean), not is_mean
        # Cross-entropy divides by the weight of the targets that it does not ignore.
        counts = given["target"] != given["ignore_index"]
        if given["weight"] is not None:
            counts = counts * given["weight"][given["target"] * counts]
        total = _reduced(tracker, counts + torch.zeros_like(each), is_mean=False)
        return _reduced(tracker, each, is_mean=False) / total.where(total != 0, 1), False
    if facts(op).mixing != ELEMENTWISE:
        raise Unsupported(f"the model's own loss comes after {name}, which may mix samples")
    parts = {
        i: _alone(tracker, x) for i, x in enumerate(args) if torch.is_tensor(x) and tracker.where(x)
    }
    sums = [is_sum for _, is_sum in parts.values()]
    if name in ("mul", "div") and sums == [True]:
        raise Unsupported("the model's own loss scales a sum by what may be the batch's size")
    result = op(*(parts[i][0] if i in parts else x for i, x in enumerate(args)), **kwargs)
    return result, any(sums) and not (name == "div" and all(sums))


def _reduced(tracker: Tracker, x: Tensor, is_mean: bool) -> Tensor:
    dim, inner = refuse_mixed(tracker.where(x), "the model's own loss")
    parts = x.unflatten(dim, (-1, tracker.B, inner))
    others = [d for d in range(parts.dim()) if d != dim + 1]
    return parts.mean(others) if is_mean else parts.sum(others)
