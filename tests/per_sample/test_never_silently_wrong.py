"""Models on which one batched backward pass is not the loop's answer, and norms at their limits."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab._internal.torch_private import without_function_modes

B = 4
SCALES = torch.linspace(1, 2, B)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(B, B), nn.Linear(B, B), function
        self.norm = nn.BatchNorm1d(B).eval()
        self.norm.running_mean.normal_()
        self.view, self.views = self.a.weight.t(), [self.b.weight[0]]

    def forward(self, x):
        return self.function(self, x)


def loss_fn(outputs, _):
    return outputs.sin().flatten(1).sum(1)


def loop(model, x):
    names, parameters = zip(*model.named_parameters(), strict=True)
    losses = (loss_fn(model(sample[None].clone()), None).sum() for sample in x)
    options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
    each = [torch.autograd.grad(loss, parameters, **options) for loss in losses]
    return dict(zip(names, map(torch.stack, zip(*each, strict=True)), strict=True))


def hooked(hook):
    def forward(m, x):
        (h := m.a(x)).register_hook(hook)
        return m.b(h.tanh())

    return forward


def with_backward(backward):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    Custom.backward = staticmethod(lambda ctx, g: backward(g))
    return lambda m, x: m.b(Custom.apply(m.a(x)).tanh())


def slope(m, x, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, **options)[0]


def inner_backward(m, x):
    m.a(x).sum().backward()
    return m.b(x)


def zero_where_small(g):
    g = g.clone()
    g[g.abs() < 0.1] = 0
    return g


def slope_of_a_weight(m, x):
    return m.b(x) * torch.autograd.grad(m.a(x).sin().sum(), m.a.weight)[0].norm()


def foreach(m, x):
    h = m.a(x) * 1
    torch._foreach_add_([h], [h.detach().mean(0)])
    return h


class ClippedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g.clamp(-0.1, 0.1))


def hook_on_a_weight(m, x):
    with m.a.weight.register_hook(lambda g: g):
        return m.a(x)


MODELS = {
    "adversarial step": (None, lambda m, x: m.b(m.a(x + 0.1 * slope(m, x).sign()))),
    "a slope that is detached": (
        None,
        lambda m, x: m.a(slope(m, x, create_graph=True).detach()),
    ),
    "backward inside": (None, inner_backward),
    "a hook that clamps": ("rules", hooked(lambda g: g.clamp(-0.1, 0.1))),
    "a hook on each row": ("rules", hooked(lambda g: g / g.norm(dim=-1, keepdim=True))),
    "reversed gradient": ("rules", with_backward(lambda g: -2 * g)),
    "batch norm, batch last": (
        "rules",
        lambda m, x: m.norm(m.a(x).permute(2, 1, 0)).permute(2, 1, 0),
    ),
    "masked in place": ("rules", with_backward(zero_where_small)),
    "a constant as long as the batch": ("rules", with_backward(lambda g: g * SCALES)),
    "a hook that only makes a view": (None, hooked(lambda g: g[:1].expand_as(g))),
    "a step along the batch's slope": (None, lambda m, x: m.a(x + F.normalize(slope(m, x), dim=0))),
    "the slope of a weight": (None, slope_of_a_weight),
    "gradient penalty": (None, lambda m, x: m.a(x) + slope(m, x, create_graph=True).square()),
    "stored view": (None, lambda m, x: m.a(x) @ m.view),
    "view in a list": (None, lambda m, x: m.b(x) + m.views[0]),
    "a hook that normalises": (None, hooked(lambda g: g / g.norm())),
    "a hook that centres": (None, hooked(lambda g: g - g.mean(0) / 2)),
    "a hook that picks": (None, hooked(lambda g: g + g[0])),
    "a Function that mixes": (None, with_backward(lambda g: g.cumsum(0))),
    "a Function that flattens": (None, with_backward(lambda g: g / g.flatten().abs().max())),
    "a hook on a weight": (None, hook_on_a_weight),
    "sparse": (None, lambda m, x: m.a(x) * torch.sparse.sum(x.to_sparse(), 0).to_dense()),
    "foreach": (None, foreach),
    "a Function of a weight that is used twice": (
        None,
        lambda m, x: (x * (w := ClippedGradient.apply(m.a.bias) * m.b.bias)).sin() + w,
    ),
    "one bias for all outputs": (None, lambda m, x: F.linear(x, m.a.weight, m.b.bias[:1])),
}


@pytest.fixture
def doubles():
    """In float32, a batch and a loop differ by a rounding error that depends on the machine."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("doubles")
@pytest.mark.parametrize("name", MODELS)
def test_the_three_functions_give_the_loop_s_answer(name):
    route, forward = MODELS[name]
    model, x = Net(forward), torch.randn(B, B, B)
    found = sg.per_sample_grads(model, loss_fn, x, None, verify=True)
    norms = sg.per_sample_norms(model, loss_fn, x, None)
    clipped = sg.clipped_grads(model, loss_fn, x, None, 0.5)
    assert all(p.grad is None for p in model.parameters())
    exact = loop(model, x)
    exact_norms = torch.cat([g.flatten(1) for g in exact.values()], 1).norm(dim=1)
    scale = (0.5 / exact_norms).clamp(max=1)
    assert_close((dict(found), norms), (exact, exact_norms))
    assert_close(dict(clipped), {k: torch.tensordot(scale, g, 1) for k, g in exact.items()})
    assert (found.route == "rules") == (route == "rules"), found.reason


@pytest.mark.parametrize("name", MODELS)
def test_expand_weights_gives_it_or_refuses(name):
    route, forward = MODELS[name]
    model, x = Net(forward), torch.randn(B, B, B)

    def run():
        with sg.expand_weights(model, B):
            loss_fn(model(x), None).sum().backward()

    if route is None:
        with pytest.raises(RuntimeError, match=r"per_sample_grads.* a slower route"):
            run()
        assert not hasattr(model.a.weight, "grad_sample")
    else:
        run()
        assert_close(model.a.weight.grad_sample, loop(model, x)["a.weight"])


def test_a_gradient_penalty_beside_the_model_is_refused():
    model, x = nn.Linear(1, 1), torch.ones(2, 1, requires_grad=True)
    with pytest.raises(RuntimeError, match="gradient penalty"), sg.expand_weights(model, 2):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()


def test_a_hook_is_followed_where_it_calls_no_torch_function():
    """As it does with TorchScript or an extension, whose ops no function mode would see."""

    def hook(g):
        with without_function_modes():
            return g / g.norm()

    model = Net(hooked(hook))
    with pytest.raises(RuntimeError, match="comes through a hook"), sg.expand_weights(model, B):
        loss_fn(model(torch.randn(B, B)), None).sum().backward()


def test_two_models_are_expanded_at_once():
    models, x = [Net(lambda m, x: m.b(m.a(x).tanh())) for _ in range(2)], torch.randn(B, B)
    with sg.expand_weights(models[0], B), sg.expand_weights(models[1], B):
        for model in models:
            loss_fn(model(x), None).sum().backward()
    for model in models:
        assert_close(model.a.weight.grad_sample, loop(model, x)["a.weight"])


def test_a_hook_on_a_parameter_sees_each_sample():
    model, x = Net(lambda m, x: m.a(x)), torch.randn(B, B)
    model.a.weight.register_hook(lambda g: g / g.norm())
    found = sg.per_sample_grads(model, loss_fn, x, None)
    assert (found.route, "hook" in found.reason) == ("loop", True)
    assert_close(dict(found), loop(model, x))


def test_a_sequence_of_no_tokens_has_zero_gradients():
    model = nn.Sequential(nn.Embedding(2, 3), nn.Linear(3, 3))
    with sg.expand_weights(model, 1, batch_dim=1):
        model(torch.zeros(0, 1, dtype=torch.long)).sum().backward()
    for p in model.parameters():
        assert_close(p.grad_sample, torch.zeros(1, *p.shape))


@pytest.mark.parametrize("function", [sg.per_sample_grads, sg.per_sample_norms, sg.clipped_grads])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x) / len(x),
        lambda m, x: m.a(x / x.abs().max().item()),
        lambda m, x: (
            F.dropout(m.a(x), training=m.training) * torch.arange(1.0, len(x) + 1)[:, None]
        ),
    ],
    ids=["size", "number", "place"],
)
def test_verify_finds_what_following_the_batch_cannot(function, forward):
    arguments = (
        Net(forward),
        loss_fn,
        torch.randn(B, B),
        None,
        *[1.0][: function is sg.clipped_grads],
    )
    assert function(*arguments).route != "rules"
    with pytest.raises(RuntimeError, match=r"'a\.weight' for sample \d differs.*batch's size"):
        function(*arguments, verify=True)


def test_verify_changes_no_result_and_says_when_it_cannot_tell():
    model, x = nn.Sequential(nn.Linear(B, B), nn.Dropout(), nn.Linear(B, B)), torch.randn(9, B)
    results = []
    for verify in (False, True):
        torch.manual_seed(1)
        results.append(sg.per_sample_norms(model, loss_fn, x, None, verify=verify))
    assert_close(*results)
    assert model.training
    with pytest.raises(ValueError, match="needs the same random numbers"):
        sg.per_sample_norms(
            Net(lambda m, x: m.a(x) * random.random()), loss_fn, x, None, verify=True
        )


def summed(outputs, _):
    return outputs.flatten(1).sum(1)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float16, 150),
        (torch.float16, 1e4),
        (torch.bfloat16, 1e25),
        (torch.float32, 1e30),
        (torch.float32, 1e-30),
        (torch.float64, 1e200),
    ],
)
def test_norms_neither_overflow_nor_underflow(dtype, size, steps):
    model, unit = nn.Linear(64, 64, bias=False, dtype=dtype), torch.rand(2, steps, 64).double()
    x = (size * unit).to(dtype)
    exact = 8 * (x.double() / size).sum(1).norm(dim=1)
    norms = sg.per_sample_norms(model, summed, x, None)
    assert_close(norms.double() / size, exact, rtol=1e-5, atol=0)
    clipped = sg.clipped_grads(model, summed, x[:1], None, size / 100)["weight"]
    assert clipped.dtype == dtype
    assert 0.0099 < (clipped.double() / size).norm() < 0.0100001


class Pair(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x[:, 0]) - self.layer(x[:, 1])


@pytest.mark.parametrize("apart", [1, 0.1, 1e-3, 0])
def test_uses_that_cancel_leave_the_true_norm_and_clipping_holds(apart):
    model = Pair(nn.Linear(64, 64))
    x = 1000 * torch.randn(B, 1, 64) + apart * torch.randn(B, 2, 64)
    x[0] = torch.randn(2, 64)  # one sample that does not cancel, among those that do

    def loss(outputs, _):
        return outputs @ torch.linspace(-1, 1, 64)

    exact = (x[:, 0] - x[:, 1]).double().norm(dim=1) * torch.linspace(-1, 1, 64).norm()
    assert_close(sg.per_sample_norms(model, loss, x, None).double(), exact, rtol=0.01, atol=2e-3)
    for sample in x.split(1):
        assert sg.clipped_grads(model, loss, sample, None, 1e-4)["layer.weight"].norm() <= 1.0001e-4


def test_a_table_and_an_output_layer_that_cancel():
    key, ids = 1000 * torch.randn(30), torch.zeros(B, 1, dtype=torch.long)

    def forward(m, ids):
        other = key + 0.01 + ids[..., None]
        return (m.table(ids) @ key)[..., None] - F.linear(other, m.table.weight)[..., :1]

    model = Net(forward)
    model.table = nn.Embedding(40, 30)
    norms = sg.per_sample_norms(model, summed, ids, None)
    assert norms.route == "rules"
    assert_close(norms, (key + 0.01 - key).norm().expand(B))


def test_gradients_that_vanish_in_a_deep_model_are_not_multiplied_out(monkeypatch):
    model = nn.Sequential(*(m for _ in range(30) for m in (nn.Linear(8, 8), nn.Sigmoid())))
    x = torch.randn(B, 8)
    exact = loop(model, x)
    assert 0 < exact["0.weight"].abs().max() < 1e-20
    monkeypatch.setattr("sparsegrad_lab.per_sample.grad_sample.one_sample", None)
    norms = torch.cat([g.flatten(1) for g in exact.values()], 1).norm(dim=1)
    assert_close(sg.per_sample_norms(model, loss_fn, x, None), norms)


def test_a_weight_whose_data_is_assigned_has_its_new_values():
    def constrained(m, x):
        m.b.weight.data = m.b.weight.data.clamp(-0.1, 0.1)
        return m.b(m.a(x))

    model, x = Net(constrained), torch.randn(B, B)
    assert_close(dict(sg.per_sample_grads(model, loss_fn, x, None)), loop(model, x))


def test_a_refusal_does_not_stick_to_a_model():
    model, x = Net(lambda m, x: F.dropout(m.a(x)).cumsum(0)), torch.randn(B, B)
    results = []
    for _ in range(2):  # the second call is refused sooner
        torch.manual_seed(1)
        results.append(sg.per_sample_norms(model, loss_fn, x, None))
    assert_close(*results)
    model.function = lambda m, x: m.a(x)
    assert sg.per_sample_norms(model, lambda y, _: y.sum(1) * SCALES, x, None).route == "rules"


def test_lazy_layers():
    model, x = nn.LazyLinear(2), torch.randn(B, 3)
    with pytest.raises(ValueError, match="lazy layer"), sg.expand_weights(model, B):
        pass
    assert_close(dict(sg.per_sample_grads(model, loss_fn, x, None)), loop(model, x))


def test_inference_mode_and_mixed_dtypes():
    model, x = Net(lambda m, x: m.b(m.a(x).double())), torch.randn(B, B)
    model.b.double()
    exact = loop(model, x)
    with torch.inference_mode():
        found = sg.clipped_grads(model, loss_fn, x.clone(), None, 1e9)
    assert_close(dict(found), {name: g.sum(0) for name, g in exact.items()})


def test_state_that_is_no_buffer_starts_afresh_for_each_sample():
    def counting(m, x):
        m.count += 1
        return m.a(x) @ m.view * m.count.clone()

    model, x = Net(counting), torch.randn(B, B)
    model.count = torch.zeros(())
    found = sg.per_sample_grads(model, loss_fn, x, None)
    assert model.count == 0
    model.function = lambda m, x: m.a(x) @ m.view
    assert_close(dict(found), loop(model, x))


def test_words_are_counted_within_a_sample_when_the_batch_is_flattened():
    model = Net(lambda m, ids: m.table(ids.flatten()).view(len(ids), -1))
    model.table, ids = nn.Embedding(3, 2, scale_grad_by_freq=True), torch.randint(3, (B, 6))
    assert_close(dict(sg.per_sample_grads(model, loss_fn, ids, None)), loop(model, ids))


def test_verify_allows_for_rounding_where_the_model_fits_its_targets():
    model, x = sg.models.mlp([64]), torch.randn(32, 784)
    targets = model(x).detach()
    norms = sg.per_sample_norms(
        model, lambda y, t: (y - t).square().sum(1), x, targets, verify=True
    )
    assert norms.max() < 1e-3


def test_assigning_data_is_kept_from_vmap():
    def assigning(m, x):
        m.norm.running_var.data = m.norm.running_var * 2
        return m.norm(m.a(x)) - x.mean(0)

    assert sg.per_sample_grads(Net(assigning), loss_fn, torch.randn(B, B), None).route == "loop"
