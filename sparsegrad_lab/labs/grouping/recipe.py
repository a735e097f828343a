"""A gated recurrent cell's step, with its weight gradient computed in groups."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.recipe import seed
from sparsegrad_lab.meters.memory import trace_memory

STEPS, WIDTH, BLOCK_SIZE, DENSITY = 20, 512, 32, 0.5


class CellRun(NamedTuple):
    groups: tuple[Any, ...]  # as group_param_grads recorded them
    gradient: Any  # of the cell's weight
    memory: Any  # the meter's trace


def run_cell(group_size: int | None, segment: int, batch_size: int) -> CellRun:
    """Runs forward and backward, with one gate for each `segment` steps.

    With no group size, this is plain autograd.
    """
    seed()
    side = WIDTH // BLOCK_SIZE
    cell, tanh = sg.BlockSparseLinear(sg.layouts.random(side, side, DENSITY), BLOCK_SIZE), nn.Tanh()
    inputs = torch.randn(STEPS, batch_size, WIDTH)
    gates = torch.rand(math.ceil(STEPS / segment), len(cell.weight)).unbind()
    groups: list[Any] = []

    def step() -> None:
        with sg.group_param_grads(cell, group_size) if group_size else nullcontext() as trace:
            state = torch.ones(batch_size, WIDTH)
            for t, x in enumerate(inputs):
                state = tanh(cell(state, gates[t // segment]) + x)
            state.sum().backward()
        groups.extend(trace.groups if trace else ())

    memory = trace_memory(step)
    return CellRun(tuple(groups), cell.weight.grad, memory)


def agree(ours: Tensor, exact: Tensor) -> bool:
    return torch.allclose(ours, exact, rtol=1e-3, atol=1e-3)


def describe(grouped: Any, plain: Any) -> str:
    sizes = [len(group.steps) for group in grouped.groups]
    verdict = "equals" if agree(grouped.gradient, plain.gradient) else "differs from"
    return (
        f"{len(sizes)} products in place of {STEPS}, of {sizes} pairs\n"
        f"  at most {max(group.bytes for group in grouped.groups) // 1024} KiB wait; "
        f"the gradient {verdict} plain autograd's"
    )
