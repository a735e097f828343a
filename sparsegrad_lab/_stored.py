"""Opening what earlier releases pickled. No other module knows what their classes were.

A pickle names each class or function by its module, and looks that name up when it is loaded.
Importing this module puts every name that has moved back where old pickles will look for it.
"""

import math
import sys
from types import ModuleType
from typing import Any

from torch import nn

from sparsegrad_lab._internal.torch_private import members
from sparsegrad_lab.checkpointing.budget import assumptions, chains, fitted, plans
from sparsegrad_lab.checkpointing.grid import GridMLP
from sparsegrad_lab.checkpointing.head.deferred import Head
from sparsegrad_lab.checkpointing.replay.checkpoint import checkpoint
from sparsegrad_lab.meters import Report, ledger, memory
from sparsegrad_lab.per_sample.gradients import Gradients
from sparsegrad_lab.sparse.observers import SeenMask


class Scheduled(fitted.fitted_class(nn.Sequential)):  # type: ignore[misc]
    """A chain from `fit_budget` in 0.1.0, which kept the parts of its plan as attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = "bounds", "schedule", "example_shape", "predicted_peak_bytes"
        fields = {name: state.pop(name) for name in names}
        room = chains.LOSS_BYTES if state.pop("_counts_on_a_sum", False) else math.inf
        nn.Module.__setstate__(self, state)
        # Only the shape of the example was noted, so no other change can be warned of.
        tensors = assumptions.tensor_facts(self, {})
        tensors[assumptions.THE_INPUT] = tuple(fields["example_shape"]), None, True
        in_training = frozenset(range(len(list(self.modules()))))
        assumed = assumptions.Assumptions(tensors, None, in_training, (room, room))
        plan = plans.ChainPlan(names=tuple(members(self)), assumed=assumed, **fields)
        fitted.own(self)["plan"] = plan


# The name in a pickle, and what stands for it today.
MOVED: dict[str, object] = {
    # From 0.1.0 on
    "checkpointing.budget.Scheduled": Scheduled,
    "checkpointing.checkpoint.checkpoint": checkpoint,
    "checkpointing.grid_mlp.GridMLP": GridMLP,
    "meters.report.Report": Report,
    "sparse.recording.Record": SeenMask,
    # From 0.2.0 on
    "checkpointing.assumptions.Assumptions": assumptions.Assumptions,
    "checkpointing.fitted.fitted": fitted.fitted,
    "checkpointing.head.deferring.Head": Head,
    "checkpointing.plans.Block": plans.Block,
    "checkpointing.plans.BlockPlan": plans.BlockPlan,
    "checkpointing.plans.ChainPlan": plans.ChainPlan,
    "meters.live.Life": ledger.Life,
    "meters.live.LiveTensor": ledger.LiveTensor,
    "meters.live.LiveTensors": memory.LiveTensors,
    "per_sample.routes.Gradients": Gradients,
}

for old_name, current in MOVED.items():
    module, _, name = f"sparsegrad_lab.{old_name}".rpartition(".")
    setattr(sys.modules.setdefault(module, ModuleType(module)), name, current)
