"""Every path gives the masked path's gradients, which are checked against a loop elsewhere."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import sparsegrad_lab as sg
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.sparse import paths
from sparsegrad_lab.sparse.paths import force_path

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

picks = st.sampled_from(["top", "random", "sampled", "shared"])
policies = st.builds(
    lambda low, pick: sg.TinyProp(low, min(1, 3 * low), 1, pick=pick), st.floats(0, 1), picks
)
needs = st.sampled_from([(True, True), (True, False), (False, True), (False, False)])


def backward(plain, x, g, policy, path=None, **options):
    layer = sg.sparsify(copy.deepcopy(plain), policy, dense_head=False, **options)
    leaves = [t for t in (x, *layer.parameters()) if t.requires_grad]
    torch.manual_seed(1)
    with sg.record(layer) as records:
        run = force_path(path)(torch.autograd.grad) if path else torch.autograd.grad
        return run(layer(x), leaves, g), records[""][0]


def keeps_all(seen, g):
    """Whether the policy gave every sample all of its entries, so that nothing was picked."""
    return (seen.ratio * g[0].numel()).round().clamp(min=1).min() == g[0].numel()


def assert_paths_agree(plain, shape, policy, wanted=(True, True), ties=False):
    plain.weight.requires_grad_(wanted[1])
    x = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]).requires_grad_(wanted[0])
    g = torch.randn(plain(x).shape[::-1]).permute(*range(len(shape))[::-1])  # not contiguous
    g = g.round() if ties else g
    expected, reference = backward(plain, x, g, policy, "masked")
    # Only units that the batch shares can be left out, and a group's filters must stay together.
    shared = g.shape[:-1] == (1,) or (policy.pick == "shared" and not keeps_all(reference, g))
    can_run = {"kernel": True, "narrow": shared and getattr(plain, "groups", 1) == 1}
    for path in ("kernel", "narrow"):
        grads, seen = backward(plain, x, g, policy, path)
        assert seen.path == (path if can_run[path] else "masked")
        assert torch.equal(seen.mask, reference.mask)
        for ours, exact in zip(grads, expected, strict=True):
            assert_close(ours, exact, rtol=0, atol=2e-5 * max(exact.abs().max().item(), 1))


@given(
    st.sampled_from([1, 2, 7, 40, 333, 700]),
    st.integers(1, 300),
    st.integers(1, 200),
    policies,
    needs,
    st.booleans(),
)
def test_linear(samples, inputs, outputs, policy, wanted, ties):
    assert_paths_agree(nn.Linear(inputs, outputs), (samples, inputs), policy, wanted, ties)


@given(st.data(), policies, needs, st.booleans())
def test_convolutions(data, policy, wanted, ties):
    dims, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))

    def per_dim(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    channels = [groups * data.draw(st.sampled_from([1, 3, 8, 37])) for _ in range(2)]
    geometry = per_dim(1, 4), per_dim(1, 3), per_dim(0, 3), per_dim(1, 2), groups
    mode = data.draw(st.sampled_from(["zeros", "circular"]))
    plain = (nn.Conv1d if dims == 1 else nn.Conv2d)(*channels, *geometry, padding_mode=mode)
    shape = data.draw(st.integers(1, 5)), channels[0], *per_dim(7, 12)
    assert_paths_agree(plain, shape, policy, wanted, ties)


@pytest.mark.parametrize(
    ("channels", "side", "options"),
    [
        ((150, 20), 5, {"kernel_size": 1}),  # several planes to a slab, and a short last slab
        ((40, 33), 2, {"kernel_size": 3, "padding": 1}),  # maps smaller than a register
        ((3, 8), 70, {"kernel_size": 7, "stride": 2, "padding": 3}),  # many tiles to an image
        ((17, 5), 3, {"kernel_size": 2, "padding": 9, "dilation": 5}),  # more padding than image
    ],
)
@pytest.mark.parametrize("pick", ["top", "sampled"])
def test_every_way_of_filling_the_buffer(channels, side, options, pick):
    plain = nn.Conv2d(*channels, **options)
    assert_paths_agree(
        plain, (130 if side < 9 else 3, channels[0], side, side), sg.Fixed(0.1, pick=pick)
    )


@given(st.data(), st.booleans(), policies, needs, st.booleans())
def test_kernels_under_autocast_sum_bfloat16_factors_in_float32(
    data, is_conv, policy, wanted, ties
):
    inputs, outputs = (data.draw(st.sampled_from([1, 7, 40, 201, 600])) for _ in range(2))
    samples = data.draw(st.sampled_from([1, 3] if is_conv else [1, 5, 530]))
    plain = nn.Conv1d(inputs, outputs, 2) if is_conv else nn.Linear(inputs, outputs)
    plain.weight.requires_grad_(wanted[1])
    plain.weight.data = plain.weight.data.bfloat16().float()
    x = torch.randn(samples, inputs, *[4] * is_conv).bfloat16().float().requires_grad_(wanted[0])
    g = torch.randn_like(plain(x))
    g = (g.round() if ties else g).bfloat16()
    exact, reference = backward(plain, x, g.float(), policy, "masked")
    with torch.autocast("cpu"):
        grads, seen = backward(plain, x, g, policy, "kernel")
    assert (seen.path, seen.gradient.dtype) == ("kernel", torch.bfloat16)
    assert torch.equal(seen.mask, reference.mask)
    for ours, expected in zip(grads, exact, strict=True):
        is_weight = wanted[1] and expected is exact[wanted[0]]  # the others end as bfloat16
        tolerance = 2e-5 * max(expected.abs().max().item(), 1)
        assert_close(ours, expected, rtol=0 if is_weight else 2**-8, atol=tolerance)


@pytest.mark.parametrize("pick", ["top", "shared"])
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_large_dense_products_by_onednn(monkeypatch, pick, wanted):
    monkeypatch.setattr(paths, "USES_ONEDNN", torch.backends.mkldnn.is_available())
    plain, x, g = nn.Linear(700, 600), torch.randn(150, 700), torch.randn(150, 600)
    plain.weight.requires_grad_(wanted[1])
    policy = sg.Fixed(0.55, pick=pick)
    layer = sg.sparsify(copy.deepcopy(plain), policy, dense_head=False)
    y = layer(x.requires_grad_(wanted[0]))
    assert count_flops(lambda: y.backward(g)) == 2 * sum(wanted) * x.numel() * (
        330 if pick == "shared" else 600
    )
    expected, _ = backward(plain, x, g, policy, "masked")
    grads = [t.grad for t in (x, *layer.parameters()) if t.requires_grad]
    assert_close(grads, list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("step", [9, 2, 1000])
@pytest.mark.parametrize("share", [0.001, 0.05, 0.6])
def test_a_long_row_whose_sample_misleads(step, share):
    """The kernel guesses a long row's cut from every ninth entry."""
    x, g = torch.randn(4, 20, requires_grad=True), torch.randn(4, 3000)
    g[:2, ::step] *= 100
    g[2, ::step], g[3] = 0, g[3].round()
    plain, policy = nn.Linear(20, 3000), sg.Fixed(share)
    ours, exact = (backward(plain, x, g, policy, path)[0] for path in ("kernel", "masked"))
    assert_close(ours, exact, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("width", [1024, 1030])
def test_a_gradient_that_is_streamed_to_memory_if_its_rows_are_aligned(width):
    assert_paths_agree(nn.Linear(width, 1100), (40, width), sg.Fixed(0.1))


@given(st.floats(0, 1), st.floats(0, 1), st.floats(0, 1), st.floats(0.1, 1), st.integers(0, 5))
def test_the_compiled_shares_are_the_policy_s_to_the_last_bit(a, b, zeta, decay, depth):
    policy = sg.TinyProp(min(a, b), max(a, b), zeta, decay=decay)
    gradients, seen = torch.randn(3, 6, 50) * torch.rand(3, 1, 1), []
    for path in ("kernel", "masked"):
        layer = sg.SparseGradLinear(2, 50, policy=policy, depth=depth)
        with sg.record(layer) as records, force_path(path):
            for g in gradients:
                layer(torch.ones(6, 2)).backward(g)
        seen.append([(use.Y_max, use.ratio.tolist(), use.K.tolist()) for use in records[""]])
    assert seen[0] == seen[1]


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_the_narrow_path_for_every_kind_of_layer(wanted):
    shared = sg.Fixed(0.3, pick="shared")
    assert_paths_agree(nn.Linear(9, 20), (5, 9), shared, wanted)
    assert_paths_agree(nn.Linear(9, 20), (1, 9), sg.Fixed(0.3), wanted)
    assert_paths_agree(nn.Conv1d(3, 10, 3, stride=2), (4, 3, 11), shared, wanted)
    assert_paths_agree(nn.Conv2d(3, 10, 3, padding=1), (4, 3, 7, 6), shared, wanted)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_large_layers_on_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_paths_agree(nn.Linear(1100, 900), (650, 1100), sg.Fixed(0.05))
        assert_paths_agree(nn.Conv2d(70, 30, 3, padding=1), (19, 70, 30, 31), sg.Fixed(0.05))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("pick", ["top", "random", "sampled", "shared"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_kernels_pass_non_finite_values_on(pick, bad):
    x, g = torch.randn(3, 70, requires_grad=True), torch.randn(3, 100)
    g[1, 5] = bad
    plain, policy = nn.Linear(70, 100), sg.Fixed(0.1, pick=pick)
    ours, exact = (backward(plain, x, g, policy, path)[0] for path in ("kernel", "masked"))
    assert not ours[1][5].isfinite().any()
    assert_close(ours, exact, equal_nan=True)


@pytest.mark.parametrize(
    ("size", "policy", "dtype", "path"),
    [
        (512, sg.Fixed(0.05), torch.float32, "kernel"),
        (512, sg.Fixed(0.03), torch.bfloat16, "kernel"),
        (512, sg.Fixed(0.9), torch.bfloat16, "masked"),
        (512, sg.Fixed(0.9), torch.float32, "masked"),
        (512, sg.Fixed(0.05), torch.float64, "masked"),
        (512, sg.Fixed(0.05, pick="shared"), torch.float64, "narrow"),
        (16, sg.Fixed(0.05), torch.float32, "masked"),
    ],
)
def test_the_path_follows_size_density_and_dtype(size, policy, dtype, path):
    x, g = torch.randn(2, 32, size, dtype=dtype)
    assert backward(nn.Linear(size, size, dtype=dtype), x, g, policy)[1].path == path


def test_double_backward_takes_the_torch_path():
    layer, x = (
        sg.SparseGradLinear(512, 512, policy=sg.Fixed(0.05)),
        torch.randn(32, 512, requires_grad=True),
    )
    g = torch.randn(32, 512)
    with sg.record(layer) as records:
        (slope,) = torch.autograd.grad(layer(x), x, g, create_graph=True)
    (seen,) = records[""]
    assert seen.path == "masked"
    exact = ((g * seen.mask) @ layer.weight).square().sum()
    assert_close(
        *(torch.autograd.grad(loss, layer.weight) for loss in (slope.square().sum(), exact))
    )


def test_a_gradient_penalty_under_autocast_reaches_every_weight():
    plain, x = sg.models.mlp([8], activation=nn.Tanh), torch.randn(4, 784, requires_grad=True)
    found = []
    for model in plain, sg.sparsify(copy.deepcopy(plain), sg.Fixed(1.0), dense_head=False):
        with torch.autocast("cpu"):
            y = model(x).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        found.append(
            torch.autograd.grad(slope.square().sum(), [model.fc1.weight, model.head.weight])
        )
    assert_close(*found, atol=1e-2, rtol=2e-2)


def weight_gradient(seed):
    draws = torch.Generator().manual_seed(seed)
    x, g = torch.randn(2, 64, 512, generator=draws)
    layer = sg.SparseGradLinear(512, 512, policy=sg.Fixed(0.05))
    # Autograd's engine refuses to run in a forked child, but the layer's backward can.
    output = layer(x)
    with torch.no_grad():
        return output.grad_fn.apply(g)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="a spawned worker cannot import this file")
def test_python_threads_and_loader_workers():
    expected = [weight_gradient(seed) for seed in range(8)]
    loader = DataLoader(range(8), None, num_workers=2, collate_fn=weight_gradient, timeout=120)
    for seed, from_worker in enumerate(loader):
        assert_close([from_worker, weight_gradient(seed)], [expected[seed]] * 2)
    # The threads come last: a child that is forked just as they end can hang in torch's product.
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(weight_gradient, range(8))), expected)


@pytest.mark.slow
def test_sliders_never_load_the_compiler():
    program = (
        "import sys; from sparsegrad_lab import labs\n"
        "labs.MaskLab(S_min=0.02, S_max=0.05); labs.RaceLab(); labs.SpeedLab()\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@given(st.sampled_from([0, 1, 5]), policies, st.sampled_from(["masked", "narrow", "kernel"]))
def test_a_row_sparse_gradient_holds_the_kept_rows(samples, policy, path):
    plain, x, g = (
        nn.Linear(70, 40),
        torch.randn(samples, 70, requires_grad=True),
        torch.randn(samples, 40),
    )
    expected, seen = backward(plain, x, g, policy, "masked")
    (x_grad, weight_grad, bias_grad), _ = backward(plain, x, g, policy, path, sparse_grad=True)
    assert weight_grad.indices()[0].tolist() == seen.mask.any(0).nonzero().flatten().tolist()
    assert_close((x_grad, weight_grad.to_dense(), bias_grad), expected, atol=1e-4, rtol=1e-4)


def test_a_row_sparse_gradient_with_no_rows_passes_zeros_on():
    plain, x = nn.Linear(70, 40), torch.randn(5, 70, requires_grad=True)
    policy = sg.Fixed(0.1, pick="sampled")
    for g in (torch.randn(5, 40), torch.zeros(5, 40)):  # the first leaves used memory about
        (x_grad, weight_grad, _), _ = backward(plain, x, g, policy, "kernel", sparse_grad=True)
    assert not x_grad.any()
    assert weight_grad.values().shape == (0, 70)


@pytest.mark.parametrize("autocast", [False, True])
def test_sgd_with_row_sparse_gradients_takes_the_same_steps(autocast):
    images, labels = sg.load_dataset("mnist")[0][:4]
    plain, states = sg.models.mlp([64, 64]), []
    for sparse_grad in (False, True):
        model = sg.sparsify(copy.deepcopy(plain), sg.Fixed(0.1), sparse_grad=sparse_grad)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for pair in ((0, 1), (2, 3)):
            optimizer.zero_grad()
            for i in pair:  # gradients accumulate
                with torch.autocast("cpu", enabled=autocast):
                    loss = nn.functional.cross_entropy(model(images[i : i + 1]), labels[i : i + 1])
                loss.backward()
            optimizer.step()
        assert model.fc1.weight.grad.is_sparse == sparse_grad
        states.append(model.state_dict())
    assert_close(*states)
