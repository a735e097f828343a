"""What a plan counted on, and warnings for a step that asks for more."""

import inspect
import threading
import warnings
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._layers import autocast_dtype
from sparsegrad_lab._torch_private import next_node_number, roots_of_backward
from sparsegrad_lab.batches import arguments, tensors
from sparsegrad_lab.checkpointing.floor import mib
from sparsegrad_lab.checkpointing.losses import Needs, estimate

THE_INPUT = "the input"


def by_name(forward: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments, under the same names whether they came by position or by keyword."""
    try:
        found = inspect.signature(forward).parameters.values() if args else ()
    except ValueError:  # a built-in function does not tell
        found = ()
    names = [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | kwargs


def _facts(model: nn.Module, inputs: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """A bare number, such as the Trainer's count of labels, takes no memory to speak of."""
    found = {}
    for name, value in inputs.items():
        label = THE_INPUT if name == "input" else f"{THE_INPUT} {name!r}"
        for i, x in enumerate(x for x in tensors(value) if x.dim()):
            found[label + f", tensor {i + 1}" * bool(i)] = x
    found |= {f"{name!r}": p for name, p in model.named_parameters()}
    return {name: (tuple(t.shape), t.dtype, t.requires_grad) for name, t in found.items()}


def _classes(model: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in model.named_modules() if name}


def _autocast(inputs: dict[str, Any]) -> Any:
    return next(filter(None, (autocast_dtype(x.device.type) for x in tensors(inputs))), "off")


def in_training(model: nn.Module) -> frozenset[int]:
    return frozenset(i for i, module in enumerate(model.modules()) if module.training)


def warn(message: str) -> None:
    """At the user's line, which lies under a varying number of torch's frames and ours."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe()))
    inner = takewhile(lambda name: name.startswith(("torch.", "sparsegrad_lab.")), names)
    warnings.warn(message, stacklevel=1 + len([*inner]))


class Assumptions(NamedTuple):
    """Only plain values, since it is pickled with the model."""

    tensors: dict[str, tuple[Any, ...]]  # shape, dtype, and whether it needs a gradient
    autocast: Any
    training: frozenset[int]
    loss_room: tuple[float, float]  # as in `Needs`
    classes: tuple[tuple[str, str], ...] = ()  # each module's name, and that of its class

    @staticmethod
    def of(model: nn.Module, example: Any, room: Needs, training: frozenset[int]) -> "Assumptions":
        inputs = by_name(model.forward, *arguments(example))
        facts, classes = _facts(model, inputs), tuple(_classes(model).items())
        return Assumptions(facts, _autocast(inputs), training, (room[0], room[1]), classes)

    @staticmethod
    def of_a_shape(model: nn.Module, shape: torch.Size, loss_room: float) -> "Assumptions":
        """For a model pickled by 0.1.0, which noted nothing else."""
        known = _facts(model, {}) | {THE_INPUT: (tuple(shape), None, True)}
        everything = frozenset(range(len([*model.modules()])))
        return Assumptions(known, None, everything, (loss_room, loss_room))

    def changes(self, model: nn.Module, inputs: dict[str, Any]) -> list[str]:
        """Those that may take more memory. A smaller batch or a frozen layer does not."""
        found = []
        for name, (shape, dtype, needs_grad) in _facts(model, inputs).items():
            if name not in self.tensors:
                found.append(f"{name} is new")
                continue
            planned_shape, planned_dtype, needed_grad = self.tensors[name]
            if len(shape) != len(planned_shape) or any(map(int.__gt__, shape, planned_shape)):
                found.append(f"{name} of shape {shape} is larger than the example, {planned_shape}")
            if dtype != (planned_dtype or dtype):
                found.append(f"the dtype of {name} is {dtype} and not {planned_dtype}")
            if needs_grad > needed_grad:
                found.append(f"{name} now needs a gradient")
        if self.autocast not in (None, autocast := _autocast(inputs)):
            found.insert(0, f"autocast is {autocast} and not {self.autocast}")
        now = _classes(model)
        for name, planned in self.classes:
            if now.get(name, planned) != planned:
                found.append(f"{name!r} is now a {now[name]} and not a {planned}")
        for i, (name, module) in enumerate(model.named_modules()):
            if module.training and i not in self.training:
                found.append(f"{name!r} is now in training mode")
        return found

    def check(self, model: nn.Module, inputs: dict[str, Any]) -> bool:
        if changes := self.changes(model, inputs):
            more = f" (and {len(changes) - 3} more)" if len(changes) > 3 else ""
            warn(
                f"{'; '.join(changes[:3])}{more}. So the step may exceed its budget: call "
                "fit_budget again, with the model and the largest input as they will be trained"
            )
        return not changes

    def watch_loss(self, output: Tensor) -> None:
        if output.grad_fn is not None:
            where = next_node_number(), threading.get_ident()
            output.grad_fn.register_prehook(partial(_check_loss, Needs(*self.loss_room), *where))


def _check_loss(room: Needs, first: int, thread: int, gradients: Any) -> None:
    needs = estimate(roots_of_backward(thread), first)
    for need, left, why in zip(needs, room, ("", " for weights' gradients"), strict=True):
        if need > left:
            warn(
                f"the loss needs about {mib(need)}{why}, and {mib(left)} were left for it, so "
                "the step may exceed its budget; pass loss_fn= to fit_budget"
            )
            return
