"""Whatever the function does, a checkpointed step must equal the plain one."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import sparsegrad_lab as sg


def plainly(fn, *args, **kwargs):
    return fn(*args, **kwargs)


def nested(fn, *args):
    return sg.checkpoint(lambda *inner: sg.checkpoint(fn, *inner).sin().asin(), *args)


def verified(fn, *args):
    return sg.checkpoint(fn, *args, verify=True)


class Average(nn.Module):
    """Replaces its buffer, and counts in Python."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(4))
        self.calls = 0

    def forward(self, x):
        self.level = 0.5 * self.level + x.detach().abs().mean(0)
        self.calls += 1
        return x * self.level * self.calls


MODULES = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "cumulative batch norm": lambda: nn.BatchNorm1d(4, momentum=None),
    "dropout": lambda: nn.Dropout(),
    "rrelu": lambda: nn.RReLU(),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "in place": lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 4)),
    "own state": Average,
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "sparse": lambda: sg.SparseGradLinear(
        4, 4, policy=sg.TinyProp(0.3, 0.9, 1, pick="random", decay=0.5)
    ),
    "grid": lambda: sg.GridMLP(4, 6, 4, activation=nn.Dropout()),
}


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
@pytest.mark.parametrize("wrap", [sg.checkpoint, verified, nested])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_buffers_and_random_state_are_the_plain_run_s(make, wrap, autocast, device):
    reference = (lambda fn, x: fn(x).sin().asin()) if wrap is nested else plainly
    results = []
    for call in (wrap, reference):
        torch.manual_seed(1)
        module, x = make().to(device), torch.randn(5, 4, device=device, requires_grad=True)
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            first = x * 0.5
            y = call(module, call(module, first).tanh() * 1)  # twice, so its state moves on
        module.eval()
        y.backward(torch.rand_like(y))
        grads = [x.grad, *(p.grad for p in module.parameters())]
        results.append((y, first, grads, module.state_dict(), torch.rand(3, device=device)))
    assert_close(*results, rtol=0, atol=0)


def test_batch_norm_is_updated_once():
    norm = nn.BatchNorm1d(1)
    sg.checkpoint(norm, torch.tensor([[1.0], [3.0]])).sum().backward()
    assert [buffer.item() for buffer in norm.buffers()] == pytest.approx([0.2, 1.1, 1])


def test_dropout_and_rrelu():
    x = torch.ones(50, requires_grad=True)
    y = sg.checkpoint(nn.Dropout(0.5), x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    x = torch.tensor([-1.0, -1.0], requires_grad=True)
    sg.checkpoint(nn.RReLU(0.25, 0.25), x).sum().backward()
    assert x.grad.tolist() == [0.25, 0.25]


def test_an_input_that_needs_no_gradient_and_keywords():
    layer = nn.Linear(1, 1, bias=False)
    sg.checkpoint(layer, torch.tensor([2.0])).backward()
    assert layer.weight.grad.item() == 2
    x = torch.ones(1, requires_grad=True)
    sg.checkpoint(lambda t, scale=1, fn=None: t * scale, x, scale=3, fn="mine").backward()
    assert x.grad.item() == 3


def test_an_in_place_first_op():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    sg.checkpoint(nn.ReLU(inplace=True), x * 1).sum().backward()
    assert x.grad.tolist() == [0, 1]


def test_state_outside_any_module():
    def run(call):
        mean, variance, count = torch.zeros(3), torch.ones(3), torch.ones(())
        draws, x = torch.Generator().manual_seed(2), torch.arange(6.0).view(2, 3).requires_grad_()

        def fn(inputs, extra):
            count.add_(1)
            noise = torch.rand(2, 3, generator=draws) * torch.tensor([1.0]).mul_(2)
            normed = F.batch_norm(inputs["a"][0], mean, variance, training=True)
            return {"out": (normed * noise * count.clone() * extra).sin(), "other": 7}

        output = call(fn, {"a": [x]}, x)
        (slope,) = torch.autograd.grad(output["out"].sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad, mean, variance, count, draws.get_state(), output["other"]

    assert_close(run(verified), run(plainly))


@pytest.mark.parametrize("changed", ["weight", "input"])
def test_a_change_before_backward_is_an_error(changed):
    layer, x = nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)
    loss = sg.checkpoint(layer, x).sum()
    with torch.no_grad():
        (layer.weight if changed == "weight" else x).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("value", [5.0, 0.0])  # with zeros the outputs agree, but dx would not
def test_verify_finds_the_loop_closure_bug(value):
    x, total = torch.full((1, 1), value, requires_grad=True), 0
    for weight in nn.Parameter(torch.tensor([[2.0]])), nn.Parameter(torch.tensor([[3.0]])):
        total = total + verified(lambda t: F.linear(t, weight), x)  # noqa: B023
    with pytest.raises(sg.ReplayMismatch, match=r"mm on different values.*a loop variable"):
        total.backward()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda t: t.sin() * random.random(), "mul on different values"),
        (torch.cos, "cos in place of sin"),
        (lambda t: t, "fewer ops"),
    ],
)
def test_verify_finds_other_differences(second, message):
    functions = [second, lambda t: t.sin() * random.random()]
    y = verified(lambda t: functions.pop()(t), torch.ones(2, requires_grad=True))
    with pytest.raises(sg.ReplayMismatch, match=message):
        y.sum().backward()


def test_only_the_input_is_kept_even_when_nested():
    block, x = nn.Sequential(nn.Linear(50, 50), nn.GELU()), torch.randn(100, 50)
    blocks = [copy.deepcopy(block) for _ in range(4)]

    def inner(t):
        for each in blocks:
            t = sg.checkpoint(each, t)
        return t

    assert sg.measure(lambda: inner(x).sum().backward()).saved_bytes == 4 * x.nbytes
    assert sg.measure(lambda: sg.checkpoint(inner, x).sum().backward()).saved_bytes == x.nbytes
