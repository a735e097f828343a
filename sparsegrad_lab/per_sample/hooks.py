"""Following the batch through the user's own backward code: hooks and custom Functions.

Torch's backward formulas keep samples apart wherever their ops did. Python code need not, as in
`h.register_hook(lambda g: g / g.norm())`. A gradient has the shape of the tensor that it belongs
to, so the shapes of the forward pass say where its batch is, and then `axes` follows it as usual.
"""

from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._internal.ops import ELEMENTWISE, VIEW, facts, storage_of, written
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import (
    backward_pass,
    called_from_python,
    tensors_in,
    tree_map,
)
from sparsegrad_lab.per_sample.axes import Tracker

INNER = "a gradient that the forward pass takes itself"


class TwoWayTracker(Tracker):
    def __init__(self, batch_size: int) -> None:
        super().__init__(batch_size)
        self.gradients: WeakIdDict[bool] = WeakIdDict()  # by their storage
        self.in_forward = self.in_a_rule = False

    def forget(self) -> None:
        super().forget()
        self.gradients.clear()

    def mixed(self, g: Tensor) -> str | None:
        """Why this gradient may mix samples, if it may."""
        where = self.gradients.get(storage_of(g)) and self.where(g)
        return where if isinstance(where, str) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if backward_pass() is None:
            return self.follow(op, args, kwargs)
        if self.in_a_rule:
            return op(*args, **kwargs)
        if not self.in_forward and called_from_python():
            return self._in_python(op, args, kwargs)
        result, about = op(*args, **kwargs), facts(op)
        if about.mixing != VIEW or about.name == "expand":  # which spreads a sum's gradient
            reasons = map(self.mixed, tensors_in((args, *kwargs.values())))
            why = next(filter(None, reasons), INNER if self.in_forward else None)
            for out in tensors_in([result]):
                self.gradients[storage_of(out)] = True
                if why and about.mixing != VIEW:
                    self.steps[storage_of(out)] = why
        return result

    def _in_python(self, op: Any, args: Any, kwargs: Any) -> Any:
        given, targets = tensors_in((args, *kwargs.values())), written(op, args, kwargs)
        of_a_gradient = any(self.gradients.get(storage_of(x)) for x in given)
        entry_by_entry = facts(op).mixing == ELEMENTWISE and all(x.dim() == 0 for x in given[1:])
        if of_a_gradient and not entry_by_entry:
            args = tree_map(lambda x: self._recognised(x, targets), args)
        result = self.follow(op, args, kwargs, in_forward=False)
        for out in tensors_in([result]) or targets:
            made_mixed = not torch.is_grad_enabled() and isinstance(self.where(out), str)
            if of_a_gradient or (made_mixed and facts(op).mixing != VIEW):
                self.gradients[storage_of(out)] = True
        return result

    def _recognised(self, x: Any, targets: list[Tensor]) -> Any:
        if not isinstance(x, Tensor) or not self.gradients.get(storage_of(x)):
            return x
        if (
            x.layout == torch.strided
            and self.where(x) is None
            and (axes := self.shapes.get(x.shape))
        ):
            (dim, inner), *others = axes
            if not x.stride(dim) and not any(x is target for target in targets):
                x = x.contiguous()  # the gradient of a sum is one number, repeated
            step = 0 if others else x.stride(dim) * inner
            self.steps[storage_of(x)] = step or "code on a gradient whose batch cannot be told"
        return x
