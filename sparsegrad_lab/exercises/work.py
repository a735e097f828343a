"""What an answer does while it runs, for the exercises whose text says how to get the numbers."""

import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from sparsegrad_lab._internal.ops import VIEW, facts
from sparsegrad_lab._internal.torch_private import (
    DispatchMode,
    FunctionMode,
    backward_pass,
    tensors_in,
)


@dataclass
class Work:
    written: int = 0  # numbers, in all the dense results of its ops
    products: list[int] = field(default_factory=list)  # the FLOPs of each, outside backward
    replays: list[int] = field(default_factory=list)  # the FLOPs of each


class _Ops(DispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work, self.replaying = work, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, about = op(*args, **kwargs or {}), facts(op)
        if about.mixing == VIEW:
            return result
        self.work.written += sum(
            t.numel() for t in tensors_in([result]) if t.layout is torch.strided
        )
        flops = about.flops(args, result) if about.flops else 0
        # Backward runs with autograd off, and every kind of checkpoint turns it on to replay.
        replaying = backward_pass() is not None and torch.is_grad_enabled()
        if replaying:
            if not self.replaying:
                self.work.replays.append(0)
            self.work.replays[-1] += flops
        elif flops and backward_pass() is None:
            self.work.products.append(flops)
        self.replaying = replaying
        return result


class _WholeEinsums(FunctionMode):
    """What an einsum writes on the way depends on whether opt_einsum is installed. Skip that."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self.work.written, func(*args, **kwargs or {})
        if func is torch.einsum:
            self.work.written = before + result.numel()
        return result


def watch(step: Callable[[], Any]) -> tuple[Any, Work]:
    """Run `step` once, for its result and its work."""
    work = Work()
    with ExitStack() as stack:
        stack.enter_context(_WholeEinsums(work))
        stack.enter_context(_Ops(work))
        return step(), work


def bytes_outside_torch(step: Callable[[], Any]) -> int:
    """The most that NumPy and Python hold while `step` runs, which `watch` cannot see."""
    with ExitStack() as stack:
        if not tracemalloc.is_tracing():
            stack.callback(tracemalloc.stop)
            tracemalloc.start()
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        step()
        return tracemalloc.get_traced_memory()[1] - before
