"""Deferred logits, which are computed only if something other than their cross-entropy reads them.

A model that computes its own loss hides the output layer and the loss inside `forward`. So the
function mode `Deferring` catches the layer's product, and returns `Logits`: a tensor with a shape
and no memory. Reshaping or casting it gives another such tensor, which knows which rows of the
product it holds. A cross-entropy then runs in tiles. Anything else gets the real values, which are
computed on the spot and have their place in the graph.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from operator import attrgetter, call
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.layers import autocast, autocast_dtype, autocast_to
from sparsegrad_lab._internal.ops import op_name, storage_of
from sparsegrad_lab._internal.torch_private import TransparentMode, tensors_in, version
from sparsegrad_lab.batches import each_tensor
from sparsegrad_lab.checkpointing.head.tiled import (
    Scoring,
    SumInPlace,
    TiledLoss,
    backward_of,
    tile_rows,
)
from sparsegrad_lab.checkpointing.replay.checkpoint import as_it_is
from sparsegrad_lab.updates import READERS

Operation = Callable[[Tensor], Tensor]

MATMULS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm
COPIES = 3  # A cross-entropy and its backward step hold this many tensors like the logits.
FEWEST_ROWS = 16  # A tile is made this small only if the budget demands it.
REDUCTIONS = "mean", "sum", "none"
# These functions, given by name, leave the logits deferred.
METADATA = """size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex
    element_size is_inference __len__ __hash__ shape dtype device layout ndim requires_grad is_leaf
    is_cpu is_cuda is_sparse is_nested is_meta nbytes grad_fn"""
RESHAPES = """view reshape flatten unflatten squeeze unsqueeze transpose permute movedim narrow
    contiguous __getitem__ mT T"""
ELEMENTWISE = "float double half bfloat16 to type_as add sub mul div tanh __rmul__ __truediv__"


class Head(NamedTuple):
    """An output layer whose product goes to a cross-entropy, and nowhere else."""

    weight: str  # This is the name of the parameter in the model.
    rows: int
    classes: int
    bytes: int  # This is the size of the logits, as the loss reads them.
    tile: int = 0  # A tile has at most this many rows. With 0, `tile_rows` decides.

    def deferred(self, model: nn.Module, limit: "MemoryLimit") -> "Deferring":
        """Returns a mode that defers this layer's product, with the weight that it has now."""
        with suppress(AttributeError):
            return Deferring({id(attrgetter(self.weight)(model)): self.weight}, limit, self.tile)
        return Deferring({}, limit)

    def __str__(self) -> str:
        tiles = math.ceil(self.rows / (self.tile or tile_rows(self.rows, self.classes)))
        return f"with its cross-entropy, in {tiles} tiles"


class MemoryLimit:
    """Says how much memory the logits may take. This class sets no limit, but a budget's does."""

    logits_read = 0  # These bytes of logits were computed whole.
    tile = 0  # The latest loss had this many rows in each tile.
    expects_backward = True  # A pass that only looks at the model has no use for gradients.

    def make_room(self, size: int) -> bool:
        """Returns whether that many bytes are free, after giving up what can be replayed."""
        return True

    def note_outputs(self, tensors: Iterable[Tensor]) -> None:
        """Notes that these last as long as the model's output does."""

    def counting(self) -> AbstractContextManager[object]:
        """Returns a context in which new tensors count towards the limit."""
        return nullcontext()


class Deferring(TransparentMode):
    """A function mode that defers each product with one of `weights`, which maps ids to names.

    With `only_to_fit`, it defers only logits that are too large for `limit`.
    """

    def __init__(self, weights: dict[int, str], limit: MemoryLimit, tile: int = 0) -> None:
        super().__init__()
        self.weights, self.limit, self.tile = weights, limit, tile
        self.evaluates, self.only_to_fit = not torch.is_grad_enabled(), False
        self.outer_checkpoint = _checkpoint_hook()
        self.on_product: Callable[[], None] = lambda: None  # It is called for each deferral.
        self.heads: dict[str, Head] = {}  # The logits of these weights reached a cross-entropy.
        self.read: set[str] = set()  # The logits of these weights were computed whole after all.

    def __torch_function__(
        self, func: Any, types: object, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs, logits = kwargs or {}, None
        if func is F.linear or (func in MATMULS and len(args) == 2 and not kwargs):
            logits = self._defer(func, *args, **kwargs)
        result = func(*args, **kwargs) if logits is None else logits
        if func is F.embedding and id(args[1]) in self.weights and result.grad_fn is not None:
            SumInPlace.after(result.grad_fn)
        return result

    def is_in_a_checkpoint(self) -> bool:
        """Returns whether a checkpoint has begun inside this mode. Its replay defers nothing."""
        return _checkpoint_hook() not in (None, self.outer_checkpoint)

    def _defer(
        self, func: object, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> "Logits | None":
        """Returns the product as deferred logits, or None if it has to run as usual."""
        given = [t for t in (input, weight, bias) if t is not None]
        if not all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in given):
            return None
        name = self.weights.get(id(private.view_base(weight)))
        if name is None or private.transform_is_active() or private.in_dual_level():
            return None
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in given)
        has_rows = input.dim() > 1 and input.numel() > 0 and not input.is_nested
        is_a_layer = weight.dim() == 2 and (bias is None or bias.dim() == 1)
        is_wanted = needs_grad != self.evaluates and not self.is_in_a_checkpoint()
        if not (is_wanted and has_rows and is_a_layer and input.is_floating_point()):
            return None
        weight = weight if func is F.linear else weight.T
        classes, features = weight.shape
        if input.shape[-1] != features or classes < 2 * features:
            return None
        shape = input.shape[:-1]
        if self.only_to_fit and self.limit.make_room(COPIES * 4 * classes * shape.numel()):
            return None
        product = Product(self, name, *autocast(input, weight, bias))
        if any(t.dtype != product.x.dtype for t in product.weights):
            return None
        self.on_product()
        like = torch.empty(*shape, classes, dtype=product.x.dtype, device="meta")
        rows = torch.arange(shape.numel(), device=input.device).view(*shape, 1)
        return Logits.of(product, like, History(rows, class_dim=len(shape)))


class Product:
    """The product `F.linear(x, weight, bias)`, with all that is needed to compute it later."""

    def __init__(
        self, mode: Deferring, name: str, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> None:
        self.trainable = [w.requires_grad for w in tensors_in([weight, bias])]
        if mode.evaluates:
            x, weight, bias = each_tensor(Tensor.detach, (x, weight, bias))
        self.mode, self.name, self.x, self.weight, self.bias = mode, name, x, weight, bias
        self.weights = tensors_in([weight, bias])
        self.x_version, self.weight_versions = version(x), [*map(version, self.weights)]
        self.first_row = weight.detach()[0].clone()  # A fused optimizer changes no version.
        self.copies: list[Tensor] = []  # They hold the weights as they were before an update.
        self.whole: Tensor | None = None
        self.scored = False  # It says whether a tiled cross-entropy has used the product.
        if mode.evaluates:
            self.prepare_for_update()
        READERS[self] = tuple(id(private.view_base(w)) for w in self.weights)

    def may_read(self) -> bool:
        """Returns whether the logits depend on the weights themselves, and not on a copy."""
        return self.whole is None and not self.copies

    def _weights_changed(self) -> bool:
        """Returns whether a weight of which there is no copy has changed."""
        has_same_row = self.weight[0].allclose(self.first_row, rtol=0, atol=0, equal_nan=True)
        changed = [version(w) != v for w, v in zip(self.weights, self.weight_versions, strict=True)]
        changed[0] |= not has_same_row
        each = zip(self.weights, self.copies or self.weights, changed, strict=True)
        return any(has_changed for weight, copy, has_changed in each if copy is weight)

    def check(self) -> None:
        """Raises an error if the product would no longer give the values of the forward pass."""
        if version(self.x) != self.x_version or self._weights_changed():
            raise RuntimeError(
                "The logits were not stored, to save memory, and cannot be computed now because "
                "the output layer or its input has changed since. Read them (as in `logits + 0`) "
                "or call backward before that change."
            )

    def compute(self) -> Tensor:
        """Returns the values in a new tensor."""
        self.check()
        weights = self.weights
        if self.copies:  # Only the weights themselves lead back into the graph, so they come first.
            weights = [w if w.equal(c) else c for w, c in zip(weights, self.copies, strict=True)]
        return _run_each([lambda x: F.linear(x, *weights)], self.x)

    def actual(self) -> Tensor:
        """Returns the values, which the first call computes and reports to the mode."""
        if self.whole is None:
            limit, size = self.mode.limit, self.x.nbytes // self.x.shape[-1] * len(self.weight)
            limit.make_room((1 + COPIES) * size)
            with limit.counting():
                self.whole = self.compute()
            limit.logits_read += size
            self.mode.read.add(self.name)
        return self.whole

    def backward_hook(self) -> Callable[[], None]:
        """Returns what the loss calls in backward. It does not keep this product alive."""
        product = weakref.ref(self)

        def after_backward() -> None:
            if (still_held := product()) is not None:
                still_held.prepare_for_update()

        return partial(private.after_this_pass, after_backward)

    def prepare_for_update(self) -> None:
        """Keeps the logits readable after an optimizer's step, in the way that takes less room."""
        if self.whole is None and not (self.copies or self._weights_changed()):
            with self.mode.limit.counting():
                if self.trainable[0] and self.x.numel() < self.x.shape[-1] ** 2:
                    self.whole = self.compute()
                else:
                    pairs = zip(self.weights, self.trainable, strict=True)
                    self.copies = [w.detach().clone() if trains else w for w, trains in pairs]
            self.mode.limit.note_outputs(tensors_in([self.whole, self.copies]))


class History(NamedTuple):
    """Says how some deferred logits come from their product."""

    rows: Tensor  # It numbers the product's rows, in the logits' shape with 1 for the classes.
    class_dim: int
    operations: tuple[Operation, ...] = ()
    elementwise: tuple[Operation, ...] = ()  # Each tile has to go through these of the operations.


class Logits(Tensor):
    """A tensor with no memory, which stands for a product or for something made from it."""

    product: Product
    history: History
    parent: "Logits | None"
    computed: Tensor | None
    is_linked: bool  # It is False for a clone inside a custom Function, as DDP makes of outputs.

    @staticmethod
    def of(product: Product, like: Tensor, history: History) -> "Logits":
        """Returns deferred logits with the shape, strides and dtype of `like`, a meta tensor."""
        new = _Link.apply(like, history.operations, product.x, *product.weights)
        new.product, new.history, new.parent, new.computed = product, history, None, None
        new.is_linked = torch.is_grad_enabled() or product.mode.evaluates
        product.mode.limit.note_outputs([history.rows, product.x, product.first_row])
        return new

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with private.without_subclasses():
            if op_name(func) in METADATA.split():
                return func(*args, **kwargs)
            if args and isinstance(args[0], cls):
                # If a call is at fault, the real tensor will say so. A tiled loss says so itself.
                with nullcontext() if func is F.cross_entropy else suppress(Exception):
                    if (result := args[0]._without_values(func, args[1:], kwargs)) is not None:
                        return result
            args, kwargs = _each_logits(Logits.actual, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: object, args: tuple = (), kwargs: Any = None) -> object:  # type: ignore[override]
        with private.without_subclasses():
            args, kwargs = _each_logits(lambda t: t.actual().detach(), (args, kwargs or {}))
        return op(*args, **kwargs)

    def actual(self) -> Tensor:
        """Returns the real tensor. It is made from the parent's, so that a view stays a view."""
        if self.parent is None:
            return self.product.actual()
        if self.computed is None:
            before, operations = self.parent.actual(), self.history.operations
            if not self.is_linked:
                self.computed = _run_each([partial(_Fill.apply, self)], before.detach())
            else:
                self.computed = _run_each(operations[-1:], before)
                is_view = storage_of(before) is storage_of(self.computed)
                if version(before) and not is_view:  # The parent has been overwritten since.
                    self.computed = _run_each(operations, self.product.compute())
        return self.computed

    def _without_values(self, func: Callable, args: tuple, kwargs: dict) -> Tensor | None:
        """Returns `func(self, *args, **kwargs)`, or None if that needs the real values."""
        name, operands = op_name(func), tensors_in([args, kwargs])
        if self.product.whole is not None or any(isinstance(t, Logits) for t in operands):
            return None
        if self.product.mode.is_in_a_checkpoint():
            return None
        if name == "clone" and self.is_linked:
            return self._elementwise(Tensor.clone, [])
        if not (self.is_linked and (torch.is_grad_enabled() or self.product.mode.evaluates)):
            return None
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        if name in RESHAPES.split() and not operands and (name != "__getitem__" or _slices(*args)):
            return self._reshape(lambda t: func(t, *args, **kwargs), name == "contiguous")
        if name in ELEMENTWISE.split() and "out" not in kwargs:
            args, kwargs = each_tensor(Tensor.clone, (args, kwargs))  # They may be overwritten.
            return self._elementwise(lambda t: func(t, *args, **kwargs), operands)
        return None

    def _meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def _child(self, operation: Operation, like: Tensor, history: History) -> "Logits":
        operations = *history.operations, operation
        child = Logits.of(self.product, like, history._replace(operations=operations))
        child.parent = self
        return child

    def _reshape(self, operation: Operation, only_copies: bool) -> "Logits | None":
        """Returns the reshaped logits, or None unless the classes stay one whole dimension.

        We apply the operation to the rows' numbers, expanded along the classes. The dimension
        that still has a stride of 0 afterwards holds the classes.
        """
        like, classes = operation(self._meta()), self.shape[self.history.class_dim]
        if classes not in like.shape or not like.numel() or like.dtype != self.dtype:
            return None
        rows = self.history.rows.expand(self.shape)
        rows = rows if only_copies else operation(rows)
        dims = [d for d in range(like.dim()) if (rows.shape[d], rows.stride(d)) == (classes, 0)]
        if len(dims) != 1:
            return None
        rows = rows.narrow(dims[0], 0, 1).clone(memory_format=torch.contiguous_format)
        return self._child(operation, like, self.history._replace(rows=rows, class_dim=dims[0]))

    def _elementwise(self, operation: Operation, operands: list[Tensor]) -> "Logits | None":
        """Returns the logits after a cast or arithmetic, or None unless it treats rows alike."""
        history, classes = self.history, self.shape[self.history.class_dim]
        for t in operands:
            per_class = history.class_dim == self.dim() - 1 and t.shape[-1:] == (classes,)
            is_one_row = t.numel() == (classes if per_class else 1)
            if t.requires_grad or t.dim() > min(self.dim(), 2) or not is_one_row:
                return None
        empty_tile = torch.empty(0, classes, dtype=self.dtype, device=self.device)
        if (tile := operation(empty_tile)) is empty_tile:
            return self
        if tile.device != self.device or not tile.is_floating_point():
            return None
        history = history._replace(elementwise=(*history.elementwise, operation))
        return self._child(operation, torch.empty_like(self._meta(), dtype=tile.dtype), history)

    def _cross_entropy(
        self, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", **options: Any
    ) -> Tensor | None:
        """Returns `F.cross_entropy`, computed in tiles, or None for a call that we cannot tile."""
        (rows, class_dim, _, elementwise), product = self.history, self.product
        is_long = isinstance(target, Tensor) and target.dtype == torch.long
        has_indices = is_long and target.shape == rows.squeeze(class_dim).shape
        is_legacy = any(options.get(name) is not None for name in ("size_average", "reduce"))
        if is_legacy or not has_indices or class_dim != 1 or reduction not in REDUCTIONS:
            return None
        targets, weight = each_tensor(Tensor.clone, (target.flatten(), weight))  # For backward.
        device, cast = self.device.type, autocast_dtype(self.device.type)

        def loss(logits: Tensor, targets: Tensor) -> Tensor:
            with nullcontext() if cast == autocast_dtype(device) else autocast_to(device, cast):
                logits = _run_each(elementwise, logits)
                return F.cross_entropy(logits, targets, weight, reduction="none", **options)

        counted = targets != options.get("ignore_index", -100)
        divisor: Tensor | int | None = 1 if reduction == "sum" else None
        if reduction == "mean":
            divisor = counted.sum() if weight is None else weight[targets[counted]].sum()
        classes, mode, limit = self.shape[class_dim], product.mode, product.mode.limit
        tile = min(tile_rows(rows.numel(), classes), mode.tile or rows.numel())
        has_options = elementwise or weight is not None or options.get("label_smoothing")
        is_plain = self.dtype.itemsize >= 4 and not has_options
        numbers = classes * (1 if is_plain else COPIES) + COPIES * product.x.shape[-1]
        row_bytes = numbers * max(self.dtype.itemsize, 4)
        gradients = sum(t.nbytes for t in (product.x, *product.weights) if t.requires_grad)
        while tile > FEWEST_ROWS and not limit.make_room(gradients + (tile + 1) * row_bytes):
            tile = max(tile // 2, FEWEST_ROWS)
        hook = product.backward_hook() if limit.expects_backward else None
        scoring = Scoring(rows.flatten(), targets, counted, loss, is_plain, divisor, tile, hook)
        product.check()
        head, limit.tile = Head(product.name, rows.numel(), classes, self.nbytes), tile
        product.scored, mode.heads[product.name] = True, head
        with limit.counting():
            x = product.x.flatten(0, -2)
            result = TiledLoss.apply(scoring, x, product.weight, product.bias)
        return result.view(target.shape) if divisor is None else result


class _Link(torch.autograd.Function):
    """Gives deferred logits their place in the graph, for a reader such as a custom Function."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, operations: object, *inputs: Tensor) -> Tensor:
        ctx.operations, ctx.inputs = operations, inputs
        ctx.set_materialize_grads(False)
        return private.hollow_subclass(Logits, like, inputs[0].device)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch.enable_grad():  # The views keep the gradients apart, as in `TiledLoss`.
            x, *weights = (t.view_as(t) for t in ctx.inputs)
        values = _run_each([lambda x: F.linear(x, *weights), *ctx.operations], x)
        return None, None, *backward_of(values, [x, *weights], ctx.needs_input_grad[2:], g)


class _Fill(torch.autograd.Function):
    """Returns a copy of `values` that passes its gradient on to `logits`."""

    @staticmethod
    def forward(ctx: object, logits: Logits, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: object, g: Tensor) -> tuple[Tensor, None]:
        return g, None


def _checkpoint_hook() -> object:
    """Returns the saved-tensor hook that is on, if it is that of a checkpoint, ours or torch's."""
    hook = private.innermost_pack_hook()
    return hook if str(getattr(hook, "__module__", "")).endswith(".checkpoint") else None


def _run_each(operations: Iterable[Operation], values: Tensor) -> Tensor:
    """Returns the values after these operations, with gradients on and autocast off.

    What they save is hidden from a checkpoint, whose replay would find the values computed already.
    """
    hidden = saved_tensors_hooks(as_it_is, call) if _checkpoint_hook() else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), private.without_autocast(), hidden:
        for operation in operations:
            values = operation(values)
    return values


def _each_logits(change: Callable[[Logits], Tensor], arguments: tuple) -> tuple:
    """Returns the arguments, with each tensor of deferred logits among them changed."""
    return private.tree_map(lambda t: change(t) if isinstance(t, Logits) else t, arguments)


def _slices(index: object) -> bool:
    """Returns whether the index only slices. One with a list in it may reorder the classes."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
