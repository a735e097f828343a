"""Adam inside backward: each weight is updated as soon as its gradient is complete.

Adam treats each weight by itself, so the order of the updates does not matter. And when
a weight's gradient is complete, every op that used the weight has had its backward
step, so nothing needs the old values. The gradient can then be freed at once.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8


class AdamInBackward:
    """`with adam.stepping(): loss.backward()` is a whole step of Adam."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        self.lr = lr
        self.steps = {p: 0 for p in parameters if p.requires_grad}
        # These two are Adam's state: 8 of the 16 bytes that a float32 weight takes.
        self.means = {p: torch.zeros_like(p) for p in self.steps}
        self.squares = {p: torch.zeros_like(p) for p in self.steps}

    @torch.no_grad()
    def update(self, p: Tensor) -> None:
        """Updates one weight from its gradient, and frees that gradient."""
        if p.grad is None:
            return
        self.steps[p] += 1
        mean, square = self.means[p], self.squares[p]
        mean += (1 - BETA_1) * (p.grad - mean)
        square += (1 - BETA_2) * (p.grad**2 - square)
        # Both averages began at zero, and are too small by these factors.
        first, second = (1 - beta ** self.steps[p] for beta in (BETA_1, BETA_2))
        p -= self.lr / first * mean / ((square / second).sqrt() + EPSILON)
        p.grad = None

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """A backward pass outside this block only adds to the gradients, as usual."""
        # Autograd runs such a hook once, after it has added up all the uses of p.
        hooks = [p.register_post_accumulate_grad_hook(self.update) for p in self.steps]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        for p in self.steps:  # One may have a gradient from an earlier backward pass.
            self.update(p)
