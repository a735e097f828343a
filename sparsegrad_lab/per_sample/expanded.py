"""Expanded weights: parameters that collect one gradient per sample.

The idea is that of PyTorch's own expanded weights, but the code is not. For a while, each
parameter is replaced by a wrapper that intercepts the function it is passed to. The function runs
on the plain weight, so autograd computes the input's gradient as usual, and a *tap* on its output
hands the output gradient to the op's rule. We depart from the original in following the batch
through the model (see `axes`) instead of trusting the first dimension.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._state import attributes_of, attributes_replaced
from sparsegrad_lab._torch_private import (
    PARAMETERS,
    backward_pass,
    leaf_subclass,
    tensors_in,
    tree_map,
    unwrapped,
    view_base,
)
from sparsegrad_lab.per_sample import refusals
from sparsegrad_lab.per_sample.axes import Axis, Tracker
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
        ctx.use = use
        return output

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        ctx.use(g, *ctx.saved_tensors)
        return g, None, None, None


class Session:
    """While `active`, calls `collect(parameter, term, forward call)` for each use of a weight."""

    def __init__(self, model: nn.Module, batch_size: int, batch_dim: int, collect: Any) -> None:
        self.model, self.B, self.batch_dim, self.collect = model, batch_size, batch_dim, collect
        self.tracker, self.tracking = Tracker(batch_size), ExitStack()
        self.anchor = torch.empty(0, requires_grad=True)  # so that a first layer's tap is reached
        self.wrappers: dict[Tensor, ExpandedWeight] = {}
        self.calls = self.depth = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        refusals.refuse_own_products(self.model)
        attributes = {module: attributes_of(module) for module in self.model.modules()}
        with ExitStack() as stack:
            for own in attributes.values():
                for name, parameter in own[PARAMETERS].items():
                    if parameter is not None and parameter.requires_grad:
                        own[PARAMETERS][name] = self._wrap(parameter)
            stack.enter_context(attributes_replaced(attributes))
            stack.enter_context(self.model.register_forward_pre_hook(self._enter, with_kwargs=True))
            stack.enter_context(self.model.register_forward_hook(self._leave, always_call=True))
            if self.B > 1:  # one sample has nobody to mix with
                stack.enter_context(self.tracking).enter_context(self.tracker)
            stack.callback(self.wrappers.clear)  # they point back here, and would tie a cycle
            yield

    def _wrap(self, parameter: nn.Parameter) -> ExpandedWeight:
        refusals.refuse_second_expansion(parameter, ExpandedWeight)
        if parameter not in self.wrappers:
            plain = parameter.detach()
            wrapper: Any = leaf_subclass(ExpandedWeight, plain)
            wrapper.parameter, wrapper.plain, wrapper.session = parameter, plain, self
            self.wrappers[parameter] = wrapper
        return self.wrappers[parameter]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Refuse in backward, if a gradient reaches a weight by a way that no rule saw."""
        with ExitStack() as stack:
            with unwrapped():
                for tensor in (*self.wrappers, *self.wrappers.values()):
                    stack.enter_context(tensor.register_hook(refusals.refuse_stray))
            yield

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        self.depth += 1
        self.calls += backward_pass() is None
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

        def use(g: Tensor, x: Tensor) -> None:
            if not self.B or not g.numel():
                return
            dtype = next(iter(weights.values())).plain.dtype  # under autocast, g's is another
            x = x.to(dtype) if x.is_floating_point() else x
            x, g = x.movedim(axes[0].dim, 0), g.to(dtype).movedim(axes[1].dim, 0)
            if self.B == 1 and _is_unbatched(op, x, given):
                x, g = x[None], g[None]
            inner = axes[0].inner
            terms = rule(g, x, **given)
            for key, weight in weights.items():
                term = terms[key] if isinstance(terms[key], Term) else Dense(terms[key])
                self.collect(
                    weight.parameter, regroup(term, len(x) // (self.B * inner), inner), call
                )

        # An "in-place" op on a view would make autograd copy the whole gradient twice.
        output = output if view_base(output) is output else output.clone()
        return _Tap.apply(output, self.anchor, x.detach(), use)


def _is_unbatched(op: Any, x: Tensor, given: dict[str, Any]) -> bool:
    """With one sample nothing is tracked, and an op may have been given it with no batch."""
    if op_name(op).startswith("conv"):
        return bool(x.dim() < given["weight"].dim())
    return x.dim() <= len(given.get("normalized_shape", [0] * (op_name(op) == "linear")))
