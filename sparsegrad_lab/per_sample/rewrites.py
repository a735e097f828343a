"""Calls that have no rule, but can be written with ops that have one.

A product with a weight is a linear layer, indexing a table is an embedding, and a function such as
multi-head attention is Python code that calls linear layers.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab._internal.torch_private import opened
from sparsegrad_lab.per_sample.weights import ExpandedWeight


def rewritten(op: Any, name: str, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """The same call by way of other ops, if there is one."""
    if isinstance(op, FunctionType) and op.__module__ == F.__name__:
        return partial(opened(op), *args, **kwargs)
    if kwargs:
        return None
    match name, args:
        case "addmm", (bias, x, ExpandedWeight() as w) if bias.shape == w.shape[1:]:
            return lambda: F.linear(x, w.T, bias)
        case "addmm", (bias, a, b):
            return lambda: bias + a @ b
        case "mm" | "mv" | "matmul", (x, ExpandedWeight() as w) if w.dim() <= 2:
            return lambda: F.linear(x, w.T) if w.dim() == 2 else F.linear(x, w[None])[..., 0]
        case "mm" | "matmul", (ExpandedWeight() as w, x) if w.dim() == 2 <= x.dim():
            return lambda: F.linear(x.mT, w).mT
        case "getitem", (ExpandedWeight() as w, Tensor(dtype=torch.int64) as ids) if w.dim() == 2:
            return lambda: F.embedding(ids.where(ids >= 0, ids + len(w)), w)
        case "einsum", (str(equation), x, ExpandedWeight() as w):
            return _as_linear(equation, x, w, 0)
        case "einsum", (str(equation), ExpandedWeight() as w, x):
            return _as_linear(equation, x, w, 1)
    return None


def _as_linear(equation: str, x: Tensor, w: Tensor, place: int) -> Callable[[], Tensor] | None:
    """An einsum is a linear layer if each of the weight's letters is either summed or new."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    of_x, of_w = operands.split(",")[:: -1 if place else 1]
    summed, new = ("".join(c for c in of_w if (c in of_x) == both) for both in (True, False))
    if not (arrow and summed and new and of_w.isalpha()) or {*summed} & {*result}:
        return None
    if len({*of_w}) < len(of_w) or len({*of_x} - {"."}) < len(of_x.replace(".", "")):
        return None
    kept = "".join(c for c in of_x if c not in summed)

    def product() -> Tensor:
        matrix = torch.einsum(f"{of_w}->{new}{summed}", w)
        rows = torch.einsum(f"{of_x}->{kept}{summed}", x).flatten(-len(summed))
        y = F.linear(rows, matrix.flatten(len(new)).flatten(0, len(new) - 1))
        return torch.einsum(f"{kept}{new}->{result}", y.unflatten(-1, matrix.shape[: len(new)]))

    return product
