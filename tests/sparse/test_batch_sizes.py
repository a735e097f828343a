"""A sample's K does not depend on the sizes of the batches, whatever the loss divides by."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab import compat
from sparsegrad_lab.sparse.paths import force_path

N, POLICY = 200, sg.TinyProp(0.1, 0.9, 1)
SIZES = {
    "a short last batch": [32, 32, 32, 8, 32, 32, 32, 1, 32],
    "a short first batch": [1, 32, 32, 32],
    "growing for good": [4, 4, 4, 32, 32, 32],
    "shrinking for good": [32, 32, 4, 4, 4, 4],
    "any sizes": [17, 3, 40, 9, 28, 2, 33],
}
each_course = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)


def linear(policy=POLICY):
    return sg.SparseGradLinear(3, N, policy=policy)


def gradients(*leading):
    """Rows with unequal errors, before the loss divides them. The first is about the largest."""
    scales = 0.8 * torch.rand(*leading, 1)
    scales.view(-1)[0] = 1
    return torch.randn(*leading, N) * scales


def seen_in(layer, g):
    x = torch.randn(*g.shape[:-1], 3)
    if isinstance(layer, nn.Conv1d):
        x, g = torch.randn(len(g), 3, 10), g.view(len(g), -1, 10)
    with sg.record(layer) as records:
        layer(x).backward(g)
    return records[""][0]


def published(batches, decay=1.0, curve=lambda error: error):
    """Each batch's shares by the plain running maximum."""
    largest = 0.0
    for g in batches:
        Y = g.double().abs().sum(-1).flatten()
        largest = max(decay * largest, Y.max().item())
        yield 0.1 + 0.8 * curve(Y / largest)


def assert_shares(layer, batches, divisors, **rule):
    for g, divisor, right in zip(batches, divisors, published(batches, **rule), strict=True):
        torch.testing.assert_close(seen_in(layer, g / divisor).ratio, right, rtol=1e-5, atol=0)


@each_course
@pytest.mark.parametrize("path", ["masked", "kernel"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_shares_are_those_of_the_undivided_errors(sizes, reduction, path):
    divisors = sizes if reduction == "mean" else [1] * len(sizes)
    with force_path(path):
        assert_shares(linear(), [*map(gradients, sizes)], divisors)


@each_course
def test_so_they_are_for_a_convolution_for_decay_and_for_a_user_s_rule(sizes):
    class Root(sg.Policy):
        def share(self, Y, Y_max, depth):
            return 0.1 + 0.8 * np.sqrt(Y / Y_max)

    check = partial(assert_shares, batches=[*map(gradients, sizes)], divisors=sizes)
    check(sg.SparseGradConv1d(3, N // 10, 1, policy=POLICY))
    check(linear(sg.TinyProp(0.1, 0.9, 1, decay=0.95)), decay=0.95)
    check(linear(Root()), curve=torch.sqrt)


@pytest.mark.parametrize("width", [None, 60], ids=["padded to the longest", "padded to 60"])
@pytest.mark.parametrize("mean_over", ["tokens", "texts", "nothing"])
def test_texts_of_mixed_lengths(mean_over, width):
    courses = [[20, 9, 14, 30], [5, 4, 3, 4], [12], [60, 7, 7, 41], [3, 8, 2, 2], [25, 25, 9, 18]]
    batches = []
    for lengths in courses:
        padding = torch.arange(width or max(lengths)) >= torch.tensor(lengths)[:, None]
        batches.append(gradients(*padding.shape).masked_fill(padding[..., None], 0))
    divide = {"tokens": sum, "texts": len, "nothing": lambda lengths: 1}[mean_over]
    assert_shares(linear(), batches, [*map(divide, courses)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_batches_give_the_running_maximum_to_the_last_bit(dtype):
    layer, largest = linear(sg.TinyProp(0.1, 0.9, 1, decay=0.93)).to(dtype), 0.0
    for _ in range(30):
        g = gradients(7) * torch.rand(()) * (torch.rand(7, 1) < 0.7)  # a hinge loss leaves zeros
        with sg.record(layer) as records:
            layer(torch.ones(7, 3, dtype=dtype)).backward(g.to(dtype))
        (seen,) = records[""]
        largest = max(torch.tensor(largest * 0.93, dtype=dtype).item(), seen.Y.max().item())
        assert seen.Y_max == layer.Y_max == largest


@pytest.mark.parametrize("size", [32, 4])
def test_a_real_spike_raises_y_max(size):
    batches = [gradients(32), gradients(32), 10 * gradients(size), gradients(32)]
    assert_shares(layer := linear(), batches, map(len, batches))
    assert layer.Y_max == pytest.approx(batches[2].abs().sum(1).max().item() / 32)


def test_under_a_sum_a_spike_in_a_short_batch_costs_later_batches_no_share():
    """The layer cannot tell it from a mean, and so it counts for less."""
    layer, batches = linear(), [gradients(32), 3 * gradients(4), gradients(32)]
    *_, last = (seen_in(layer, g).ratio for g in batches)
    assert (last >= [*published(batches)][-1]).all()


def test_compat_keeps_the_published_rule():
    layer = compat.TinyPropLinear(3, N, compat.TinyPropParams(0.1, 0.9, 1, 1), 1)
    assert_shares(layer, [gradients(size) / size for size in (32, 2, 32)], [1] * 3)


def test_an_assigned_y_max_replaces_the_history():
    layer = linear()
    for size in (32, 2):
        seen_in(layer, gradients(size) / size)
    layer.Y_max = 1000.0
    assert seen_in(layer, gradients(8) / 8).Y_max == 1000


def test_y_max_alone_is_that_of_a_whole_batch():
    """As a safetensors file has it, when it was saved at the end of an epoch."""
    first, second = linear(), linear()
    for size in (32, 32, 3):
        seen_in(first, gradients(size) / size)
    second.load_state_dict(dict(first.state_dict()))
    g = gradients(32) / 100
    assert seen_in(second, g).Y_max == seen_in(first, g).Y_max


@pytest.mark.parametrize("part", ["", "0"], ids=["of the model", "of a part"])
def test_a_state_dict_resumes_exactly_among_batches_of_any_size(part):
    first = sg.sparsify(nn.Sequential(nn.Linear(3, N), nn.Linear(N, 2)), POLICY)
    second = copy.deepcopy(first)
    for size in (32, 5):
        seen_in(first[0], gradients(size) / size)
    torch.save(first.get_submodule(part).state_dict(), file := io.BytesIO())
    second.get_submodule(part).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for size in (3, 40, 32):
        g = gradients(size) / size / 2
        assert torch.equal(*(seen_in(model[0], g).ratio for model in (first, second)))
