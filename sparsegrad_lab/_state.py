"""Context managers for running a user's model and leaving no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from sparsegrad_lab._torch_private import BUFFERS, PARAMETERS


@contextmanager
def private_rng(seed: int | None = None) -> Iterator[None]:
    """Random draws inside start from `seed`, if given, and leave the caller's stream alone."""
    # Asking an idle GPU for its random state would start CUDA on it.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
        yield


@contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Set training or evaluation mode, then give each submodule its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Let the model update copies of its buffers (batch norm's statistics, say)."""
    originals = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in getattr(module, BUFFERS).items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]
    try:
        for module, name, buffer in originals:
            setattr(module, name, buffer.clone())
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Which objects the module's attributes, parameters and buffers are now. Nothing is copied."""
    attributes = vars(module).copy()
    for name, value in attributes.items():
        # A result kept from the last step must not keep that step's graph alive.
        if type(value) is torch.Tensor and value.grad_fn is not None:
            attributes[name] = value.detach().requires_grad_()
    return attributes | {name: dict(attributes[name]) for name in (PARAMETERS, BUFFERS)}


@contextmanager
def attributes_replaced(snapshots: dict[nn.Module, dict[str, Any]]) -> Iterator[None]:
    """Inside, modules have the attributes of an earlier moment. What they assign is forgotten."""
    current = {module: vars(module) for module in snapshots}
    try:
        for module, attributes in snapshots.items():
            tensors = {name: dict(attributes[name]) for name in (PARAMETERS, BUFFERS)}
            object.__setattr__(module, "__dict__", attributes | tensors)
        yield
    finally:
        for module, attributes in current.items():
            object.__setattr__(module, "__dict__", attributes)


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Whatever running the model does to its buffers, modes and attributes is forgotten."""
    attributes = {module: attributes_of(module) for module in model.modules()}
    with attributes_replaced(attributes), scratch_buffers(model):
        yield
