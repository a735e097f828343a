"""A KeyboardInterrupt at a random moment arrives, and nothing stays behind."""

import gc
import os
import random
import signal
import time

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.sparse.convert import _call_order

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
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
    "expand_weights": inside(lambda model: sg.expand_weights(model, 64)),
    "per_sample_grads": lambda model, x: sg.per_sample_grads(model, loss_fn, x, None),
    "memory": lambda model, x: trace_memory(lambda: loss_fn(model(x)).sum().backward()),
    "flops": lambda model, x: count_flops(lambda: model(x)),
    "fit_budget": lambda model, x: sg.fit_budget(model[:2], x, 2**30),
    "sparsify's trial": lambda model, x: _call_order(model, [block[0] for block in model], x),
}


def surroundings(model):
    x = torch.ones(1, requires_grad=True)
    return {
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "saves are hooked": x.sin().grad_fn._saved_self is not x,
        "profiler": torch.autograd._profiler_enabled(),
        "grad mode": torch.is_grad_enabled(),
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


def interrupted(step, seconds):
    """Whether the interrupt came out. If the step ends first, it is waited for."""
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        step()
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            pass
        time.sleep(5)
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", STEPS)
def test_it_arrives_and_nothing_stays_behind(name):
    blocks = (
        nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64).eval(), nn.GELU()) for _ in range(4)
    )
    model, x = nn.Sequential(*blocks), torch.randn(64, 64)
    exact = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    for _ in range(2):
        start = time.perf_counter()
        STEPS[name](model, x)
    seconds, before, moments = time.perf_counter() - start, surroundings(model), random.Random(0)
    # Python run by the collector would swallow an interrupt: Hypothesis's, and that of old garbage.
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    gc.collect()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(TRIES):
            assert interrupted(lambda: STEPS[name](model, x), moments.uniform(1e-6, seconds))
            assert surroundings(model) == before
    finally:
        signal.signal(signal.SIGALRM, handler)
        gc.callbacks[:] = callbacks
    assert_close(torch.autograd.grad(model(x).sum(), [*model.parameters()]), exact)
