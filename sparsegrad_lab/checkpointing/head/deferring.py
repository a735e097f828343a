"""Finding the output layer's product in a forward pass, and putting it off."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab._torch_private import in_dual_level, transform_is_active, view_base
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.checkpointing.head.deferred import Logits
from sparsegrad_lab.checkpointing.head.product import Product
from sparsegrad_lab.checkpointing.head.tiled import tile_rows
from sparsegrad_lab.checkpointing.surroundings import Interceptor

Listener = Callable[[], object]

_MATMULS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm


class Head(NamedTuple):
    """An output layer whose product goes to a cross-entropy, and nowhere else."""

    weight: str  # its name in the model
    rows: int
    classes: int
    bytes: int  # of the logits, as the loss reads them

    def defer(self, undo: Undo, model: nn.Module, on_read: Listener = tuple) -> "Deferring":
        """Until `undo` ends it. The weight is looked up anew, since it may have been replaced."""
        weights = model.named_parameters(remove_duplicate=False)
        mode = Deferring({id(p): name for name, p in weights if name == self.weight}, on_read)
        undo.push(mode)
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
