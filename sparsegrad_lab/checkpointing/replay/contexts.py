"""The `with` blocks around a first run, which have mostly ended by the time it is replayed."""

import threading
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import sdpa_kernel

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.layers import autocast_dtype, autocast_to
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.torch_private import FunctionMode

DEVICES = "cpu", "cuda", "mps", "xpu"
_TABLES = *private.AROUND_MODULES, private.WITH_KEYWORDS
_FUSED = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention


class Surroundings:
    def __init__(self) -> None:
        self.autocasts = _autocasts()
        self.attention = private.attention_kernels()
        self.modes = [m for m in private.function_modes() if not private.is_ours(m)]
        self.hooks = _global_hooks()
        self.dual, self.watched = private.in_dual_level(), private.ops_are_watched()

    def restore(self, stack: ExitStack) -> None:
        contexts: list[AbstractContextManager[Any]] = [torch.enable_grad()]
        for device, then, now in zip(DEVICES, self.autocasts, _autocasts(), strict=True):
            if then or now:
                stack.enter_context(autocast_to(device, then))
        if self.attention != private.attention_kernels():
            contexts.append(sdpa_kernel(self.attention))
        if self.dual and not private.in_dual_level():
            contexts.append(forward_ad.dual_level())
        for context in contexts:
            stack.enter_context(_inside(context))
        for table, old, new in zip(_TABLES, self.hooks, _global_hooks(), strict=True):
            for key in sorted(old.keys() - new.keys()):
                stack.enter_context(replaced(table, key, old[key]))
            for key in new.keys() - old.keys():
                stack.enter_context(replaced(table, key, lambda *_: None))
        for mode in self.modes:
            if mode not in private.function_modes():
                stack.enter_context(mode)
        if self.watched and not private.ops_are_watched():
            stack.enter_context(_Onlooker())


def _global_hooks() -> list[dict[int, Any]]:
    return [{k: hook for k, hook in [*t.items()] if not private.is_ours(hook)} for t in _TABLES]


def _autocasts() -> list[torch.dtype | None]:
    return [*map(autocast_dtype, DEVICES)]


@contextmanager
def _inside(context: AbstractContextManager[Any]) -> Any:
    with context:
        yield


class _Onlooker(private.DispatchMode):
    """Torch splits some ops up differently under any watcher, and then saves other tensors."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


class Interceptor(FunctionMode):
    """A mode of ours that a first run or a replay is under."""


def takes_a_fast_path(module: nn.Module) -> bool:
    """It may run as one fused op, with other results for padding. Any function mode stops that."""
    return (
        isinstance(module, _FUSED)
        and not module.training
        and not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
    )


def around_modules(stack: ExitStack, enter: Any = None, leave: Any = None) -> None:
    """Call those for each module of this thread, and take our modes off around a fast path."""
    thread, aside = threading.get_ident(), list[tuple[nn.Module, Any]]()

    def before(module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == thread:
            if enter is not None:
                enter(module, inputs)
            for mode in private.function_modes()[::-1] if takes_a_fast_path(module) else ():
                if not isinstance(mode, Interceptor):
                    break
                aside.append((module, mode))
                mode.__exit__(None, None, None)

    def after(module: nn.Module | None, *_: Any) -> None:
        if threading.get_ident() == thread:
            while aside and module in (None, aside[-1][0]):
                aside.pop()[1].__enter__()
            if leave is not None:
                leave(module)

    stack.callback(after, None)
    for table, hook in zip(private.AROUND_MODULES, (before, after), strict=True):
        stack.enter_context(replaced(table, id(aside), hook))


class Redirect(Interceptor):
    """Hands every torch function a copy in place of a tensor that the replay would write to."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, Tensor] = {}  # by the original's id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*self.swap(args), **self.swap(kwargs or {}))
        # `count += 1` must leave the name with the original.
        return args[0] if args and result is self.copies.get(id(args[0]), self) else result

    def swap(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        if type(value) is dict:
            return {key: self.swap(item) for key, item in value.items()}
        return self.copies.get(id(value), value)
