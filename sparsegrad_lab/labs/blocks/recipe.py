"""A block-sparse layout, and its speed beside two other ways to drop weights."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.recipe import fashion, seed
from sparsegrad_lab.meters.timing import side_by_side
from sparsegrad_lab.sparse.paths import fastest_products

WIDTH, BATCH_SIZE = 1024, 128
RIVALS = ("blocks", "single weights", "dense with a mask")


def layout_by(pattern: Callable[..., Tensor], block_size: int, density: float) -> Tensor:
    seed()
    return pattern(WIDTH // block_size, WIDTH // block_size, density)


def with_switched(layout: Tensor, blocks: tuple[tuple[int, int], ...]) -> Tensor:
    """Returns a copy in which each (row, column) is added if it was missing, and else removed."""
    layout = layout.clone()
    for block in blocks:
        layout[block] = ~layout[block]
    return layout


def trained_layer() -> nn.Linear:
    """Returns a layer trained on images padded to 32 × 32, so 32 inputs are a row of pixels."""
    seed()
    layer = nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(nn.ZeroPad2d(2), nn.Flatten(), layer, nn.ReLU(), nn.Linear(WIDTH, 10))
    sg.fit(model, TensorDataset(*fashion(2048)), epochs=1, batch_size=64, progress=False)
    return layer


def steps_to_connect(layout: Tensor) -> int | None:
    """Returns how many uses of the layer connect every input to every output, or None if none."""
    step = torch.as_tensor(layout).float()
    reach, seen = step, 0
    for steps in range(1, 2 * len(layout)):
        if reach.all():
            return steps
        if steps > 8 and reach.sum() <= seen:
            break
        seen, reach = int(reach.sum()), (step @ reach).sign()
    return None


def mixing(steps: int | None) -> str:
    if steps is None:
        return "some inputs never reach some outputs"
    return f"every input reaches every output in {steps} step{'s' * (steps > 1)}"


def describe(layout: Tensor, steps: int | None, row: int) -> str:
    b, count = WIDTH // len(layout), int(layout.sum())
    return (
        f"{count} of {layout.numel()} blocks of {b}×{b}, {count * b * b:,} weights; "
        f"{mixing(steps)}\n  blocks in row {row}: {layout[row].sum()}"
    )


def single_weights(density: float, x: Tensor, g: Tensor) -> Callable[[], object]:
    """Returns the same three products on scattered weights, with transposes made beforehand."""
    weight = torch.randn(WIDTH, WIDTH) * (torch.rand(WIDTH, WIDTH) < density)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        W, W_T = weight.to_sparse_csr(), weight.T.contiguous().to_sparse_csr()
    x_T, g_T = x.T.contiguous(), g.T.contiguous()
    return lambda: (W @ x_T, W_T @ g_T, torch.sparse.sampled_addmm(W, g_T, x_T.T, beta=0))


class Speeds(NamedTuple):
    density: float
    speeds: dict[str, float]  # of each rival, as a multiple of the fastest dense speed

    def __str__(self) -> str:
        speeds = (f"{name} {speed:.2f} times" for name, speed in self.speeds.items())
        return f"at {self.density:.0%}, against dense: {', '.join(speeds)}"


def time_layout(layout: Tensor, density: float) -> Speeds:
    """Returns each rival's speed in a forward and a backward pass."""
    plain = nn.Linear(WIDTH, WIDTH, bias=False)
    x, g = torch.randn(BATCH_SIZE, WIDTH, requires_grad=True), torch.randn(BATCH_SIZE, WIDTH)
    layer = sg.BlockSparseLinear(layout, WIDTH // len(layout), bias=False)
    mask, W = (layer.to_dense() != 0).float(), plain.weight
    works = (
        lambda: torch.autograd.grad(layer(x), [x, layer.weight], g),
        single_weights(density, x.detach(), g),
        lambda: torch.autograd.grad(F.linear(x, plain.weight * mask), [x, plain.weight], g),
        lambda: torch.autograd.grad(plain(x), [x, plain.weight], g),
        torch.no_grad()(lambda: (fastest_products(x, None, W.T), fastest_products(g, x, W))),
    )
    times = side_by_side(dict(zip((*RIVALS, "dense", "oneDNN"), works, strict=True)), 5, min)
    best = min(times["dense"], times["oneDNN"])
    return Speeds(density, {name: best / times[name] for name in RIVALS})
