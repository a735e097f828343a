"""Counting the floating-point operations of products; a multiply and an add count as two.

Elementwise work, norms and sorting are not counted, as is the custom. The count is of what ran:
a dense product on a masked gradient multiplies its zeros, and pays for them.

The table in `_ops` fills the gaps of torch's own (`torch.utils.flop_counter`), which we use for
the rest: it has no rule for vectors, in-place products, or the CPU's attention and LSTM kernels.
"""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch

from sparsegrad_lab._internal.ops import facts
from sparsegrad_lab._internal.torch_private import DispatchMode, FunctionMode


class _Counter(DispatchMode):
    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # slow to import

        super().__init__()
        self.torch_rules = flop_registry
        self.flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # then `linear` and its like arrive in one piece
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        packet = op.overloadpacket
        if rule := facts(op).flops:
            self.flops += rule(args, result)
        elif packet in self.torch_rules:
            self.flops += self.torch_rules[packet](*args, **kwargs, out_val=result)
        return result


class _Unfused(FunctionMode):
    """Under any such mode, torch's transformer layers run as their products, and not as one op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


_counting: ContextVar[_Counter | None] = ContextVar("counting", default=None)


def add_flops(flops: int) -> None:
    """For kernels that run outside torch, where the counter cannot see them."""
    if (counter := _counting.get()) is not None:
        counter.flops += flops


def start_counting(stack: ExitStack) -> _Counter:
    """Its `flops` go up until `stack` ends it."""
    counter = _Counter()
    stack.callback(_counting.set, _counting.get())
    _counting.set(counter)
    stack.enter_context(_Unfused())
    stack.enter_context(counter)
    return counter


def count_flops(step: Callable[[], object]) -> int:
    """Run `step` once and count."""
    with ExitStack() as stack:
        counter = start_counting(stack)
        step()
    return counter.flops
