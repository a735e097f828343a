"""The segment grid run three ways, two of them wrong, and what tiling does to memory."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.recipe import seed
from sparsegrad_lab.meters.memory import trace_memory

INPUTS, OUTPUTS = 12, 8  # small enough to draw every weight
SCALE = 64  # memory is measured on the same grid, this many times larger each way
FEATURES, HIDDEN, BATCH_SIZE, MIB = 128, 4096, 1024, 2**20


def buggy_forward(grid: sg.GridLinear, x: Tensor, use_reentrant: bool) -> Tensor:
    """Wrong on purpose: `tile` looks `weight` up when it runs, and a replay runs after the loop."""
    outputs = list(grid.bias_parameters)
    for i, x_slice in enumerate(x.split(grid.in_lengths, dim=-1)):
        for o in range(len(outputs)):
            weight = grid.weight_parameters[i * len(outputs) + o]

            def tile(x_slice: Tensor) -> Tensor:
                return F.linear(x_slice, weight)  # noqa: B023

            outputs[o] = outputs[o] + checkpoint(tile, x_slice, use_reentrant=use_reentrant)
    return torch.cat(outputs, dim=-1)


def error(ours: Tensor | None, exact: Tensor) -> float:
    return np.nan if ours is None else float((ours - exact).norm() / exact.norm())


class Errors:
    """Runs a variant, which is "closure bug", "silent bug" or "fix", beside plain autograd.

    The errors are relative, and NaN means that there was no gradient. `tile_errors` has a row for
    each input segment and a column for each output segment. `gradients` and `true_gradients` list
    the tiles in the same order. `raised` says that the replay met a tile of another shape.
    """

    def __init__(self, variant: str, in_segment: int, out_segment: int) -> None:
        seed()
        plain = nn.Linear(INPUTS, OUTPUTS, dtype=torch.float64)
        x = torch.randn(16, INPUTS, dtype=torch.float64, requires_grad=True)
        g = torch.randn(16, OUTPUTS, dtype=torch.float64)
        expected = plain(x)
        x_grad, weight_grad = torch.autograd.grad(expected, [x, plain.weight], g)

        grid = sg.GridLinear.from_linear(plain, in_segment, out_segment)
        output = grid(x) if variant == "fix" else buggy_forward(grid, x, variant == "closure bug")
        self.variant, self.raised = variant, False
        try:
            output.backward(g)
        except RuntimeError:
            if variant == "fix":
                raise
            self.raised = True
            grid.zero_grad()

        self.in_lengths, self.out_lengths = tuple(grid.in_lengths), tuple(grid.out_lengths)
        strips = weight_grad.split(grid.in_lengths, 1)
        tiles = [tile for strip in strips for tile in strip.split(grid.out_lengths)]
        grads = [weight.grad for weight in grid.weight_parameters]
        self.gradients = tuple(None if grad is None else grad.numpy() for grad in grads)
        self.true_gradients = tuple(tile.numpy() for tile in tiles)
        self.output_error = error(output.detach(), expected.detach())
        self.tile_errors = np.reshape(list(map(error, grads, tiles)), (len(strips), -1))
        input_errors = [
            error(None if x.grad is None else x.grad[:, columns], x_grad[:, columns])
            for columns in torch.arange(INPUTS).split(grid.in_lengths)
        ]
        self.input_errors = np.array(input_errors)

    @property
    def verdict(self) -> str:
        if self.raised:
            return "backward raised an error: the tiles' shapes differ"
        tiles = self.tile_errors
        right, missing = (tiles < 1e-9).sum(), np.isnan(tiles).sum()
        wrong = tiles.size - right - missing
        inputs = "right" if (self.input_errors < 1e-9).all() else "wrong"
        return f"tiles: {right} right, {wrong} wrong, {missing} None. The gradient of x is {inputs}"


class MemoryBar(NamedTuple):
    label: str
    saved_bytes: int
    peak_bytes: int


def memory_of(label: str, layer: Callable[[Tensor], Tensor], features: int) -> MemoryBar:
    x = torch.randn(BATCH_SIZE, features)
    memory = trace_memory(lambda: layer(x).sum().backward())
    return MemoryBar(label, memory.saved_bytes, memory.peak_bytes)


def linear_memory(tile: tuple[int, int] | None = None) -> MemoryBar:
    linear = nn.Linear(SCALE * INPUTS, SCALE * OUTPUTS)
    layer = sg.GridLinear.from_linear(linear, SCALE * tile[0], SCALE * tile[1]) if tile else linear
    return memory_of("GridLinear" if tile else "nn.Linear", layer, linear.in_features)


def mlp_memory(label: str, segment: int = HIDDEN) -> MemoryBar:
    grid = sg.GridMLP(FEATURES, HIDDEN, segment)
    layers: dict[str, Callable[[Tensor], Tensor]] = {
        "plain MLP": grid.to_sequential(),
        "one checkpoint": partial(checkpoint, grid.to_sequential(), use_reentrant=False),
        "GridMLP": grid,
    }
    return memory_of(label, layers[label], FEATURES)


def describe(errors: Errors, *bars: MemoryBar) -> str:
    shape = f"{len(errors.out_lengths)} × {len(errors.in_lengths)}"
    rows = (
        f"  {label:15} saved {saved / MIB:4.1f} MiB, peak {peak / MIB:4.1f} MiB"
        for label, saved, peak in bars
    )
    return "\n".join([f"{errors.variant} on a {shape} grid. {errors.verdict}", *rows])
