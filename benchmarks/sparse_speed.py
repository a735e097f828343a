"""The backward pass through autograd, selection included, against the fastest dense one.

The input, the weight and the bias all get gradients. The output gradient is Gaussian, so unlike
one behind a ReLU it has no zeros for the kernels to skip.
"""

from operator import truediv
from unittest.mock import patch

import torch
from common import (
    DENSE_COLUMNS,
    HAS_BFLOAT16,
    against_dense,
    describe_machine,
    fastest_float32,
    on_onednn,
    precision,
    table,
)
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.labs.speed.recipe import backward_of, sparse_twin
from sparsegrad_lab.meters.timing import side_by_side
from sparsegrad_lab.sparse import kernels

SHARES = (0.01, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9, 1.0)


def linear(inputs, outputs, batch):
    return f"Linear {inputs}→{outputs}, batch {batch}", nn.Linear(inputs, outputs), (batch, inputs)


def conv(inputs, outputs, size, batch, **options):
    name = f"Conv {inputs}→{outputs}, 3×3, {size}×{size}, batch {batch}"
    return name, nn.Conv2d(inputs, outputs, 3, padding=1, **options), (batch, inputs, size, size)


def headline():
    wide = conv(128, 128, 16, 32)
    return [
        (*linear(2048, 2048, 256), "top"),
        (*linear(1024, 1024, 64), "top"),
        (*wide, "top"),
        (*wide, "shared"),
    ]


def nearby():
    cases = [
        linear(1500, 3000, 200),
        linear(1000, 777, 50),
        linear(784, 256, 32),
        linear(128, 64, 32),
        conv(64, 64, 32, 32),
        conv(96, 160, 14, 24),
        conv(8, 16, 14, 32),
        ("Conv1d 128→128, 5, length 128, batch 32", nn.Conv1d(128, 128, 5), (32, 128, 128)),
    ]
    return [(*case, "top") for case in cases]


def top_k_loop(plain, x, g, share):
    """The usual way: a top-k for each sample, then sparse COO products. No autograd overhead."""
    rows = g.flatten(1)
    kept = [row.abs().topk(round(share * len(row))).indices for row in rows]
    index = torch.cat([torch.stack([torch.full_like(k, i), k]) for i, k in enumerate(kept)], 1)
    sparse = torch.sparse_coo_tensor(index, rows[*index], rows.shape, check_invariants=False)
    if isinstance(plain, nn.Linear):
        return torch.sparse.mm(sparse, plain.weight), torch.sparse.mm(sparse.t(), x), g.sum(0)
    masked = sparse.to_dense().view_as(g)  # torch has no sparse convolution
    grad_x = nn.grad.conv2d_input(x.shape, plain.weight, masked, padding=1)
    return grad_x, nn.grad.conv2d_weight(x, plain.weight.shape, masked, padding=1)


def data(plain, shape):
    x = torch.randn(shape, requires_grad=True)
    return x, torch.randn_like(plain(x))


def backward_in(bfloat16, layer, x, g):
    """Returns the backward pass of a layer inside a model, whose input is cast already."""
    with precision(bfloat16):
        dtype = layer(x).dtype
        return backward_of(layer, x.detach().to(dtype).requires_grad_(), g.to(dtype))


def in_float32(plain, x, g):
    return {"torch": backward_of(plain, x, g), "oneDNN": backward_of(on_onednn(plain), x, g)}


def speedup(plain, contender, x, g, rounds):
    times = side_by_side({**in_float32(plain, x, g), "other": contender}, rounds)
    return fastest_float32(times) / times["other"]


def at_five_percent(name, plain, shape, pick, peer=True):
    (x, g), layer = data(plain, shape), sparse_twin(plain, sg.Fixed(0.05, pick=pick))
    works = in_float32(plain, x, g) | {"bfloat16": backward_in(True, plain, x, g)}
    works |= {"ours": backward_of(layer, x, g), "ours, bfloat16": backward_in(True, layer, x, g)}
    row = [name, pick, *against_dense(side_by_side(works, 40))]
    if peer:
        loop = torch.no_grad()(lambda: top_k_loop(plain, x, g, 0.05))
        row.append(f"{speedup(plain, loop, x, g, rounds=7):.2f}×")
    return row


def at_any_share(name, plain, shape, pick):
    x, g = data(plain, shape)
    layers = [sparse_twin(plain, sg.Fixed(share, pick=pick)) for share in SHARES]
    speeds = [speedup(plain, backward_of(layer, x, g), x, g, 15) for layer in layers]
    yield name, pick, "float32", *(f"{speed:.2f}" for speed in speeds)
    if HAS_BFLOAT16:
        pairs = ({m: backward_in(True, m, x, g) for m in (plain, layer)} for layer in layers)
        speeds = [truediv(*side_by_side(pair, 15).values()) for pair in pairs]
        yield name, pick, "bfloat16", *(f"{speed:.2f}" for speed in speeds)


def scaling(name, plain, shape, pick):
    layer = sparse_twin(plain, sg.Fixed(0.05, pick=pick))
    batches = [data(plain, shape), data(plain, (10 * shape[0], *shape[1:]))]
    peaks = []
    for x, g in batches:
        ours, dense = (
            sg.measure(lambda m=m, x=x, g=g: backward_of(m, x, g)(), repeats=1)
            for m in (layer, plain)
        )
        peaks.append(f"{ours.peak_bytes / dense.peak_bytes:.2f}×")
    times = side_by_side({i: backward_of(layer, *batch) for i, batch in enumerate(batches)}, 7)
    return name, pick, *peaks, f"{times[1] / times[0]:.1f}×"


def break_even(plain, shape, dtype):
    """Where the kernels' time, taken as a line through two shares, meets the masked path's."""
    (x, g), works = data(plain, shape), {}
    for share in (0.05, 0.4):
        backward = backward_in(dtype is torch.bfloat16, sparse_twin(plain, sg.Fixed(share)), x, g)
        for most in (0, 1):  # both paths then select with the compiled passes
            works[share, most] = patch.object(kernels, "break_even", lambda *_, s=most: s)(backward)
    times = side_by_side(works, 15)
    slope = (times[0.4, 1] - times[0.05, 1]) / 0.35
    measured = 0.05 + ((times[0.05, 0] + times[0.4, 0]) / 2 - times[0.05, 1]) / slope
    depth = None if isinstance(plain, nn.Linear) else plain.in_channels
    assumed = kernels.break_even(shape[0], plain.weight[0].numel(), depth, 1, dtype)
    return f"{min(measured, 1):.0%}; {assumed:.0%}"


if __name__ == "__main__":
    describe_machine()
    torch.manual_seed(0)
    columns = ["Layer, 5% kept", "Pick", *DENSE_COLUMNS]
    table([*columns, "Top-k loop + COO"], (at_five_percent(*case) for case in headline()))
    table(columns, (at_five_percent(*case, peer=False) for case in nearby()))
    columns = ["Layer", "Pick", "Precision", *(f"{share:.0%}" for share in SHARES)]
    table(columns, (row for case in headline() for row in at_any_share(*case)))
    columns = ["Layer, 5% kept", "Pick", "Peak against dense", "at 10× the batch", "Time at 10×"]
    table(columns, (scaling(*case) for case in headline()))
    layers = [linear(2048, 2048, 128), linear(512, 512, 256), linear(64, 512, 512)]
    layers += [conv(128, 128, 16, 16), conv(32, 32, 28, 16), conv(3, 64, 32, 16)]
    dtypes = [torch.float32, torch.bfloat16][: 1 + HAS_BFLOAT16]
    rows = ((name, *(break_even(*case, dtype) for dtype in dtypes)) for name, *case in layers)
    table(["Break-even; assumed", *map(str, dtypes)], rows)
