"""One real training step, with or without checkpoints, under the meter."""

import copy
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn, forward
from sparsegrad_lab.labs._shared.recipe import OPTIMIZERS, Batch, first, seed


def mlp(depth: int, width: int) -> nn.Module:
    seed()
    return sg.models.mlp([width] * depth, activation=nn.GELU)


def measure_step(
    model: Any,
    batch: Batch,
    loss_fn: LossFn,
    samples: int,
    optimizer: str,
    segments: int = 1,  # of an nn.Sequential
    blocks: tuple[str, ...] = (),  # to checkpoint in any other model
) -> Any:
    """Returns the meter's report on forward, backward and the update of a copy of the model."""
    seed()
    model, (inputs, targets) = copy.deepcopy(model), first(batch, samples)
    if segments > 1:
        for module in list(model)[:: len(model) // segments]:
            if getattr(module, "inplace", False):  # it would overwrite its segment's checkpoint
                module.inplace = False
        model.forward = partial(checkpoint_sequential, list(model), segments, use_reentrant=False)
    for block in map(model.get_submodule, blocks):
        block.forward = partial(sg.checkpoint, block.forward)
    updater = OPTIMIZERS[optimizer](model.parameters())

    def step() -> None:
        updater.zero_grad()
        loss_fn(forward(model, inputs), targets).backward()
        updater.step()

    step()  # creates the optimizer's state
    return sg.measure(step, repeats=1)


def extra_flops(report: Any, plain: Any) -> float:
    """Returns the FLOPs that checkpoints add, as a share of the plain step's."""
    return report.flops / plain.flops - 1 if plain.flops else 0.0


def describe(report: Any, plain: Any) -> str:
    peak = max(report.timeline, key=lambda event: event.live_bytes)
    return (
        f"stored {report.saved_bytes / 2**20:.1f} MiB; peak {peak.live_bytes / 2**20:.0f} MiB in "
        f"all, during {peak.phase}; extra FLOPs {extra_flops(report, plain):.0%}"
    )
