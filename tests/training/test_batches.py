"""The one form of batch and loss, and `fit` and `evaluate` on it."""

import copy
import math
from collections import UserDict, namedtuple
from functools import partial

import pytest
import real_models
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset

import sparsegrad_lab as sg
from sparsegrad_lab import batches


def test_samples_are_taken_and_everything_else_passes_through():
    Pair = namedtuple("Pair", "left right")
    x, y, shared, scale = torch.randn(4, 3), torch.randn(4), torch.randn(3, 3), torch.tensor(2.0)
    batch = UserDict(mask=shared, pair=Pair(x, "text"), y=y, scale=scale, cache=None)
    part = batches.take(batch, slice(1, 3))
    assert (batches.count(batch), part["pair"].right, part["cache"]) == (4, "text", None)
    assert_close(batches.tensors(part), [shared, x[1:3], y[1:3], scale])


@pytest.mark.parametrize("name", ["GPT-2", "Llama with LoRA", "DistilBERT", "T5"])
def test_fit_on_a_tokenizer_s_batch_equals_a_loop(name):
    model, inputs, _ = real_models.build(name)
    twin, losses = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    history = sg.fit(model, [inputs], epochs=2, optimizer=optimizer, seed=5, progress=False)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    torch.manual_seed(5)
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(twin(**inputs).loss)
        losses[-1].backward()
        optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())
    assert [score.loss for score in history.train] == pytest.approx([x.item() for x in losses])
    accuracy = sg.evaluate(model, [inputs]).accuracy
    if name == "DistilBERT":
        assert accuracy == (twin.eval()(**inputs).logits.argmax(1) == inputs["labels"]).sum() / 4
    else:
        assert math.isnan(accuracy)


class Adds(nn.Module):
    def forward(self, a, b, labels=None):
        loss = {} if labels is None else {"loss": F.cross_entropy(a + b, labels)}
        return {**loss, "logits": a + b}


@pytest.mark.parametrize("wrap", [lambda data: data, partial(DataLoader, batch_size=4)])
@pytest.mark.parametrize(
    "form",
    [
        lambda a, b, y: StackDataset(a=a, b=b, labels=y),
        lambda a, b, y: StackDataset(StackDataset(a=a, b=b), y),
        lambda a, b, y: StackDataset(StackDataset(a, b), y),
    ],
)
def test_data_sets_and_loaders_of_every_form(form, wrap):
    (a, b), y = torch.randn(2, 23, 3), torch.randint(3, (23,))
    expected = F.cross_entropy(a + b, y).item(), ((a + b).argmax(1) == y).sum().item() / 23
    assert sg.evaluate(Adds(), wrap(form(a, b, y)), batch_size=5) == pytest.approx(expected)


@pytest.mark.parametrize("classes_last", [False, True])
@pytest.mark.parametrize(
    ("ignored", "loss_fn"),
    [
        (-100, None),
        (0, nn.CrossEntropyLoss(ignore_index=0)),
        (0, partial(F.cross_entropy, ignore_index=0)),
        (255, lambda y, t: F.cross_entropy(y, t, ignore_index=255)),
    ],
)
def test_ignored_labels_do_not_count(ignored, loss_fn, classes_last):
    logits, labels = torch.randn(6, 3, 20), torch.randint(3, (6, 20))
    labels[:, 15:] = ignored
    counted = labels != ignored
    right = (logits.argmax(1) == labels)[counted].double().mean().item()
    loss = F.cross_entropy(logits, labels, ignore_index=ignored).item()
    if classes_last and loss_fn:  # for all that we know, such a loss shifts the labels
        given, right = loss_fn, math.nan
        loss_fn = lambda y, t: given(y.mT, t)  # noqa: E731
    data = [(logits.mT if classes_last else logits, labels)]
    score = sg.evaluate(nn.Identity(), data, loss_fn=loss_fn)
    assert score == pytest.approx((loss, right), nan_ok=True)


def test_accuracy_is_nan_when_in_doubt():
    square, labels = torch.randn(2, 5, 5), torch.randint(5, (2, 5))
    for batch in ((square, labels), (torch.randn(4, 1), torch.tensor([0, 1, 1, 0]))):
        assert math.isnan(sg.evaluate(nn.Identity(), [batch], loss_fn=lambda y, t: y.sum())[1])


def test_a_packed_sequence_stays_one_argument():
    class Last(nn.GRU):
        def forward(self, packed):
            return super().forward(packed)[1][0]

    model, y = Last(2, 3), torch.tensor([2, 0])
    packed = pack_sequence([torch.randn(4, 2), torch.randn(2, 2)])
    expected = F.cross_entropy(model(packed), y).item()
    assert sg.evaluate(model, [(packed, y)]).loss == pytest.approx(expected)


def test_a_lone_batch_and_a_missing_loss_are_explained():
    inputs = {"a": torch.randn(2, 3), "b": torch.randn(2, 3)}
    with pytest.raises(TypeError, match=r"data must.*got a dict.*one batch in a list"):
        sg.evaluate(Adds(), inputs)
    with pytest.raises(ValueError, match="labels among its inputs"):
        sg.evaluate(Adds(), [inputs])
