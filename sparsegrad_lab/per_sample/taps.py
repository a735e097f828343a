"""Taps: nodes in the graph that change nothing, but turn the gradient they see into terms."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sparsegrad_lab._internal.ops import op_name
from sparsegrad_lab._internal.torch_private import (
    saves_are_hooked,
    version,
    view_base,
    will_run,
    without_autocast,
)
from sparsegrad_lab.per_sample import refusals
from sparsegrad_lab.per_sample.moves import Axis
from sparsegrad_lab.per_sample.rules import RULES, Rule
from sparsegrad_lab.per_sample.terms import Dense, Term, regroup
from sparsegrad_lab.per_sample.weights import ExpandedWeight, to_parameters


class _Tap(torch.autograd.Function):
    """Being "in place", it lets `relu_` follow."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor, x: Tensor | None, use: Callable[..., None]
    ) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(x)
        ctx.use, ctx.anchor = use, anchor
        return output

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        if will_run(ctx.anchor.grad_fn):  # and not if the pass only asks for the input's gradient
            ctx.use(g, *ctx.saved_tensors)
        if torch.is_grad_enabled():  # create_graph=True
            g = refusals.SecondOrder.apply(g, ctx.anchor)
        return g, None, None, None


def is_custom(node: Any) -> bool:
    """Is its backward step the user's Python?"""
    return isinstance(node, BackwardCFunction) and type(node).__name__ != "_TapBackward"


def _tap(
    session: Any, name: str, output: Tensor, x: Tensor | None, weights: Any, terms_of: Any
) -> Tensor:
    """`terms_of(g, x)` has a term for each key of `weights`."""
    call, tracker = session.calls, session.tracker
    tracker.may_replay |= saves_are_hooked()  # it may not have watched the op
    versions = {key: version(w.plain) for key, w in weights.items() if w.parameter is None}

    def use(g: Tensor, x: Tensor | None) -> None:
        refusals.refuse_in_backward(name, tracker, g, x)
        if any(version(weights[key].plain) != then for key, then in versions.items()):
            raise refusals.Unsupported(f"a computed weight is changed in place after {name}")
        tracker.in_a_rule = True
        try:
            with without_autocast():
                for key, term in terms_of(g, x).items() if session.B else ():
                    for parameter, found in to_parameters(weights[key], term):
                        session.collect(parameter, found, call)
        finally:
            tracker.in_a_rule = False

    return _Tap.apply(output, session.anchor, x, use)


def copies(
    session: Any, name: str, weight: ExpandedWeight, shape: list[int], axis: Axis | None
) -> Tensor:
    """The weight, broadcast to `shape` so that each sample has its own. One sample has no axis."""

    def terms_of(g: Tensor, _: None) -> dict[str, Term]:
        g = g.to_dense().clone()  # other weights may be given the same tensor
        if axis is None:
            return {"": Dense(g[None])}
        rows = Dense(g.movedim(axis.dim, 0))
        return {"": regroup(rows, shape[axis.dim] // (session.B * axis.inner), axis.inner)}

    with session.tracker.looking_away(weight.plain):
        values = weight.plain.expand(shape).clone(memory_format=torch.contiguous_format)
        if axis is not None:
            session.tracker.declare(values, axis)
        return _tap(session, name, values, None, {"": weight}, terms_of)


@cache
def _argument_names(rule: Rule) -> list[str]:
    return list(inspect.signature(rule).parameters)[1:]


def by_rule(session: Any, op: Any, args: Any, kwargs: Any, batch: list[Tensor]) -> Tensor:
    """Run the op on plain weights, and have its rule see the output gradient."""
    rule, name, B, tracker = RULES[op], op_name(op), session.B, session.tracker
    names = _argument_names(rule)
    given = dict(zip(names, args, strict=False)) | kwargs
    x = given.pop(names[0])
    if B < 2 and isinstance(x, ExpandedWeight):
        x = copies(session, name, x, [*x.shape], None)
    refusals.refuse_odd_call(name, x, given, ExpandedWeight, session)
    weights = {key: value for key, value in given.items() if isinstance(value, ExpandedWeight)}
    given |= {key: weight.plain for key, weight in weights.items()}
    positional = [given[key] for key in names[1 : len(args)]]
    keywords = {key: given[key] for key in kwargs if key != names[0]}

    axis = session.axis(x, f"the input of {name}")
    if op is F.linear and B > 1 and len(batch) == 1 and x.numel() and axis.dim < x.dim() - 1:
        # The commonest op is four primitive ones, and is known to leave the batch in its place.
        with tracker.looking_away(x, given["weight"]):
            output = op(x, *positional, **keywords)
        tracker.declare(output, axis)
        axes = axis, axis
    else:
        output = op(x, *positional, **keywords)
        axes = axis, session.axis(output, name)
    if not weights:
        return output
    refusals.refuse_odd_batch(name, x, axes[0], B, given)
    shape, dtype = output.shape, next(iter(weights.values())).plain.dtype

    def terms_of(g: Tensor, x: Tensor) -> dict[str, Any]:
        if not g.numel():  # a sequence of no tokens
            return {k: Dense(w.plain.new_zeros(B, *w.plain.shape)) for k, w in weights.items()}
        if g.dtype != dtype or x.dtype != dtype:  # as under autocast
            x, g = x.to(dtype) if x.is_floating_point() else x, g.to(dtype)
        g = g if g.shape == shape else g.reshape(shape)
        if axes[0].dim or axes[1].dim:  # swapped and not moved, which would shift the channels
            x, g = x.transpose(axes[0].dim, 0), g.transpose(axes[1].dim, 0)
        if B == 1 and _is_unbatched(op, x, given):
            x, g = x[None], g[None]
        found, inner = rule(g, x, **given), axes[0].inner
        terms = {k: found[k] if isinstance(found[k], Term) else Dense(found[k]) for k in weights}
        return {k: regroup(t, x.shape[0] // (B * inner), inner) for k, t in terms.items()}

    # An "in-place" op on a view would make autograd copy the whole gradient twice.
    if (whole := view_base(output)) is not output:
        is_reshaped = op is F.linear and output.is_contiguous() and whole.is_contiguous()
        whole = whole if is_reshaped else output.clone()
    with tracker.looking_away(x, whole):
        tapped = _tap(session, name, whole, x.detach(), weights, terms_of)
        return tapped if tapped.shape == shape else tapped.view(shape)


def _is_unbatched(op: Any, x: Tensor, given: dict[str, Any]) -> bool:
    """With one sample nothing is tracked, and an op may have been given it with no batch."""
    if op_name(op).startswith("conv"):
        return bool(x.dim() < given["weight"].dim())
    return x.dim() <= len(given.get("normalized_shape", [0] * (op_name(op) == "linear")))
