"""Each reading gives the library's results, trains a model, and stays a reading."""

import copy
import inspect
import pkgutil
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab import reference
from sparsegrad_lab.checkpointing.schedule import Action, Chain, Schedule, Stage, simulate
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.reference import (
    block_sparse,
    grid,
    per_sample,
    recompute,
    revolve,
    tiled_loss,
    tinyprop,
    update_in_backward,
)

sizes, shares = st.integers(1, 9), st.floats(0, 1)


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def backward(y, g, *leaves):
    """The output and the leaves' gradients, which are cleared afterwards."""
    y.backward(g)
    grads = [each.grad for each in leaves]
    for each in leaves:
        each.grad = None
    return [y.detach(), *grads]


def peak(step):
    return trace_memory(step).peak_bytes


def test_there_are_eight_readings_of_30_to_80_lines():
    names = [module.name for module in pkgutil.iter_modules(reference.__path__)]
    assert len(names) == 8
    for name in names:
        source = inspect.getsource(import_module(f"{reference.__name__}.{name}"))
        assert 30 <= len(source.splitlines()) <= 80, name
        assert max(map(len, source.splitlines())) <= 88, f"a notebook would wrap {name}"
        assert name in reference.__doc__


@given(sizes, sizes, st.integers(1, 40), shares, shares, shares, st.integers(0, 3))
def test_tinyprop(samples, inputs, outputs, one, other, zeta, depth):
    settings = min(one, other), max(one, other), zeta
    ours = tinyprop.TinyPropLinear(inputs, outputs, *settings, depth)
    theirs = sg.SparseGradLinear(inputs, outputs, policy=sg.TinyProp(*settings), depth=depth)
    theirs.load_state_dict(ours.state_dict())
    for scale in (0, 1, 5, 0.5):  # Y_max starts at 0, rises, and stays
        x, g = leaf(samples, inputs), scale * torch.randn(samples, outputs)
        assert_close(*(backward(m(x), g, x, m.weight, m.bias) for m in (ours, theirs)))
        assert ours.Y_max == pytest.approx(theirs.Y_max)


@given(sizes, sizes, sizes, sizes)
def test_the_grid(inputs, outputs, width, height):
    plain, x, g = nn.Linear(inputs, outputs), leaf(3, inputs), torch.randn(3, outputs)
    theirs = sg.GridLinear.from_linear(plain, width, height)
    y = grid.grid_linear(x, plain.weight, plain.bias, width, height)
    y, grad_x, grad_weight, grad_bias = backward(y, g, x, plain.weight, plain.bias)
    tiles = [tile for part in grad_weight.split(width, 1) for tile in part.split(height)]
    assert_close(
        [y, grad_x, *tiles, *grad_bias.split(height)],
        backward(theirs(x), g, x, *theirs.parameters()),
    )


@given(sizes, st.integers(1, 30), sizes)
def test_the_tiled_mlp(features, hidden, size):
    theirs, x, g = sg.GridMLP(features, hidden, size), leaf(3, features), torch.randn(3, features)
    leaves = x, *theirs.parameters()
    assert_close(
        backward(grid.grid_mlp(*leaves, size), g, *leaves), backward(theirs(x), g, *leaves)
    )


def test_the_tiled_mlp_peaks_as_low_as_the_library_s():
    theirs, x = sg.GridMLP(16, 1024, 64), torch.randn(512, 16)
    forwards = lambda x: grid.grid_mlp(x, *theirs.parameters(), 64), theirs, theirs.to_sequential()
    ours, library, plain = (peak(lambda f=f: f(x).sum().backward()) for f in forwards)
    assert ours < 1.5 * library < plain / 5


@given(st.lists(st.tuples(st.sampled_from(list(recompute.OPS)), sizes, sizes), max_size=12))
def test_recompute_on_any_graph(program):
    x, A, g = torch.randn(4, 4), leaf(4, 4), torch.randn(4, 4)

    def forward(run):
        values = [x, run("mm", x, A)]
        for name, *places in program:
            operands = [values[-place % len(values)] for place in places]
            if not any(operand.requires_grad for operand in operands[:1]):
                operands[0] = values[-1]
            if name != "add":  # torch would not save a factor that only the constant x needs
                operands = [values[1] if operand is x else operand for operand in operands]
            values.append(run(name, *operands[: 1 if name in ("sin", "cos") else 2]))
        total = values[1]
        for value in values[2:]:  # so that backward reaches every op
            total = run("add", total, value)
        return values[1:], total

    values, y = forward(recompute.run)
    with sg.recompute() as trace:
        _, expected = forward(lambda name, *operands: getattr(torch, name)(*operands))
    made = [node for node in trace.nodes if node.parents][: len(values)]
    assert [(v.node.n_required, v.node.value is None) for v in values] == [
        (node.n_required, node.state == "Recompute") for node in made
    ]
    assert_close(backward(y, g, A), backward(expected, g, A))
    assert not any(value.node.n_required for value in values)


def test_recompute_holds_as_little_as_the_library():
    x, weights = torch.randn(1024, 16), [leaf(16, 16) for _ in range(20)]

    def step(run):
        h = x
        for weight in weights:
            h = run("mm", h, weight)
            h = run("mul", run("sin", h), run("cos", h))
        h.sum().backward()

    plain = partial(step, lambda name, *operands: getattr(torch, name)(*operands))
    ours = peak(lambda: step(recompute.run))
    assert ours < 1.2 * peak(sg.recompute()(plain)) < peak(plain) / 2


@given(st.integers(1, 14), st.integers(1, 5))
def test_revolve(steps, slots):
    schedule = Schedule(tuple(Action(*move) for move in revolve.plan(steps, slots)))
    simulate(schedule, Chain([Stage()] * steps), slots)  # raises on an illegal move
    assert schedule.forward_calls == sg.revolve(steps, slots).forward_calls

    stages = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(steps)))
    x, g, calls = leaf(2, 3), torch.randn(2, 3), []
    expected = backward(stages(x), g, x, *stages.parameters())
    for stage in stages:
        stage.register_forward_hook(lambda *_: calls.append(1))
    assert_close(backward(revolve.run(stages, x, slots), g, x, *stages.parameters()), expected)
    assert len(calls) == schedule.forward_calls


def test_revolve_s_peak_follows_its_slots():
    stages = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(20)))
    x = torch.randn(4096, 8)
    for slots in (2, 5):
        held = peak(lambda slots=slots: revolve.run(stages, x, slots).sum().backward()) / x.nbytes
        assert slots < held < slots + 7  # one stage's backward pass, and the output


@given(sizes, sizes, sizes, st.floats(0.01, 10))
def test_per_sample(samples, inputs, hidden, max_norm):
    layers = per_sample.PerSampleLinear(inputs, hidden), per_sample.PerSampleLinear(hidden, 3)
    ours = nn.Sequential(layers[0], nn.Tanh(), layers[1])
    theirs = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 3))
    theirs.load_state_dict(ours.state_dict())
    x, labels = leaf(samples, inputs), torch.randint(3, (samples,))
    losses = partial(F.cross_entropy, reduction="none")
    problem = theirs, losses, x, labels

    assert_close(*(backward(losses(m(x), labels).sum(), None, x) for m in (ours, theirs)))
    each = [gradient for layer in layers for gradient in layer.gradients()]
    assert_close(each, list(sg.per_sample_grads(*problem).values()))
    assert_close(per_sample.clip(ours, max_norm), sg.per_sample_norms(*problem))
    clipped = {name: parameter.grad for name, parameter in ours.named_parameters()}
    assert_close(clipped, dict(sg.clipped_grads(*problem, max_norm)))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), sizes, sizes)
def test_block_sparse(rows, columns, b, steps, group_size):
    layout = sg.layouts.random(rows, columns, 0.6)
    ours = block_sparse.BlockLinear(layout, b, group_size)
    theirs = sg.BlockSparseLinear(layout, b, bias=False)
    theirs.weight = copy.deepcopy(ours.weight)
    x, g = leaf(steps, 2, columns * b), torch.randn(steps, 2, rows * b)

    with sg.group_param_grads(theirs, group_size) as trace:
        expected = backward(torch.stack([*map(theirs, x)]), g, x, theirs.weight)
    found = backward(torch.stack([*map(ours, x)]), g, x)
    assert len(ours.waiting) == len(trace.groups[-1].steps) % group_size
    ours.flush()
    assert_close([*found, ours.weight.grad], expected)


def learner(name):
    """A model of 16 features to 16 scores, its forward pass, and what follows backward."""
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    U, c, D, b = model.parameters()
    if name == "tinyprop":
        model[0] = tinyprop.TinyPropLinear(16, 32, 0.1, 0.5, 0.9, depth=1)
    elif name == "per_sample":
        model[0], model[2] = per_sample.PerSampleLinear(16, 32), per_sample.PerSampleLinear(32, 16)
        return model, model, lambda: per_sample.clip(model, 0.01)
    elif name == "block_sparse":
        cell = block_sparse.BlockLinear(sg.layouts.banded(4, 4, 0.7), 4, group_size=3)
        return cell, lambda x: cell(cell(x).tanh() + x), cell.flush
    run = recompute.run
    forwards = {
        "grid": lambda x: grid.grid_mlp(x, U, c, D, b, 5),
        "recompute": lambda x: run("mm", run("sin", run("mm", x, U.T)), D.T),
        "revolve": lambda x: revolve.run(model, x, 2),
    }
    return model, forwards.get(name, model), lambda: None


@pytest.mark.parametrize("name", [m.name for m in pkgutil.iter_modules(reference.__path__)])
def test_each_trains_a_small_model(name):
    model, forward, finish = learner(name)
    before, x = copy.deepcopy(model), torch.randn(48, 16)
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.03), x[:, :4].argmax(1)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(forward(x), labels).backward()
        finish()
        optimizer.step()
    assert (forward(x).argmax(1) == labels).float().mean() > 0.9
    assert not torch.equal(next(model.parameters()), next(before.parameters()))


@given(st.integers(2, 30), sizes, sizes, sizes)
def test_tiled_loss(rows, width, vocabulary, size):
    h, W, targets = leaf(rows, width), leaf(vocabulary, width), torch.randint(vocabulary, (rows,))
    targets[::3], g = -100, torch.randn(())
    ours = backward(tiled_loss.TiledLoss.apply(h, W, targets, size), g, h, W)
    assert_close(ours, backward(F.cross_entropy(h @ W.T, targets), g, h, W))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=4), st.integers(0, 2))
def test_adam_in_backward_with_shared_layers_and_an_earlier_micro_batch(order, earlier):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    copies = copy.deepcopy(layers)
    ours = update_in_backward.AdamInBackward(layers.parameters(), 0.1)
    theirs = partial(sg.step_in_backward, torch.optim.Adam(copies.parameters(), 0.1))
    for x in torch.randn(3, 5, 4):
        for model, stepping in (layers, ours.stepping), (copies, theirs):
            model[earlier](x).sin().sum().backward()
            with stepping():
                nn.Sequential(*(model[i] for i in order))(x).sin().sum().backward()
    assert_close(layers.state_dict(), copies.state_dict())
    assert all(p.grad is None for p in layers.parameters())
