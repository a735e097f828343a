"""Feeds hostile values to every kernel, with an unreadable page beside each of its arrays.

    python tests/internal/hostile_kernels.py SEED ROUNDS

A load or a store outside an array ends the process. Whatever is not refused must also equal the
plain torch path's result. `test_kernel_safety.py` runs a few rounds; run it for longer by hand.
"""

import copy
import ctypes
import faulthandler
import mmap
import random
import sys
from collections import Counter
from contextlib import nullcontext

import numpy as np
import torch
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.blocksparse import kernels as blocks
from sparsegrad_lab.blocksparse import products
from sparsegrad_lab.sparse.kernels import COMPILED, conv, entries, linear, select
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.selection import Draws, Marked, Sampled, Top
from sparsegrad_lab.sparse.shares import Shares

SPECIAL = [0.0, -0.0, 1e-45, -1e-40, 1e-38, 3e38, float("inf"), -float("inf"), float("nan")]
SIZES = [1, 2, 3, 7, 8, 9, 15, 16, 31, 33, 63, 64, 65, 100, 128, 129, 200, 321, 1100]
REFUSED = ValueError, RuntimeError, IndexError, TypeError
counts = Counter()


def fenced(array):
    """A copy that begins just after one such page, or ends just before one."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0)
    first = page + random.choice([0, inner - array.nbytes])
    copied = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copied[...] = array
    return copied


def fence(module, name):
    kernel = getattr(module, name)

    def call(*arguments):
        counts[f"{module.__name__.rpartition('.')[2]}.{name}"] += 1
        pairs = []

        def fence_in(argument):
            if isinstance(argument, np.ndarray):
                pairs.append((argument, fenced(argument)))
                return pairs[-1][1]
            return tuple(map(fence_in, argument)) if isinstance(argument, tuple) else argument

        result = kernel(*fence_in(arguments))
        for original, copied in pairs:
            original[...] = copied
        return result

    setattr(module, name, call)


def values(*shape, among=SPECIAL):
    tensor = torch.randn(shape)
    for value in random.sample(among, random.randrange(3)):
        tensor[torch.rand(shape) < random.choice([0.01, 0.5, 1])] = value
    return tensor.mT.contiguous().mT if len(shape) > 1 and random.random() < 0.3 else tensor


class Wild(sg.Fixed):
    def share(self, Y, Y_max, depth):
        draws = np.random.default_rng(len(Y) + depth)
        return draws.choice([-1e-7, 0, 1e-300, 0.3, 1, 1 + 1e-7, 7, np.nan][: 5 + depth], len(Y))


def sparse_layer():
    pick = random.choice(["top", "random", "sampled", "shared"])
    policy = random.choice([sg.Fixed(random.random() or 1, pick=pick), Wild(1, pick=pick)])
    options = {"policy": policy, "depth": random.randrange(4)}
    if random.random() < 0.5:
        layer = sg.SparseGradLinear(*random.choices(SIZES, k=2), **options)
        return layer, torch.randn(random.choice([*SIZES, 700]), layer.in_features)
    sides, groups = random.choice([1, 2]), random.choice([1, 1, 3])
    taps, stride, padding, dilation = (
        tuple(random.choices(range(low, 4), k=sides)) for low in (1, 1, 0, 1)
    )
    channels = [groups * random.choice(SIZES[:10]) for _ in range(2)]
    kind = sg.SparseGradConv2d if sides == 2 else sg.SparseGradConv1d
    layer = kind(*channels, taps, stride, padding, dilation, groups, **options)
    return layer, torch.randn(
        random.randint(1, 9), channels[0], *random.choices(range(7, 15), k=sides)
    )


def resize(tensor):
    """As a `.data =` or a load between forward and backward does."""
    shape = list(tensor.shape)
    dim = random.randrange(len(shape))
    shape[dim] = max(shape[dim] + random.choice([-50, -1, 1, 50]), 1)
    tensor.data = torch.randn(shape)


def sparse_gradients():
    layer, x = sparse_layer()
    layer.Y_max = random.choice([0.0, -1.0, 1e-45, 1e30])
    g, results = values(*layer(x).shape, among=SPECIAL[:4]), []
    for path in ("kernel", "masked"):
        torch.manual_seed(0)
        twin = copy.deepcopy(layer)
        with force_path(path):
            results.append(torch.autograd.grad(twin(x.requires_grad_()), [x, twin.weight], g))
    if layer.policy.pick == "top" and g.abs().min() > 1e-30:  # ties may fall either way
        assert_close(*results, atol=2e-3, rtol=2e-3)
        counts["compared"] += 1


def sparse_abuse():
    layer, x = sparse_layer()
    with torch.autocast("cpu", enabled=random.random() < 0.5):
        y = layer(x.requires_grad_())
    optimizer = torch.optim.SGD(layer.parameters())
    updating = sg.step_in_backward(optimizer) if random.random() < 0.5 else nullcontext()
    if random.random() < 0.5:
        resize(random.choice([x, layer.weight]))
    with force_path("kernel"), updating:
        y.backward(values(*y.shape))


def false_selection():
    samples, units, inputs = random.choices(SIZES, k=3)
    g = values(samples, units)
    wild = [-(2**63), -1, 0, 1, units, 2**63 - 1][random.choice([0, 2]) : random.choice([5, 6])]
    K = np.array(random.choices(wild, k=random.choice([samples, samples, 1])))
    select.top_mask(g, K)
    bytes_ = torch.randint(4, g.shape, dtype=torch.uint8).view(torch.bool)
    draws = Draws(values(random.choice([1, samples, samples, 2]), units), values(samples))
    shares = Shares(None, 0.0, None, K, units, True)
    kept = random.choice(
        [
            Top(g, K, shares, COMPILED),
            Marked(g, K, shares, bytes_),
            Sampled(g, K, shares, random.choice([*SPECIAL, 1.0]), draws),
        ]
    )
    linear.linear_gradients(kept, values(samples, inputs), values(units, inputs))


def block_layer():
    layout = torch.rand(random.randint(1, 6), random.randint(1, 6)) < random.random()
    b = random.choice([1, 2, 3, 4, 7, 8, 16, 20, 32, 40])
    layer = sg.BlockSparseLinear(layout, b, gated=random.random() < 0.5)
    return layer, torch.randn(random.choice(SIZES[:-1]), layer.in_features, requires_grad=True)


def block_gradients():
    layer, x = block_layer()
    g = torch.randn(len(x), layer.out_features)
    dense = x @ layer.to_dense().T + layer.bias
    ours, exact = ((y, torch.autograd.grad(y, [x, layer.weight], g)) for y in (layer(x), dense))
    assert_close(ours, exact, atol=2e-3, rtol=2e-3)
    counts["compared"] += 1


def spoil_table(layer):
    column = random.choice(random.choice([layer.blocks.by_row, layer.blocks.by_column]))
    column[random.randrange(len(column))] = random.choice([-(2**62), -1, 0, 7, 40, 2**62])


def block_abuse():
    layer, x = block_layer()
    x.data = values(*x.shape)
    abuses = [
        lambda: resize(random.choice([x, *layer.parameters()])),
        lambda: spoil_table(layer),
        lambda: layer.layout.data.copy_(torch.rand(layer.layout.shape) < 0.5),
        lambda: layer.load_state_dict(block_layer()[0].state_dict(), strict=False),
        lambda: layer.load_state_dict(
            sg.BlockSparseLinear(~layer.layout, layer.block_size).state_dict(), strict=False
        ),
    ]
    if before := random.random() < 0.5:
        random.choice(abuses)()
    y = layer(x)
    if not before:
        random.choice(abuses)()
    y.backward(values(*y.shape))


def flushing_threads():
    """One thread takes tiny numbers for zero and the other does not, while they share rows."""
    layer, g = sg.SparseGradLinear(256, 256, policy=sg.Fixed(0.2)), torch.randn(128, 256)
    g[torch.rand(g.shape) < 0.9] = 1e-42
    x = torch.randn(128, 256, requires_grad=True)
    with sg.record(layer) as records, force_path("kernel"):
        layer(x).backward(g)
    assert_close(x.grad, (g * records[""][0].mask) @ layer.weight, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    faulthandler.enable()
    np.seterr(all="ignore")
    seed, rounds = map(int, sys.argv[1:])
    torch.set_num_threads(2)
    torch.ones(10**6).sum()  # the second thread starts now, and never flushes
    products.TINY = 0
    for module, names in {
        select: ["_sums", "_shares", "_top_mask", "_split_at", "_count_drawn"],
        entries: ["_list"],
        linear: ["_gradients"],
        conv: ["_gradients"],
        blocks: ["_multiply", "_add_weight_gradient"],
    }.items():
        for name in names:
            fence(module, name)
    random.seed(seed)
    for _ in range(rounds):
        torch.manual_seed(random.getrandbits(32))
        torch.set_flush_denormal(random.random() < 0.5)
        block_gradients()
        flushing_threads()
        for attack in (sparse_gradients, sparse_abuse, false_selection, block_abuse):
            try:
                attack()
            except REFUSED:
                counts["refused"] += 1
    print(dict(counts))
