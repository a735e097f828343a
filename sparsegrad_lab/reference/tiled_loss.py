"""An output layer and its cross-entropy in tiles, with nothing computed twice.

For logits z, the gradient of one row's cross-entropy is softmax(z), minus 1 at the
target. Backward only multiplies that by one number. So each tile's gradients are
computed in the forward pass, while its logits exist, and the logits are then freed.
"""

from typing import Any

import torch
from torch import Tensor

IGNORED = -100  # the target of padding


class TiledLoss(torch.autograd.Function):
    """`TiledLoss.apply(h, W, targets, size)` is `cross_entropy(h @ W.T, targets)`.

    h is (rows, width), W is (vocabulary, width), and a tile has `size` rows.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, W: Tensor, targets: Tensor, size: int) -> Tensor:
        total = h.new_zeros(())
        grad_h, grad_W = torch.zeros_like(h), torch.zeros_like(W)
        counted = (targets != IGNORED).nonzero()[:, 0]
        for rows in counted.split(size):
            right = torch.arange(len(rows)), targets[rows]
            log_p = (h[rows] @ W.T).log_softmax(1)  # (size, vocabulary): the one tile
            total -= log_p[right].sum()
            g = log_p.exp_()
            g[right] -= 1
            grad_h[rows] = g @ W
            grad_W.addmm_(g.T, h[rows])
        ctx.save_for_backward(grad_h, grad_W)
        ctx.count = len(counted)
        return total / ctx.count

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grad_h, grad_W = ctx.saved_tensors
        return grad_h * (scale / ctx.count), grad_W * (scale / ctx.count), None, None
