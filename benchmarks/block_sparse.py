"""Block-sparse layers and grouped weight gradients, beside dense layers and torch's BSR tensors."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from common import (
    DENSE,
    DENSE_COLUMNS,
    against_dense,
    allocator_peak,
    describe_machine,
    fastest_float32,
    on_onednn,
    precision,
    table,
)
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.meters.timing import side_by_side

MIB = 2**20


def step_of(forward: Callable, layer: nn.Module, x: Tensor, g: Tensor, bfloat16: bool) -> Callable:
    def step() -> tuple[Tensor, ...]:
        with precision(bfloat16):
            y = forward(x)
        return torch.autograd.grad(y, [x, *layer.parameters()], g)

    return step


def layer_row(width: int, b: int, density: float, batch: int) -> list[object]:
    plain = nn.Linear(width, width)
    layout = sg.layouts.random(width // b, width // b, density)
    ours = sg.BlockSparseLinear.from_linear(plain, b, layout=layout)
    mask = torch.kron(layout, torch.ones(b, b))
    bsr = ours.to_dense().detach().to_sparse_bsr((b, b))
    x, g = torch.randn(batch, width, requires_grad=True), torch.randn(batch, width)

    def masked(x: Tensor) -> Tensor:
        return F.linear(x, plain.weight * mask, plain.bias)

    onednn = on_onednn(plain)
    steps = {
        name: step_of(forward, layer, x, g, "bfloat16" in name)
        for name, forward, layer in [
            ("torch", plain, plain),
            ("oneDNN", onednn, onednn),
            ("bfloat16", plain, plain),
            ("ours", ours, ours),
            ("ours, bfloat16", ours, ours),
            ("masked", masked, plain),
        ]
    }
    held = {name: sum(grad.nbytes for grad in step()[1:]) for name, step in steps.items()}
    both = side_by_side(steps, 15)
    with torch.no_grad():
        # This way round, BSR is several times faster than through F.linear.
        forwards = {"torch": plain, "oneDNN": onednn, "ours": ours}
        forwards["bsr"] = lambda x: (bsr @ x.T).T + plain.bias
        torch.testing.assert_close(forwards["bsr"](x), ours(x), atol=1e-4, rtol=1e-4)
        alone = side_by_side({name: partial(f, x) for name, f in forwards.items()}, 15)
    return [
        f"{width}², blocks of {b}, batch {batch}",
        f"{density:.0%}",
        *against_dense(both),
        f"{fastest_float32(both) / both['masked']:.2f}×",
        *(f"{fastest_float32(alone) / alone[name]:.2f}×" for name in ("ours", "bsr")),
        f"{held['ours'] / held['torch']:.0%}",
    ]


def layer_rows() -> Iterator[list[object]]:
    yield from (layer_row(2048, 32, density, 256) for density in (0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1))
    for width, b, batch in [
        (2048, 64, 256),
        (2048, 16, 256),
        (2048, 8, 256),
        (2048, 4, 256),
        (2048, 32, 8),
        (1200, 24, 100),
        (256, 32, 32),
    ]:
        yield layer_row(width, b, 0.1, batch)


def grouping_row(name: str, cell: nn.Module, batch: int) -> list[object]:
    inputs = torch.randn(64, batch, 1024)

    def step(size: int | None, cell: nn.Module = cell, bfloat16: bool = False) -> None:
        with sg.group_param_grads(cell, size) if size else nullcontext():
            state = torch.zeros(batch, 1024)
            with precision(bfloat16):
                for x in inputs:
                    state = (cell(state) + x).tanh()
            state.sum().backward()
        cell.zero_grad()

    steps = {size: partial(step, size) for size in (None, 1, 8, 64)}
    others = {
        "oneDNN": partial(step, None, on_onednn(cell)),
        "bfloat16": partial(step, None, cell, True),
    }
    times = side_by_side(steps | others, 9 if batch < 64 else 3)
    times["torch"] = times[None]
    peaks = (allocator_peak(steps[size]) / MIB for size in steps)
    speeds = (f"{fastest_float32(times) / times[size]:.2f}×" for size in (1, 8, 64))
    waiting = f"{8 * 2 * inputs[0].nbytes / MIB:.2f}"
    return [
        name,
        batch,
        *(f"{1e3 * times[name]:.0f}" for name in DENSE),
        *speeds,
        waiting,
        " / ".join(f"{p:.1f}" for p in peaks),
    ]


def grouping_rows() -> Iterator[list[object]]:
    for batch in (1, 8, 32, 64, 128, 256):
        yield grouping_row("nn.Linear", nn.Linear(1024, 1024), batch)
    for density, batch in [(0.1, 8), (0.25, 8), (0.5, 8), (0.25, 64)]:
        cell = sg.BlockSparseLinear(sg.layouts.random(32, 32, density), 32)
        yield grouping_row(f"blocks of 32, {density:.0%}", cell, batch)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse BSR tensor support")
    torch.manual_seed(0)
    describe_machine()
    header = ["Layer", "Density", *DENSE_COLUMNS, "Masked", "Ours, forward", "BSR, forward"]
    table([*header, "Memory"], layer_rows())
    header = [
        "Cell",
        "Batch",
        "Plain, ms: torch",
        "oneDNN",
        "bfloat16",
        "Groups of 1",
        "Of 8",
        "Of 64",
        "8 pairs, MiB",
    ]
    table([*header, "Peak MiB: plain / 1 / 8 / 64"], grouping_rows())
