"""Counting the floating-point operations (FLOPs) of products. A multiply and an add count as two.

Elementwise work, norms and sorting are not counted, as is the custom. The count is of what ran:
a dense product on a masked gradient multiplies its zeros, and pays for them.

A dispatch mode sees each op and looks up its formula. Our table in `_internal.ops` has those of
the CPU's products, attention and LSTM kernels. Any other is from `torch.utils.flop_counter`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sparsegrad_lab._internal.ops import facts
from sparsegrad_lab._internal.torch_private import DispatchMode, FunctionMode, dispatch_modes

_IN_TORCH_S_TABLE = re.compile("conv|attention|mm")


class FlopCounter(DispatchMode):
    """A dispatch mode that adds the FLOPs of each op to `flops`."""

    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # then `linear` and its like arrive in one piece
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        if formula := facts(op).flops:
            self.flops += formula(args, result)
        elif _IN_TORCH_S_TABLE.search(op.__name__) or op.namespace != "aten":
            from torch.utils.flop_counter import flop_registry  # which may load 70 MiB of Triton

            if torch_formula := flop_registry.get(op.overloadpacket):
                self.flops += torch_formula(*args, **kwargs, out_val=result)
        return result


class _Unfused(FunctionMode):
    """Does nothing. But under any function mode, torch's transformer layers are not fused."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextmanager
def counting_flops() -> Iterator[FlopCounter]:
    """Yields a counter whose `flops` go up with the work that is done inside the context."""
    with _Unfused(), FlopCounter() as counter:
        yield counter


def count_flops(step: Callable[[], object]) -> int:
    """Runs `step` once, and returns its FLOPs."""
    with counting_flops() as counter:
        step()
    return counter.flops


def add_flops(flops: int) -> None:
    """Counts the work of a kernel that runs outside torch, where no dispatch mode can see it."""
    for mode in dispatch_modes():
        if isinstance(mode, FlopCounter):
            mode.flops += flops
