"""Watches an answer run, for the exercises whose text says how to get the numbers."""

import tracemalloc
from collections.abc import Callable

import torch

from sparsegrad_lab._internal.ops import VIEW, facts
from sparsegrad_lab._internal.torch_private import (
    DispatchMode,
    FunctionMode,
    backward_pass,
    tensors_in,
)
from sparsegrad_lab.exercises.verdict import Function


class Work(DispatchMode):
    """This mode counts what the ops write, multiply and replay."""

    def __init__(self) -> None:
        super().__init__()
        self.written = 0  # how many numbers the ops' dense results have
        self.products: list[int] = []  # the FLOPs of each product outside the backward pass
        self.replays: list[int] = []  # the FLOPs of each replay
        self.replaying = False
        self.result: object = None  # what the step returned

    def __torch_dispatch__(
        self, op: Function, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result, about = op(*args, **kwargs or {}), facts(op)
        if about.mixing == VIEW:
            return result
        self.written += sum(t.numel() for t in tensors_in([result]) if t.layout is torch.strided)
        flops = about.flops(args, result) if about.flops else 0
        # Backward runs with autograd off, and every kind of checkpoint turns it on to replay.
        replaying = backward_pass() is not None and torch.is_grad_enabled()
        if replaying:
            if not self.replaying:
                self.replays.append(0)
            self.replays[-1] += flops
        elif flops and backward_pass() is None:
            self.products.append(flops)
        self.replaying = replaying
        return result


class _WholeEinsums(FunctionMode):
    """This mode counts only an einsum's result, since the steps before depend on opt_einsum."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_function__(
        self, func: Function, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        before, result = self.work.written, func(*args, **kwargs or {})
        if func is torch.einsum:
            self.work.written = before + result.numel()
        return result


def watch(step: Callable[[], object]) -> Work:
    """Runs `step` once, and returns its work, which has the step's `result`."""
    work = Work()
    with _WholeEinsums(work), work:
        work.result = step()
    return work


def bytes_outside_torch(step: Callable[[], object]) -> int:
    """Returns the most that NumPy and Python hold while `step` runs, which `watch` cannot see."""
    was_tracing = tracemalloc.is_tracing()
    try:
        tracemalloc.start()  # which does nothing if it was
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        step()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
