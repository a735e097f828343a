"""Expanded weights: parameters that collect one gradient per sample.

The idea is that of PyTorch's own expanded weights, but the code is not. For a while, each
parameter is replaced by a wrapper that intercepts the function it is passed to. The function runs
on the plain weight, so autograd computes the input's gradient as usual, and a *tap* on its output
hands the output gradient to the op's rule. We depart from the original in following the batch
through the model (see `axes`) instead of trusting the first dimension, and in covering weights
that are broadcast or computed (see `meeting`).
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab import batches
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.torch_private import (
    PARAMETERS,
    backward_pass,
    leaf_subclass,
    remove_hook,
    tensors_in,
    tree_map,
    without_subclasses,
)
from sparsegrad_lab.per_sample import refusals
from sparsegrad_lab.per_sample.hooks import TwoWayTracker
from sparsegrad_lab.per_sample.meeting import meet
from sparsegrad_lab.per_sample.moves import Axis
from sparsegrad_lab.per_sample.weights import ExpandedWeight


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

    def begin(self, stack: ExitStack) -> None:
        stack.callback(self.wrappers.clear)  # they point back here, and would tie a cycle
        stack.callback(self.tracker.forget)
        self.tracking = stack.enter_context(ExitStack())  # it can be closed early
        for name, module in self.model.named_modules():
            refusals.refuse_own_products(name, module)
            own = getattr(module, PARAMETERS)
            for key, parameter in [*own.items()]:
                if parameter is not None and parameter.requires_grad:
                    stack.enter_context(replaced(own, key, self._wrap(parameter)))
        refusals.refuse_hooks(self.wrappers)
        if self.B > 1:  # one sample has nobody to mix with
            self.tracking.enter_context(self.tracker)

    def _wrap(self, parameter: nn.Parameter) -> ExpandedWeight:
        refusals.refuse_second_expansion(parameter, ExpandedWeight)
        refusals.refuse_lazy(parameter)
        if parameter not in self.wrappers:
            plain = parameter.detach()
            wrapper: Any = leaf_subclass(ExpandedWeight, plain)
            wrapper.parameter, wrapper.plain, wrapper.session = parameter, plain, self
            self.wrappers[parameter] = wrapper
        return self.wrappers[parameter]

    def guard(self, stack: ExitStack) -> None:
        """Refuse in backward, if a gradient reaches a weight by a way that no rule saw."""

        def hook(grad: Tensor | None) -> None:
            if grad is not None and not self.tracker.in_a_rule:
                raise refusals.Unsupported(refusals.STRAY)

        with without_subclasses():
            for tensor in (*self.wrappers, *self.wrappers.values()):
                stack.callback(remove_hook, tensor, hook)
                tensor.register_hook(hook)

    def watch_calls(self, stack: ExitStack) -> None:
        """For when the user calls the model: find the batch in its inputs, and check its output."""
        stack.callback(self.model.register_forward_pre_hook(self._enter, with_kwargs=True).remove)
        stack.callback(self.model.register_forward_hook(self._leave, always_call=True).remove)

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        self.depth += 1
        self.calls += backward_pass() is None
        self.tracker.in_forward |= backward_pass() is None
        tensors = batches.tensors((args, kwargs))
        batched = {id(t): self.batched(t) for t in tensors if self.fits(t)}
        if tensors and not batched and not any(self.tracker.where(t) for t in tensors):
            refusals.refuse_other_batch(tensors[0], self.B, self.batch_dim)
        return tree_map(lambda value: batched.get(id(value), value), (args, kwargs))

    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        self.depth -= 1
        self.tracker.in_forward &= self.depth > 0
        for tensor in tensors_in([output]):
            if not isinstance(tensor, ExpandedWeight) and tensor.requires_grad:
                if tensor.dim() or self.B < 2:
                    self.axis(tensor, "the model's output")
                else:  # its own loss does no harm, unless backward starts from it
                    tensor.register_hook(refusals.refuse_own_loss)

    def fits(self, x: Tensor) -> bool:
        return x.dim() > self.batch_dim and x.shape[self.batch_dim] == self.B

    def batched(self, x: Tensor) -> Tensor:
        plain = self.B > 1 and x.numel() and not isinstance(x, ExpandedWeight)
        return self.tracker.enter(x, self.batch_dim) if plain else x

    def axis(self, x: Tensor, what: str) -> Axis:
        where = self.tracker.where(x) if self.B > 1 and x.numel() else Axis(0)
        return refusals.refuse_mixed(where, what)

    def has_samples(self, x: Tensor) -> bool:
        return self.B < 2 or self.tracker.where(x) is not None or not x.numel()

    intercept = meet  # every torch function that is given a weight comes here
