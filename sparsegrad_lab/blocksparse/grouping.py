"""Grouped weight gradients, for a weight that is used at many time steps.

T uses normally cost T thin products gᵀx, each writing a whole gradient, and T − 1 additions. But
a sum of such products is one product of the stacked g and the stacked x. So each use only hands
over its pair (g, x), and a full group is multiplied at once and added in place.

Consecutive uses that share a gate form a *segment*, which has one node in the graph, just before
its first use. Autograd runs that node after all the uses that take part in a backward pass, so it
is the place to multiply the short last group and to apply the gate. The gradients then travel on
as any others do, to hooks, `autograd.grad` and DistributedDataParallel.

The original caps groups at 8 and refuses unequal segments; we need do neither.
"""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.torch_private import (
    PARAMETERS,
    after_this_pass,
    backward_pass,
    transform_is_active,
    uncompiled,
    version,
    will_run,
)
from sparsegrad_lab.blocksparse.function import gradients, linear, multiply, through_gate
from sparsegrad_lab.blocksparse.layer import BlockSparseLinear
from sparsegrad_lab.blocksparse.products import Whole


class Group(NamedTuple):
    """One product. Steps and segments count a layer's forward calls in the context, from 0."""

    layer: str
    segment: int
    steps: tuple[int, ...]  # as backward reached them
    samples: int  # the rows of all its pairs
    bytes: int  # what those pairs held


@dataclass
class GroupTrace:
    layers: list[str] = field(default_factory=list)  # those that can be grouped
    groups: list[Group] = field(default_factory=list)  # in the order of their products


@contextmanager
def group_param_grads(model: nn.Module, group_size: int = 8) -> Iterator[GroupTrace]:
    """Run forward and backward inside: a reused layer's weight gradient is computed in groups.

    It covers `nn.Linear` and `BlockSparseLinear`, and leaves subclasses with their own forward
    alone. The gradients are plain autograd's. Yields a trace, which holds no tensors.
    """
    checks.module("model", model)
    size, trace = checks.integer("group_size", group_size, 1), GroupTrace()
    layers = {name: layer for name, layer in model.named_modules() if can_group(layer)}
    trace.layers += layers
    if not layers:
        warnings.warn(
            "group_param_grads found no nn.Linear or BlockSparseLinear in the model", stacklevel=3
        )
    with ExitStack() as stack:
        for name, layer in layers.items():
            forward = _Calls(name, layer, size, trace).as_forward()
            stack.enter_context(replaced(vars(layer), "forward", MethodType(forward, layer)))
        yield trace


def can_group(layer: nn.Module) -> bool:
    forward = getattr(layer.forward, "__func__", None)
    return forward in (nn.Linear.forward, BlockSparseLinear.forward) or hasattr(forward, "groups")


class _Calls:
    """Stands in for one layer's forward, and cuts its calls into segments."""

    def __init__(self, name: str, layer: nn.Module, size: int, trace: GroupTrace) -> None:
        self.name, self.layer, self.size, self.trace = name, weakref.ref(layer), size, trace
        self.steps = self.segments = 0
        self.current: Any = None  # what identifies the open segment, its token, and the segment

    def as_forward(self) -> Any:
        # Under this name, a layer that is pickled inside the context comes back plain.
        def forward(*args: Any, **kwargs: Any) -> Tensor:
            return self.call(*args, **kwargs)

        vars(forward)["groups"] = True
        return forward

    @uncompiled
    def call(self, layer: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weight = getattr(layer, PARAMETERS).get("weight")  # reading a parametrized one computes it
        if (
            id(layer) != id(self.layer())  # a copy made inside the context
            or not (
                type(weight) is nn.Parameter and weight.requires_grad and weight.is_floating_point()
            )
            or not (torch.is_grad_enabled() and input.dim() and input.layout == torch.strided)
            or transform_is_active()
        ):
            return type(layer).forward(layer, input, *args, **kwargs)
        if isinstance(layer, BlockSparseLinear):
            products, _, _, gate, bias = layer.operands(input, *args, **kwargs)
        else:
            products, gate, bias = _WHOLE, None, layer.bias

        replaying = backward_pass() is not None
        key = id(products), id(weight), _identity(gate)
        if self.current is None or self.current[0] != key:
            segment = _Segment(self, products, gate is not None and gate.requires_grad)
            # Holding the gate keeps its id and its address from being used again.
            self.current = key, _Close.apply(weight, gate, segment), segment, gate
            self.segments += not replaying
        _, token, segment, _ = self.current
        place = token, segment, self.steps
        self.steps += not replaying
        return linear(products, input, weight, gate, bias, lambda *args: _Use.apply(*args, *place))


_WHOLE, _EMPTY = Whole(), torch.empty(0, device="cpu")


def _identity(gate: Tensor | None) -> Any:
    """`gates[i]` is a new tensor each time. If no gradient is owed to it, its memory will do."""
    if gate is None:
        return None
    place = id(gate) if gate.requires_grad else (gate.data_ptr(), gate.stride(), gate.dtype)
    return place, version(gate)


@dataclass
class _Waiting:
    """A segment's part of one backward pass. The pass owns it, so an error leaves none behind."""

    weight: Tensor
    gate: Tensor | None
    pairs: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)
    U: Any = None


class _Segment:
    def __init__(self, calls: _Calls, products: Any, needs_gate: bool) -> None:
        self.name, self.number = calls.name, calls.segments
        self.size, self.trace = calls.size, calls.trace
        self.products, self.needs_gate = products, needs_gate
        self.passes: dict[Any, weakref.ref[_Waiting]] = {}

    def add(self, step: int, g: Tensor, x: Tensor, weight: Tensor, gate: Any) -> None:
        if backward_pass() in self.passes:
            waiting: Any = self.passes[backward_pass()]()
        else:
            self.passes[backward_pass()] = weakref.ref(waiting := _Waiting(weight, gate))
            after_this_pass(lambda: waiting)  # the only strong reference
        waiting.pairs.append((step, g, x))
        if len(waiting.pairs) == self.size:
            self.multiply(waiting)

    def multiply(self, waiting: _Waiting) -> None:
        steps, gs, xs = zip(*waiting.pairs, strict=True)
        waiting.pairs.clear()
        g, x = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (gs, xs))
        wanted = None if self.needs_gate else waiting.gate
        waiting.U = self.products.add_outer(waiting.U, g, x, waiting.weight, wanted)
        self.trace.groups.append(Group(self.name, self.number, steps, len(x), g.nbytes + x.nbytes))

    def close(self) -> tuple[Tensor | None, Tensor | None]:
        if (waiting := self.passes.pop(backward_pass(), lambda: None)()) is None:
            return None, None  # under create_graph=True, each use has done its own product
        if waiting.pairs:
            self.multiply(waiting)
        U, waiting.U = waiting.U, None
        return through_gate(U, waiting.weight, waiting.gate, self.needs_gate)


class _Use(torch.autograd.Function):
    """One use of the weight. Backward hands its pair to the segment, and does no third product."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, weight, gate, bias, products, token, ctx.segment, ctx.step = args
        # The token is saved so that torch's checkpoint notices a replay outside the context.
        ctx.save_for_backward(x, weight, gate, token)
        ctx.close = token.grad_fn
        return multiply(x, weight, gate, bias, products)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate, _ = ctx.saved_tensors
        grouped = not torch.is_grad_enabled()  # create_graph=True needs each product in the graph
        products, needs = ctx.segment.products, ctx.needs_input_grad
        found = gradients(products, g, None if grouped else x, weight, gate, needs)
        if grouped and will_run(ctx.close):  # unless autograd.grad was asked for something else
            ctx.segment.add(ctx.step, g, x, weight, gate)
        return *found, None, None, None, None


class _Close(torch.autograd.Function):
    """A segment's node. Its result is an empty token, which ties each use to it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gate: Tensor | None, segment: _Segment) -> Tensor:
        ctx.segment = segment
        ctx.set_materialize_grads(False)
        return _EMPTY.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return *ctx.segment.close(), None
