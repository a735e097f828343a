"""What a plan counted on, and warnings for a step that asks for more."""

import inspect
import threading
import warnings
from dataclasses import replace
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._layers import autocast_dtype
from sparsegrad_lab._torch_private import next_node_number, roots_of_backward
from sparsegrad_lab.checkpointing.losses import Needs, estimate
from sparsegrad_lab.checkpointing.schedule import Schedule
from sparsegrad_lab.checkpointing.stages import Profile


def _facts(model: nn.Module, x: Tensor) -> dict[str, tuple[Any, ...]]:
    tensors = {"the input": x, **{f"{name!r}": p for name, p in model.named_parameters()}}
    return {name: (tuple(t.shape), t.dtype, t.requires_grad) for name, t in tensors.items()}


def _autocast(x: Tensor) -> Any:
    return autocast_dtype(x.device.type) or "off"


def _warn(message: str) -> None:
    """At the user's line, which lies under a varying number of torch's frames and ours."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe()))
    inner = takewhile(lambda name: name.startswith(("torch.", "sparsegrad_lab.")), names)
    warnings.warn(message, stacklevel=1 + len([*inner]))


def _size(size: float) -> str:
    return f"{size / 2**20:.2f} MiB"


class Assumptions(NamedTuple):
    """Only plain values, since it is pickled with the model."""

    tensors: dict[str, tuple[Any, ...]]  # shape, dtype, and whether it needs a gradient
    autocast: Any
    training: frozenset[int]
    loss_room: tuple[float, float]  # as in `Needs`

    @staticmethod
    def of(
        model: nn.Module, x: Tensor, measured: Profile, plan: Schedule, budget: int
    ) -> "Assumptions":
        chain, peak = measured.chain, measured.peak(plan)
        spare = max(budget - peak, 0)
        # With a loss that outweighs all else, the peak tells what is held beside it.
        beside = replace(measured, chain=replace(chain, loss_peak=peak)).peak(plan) - peak
        room = max(peak + spare - beside, measured.loss.peak), chain.loss_gradients + spare
        return Assumptions(_facts(model, x), _autocast(x), measured.training, room)

    @staticmethod
    def of_a_shape(model: nn.Module, shape: torch.Size, loss_room: float) -> "Assumptions":
        """For a model pickled by 0.1.0, which noted nothing else."""
        tensors = _facts(model, torch.empty(0)) | {"the input": (tuple(shape), None, True)}
        everything = frozenset(range(len([*model.modules()])))
        return Assumptions(tensors, None, everything, (loss_room, loss_room))

    def changes(self, model: nn.Module, x: Tensor) -> list[str]:
        """Those that may take more memory. A smaller batch or a frozen layer does not."""
        found = []
        for name, (shape, dtype, needs_grad) in _facts(model, x).items():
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
        if self.autocast not in (None, autocast := _autocast(x)):
            found.insert(0, f"autocast is {autocast} and not {self.autocast}")
        for i, (name, module) in enumerate(model.named_modules()):
            if module.training and i not in self.training:
                found.append(f"{name!r} is now in training mode")
        return found

    def check(self, model: nn.Module, x: Tensor) -> bool:
        if changes := self.changes(model, x):
            more = f" (and {len(changes) - 3} more)" if len(changes) > 3 else ""
            _warn(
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
            _warn(
                f"the loss needs about {_size(need)}{why}, and {_size(left)} were left for it, so "
                "the step may exceed its budget; pass loss_fn= to fit_budget"
            )
            return
