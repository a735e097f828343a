"""Running a schedule on real tensors.

Forward is the schedule's first sweep. It builds the ordinary autograd graph, but a stage that is
not recorded saves empty placeholders in place of tensors. When the gradient reaches such a stage,
the schedule is played on up to its backward move, and the replay fills the placeholders. Since
the graph is the real one, `autograd.grad`, hooks and `retain_graph` work as usual.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._torch_private import graph_is_retained, version
from sparsegrad_lab.checkpointing.replay import ReplayMismatch, Snapshot, unchanged, writable
from sparsegrad_lab.checkpointing.schedule import Schedule


class _Placeholder:
    """Autograd deletes it after the backward step that reads it, and its tensor goes with it."""

    saved: Any = None  # a tensor and its version, once a replay has supplied it

    def __init__(self, run: "Run", stage: int) -> None:
        self.run, self.stage = run, stage

    def fetch(self) -> Tensor:
        if self.saved is None:
            self.run.play_until(self.stage)
        return unchanged(*self.saved)


class Run:
    """One forward pass and its backward. It lives as long as a placeholder does."""

    def __init__(self, stages: Sequence[Callable[[Tensor], Tensor]], schedule: Schedule) -> None:
        self.stages, self.actions = stages, schedule.actions
        self.snapshots: dict[int, Snapshot] = {}
        self.placeholders: dict[int, list[weakref.ref[_Placeholder]]] = {}
        self.needs_grad: list[bool] = []
        self.stored: dict[int, tuple[Tensor, int]] = {}  # each with its version
        self.roots: dict[int, tuple[Tensor, int]] = {}  # those that no replay can make again
        self.position, self.overwrites_input = 0, False

    def forward(self, x: Tensor) -> Tensor:
        self.autocasts = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in {x.device.type, "cpu"}
        ]
        self.stored[0] = x.detach(), version(x)
        while (action := self.actions[self.position]).kind != "backward":
            kind, i = action
            self.position += 1
            if kind == "store":
                self.stored[i] = x.detach(), version(x)
            elif kind == "free":
                del self.stored[i]
            else:
                self.needs_grad.append(x.requires_grad)
                x = self.stages[i](x) if kind == "record" else self._forget(i, x)
        self.roots = {i: kept for i, kept in self.stored.items() if i - 1 not in self.snapshots}
        return x

    def _forget(self, i: int, x: Tensor) -> Tensor:
        def pack(tensor: Tensor) -> _Placeholder:
            placeholder = _Placeholder(run(), i)  # type: ignore[arg-type]
            slots.append(weakref.ref(placeholder))
            return placeholder

        def arrive(grad: Tensor) -> None:
            if (alive := run()) is not None:
                alive.play_until(i)

        run, snapshot = weakref.ref(self), self.snapshots.setdefault(i, Snapshot())
        slots = self.placeholders.setdefault(i, [])
        with saved_tensors_hooks(pack, _Placeholder.fetch), snapshot.watching(self.stages[i]):
            y = self.stages[i](x)
        snapshot.versions.pop(x, None)  # replays are given an x of their own
        if (old := snapshot.old_values.pop(x, None)) is not None:
            if i:
                raise RuntimeError(f"stage {i} overwrote its input, which it did not when planned")
            self.stored[0], self.overwrites_input = (old, version(old)), True
        if y.requires_grad:
            y.register_hook(arrive)
        return y

    def play_until(self, stage: int) -> None:
        """Play the moves that come before `stage`'s backward."""
        if ("backward", stage) not in self.actions[self.position :]:
            self.position, self.stored = 0, dict(self.roots)  # a second backward pass
        in_hand: Any = None
        while (action := self.actions[self.position]) != ("backward", stage):
            kind, i = action
            if kind == "store" and in_hand is not None:
                self.stored[i] = in_hand, version(in_hand)
            elif kind == "free":
                self.stored.pop(i, None)
                if not graph_is_retained():
                    self.roots.pop(i, None)
            elif kind == "backward":
                in_hand = None
                for reference in self.placeholders.get(i, ()):  # alive under retain_graph
                    if (placeholder := reference()) is not None:
                        placeholder.saved = None
            elif kind != "store":
                in_hand = unchanged(*self.stored[i]) if i in self.stored else in_hand
                # A stage that was recorded in the first sweep has kept its own tensors.
                replayed = i in self.snapshots and in_hand is not None
                in_hand = self._replay(i, in_hand, fill=kind == "record") if replayed else None
            self.position += 1

    def _replay(self, i: int, x: Tensor, fill: bool) -> Tensor:
        slots = iter(self.placeholders[i])

        def pack(tensor: Tensor) -> None:
            if (reference := next(slots, None)) is None:
                raise ReplayMismatch(f"Stage {i} saved more tensors in its replay.")
            if fill and (placeholder := reference()) is not None:
                placeholder.saved = tensor.detach(), version(tensor)

        needs = self.needs_grad[i]
        x = (
            writable(x, needs)
            if i == 0 and self.overwrites_input
            else x.detach().requires_grad_(needs)
        )
        with ExitStack() as stack, torch.enable_grad():
            for device, dtype, enabled in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            with (
                saved_tensors_hooks(pack, lambda _: torch.empty(0)),
                self.snapshots[i].replaying(),
            ):
                y = self.stages[i](x)
        if next(slots, None) is not None:
            raise ReplayMismatch(f"Stage {i} saved fewer tensors in its replay.")
        return y.detach()
