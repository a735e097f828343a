"""Ctrl+C arrives as a KeyboardInterrupt, and leaves nothing behind on the model or in torch.

Python looks for a signal when a built-in function returns, so an interrupt nearly always lands at
the end of a torch op, where the time goes. These moments are counted and not timed, so that every
machine tries the same ones.
"""

import dis
import gc
import os
import random
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab._internal.torch_private import FunctionMode
from sparsegrad_lab.averaging import LossAverage
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory

TRIES = int(os.environ.get("INTERRUPTS", 40))


def loss_fn(outputs, _=None):
    return outputs.square().sum(1)


def inside(context):
    def step(model, x):
        with context(model):
            loss_fn(model(x)).sum().backward()

    return step


STEPS = {
    "checkpoint": lambda model, x: loss_fn(sg.checkpoint(model, x)).sum().backward(),
    "recompute": inside(lambda model: sg.recompute()),
    "grouping": inside(sg.group_param_grads),
    "expand_weights": inside(lambda model: sg.expand_weights(model, 512)),
    "per_sample_grads": lambda model, x: sg.per_sample_grads(model, loss_fn, x, None),
    "memory": lambda model, x: trace_memory(lambda: loss_fn(model(x)).sum().backward()),
    "flops": lambda model, x: count_flops(lambda: model(x)),
    "fit_budget": lambda model, x: sg.fit_budget(model, x, 2**30),
    "a step on a budget": lambda model, x: loss_fn(model(x)).sum().backward(),
    "fit_budget by blocks": lambda model, x: sg.fit_budget(model, x, 2**21),
    "a step by blocks": lambda model, x: model(x).backward(),
    "a training loss": lambda model, x: LossAverage(model).add(x, x),
}


def surroundings(model):
    x = torch.ones(1, requires_grad=True)
    return {
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "saves are hooked": x.sin().grad_fn._saved_self is not x,
        "profiler": torch.autograd._profiler_enabled(),
        "grad mode": torch.is_grad_enabled(),
        "autocast": (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        "collector": gc.isenabled(),
        "standard error": os.fstat(2).st_ino,
        "global hooks": (
            len(modules._global_forward_pre_hooks),
            len(modules._global_forward_hooks),
        ),
        "hooks": [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()],
        "training": [m.training for m in model.modules()],
        "attributes": [sorted(vars(m)) for m in model.modules()],
        "tensors": [id(tensor) for tensor in (*model.parameters(), *model.buffers())],
    }


OPS = {
    "linear",
    "gelu",
    "tanh",
    "batch_norm",
    "square",
    "sum",
    "clone",
    "mm",
    "bmm",
    "run_backward",
}


def run(step, interrupt_at=None, anywhere=False):
    """Returns the number of moments that passed, and the interrupt if one came out."""
    moments = 0

    def count(frame, event, function):
        nonlocal moments
        # Closing a generator is a "call" too, but it passes no RESUME and so sees no signal.
        starts = event == "call" and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"]
        if (event == "c_return" and (anywhere or function.__name__ in OPS)) or (
            starts and anywhere
        ):
            moments += 1
            if moments == interrupt_at:
                raise KeyboardInterrupt  # which also ends the counting

    try:
        sys.setprofile(count)
        step()
    except KeyboardInterrupt as error:
        return moments, error
    finally:
        sys.setprofile(None)
    return moments, None


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8)) for _ in range(2))
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(8, 256)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return nn.functional.cross_entropy(self.head(x), torch.arange(len(x)) % 256)


def prepared(name):
    if name.endswith("by blocks"):
        model, x = OwnLoss(), torch.randn(1024, 8)
        if name.startswith("a step"):
            model = sg.fit_budget(model, x, 1.6 * 2**20)
            assert model.plan.head
            assert model.plan.blocks[0].action != "store"
        return model, x
    blocks = (
        nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64).eval(), nn.GELU())
        for _ in range(2 if name == "fit_budget" else 4)
    )
    model, x = nn.Sequential(*blocks), torch.randn(512, 64)
    if name == "a step on a budget":
        with pytest.raises(ValueError, match="smallest") as error:
            sg.fit_budget(model, x, 0)
        model = sg.fit_budget(model, x, error.value.smallest)
        assert model.schedule.forward_calls > len(model.bounds)
    return model, x


@pytest.fixture(autouse=True)
def no_collections():
    """The collector would run other tests' finalizers in the middle of a step."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", STEPS)
def test_it_arrives_and_nothing_stays_behind(name):
    model, x = prepared(name)
    step = partial(STEPS[name], model, x)
    exact = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    total, before = min(run(step)[0] for _ in range(3)), surroundings(model)
    assert total
    for moment in random.Random(0).sample(range(1, total + 1), min(TRIES, total)):
        passed, arrived = run(step, moment)
        assert arrived or passed < moment, moment
        assert surroundings(model) == before, moment
        gc.collect(0)
    assert_close(torch.autograd.grad(model(x).sum(), [*model.parameters()]), exact)


@pytest.mark.parametrize("name", STEPS)
def test_no_module_dies_in_a_step(name, monkeypatch):
    """After a `torch.compile`, torch runs Python as a module dies, which swallows an interrupt."""
    model, x = prepared(name)
    made, initialise = [], nn.Module.__init__

    def note(self):
        made.append(weakref.ref(self))
        initialise(self)

    monkeypatch.setattr(nn.Module, "__init__", note)
    result = STEPS[name](model, x)
    assert all(module() is result is not None for module in made)


def test_a_function_mode_is_left_wherever_the_call_under_it_is_interrupted():
    """Torch takes each mode off to call the next, so it may be stopped with both of them off."""

    class Plain(FunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def step(moment=None):
        with Plain(), Plain():
            moments, error = run(partial(nn.functional.relu, x), moment, anywhere=True)
            if error:
                raise error
        return moments

    x = torch.ones(2)
    for moment in range(1, step() + 1):
        with pytest.raises(KeyboardInterrupt):
            step(moment)
        gc.collect(0)
        assert torch._C._len_torch_function_stack() == 0, moment
