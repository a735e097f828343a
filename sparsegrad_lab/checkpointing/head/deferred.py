"""Logits that are only made if something other than their cross-entropy reads them.

A model that computes its own loss hides the output layer and the loss inside `forward`. So the
layer's product returns a tensor with a shape and no memory. Reshaping or casting it gives another
such tensor, which knows which rows of the product it holds. A cross-entropy then runs in tiles.
Anything else gets the real values, made on the spot, with their place in the graph.

The output layer's product, put off: how it is made later, and how it joins the graph.

Finding the output layer's product in a forward pass, and putting it off.
"""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.layers import autocast, autocast_dtype, autocast_to
from sparsegrad_lab._internal.ops import op_name, storage_of
from sparsegrad_lab._internal.torch_private import (
    in_dual_level,
    tensors_in,
    transform_is_active,
    tree_map,
    version,
    view_base,
    without_subclasses,
)
from sparsegrad_lab.batches import each_tensor
from sparsegrad_lab.checkpointing.head.tiled import Scoring, TiledLoss, backward_of, tile_rows
from sparsegrad_lab.checkpointing.replay.contexts import Interceptor

Step = Callable[[Tensor], Tensor]


class Product:
    """x @ weight.T + bias, put off. `inputs` are those three, as autocast would have them."""

    def __init__(self, name: str, x: Tensor, weight: Tensor, bias: Any, listener: Any) -> None:
        self.name, self.inputs, self.listener = name, autocast(x, weight, bias), listener
        self.versions = [*map(version, tensors_in(self.inputs))]
        self.copies: list[Tensor] = []
        self.whole: Tensor | None = None
        self.scored = False
        self.was_made: list[bool] = []  # for the loss's backward step, which may outlive this
        self.first_row = self.inputs[1].detach()[0].clone()  # a fused optimizer bumps no version

    def check(self) -> None:
        now = tensors_in(self.inputs)[: 1 if self.copies else None]
        is_moved = len(now) > 1 and not torch.allclose(now[1][0], self.first_row, 0, 0, True)
        if is_moved or any(map(int.__ne__, map(version, now), self.versions)):
            raise RuntimeError(
                "The logits were put off to save memory, and the output layer or its input has "
                "changed since. Read them before that, or call backward first."
            )

    def compute(self) -> Tensor:
        self.check()
        x, *now = tensors_in(self.inputs)
        if self.copies:  # only the weights themselves lead back into the graph
            now = [t if torch.equal(t, c) else c for t, c in zip(now, self.copies, strict=True)]
        return through((lambda x: F.linear(x, *now),), x)

    def make(self) -> Tensor:
        if self.whole is None:
            self.whole = self.compute()
            self.was_made.append(True)
            self.listener.made_whole(self)
        return self.whole

    def outlast_the_update(self) -> None:
        """Backward is over, and an optimizer may come before the logits are read."""
        x, *weights = tensors_in(self.inputs)
        changed = [*map(version, weights)] != self.versions[1:]
        if self.whole is None and not (self.copies or changed):
            if any(weight.requires_grad for weight in weights) and x.numel() < x.shape[-1] ** 2:
                self.make()  # with so few rows they are smaller than the weights
            else:
                self.copies = [t.detach().clone() if t.requires_grad else t for t in weights]


def in_backward(product: weakref.ref[Product], was_made: list[bool], warn: Any) -> None:
    def if_still_held() -> None:
        if (alive := product()) is not None:
            alive.outlast_the_update()

    if was_made:
        warn()
    private.after_this_pass(if_still_held)


class Link(torch.autograd.Function):
    """Gives deferred logits their place in the graph, for a reader that Python does not see."""

    @staticmethod
    def forward(ctx: Any, cls: type, like: Tensor, steps: Any, *inputs: Any) -> Tensor:
        ctx.steps, ctx.inputs = steps, inputs
        ctx.set_materialize_grads(False)
        return private.hollow_subclass(cls, like, inputs[0].device)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch.enable_grad():
            x, *weights = (t.view_as(t) for t in tensors_in(ctx.inputs))  # x may come from those
        values = through((lambda x: F.linear(x, *weights), *ctx.steps), x)
        return None, None, None, *backward_of(values, [x, *weights], ctx.needs_input_grad[3:], g)


def through(steps: tuple[Step, ...], values: Tensor) -> Tensor:
    """As in the forward pass, whatever modes its reader is in."""
    with torch.inference_mode(False), torch.enable_grad(), private.without_autocast():
        for step in steps:
            values = step(values)
    return values


class Fill(torch.autograd.Function):
    """`values`, in the place that `hollow` has in the graph."""

    @staticmethod
    def forward(ctx: Any, hollow: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return g, None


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
            with ExitStack() as stack:
                if cast != autocast_dtype(device):
                    stack.enter_context(autocast_to(device, cast))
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
        with without_subclasses():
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
        with without_subclasses():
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


Listener = Callable[[], object]

_MATMULS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm


class Head(NamedTuple):
    """An output layer whose product goes to a cross-entropy, and nowhere else."""

    weight: str  # its name in the model
    rows: int
    classes: int
    bytes: int  # of the logits, as the loss reads them

    def defer(self, stack: ExitStack, model: nn.Module, on_read: Listener = tuple) -> "Deferring":
        """Until `stack` ends it. The weight is looked up anew, since it may have been replaced."""
        weights = model.named_parameters(remove_duplicate=False)
        mode = Deferring({id(p): name for name, p in weights if name == self.weight}, on_read)
        stack.enter_context(mode)
        return mode

    def __str__(self) -> str:
        tiles = math.ceil(self.rows / tile_rows(self.rows, self.classes))
        return f"with its cross-entropy, in {tiles} tiles"


def _linear(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


class Deferring(Interceptor):
    """Puts off each product with one of `weights`, which maps their ids to their names."""

    def __init__(self, weights: dict[int, str], on_read: Listener = tuple) -> None:
        super().__init__()
        self.weights, self.on_read = weights, on_read
        self.on_product: Listener = tuple
        self.heads: dict[str, Head] = {}
        self.read: set[str] = set()  # those whose logits were made after all

    def scored(self, product: Product, logits: Logits) -> None:
        name, classes = product.name, logits.shape[logits.classes]
        self.heads[name] = Head(name, logits.numel() // classes, classes, logits.nbytes)

    def made_whole(self, product: Product) -> None:
        self.read.add(product.name)
        if not product.scored:  # if it is, no harm is done until backward comes
            self.on_read()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            x, weight, bias = _linear(*args, **kwargs)
        elif func in _MATMULS and len(args) == 2 and not kwargs:
            x, weight, bias = _linear(*args)
        else:
            return func(*args, **kwargs)
        if (name := self._name_of(x, weight, bias)) is not None:
            matrix = weight if func is F.linear else weight.T
            if x.shape[-1] == matrix.shape[1] and len(matrix) >= 2 * matrix.shape[1]:
                product = Product(name, x, matrix, bias, self)
                if len({t.dtype for t in product.inputs if t is not None}) == 1:
                    return self._defer(product)
        return func(*args, **kwargs)

    def _name_of(self, x: Any, weight: Any, bias: Any) -> str | None:
        given = [t for t in (x, weight, bias) if t is not None]
        if not all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in given):
            return None
        name = self.weights.get(id(view_base(weight)))
        is_plain = torch.is_grad_enabled() and not (transform_is_active() or in_dual_level())
        if name is None or not is_plain or x.is_nested or not x.is_floating_point():
            return None
        fits = x.dim() > 1 and weight.dim() == 2 and x.numel() and (bias is None or bias.dim() == 1)
        return name if fits and any(t.requires_grad for t in given) else None

    def _defer(self, product: Product) -> Logits:
        self.on_product()
        x, weight, _ = product.inputs
        like = torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta")
        rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
        return Logits.of(product, like, rows=rows, classes=x.dim() - 1)
