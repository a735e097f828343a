"""The `with` blocks around a forward pass, which have mostly ended by the time of its replay.

Autocast, the choice of an attention kernel, a global hook or a user's function mode all change
what a function computes. `Contexts` notes which of them are in force, and enters them again.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.backends import cuda

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.layers import autocast_dtype, autocast_to
from sparsegrad_lab._internal.ops import Args, Kwargs
from sparsegrad_lab._internal.state import replaced

DEVICES = "cpu", "cuda", "mps", "xpu"

# Each setting's getter, and its setter.
SETTINGS: dict[Callable[[], object], Callable[[Any], object]] = {
    torch.is_grad_enabled: torch.set_grad_enabled,
    torch.get_num_threads: torch.set_num_threads,  # with another number, sums round differently
    # These are what `sdpa_kernel` sets. Despite the module's name, they hold on a CPU too.
    cuda.flash_sdp_enabled: cuda.enable_flash_sdp,
    cuda.mem_efficient_sdp_enabled: cuda.enable_mem_efficient_sdp,
    cuda.math_sdp_enabled: cuda.enable_math_sdp,
    cuda.cudnn_sdp_enabled: cuda.enable_cudnn_sdp,
}


class Contexts:
    """The contexts that are in force when it is made, apart from this library's own."""

    def __init__(self) -> None:
        self.settings = {get: get() for get in SETTINGS}
        self.autocast = {device: autocast_dtype(device) for device in DEVICES}
        self.hooks = _users_global_hooks()
        self.function_modes = [mode for mode in private.function_modes() if not _is_ours(mode)]
        self.had_a_dispatch_mode = bool(private.dispatch_modes())
        self.had_a_dual_level = private.in_dual_level()  # of forward-mode differentiation

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the same contexts are in force again."""
        with ExitStack() as stack:
            for get, value in self.settings.items():
                if (present := get()) != value:
                    stack.callback(SETTINGS[get], present)
                    SETTINGS[get](value)
            for device, dtype in self.autocast.items():
                if dtype or autocast_dtype(device):
                    stack.enter_context(autocast_to(device, dtype))
            hooks = zip(private.GLOBAL_HOOKS, self.hooks, _users_global_hooks(), strict=True)
            for table, then, now in hooks:
                for key in sorted(then.keys() ^ now.keys()):  # a hook added since does nothing
                    stack.enter_context(replaced(table, key, then.get(key, lambda *_: None)))
            for mode in self.function_modes:
                if mode not in private.function_modes():
                    stack.enter_context(mode)
            if self.had_a_dispatch_mode and not private.dispatch_modes():
                stack.enter_context(_PassThrough())
            if self.had_a_dual_level and not private.in_dual_level():
                stack.enter_context(forward_ad.dual_level())
            yield


def _is_ours(hook_or_mode: object) -> bool:
    return str(getattr(hook_or_mode, "__module__", "")).startswith("sparsegrad_lab.")


def _users_global_hooks() -> list[dict[int, object]]:
    return [
        {key: hook for key, hook in [*table.items()] if not _is_ours(hook)}
        for table in private.GLOBAL_HOOKS
    ]


class _PassThrough(private.DispatchMode):
    """Changes nothing itself. But under any dispatch mode, some ops save other tensors."""

    def __torch_dispatch__(
        self, op: private.OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return op(*args, **(kwargs or {}))
