"""A subclass of `Policy`, and a function for `pick`."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab.sparse.paths import force_path

LAYERS = {
    "linear": lambda: (nn.Linear(300, 200), torch.randn(3, 5, 300)),
    "conv1d": lambda: (nn.Conv1d(20, 12, 3), torch.randn(4, 20, 30)),
    "conv2d": lambda: (nn.Conv2d(20, 12, 3), torch.randn(4, 20, 9, 8)),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


class Root(sg.Policy):
    def share(self, Y, Y_max, depth):
        return 0.1 * np.sqrt(Y / Y_max)


class WithSettings(sg.Policy):
    def __init__(self, level):  # and no call of the base's
        self.level = level

    def share(self, Y, Y_max, depth):
        return self.level / (1 + depth)


def keep_largest(g, K):
    return g * (g.abs().argsort(1, descending=True).argsort(1) < K[:, None])


def first_doubled(g, K):
    for row, count in zip(g, K, strict=True):
        row[count:] = 0  # in place
    return 2 * g


def gradients(layer, x, g):
    x = x.clone().requires_grad_()
    with sg.record(layer) as records:
        found = torch.autograd.grad(layer(x), [x, layer.weight, layer.bias], g)
    return found, records.get("", [None])[0]


def sparse(plain, policy):
    return sg.sparsify(copy.deepcopy(plain), policy, dense_head=False)


@each_layer
@pytest.mark.parametrize("pick", [keep_largest, first_doubled])
def test_both_give_plain_autograd_s_gradients_for_what_they_keep(make, pick):
    plain, x = make()
    g = torch.randn_like(plain(x))
    is_linear = isinstance(plain, nn.Linear)
    g *= torch.rand(g.shape[:-1] if is_linear else len(g)).view(
        *g.shape[: 1 + is_linear], *[1] * (g.dim() - 1 - is_linear)
    )
    rows, before = g.flatten(0, 1) if is_linear else g.flatten(1), g.clone()
    Y = rows.abs().sum(1)
    K = (0.1 * (Y / Y.max()).sqrt() * rows.shape[1]).round().clamp(min=1).long()
    kept = pick(rows.clone(), K).view_as(g)

    ours, seen = gradients(sparse(plain, Root(pick=pick)), x, g)
    exact = *gradients(plain, x, kept)[0][:2], gradients(plain, x, g if is_linear else kept)[0][2]
    assert_close(ours, exact, atol=1e-4, rtol=1e-4)
    assert (seen.path, seen.K.tolist()) == ("kernel", K.tolist())
    assert torch.equal(seen.mask.flatten(), kept.flatten() != 0)
    assert torch.equal(g, before)


@each_layer
def test_the_path_follows_what_the_function_returns_and_not_K(make):
    plain, x = make()
    g = torch.randn_like(plain(x))
    for share, pick, path in (
        (0.01, lambda g, K: g, "masked"),
        (1.0, lambda g, K: g * (g.abs() > 2), "kernel"),
    ):
        ours, seen = gradients(sparse(plain, sg.Fixed(share, pick=pick)), x, g)
        assert seen.path == path
        assert_close(ours[:2], gradients(plain, x, pick(g, None))[0][:2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("wrong", "got"),
    [
        (lambda g: g[:, :3], r"shape \(4, 3\)"),
        (lambda g: None, "None"),
        (lambda g: g.numpy(), "array"),
        (lambda g: g > 0, "torch.bool"),
        (lambda g: g.index_fill(0, torch.tensor(2), torch.nan), "nan for sample 2"),
    ],
)
def test_a_wrong_result_names_the_function_and_changes_nothing(wrong, got):
    def mine(g, K):
        return wrong(g)

    layer = sg.SparseGradConv1d(2, 3, 1, policy=sg.Fixed(0.5, pick=mine))
    with pytest.raises(ValueError, match=rf"pick=mine must return .* \(4, 15\), got .*{got}"):
        layer(torch.randn(4, 2, 5)).sum().backward()
    assert (layer.Y_max, layer.weight.grad) == (0, None)


def test_the_function_s_own_error_says_how_it_was_called():
    layer = sg.SparseGradLinear(2, 3, policy=sg.Fixed(0.5, pick=lambda g: g))
    with pytest.raises(TypeError) as caught:
        layer(torch.randn(4, 2)).sum().backward()
    assert "(g, K), with g of (4, 3)" in caught.value.__notes__[0]


def test_a_rule_is_not_blamed_for_an_overflow_or_an_empty_batch():
    layer, g = sg.SparseGradLinear(2, 30, policy=Root(pick=keep_largest)), torch.randn(4, 30)
    layer(torch.randn(0, 2)).sum().backward()
    g[1, 2] = torch.inf
    for rows in (g, g[1:2]):
        (_, _, bias), seen = gradients(layer, torch.randn(len(rows), 2), rows)
        assert seen.mask.all()
        assert bias[2].isinf()


def test_a_policy_may_be_written_in_any_style():
    @dataclass
    class Data(sg.Policy):
        level: float

        def share(self, Y, Y_max, depth):
            Y /= Y_max
            return torch.full(Y.shape, self.level)

    class Picky(Root):
        def share(self, Y, Y_max, depth):
            return [0.2 for _ in Y]

        def pick(self, g, K):
            return keep_largest(g, K)

    plain, x, g = nn.Linear(5, 50), torch.randn(4, 5), torch.randn(4, 50)
    expected, reference = gradients(sparse(plain, sg.Fixed(0.2)), x, g)
    for policy in (WithSettings(0.2), Data(0.2), Picky()):
        ours, seen = gradients(sparse(plain, policy), x, g)
        assert_close((ours, seen.Y), (expected, reference.Y))


def test_a_rule_is_shown_pickled_and_checked():
    model = sg.sparsify(sg.models.mlp([8, 8]), Root(pick=keep_largest, decay=0.5))
    assert "policy=Root(pick=keep_largest, decay=0.5)" in repr(pickle.loads(pickle.dumps(model)))
    assert repr(WithSettings(0.2)) == "WithSettings(level=0.2)"
    assert issubclass(sg.TinyProp, sg.Policy)
    with pytest.raises(TypeError, match=r"abstract.*share"):
        sg.Policy()
    with pytest.raises(TypeError, match="an instance of your own subclass of Policy, got <class"):
        sg.sparsify(model, Root)
    with pytest.raises(ValueError, match=r"pick must be .* or a function\(g, K\), got 3"):
        Root(pick=3)
    with pytest.raises(ValueError, match="decay"):
        Root(decay=0)


@pytest.mark.parametrize("path", ["masked", "kernel", "narrow"])
@pytest.mark.parametrize("pick", ["top", "shared", keep_largest])
def test_fit_counts_the_kept_products_whichever_path_ran(path, pick):
    layers = nn.Conv1d(3, 40, 2), nn.Tanh(), nn.Flatten(), nn.Linear(160, 60), nn.Linear(60, 4)
    data = TensorDataset(torch.randn(50, 3, 5), torch.randint(4, (50,)))
    model = sg.sparsify(nn.Sequential(*layers), WithSettings(0.6))
    model[0].policy.pick = pick
    with force_path(path):
        history = sg.fit(model, data, epochs=2, progress=False, loss_fn=F.cross_entropy)
    conv, linear = 160 * 6, 2 * 60 * 160  # nobody wants the first layer's input gradient
    assert history.work == pytest.approx(2 * [(0.2 * conv + 0.3 * linear) / (conv + linear)])
    assert sg.fit(sg.densify(model), data, epochs=1, progress=False).work == [1]
