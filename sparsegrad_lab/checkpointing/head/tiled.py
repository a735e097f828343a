"""A linear layer and its cross-entropy, a few rows at a time.

Each row's loss depends on that row's logits alone. So a tile of logits is made, scored,
differentiated and dropped before the next. The gradients are found in the forward pass, while the
tile is at hand, and backward only scales them: nothing is computed twice. Liger Kernel (Hsu et
al., arXiv 2410.10989) does the same on GPUs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge, saved_tensors_hooks

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args

ROWS = 128  # With fewer, reading the weights takes longer than multiplying by them.
NUMBERS = 2**18  # A tile of narrow rows has this many, so that Python's share stays small.

Inputs = tuple[Tensor, Tensor, Tensor | None]  # These are x, the weight and the bias.
Gradients = list[Tensor | None]


def tile_rows(rows: int, classes: int) -> int:
    """Returns the number of rows in a tile, which is at most an eighth of them, rounded up."""
    return max(min(max(ROWS, NUMBERS // classes), math.ceil(rows / 8)), 1)


def backward_of(result: Tensor, inputs: Sequence, needed: Sequence[bool], g: Tensor) -> Gradients:
    """Returns the gradient of each input that needs one, and None for each of the others."""
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    found = iter(torch.autograd.grad(result, wanted, g, create_graph=torch.is_grad_enabled()))
    return [next(found) if need else None for need in needed]


class Scoring(NamedTuple):
    """Says which rows of the logits are scored, and how."""

    rows: Tensor
    targets: Tensor  # There is one for each of `rows`.
    counted: Tensor  # It is False where the target is to be ignored.
    loss: Callable[[Tensor, Tensor], Tensor]  # It maps logits and targets to each row's loss.
    is_plain: bool  # The loss is a cross-entropy with no options, in float32 or float64.
    divisor: Tensor | int | None  # It divides the sum of the losses. With None there is no sum.
    tile: int  # This is the number of rows in a tile.
    on_backward: Callable[[], None] | None  # It is None if no backward pass is expected.

    def reduce(self, losses: Tensor) -> Tensor:
        """Returns the mean or the sum of the losses, or else the losses themselves."""
        if self.divisor is None:
            return losses
        return (losses.sum(dtype=_wide(losses)) / self.divisor).to(losses.dtype)


class TiledLoss(torch.autograd.Function):
    """The loss of `F.linear(x, weight, bias)`, for x of shape (rows, features)."""

    @staticmethod
    def forward(ctx: Any, scoring: Scoring, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        # Unless the losses are summed, each row's weight in the gradient is not known yet.
        at_once = scoring.divisor is not None and scoring.on_backward is not None
        needed = [at_once and need for need in ctx.needs_input_grad[1:]]
        losses, grads = _all_tiles((x, weight, bias), needed, scoring)
        ctx.scoring, ctx.grads = scoring, grads if at_once else None
        return scoring.reduce(losses)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scoring, needed = ctx.saved_tensors, ctx.scoring, ctx.needs_input_grad[1:]
        grads, ctx.grads = ctx.grads, None  # They are scaled in place, and so serve only once.
        if scoring.on_backward is not None:
            scoring.on_backward()
        if not private.graph_is_retained():
            ctx.scoring = None
        if torch.is_grad_enabled():  # A gradient of the gradient needs the whole graph.
            # The views keep the three gradients apart, even if x was computed from the weight.
            inputs = [t if t is None else t.view_as(t) for t in inputs]
            losses = scoring.loss(F.linear(inputs[0][scoring.rows], *inputs[1:]), scoring.targets)
            return None, *backward_of(scoring.reduce(losses), inputs, needed, g)
        if scoring.divisor is None:
            return None, *_all_tiles(inputs, needed, scoring, g)[1]
        grads = grads or _all_tiles(inputs, needed, scoring)[1]
        # With every row ignored, the loss is 0 / 0 and the gradients are 0.
        has_rows = torch.as_tensor(scoring.divisor != 0, device=g.device)
        scale = torch.where(has_rows, g.to(_wide(g)) / scoring.divisor, 0)
        return None, *(grad if grad is None else grad.mul_(scale) for grad in grads)


class SumInPlace(private.DispatchMode):
    """A dispatch mode that adds the head's gradient to that of a tied embedding, in place.

    Without it, autograd allocates a third tensor for the sum, at the peak of the backward pass.
    """

    @classmethod
    def after(cls, embedding: Node) -> None:
        """Registers a hook that turns this mode on after the embedding's backward step."""

        def turn_on(*_: object) -> None:
            # Another hook may have kept the embedding's gradient, which then must not change.
            if len(handle.hooks_dict_ref() or ()) == 1 and not torch.is_grad_enabled():
                private.enter_for_this_node(cls())

        handle = embedding.register_hook(turn_on)

    def __torch_dispatch__(self, op: Any, _: object, args: Args = (), kwargs: Any = None) -> object:
        are_dense = op is torch.ops.aten.add.Tensor and all(map(private.has_plain_memory, args))
        if are_dense and args[0].shape == args[1].shape:
            return args[1].add_(args[0])  # The second argument is the embedding's gradient.
        return op(*args, **kwargs or {})


def _all_tiles(
    inputs: Inputs, needed: Sequence[bool], scoring: Scoring, g: Tensor | None = None
) -> tuple[Tensor, Gradients]:
    """Returns each row's loss, and the needed gradients of their sum, with g as its weights."""
    wanted = (t if need else None for t, need in zip(inputs, needed, strict=True))
    grads = [t if t is None else t.new_zeros(t.shape, dtype=_wide(t)) for t in wanted]
    tiles = (slice(i, i + scoring.tile) for i in range(0, len(scoring.rows), scoring.tile))
    # The tiles of a plain loss take turns in this memory. For any other loss it is empty.
    memory = inputs[0].new_empty(scoring.tile * scoring.is_plain, len(inputs[1]))
    with saved_tensors_hooks(Tensor.detach, lambda t: t):  # This hides the tiles from a checkpoint.
        losses = [_one_tile(inputs, grads, scoring, tile, g, memory) for tile in tiles]
    return torch.cat(losses), grads


def _one_tile(
    inputs: Inputs, grads: Gradients, scoring: Scoring, tile: slice, g: Any, memory: Tensor
) -> Tensor:
    """Returns the tile's losses, and adds its part to each of `grads`."""
    (x, weight, bias), (grad_x, grad_weight, grad_bias), rows = inputs, grads, scoring.rows[tile]
    x, targets, needs_grad = x[rows], scoring.targets[tile], any(t is not None for t in grads)
    g = scoring.counted[tile] if g is None else g[tile].where(scoring.counted[tile], 0)
    if scoring.is_plain:
        logits = torch.mm(x, weight.T, out=memory[: len(x)])  # Autocast leaves `out=` alone.
        logits = logits if bias is None else logits.add_(bias)
        losses, grad_logits = _in_place(logits, targets, scoring.counted[tile], g)
    else:
        with torch.set_grad_enabled(needs_grad):
            with private.without_autocast():
                logits = F.linear(x.detach().requires_grad_(needs_grad), weight, bias)
            losses = scoring.loss(logits, targets)
        if needs_grad:
            edge = get_gradient_edge(logits)
            del logits  # Their place in the graph is enough.
            (grad_logits,) = torch.autograd.grad(losses, [edge], g.to(losses.dtype))
    with private.without_autocast():
        if grad_x is not None:
            grad_x.index_add_(0, rows, (grad_logits @ weight).to(grad_x.dtype))
        if grad_weight is not None:
            grad_weight.addmm_(grad_logits.T.to(grad_weight.dtype), x.to(grad_weight.dtype))
    if grad_bias is not None:
        grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
    return losses.detach()


def _in_place(logits: Tensor, targets: Tensor, counted: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's cross-entropy, and its gradient times g, which overwrites the logits.

    That gradient is the softmax, less 1 at the target. Autograd would hold three copies for it.
    """
    targets, g = targets * counted, g.to(logits.dtype)[:, None]
    logits -= logits.amax(1, keepdim=True)  # This changes no softmax, and keeps `exp` finite.
    losses, total = F.nll_loss(logits, targets, reduction="none"), logits.exp_().sum(1)
    gradient = logits.mul_(g / total[:, None]).scatter_add_(1, targets[:, None], -g)
    return (losses + total.log()).where(counted, 0), gradient


def _wide(tensor: Tensor) -> torch.dtype:
    """Returns the dtype in which to add up such values: float32, or their own if that is wider."""
    return torch.promote_types(tensor.dtype, torch.float32)
