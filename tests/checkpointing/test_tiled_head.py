"""Logits that are put off: their loss, their gradients, and whoever reads them after all."""

import copy
import io
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.checkpointing.head.deferred import Deferring, MemoryLimit
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory

B, T, V = 3, 11, 50


def problem(dtype=torch.float64):
    x, layer = torch.randn(B, T, 5, dtype=dtype, requires_grad=True), nn.Linear(5, V, dtype=dtype)
    targets = torch.randint(V, (B, T)).masked_fill(torch.rand(B, T) < 0.2, -100)
    return x, layer, targets


def both(use, x, layer):
    """`use(logits)` on deferred logits and on plain ones, and whether the former were made."""
    with Deferring({id(layer.weight): "head"}, MemoryLimit()) as mode:
        logits = layer(x)
    return use(logits), use(layer(x)), bool(mode.read)


def gradients(result, x, layer, **options):
    g = torch.rand(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(result, [x, *layer.parameters()], g, **options)


SHAPES = [
    lambda y, t: (y.view(-1, V), t.view(-1)),
    lambda y, t: (y[..., :-1, :].contiguous().view(-1, y.size(-1)), t[:, 1:].reshape(-1)),
    lambda y, t: (y[:, :-1].reshape(-1, y.shape[-1]), t[:, 1:].flatten()),
    lambda y, t: (y.transpose(1, 2), t),
    lambda y, t: (y.permute(1, 2, 0)[::2], t.T[::2]),
    lambda y, t: (y.mT[1:], t[1:]),
    lambda y, t: (y[:, -1], t[:, -1]),
    lambda y, t: (torch.flatten(y.transpose(0, 1), 0, 1), t.T.flatten()),
]
ARITHMETIC = [
    lambda y: y,
    lambda y: y.double().to(y.device),
    lambda y: 3 * torch.tanh(y / 3),
    lambda y: y + torch.linspace(0, 1, V)[None],
]


@pytest.mark.parametrize("seed", range(60))
def test_any_cross_entropy_of_any_view_is_tiled_and_right(seed):
    torch.manual_seed(seed)
    choose, (x, layer, targets) = random.Random(seed).choice, problem()
    shape, arithmetic = SHAPES[seed % len(SHAPES)], choose(ARITHMETIC)
    options = {
        "reduction": choose(["mean", "sum", "none"]),
        "weight": choose([None, torch.rand(V, dtype=torch.float64)]),
        "label_smoothing": choose([0.0, 0.2]),
    }
    loss_fn = choose([partial(F.cross_entropy, **options), nn.CrossEntropyLoss(**options)])
    ours, plain, made = both(lambda y: loss_fn(*shape(arithmetic(y), targets)), x, layer)
    assert_close(ours, plain)
    for _ in range(2):
        assert_close(*(gradients(y, x, layer, retain_graph=True) for y in (ours, plain)))
    assert not made


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 0, 3])
@pytest.mark.parametrize("scale", [1, 300])
def test_the_loss_in_place_is_right_for_huge_and_masked_logits(reduction, ignored, scale):
    x, layer, targets = problem()
    with torch.no_grad():
        layer.weight.mul_(scale)
        layer.bias[-1] = -torch.inf
    targets = targets.clamp(max=V - 2).masked_fill(targets < 0, ignored)
    loss_fn = partial(F.cross_entropy, target=targets, ignore_index=ignored, reduction=reduction)
    ours, plain, made = both(lambda y: loss_fn(y.mT), x, layer)
    assert_close((ours, gradients(ours, x, layer)), (plain, gradients(plain, x, layer)))
    assert not made


@pytest.mark.parametrize("target", [V, -1])
def test_a_target_that_is_no_class_gets_torch_s_own_error(target):
    x, layer, _ = problem()
    with Deferring({id(layer.weight): "head"}, MemoryLimit()) as mode:
        logits = layer(x)
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds"):
        F.cross_entropy(logits.mT, torch.full((B, T), target))
    assert not mode.read


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return 2 * y

    @staticmethod
    def backward(ctx, g):
        return 2 * g


class Reversed(Doubled):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, g):
        return -g


def overwritten(y):
    half, part = y / 2, y[0]
    y.mul_(3)
    return half + part


READERS = {
    "a sum": lambda y: y.sum(1),
    "some classes": lambda y: y[..., 1:9].exp(),
    "classes in another order": lambda y: F.cross_entropy(
        y[0][:, [*range(V)][::-1]], torch.arange(T)
    ),
    "classes and rows merged": lambda y: y.reshape(V, -1) * 1,
    "the wrong dimension": lambda y: F.cross_entropy(y, torch.ones(B, V, dtype=torch.long)),
    "soft targets": lambda y: F.cross_entropy(y[0], torch.full((T, V), 1 / V, dtype=y.dtype)),
    "a mask": lambda y: y[torch.arange(B * T).view(B, T) % 3 == 0],
    "in a list": lambda y: torch.cat([y, y.tanh()]),
    "a custom Function": lambda y: Doubled.apply(y[1:] / 3),
    "a custom Function that only clones": lambda y: F.cross_entropy(
        Reversed.apply(y)[0], torch.arange(T)
    ),
    "in place": overwritten,
}


@pytest.mark.parametrize("name", READERS)
def test_any_other_reader_gets_the_values_and_the_gradients(name):
    x, layer, _ = problem()
    ours, plain, made = both(READERS[name], x, layer)
    assert made
    assert_close((ours, gradients(ours, x, layer)), (plain, gradients(plain, x, layer)))


def test_they_can_be_printed_saved_and_converted():
    x, layer, _ = problem()

    def use(y):
        torch.save(y, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        return loaded.tolist(), y.detach().numpy().tolist(), y.tolist(), str(y)[:60]

    ours, plain, _ = both(use, x, layer)
    assert ours == plain


def test_a_gradient_of_the_gradient():
    x, layer, targets = problem()

    def penalty(y):
        found = gradients(F.cross_entropy(y.mT, targets), x, layer, create_graph=True)
        return gradients(sum(g.square().sum() for g in found), x, layer)

    assert_close(*both(penalty, x, layer)[:2])


def test_with_every_target_ignored_the_gradients_are_zero():
    x, layer, targets = problem()
    ours, plain, _ = both(lambda y: F.cross_entropy(y.mT, targets * 0 - 100), x, layer)
    assert ours.isnan()
    assert_close(gradients(ours, x, layer), gradients(plain, x, layer))


def test_a_target_out_of_range_is_torch_s_error():
    x, layer, targets = problem()
    with pytest.raises(IndexError, match="out of bounds"):
        both(lambda y: F.cross_entropy(y.mT, targets * 0 + V), x, layer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_with_a_scaled_loss(dtype):
    x, layer, targets = problem(torch.float32)
    exact = gradients(F.cross_entropy(layer(x).mT, targets) * 1024, x, layer)
    with torch.autocast("cpu", dtype):
        ours, plain, made = both(
            lambda y: F.cross_entropy(y.view(-1, V), targets.view(-1)), x, layer
        )
    assert (ours.dtype, made) == (plain.dtype, False)
    for found, right in zip(gradients(ours * 1024, x, layer), exact, strict=True):
        assert (found - right).norm() < 0.02 * right.norm()


class Decoder(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(1000, 16), nn.Linear(16, 16), head

    def forward(self, ids):
        logits = self.head(self.mix(self.embed(ids)).tanh(), self.embed.weight)
        return {"loss": F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]), "logits": logits}


def transposed(h, table):
    return h @ table.T


@pytest.mark.parametrize("head", [F.linear, transposed])
@pytest.mark.parametrize("tokens", [3, 200])
def test_logits_that_are_read_after_the_update_are_those_of_their_own_step(head, tokens):
    model, ids = Decoder(head), torch.randint(1000, (4, tokens))
    twin, fitted = copy.deepcopy(model), sg.fit_budget(model, torch.randint(1000, (4, 200)), 2**21)
    assert "embed.weight  with its cross-entropy" in str(fitted.plan)
    results = []
    for module in (fitted, twin):
        module.zero_grad()
        output = module(ids)
        output["loss"].backward()
        torch.optim.SGD(module.parameters(), 5).step()
        with torch.no_grad():
            results.append((output["logits"] + 0, output["loss"], module.state_dict()))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("unseen", [False, True])
def test_logits_whose_weights_changed_with_no_backward_are_an_error(unseen):
    model, ids = Decoder(F.linear), torch.randint(1000, (4, 200))
    logits = sg.fit_budget(model, ids, 2**21)(ids)["logits"]
    nn.init.zeros_(model.embed.weight.data if unseen else model.embed.weight)
    with pytest.raises(RuntimeError, match="has changed since"):
        logits.sum()


def test_a_chain_keeps_its_nested_schedule_and_tiles_its_head_at_no_cost():
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(24))
    model, ids = (
        nn.Sequential(nn.Embedding(900, 64), *blocks, nn.Linear(64, 900)),
        torch.arange(900),
    )
    ids = ids.repeat(4)

    def loss_fn(logits):
        return F.cross_entropy(logits, ids.flip(0))

    def step(module):
        module.zero_grad()
        output = module(ids)
        loss_fn(output).backward()

    with pytest.raises(ValueError, match="smallest") as caught:
        sg.fit_budget(model, ids, 0, loss_fn=loss_fn)
    budget, logits = caught.value.smallest, 4 * 900 * len(ids)
    fitted = sg.fit_budget(model, ids, budget, loss_fn=loss_fn)
    assert 0.9 * budget < trace_memory(partial(step, fitted)).peak_bytes <= budget < logits
    assert fitted.schedule.forward_calls > 2 * 25
    found = [p.grad for p in model.parameters()]
    plain = trace_memory(partial(step, model)).peak_bytes
    assert_close(found, [p.grad for p in model.parameters()])

    tiled = sg.fit_budget(model, ids, plain - logits, loss_fn=loss_fn)
    assert count_flops(partial(step, tiled)) == count_flops(partial(step, model))
    assert sg.fit_budget(model, ids, 1.05 * plain, loss_fn=loss_fn).plan.head is None


def test_a_loss_that_comes_last_is_tiled_and_reading_before_backward_warns():
    class LossLast(Decoder):
        def forward(self, ids):
            return tuple(super().forward(ids).values())[::-1]

    model, ids = LossLast(F.linear), torch.randint(1000, (4, 200))
    logits, loss = sg.fit_budget(model, ids, 2**21)(ids)
    loss = loss + logits.logsumexp(-1).mean()
    with pytest.warns(UserWarning, match="other than their cross-entropy has read"):
        loss.backward()
    assert_close(sg.evaluate(model, [{"ids": ids}]).loss, model(ids)[1].item())


def test_targets_may_be_overwritten_before_backward():
    x, layer, targets = problem()
    losses = partial(F.cross_entropy, reduction="none")
    exact = gradients(losses(layer(x).mT, targets), x, layer)
    ours = both(lambda y: losses(y.mT, targets), x, layer)[0]
    targets.zero_()
    assert_close(gradients(ours, x, layer), exact)


def tied_loss(weight, ids, lookups=1, **options):
    """Returns the loss of a model that is all one weight, and the result of its last lookup."""
    found = [F.embedding(ids.roll(i), weight, **options) for i in range(lookups)]
    return F.cross_entropy(F.linear(sum(found).tanh(), weight), ids), found[-1]


@pytest.mark.parametrize("lookups", [1, 2])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"sparse": True}])
def test_a_tied_weight_gets_its_gradient_from_two_tensors_of_its_size(lookups, options, device):
    weight = torch.randn(4096, 64, device=device, requires_grad=True)
    ids = torch.randint(8, (16,), device=device)

    def step():
        with Deferring({id(weight): "head"}, MemoryLimit()):
            loss, _ = tied_loss(weight, ids, lookups, **options)
        loss.backward()

    assert trace_memory(step).peak_bytes < 2.2 * weight.nbytes
    (plain,) = torch.autograd.grad(tied_loss(weight, ids, lookups, **options)[0], weight)
    assert_close(weight.grad, plain)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_hook_that_keeps_the_embedding_s_own_gradient_sees_it_unchanged(create_graph):
    weight, ids = torch.randn(V, 5, dtype=torch.float64, requires_grad=True), torch.randint(V, (T,))

    def kept_and_total(context):
        with context:
            loss, found = tied_loss(weight, ids)
        kept = []
        found.grad_fn.register_hook(lambda gradients, _: kept.extend(gradients))
        return kept, torch.autograd.grad(loss, weight, create_graph=create_graph)

    deferring = Deferring({id(weight): "head"}, MemoryLimit())
    assert_close(kept_and_total(deferring), kept_and_total(torch.enable_grad()))
