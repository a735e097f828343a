"""Opening what earlier releases pickled. No other module knows what their classes were.

A pickle names each class or function by its module, and looks that name up when it is loaded.
Importing this module puts every name that has moved back where old pickles will look for it.
"""

import sys
from collections import namedtuple
from dataclasses import fields
from types import ModuleType
from typing import Any

from torch import nn

from sparsegrad_lab._internal.torch_private import members
from sparsegrad_lab.checkpointing.budget import fitted, plans
from sparsegrad_lab.checkpointing.grid import GridMLP
from sparsegrad_lab.checkpointing.head.deferred import Head
from sparsegrad_lab.checkpointing.replay.checkpoint import checkpoint
from sparsegrad_lab.meters import Report, ledger, memory
from sparsegrad_lab.per_sample.gradients import Gradients
from sparsegrad_lab.sparse.observers import SeenMask

# Version 0.2.0 stored what a plan counted on. It is read and then dropped.
OldAssumptions = namedtuple("OldAssumptions", "sizes cast modes loss classes", defaults=[()])


class OldPlan:
    """A plan of 0.2.0 has a peak but no budget, so its peak becomes the budget."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = state.keys() & {each.name for each in fields(plans.Plan)}
        moves, peak = getattr(state.get("schedule"), "actions", ()), state["predicted_peak_bytes"]
        plan = plans.Plan(**{name: state[name] for name in kept}, moves=moves, budget=peak)
        vars(self).update(vars(plan), evictable=False, calls=plan.calls | {"": 1})
        self.__class__ = plans.Plan  # type: ignore[assignment]


class Scheduled(fitted.subclass(fitted.Fitted, nn.Sequential)):  # type: ignore[misc]
    """A chain from `fit_budget` in 0.1.0, which kept the parts of its plan as attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = "bounds", "schedule", "example_shape", "predicted_peak_bytes"
        parts = {name: state.pop(name) for name in names}
        state.pop("_counts_on_a_sum", None)
        nn.Module.__setstate__(self, state)
        (plan := OldPlan()).__setstate__(parts | {"names": tuple(members(self))})
        fitted.own(self).update(fitted.own(fitted.fitted(fitted.given(self), plan)))  # type: ignore[arg-type]


# The name in a pickle, and what stands for it today.
MOVED: dict[str, object] = {
    # From 0.1.0 on
    "checkpointing.budget.Scheduled": Scheduled,
    "checkpointing.checkpoint.checkpoint": checkpoint,
    "checkpointing.grid_mlp.GridMLP": GridMLP,
    "meters.report.Report": Report,
    "sparse.recording.Record": SeenMask,
    # From 0.2.0 on
    "checkpointing.assumptions.Assumptions": OldAssumptions,
    "checkpointing.fitted.fitted": fitted.fitted,
    "checkpointing.head.deferring.Head": Head,
    "checkpointing.plans.Block": plans.Block,
    "checkpointing.plans.BlockPlan": OldPlan,
    "checkpointing.plans.ChainPlan": OldPlan,
    "meters.live.Life": ledger.Life,
    "meters.live.LiveTensor": ledger.LiveTensor,
    "meters.live.LiveTensors": memory.LiveTensors,
    "per_sample.routes.Gradients": Gradients,
}

for old_name, current in MOVED.items():
    module, _, name = f"sparsegrad_lab.{old_name}".rpartition(".")
    setattr(sys.modules.setdefault(module, ModuleType(module)), name, current)
