"""The default loss, and a loss that is the same for every batch size."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg

N = 11
DEFAULTS = {
    "labels": (3, lambda: torch.randint(3, (N,)), F.cross_entropy),
    "int32 labels": (
        3,
        lambda: torch.randint(3, (N,)).int(),
        lambda y, t: F.cross_entropy(y, t.long()),
    ),
    "probabilities": (3, lambda: torch.randn(N, 3).softmax(1), F.cross_entropy),
    "one-hot rows": (3, lambda: torch.eye(3)[torch.randint(3, (N,))], F.cross_entropy),
    "values": (3, lambda: torch.randn(N, 3), F.mse_loss),
    "a column of values": (1, lambda: torch.randn(N, 1), F.mse_loss),
    "a vector of doubles": (
        1,
        lambda: torch.randn(N).double(),
        lambda y, t: F.mse_loss(y[:, 0], t.float()),
    ),
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_one_rule_chooses_the_loss_for_every_function(name):
    outputs, draw, oracle = DEFAULTS[name]
    model, x, targets = nn.Linear(4, outputs), torch.randn(N, 4), draw()
    loss = oracle(model(x), targets)
    (gradient,) = torch.autograd.grad(loss, model.weight)
    score = sg.evaluate(model, TensorDataset(x, targets), batch_size=4)
    assert score.loss == pytest.approx(loss.item())
    assert_close(sg.per_sample_grads(model, None, x, targets)["weight"].mean(0), gradient)
    expected, optimizer = model.weight - gradient, torch.optim.SGD(model.parameters(), 1)
    sg.fit(model, [(x, targets)], epochs=1, optimizer=optimizer, progress=False)
    assert_close(model.weight, expected)


@pytest.mark.parametrize(
    ("outputs", "targets"),
    [
        ((1,), torch.tensor([[0.0], [1], [1], [0]])),
        ((1,), torch.tensor([0, 0, 0, 0])),
        ((1,), torch.tensor([[0], [1], [1], [0]])),
        ((2,), torch.tensor([[1.0, 1], [0, 1], [0, 0], [1, 0]])),
        ((3,), torch.tensor([2.0, 0, 1, 2])),
        ((3, 3), torch.tensor([[0, 1, 2]] * 4)),
    ],
    ids=["binary", "one class", "a column", "several labels", "real labels", "square"],
)
def test_targets_that_leave_the_loss_open_are_refused(outputs, targets):
    model = nn.Sequential(nn.Linear(5, math.prod(outputs)), nn.Unflatten(1, outputs))
    x = torch.randn(4, 5)
    for call in (
        partial(sg.fit, model, [(x, targets)], progress=False),
        partial(sg.evaluate, model, [(x, targets)]),
        partial(sg.per_sample_norms, model, None, x, targets),
    ):
        with pytest.raises(ValueError, match=r"loss_fn is None.*shape \(4,"):
            call()


def test_a_run_keeps_to_the_loss_and_the_classes_of_its_first_batch():
    x, values = torch.randn(3, 2), torch.tensor([[0.3, -2], [1, 0], [1, 1]])
    score = sg.evaluate(nn.Identity(), TensorDataset(x, values), batch_size=1)
    assert score.loss == pytest.approx(F.mse_loss(x, values).item())
    with pytest.raises(ValueError, match="several losses"):
        sg.evaluate(nn.Identity(), TensorDataset(x[1:], values[1:]), batch_size=1)

    logits = torch.randn(2, 7, 3)
    labels = logits.argmax(2)
    score = sg.evaluate(
        nn.Identity(), [(logits[:, :4], labels[:, :4]), (logits[:, 4:], labels[:, 4:])]
    )
    assert score == pytest.approx((F.cross_entropy(logits.mT, labels).item(), 1))


SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 30}


def test_a_tagger_with_as_many_tokens_as_classes():
    config = transformers.BertConfig(
        **SMALL, num_attention_heads=2, num_labels=5, initializer_range=0.5
    )
    model, ids = transformers.BertForTokenClassification(config).eval(), torch.randint(30, (3, 5))
    tags = model(ids).logits.argmax(2)
    expected = model(ids, labels=tags).loss.item(), 1
    assert sg.evaluate(model, [({"input_ids": ids}, tags)]) == pytest.approx(expected)


def test_a_number_ahead_of_the_scores_is_the_loss_only_if_the_model_had_labels():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**SMALL, **heads, output_router_logits=True)
    model, (ids, targets) = transformers.MixtralForCausalLM(config), torch.randint(30, (2, 3, 6))
    inputs = {"input_ids": ids, "return_dict": False}
    expected = F.cross_entropy(model(ids).logits.mT, targets).item()
    assert sg.evaluate(model, [(inputs, targets)]).loss == pytest.approx(expected)
    expected = model(ids, labels=ids).loss.item()
    assert sg.evaluate(model, [(inputs | {"labels": ids}, ids)]).loss == pytest.approx(expected)


WEIGHTS, PENALTY = torch.tensor([0.2, 1.0, 7.0]), torch.arange(8.0)


def each(y, t):
    return F.cross_entropy(y, t, reduction="none")


def masked(y, t):
    return (each(y, t) * (t >= 0)).sum() / (t >= 0).sum()


def added_in_place(y, t):
    loss = F.cross_entropy(y, t)
    loss += 0.5 * y.square().mean()
    return loss


MEANS = {
    "the default": None,
    "class weights": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
    "a function": lambda y, t: 2 * F.nll_loss(y.log_softmax(1), t, WEIGHTS),
    "a masked mean": masked,
    "picked by a mask": lambda y, t: each(y, t)[t >= 0].mean(),
    "a guarded count": lambda y, t: each(y, t).sum() / (t >= 0).sum().clamp(min=1),
    "a guarded loss": lambda y, t: F.cross_entropy(y, t) if (t >= 0).any() else 0 * y.sum(),
    "NaN made 0": lambda y, t: F.cross_entropy(y, t, WEIGHTS).nan_to_num().view(1),
    "over the mask's mean": lambda y, t: each(y, t).mean() / (t >= 0).float().mean(),
    "two means": added_in_place,
    "a penalty": lambda y, t: F.cross_entropy(y, t) - 0.1 * PENALTY.square().sum(),
    "divided by hand": lambda y, t: 1 / len(y) * y.square().sum(),
    "a mean, then a sum": lambda y, t: y.square().mean(0).sum(),
    "stacked": lambda y, t: torch.stack([F.cross_entropy(y, t), y.square().mean()]).mean(),
}
SUMS = {
    "a module": nn.CrossEntropyLoss(reduction="sum"),
    "a partial": partial(F.cross_entropy, reduction="sum"),
    "a hinge": lambda y, t: (y - 2).relu().sum(),
    "half of a sum": lambda y, t: y.square().sum() / 2,
    "two sums": lambda y, t: each(y, t).sum() + 0.01 * y.abs().sum(),
}


@given(st.sampled_from([*MEANS, *SUMS]), st.integers(1, N), st.integers(0, 99))
def test_the_loss_is_that_of_all_the_data_as_one_batch(name, batch_size, seed):
    torch.manual_seed(seed)
    scores, labels = torch.randn(N, 3, 4), torch.randint(3, (N, 4))
    labels[torch.rand(N, 1) * 5 - 1 < torch.arange(4)] = -100  # some rows are ignored whole
    loss_fn = (MEANS | SUMS)[name]
    expected = (loss_fn or F.cross_entropy)(scores, labels).item() / (N if name in SUMS else 1)
    data = TensorDataset(scores, labels)
    found = sg.evaluate(nn.Identity(), data, loss_fn=loss_fn, batch_size=batch_size)
    assert found.loss == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_language_model_s_own_loss_is_a_mean_over_its_tokens(batch_size):
    model, ids = sg.models.decoder(30, 8, 1), torch.randint(30, (5, 9))
    labels = ids.where(torch.arange(9) < torch.tensor([[9], [2], [1], [7], [4]]), -100)
    samples = [{"ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    expected = model(ids, labels)["loss"].item()
    assert sg.evaluate(model, samples, batch_size=batch_size).loss == pytest.approx(expected)
    history = sg.fit(model, samples, batch_size=batch_size, lr=0, epochs=1, progress=False)
    assert history.train[0].loss == pytest.approx(expected)


@pytest.mark.parametrize("loss_fn", [None, masked])
def test_an_empty_or_ignored_batch_changes_nothing(loss_fn):
    model, x, labels = nn.Linear(4, 3), torch.randn(6, 4), torch.randint(3, (6,))
    twin, useless = copy.deepcopy(model), [(x, torch.full((6,), -100)), (x[:0], labels[:0])]

    def train(model, data):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return sg.fit(model, data, data, optimizer=optimizer, loss_fn=loss_fn, progress=False)

    ours, plain = train(model, [*useless, (x, labels), *useless]), train(twin, [(x, labels)])
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(ours.train + ours.test, plain.train + plain.test)


def clamped_in_place(y, t):
    return F.cross_entropy(y, t).clamp_(max=0.5)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, t: F.cross_entropy(y, t).sqrt() + 0 * y.mean(),
        lambda y, t: y.norm() + (y * 0).sum() / (t < 0).sum().clamp(min=1),
        lambda y, t: F.cross_entropy(y, t) / torch.zeros(()).clamp(min=0.5),
        clamped_in_place,
    ],
    ids=["a term that is off", "a term with no labels", "a temperature", "changed in place"],
)
def test_an_unusual_loss_is_trained_on_and_reported_as_it_is(loss_fn):
    model, x, labels = nn.Linear(4, 3), torch.randn(6, 4), torch.randint(3, (6,))
    loss, optimizer = loss_fn(model(x), labels), torch.optim.SGD(model.parameters(), 1)
    expected = model.weight - torch.autograd.grad(loss, model.weight)[0]
    options = {"epochs": 1, "optimizer": optimizer, "loss_fn": loss_fn, "progress": False}
    history = sg.fit(model, [(x, labels)], **options)
    assert_close(model.weight, expected)
    assert history.train[0].loss == pytest.approx(loss.item())
