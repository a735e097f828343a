"""Expanded weights: parameters that collect one gradient per sample.

The idea is that of PyTorch's own expanded weights, but the code is not. For a while, each
parameter is replaced by a wrapper that intercepts the function it is passed to. The function runs
on the plain weight, so autograd computes the input's gradient as usual, and a *tap* on its output
hands the output gradient to the op's rule. We depart from the original in following the batch
through the model (see `axes`) instead of trusting the first dimension.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from sparsegrad_lab._torch_private import (
    PARAMETERS,
    backward_pass,
    leaf_subclass,
    remove_hook,
    tensors_in,
    tree_map,
    unwrapped,
    view_base,
    will_run,
)
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.per_sample import refusals
from sparsegrad_lab.per_sample.axes import Axis
from sparsegrad_lab.per_sample.hooks import TwoWayTracker
from sparsegrad_lab.per_sample.rules import RULES, Rule, op_name
from sparsegrad_lab.per_sample.terms import Dense, Term, regroup


class ExpandedWeight(Tensor):
    parameter: nn.Parameter
    plain: Tensor
    session: "Session"

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with unwrapped():
            weights = [t for t in tensors_in((args, *kwargs.values())) if isinstance(t, cls)]
            if op in RULES and torch.is_grad_enabled():
                return weights[0].session.call(op, args, kwargs)
            refusals.refuse_own_gradient(op)
            result = op(*args, **kwargs)
            refusals.refuse_without_rule(op, result)
            return result


@cache
def _argument_names(rule: Rule) -> list[str]:
    return list(inspect.signature(rule).parameters)[1:]


class _Tap(torch.autograd.Function):
    """Changes nothing, but sees the output gradient. Being "in place", it lets `relu_` follow."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor, x: Tensor, use: Callable[..., None]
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


class Session:
    """Once begun, calls `collect(parameter, term, forward call)` for each use of a weight."""

    def __init__(self, model: nn.Module, batch_size: int, batch_dim: int, collect: Any) -> None:
        self.model, self.B, self.batch_dim, self.collect = model, batch_size, batch_dim, collect
        self.tracker = TwoWayTracker(batch_size)
        # It stands for all weights in the graph. A pass that wants its gradient wants theirs.
        self.root = torch.empty(0, requires_grad=True)
        with torch.enable_grad():
            self.anchor = self.root.view(0)
        self.wrappers: dict[Tensor, ExpandedWeight] = {}
        self.calls = self.depth = 0

    def begin(self, undo: Undo) -> None:
        refusals.refuse_own_products(self.model)
        undo.add(self.wrappers.clear)  # they point back here, and would tie a cycle
        undo.add(self.tracker.steps.clear)
        undo.add(self.tracker.gradients.clear)
        for module in self.model.modules():
            own = getattr(module, PARAMETERS)
            for name, parameter in [*own.items()]:
                if parameter is not None and parameter.requires_grad:
                    undo.put(own, name, self._wrap(parameter))
        refusals.refuse_hooks(self.wrappers)
        undo.add(self.model.register_forward_pre_hook(self._enter, with_kwargs=True).remove)
        undo.add(self.model.register_forward_hook(self._leave, always_call=True).remove)
        if self.B > 1:  # one sample has nobody to mix with
            undo.push(self.tracker)

    def _wrap(self, parameter: nn.Parameter) -> ExpandedWeight:
        refusals.refuse_second_expansion(parameter, ExpandedWeight)
        refusals.refuse_lazy(parameter)
        if parameter not in self.wrappers:
            plain = parameter.detach()
            wrapper: Any = leaf_subclass(ExpandedWeight, plain)
            wrapper.parameter, wrapper.plain, wrapper.session = parameter, plain, self
            self.wrappers[parameter] = wrapper
        return self.wrappers[parameter]

    def guard(self, undo: Undo) -> None:
        """Refuse in backward, if a gradient reaches a weight by a way that no rule saw."""
        with unwrapped():
            for tensor in (*self.wrappers, *self.wrappers.values()):
                undo.add(remove_hook, tensor, refusals.refuse_stray)
                tensor.register_hook(refusals.refuse_stray)

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        self.depth += 1
        self.calls += backward_pass() is None
        self.tracker.in_forward |= backward_pass() is None
        tensors = tensors_in((args, *kwargs.values()))
        batched = {id(t): self._batched(t) for t in tensors if self._fits(t)}
        if tensors and not batched and not any(self.tracker.where(t) for t in tensors):
            refusals.refuse_other_batch(tensors[0], self.B, self.batch_dim)
        return tree_map(lambda value: batched.get(id(value), value), (args, kwargs))

    def _fits(self, x: Tensor) -> bool:
        return x.dim() > self.batch_dim and x.shape[self.batch_dim] == self.B

    def _batched(self, x: Tensor) -> Tensor:
        plain = self.B > 1 and x.numel() and not isinstance(x, ExpandedWeight)
        return self.tracker.enter(x, self.batch_dim) if plain else x

    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        self.depth -= 1
        self.tracker.in_forward &= self.depth > 0
        for tensor in tensors_in([output]):
            if tensor.requires_grad:
                self.axis(tensor, "the model's output")

    def axis(self, x: Tensor, what: str) -> Axis:
        where = self.tracker.where(x) if self.B > 1 and x.numel() else Axis(0)
        return refusals.refuse_mixed(where, what)

    def call(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        rule, name = RULES[op], op_name(op)
        first = _argument_names(rule)[0]
        given = dict(zip(_argument_names(rule), args, strict=False)) | kwargs
        x = given.pop(first)
        weights = {key: value for key, value in given.items() if isinstance(value, ExpandedWeight)}
        sessions = (weight.session for weight in weights.values())
        refusals.refuse_odd_call(name, x, given, ExpandedWeight, sessions)
        given |= {key: weight.plain for key, weight in weights.items()}

        if not self.depth and self._fits(x):  # called beside the model, and not inside it
            x = self._batched(x)
        names = _argument_names(rule)[1 : max(len(args), 1)]
        output = op(
            x, *(given[key] for key in names), **{k: given[k] for k in kwargs if k != first}
        )
        axes, call = (self.axis(x, f"the input of {name}"), self.axis(output, name)), self.calls

        refusals.refuse_odd_batch(name, x, axes[0], self.B, given)

        def terms_of(g: Tensor, x: Tensor) -> dict[str, Any]:
            if not g.numel():  # a sequence of no tokens
                return {k: Dense(w.plain.new_zeros(self.B, *w.shape)) for k, w in weights.items()}
            dtype = next(iter(weights.values())).plain.dtype  # under autocast, g's is another
            x = x.to(dtype) if x.is_floating_point() else x
            # Swapped to the front and not moved there, which would shift the channels.
            x, g = x.transpose(axes[0].dim, 0), g.to(dtype).transpose(axes[1].dim, 0)
            if self.B == 1 and _is_unbatched(op, x, given):
                x, g = x[None], g[None]
            found, inner = rule(g, x, **given), axes[0].inner
            terms = {
                k: found[k] if isinstance(found[k], Term) else Dense(found[k]) for k in weights
            }
            return {k: regroup(t, len(x) // (self.B * inner), inner) for k, t in terms.items()}

        def use(g: Tensor, x: Tensor) -> None:
            refusals.refuse_in_backward(name, self.tracker, g, x)
            self.tracker.in_a_rule = True
            try:
                for key, term in terms_of(g, x).items() if self.B else ():
                    self.collect(weights[key].parameter, term, call)
            finally:
                self.tracker.in_a_rule = False

        # An "in-place" op on a view would make autograd copy the whole gradient twice.
        output = output if view_base(output) is output else output.clone()
        return _Tap.apply(output, self.anchor, x.detach(), use)


def _is_unbatched(op: Any, x: Tensor, given: dict[str, Any]) -> bool:
    """With one sample nothing is tracked, and an op may have been given it with no batch."""
    if op_name(op).startswith("conv"):
        return bool(x.dim() < given["weight"].dim())
    return x.dim() <= len(given.get("normalized_shape", [0] * (op_name(op) == "linear")))
