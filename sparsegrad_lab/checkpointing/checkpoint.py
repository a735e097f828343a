"""A checkpoint whose gradients, buffers and random state are those of the plain run.

Torch's own updates batch norm twice, replays spectral norm from the wrong vectors, misses a weight
that changed before backward, and fails on an in-place first op. `replay` has none of those gaps,
and all that is left to do here is to keep the arguments.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsegrad_lab._torch_private import replays_run_to_the_end, uncompiled
from sparsegrad_lab.checkpointing.replay import Run

Output = TypeVar("Output")


@uncompiled
def checkpoint(
    fn: Callable[..., Output], /, *args: Any, verify: bool = False, **kwargs: Any
) -> Output:
    """`fn(*args, **kwargs)`, keeping only the arguments. Backward runs it again for the rest.

    A replay that differs from the first run raises `ReplayMismatch`. That is judged by every entry
    that backward reads, up to rounding. `verify=True` compares every bit of every op, and is slow.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r:.80}")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    run, whole = Run(fn, verify=verify, forgets_again=True), replays_run_to_the_end()
    output, arguments = run.first(
        lambda: run.replay(saved.grad_fn.saved_tensors, whole=whole), args, kwargs
    )
    saved: Any = _Saved.apply(torch.empty(0, device="cpu", requires_grad=True), *arguments)
    return output


class _Saved(torch.autograd.Function):
    """Holds tensors the way autograd does, so an enclosing checkpoint can drop them in turn."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")
