"""What other platforms do differently, simulated here."""

import os
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsegrad_lab as sg
from sparsegrad_lab import labs
from sparsegrad_lab._internal import kernels, ops
from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab.checkpointing.replay.checks import OpLog
from sparsegrad_lab.meters import timing, tracing
from sparsegrad_lab.meters.counting import MemoryCounter
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.per_sample.axes import Axis, Tracker
from sparsegrad_lab.sparse.paths import force_path


def test_a_device_with_a_silent_allocator_is_refused(monkeypatch):
    monkeypatch.setattr(tracing, "UNMETERED", {"cpu"})  # as if it were an Apple GPU
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.ones(2, 4)
    for call in (
        lambda: sg.measure(lambda: model(x).sum().backward()),
        lambda: sg.measure(lambda: x.clone().requires_grad_().sin()),
        lambda: sg.fit_budget(model, x, 2**20),
    ):
        with pytest.raises(ValueError, match=r"cannot be measured on device 'cpu'.*on the CPU"):
            call()


@pytest.mark.slow
def test_labs_move_off_such_a_device_and_say_so(monkeypatch):
    model = sg.models.mlp([8, 8])
    plain = labs.MemoryLab(model).summary
    monkeypatch.setattr("sparsegrad_lab.labs._shared.workload.UNMETERED", {"cpu"})
    with pytest.warns(UserWarning, match="uses a copy of the model and the batch on the CPU"):
        assert labs.MemoryLab(model).summary == plain


@pytest.fixture
def apple(monkeypatch):
    gpu = SimpleNamespace(generator=torch.Generator(), waits=[])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: gpu.generator)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: gpu.waits.append("wait"))
    return gpu


def test_an_apple_gpu_is_waited_for_and_its_generator_is_kept(apple):
    timing.seconds(lambda: apple.waits.append("work"))
    assert apple.waits == ["wait", "work", "wait"]
    before, draws = apple.generator.get_state(), []
    for _ in range(2):
        with private_rng(5):
            draws.append(torch.rand(3, generator=apple.generator))
    assert_close((draws[0], apple.generator.get_state()), (draws[1], before))
    assert_close(draws[0], torch.rand(3, generator=torch.Generator().manual_seed(5)))


def test_linear_as_one_op():
    layer, x, aten = nn.Linear(5, 7), torch.randn(4, 3, 5, requires_grad=True), torch.ops.aten
    y = layer(x)
    forward = ops.facts(aten.linear.default).flops((x, layer.weight, layer.bias), y)
    backward = ops.facts(aten.linear_backward.default).flops((x, y, layer.weight, [True] * 3), ())
    assert forward + backward == sg.measure(lambda: layer(x).sum().backward()).flops
    for dim, where in ((0, Axis(0)), (1, Axis(1)), (2, "linear")):
        tracker = Tracker(x.shape[dim])
        arguments = tracker.enter(x.detach(), dim), layer.weight
        assert tracker.locate(tracker.follow(aten.linear.default, arguments, {})) == where


def test_a_gpu_is_warmed_up_before_the_count_begins(monkeypatch):
    seen, addmm = [], torch.addmm
    monkeypatch.setattr(tracing, "started_gpus", lambda: [torch.device("cpu")])
    monkeypatch.setattr(torch, "addmm", lambda *a: seen.append("product") or addmm(*a))
    assert trace_memory(lambda: seen.append("step")).peak_bytes == 0
    assert seen == ["product", "step"]


def test_the_peak_where_the_profiler_drops_releases_outside_any_op(monkeypatch):
    def as_on_a_gpu(profile):
        roots = profile.kineto_results.experimental_event_tree()
        roots = [event for event in roots if event.name != "[memory]"]
        tree = SimpleNamespace(experimental_event_tree=lambda: roots)
        return events(SimpleNamespace(kineto_results=tree, record_shapes=False))

    def step():
        for _ in range(3):
            torch.empty(1000, dtype=torch.uint8)

    events = tracing.private.profiler_events
    monkeypatch.setattr(tracing.private, "profiler_events", as_on_a_gpu)
    assert trace_memory(step).peak_bytes == 1000


def test_a_gpu_s_digests_are_seen_by_a_counter_of_memory_and_by_no_other_mode():
    with MemoryCounter(torch.device("cpu"), {}) as counter, OpLog() as log:
        with tracing.private.only_modes(lambda mode: isinstance(mode, MemoryCounter)):
            torch.ones(100).sin()
        assert tracing.private.dispatch_modes() == [counter, log]
    assert (counter.peak, log.entries) == (800, [])


class Nested(torch.autograd.Function):
    """Runs a backward pass inside 61 others. Autograd gives it a thread, as it does on a GPU."""

    @staticmethod
    def forward(ctx, x, backward, depth):
        ctx.inside = backward, depth - 1
        return x.clone()

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, g):
        backward, depth = ctx.inside
        if depth:
            backward = Nested.apply(g.detach().requires_grad_(), *ctx.inside).backward
        backward()
        return None, None, None


@pytest.mark.filterwarnings("error:.*exceeds its budget")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_budget_does_not_take_the_model_for_the_loss_when_backward_has_a_thread(reentrant):
    model, ids = sg.models.decoder(100, 16, 4), torch.randint(100, (4, 64))
    example = {"ids": ids, "labels": ids}
    plain, threads = sg.fit_budget(model, example, "1 GiB").predicted_peak_bytes, set()
    fitted = sg.fit_budget(model, example, 0.6 * plain)

    def run_ahead(gradient):  # Each thread numbers its own nodes, and replays make many.
        threads.add(threading.get_ident())
        with torch.enable_grad():
            sum([torch.ones((), requires_grad=True)] * 1000)

    def loss(_):
        return fitted(**example)["loss"]

    def steps():
        for _ in range(5):
            x = torch.ones((), requires_grad=True)
            y = checkpoint(loss, x, use_reentrant=True) if reentrant else loss(x)
            Nested.apply(x, y.backward, 61).backward()
            model.zero_grad()
        return threading.get_ident()

    model.head.weight.register_hook(run_ahead)
    with ThreadPoolExecutor(1) as new_thread:
        assert threads.isdisjoint([new_thread.submit(steps).result()])
    assert threads


def test_a_windows_console_is_not_redirected(monkeypatch):
    seen = []
    monkeypatch.setattr(tracing, "sys", SimpleNamespace(platform="win32", stderr=sys.stderr))
    trace_memory(lambda: seen.append(os.fstat(2).st_ino))
    assert seen == [os.fstat(2).st_ino]


def test_the_convolution_kernel_where_numpy_counts_in_int32(monkeypatch):
    layer, x = sg.SparseGradConv2d(4, 4, 3, policy=sg.Fixed(0.2)), torch.randn(2, 4, 6, 6)
    g, arange, results = torch.randn(2, 4, 4, 4), np.arange, []
    for path in ("masked", "kernel", "kernel"):  # the first kernel run compiles
        if len(results) == 2:
            monkeypatch.setattr(np, "arange", lambda n, dtype=np.int32: arange(n, dtype=dtype))
        with force_path(path):
            results.append(torch.autograd.grad(layer(x), layer.weight, g))
    assert_close(results[2], results[0])


@pytest.mark.parametrize(("share", "path"), [(0.2, "masked"), (0.02, "kernel")])
def test_kernels_on_one_thread_must_beat_dense_products_on_many(monkeypatch, share, path):
    monkeypatch.setattr(kernels, "OPENMP", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    layer = sg.SparseGradLinear(512, 512, policy=sg.Fixed(share))
    with sg.record(layer) as records:
        layer(torch.randn(32, 512)).square().sum().backward()
    assert records[""][0].path == path


@pytest.mark.parametrize(
    ("feature", "share"), [("+avx2", 0.8), ("+avx512bf16", 0.24), ("+amx-bf16", 0.07)]
)
def test_the_kernels_give_way_sooner_where_dense_products_are_fast(monkeypatch, feature, share):
    from sparsegrad_lab.sparse.kernels import costs

    monkeypatch.setattr("sparsegrad_lab._internal.kernels.simd.FEATURES", {feature})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    break_even = runpy.run_path(costs.__file__)["break_even"]
    assert break_even(10**4, 2048, dtype=torch.bfloat16) == pytest.approx(share, abs=0.01)
    assert break_even(10**4, 2048) == pytest.approx(0.38, abs=0.01)
    assert break_even(400, 128) > 0.21  # the challenge's solution, with room for `sampled`'s luck


def test_two_threads_measure_at_once():
    """As when a slider is moved while a cell runs, since JupyterLab gives widgets a thread."""
    models, x = [sg.models.mlp([16] * depth) for depth in (2, 5)], torch.randn(8, 784)
    together = threading.Barrier(2)

    def report(model):
        def step():
            F.relu(model(x)).sum().backward()
            model.zero_grad()

        measured = sg.measure(step, repeats=5)
        return measured.peak_bytes, measured.flops, [(e.layer, e.bytes) for e in measured.timeline]

    def several(model):
        together.wait()
        return [report(model) for _ in range(10)]

    alone = [[report(model)] * 10 for model in models]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(several, models)) == alone
