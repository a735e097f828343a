import copy
import gc
import pickle
import weakref

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import sparsegrad_lab as sg


def gelu_chain():
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(16))
    return nn.Sequential(*blocks), torch.randn(512, 32)


def uneven():
    return sg.models.mlp([300, 40, 500, 64, 64, 400, 30, 200]), torch.randn(512, 1, 28, 28)


def resnet():
    net = torchvision.models.resnet18(num_classes=10)
    stem, blocks = (
        list(net.children())[:4],
        [b for layer in list(net.children())[4:8] for b in layer],
    )
    return nn.Sequential(*stem, *blocks[:4], net.avgpool, nn.Flatten()), torch.randn(16, 3, 48, 48)


def awkward():
    shared = nn.Linear(24, 24)
    layers = [
        nn.LeakyReLU(0.5, inplace=True),
        nn.Linear(24, 24).requires_grad_(False),
        shared,
        nn.BatchNorm1d(24),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        parametrizations.spectral_norm(nn.Linear(24, 24)),
        nn.RReLU(),
        sg.SparseGradLinear(24, 24, policy=sg.TinyProp(0.3, 0.9, 1, decay=0.5)),
        nn.Tanh(),
        shared,
        sg.GridMLP(24, 30, 16),
        nn.Identity(),
        nn.Softsign(),
    ]
    return nn.Sequential(*layers), torch.randn(600, 24)


def smallest_budget(model, x):
    with pytest.raises(ValueError, match=r"budget_bytes=1 .*smallest") as caught:
        sg.fit_budget(model, x, 1)
    assert str(caught.value.smallest) in str(caught.value)
    return caught.value.smallest


def peak(model, x):
    def step():
        model.zero_grad()
        output = model(x)
        output.square().mean().backward()

    return sg.measure(step, repeats=1).peak_bytes


@pytest.mark.parametrize("make", [gelu_chain, uneven, resnet, awkward])
def test_the_budget_holds_and_the_prediction_is_close(make):
    model, x = make()
    smallest, plain = smallest_budget(model, x), peak(model, x)
    assert smallest < 0.9 * plain
    calls = []
    for budget in (smallest, (smallest + plain) // 2, 2 * plain):
        fitted = sg.fit_budget(model, x, budget, loss_fn=lambda y: y.square().mean())
        measured = peak(fitted, x)
        assert measured <= fitted.predicted_peak_bytes <= budget
        # The awkward chain overwrites its input, and the plan allows for several copies of it.
        assert fitted.predicted_peak_bytes <= (1.5 if make is awkward else 1.1) * measured
        calls.append(fitted.schedule.forward_calls)
    assert min(calls[:2]) > calls[2] == len(fitted.bounds) - 1 or make is resnet  # by its blocks
    assert calls[0] >= calls[1] or make is resnet
    with pytest.raises(ValueError, match="smallest"):
        sg.fit_budget(model, x, smallest - 1)


@pytest.mark.parametrize("make", [gelu_chain, resnet, awkward])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.filterwarnings("ignore:.*exceeds its budget")
def test_it_trains_like_the_original(make, autocast, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, x = (part.to(device) for part in make())
    twin, rng = copy.deepcopy(model), torch.get_rng_state()
    fitted = sg.fit_budget(model, x, smallest_budget(model, x))
    assert torch.equal(torch.get_rng_state(), rng)
    assert_close(fitted.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(
        a is b and a.grad is None
        for a, b in zip(fitted.parameters(), model.parameters(), strict=True)
    )

    results = []
    for module in (fitted, twin):
        torch.manual_seed(1)
        optimizer, leaf = torch.optim.SGD(module.parameters(), 0.01), x[:4].clone().requires_grad_()
        for inputs in (x[:4].clone(), leaf * 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = module(inputs).sin().mean()
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
        grads = [leaf.grad, *(p.grad for p in module.parameters())]
        results.append((grads, module.state_dict(), torch.rand(3), module.eval()(x[:2].clone())))
    # Exactly, since a deep chain's first gradients are smaller than any usual tolerance.
    exactly = {"rtol": 0, "atol": 0} if device.type == "cpu" else {}
    assert_close(*results, **exactly)


def test_the_schedule_is_what_runs_and_nothing_stays_behind():
    model, x = gelu_chain()
    fitted = pickle.loads(pickle.dumps(sg.fit_budget(model, x, 10 * x.nbytes)))
    outputs = []
    for block in fitted.children():
        block.register_forward_hook(
            lambda _, __, y: outputs.append(weakref.ref(y.untyped_storage()))
        )
    gc.disable()
    try:
        loss = fitted(x).sum()
        grads = torch.autograd.grad(loss, list(fitted.parameters()))
        assert len(outputs) == fitted.schedule.forward_calls > 16
        fitted(x)  # and a forward pass that is abandoned
        assert not any(output() is not None for output in outputs)
    finally:
        gc.enable()
    exact = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    assert_close(grads, exact, rtol=0, atol=0)


def test_a_weight_changed_before_backward_is_an_error():
    model, x = gelu_chain()
    loss = sg.fit_budget(model, x, 10 * x.nbytes)(x).sum()
    with torch.no_grad():
        model[1][0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_bad_arguments_are_named():
    model, x = gelu_chain()
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got a function"):
        sg.fit_budget(lambda x: x, x, 1000)
    with pytest.raises(TypeError, match=r"example must be one input.*'some text'"):
        sg.fit_budget(model, "some text", 1000)
    with pytest.raises(ValueError, match="a parameter that requires a gradient"):
        sg.fit_budget(nn.Linear(32, 32).requires_grad_(False), x, 1000)
    for text in "16", "16 megs", "-1 MB", "1,5 GB", "16 iB":
        with pytest.raises(ValueError, match=f"budget_bytes must have a unit.*{text!r}"):
            sg.fit_budget(model, x, text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("1.5 GiB", 3 * 2**29), ("800 MB", 8 * 10**8), (" 900kb ", 900_000), (".5MiB", 2**19)],
)
def test_a_budget_may_be_a_text(text, size):
    assert sg.fit_budget(nn.Linear(2, 2), torch.ones(1, 2), text).plan.budget == size


def test_one_more_module_makes_no_cliff_in_the_floor(monkeypatch):
    monkeypatch.setattr("sparsegrad_lab.checkpointing.budget.chains.MOST_STAGES", 24)
    x, floors = torch.randn(2048, 16), []
    for count in 24, 25, 60:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(count)))
        floors.append(smallest_budget(model, x))
    fitted = sg.fit_budget(model, x, floors[-1])
    assert len(fitted.bounds) == 25
    assert peak(fitted, x) <= floors[2] < 1.6 * floors[0]
    assert floors[1] < 1.25 * floors[0]


def test_a_fitted_chain_can_be_indexed_sliced_and_called_by_keyword():
    model, x = gelu_chain()
    fitted = sg.fit_budget(model=model, example=x, budget_bytes=10 * x.nbytes)
    assert fitted.schedule == sg.fit_budget(model, (x,), 10 * x.nbytes).schedule
    assert (len(fitted), fitted[3], type(fitted[:2][0])) == (16, model[3], nn.Sequential)
    assert_close(pickle.loads(pickle.dumps(fitted[:2]))(x), model[:2](x))
    assert_close(fitted(input=x), model(x))


def test_a_chain_says_what_sets_its_floor_and_prints_each_stage():
    model, x = uneven()
    with pytest.raises(ValueError, match=r"peak is at '(fc|act)\d', .* of gradients"):
        sg.fit_budget(model, x, 0)
    fitted = sg.fit_budget(model, x, smallest_budget(model, x))
    lines = str(fitted.plan).splitlines()[1:]
    assert len(lines) == len(fitted.bounds) - 1
    assert lines[-1].split() == ["head", "store"]
    assert "flatten to fc1  replay all" in repr(fitted)
