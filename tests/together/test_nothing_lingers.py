"""A step's memory is free when the step ends, and does not wait for the garbage collector."""

import gc
import weakref

import pytest
import torch
from torch import nn

import sparsegrad_lab as sg


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


class Scale(nn.Module):
    """PReLU has no rule."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return nn.functional.prelu(x, self.weight)


class Replayed(Scale):
    def forward(self, x):
        return sg.checkpoint(super().forward, x)


class Branching(Scale):
    def forward(self, x):
        return super().forward(x) if x.sum() < 1e6 else x


def losses(outputs, _=None):
    return outputs.square().sum(1)


def watched(last):
    """A model, and a function that counts how many of its hidden activations still exist."""
    model, made = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), last), []

    def note(_, __, output):
        if not torch._C._functorch.is_functorch_wrapped_tensor(output):
            made.append(weakref.ref(output.untyped_storage()))

    def alive():
        assert made
        return sum(storage() is not None for storage in made)

    model[1].register_forward_hook(note)
    return model, alive


@pytest.mark.parametrize(
    ("last", "route"),
    [(nn.Tanh, "rules"), (Scale, "vmap"), (Replayed, "loop"), (Branching, "loop")],
)
@pytest.mark.parametrize("verify", [False, True])
def test_per_sample_routes_drop_the_attempts_that_they_gave_up(last, route, verify):
    model, alive = watched(last())
    found = sg.clipped_grads(model, losses, torch.randn(5, 8), None, 1.0, verify=verify)
    assert (found.route, alive()) == (route, 0)


def test_expanded_weights_and_their_gradients_go_with_the_model():
    model, alive = watched(nn.Tanh())
    with sg.expand_weights(model, 5):
        losses(model(torch.randn(5, 8))).sum().backward()
    assert alive() == 0
    gradients = weakref.ref(model[0].weight.grad_sample)
    del model
    assert gradients() is None


def test_a_peak_does_not_depend_on_when_the_collector_runs():
    def step():
        for _ in range(20):
            cycle = [torch.empty(1000)]
            cycle.append(cycle)
            cycle.extend([] for _ in range(100))

    thresholds, peaks = gc.get_threshold(), set()
    gc.enable()
    try:
        for objects in (200, 700, 100_000):
            gc.set_threshold(objects, 1)
            peaks.add(sg.measure(step, repeats=1).peak_bytes)
    finally:
        gc.set_threshold(*thresholds)
    assert peaks == {20 * 4000}
    assert gc.isenabled()
