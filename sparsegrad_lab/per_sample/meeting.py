"""What happens to a call that is given a weight.

If no sample takes part, its result is one more weight (see `weights`). Otherwise the weight meets
the batch here, in one of three ways. The op has a rule, or can be rewritten with ops that have
one. Or it broadcasts the weight, as `x * scale` and `token.expand(B, 1, -1)` do. Then each sample
is given a copy of its own, and the ordinary gradient of the copies is the per-sample gradient.
"""

from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._internal.ops import op_name, read_by_call, written_by_call
from sparsegrad_lab._internal.torch_private import tree_map, without_subclasses
from sparsegrad_lab.per_sample import refusals, taps
from sparsegrad_lab.per_sample.moves import Axis
from sparsegrad_lab.per_sample.rewrites import rewritten
from sparsegrad_lab.per_sample.rules import RULES
from sparsegrad_lab.per_sample.weights import ExpandedWeight, derive

_ARITHMETIC = (
    "add sub rsub subtract mul multiply div idiv rdiv divide truediv true_divide pow rpow addcmul "
    "addcdiv lerp where clamp clip max min maximum minimum logaddexp copy"
)
# Ops that broadcast all their arguments, with how many last dimensions take no part in that.
BROADCASTING = dict.fromkeys(_ARITHMETIC.split(), 0)
BROADCASTING |= {"matmul": 2, "scaled_dot_product_attention": 2}
EXPANDING, REPEATING = ("expand", "expand_as", "broadcast_to"), ("repeat", "tile")


def meet(session: Any, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    name = op_name(op)
    with without_subclasses():
        refusals.refuse_call(op, args, ExpandedWeight)
        read = read_by_call(name, tensors)
        plain = [x for x in read if not isinstance(x, ExpandedWeight)]
        if len(plain) == len(read) or not torch.is_grad_enabled():
            return op(*args, **kwargs)
        batch = [x for x in plain if session.has_samples(x)]
        if plain and not batch and not _writes(op, args, kwargs):
            adopted = {id(x): y for x in plain if (y := _adopted(session, x, op)) is not None}
            args, kwargs = tree_map(lambda x: adopted.get(id(x), x), (args, kwargs))
            batch = [*adopted.values()]
        if not batch:
            result = derive(session, op, args, kwargs, tensors)
            spreads = name in EXPANDING + REPEATING and args and session.B > 1
            return _spread(session, name, args[0], result) if spreads else result
        if op in RULES:
            return taps.by_rule(session, op, args, kwargs, batch)
        if (again := rewritten(op, name.strip("_"), args, kwargs)) is None:
            return _with_copies(session, op, args, kwargs, batch[0])
    return again()


def _writes(op: Any, args: Any, kwargs: Any) -> list[Any]:
    if op.__name__ == "__set__":
        return list(args[:1])
    return written_by_call(op, op.__name__, args, kwargs)


def _adopted(session: Any, x: Tensor, op: Any) -> Tensor | None:
    """A tensor that is not from the inputs, as a batch if it has B equal slices.

    Token types and a first state of zeros have. It is a guess, but a safe one: if it is wrong, the
    tracker will see samples mix.
    """
    if op in RULES and not session.depth and session.fits(x):  # called beside the model
        return session.batched(x)
    may_be = x.layout == torch.strided and not x.requires_grad
    for dim in range(min(x.dim() - 1, 2) if may_be else 0):
        if x.shape[dim] == session.B and torch.equal(x, x.narrow(dim, 0, 1).expand_as(x)):
            return session.tracker.enter(x.clone(), dim)
    return None


def _spread(session: Any, name: str, weight: ExpandedWeight, result: Tensor) -> Tensor:
    """The same guess for a weight that is expanded or repeated B times, as a class token is."""
    shape = [1] * (result.dim() - weight.dim()) + [*weight.shape]
    counts = [n // (m or 1) for n, m in zip(result.shape, shape, strict=True)]
    if session.B not in counts:
        return result
    dim = counts.index(session.B)
    copies = taps.copies(session, name, weight, [session.B, *shape], Axis(0))
    copies, counts[dim] = copies.movedim(0, dim).flatten(dim, dim + 1), 1
    return copies.repeat(counts) if name in REPEATING else copies.expand(result.shape)


def _with_copies(session: Any, op: Any, args: Any, kwargs: Any, x: Tensor) -> Any:
    """x is an argument that holds samples."""
    name = op_name(op).strip("_")

    def copies(weight: Any) -> Any:
        if not isinstance(weight, ExpandedWeight):
            return weight
        if session.B < 2:  # then any op will do, since the gradient is the sample's
            return taps.copies(session, name, weight, [*weight.shape], None)
        dim, inner = session.axis(x, f"the input of {name}")
        shape, dim = [1] * (x.dim() - weight.dim()) + [*weight.shape], dim - x.dim()
        if shape[dim] != 1 or dim >= -BROADCASTING[name]:
            raise refusals.Unsupported(f"a weight in {name} is not the same for all samples")
        shape[dim] = x.shape[dim]
        found = taps.copies(session, name, weight, shape, Axis(dim + len(shape), inner))
        # A tensor with no dimensions gives way to the other's dtype, and its copies must too.
        return found if weight.dim() else found.to(x.device, torch.result_type(x, weight))

    if not any(isinstance(target, ExpandedWeight) for target in _writes(op, args, kwargs)):
        if session.B < 2:
            args, kwargs = tree_map(copies, (args, kwargs))
            return op(*args, **kwargs)
        if name in BROADCASTING and x.numel():
            return op(*map(copies, args), **{key: copies(value) for key, value in kwargs.items()})
    result = op(*args, **kwargs)
    refusals.refuse_without_rule(op, result)
    return result
