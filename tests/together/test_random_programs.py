"""Random chains with state, hooks, randomness and nested gradients: right, or a clear error."""

import copy
import random
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.meters.memory import trace_memory

WIDTH = 16
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Full backward hook")


class Layer(nn.Linear):
    def __init__(self, function):
        super().__init__(WIDTH, WIDTH)
        self.function, self.calls, self.past = function, 0, []
        self.register_buffer("level", torch.rand(WIDTH))

    def forward(self, x):
        return self.function(self, super().forward, x)


def counts(m, f, x):
    m.calls += 1
    return f(x).sin() * m.calls


def remembers(m, f, x):
    m.past.append(len(m.past) + 1)
    return (f(x) / sum(m.past)).sin()


def averages(m, f, x):
    m.level.mul_(0.5).add_(1)
    return (f(x) * m.level.clone()).sin()


def assigns_data(m, f, x):
    m.level.data = m.level.data.sqrt()
    return (f(x) * m.level.clone()).sin()


def force(m, f, x):
    x = x if x.requires_grad else x.detach().requires_grad_()
    return x + torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)[0]


def adversary(m, f, x):
    probe = x.detach().requires_grad_()
    return f(x + 0.1 * torch.autograd.grad(f(probe).sum(), probe)[0].sign())


def scales_its_gradient(m, f, x):
    (y := f(x)).register_hook(lambda g: g / (1 + g.norm()))
    return y.tanh()


def hooked(register, hook):
    getattr(layer := nn.Linear(WIDTH, WIDTH), register)(hook)
    return layer


STEADY = {
    **{
        f.__name__: lambda f=f: Layer(f)
        for f in (counts, remembers, averages, assigns_data, force, adversary, scales_its_gradient)
    },
    "centres": lambda: Layer(lambda m, f, x: f(x) - x.mean(0) / 2),
    "twice": lambda: Layer(lambda m, f, x: f(f(x).tanh()) + x),
    "checkpointed": lambda: Layer(lambda m, f, x: sg.checkpoint(f, x).sin()),
    "checkpointed force": lambda: Layer(lambda m, f, x: sg.checkpoint(force, m, f, x)),
    "in place": lambda: nn.LeakyReLU(0.3, inplace=True),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "forward hook": lambda: hooked("register_forward_hook", lambda _, x, y: y * x[0].cos()),
    "pre-hook": lambda: hooked("register_forward_pre_hook", lambda _, x: x[0].tanh()),
    "backward hook": lambda: nn.Sequential(
        hooked("register_full_backward_hook", lambda _, g, __: (g[0] * 2,)), nn.GELU()
    ),
}
EVERY = STEADY | {
    "dropout": nn.Dropout,
    "rrelu": lambda: nn.Sequential(nn.RReLU(), nn.GELU()),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "noise": lambda: Layer(lambda m, f, x: (f(x) + torch.randn_like(x)).sin()),
    "unrepeatable": lambda: Layer(lambda m, f, x: (f(x) * random.random()).sin()),
}


def chains(kinds):
    """Two in-place ops in a row are an error in plain autograd too."""
    names = st.lists(st.sampled_from(sorted(kinds)), min_size=2, max_size=6)
    return names.filter(lambda names: names.count("in place") < 2)


def build(names, training=True):
    torch.manual_seed(0)
    layers = []
    for name in names:
        layers += [nn.Linear(WIDTH, WIDTH)] * (name == "in place") + [EVERY[name]()]
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers).double().train(training)


def outcome(forward, model, x, second_order=False):
    torch.manual_seed(1)
    random.seed(1)
    x = x.clone().requires_grad_()
    loss = forward(forward(x).cos()).sin().mean()  # twice, so that state moves on
    if second_order:
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    state = [(m.calls, m.past) for m in model.modules() if isinstance(m, Layer)]
    return (
        loss,
        x.grad,
        [p.grad for p in model.parameters()],
        model.state_dict(),
        state,
        torch.rand(1),
    )


def right_or_named(names, ours, exact):
    try:
        found = ours()
    except sg.ReplayMismatch as error:
        found = str(error)
    if isinstance(found, str):
        assert "unrepeatable" in names, found
        assert "sin in Layer" in found
    else:
        assert_close(found, exact)


@given(chains(EVERY), st.integers(1, 4), st.booleans(), st.booleans())
def test_under_checkpoint(names, size, training, second_order):
    model, twin = build(names, training), build(names, training)
    x = torch.randn(5, WIDTH, dtype=torch.float64)

    def forward(x):
        for first in range(0, len(model), size):
            x = sg.checkpoint(model[first : first + size], x)
        return x

    exact = outcome(twin, twin, x, second_order)
    right_or_named(names, lambda: outcome(forward, model, x, second_order), exact)


@settings(max_examples=30)
@given(chains(EVERY), st.floats(1, 1.3), st.booleans())
def test_under_a_budget(names, slack, training):
    model, twin = build(names, training), build(names, training)
    x = torch.randn(512, WIDTH, dtype=torch.float64, requires_grad=True)
    with pytest.raises((ValueError, sg.ReplayMismatch), match=r"smallest|replay") as caught:
        sg.fit_budget(model, x, 0)
    is_named = caught.type is sg.ReplayMismatch  # and then it can still run with no replays
    assert "unrepeatable" in names or not is_named
    budget = 2**30 if is_named else int(slack * caught.value.smallest)
    fitted = sg.fit_budget(model, x, budget)
    exact = outcome(twin, twin, x.detach())
    with warnings.catch_warnings():  # the first call's loss has the second call in it
        warnings.filterwarnings("ignore", ".*exceeds its budget")
        right_or_named(names, lambda: outcome(fitted, model, x.detach()), exact)
    if "unrepeatable" not in names:
        model.zero_grad()
        fitted = sg.fit_budget(model, x, budget)  # which has not learned from those two calls
        assert trace_memory(lambda: fitted(x).square().mean().backward()).peak_bytes <= budget


@given(chains(STEADY), st.sampled_from([1, 3, WIDTH]))
def test_per_sample(names, size):
    model, x = build(names), torch.randn(size, WIDTH, dtype=torch.float64)
    state = copy.deepcopy(model.state_dict())
    arguments = model, lambda outputs, _: outputs.sin().sum(1), x, None
    found, norms = sg.per_sample_grads(*arguments), sg.per_sample_norms(*arguments)
    assert_close(model.state_dict(), state)
    for b in {0, size - 1}:
        twin = build(names)
        loss = twin(x[b : b + 1]).sin().sum()
        exact = torch.autograd.grad(loss, [*twin.parameters()], materialize_grads=True)
        norm = torch.cat([g.flatten() for g in exact]).norm()
        assert_close((tuple(g[b] for g in found.values()), norms[b]), (exact, norm))
