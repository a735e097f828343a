"""Context managers for running a user's model and leaving no trace.

Each puts things back in a `finally`, so that an error or Ctrl+C leaves the model usable.
"""

import random
import signal
import threading
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.objects import ObjectSnapshot
from sparsegrad_lab._internal.torch_private import (
    BUFFERS,
    default_generators,
    gradient_hooks,
    without_dispatch_modes,
    without_function_modes,
)
from sparsegrad_lab.batches import each_tensor, forward

RandomState = dict[torch.Generator, bytearray]
Key = TypeVar("Key")
Value = TypeVar("Value")


@contextmanager
def replaced(table: MutableMapping[Key, Value], key: Key, value: Value) -> Iterator[None]:
    """Sets `table[key]` for a while. With `vars(module)`, this alters an attribute of a module."""
    before = [table[key]] if key in table else []
    try:
        table[key] = value
        yield
    finally:
        if before:
            table[key] = before[0]
        else:
            table.pop(key, None)


def random_state(*generators: torch.Generator) -> RandomState:
    """Returns the states of these generators, or else of every device's default generator.

    They are kept as bytes, because tensors would count towards the memory of a step.
    """
    with without_function_modes(), without_dispatch_modes():
        return {g: bytearray(g.get_state().numpy()) for g in generators or default_generators()}


def set_random_state(states: RandomState) -> None:
    with without_function_modes(), without_dispatch_modes():
        for generator, state in states.items():
            generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


@contextmanager
def private_rng(seed: int | None = None) -> Iterator[None]:
    """Random draws inside start from `seed`, if given, and leave the caller's stream alone."""
    before = random_state()
    try:
        if seed is not None:
            for generator in before:
                generator.manual_seed(seed)
        yield
    finally:
        set_random_state(before)


@contextmanager
def other_rngs_kept() -> Iterator[None]:
    """Random draws inside leave Python's and NumPy's streams alone."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def train_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Sets training or evaluation mode, and afterwards gives each submodule its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    try:
        model.train(training)
        yield
    finally:
        for module, was_training in before:
            if module.training != was_training:
                module.train(was_training)  # which may do more than set the flag, as in loralib
                module.training = was_training


def _is_buffer(value: object) -> bool:
    return isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.requires_grad)


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Inside, the model updates copies of its buffers, such as batch norm's statistics."""
    copies: dict[Tensor, Tensor] = {}  # a buffer that two modules share stays one tensor
    with ExitStack() as stack:
        for module in model.modules():
            for table in (getattr(module, BUFFERS), vars(module)):  # some are not registered
                for name, buffer in [*table.items()]:
                    if _is_buffer(buffer):
                        if buffer not in copies:
                            copies[buffer] = buffer.clone()
                        stack.enter_context(replaced(table, name, copies[buffer]))
        yield


def snapshot_of(model: nn.Module) -> ObjectSnapshot:
    """Returns a snapshot of the attributes of all the model's modules."""
    snapshot = ObjectSnapshot()
    for module in model.modules():
        snapshot.record_module(module)
    return snapshot


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Whatever running the model inside does to its buffers, modes and attributes is undone."""
    before = snapshot_of(model)
    try:
        with scratch_buffers(model):
            yield
    finally:
        before.restore()


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """Inside, the model runs without gradients, and changes neither itself nor the random state."""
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


SIGNALS = signal.valid_signals()  # which takes as long as a small model's step


def handled_signals() -> list[int]:
    """Returns the signals that have a handler in Python, such as that of Ctrl+C."""
    return [number for number in SIGNALS if callable(signal.getsignal(number))]


@contextmanager
def signals_delayed(signals: Iterable[int]) -> Iterator[None]:
    """Delays the handling of these signals until the context has ended."""
    arrived: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # No other handles signals.
    try:
        with ExitStack() as handlers:
            for number in signals if is_main else ():
                handlers.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, lambda number, _: arrived.append(number))
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def initialize_lazy_layers(model: nn.Module, inputs: object) -> None:
    """Runs the model once if it has lazy layers, since a dry run would undo their new weights."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        with train_mode(model, training=False), torch.no_grad():
            forward(model, each_tensor(Tensor.clone, inputs))


class WeakIdDict(Generic[Value]):
    """A dict that goes by identity, and forgets a key that dies. Call `clear` when done.

    WeakKeyDictionary forgets by a callback written in Python, and Python swallows an interrupt
    that lands in one.
    """

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Value, weakref.ref[object]]] = {}

    def __setitem__(self, key: object, value: Value) -> None:
        self.entries[id(key)] = value, weakref.ref(key, partial(self.entries.pop, id(key)))

    def get(self, key: object) -> Value | None:
        return self.entries.get(id(key), (None,))[0]

    def pop(self, key: object) -> Value | None:
        return self.entries.pop(id(key), (None,))[0]

    def clear(self) -> None:
        self.entries.clear()
