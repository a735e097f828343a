import copy
import io
import pickle
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.blocksparse import products
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory


def matrix(layer, gate=None):
    """The dense weight, block by block, with none of the layer's tables."""
    blocks, zero = iter(range(len(layer.weight))), layer.weight.new_zeros(layer.weight.shape[1:])

    def block():
        i = next(blocks)
        return layer.weight[i] * (1 if gate is None else gate[i])

    rows = [[block() if there else zero for there in row] for row in layer.layout.tolist()]
    return torch.cat([torch.cat(row, dim=1) for row in rows])


def gradients(y, g, leaves):
    return y, torch.autograd.grad(y, leaves, g, materialize_grads=True)


def layer_of(rows=3, columns=4, b=8, density=0.5, **options):
    return sg.BlockSparseLinear(sg.layouts.random(rows, columns, density), b, **options)


@given(
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from([1, 2, 3, 5, 8, 12, 16, 27, 32, 40]),
    st.sampled_from([(), (0,), (1,), (7,), (8,), (2, 0), (3, 9), (65,), (139,)]),
    st.sampled_from(["none", "learned", "passed", "constant"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_it_equals_the_dense_layer(path, rows, columns, b, leading, gating, bias, seed):
    torch.manual_seed(seed)
    layout = torch.rand(rows, columns) < torch.rand(())
    layer = sg.BlockSparseLinear(layout, b, bias, gated=gating == "learned")
    gate = torch.randn(len(layer.weight)) * (torch.rand(len(layer.weight)) < 0.6)
    passed = gate.requires_grad_(gating == "passed") if gating in ("passed", "constant") else None
    if gating == "learned":
        gate = layer.gate.detach().copy_(gate)
    gate = layer.gate if passed is None else passed
    x = torch.randn(*leading, 2 * columns * b, requires_grad=True)
    g = torch.randn(*leading, 2 * rows * b)[..., ::2]
    leaves = [x, *layer.parameters(), *[passed] * (gating == "passed")]

    dense = matrix(layer, gate)
    expected = gradients(F.linear(x[..., ::2], dense, layer.bias), g, leaves)
    assert_close(gradients(layer(x[..., ::2], passed), g, leaves), expected, atol=1e-3, rtol=1e-4)
    assert_close(layer.to_dense(passed), dense)


def test_the_path_fixture_decides_all_three_products(path, monkeypatch):
    kernels = Mock(wraps=products.kernels)
    calls = kernels.method_calls
    monkeypatch.setattr(products, "kernels", kernels)
    layer_of(gated=True)(torch.randn(5, 32, requires_grad=True)).sum().backward()
    assert len(calls) == (3 if path == "kernel" else 0)


def test_the_identity_in_blocks_of_two(path):
    linear = nn.Linear(4, 4, bias=False)
    nn.init.eye_(linear.weight)
    layer = sg.BlockSparseLinear.from_linear(linear, 2)
    layer(torch.ones(4)).sum().backward()
    assert layer.layout.tolist() == [[True, False], [False, True]]
    assert_close(layer.weight.grad, torch.ones(2, 2, 2))


@pytest.mark.parametrize("layout", [[[True, False], [False, False]], [[False] * 2] * 2])
def test_empty_rows_and_columns_give_zeros_and_the_bias(path, device, layout):
    layer = sg.BlockSparseLinear(layout, 3, gated=True, device=device)
    x = torch.randn(5, 6, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert_close(y[:, 3:], layer.bias[3:].expand(5, 3))
    assert not x.grad[:, 3:].any()
    assert layer.weight.grad.shape == layer.weight.shape


def test_closed_blocks_are_skipped_and_can_reopen(path):
    layer, x = layer_of(4, 4, gated=True), torch.randn(5, 32, requires_grad=True)
    one_product = 2 * 5 * 8 * 8
    with torch.no_grad():
        layer.gate[:6] = 0
    assert count_flops(lambda: layer(x).sum().backward()) == (2 + 2 + 8) * one_product
    assert layer.gate.grad[:6].all()
    assert not layer.weight.grad[:6].any()
    assert count_flops(lambda: layer(x, layer.gate > 0).sum().backward()) == 3 * 2 * one_product
    with torch.no_grad():
        layer.weight[:6] = torch.nan
    assert layer(x).isfinite().all()


def test_second_derivatives_see_closed_gates_too():
    layer = layer_of(2, 3, 2, dtype=torch.float64)
    x, gate = torch.randn(3, 6).double(), torch.tensor([0.0, 0.5, -2.0]).double()

    def call(x, weight, gate):
        return torch.func.functional_call(layer, {"weight": weight}, (x, gate))

    leaves = [t.detach().requires_grad_() for t in (x, layer.weight, gate)]
    assert torch.autograd.gradcheck(call, leaves)
    assert torch.autograd.gradgradcheck(call, leaves)


def test_the_dense_matrix_is_never_built(path):
    layer, x = layer_of(64, 64, 32, 0.02), torch.randn(8, 2048, requires_grad=True)
    assert trace_memory(lambda: layer(x).sum().backward()).peak_bytes < 0.1 * 4 * 2048**2


def test_initialisation_follows_each_row_s_fan_in():
    layer = sg.BlockSparseLinear(torch.ones(4, 4).tril().bool(), 64)
    for row, (weights, biases) in enumerate(
        zip(layer.to_dense().split(64), layer.bias.split(64), strict=True)
    ):
        bound = (64 * (row + 1)) ** -0.5
        assert 0.99 * bound < weights.abs().max() <= bound
        assert 0.8 * bound < biases.abs().max() <= bound


@pytest.mark.parametrize("density", [0.25, 0.5])
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_the_layout_travels_in_the_state_dict(path, density, start):
    saved, x, file = layer_of(gated=True), torch.randn(5, 32), io.BytesIO()
    nn.init.normal_(saved.gate)
    torch.save(saved.state_dict(), file)
    layer = layer_of(density=density, gated=True, device=start)
    if start == "cpu":
        layer(x).sum().backward()
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=start == "meta")
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(twin(x), F.linear(x, matrix(saved, saved.gate), saved.bias))
        twin(x).sum().backward()


@pytest.mark.parametrize("other", [{"b": 4}, {"rows": 4}])
def test_a_state_dict_that_does_not_fit_changes_nothing(other):
    layer = layer_of()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="must have shape"):
        layer.load_state_dict(layer_of(**other).state_dict())
    assert_close(layer.state_dict(), before)


def test_it_moves_and_casts_like_a_torch_layer(path, device):
    layout = sg.layouts.random(3, 4, 0.5)
    layer = nn.utils.skip_init(sg.BlockSparseLinear, layout, 8, device=device)
    layer.reset_parameters()
    assert torch.equal(layer.layout.cpu(), layout)
    x = torch.randn(5, 32, device=device, requires_grad=True)
    expected = F.linear(x, matrix(layer), layer.bias).relu()
    assert_close(layer(x).relu_(), expected)
    assert_close(torch.func.vmap(layer)(x).relu(), expected)
    with torch.inference_mode():
        assert_close(layer(x).relu(), expected)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    exact = torch.autograd.grad(layer(x).sum(), [x, layer.weight])
    assert_close(torch.autograd.grad(y.sum(), [x, layer.weight]), exact, atol=0.05, rtol=0.02)
    assert_close(layer.double()(x.double()).relu(), expected.double(), atol=1e-5, rtol=0)
    assert layer.to("meta")(x.double().to("meta")).shape == (5, 24)
    assert "blocks=6 of 12" in repr(layer)


def test_from_linear_keeps_the_largest_blocks_and_draws_nothing():
    linear = nn.Linear(8, 6)
    linear.bias.requires_grad_(False)
    with torch.no_grad():
        linear.weight[2:4, 6:8] *= 100
        linear.weight[4:6, 0:2] *= -100
    state = torch.get_rng_state()
    layer = sg.BlockSparseLinear.from_linear(linear, 2, 1 / 6, gated=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert layer.layout.nonzero().tolist() == [[1, 3], [2, 0]]
    assert_close(layer.to_dense(), linear.weight * torch.kron(layer.layout, torch.ones(2, 2)))
    assert not layer.bias.requires_grad
    assert layer.bias.data_ptr() != linear.bias.data_ptr()


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0, 1))
def test_builders_keep_the_density(rows, columns, density):
    count = max(round(density * (rows * columns)), density > 0)
    for build in (sg.layouts.random, sg.layouts.banded, sg.layouts.small_world):
        layout = build(rows, columns, density)
        assert (layout.shape, layout.dtype, layout.sum()) == ((rows, columns), torch.bool, count)
    in_row = sg.layouts.random(rows, columns, density).sum(1)
    assert in_row.max() - in_row.min() <= 1


def test_a_small_world_connects_sooner_than_a_band():
    def steps(layout):
        return next(n for n in range(1, 99) if layout.double().matrix_power(n).all())

    band = sg.layouts.banded(32, 32, 154 / 1024)
    assert torch.equal(band, torch.ones(32, 32).triu(-2).tril(2).bool())
    assert steps(band) == 16
    assert steps(sg.layouts.small_world(32, 32, 160 / 1024, rewire=0)) == 8
    assert steps(sg.layouts.small_world(32, 32, 160 / 1024)) <= 6


def edited_layout():
    layer = layer_of()
    layer.layout.fill_(True)
    layer(torch.ones(32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sg.BlockSparseLinear(torch.ones(3).bool(), 2), r"layout.*2-D.*\(3,\)"),
        (lambda: sg.BlockSparseLinear(torch.ones(3, 3), 2), r"layout.*boolean.*float32"),
        (lambda: sg.BlockSparseLinear("banded", 2), r"layout.*'banded'"),
        (lambda: layer_of(b=0), r"block_size.*got 0"),
        (lambda: layer_of(density=10), r"density.*got 10"),
        (lambda: sg.BlockSparseLinear.from_linear(nn.Linear(10, 8), 4), r"in_features=10.*=4.*12"),
        (lambda: sg.models.rnn(100, density=0.5), r"hidden=100.*block_size=32"),
        (lambda: layer_of()(torch.ones(2, 31)), r"\(2, 31\).*in_features=32"),
        (lambda: layer_of()(torch.ones(32).double()), r"input must be torch.float32.*float64"),
        (lambda: layer_of()(torch.ones(32), torch.ones(3, 4)), r"gate.*\(6,\).*\(3, 4\)"),
        (edited_layout, r"12 blocks needs a weight"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def sparse_layer(density):
    return sg.BlockSparseLinear(sg.layouts.random(4, 4, density), 4, gated=True)


def test_a_loaded_layout_holds_in_a_copy_and_under_inference_mode():
    source, target, x = sparse_layer(0.5), copy.deepcopy(sparse_layer(0.5)), torch.randn(3, 16)
    exact = F.linear(x, matrix(source), source.bias)
    target(x)
    target.load_state_dict(source.state_dict())
    assert_close(copy.deepcopy(target)(x), exact)
    with torch.inference_mode():
        target = sparse_layer(0.5)
        target.load_state_dict(source.state_dict())
        assert_close(target(x), exact)
    target = sparse_layer(0.5)
    for name, value in source.state_dict().items():
        getattr(target, name).data.copy_(value)
    assert_close(target(x), exact)


def test_loading_another_number_of_blocks_while_a_loss_is_alive(path):
    layer, source, x = sparse_layer(0.5), sparse_layer(0.25), torch.randn(3, 16)
    weight, loss = layer.weight, layer(x).sum()
    loss.backward()
    layer.load_state_dict(source.state_dict())
    for each in (layer, source):
        each(x).square().sum().backward()
    assert layer.weight is weight
    assert_close((weight.grad, layer.gate.grad), (source.weight.grad, source.gate.grad))
