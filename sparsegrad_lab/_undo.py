"""Temporary changes that are put back even if the user presses stop.

A KeyboardInterrupt can land between any two instructions: after a change but before its `try`, or
halfway through a `finally`. So each change first leaves a step that undoes it, and that does no
harm if the change never came or is undone twice. Then the steps are run by two exits:

    with Undo() as undo, undo:

The outer exit finishes whatever the inner one could not.
"""

import contextlib
import weakref
from collections.abc import Callable, MutableMapping
from functools import partial
from traceback import walk_tb
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import torch

from sparsegrad_lab._torch_private import leave_mode, save_hooks

Value = TypeVar("Value")


def _close_abandoned(traceback: TracebackType | None) -> None:
    """A `contextmanager` that is interrupted on its way in or out would end only when collected.

    That is too late for torch's, which take a mode off for a moment and then put it back on.
    """
    for frame, _ in reversed([*walk_tb(traceback)]):
        if frame.f_globals is vars(contextlib) and hasattr(frame.f_locals.get("self"), "gen"):
            frame.f_locals["self"].gen.close()


class Undo:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            _close_abandoned(traceback)
        while self.steps:
            self.steps[-1]()
            self.steps.pop()

    def add(self, step: Callable[..., object], *args: Any) -> None:
        self.steps.append(partial(step, *args))

    def enter(self, context: Any) -> Any:
        """For a `contextmanager`, whose `finally` runs when its generator is closed."""
        self.add(context.gen.close)
        return context.__enter__()

    def put(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        if key in table:
            self.add(table.__setitem__, key, table[key])
        else:
            self.add(table.pop, key, None)
        table[key] = value

    def push(self, mode: Any) -> None:
        """A TorchFunctionMode or an `OpWatcher`."""
        self.add(leave_mode, mode)
        mode.__enter__()

    def autocast(self, device: str, dtype: torch.dtype | None) -> None:
        """As `torch.autocast` with no cache; None is off. Stopped half way, torch's own would
        never clear its cache again, and later steps would use stale weights.
        """
        self.add(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        self.add(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        self.add(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        torch.set_autocast_cache_enabled(False)
        torch.set_autocast_enabled(device, dtype is not None)
        torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))

    def hook_saves(self, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
        """As `torch.autograd.graph.saved_tensors_hooks` does."""
        push, pop = save_hooks(pack, unpack)
        self.add(pop)
        push()


class WhileAlive(Generic[Value]):
    """A dict that goes by identity, and forgets a key that dies. Call `clear` when done.

    WeakKeyDictionary forgets by a callback written in Python, and Python swallows an interrupt
    that lands in one.
    """

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Value, weakref.ref[Any]]] = {}

    def __setitem__(self, key: Any, value: Value) -> None:
        self.entries[id(key)] = value, weakref.ref(key, partial(self.entries.pop, id(key)))

    def get(self, key: Any) -> Value | None:
        return self.entries.get(id(key), (None,))[0]

    def pop(self, key: Any) -> Value | None:
        return self.entries.pop(id(key), (None,))[0]

    def clear(self) -> None:
        self.entries.clear()
