"""A linear layer and its cross-entropy, a few rows at a time.

Each row's loss depends on that row's logits alone. So a tile of logits is made, scored,
differentiated and dropped before the next. The gradients are found in the forward pass, while the
tile is at hand, and backward only scales them: nothing is computed twice. Liger Kernel (Hsu et
al., arXiv 2410.10989) does the same on GPUs.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from sparsegrad_lab._internal.torch_private import graph_is_retained, without_autocast

ROWS = 128  # with fewer, reading the weights takes longer than multiplying by them
NUMBERS = 2**18  # in a tile of narrow rows, so that Python's share stays small


def tile_rows(rows: int, classes: int) -> int:
    return max(min(max(ROWS, NUMBERS // classes), math.ceil(rows / 8)), 1)


def backward_of(result: Tensor, inputs: Any, needed: Any, g: Tensor) -> list[Tensor | None]:
    """`autograd.grad` for a custom Function, which must answer for each of its inputs."""
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need]
    found = iter(torch.autograd.grad(result, wanted, g, create_graph=torch.is_grad_enabled()))
    return [next(found) if need else None for need in needed]


class Scoring(NamedTuple):
    """Which rows of the logits are scored, and how."""

    rows: Tensor  # (N,)
    targets: Tensor  # (N,)
    loss: Callable[[Tensor, Tensor], Tensor]  # of (n, classes) logits and their targets: (n,)
    divisor: Tensor | int | None  # of the losses' sum; None if they are not summed
    in_backward: Callable[[], None]

    def reduce(self, losses: Tensor) -> Tensor:
        if self.divisor is None:
            return losses
        wide = torch.promote_types(losses.dtype, torch.float32)
        return (losses.sum(dtype=wide) / self.divisor).to(losses.dtype)


def _sweep(
    inputs: Any, needed: Any, scoring: Scoring, g: Tensor | None
) -> tuple[Tensor, list[Any]]:
    """Each row's loss, and the gradients of their sum, weighted by g, for (x, weight, bias)."""
    wide, losses = torch.promote_types(inputs[0].dtype, torch.float32), []
    pairs = zip(inputs, needed, strict=True)
    grads = [t.new_zeros(t.shape, dtype=wide) if need else None for t, need in pairs]
    size = tile_rows(len(scoring.rows), len(inputs[1]))
    with ExitStack() as stack:
        stack.enter_context(
            saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        )  # no checkpoint is to see a tile
        for start in range(0, len(scoring.rows), size):
            losses.append(_one_tile(inputs, grads, scoring, slice(start, start + size), g))
    return torch.cat(losses), grads


def _one_tile(inputs: Any, grads: list[Any], scoring: Scoring, tile: slice, g: Any) -> Tensor:
    """Returns the tile's losses, and adds its part to each of `grads`."""
    (x, weight, bias), (grad_x, grad_weight, grad_bias), rows = inputs, grads, scoring.rows[tile]
    x = x[rows]
    with torch.enable_grad():
        with without_autocast():
            logits = F.linear(x.detach().requires_grad_(), weight, bias)
        place, losses = get_gradient_edge(logits), scoring.loss(logits, scoring.targets[tile])
    del logits  # their place in the graph is enough
    if any(grad is not None for grad in grads):
        (g,) = torch.autograd.grad(
            losses, [place], torch.ones_like(losses) if g is None else g[tile]
        )
        with without_autocast():
            if grad_x is not None:
                grad_x.index_add_(0, rows, (g @ weight).to(grad_x.dtype))
            if grad_weight is not None:
                grad_weight.addmm_(g.T.to(grad_weight.dtype), x.to(grad_weight.dtype))
        if grad_bias is not None:
            grad_bias += g.sum(0, dtype=grad_bias.dtype)
    return losses.detach()


class TiledLoss(torch.autograd.Function):
    """x is (rows, features) and weight is (classes, features)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, scoring: Scoring) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        # Unless the losses are summed, each row's weight in the gradient is not known yet.
        early = scoring.divisor is not None
        needed = [early and need for need in ctx.needs_input_grad[:3]]
        losses, grads = _sweep((x, weight, bias), needed, scoring, None)
        ctx.scoring, ctx.grads = scoring, grads if early else None
        return scoring.reduce(losses)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scoring, needed = ctx.saved_tensors, ctx.scoring, ctx.needs_input_grad
        grads, ctx.grads = ctx.grads, None  # they are scaled in place, and so serve only once
        scoring.in_backward()
        if not graph_is_retained():
            ctx.scoring = None
        if torch.is_grad_enabled():  # a gradient of the gradient needs the whole graph
            inputs = [t if t is None else t.view_as(t) for t in inputs]  # x may come from weight
            logits = F.linear(inputs[0][scoring.rows], *inputs[1:])
            loss = scoring.reduce(scoring.loss(logits, scoring.targets))
            return tuple(backward_of(loss, inputs, needed, g))
        if scoring.divisor is None:
            return *_sweep(inputs, needed[:3], scoring, g)[1], None
        grads = grads or _sweep(inputs, needed[:3], scoring, None)[1]
        # With every row ignored, the loss is 0 / 0 and the gradients are 0.
        scale = (g.to(torch.promote_types(g.dtype, torch.float32)) / scoring.divisor).where(
            torch.as_tensor(scoring.divisor != 0, device=g.device), 0
        )
        return *(grad if grad is None else grad.mul_(scale) for grad in grads), None
