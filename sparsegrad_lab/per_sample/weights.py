"""The tensor that stands in for a weight, and for whatever is computed from weights alone.

A lookup of positions, a transposed matrix and `1 + scale` are the same for all samples, so each
is one more weight to the op in which it meets the batch. That op finds its per-sample gradients.
They then go back to the parameters through the small graph that made it, once for each sample.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal.ops import leaves_among, nodes_under
from sparsegrad_lab._internal.torch_private import (
    saves_are_hooked,
    tensors_in,
    version,
    without_subclasses,
)
from sparsegrad_lab.per_sample import refusals, rules
from sparsegrad_lab.per_sample.terms import Dense, Term, transposed


class ExpandedWeight(Tensor):
    """Hands every torch function that it is passed to over to its session."""

    session: Any
    plain: Tensor  # its values, with no graph
    parameter: nn.Parameter | None = None  # unless it was computed
    # The weight that it was computed from, and a way to carry a term there in factors.
    shortcut: tuple["ExpandedWeight", Callable[[Term], Term], int] | None = None
    is_leaf = True  # to a checkpoint, which hands its replay a leaf as it is and detaches the rest

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, *kwargs.values()))
        weight = next(tensor for tensor in tensors if isinstance(tensor, cls))
        return weight.session.intercept(op, args, kwargs, tensors)


def derive(session: Any, op: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
    """Run an op that no sample takes part in. Each new result that needs a gradient is a weight."""
    with ExitStack() as stack:
        if saves_are_hooked():  # or a checkpoint would be replayed on every way back
            stack.enter_context(saved_tensors_hooks(Tensor.detach, _same))
        result = op(*args, **kwargs)
    for made in tensors_in([result]):
        if made.grad_fn is None:
            continue
        if isinstance(made, ExpandedWeight):  # changed in place, perhaps in its shape
            made.plain = made.detach()
        elif type(made) is Tensor and not any(made is x for x in given):
            refusals.refuse_odd_weight(op, made)
            plain, shortcut = made.detach(), _shortcut(op, args, kwargs, made)
            made.__class__ = ExpandedWeight
            vars(made).update(session=session, plain=plain, shortcut=shortcut)
    return result


def leave_values(model: nn.Module) -> None:
    """In place of the computed weights that modules have kept, as pruned ones do."""
    for attributes in map(vars, model.modules()):
        attributes |= {k: w.plain for k, w in attributes.items() if isinstance(w, ExpandedWeight)}


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _shortcut(op: Any, args: Any, kwargs: Any, made: Tensor) -> Any:
    if op is F.embedding:
        return args[1], partial(_looked_up, args[0].clone(), args[1].plain, kwargs), version(made)
    source = args[0] if args else None
    if isinstance(source, ExpandedWeight) and made.dim() == source.dim() == 2:
        swapped = made.shape == source.shape[::-1] and made.stride() == source.stride()[::-1]
        if swapped and made.data_ptr() == source.data_ptr():
            return source, partial(transposed, shape=made.shape), version(made)
    return None


def _looked_up(ids: Tensor, table: Tensor, options: dict[str, Any], term: Term) -> Term:
    """As if every sample had looked these ids up."""
    g = term.dense()
    g = g.reshape(len(g), ids.numel(), table.shape[1])
    return rules.embedding(g, ids.flatten().expand(len(g), -1), table, **options)["weight"]


def to_parameters(weight: ExpandedWeight, term: Term) -> Iterator[tuple[nn.Parameter, Term]]:
    """The parameters' terms, given that of a weight which may have been computed from them."""
    while (shortcut := weight.shortcut) and shortcut[2] == version(weight.plain):
        weight, term = shortcut[0], shortcut[1](term)
    if weight.parameter is not None:
        yield weight.parameter, term
        return
    with without_subclasses():
        nodes = nodes_under([weight.grad_fn])
        leaves: list[Any] = leaves_among(nodes)
        foreign = (getattr(leaf, "session", None) is not weight.session for leaf in leaves)
        # A custom backward need not be linear, and so could not be given each use apart.
        if any(foreign) or any(isinstance(node, BackwardCFunction) for node in nodes):
            raise refusals.Unsupported(refusals.STRAY)
        g = term.dense()
        found = _backward_for_each(weight, leaves, g.reshape(len(g), *weight.shape))
    for leaf, gradients in zip(leaves, found, strict=True):
        if gradients is not None:  # a sum's backward gives both its terms one tensor
            yield leaf.parameter, Dense(gradients.to_dense().clone())


def _backward_for_each(output: Tensor, leaves: list[Tensor], g: Tensor) -> Any:
    backward = partial(torch.autograd.grad, output, leaves, retain_graph=True, allow_unused=True)
    with suppress(RuntimeError):  # not every backward formula can be vectorised
        return backward(g, is_grads_batched=True)
    each = zip(*map(backward, g), strict=True)
    return [None if some[0] is None else torch.stack(some) for some in each]
