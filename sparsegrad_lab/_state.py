"""Context managers for running a user's model and leaving no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._objects import Objects
from sparsegrad_lab._torch_private import (
    BUFFERS,
    PARAMETERS,
    default_generators,
    gradient_hooks,
    undispatched,
    unseen,
)
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.batches import each_tensor, forward

RandomState = dict[torch.Generator, bytearray]


def random_state(*generators: torch.Generator) -> RandomState:
    """Of these generators, or else of every device's own."""
    with unseen(), undispatched():
        return {g: bytearray(g.get_state().numpy()) for g in generators or default_generators()}


def set_random_state(states: RandomState) -> None:
    with unseen(), undispatched():
        for generator, state in states.items():
            generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


@contextmanager
def private_rng(seed: int | None = None) -> Iterator[None]:
    """Random draws inside start from `seed`, if given, and leave the caller's stream alone."""
    with Undo() as undo, undo:
        undo.add(set_random_state, random_state())
        if seed is not None:
            for generator in default_generators():
                generator.manual_seed(seed)
        yield


@contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Set training or evaluation mode, then give each submodule its own mode back."""
    with Undo() as undo, undo:
        for module in reversed([*model.modules()]):  # so that parents go back first
            undo.add(_return_to_mode, module, module.training)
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
    with Undo() as undo, undo:
        for module in model.modules():
            for table in (getattr(module, BUFFERS), vars(module)):  # some are not registered
                for name, buffer in [*table.items()]:
                    if _is_state(buffer):
                        if buffer not in copies:
                            copies[buffer] = buffer.clone()
                        undo.put(table, name, copies[buffer])
        yield


def as_it_is_now(model: nn.Module) -> Objects:
    objects = Objects()
    for module in model.modules():
        objects.note_module(module)
    return objects


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Whatever running the model does to its buffers, modes and attributes is forgotten."""
    with Undo() as undo, undo:
        undo.add(as_it_is_now(model).put_back)
        undo.enter(scratch_buffers(model))
        yield


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """The model runs without gradients, and changes neither itself nor the random state."""
    with untouched(model), private_rng(), torch.no_grad():
        yield


def set_gradients_aside(undo: Undo, leaves: Iterable[Tensor]) -> None:
    """A backward pass then adds to no `.grad`, and sets off no optimizer that waits for one."""
    for leaf in leaves:
        undo.add(setattr, leaf, "grad", leaf.grad)
        leaf.grad, hooks = None, gradient_hooks(leaf)[1]
        for key in [*hooks]:
            undo.put(hooks, key, lambda _: None)


def give_shapes(model: nn.Module, inputs: Any) -> None:
    """Lazy layers make their weights in their first call, and that must not be forgotten."""
    own = (getattr(m, kind).values() for m in model.modules() for kind in (PARAMETERS, BUFFERS))
    if any(nn.parameter.is_lazy(tensor) for tensors in own for tensor in tensors):
        with mode(model, training=False), torch.no_grad():
            forward(model, each_tensor(Tensor.clone, inputs))
