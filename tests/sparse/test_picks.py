import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.sparse.paths import force_path

LAYERS = {
    "linear": lambda policy: (sg.SparseGradLinear(3, 20, policy=policy), torch.randn(4, 3)),
    "conv1d": lambda policy: (sg.SparseGradConv1d(2, 10, 3, policy=policy), torch.randn(4, 2, 4)),
    "conv2d": lambda policy: (
        sg.SparseGradConv2d(2, 10, 2, policy=policy),
        torch.randn(4, 2, 3, 2),
    ),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def draws(layer, x, g, count):
    y = layer(x.requires_grad_())
    with sg.record(layer) as records:
        grads = [
            torch.autograd.grad(y, [x, layer.weight], g, retain_graph=True) for _ in range(count)
        ]
    flat = torch.stack([torch.cat([grad.flatten() for grad in pair]) for pair in grads])
    return flat, torch.stack([seen.mask for seen in records[""]]).flatten(2)


@each_layer
@pytest.mark.parametrize(
    ("pick", "unbiased"), [("sampled", True), ("top", False), ("random", False)]
)
def test_only_sampled_is_unbiased(make, pick, unbiased):
    layer, x = make(sg.Fixed(1.0))
    g = torch.randn_like(layer(x)) * torch.rand_like(layer(x))
    (exact,), _ = draws(layer, x, g, 1)
    layer.policy = sg.Fixed(0.2, pick=pick)
    grads, masks = draws(layer, x, g, 1000)
    standard_error = grads.std(0) / 1000**0.5
    assert bool(((grads.mean(0) - exact).abs() < 4.5 * standard_error + 1e-5).all()) == unbiased
    assert masks.float().mean().item() == pytest.approx(0.2, abs=0.005)


@given(st.integers(1, 59), st.floats(0, 1), st.floats(0, 1), st.sampled_from(["masked", "kernel"]))
def test_probabilities_match_a_search_for_the_cut(total, skew, zeros, path):
    g = torch.rand(1, 60) ** (10 * skew) * (torch.rand(60) > zeros)
    low, high = -700.0, 10.0
    for _ in range(60):
        middle = (low + high) / 2
        enough = (g.double() / torch.e**middle).clamp(max=1).sum() >= total
        low, high = (middle, high) if enough else (low, middle)
    p = (g.double() / torch.e**low).clamp(max=1).float()

    layer = sg.SparseGradLinear(1, 60, policy=sg.Fixed(total / 60, pick="sampled"))
    with sg.record(layer) as records, force_path(path):
        layer(torch.ones(1, 1)).backward(g)
    expected = (g / p).where(records[""][0].mask, 0)
    assert_close(layer.weight.grad.T, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("path", ["masked", "kernel"])
def test_sampled_has_the_variance_of_independent_draws(path, monkeypatch):
    """In a large gradient the entries share random numbers, which no sum of them may notice."""
    monkeypatch.setattr("sparsegrad_lab.sparse.selection.FEW", 0)
    layer = sg.SparseGradLinear(1, 8, policy=sg.Fixed(0.25, pick="sampled"))
    with force_path(path):
        _, masks = draws(layer, torch.randn(6, 1), torch.ones(6, 8), 2000)
    covariance = masks.flatten(1).float().T.cov()
    assert_close(covariance, 0.25 * 0.75 * torch.eye(48), atol=0.025, rtol=0)


@each_layer
def test_random_keeps_k_per_sample_and_favours_nothing(make):
    layer, x = make(sg.Fixed(0.25, pick="random"))
    _, masks = draws(layer, x, torch.randn_like(layer(x)), 400)
    assert masks.sum(2).eq(5).all()
    assert (masks.float().mean(0) - 0.25).abs().max() < 0.1


@each_layer
def test_shared_keeps_the_units_with_the_largest_sums(make):
    layer, x = make(sg.Fixed(0.3, pick="shared"))
    g = torch.randn_like(layer(x))
    sums = [g[:, unit].abs().sum().item() for unit in range(g.shape[1])]
    best = sorted(range(len(sums)), key=lambda unit: -sums[unit])[: round(0.3 * len(sums))]
    masked = torch.zeros_like(g)
    masked[:, best] = g[:, best]
    ours, _ = draws(layer, x, g, 1)
    layer.policy = sg.Fixed(1.0)
    assert_close(ours, draws(layer, x, masked, 1)[0])


@each_layer
@pytest.mark.parametrize("pick", ["random", "sampled", "shared"])
def test_a_seed_repeats_a_pick_and_a_full_budget_keeps_everything(make, pick):
    layer, x = make(sg.Fixed(0.3, pick=pick))
    g, results = torch.randn_like(layer(x)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(draws(layer, x, g, 1)[0])
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2]) == (pick == "shared")
    assert not draws(layer, x, 0 * g, 1)[0].any()

    layer.policy = sg.TinyProp(1, 1, 1, pick=pick)
    full, _ = draws(layer, x, g, 1)
    exact = torch.autograd.grad(sg.densify(layer)(x), [x, layer.weight], g)
    assert_close(full[0], torch.cat([grad.flatten() for grad in exact]))
