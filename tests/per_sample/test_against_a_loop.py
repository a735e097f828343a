"""The three functions and the context manager, against a loop over samples."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsegrad_lab as sg

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
B = 4  # and so is every other size that could be mistaken for it


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def check(model, x, route, batch_dim=0):
    model, x = model.double(), x.double() if x.is_floating_point() else x
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    state, size = copy.deepcopy(model.state_dict()), x.shape[batch_dim]
    targets = torch.rand(size, dtype=torch.float64) + 0.5

    def loss_fn(outputs, targets):
        return outputs.movedim(batch_dim, 0).sin().unsqueeze(-1).flatten(1).sum(1) * targets

    expected = {name: [] for name, p in model.named_parameters() if p.requires_grad}
    losses = []
    for i in range(size):
        twin = copy.deepcopy(model)
        losses.append(loss_fn(twin(x.narrow(batch_dim, i, 1).clone()), targets[i : i + 1]).sum())
        losses[-1].backward()
        for name, grads in expected.items():
            parameter = twin.get_parameter(name)
            grads.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
    expected = {name: torch.stack(grads) for name, grads in expected.items()}
    norms = torch.cat([g.reshape(size, -1) for g in expected.values()], 1).norm(dim=1)
    limit = norms.median().item() + 1e-3
    clipped = {n: torch.tensordot((limit / norms).clamp(max=1), g, 1) for n, g in expected.items()}

    arguments = model, loss_fn, x, targets
    ours = sg.per_sample_grads(*arguments, batch_dim=batch_dim)
    assert ours.route == route, ours.reason
    assert_close(dict(ours), expected)
    assert_close(sg.per_sample_norms(*arguments, batch_dim=batch_dim), norms)
    sums = sg.clipped_grads(*arguments, limit, batch_dim=batch_dim)
    assert_close((dict(sums), sums.losses, sums.norms), (clipped, torch.stack(losses), norms))
    assert not sums.losses.requires_grad
    assert_close(model.state_dict(), state)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())

    def expand():
        with sg.expand_weights(model, size, loss_reduction="mean", batch_dim=batch_dim):
            loss_fn(model(x.clone()), targets).mean().backward()

    if route == "rules":
        expand()
        for name, grads in expected.items():
            found = model.get_parameter(name).grad_sample
            assert_close(torch.zeros_like(grads) if found is None else found, grads)
    else:
        with pytest.raises(RuntimeError, match="slower route"):
            expand()
        assert not any(hasattr(p, "grad_sample") for p in model.parameters())


@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_convolutions(data, dims, groups, size):
    def per_dim(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    padding = data.draw(st.sampled_from(["same", "valid", None])) or per_dim(0, 2)
    mode = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    stride = 1 if padding == "same" else per_dim(1, 2)
    options = per_dim(1, 3), stride, padding, per_dim(1, 2), groups, data.draw(st.booleans()), mode
    layer = [nn.Conv1d, nn.Conv2d, nn.Conv3d][dims - 1](2 * groups, 3 * groups, *options)
    check(layer, torch.randn(size, 2 * groups, *per_dim(5, 6)), "rules")


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 20), st.integers(0, 2))
def test_linear_layers_and_norms_with_the_batch_anywhere(leading, width, batch_dim):
    layers = (
        nn.Linear(4, width),
        nn.ReLU(inplace=True),
        nn.Linear(width, 3),
        nn.LayerNorm(3),
        nn.RMSNorm(3),
    )
    check(nn.Sequential(*layers), torch.randn(*leading, 4), "rules", batch_dim % len(leading))


@given(
    st.sampled_from([(3,), (3, 2), (2, 9), (3, 2, 2)]),
    st.sampled_from([None, 0, -1]),
    st.booleans(),
)
def test_embeddings(shape, padding_idx, by_frequency):
    layer = nn.Embedding(5, 3, padding_idx, scale_grad_by_freq=by_frequency)
    check(layer, torch.randint(5, shape), "rules")


def linear():
    return nn.Linear(B, B)


def attend(m, x):
    q, k, v = m.a(x).view(len(x), B, 3, 2, 2).permute(2, 0, 3, 1, 4)
    by_hand = (q @ k.mT).masked_fill(torch.ones(B, B).triu(1).bool(), -1e9).softmax(-1) @ v
    both = by_hand + F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return m.b(both.transpose(1, 2).flatten(2))[:, -1]


def tied(vocabulary=B, width=B):
    model = nn.Sequential(nn.Embedding(vocabulary, width), nn.Tanh(), nn.Linear(width, vocabulary))
    model[2].weight = model[0].weight
    return model


def with_statistics(norm):
    norm.running_mean.normal_()
    return norm.eval()


cube, ids = lambda: torch.randn(B, B, B), lambda: torch.randint(B, (B, B))
CASES = {
    "cnn": ("rules", lambda: torch.randn(B, 1, 28, 28), sg.models.cnn2d),
    "overwrites its input": ("rules", cube, lambda: Net(lambda m, x: m.a(x.mul_(2)), a=linear())),
    "overwrites, no rule": ("vmap", cube, lambda: Net(lambda m, x: m.a(x.mul_(2)), a=nn.PReLU())),
    "a slice of a data set": ("rules", lambda: torch.randn(20, B).double()[3:7], linear),
    "an aligned slice": ("rules", lambda: torch.randn(20, B).double()[8:12], linear),
    "group norm": ("rules", cube, lambda: nn.GroupNorm(2, B)),
    "instance norm": ("rules", cube, lambda: nn.InstanceNorm1d(B, affine=True)),
    "instance norm, tracked": (
        "rules",
        cube,
        lambda: with_statistics(nn.InstanceNorm1d(B, affine=True, track_running_stats=True)),
    ),
    "batch norm, frozen": ("rules", cube, lambda: with_statistics(nn.BatchNorm1d(B))),
    "layer norm, 2-D": ("rules", cube, lambda: nn.LayerNorm((B, B))),
    "tied": ("rules", ids, tied),
    "tied, large": ("rules", ids, lambda: tied(50, 30)),
    "looked up twice": (
        "rules",
        ids,
        lambda: Net(lambda m, x: m.a(x) * m.a(x.flip(1)), a=nn.Embedding(30, 9)),
    ),
    "reused": (
        "rules",
        cube,
        lambda: Net(lambda m, x: m.a(F.linear(m.a(x).tanh(), weight=m.a.weight)), a=linear()),
    ),
    "frozen and unused": (
        "rules",
        cube,
        lambda: Net(
            lambda m, x: m.b(m.a(x)), a=linear(), b=linear().requires_grad_(False), c=linear()
        ),
    ),
    "time first inside": (
        "rules",
        cube,
        lambda: Net(lambda m, x: m.a(x.transpose(0, 1)).sum(0), a=linear()),
    ),
    "batch merged with time": (
        "rules",
        cube,
        lambda: Net(lambda m, x: m.a(x.flatten(0, 1)).view(x.shape), a=linear()),
    ),
    "time merged with batch": (
        "rules",
        cube,
        lambda: Net(
            lambda m, x: m.a(x.transpose(0, 1).reshape(-1, 1, B)).view(B, len(x), -1).mean(0),
            a=nn.Conv1d(1, 2, 3),
        ),
    ),
    "steps": (
        "rules",
        cube,
        lambda: Net(lambda m, x: torch.stack([m.a(t) for t in x.unbind(1)], 1), a=linear()),
    ),
    "attention by hand": ("rules", cube, lambda: Net(attend, a=nn.Linear(B, 12), b=linear())),
    "torch's checkpoint": (
        "rules",
        cube,
        lambda: Net(
            lambda m, x: checkpoint(lambda t: m.a(m.a(t).tanh()).square(), x, use_reentrant=False),
            a=linear(),
        ),
    ),
    "reentrant checkpoint": (
        "rules",
        cube,
        lambda: Net(
            lambda m, x: checkpoint(m.a, x.requires_grad_(), use_reentrant=True), a=linear()
        ),
    ),
    "reentrant, no rule": (
        "loop",
        cube,
        lambda: Net(
            lambda m, x: checkpoint(m.a, x.requires_grad_(), use_reentrant=True), a=nn.PReLU()
        ),
    ),
    "our checkpoint": (
        "rules",
        cube,
        lambda: Net(lambda m, x: sg.checkpoint(m.a, x), a=nn.Sequential(linear(), nn.GELU())),
    ),
    "recompute": (
        "rules",
        cube,
        lambda: Net(sg.recompute()(lambda m, x: m.a(m.a(x).sin())), a=linear()),
    ),
    "positions": (
        "rules",
        cube,
        lambda: Net(lambda m, x: x * m.a(torch.arange(B)), a=nn.Embedding(B, B)),
    ),
    "positions and padding": (
        "rules",
        ids,
        lambda: Net(
            lambda m, x: m.b(x) * m.a(torch.arange(B)),
            a=nn.Embedding(B, B),
            b=nn.Embedding(B, B, 0),
        ),
    ),
    "bare parameter": (
        "rules",
        cube,
        lambda: Net(lambda m, x: m.a(x) * m.p, a=linear(), p=nn.Parameter(torch.ones(()))),
    ),
    "transposed weight": (
        "rules",
        cube,
        lambda: Net(lambda m, x: m.a(x) @ m.a.weight.T, a=linear()),
    ),
    "no rule, and padding": (
        "loop",
        ids,
        lambda: Net(lambda m, x: m.a(m.b(x)), a=nn.PReLU(), b=nn.Embedding(B, B, 0)),
    ),
    "transposed convolution": ("vmap", cube, lambda: nn.ConvTranspose1d(B, 2, 3)),
    "transformer": (
        "rules",
        cube,
        lambda: nn.TransformerEncoderLayer(B, 2, 8, 0.0, batch_first=True),
    ),
    "weight norm": ("rules", cube, lambda: nn.utils.parametrizations.weight_norm(linear())),
    "mixed before": ("vmap", cube, lambda: Net(lambda m, x: m.a(x + x.mean(0)), a=linear())),
    "mixed after": ("vmap", cube, lambda: Net(lambda m, x: m.a(x).flip(0) * x, a=linear())),
    "first sample used": ("vmap", cube, lambda: Net(lambda m, x: m.a(x)[:1] * x, a=linear())),
    "attention across samples": (
        "vmap",
        cube,
        lambda: Net(lambda m, x: (m.a(x[:, 0]) @ x[:, 1].T) @ x[:, 2], a=linear()),
    ),
    "gru": ("loop", cube, lambda: Net(lambda m, x: m.a(x)[0], a=nn.GRU(B, 3, batch_first=True))),
    "lstm": ("loop", cube, lambda: Net(lambda m, x: m.a(x)[0], a=nn.LSTM(B, 3, batch_first=True))),
    "sparse layer": (
        "loop",
        cube,
        lambda: sg.SparseGradLinear(B, 9, policy=sg.TinyProp(0.2, 0.7, 1)),
    ),
    "grid": ("loop", cube, lambda: sg.GridMLP(B, 6, 4)),
}


@pytest.mark.parametrize(("route", "inputs", "make"), CASES.values(), ids=CASES)
def test_models(route, inputs, make):
    check(make(), inputs(), route)


def test_a_parameter_held_outside_the_modules():
    model = Net(lambda m, x: F.linear(m.a(x), m.held[0]), a=linear())
    model.held = [model.a.weight]
    check(model, cube(), "loop")


def test_a_registered_rule_replaces_the_fallback(monkeypatch):
    check(nn.PReLU(B), cube(), "vmap")
    monkeypatch.setitem(sg.per_sample.rules.RULES, F.prelu, None)  # to be removed again

    @sg.register_rule(F.prelu)
    def prelu(g, input, weight):
        return {"weight": (g * input.clamp(max=0)).sum(2)}

    check(nn.PReLU(B), cube(), "rules")


@pytest.mark.parametrize(("spare", "route"), [(0, "loop"), (3000, "vmap")])
def test_the_fallback_works_in_chunks(monkeypatch, spare, route):
    monkeypatch.setattr("sparsegrad_lab.per_sample.fallback.LEAST_VMAP_BYTES", spare)
    check(nn.ConvTranspose1d(B, 2, 3), torch.randn(12, B, B), route)


def in_place(h, change):
    change(h)
    return h


def zeros(x, *shape):
    return torch.zeros(len(x), *shape, dtype=x.dtype)


# x is (samples, B, B). The model has a matrix w, a vector v, a number s, a table and a layer a.
USES = {
    "hand-written norm": lambda m, x: (1 + m.v) * x * x.square().mean(-1, keepdim=True).rsqrt(),
    "from the right": lambda m, x: (m.s - x) / (2 + m.v.square()) + 1 / (x.exp() + m.w.abs()),
    "in place": lambda m, x: (x * 2).mul_(m.s.detach()).add_(m.w).addcmul_(x, m.v),
    "two terms": lambda m, x: x + m.w + m.table.weight + (m.w + m.a.weight),
    "a mask token": lambda m, x: torch.where(x[..., :1] > 0, m.v, x),
    "merged with time": lambda m, x: (x.transpose(0, 1).flatten(0, 1) * m.v).view(B, -1, B).sum(0),
    "time first": lambda m, x: (x.transpose(0, 1) * m.w[:, None]).transpose(0, 1),
    "class token": lambda m, x: torch.cat([m.v.expand(len(x), 1, -1), x], 1).cumsum(1),
    "repeated token": lambda m, x: torch.cat([x, m.w[:1].repeat(len(x), 1, 2)[..., 1:-3]], 1),
    "repeated heads": lambda m, x: (
        x.flatten(0, 1)[:, None].bmm(m.w[..., None].repeat(len(x), 1, 1)).view(len(x), -1)
    ),
    "learned queries": lambda m, x: m.a(m.w.expand_as(x)) @ x,
    "shared queries": lambda m, x: (m.a(m.w).relu_()[None] @ x).softmax(-1),
    "token types": lambda m, x: x * m.table(zeros(x, B).long()),
    "a first state": lambda m, x: m.a(m.a(zeros(x, B)).tanh() + x[:, 0]),
    "positions, scaled in place": lambda m, x: x * m.table(torch.arange(B)).mul_(3),
    "interpolated positions": lambda m, x: (
        x * F.interpolate(m.w[None, :, :3], size=B, mode="linear")
    ),
    "attention bias": lambda m, x: F.scaled_dot_product_attention(
        x, x, x, m.table(torch.arange(B).outer(torch.arange(B)) % B)[..., 0]
    ),
    "addmm": lambda m, x: torch.addmm(m.v, x.flatten(0, 1), m.w).view(x.shape),
    "addmm onto the batch": lambda m, x: torch.addmm(x[:, 0], x[:, 1], m.w),
    "products": lambda m, x: (m.w @ x @ m.w.t()).tanh() @ m.v,
    "a vector as a layer": lambda m, x: F.linear(x, m.v),
    "einsum": lambda m, x: torch.einsum("...td,hkd->...hkt", x, m.w.view(2, 2, B)),
    "einsum, weight first": lambda m, x: torch.einsum("st, btd -> bsd", m.w, x),
    "part of a matrix": lambda m, x: sum(F.linear(x, w).sin() for w in m.w.chunk(2)),
    "low rank, merged": lambda m, x: F.linear(x, m.a.weight + m.w[:, :2] @ m.w[:2], m.a.bias),
    "a table that is indexed": lambda m, x: m.w[x.argmax(-1) - 2],
    "tied by a product": lambda m, x: m.table(x.argmax(-1))[:, :1] @ m.table.weight.T,
    "the last token": lambda m, x: m.a(x)[torch.arange(len(x)), x[:, 0].argmax(1)],
    "chosen tokens": lambda m, x: m.a(x)[:, [2, 0]].index_select(2, torch.tensor([1, 3])).tril(),
    "a penalty": lambda m, x: m.a(x) + m.w.norm(),
    "under a checkpoint": lambda m, x: checkpoint(
        lambda t, w: (t * m.v.exp()).sin() @ w, x, m.w.tanh(), use_reentrant=False
    ),
    "under ours": lambda m, x: sg.checkpoint(lambda t, w: (t * m.v.exp()) @ w, x, m.w.tanh()),
    "under recompute": sg.recompute()(lambda m, x: (x * m.v.exp() + m.w).sin() @ m.w.T),
}
FALLING_BACK = {
    "a weight for each place": lambda m, x: x * m.w[: len(x), None],
    "expanded along time": lambda m, x: x * m.v.expand(B, B),
    "equal rows along time": lambda m, x: x * m.a(torch.ones(B, B).double()),
    "samples in another order": lambda m, x: m.a(x)[torch.arange(len(x)).flip(0)] * x,
    "repeated samples": lambda m, x: m.a(x).repeat(2, 1, 1).roll(1, 0)[: len(x)] * x,
    "mixed, then scaled": lambda m, x: x.cumsum(0) * m.v,
    "added to a weight in place": lambda m, x: (m.w * 1)[None].repeat(1, 1, 1).add_(x[:1]) * x,
    "added to zeros in place": lambda m, x: x * in_place(zeros(x, B, B), lambda h: h.add_(m.w)),
    "assigned": lambda m, x: in_place(x * 2, lambda h: h.__setitem__((slice(None), 0), m.v)),
    "changed after its use": lambda m, x: (x + (w := m.w * 1)) * w.mul_(2),
}


def with_weights(function):
    shapes = {"w": (B, B), "v": (B,), "s": ()}
    weights = {name: nn.Parameter(torch.empty(shape)) for name, shape in shapes.items()}
    return Net(function, **weights, table=nn.Embedding(B, B), a=linear())


@pytest.mark.parametrize("samples", [1, 3, B])
@pytest.mark.parametrize("name", USES)
def test_weights_outside_any_rule(name, samples):
    check(with_weights(USES[name]), torch.randn(samples, B, B), "rules")


@pytest.mark.parametrize("name", FALLING_BACK)
def test_weights_that_cannot_be_told_apart_by_sample(name):
    model = with_weights(FALLING_BACK[name])
    check(model, cube(), "loop" if name == "added to a weight in place" else "vmap")


@given(st.randoms(), st.integers(2, 5))
@settings(max_examples=25)
def test_random_chains_of_such_uses(random, samples):
    steps = random.choices([*USES.values()], k=3)

    def chain(m, x):
        for step in steps:
            x = x + step(m, x).sin().flatten(1).mean(1)[:, None, None] * x.cos()
        return x

    check(with_weights(chain), torch.randn(samples, B, B), "rules")


@pytest.mark.parametrize(
    "options", [{}, {"kdim": 3, "vdim": 3}, {"add_bias_kv": True, "add_zero_attn": True}], ids=str
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_cross_attention_with_padding(options, need_weights):
    def attend(m, x):
        keys, padding = x[1:, :, : m.a.kdim].cos(), x[1:, :, 0].T > 0.5
        padding[:, 0] = False
        return m.a(x, keys, keys, padding, need_weights)[0]

    check(Net(attend, a=nn.MultiheadAttention(B, 2, **options)), cube(), "rules", batch_dim=1)


def test_results_share_no_memory():
    model = with_weights(USES["two terms"])
    found = sg.per_sample_grads(model, lambda y, _: y.sum((1, 2)), cube(), None)
    assert len({g.data_ptr() for g in found.values()}) == len(found)
    assert all(g.is_contiguous() for g in found.values())


def test_a_pruned_layer_keeps_no_expanded_weight():
    model, x = prune.random_unstructured(linear(), "weight", 0.5), torch.randn(3, B)
    with sg.expand_weights(model, 3):
        model(x).sum().backward()
    assert_close(model.weight_orig.grad_sample, x[:, None] * model.weight_mask)
    assert type(model.weight) is torch.Tensor
