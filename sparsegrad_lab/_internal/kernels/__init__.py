"""What the CPU kernels of `sparse` and `blocksparse` have in common.

This module says whether a kernel may run, and does not load Numba. Then read `runtime`, which
compiles a kernel and runs it on threads, and `simd`, which gives it vector instructions.
"""

import ctypes
from collections.abc import Container, Sequence
from functools import cache
from importlib import import_module
from threading import Thread
from types import ModuleType

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.torch_private import library_path, transform_is_active

MOST_ENTRIES = 2**31 - 1  # in a tensor, since the kernels keep indices as int32
_PLAIN = Tensor, nn.Parameter

try:  # the address of the function that hands work to torch's threads, or 0 if there is none
    OPENMP = ctypes.cast(ctypes.CDLL(library_path()).GOMP_parallel, ctypes.c_void_p).value or 0
except (OSError, AttributeError):
    OPENMP = 0


@cache
def load(name: str) -> ModuleType:
    """Imports a module of kernels on first use. Numba takes a second to load, and more to compile.

    Another thread does it, since Ctrl+C only reaches the main one. The compiler would swallow the
    interrupt, and Numba would stay broken if its import were cut short.
    """
    thread = Thread(target=import_module, args=[name], daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # on Windows, Ctrl+C cannot end a wait
    return import_module(name)


class LazyModule:
    """Stands for a module of kernels, which is loaded when one of its names is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> object:
        return getattr(load(self._name), name)


def max_threads() -> int:
    """Returns the number of threads that a kernel can use."""
    return torch.get_num_threads() if OPENMP else 1


def can_take(*tensors: Tensor | None, dtypes: Container[torch.dtype] = (torch.float32,)) -> bool:
    """Returns whether a kernel may work on these tensors now.

    A kernel reads plain memory. Neither autograd nor torch's compiler can see into it.
    """
    if torch.is_grad_enabled():  # in backward, that means create_graph=True
        return False
    for t in tensors:
        if t is not None and not (
            type(t) in _PLAIN
            and (t.is_cpu and t.dtype in dtypes and t.layout is torch.strided)
            and 0 < t.numel() <= MOST_ENTRIES
        ):
            return False
    return not (torch.compiler.is_compiling() or transform_is_active())


def check_shapes(**pairs: tuple[Sequence[int], Sequence[int]]) -> None:
    """Raises unless each `name=(its shape, the right shape)` agrees.

    Autograd does not notice a `.data =` or a load between forward and backward, and a kernel would
    then read outside the tensor.
    """
    for name, (shape, right) in pairs.items():
        if tuple(shape) != tuple(right):
            raise RuntimeError(
                f"{name} must have shape {tuple(right)}, got {tuple(shape)}. Was it replaced "
                "between forward and backward?"
            )
