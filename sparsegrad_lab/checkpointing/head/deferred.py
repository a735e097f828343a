"""Logits that are only made if something other than their cross-entropy reads them.

A model that computes its own loss hides the output layer and the loss inside `forward`. So the
layer's product returns a tensor with a shape and no memory. Reshaping or casting it gives another
such tensor, which knows which rows of the product it holds. A cross-entropy then runs in tiles.
Anything else gets the real values, made on the spot, with their place in the graph.
"""

import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab._layers import autocast_dtype
from sparsegrad_lab._ops import op_name, storage_of
from sparsegrad_lab._torch_private import tensors_in, tree_map, unwrapped, version
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.batches import each_tensor
from sparsegrad_lab.checkpointing.head.product import (
    Fill,
    Link,
    Product,
    Step,
    in_backward,
    through,
)
from sparsegrad_lab.checkpointing.head.tiled import Scoring, TiledLoss

# Functions by name. The first kind reads no values, and the second may move rows about.
ABOUT = "size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex "
ABOUT += "element_size is_inference __len__ __hash__ shape dtype device layout ndim requires_grad "
ABOUT += "is_leaf is_cpu is_cuda is_sparse is_nested is_meta nbytes grad_fn"
RESHAPES = "view reshape flatten unflatten squeeze unsqueeze transpose permute movedim narrow "
RESHAPES += "contiguous __getitem__ mT T"
ROW_BY_ROW = "float double half bfloat16 to type_as add sub mul div tanh __rmul__ __truediv__"


def _step(func: Any, args: Any, kwargs: Any) -> Step:
    return lambda values: func(values, *args, **kwargs)


class Logits(Tensor):
    product: Product
    parent: "Logits | None"
    steps: tuple[Step, ...]  # all that was done to the product
    per_row: tuple[Step, ...]  # those among them that a tile has to go through
    rows: Tensor  # with this tensor's shape, but for a size of 1 along `classes`
    classes: int  # the dimension
    made: Tensor | None
    is_linked: bool  # if not, it was cloned inside a custom Function, as DDP does with outputs

    @staticmethod
    def of(product: Product, like: Tensor, **facts: Any) -> "Logits":
        """`like` is on the meta device."""
        new: Any = Link.apply(Logits, like, facts.get("steps", ()), *product.inputs)
        vars(new).update({"parent": None, "steps": (), "per_row": (), "made": None} | facts)
        new.product, new.is_linked = product, torch.is_grad_enabled()
        return new

    def actual(self) -> Tensor:
        if self.parent is None:
            return self.product.make()
        if self.made is None and not self.is_linked:
            self.made = through((partial(Fill.apply, self),), self.parent.actual().detach())
        if self.made is None:
            self.made = through(self.steps[-1:], before := self.parent.actual())
            if version(before) and storage_of(before) is not storage_of(self.made):  # overwritten
                self.made = through(self.steps, self.product.compute())
        return self.made

    def _like(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def _then(self, step: Step, like: Tensor, **changes: Any) -> "Logits":
        facts = {"per_row": self.per_row, "rows": self.rows, "classes": self.classes} | changes
        return Logits.of(self.product, like, parent=self, steps=(*self.steps, step), **facts)

    def reshaped(self, step: Step, only_copies: bool) -> "Logits | None":
        """The step is tried on the rows' numbers, spread along the classes with a stride of 0."""
        like, count = step(self._like()), self.shape[self.classes]
        if count not in like.shape or not like.numel() or like.dtype != self.dtype:
            return None
        spread = self.rows.expand(self.shape)
        spread = spread if only_copies else step(spread)
        found = [d for d in range(like.dim()) if (spread.shape[d], spread.stride(d)) == (count, 0)]
        if len(found) != 1:
            return None
        rows = spread.narrow(found[0], 0, 1).clone(memory_format=torch.contiguous_format)
        return self._then(step, like, rows=rows, classes=found[0])

    def changed(self, step: Step, operands: list[Tensor]) -> "Logits | None":
        """By a cast, or by arithmetic that treats all rows alike."""
        count, is_last = self.shape[self.classes], self.classes == self.dim() - 1
        for t in operands:
            per_class = is_last and t.numel() == count and t.shape[-1] == count
            if t.requires_grad or t.dim() > min(self.dim(), 2) or not (t.numel() == 1 or per_class):
                return None
        tile = step(before := torch.empty(0, count, dtype=self.dtype, device=self.device))
        if tile is before:
            return self
        if tile.device != self.device or not tile.is_floating_point():
            return None
        like = torch.empty_like(self._like(), dtype=tile.dtype)
        return self._then(step, like, per_row=(*self.per_row, step))

    def cross_entropy(
        self, target: Tensor, weight: Any = None, reduction: str = "mean", **options: Any
    ) -> Tensor | None:
        rows, ignored = self.rows.squeeze(self.classes), options.get("ignore_index", -100)
        legacy = any(options.get(name) is not None for name in ("size_average", "reduce"))
        plain = target.dtype == torch.long and target.shape == rows.shape and self.classes == 1
        if legacy or not plain or reduction not in ("mean", "sum", "none"):
            return None
        targets, weight = each_tensor(Tensor.clone, (target.flatten(), weight))  # for backward
        steps, device, cast = self.per_row, self.device.type, autocast_dtype(self.device.type)

        def loss(logits: Tensor, targets: Tensor) -> Tensor:
            with Undo() as undo, undo:
                if cast != autocast_dtype(device):
                    undo.autocast(device, cast)
                logits = through(steps, logits)
                return F.cross_entropy(logits, targets, weight, reduction="none", **options)

        divisor: Any = 1 if reduction == "sum" else None
        if reduction == "mean":
            counted = targets != ignored
            divisor = counted.sum() if weight is None else weight[targets[counted]].sum()
        product = self.product
        x, *weights = product.inputs
        after = partial(
            in_backward, weakref.ref(product), product.was_made, product.listener.on_read
        )
        scoring = Scoring(rows.flatten(), targets, loss, divisor, after)
        product.check()
        product.scored = True
        product.listener.scored(product, self)
        result = TiledLoss.apply(x.flatten(0, -2), *weights, scoring)
        return result if divisor is not None else result.view(target.shape)

    def _put_off(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        name, operands = op_name(func), tensors_in([args, kwargs])
        if self.product.whole is not None or any(isinstance(t, Logits) for t in operands):
            return None
        if name == "clone" and self.is_linked:
            return self.changed(Tensor.clone, [])
        if not (self.is_linked and torch.is_grad_enabled()):
            return None
        if func is F.cross_entropy:
            return self.cross_entropy(*args, **kwargs)
        if name in RESHAPES.split() and not operands and not _picks(name, args):
            return self.reshaped(_step(func, args, kwargs), name == "contiguous")
        if name in ROW_BY_ROW.split() and "out" not in kwargs:
            return self.changed(_step(func, *each_tensor(Tensor.clone, (args, kwargs))), operands)
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with unwrapped():
            if op_name(func) in ABOUT.split():
                return func(*args, **kwargs)
            if args and isinstance(args[0], cls):
                with suppress(Exception):  # if the call is at fault, the real tensor will say so
                    if (result := args[0]._put_off(func, args[1:], kwargs)) is not None:
                        return result
            args, kwargs = tree_map(
                lambda t: t.actual() if isinstance(t, cls) else t, (args, kwargs)
            )
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with unwrapped():
            given = args, kwargs or {}
            args, kwargs = tree_map(
                lambda t: t.actual().detach() if isinstance(t, cls) else t, given
            )
        return op(*args, **kwargs)


def _picks(name: str, args: Any) -> bool:
    """An index that is a list may reorder the classes."""
    index = args[0] if name == "__getitem__" else ()
    parts = index if isinstance(index, tuple) else (index,)
    return not all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
