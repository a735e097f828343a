import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg


def leaves(count):
    return [torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def needed(trace):
    return [(node.op, node.state, node.n_required) for node in trace.needed]


def replayed(trace):
    return [node.op for node in trace.replayed]


def test_a_product_is_stored_and_its_activation_replayed():
    x, w = leaves(2)
    with sg.recompute() as trace:
        y = F.gelu(x @ w) @ w
    assert needed(trace) == [
        ("input", "Computed", 2),  # w
        ("input", "Computed", 1),
        ("mm", "Computed", 2),  # for GELU's backward, and for GELU's replay
        ("gelu", "Recompute", 1),
    ]
    assert (trace.needed[-1].parents, trace.needed[-1].bytes) == ((2,), 72)
    grads = torch.autograd.grad(y.sum(), [x, w])
    assert replayed(trace) == ["gelu"]
    assert_close(grads, torch.autograd.grad((F.gelu(x @ w) @ w).sum(), [x, w]))
    assert trace.needed == []


def test_strategy_none_and_overrides():
    (x,) = leaves(1)
    with sg.recompute("none") as trace:
        y = x.exp().sin()
    assert needed(trace) == [("exp", "Computed", 2)]
    with sg.recompute(overrides={"exp": "compute-bound", "mm": "memory-bound"}) as trace:
        y = (x.exp() @ x).sin()
    assert needed(trace) == [
        ("input", "Computed", 2),
        ("exp", "Computed", 3),
        ("mm", "Recompute", 1),
    ]
    assert_close(*(torch.autograd.grad(t.sum(), x) for t in (y, (x.exp() @ x).sin())))
    assert replayed(trace) == ["mm"]


def test_a_shared_node_is_replayed_once_and_parents_first():
    a, b = leaves(2)
    with sg.recompute() as trace:
        shared = a + b
        y = shared.sin() * shared.cos()
    assert needed(trace) == [
        ("input", "Computed", 1),
        ("input", "Computed", 1),
        ("add", "Recompute", 4),
        ("sin", "Recompute", 1),
        ("cos", "Recompute", 1),
    ]
    y.sum().backward()
    assert replayed(trace)[0] == "add"
    assert sorted(replayed(trace)) == ["add", "cos", "sin"]
    assert_close(a.grad, (2 * (a + b)).cos())
    assert trace.needed == []


def test_an_untracked_operand_makes_an_op_compute_bound():
    (x,), constant = leaves(1), torch.randn(3, 3)
    with sg.recompute() as trace:
        y = (x + constant.exp()).sin()
    assert needed(trace) == [("add", "Computed", 1)]
    y.sum().backward()
    assert replayed(trace) == []
    assert_close(x.grad, (x + constant.exp()).cos())


def test_additions_need_nothing_and_pin_nothing():
    (x,) = leaves(1)
    with sg.recompute() as trace:
        product = x @ x.detach()
        gone = weakref.ref(product.untyped_storage())
        y = product + x + x + x
        del product
    assert [node.op for node in trace.needed] == ["input"]
    assert gone() is None
    y.sum().backward()
    assert trace.needed == []


def test_one_leaf_everywhere_and_views():
    (x,) = leaves(1)

    def function():
        return ((x * x).T[1:] * x[:2]).reshape(-1)[::2].sin().sum()

    with sg.recompute() as trace:
        y = function()
    assert [state for op, state, _ in needed(trace) if op != "input"] == ["Recompute"] * 3
    assert_close(torch.autograd.grad(y, x), torch.autograd.grad(function(), x))


def test_a_parent_overwritten_inside_is_copied_first():
    x, w = leaves(2)

    def function():
        product = x @ w
        y = (product * 2).sin()
        return (y + product.relu_()).sum()

    with sg.recompute() as trace:
        y = function()
    assert_close(torch.autograd.grad(y, w), torch.autograd.grad(function(), w))
    assert replayed(trace) == ["mul"]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("view", [torch.conj, lambda t: t.as_subclass(Tagged)])
def test_a_result_overwritten_through_an_unusual_view_loses_its_recipe(view):
    x = torch.randn(3, dtype=torch.complex128, requires_grad=True)

    def function():
        view(y := x * 2).mul_(3)
        return y.sin().abs().sum()

    with sg.recompute():
        y = function()
    assert_close(torch.autograd.grad(y, x), torch.autograd.grad(function(), x))


@pytest.mark.parametrize("function", [lambda t: (t * 2).sin(), torch.sin])
def test_a_parent_changed_before_backward_is_an_error(function):
    x = leaves(1)[0].sum(0)
    with sg.recompute():
        y = function(x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_retain_graph_replays_once_and_no_backward_leaks_nothing():
    (x,) = leaves(1)
    gc.disable()
    try:
        with sg.recompute() as trace:
            product = x @ x
            gone = weakref.ref(product.untyped_storage())
            y = product.exp().sin().sum()
            del product
        first = torch.autograd.grad(y, x, retain_graph=True)
        assert_close(torch.autograd.grad(y, x, retain_graph=True), first)
        assert replayed(trace) == ["exp"]
        assert gone() is None  # the replayed value no longer needs its parent
        assert trace.needed
        del y
        assert trace.needed == []
    finally:
        gc.enable()


@pytest.mark.parametrize(("depth", "step"), [(4_000, torch.sin), (60, lambda t: t.sin() + t.cos())])
def test_long_chains_and_stacked_diamonds(depth, step):
    def function():
        y = x
        for _ in range(depth):
            y = step(y)
        return y.sum()

    (x,) = leaves(1)
    with sg.recompute() as abandoned:
        function()
    with sg.recompute() as trace:
        y = function()
    assert trace.stored_bytes == x.nbytes
    assert_close(torch.autograd.grad(y, x), torch.autograd.grad(function(), x))
    assert len(set(trace.replayed)) == len(trace.replayed) >= depth - 1
    assert trace.needed == abandoned.needed == []


OPS = [
    torch.add,
    torch.mul,
    torch.matmul,
    torch.maximum,
    lambda a, b: a.tanh(),
    lambda a, b: F.gelu(a.T),
    lambda a, b: F.dropout(a),
    lambda a, b: a.detach() * b,
    lambda a, b: (a + b).relu_(),
    lambda a, b: a.sin().mul_(2),
    lambda a, b: F.softmax(a, 0),
    lambda a, b: torch.cat([a, b])[::2],
    lambda a, b: a[0].expand(3, 3) * b.float(),
    lambda a, b: F.rrelu(a - b, training=True),
    lambda a, b: sg.checkpoint(torch.mul, a, b.sin()),
]


@given(
    st.lists(
        st.tuples(st.sampled_from(OPS), st.integers(0), st.integers(0)), min_size=1, max_size=14
    ),
    st.booleans(),
)
def test_random_graphs_equal_plain_autograd(program, inside):
    inputs = leaves(2)

    def gradients(y):
        slopes = torch.autograd.grad(y, inputs, create_graph=True)
        return slopes, torch.autograd.grad(sum(s.square().sum() for s in slopes), inputs)

    def function():
        torch.manual_seed(1)
        values = list(inputs)
        for op, first, second in program:
            values.append(op(values[first % len(values)], values[second % len(values)]))
        return sum(value.sin().sum() for value in values)

    with sg.recompute() as trace:
        y = function()
        ours = gradients(y) if inside else None
    ours = ours or gradients(y)
    assert_close(ours, gradients(function()))
    assert len(set(trace.replayed)) == len(trace.replayed)
    del y, ours
    assert trace.needed == []


@pytest.mark.parametrize("autocast", [False, True])
def test_an_unchanged_model(autocast, device):
    results, traces = [], []
    for context in (sg.recompute, torch.enable_grad):
        torch.manual_seed(1)
        layers = (
            nn.Conv1d(2, 4, 3),
            nn.BatchNorm1d(4),
            nn.SiLU(),
            nn.TransformerEncoderLayer(8, 2, 16),
        )
        model, x = nn.Sequential(*layers).to(device), torch.randn(3, 2, 10, device=device)
        with context() as trace, torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model(x).sin().sum()
        results.append((torch.autograd.grad(loss, list(model.parameters())), model.state_dict()))
        traces.append(trace)
    assert_close(*results)
    assert "silu" in replayed(traces[0])


def test_a_gelu_chain_keeps_half():
    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(32, 32), nn.GELU())))
    x = torch.randn(256, 32)
    plain, ours = (
        sg.measure(lambda f=f: f(x).sum().backward()) for f in (model, sg.recompute()(model))
    )
    assert plain.saved_bytes > 1.8 * ours.saved_bytes
    assert plain.peak_bytes > 1.6 * ours.peak_bytes


def test_bad_arguments_are_named():
    for arguments, message in [
        ({"strategy": "all"}, "strategy.*'balanced'.*'all'"),
        ({"overrides": {"gelu": "cheap"}}, "'memory-bound'.*'cheap'"),
        ({"overrides": {"GELU": "memory-bound"}}, "overrides.*'GELU'"),
    ]:
        with pytest.raises(ValueError, match=message), sg.recompute(**arguments):
            pass
    with (
        pytest.warns(UserWarning, match="linear.*addmm"),
        sg.recompute(overrides={"linear": "memory-bound"}),
    ):
        nn.Linear(2, 2)(torch.ones(1, 2))
