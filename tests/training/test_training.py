import copy
import math
import signal
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from common import allocator_peak
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

import sparsegrad_lab as sg


def points(count):
    return TensorDataset(torch.randn(count, 4), torch.randint(4, (count,)))


@pytest.mark.parametrize("batch_size", [2, 4])
def test_mean_loss_over_one_or_two_batches(batch_size):
    data = TensorDataset(torch.zeros(4, 2), torch.tensor([0, 1, 0, 1]))
    assert sg.evaluate(nn.Identity(), DataLoader(data, batch_size)).loss == pytest.approx(
        math.log(2)
    )


def test_accuracy_counts_only_the_samples_seen():
    loader = DataLoader(TensorDataset(torch.eye(5), torch.arange(5)), 2, drop_last=True)
    assert sg.evaluate(nn.Identity(), loader).accuracy == 1


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(7))])
def test_a_short_last_batch_is_weighted_by_its_size(reduction, wrap):
    data, model = points(7), nn.Linear(4, 4)
    inputs, targets = data.tensors
    score = sg.evaluate(
        model, wrap(data), batch_size=3, loss_fn=nn.CrossEntropyLoss(reduction=reduction)
    )
    assert score.loss == pytest.approx(nn.functional.cross_entropy(model(inputs), targets).item())
    assert score.accuracy == (model(inputs).argmax(1) == targets).sum().item() / 7


def test_fit_equals_a_hand_written_loop():
    model = nn.Linear(4, 4)
    twin, batches = copy.deepcopy(model), list(DataLoader(points(10), 4))
    sg.fit(model, batches, epochs=2, lr=0.1, progress=False)
    optimizer = torch.optim.Adam(twin.parameters())
    for step, (inputs, targets) in enumerate(2 * batches):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * step / 6))
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(inputs), targets).backward()
        optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


def test_history_of_a_nested_layer_called_twice():
    layer = sg.SparseGradLinear(4, 4, policy=sg.TinyProp(0.1, 0.9, 1))
    model = nn.Sequential(nn.Sequential(layer), nn.Tanh(), layer)
    with sg.record(model) as records:
        history = sg.fit(model, points(7), points(3), epochs=2, batch_size=4, progress=False)
    assert len(history.train) == len(history.test) == len(history.seconds) == 2
    second_epoch = records["0.0"][4:]
    K = torch.cat([use.K for use in second_epoch]).double().mean().item()
    ratio = torch.cat([use.ratio for use in second_epoch]).mean().item()
    ours = history.layers["0.0"]
    assert (ours.K[1], ours.ratio[1], ours.kept[1]) == pytest.approx((K, ratio, K / 4))


def test_a_seed_repeats_a_run_and_modes_and_random_state_return(capsys):
    model, data = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), points(40)
    model[1].eval()
    twin, other = copy.deepcopy(model), copy.deepcopy(model)
    expected = sg.fit(twin, data, data, seed=3).test
    rng = torch.manual_seed(1).get_state()
    assert (
        sg.fit(model, data, data, seed=3).test == expected != sg.fit(other, data, data, seed=4).test
    )
    assert torch.equal(torch.get_rng_state(), rng)
    assert (model.training, model[1].training) == (True, False)
    assert "6/6" in capsys.readouterr().err


def state_of(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("where", ["forward", "backward", "callback"])
def test_a_stop_or_an_error_keeps_the_last_whole_update(error, where):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    twin, batches, done = copy.deepcopy(model), list(DataLoader(points(40), 8)), []
    optimizer, plain = (torch.optim.Adam(each.parameters(), 0.1) for each in (model.eval(), twin))
    for inputs, targets in batches[:3]:
        plain.zero_grad()
        nn.functional.cross_entropy(twin(inputs), targets).backward()
        plain.step()

    def fail(place, *_):
        if place == where and len(done) == 3:
            raise error

    model.register_forward_hook(partial(fail, "forward"))
    model[0].weight.register_hook(partial(fail, "backward"))
    with pytest.raises(error):
        sg.fit(
            model,
            batches,
            optimizer=optimizer,
            callback=lambda p: (done.append(p), fail("callback")),
        )
    assert_close(state_of(model, optimizer), state_of(twin, plain))
    assert not model.training


def test_ctrl_c_waits_for_an_update_that_has_begun():
    class Interrupted(torch.optim.SGD):
        def step(self):
            signal.raise_signal(signal.SIGINT)
            super().step()

    model, (x, y) = nn.Linear(4, 4), points(8).tensors
    gradients = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), [*model.parameters()])
    expected = [p - 0.5 * g for p, g in zip(model.parameters(), gradients, strict=True)]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sg.fit(model, [(x, y)], optimizer=Interrupted(model.parameters(), 0.5), progress=False)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert_close([*model.parameters()], expected)


def test_fit_runs_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        history = pool.submit(sg.fit, nn.Linear(4, 4), points(8), lr=0.1, progress=False).result()
    assert history.train[2].loss < history.train[0].loss


def test_fit_copies_no_parameter():
    model = nn.Sequential(nn.Embedding(2**14, 64).requires_grad_(False), nn.Linear(64, 2))
    batch = torch.arange(8), torch.arange(8) % 2

    def stop(progress):
        raise ZeroDivisionError

    def run():
        sg.fit(model, [batch], progress=False)
        with pytest.raises(ZeroDivisionError):
            sg.fit(model, [batch], progress=False, callback=stop)

    assert allocator_peak(run) < model[0].weight.nbytes / 100


def test_fit_under_autocast_sees_each_update():
    model, batch = nn.Linear(4, 4), points(16).tensors
    twin = copy.deepcopy(model)
    with torch.autocast("cpu"):
        sg.fit(model, [batch], optimizer=torch.optim.SGD(model.parameters(), 1), progress=False)
    plain = torch.optim.SGD(twin.parameters(), 1)
    for _ in range(3):
        plain.zero_grad()
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(twin(batch[0]), batch[1])
        loss.backward()
        plain.step()
    assert_close(model.state_dict(), twin.state_dict())


def test_bad_arguments_are_named():
    model = nn.Linear(4, 4)
    with pytest.raises(ValueError, match=r"epochs.*0"):
        sg.fit(model, points(4), epochs=0)
    with pytest.raises(TypeError, match=r"train must.*TensorDataset"):
        sg.fit(model, points(4).tensors)
    with pytest.raises(ValueError, match="no samples"):
        sg.evaluate(model, points(0))


@pytest.mark.parametrize("make", [sg.models.mlp, sg.models.cnn1d])
def test_models_learn_digits_with_sparse_gradients(make):
    model = sg.sparsify(make(), sg.TinyProp(0.1, 0.8, 0.9))
    history = sg.fit(model, *sg.load_dataset("mnist"), epochs=2, progress=False)
    assert history.test[-1].accuracy > 0.85
    assert max(layer.kept[-1] for layer in history.layers.values()) < 0.5


@pytest.mark.slow
def test_tinyprop_cnn_ends_within_a_point_of_dense():
    train, test = sg.load_dataset("fashion-mnist")

    def accuracy(seed):
        torch.manual_seed(seed)
        model = sg.sparsify(sg.models.cnn2d(), sg.TinyProp(0.1, 0.8, 0.9))
        history = sg.fit(model, train, seed=seed, progress=False)
        assert [layer.kept[-1] < 0.5 for layer in history.layers.values()] == [True, True]
        return sg.evaluate(model, test).accuracy

    dense = 0.872  # the same three seeds without `sparsify`, from benchmarks/accuracy.py
    assert statistics.mean(map(accuracy, range(3))) >= dense - 0.01


def test_the_callback_sees_every_step_and_changes_nothing():
    data = torch.utils.data.TensorDataset(torch.randn(10, 1, 28, 28), torch.arange(10))
    plain = sg.sparsify(sg.models.mlp([40]), sg.TinyProp(0.1, 0.9, 1))
    model, seen = copy.deepcopy(plain), []

    def callback(progress):
        seen.append((progress, model.fc1.weight.grad.clone()))
        sg.evaluate(model, data)

    options = {"epochs": 2, "batch_size": 4, "seed": 0, "progress": False}
    with sg.record(model) as records:
        history = sg.fit(model, data, callback=callback, **options)
    steps = [progress for progress, _ in seen]
    assert [step[:3] for step in steps] == [(i + 1, 6, n) for i, n in enumerate([4, 4, 2] * 2)]
    assert [step.kept for step in steps] == [
        {"fc1": pytest.approx(use.mask.float().mean().item())} for use in records["fc1"]
    ]
    assert sum(s.loss * s.samples for s in steps[3:]) / 10 == pytest.approx(history.train[1].loss)
    assert all(grad.any() for _, grad in seen)
    assert sg.fit(plain, data, **options).train == history.train
    with pytest.raises(TypeError, match=r"callback must be a function.*'print'"):
        sg.fit(model, data, callback="print")


def test_the_callback_s_time_is_not_training_time(monkeypatch):
    clock, steps = [0], []
    monkeypatch.setattr(sg.training.time, "perf_counter", lambda: clock[0])

    def passes(seconds):
        clock[0] += seconds

    model = torch.nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: passes(1))
    batches = [(torch.randn(3, 2), torch.zeros(3).long())] * 4
    history = sg.fit(model, batches, epochs=2, callback=lambda p: (steps.append(p), passes(100)))
    assert history.seconds == [4, 4]
    assert [step.seconds for step in steps] == [1] * 8
