"""`fit` and `evaluate` take the data that torch's users have."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import sparsegrad_lab as sg


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Table:
    """It has rows and a length, and is no torch Dataset."""

    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, index):
        return self.rows[index]

    def __len__(self):
        return len(self.rows)


def in_fours(x, y):
    return [*zip(x.split(4), y.split(4), strict=True)]


def samples(x, y):
    return [*zip(x, y, strict=True)]


IN_ORDER = {
    "a stream of samples": lambda x, y: Stream(samples(x, y)),
    "a loader of a stream": lambda x, y: DataLoader(Stream(samples(x, y)), 4),
    "a generator of samples": lambda x, y: (sample for sample in samples(x, y)),
    "a generator of batches": lambda x, y: (batch for batch in in_fours(x, y)),
    "NumPy's batches": lambda x, y: [(a.double().numpy(), b.numpy()) for a, b in in_fours(x, y)],
    "batches of lists": lambda x, y: [(a.tolist(), b.tolist()) for a, b in in_fours(x, y)],
}


@pytest.mark.parametrize("form", IN_ORDER)
def test_training_equals_a_loop_over_the_same_batches(form):
    model, x, y = nn.Linear(5, 3), torch.randn(10, 5), torch.randint(3, (10,))
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    sg.fit(model, IN_ORDER[form](x, y), epochs=1, batch_size=4, optimizer=optimizer, progress=False)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for inputs, targets in in_fours(x, y):
        optimizer.zero_grad()
        F.cross_entropy(twin(inputs), targets).backward()
        optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


def test_on_a_stream_with_no_length_the_rate_stays_as_it_is(capsys):
    model, x, y, seen = nn.Linear(5, 3), torch.randn(8, 5), torch.randint(3, (8,)), []
    twin = copy.deepcopy(model)
    sg.fit(model, Stream(samples(x, y)), batch_size=4, lr=0.1, callback=seen.append)
    sg.fit(twin, in_fours(x, y), optimizer=torch.optim.Adam(twin.parameters(), 0.1), progress=False)
    assert_close(model.state_dict(), twin.state_dict())
    assert [(p.step, p.steps) for p in seen] == [(step, None) for step in range(1, 7)]
    assert "rate fixed at 0.1" in capsys.readouterr().err


class Tagger(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


TASKS = {
    "tagging": lambda: (
        Tagger(2, 3, batch_first=True),
        torch.randn(10, 7, 2),
        torch.randint(3, (10, 7)),
    ),
    "classes": lambda: (nn.Linear(5, 3), torch.randn(10, 5), torch.randint(3, (10,))),
    "one value": lambda: (nn.Linear(5, 1), torch.randn(10, 5), torch.randn(10, 1)),
    "an autoencoder": lambda: (nn.Linear(2, 2), *torch.randn(2, 10, 2)),
    "grey images": lambda: (nn.Conv2d(1, 1, 1), *torch.randn(2, 10, 1, 6, 6)),
    "segmentation": lambda: (
        nn.Conv2d(3, 2, 1),
        torch.randn(10, 3, 6, 6),
        torch.randint(2, (10, 6, 6)),
    ),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "form",
    [
        samples,
        lambda x, y: Table(samples(x, y)),
        lambda x, y: samples(x.double().numpy(), y.numpy()),
        lambda x, y: samples(x.tolist(), y.tolist()),
    ],
    ids=["tensors", "a table", "arrays", "lists"],
)
def test_a_list_of_samples_is_shuffled_and_batched_as_a_loader_would(task, form):
    model, x, y = TASKS[task]()
    twin, seen = copy.deepcopy(model), []
    options = {"epochs": 2, "seed": 3, "progress": False}
    sg.fit(model, form(x, y), batch_size=4, callback=seen.append, **options)
    sg.fit(twin, DataLoader(samples(x, y), 4, shuffle=True), **options)
    assert [progress.samples for progress in seen] == [4, 4, 2] * 2
    assert_close(model.state_dict(), twin.state_dict())


class TimeFirst(nn.GRU):
    def forward(self, x):
        return super().forward(x)[1][0]


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (nn.Embedding(9, 3), torch.arange(6)),
        (nn.Sequential(nn.Conv1d(2, 3, 4), nn.Flatten()), torch.randn(6, 2, 4)),
        (TimeFirst(2, 3), torch.randn(4, 6, 2)),
    ],
    ids=["ids", "signals", "time first"],
)
def test_batches_that_look_like_samples_stay_batches(model, x):
    seen = []
    sg.fit(model, [(x, torch.randint(3, (6,)))] * 2, epochs=1, callback=seen.append, progress=False)
    assert [progress.samples for progress in seen] == [6, 6]


def test_data_that_cannot_be_read_is_named_before_any_training():
    model, batch = nn.Linear(5, 3), (torch.randn(4, 5), torch.randint(3, (4,)))
    with pytest.raises(ValueError, match=r"test is a list_iterator.*epochs is 3"):
        sg.fit(model, [batch], iter([batch]))
    assert model.weight.grad is None
    with pytest.raises(TypeError, match=r"train must.*TensorDataset"):
        sg.fit(model, (np.ones((4, 5)), np.ones(4)))
    with pytest.raises(ValueError, match=r"data must give samples.*collate_fn"):
        sg.evaluate(model, [(torch.ones(n), 0) for n in (5, 4)])
