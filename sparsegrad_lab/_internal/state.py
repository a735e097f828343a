"""Context managers for running a user's model and leaving no trace."""

import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.objects import Objects
from sparsegrad_lab._internal.torch_private import (
    BUFFERS,
    PARAMETERS,
    default_generators,
    gradient_hooks,
    without_dispatch_modes,
    without_function_modes,
)
from sparsegrad_lab.batches import each_tensor, forward

RandomState = dict[torch.Generator, bytearray]
Value = TypeVar("Value")


@contextmanager
def replaced(table: MutableMapping[Any, Any], key: object, value: object) -> Iterator[None]:
    """Sets `table[key]` for a while. With `vars(module)`, this alters an attribute of a module."""
    before = {key: table[key]} if key in table else {}
    try:
        table[key] = value
        yield
    finally:
        table.update(before) if before else table.pop(key, None)


def random_state(*generators: torch.Generator) -> RandomState:
    """Of these generators, or else of every device's own."""
    with without_function_modes(), without_dispatch_modes():
        return {g: bytearray(g.get_state().numpy()) for g in generators or default_generators()}


def set_random_state(states: RandomState) -> None:
    with without_function_modes(), without_dispatch_modes():
        for generator, state in states.items():
            generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


@contextmanager
def private_rng(seed: int | None = None) -> Iterator[None]:
    """Random draws inside start from `seed`, if given, and leave the caller's stream alone."""
    with ExitStack() as stack:
        stack.callback(set_random_state, random_state())
        if seed is not None:
            for generator in default_generators():
                generator.manual_seed(seed)
        yield


@contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Set training or evaluation mode, then give each submodule its own mode back."""
    with ExitStack() as stack:
        for module in reversed([*model.modules()]):  # so that parents go back first
            stack.callback(_return_to_mode, module, module.training)
        model.train(training)
        yield


def _return_to_mode(module: nn.Module, training: bool) -> None:
    """Through `train`, which may do more than set the flag: loralib's rewrites the weights."""
    if module.training != training:
        module.train(training)
        module.training = training


def _is_state(value: Any) -> bool:
    return isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.requires_grad)


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Let the model update copies of its buffers (batch norm's statistics, say)."""
    copies: dict[Tensor, Tensor] = {}  # a buffer that two modules share stays one
    with ExitStack() as stack:
        for module in model.modules():
            for table in (getattr(module, BUFFERS), vars(module)):  # some are not registered
                for name, buffer in [*table.items()]:
                    if _is_state(buffer):
                        if buffer not in copies:
                            copies[buffer] = buffer.clone()
                        stack.enter_context(replaced(table, name, copies[buffer]))
        yield


def as_it_is_now(model: nn.Module) -> Objects:
    objects = Objects()
    for module in model.modules():
        objects.note_module(module)
    return objects


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Whatever running the model does to its buffers, modes and attributes is forgotten."""
    with ExitStack() as stack:
        stack.callback(as_it_is_now(model).put_back)
        stack.enter_context(scratch_buffers(model))
        yield


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """The model runs without gradients, and changes neither itself nor the random state."""
    with untouched(model), private_rng(), torch.no_grad():
        yield


@contextmanager
def gradients_set_aside(leaves: Iterable[Tensor]) -> Iterator[None]:
    """A backward pass inside changes no `.grad` for good, and runs no hook that waits for one."""
    with ExitStack() as stack:
        for leaf in leaves:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad, hooks = None, gradient_hooks(leaf)[1]
            for key in [*hooks]:
                stack.enter_context(replaced(hooks, key, lambda _: None))
        yield


def give_shapes(model: nn.Module, inputs: Any) -> None:
    """Lazy layers make their weights in their first call, and that must not be forgotten."""
    own = (getattr(m, kind).values() for m in model.modules() for kind in (PARAMETERS, BUFFERS))
    if any(nn.parameter.is_lazy(tensor) for tensors in own for tensor in tensors):
        with mode(model, training=False), torch.no_grad():
            forward(model, each_tensor(Tensor.clone, inputs))


class WeakIdDict(Generic[Value]):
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
