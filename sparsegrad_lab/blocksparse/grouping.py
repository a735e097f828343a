"""Grouped weight gradients, for a weight that is used at many time steps.

T uses normally cost T thin products gᵀx, each writing a whole gradient, and T − 1 additions. But
a sum of such products is one product of the stacked g and the stacked x. So each use only hands
over its pair (g, x), and a full group of pairs is multiplied at once and added in place.

Consecutive uses that share a gate form a *segment*, which has one node in the graph, just before
its first use. Autograd runs that node after all the uses that take part in a backward pass, so it
is the place to multiply the short last group and to apply the gate. The gradients then travel on
as any others do, to hooks, `autograd.grad` and DistributedDataParallel.

Gray, Radford and Kingma's code caps groups at 8 and refuses unequal segments. This does neither.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks, torch_private
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.torch_private import PARAMETERS, backward_pass, uncompiled
from sparsegrad_lab.blocksparse.layer import BlockSparseLinear
from sparsegrad_lab.blocksparse.products import (
    Dense,
    Gate,
    Gradients,
    Products,
    gradients,
    linear,
    through_gate,
)

Layer = nn.Linear | BlockSparseLinear
_DENSE, _EMPTY = Dense(), torch.empty(0, device="cpu")


class Group(NamedTuple):
    """One product. Steps and segments count a layer's forward calls in the context, from 0."""

    layer: str
    segment: int
    steps: tuple[int, ...]  # in the order in which backward reached them
    samples: int  # the rows of all its pairs
    bytes: int  # the memory that those pairs held


@dataclass
class GroupTrace:
    """What `group_param_grads` did. It holds no tensors."""

    layers: list[str] = field(default_factory=list)  # those that can be grouped
    groups: list[Group] = field(default_factory=list)  # in the order of their products


@contextmanager
def group_param_grads(model: nn.Module, group_size: int = 8) -> Iterator[GroupTrace]:
    """Run forward and backward inside: a reused layer's weight gradient is computed in groups.

    It covers `nn.Linear` and `BlockSparseLinear`, and leaves subclasses with their own forward
    alone. The gradients are plain autograd's. Yields a trace, which holds no tensors.
    """
    checks.module("model", model)
    size = checks.integer("group_size", group_size, 1)
    layers = {name: layer for name, layer in model.named_modules() if can_group(layer)}
    if not layers:
        warnings.warn(
            "group_param_grads found no nn.Linear or BlockSparseLinear in the model", stacklevel=3
        )
    trace = GroupTrace([*layers])
    with ExitStack() as stack:
        for name, layer in layers.items():
            forward = _Calls(name, layer, size, trace).as_forward()
            stack.enter_context(replaced(vars(layer), "forward", MethodType(forward, layer)))
        yield trace


def can_group(layer: nn.Module) -> bool:
    """Returns whether the layer's forward is a plain product, or is being grouped already."""
    forward = getattr(layer.forward, "__func__", None)
    return forward in (nn.Linear.forward, BlockSparseLinear.forward) or hasattr(forward, "groups")


class _Calls:
    """Takes the place of one layer's forward, and cuts its calls into segments."""

    def __init__(self, name: str, layer: nn.Module, size: int, trace: GroupTrace) -> None:
        self.name, self.layer, self.size, self.trace = name, weakref.ref(layer), size, trace
        self.steps = self.segments = 0
        # What identifies the open segment, the segment, its token and its gate.
        self.current: tuple[object, _Segment, Tensor, Gate] | None = None

    def as_forward(self) -> Callable[..., Tensor]:
        # Pickle stores a method by name. So a layer that is saved in the context comes back plain.
        def forward(layer: Layer, *args: Tensor, **kwargs: Tensor) -> Tensor:
            return self.call(layer, *args, **kwargs)

        vars(forward)["groups"] = True
        return forward

    @uncompiled
    def call(self, layer: Layer, input: Tensor, *args: Gate, **kwargs: Gate) -> Tensor:
        weight = getattr(layer, PARAMETERS).get("weight")  # reading a parametrized one computes it
        if not (
            layer is self.layer()  # and not a copy that was made inside the context
            and (type(weight) is nn.Parameter and weight.is_floating_point())
            and (weight.requires_grad and torch.is_grad_enabled())
            and (input.dim() and input.layout == torch.strided)
            and not torch_private.transform_is_active()
        ):
            plain: Callable[..., Tensor] = type(layer).forward
            return plain(layer, input, *args, **kwargs)
        products: Products
        if isinstance(layer, BlockSparseLinear):
            products, _, _, gate, bias = layer.operands(input, *args, **kwargs)
        else:
            products, gate, bias = _DENSE, None, layer.bias

        is_new_step = backward_pass() is None  # or else a checkpoint is replaying an earlier one
        key = id(products), id(weight), _identity(gate)
        if self.current is None or self.current[0] != key:
            segment = _Segment(self, products, gate is not None and gate.requires_grad)
            # Holding the gate keeps its id and its address from being used again.
            self.current = key, segment, _Close.apply(weight, gate, segment), gate
            self.segments += is_new_step
        _, segment, token, _ = self.current
        place = token, segment, self.steps
        self.steps += is_new_step
        return linear(products, input, weight, gate, bias, lambda *args: _Use.apply(*args, *place))


def _identity(gate: Gate) -> object:
    """Returns a value that is equal for two uses of the same gate.

    `gates[i]` is a new tensor each time. If it needs no gradient, the same memory is enough.
    """
    if gate is None:
        return None
    place = id(gate) if gate.requires_grad else (gate.data_ptr(), gate.stride(), gate.dtype)
    return place, torch_private.version(gate)


@dataclass
class _Waiting:
    """A segment's state in one backward pass. The pass owns it, so an error leaves none behind."""

    weight: Tensor
    gate: Gate
    pairs: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)  # step, g and x
    U: Tensor | None = None  # the sum of the products so far


class _Segment:
    """Collects the pairs of consecutive uses that share a gate, and multiplies them in groups."""

    def __init__(self, calls: _Calls, products: Products, needs_gate: bool) -> None:
        self.name, self.number = calls.name, calls.segments
        self.size, self.trace = calls.size, calls.trace
        self.products, self.needs_gate = products, needs_gate
        self.passes: dict[int | None, weakref.ref[_Waiting]] = {}

    def add(self, step: int, g: Tensor, x: Tensor, weight: Tensor, gate: Gate) -> None:
        """Takes one use's pair, and multiplies the group if that fills it."""
        known = self.passes.get(backward_pass())
        if known is None or (waiting := known()) is None:
            waiting = _Waiting(weight, gate)
            self.passes[backward_pass()] = weakref.ref(waiting)
            torch_private.after_this_pass(lambda: waiting)  # the only strong reference
        waiting.pairs.append((step, g, x))
        if len(waiting.pairs) == self.size:
            waiting.U = self._multiply(waiting)

    def _multiply(self, waiting: _Waiting) -> Tensor:
        """Returns U with the waiting pairs' product added, and lets go of them."""
        steps, gs, xs = zip(*waiting.pairs, strict=True)
        waiting.pairs.clear()
        g, x = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (gs, xs))
        gate = None if self.needs_gate else waiting.gate
        U = self.products.add_to(waiting.U, g, x, waiting.weight, gate)
        self.trace.groups.append(Group(self.name, self.number, steps, len(x), g.nbytes + x.nbytes))
        return U

    def close(self) -> Gradients:
        """Multiplies the last group, and returns the gradients of the weight and the gate."""
        if (waiting := self.passes.pop(backward_pass(), lambda: None)()) is None:
            return None, None  # under create_graph=True, each use has done its own product
        U = self._multiply(waiting) if waiting.pairs or waiting.U is None else waiting.U
        waiting.U = None  # so that autograd can take U as `.grad` without a copy
        return through_gate(U, waiting.weight, waiting.gate, self.needs_gate)


class _Use(torch.autograd.Function):
    """One use of the weight. Backward hands its pair to the segment, and does no third product."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, weight, gate, bias, products, token, ctx.segment, ctx.step = args
        # The token is saved so that torch's checkpoint notices a replay outside the context.
        ctx.save_for_backward(x, weight, gate, token)
        ctx.close = token.grad_fn
        return products.multiply(x, weight, gate, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Gradients:
        x, weight, gate, _ = ctx.saved_tensors
        grouped = not torch.is_grad_enabled()  # create_graph=True needs each product in the graph
        products, needs = ctx.segment.products, ctx.needs_input_grad
        found = gradients(products, g, None if grouped else x, weight, gate, needs)
        if grouped and torch_private.will_run(ctx.close):  # autograd.grad may not want the weight
            ctx.segment.add(ctx.step, g, x, weight, gate)
        return *found, None, None, None, None


class _Close(torch.autograd.Function):
    """A segment's node. Its result is an empty tensor, the *token*, that each use depends on."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gate: Gate, segment: _Segment) -> Tensor:
        ctx.segment = segment
        ctx.set_materialize_grads(False)
        return _EMPTY.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> Gradients:
        return *ctx.segment.close(), None
