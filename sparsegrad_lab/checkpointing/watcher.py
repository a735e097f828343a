"""Watching a first run call by call, to fill its `Snapshot`.

We watch calls from Python, such as `F.linear`, and go by their names to tell what they write to.
Watching the primitive ops inside them would be surer, but that alone adds 15% to a small step.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from sparsegrad_lab import _torch_private as private
from sparsegrad_lab._ops import read_by_call, written_by_call
from sparsegrad_lab._state import random_state, set_random_state
from sparsegrad_lab._torch_private import tensors_in, unseen
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.checkpointing.snapshot import Snapshot
from sparsegrad_lab.checkpointing.surroundings import Interceptor, around_modules, takes_a_fast_path


def watch(undo: Undo, snapshot: Snapshot, function: Callable[..., Any], *call: Any) -> "Watcher":
    """Until `undo` ends it. `call` is the function's args and kwargs, if a replay needs them."""
    snapshot.begin(undo, function, *call)
    watcher = Watcher(snapshot)
    undo.add(setattr, watcher, "is_on", False)
    undo.push(watcher)
    around_modules(undo, watcher.enter, watcher.leave)
    return watcher


class Watcher(Interceptor):
    """Sees each call of a module or of a torch function in the first run."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.is_on = True
        self.made: dict[int, tuple[weakref.ref[Tensor], str]] = {}  # each with its maker's name
        self.modules: list[nn.Module] = []  # those being called, outermost first
        self.scripted: list[nn.Module] = []
        self.names: set[str] = set()  # of all the functions called, and as ".data" of attributes
        self.op: str | None = None  # the one being called, and its tensors
        self.operands: list[Tensor] = []

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if not self.is_on:
            return
        self.modules.append(module)
        with unseen():
            self.snapshot.objects.note_module(module)
        if takes_a_fast_path(module):  # with no watching
            self._see([*tensors_in(inputs), *module.parameters()])
        elif isinstance(module, torch.jit.ScriptModule):  # its calls cannot be seen
            self.scripted.append(module)
            self._before_writing(tensors_in(inputs))
        elif isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            self._skip_initialisation(module)

    def leave(self, module: nn.Module) -> None:
        if self.is_on and module in self.modules:
            while self.modules.pop() is not module:
                pass

    def _skip_initialisation(self, module: Any) -> None:
        """A replay finds the weights made, and only has to pass over their random numbers."""
        initialise, objects = module.initialize_parameters, self.snapshot.objects

        def once(*args: Any, **kwargs: Any) -> None:
            vars(module).pop("initialize_parameters", None)
            with unseen(), private.undispatched():
                initialise(*args, **kwargs)
                state = random_state()
                with Undo() as undo, undo:
                    undo.put(*private.lazy_hook(module, lambda: set_random_state(state)))
                    objects.note_again(module)

        module.initialize_parameters = once

    def knows(self, memory: Tensor) -> bool:
        """Was it handed to this call, there before the run, or computed for a custom Function?"""
        given = (private.view_base(operand) for operand in self.operands)
        if any(memory is base for base in given) or self.snapshot.find(memory) is not None:
            return True
        return self.op is None and self._is_made(memory) and "empty" not in self.made[id(memory)][1]

    def _is_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self.made and self.made[id(tensor)][0]() is tensor

    def _see(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not self._is_made(tensor):
                with unseen():
                    if not nn.parameter.is_lazy(tensor):
                        self.snapshot.see(tensor).read = True

    def _before_writing(self, targets: list[Tensor]) -> None:
        self._see(targets)
        with unseen():
            for target in targets:
                self.snapshot.preserve(target)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        given, name = (*args, *kwargs.values()), getattr(func, "__name__", "a function")
        operands = tensors_in(given)
        if targets := written_by_call(func, name, args, kwargs):
            self._before_writing(targets)
        elif name in ("requires_grad_", "__set__"):
            self._see(operands)
        for value in given:
            if type(value) is torch.Generator and value not in self.snapshot.random:
                self.snapshot.random = random_state(value) | self.snapshot.random
        self.names.add(f".{func.__self__.__name__}" if name in ("__get__", "__set__") else name)
        self.op, self.operands = name, operands
        try:
            result = func(*args, **kwargs)
        finally:
            self.op, self.operands = None, []
        if (results := tensors_in([result])) or targets:  # and not just its shape, say
            self._see(read_by_call(name, operands))
            for tensor in results:
                if not self._is_made(tensor) and self.snapshot.find(tensor) is None:
                    self.made[id(tensor)] = weakref.ref(tensor), name
        elif name.startswith("register_") and operands and not self._is_made(operands[0]):
            for hooks in private.gradient_hooks(operands[0]):  # to which a replay must not add
                self.snapshot.objects.note_callable(hooks)
        return result
