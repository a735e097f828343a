"""Following the batch through the user's own backward code: hooks and custom Functions.

Torch's backward formulas keep samples apart wherever their ops did. Python code need not, as in
`h.register_hook(lambda g: g / g.norm())`. A gradient has the shape of the tensor that it belongs
to, so the shapes of the forward pass say where its batch is, and then `axes` follows it as usual.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._ops import VIEW, facts, storage_of, written
from sparsegrad_lab._torch_private import backward_pass, called_from_python, tensors_in, tree_map
from sparsegrad_lab._undo import WhileAlive
from sparsegrad_lab.per_sample.axes import Axis, Tracker


class TwoWayTracker(Tracker):
    def __init__(self, batch_size: int) -> None:
        super().__init__(batch_size)
        self.shapes: dict[torch.Size, set[Axis]] = defaultdict(set)
        self.paused = False  # while a rule runs
        self.mixed: WhileAlive[str] = WhileAlive()  # gradients, each with the op at fault

    def follow(self, op: Any, args: Any, kwargs: Any) -> Any:
        if backward_pass() is None or torch.is_grad_enabled():
            result = super().follow(op, args, kwargs)
            for out in tensors_in([result]):
                if isinstance(where := self.where(out), Axis):
                    self.shapes[out.shape].add(where)
            return result
        if self.paused:
            return op(*args, **kwargs)
        if called_from_python():
            targets = written(op, args, kwargs)
            args = tree_map(lambda x: self._recognised(x, targets), args)
            result = super().follow(op, args, kwargs)
            for out in tensors_in([result]) or targets:
                if facts(op).mixing != VIEW and isinstance(why := self.where(out), str):
                    self.mixed[storage_of(out)] = why
            return result
        result = op(*args, **kwargs)
        if self.mixed.entries:  # a formula passes a mixture on
            found = map(self.mixed.get, map(storage_of, tensors_in((args, *kwargs.values()))))
            if why := next(filter(None, found), None):
                for out in tensors_in([result]):
                    self.mixed[storage_of(out)] = self.steps[storage_of(out)] = why
        return result

    def _recognised(self, x: Any, targets: list[Tensor]) -> Any:
        if not isinstance(x, Tensor) or x.requires_grad or x.layout != torch.strided:
            return x
        if self.where(x) is None and (axes := self.shapes.get(x.shape)):
            (dim, inner), *others = axes
            if not x.stride(dim) and not any(x is target for target in targets):
                x = x.contiguous()  # the gradient of a sum is one number, repeated
            step = 0 if others else x.stride(dim) * inner
            self.steps[storage_of(x)] = step or "code on a gradient whose batch cannot be told"
        return x
