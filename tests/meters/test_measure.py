import gc
import os
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from common import allocator_peak, peak_on
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsegrad_lab as sg
from sparsegrad_lab.meters.memory import trace_memory

RNG_BYTES = torch.get_rng_state().numel()


def step_of(model, x, forward=None, optimizer=None):
    def step():
        (forward or model)(x).square().mean().backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()

    return step


def test_the_allocator_s_peak_leaves_out_what_an_earlier_step_left():
    def step():
        left.clear()  # as zero_grad does, or the garbage collector
        torch.empty(1000, dtype=torch.uint8)

    left = []
    assert allocator_peak(lambda: left.append(torch.empty(900, dtype=torch.uint8))) == 900
    assert allocator_peak(step) == 1000


def test_the_allocator_s_peak_does_not_depend_on_when_garbage_is_collected():
    def step():
        cycle = [torch.empty(900, dtype=torch.uint8)]
        cycle.append(cycle)
        del cycle
        [[] for _ in range(10**5)]  # enough to set the collector off
        torch.empty(1000, dtype=torch.uint8)

    assert allocator_peak(step) == 1900
    assert gc.isenabled()


MODELS = {
    "mlp": lambda: (sg.models.mlp(), (256, 1, 28, 28)),
    "sparse cnn": lambda: (sg.sparsify(sg.models.cnn2d(), sg.Fixed(0.1)), (32, 1, 28, 28)),
    "grid": lambda: (sg.GridMLP(32, 512, 64), (512, 32)),
    "transformer": lambda: (nn.TransformerEncoderLayer(32, 4, 128), (20, 16, 32)),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_peak_matches_the_allocator(make, device):
    model, shape = make()
    model.to(device)
    step = step_of(
        model, torch.randn(shape, device=device), optimizer=torch.optim.Adam(model.parameters())
    )
    step()
    report = sg.measure(step)
    assert report.device.type == device.type
    assert report.peak_bytes == pytest.approx(peak_on(device, step), rel=0.05)


def test_peak_of_known_allocations():
    def step():
        first = torch.ones(1000, dtype=torch.uint8)
        second = torch.empty(500, dtype=torch.uint8)
        del first, second
        torch.empty(1200, dtype=torch.uint8)

    report = sg.measure(step)
    assert (report.peak_bytes, report.saved_bytes, report.flops) == (1500, 0, 0)
    assert [event.live_bytes for event in report.timeline] == [1000, 1500, 500, 0, 1200, 0]


def test_a_later_step_has_the_first_step_s_peak():
    model, x = sg.models.mlp(), torch.randn(8, 784)

    def step():
        model.zero_grad()
        model(x).sum().backward()

    assert sg.measure(step).peak_bytes == sg.measure(step).peak_bytes


def test_saved_bytes_count_each_storage_once_and_no_parameters():
    model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 5))
    batch = torch.randn(1000, 10)[:8]  # the rest of the data set is not the step's
    report = sg.measure(lambda: model(batch).sum().backward())
    assert report.saved_bytes == 4 * (8 * 10 + 8 * 20)  # ReLU and the head share one tensor


@pytest.mark.parametrize("keep_rng", [False, True])
def test_a_checkpoint_saves_its_input_and_random_state_but_peaks_in_replay(keep_rng):
    model, x = (
        nn.Sequential(nn.Linear(10, 2000), nn.GELU(), nn.Linear(2000, 1)),
        torch.randn(64, 10),
    )
    report = sg.measure(
        lambda: (
            checkpoint(model, x, use_reentrant=False, preserve_rng_state=keep_rng).sum().backward()
        )
    )
    assert report.saved_bytes == x.nbytes + keep_rng * RNG_BYTES
    replayed = [e for e in report.timeline if e.kind == "recomputed"]
    assert {e.layer for e in replayed if e.bytes == 4 * 64 * 2000} == {"0", "1"}
    assert max(report.timeline, key=lambda e: e.live_bytes).phase == "backward"


@pytest.mark.parametrize("warm", [False, True])
def test_timeline_labels_layers_and_kinds(warm):
    model = sg.models.mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.randn(16, 784)).sum().backward()
        optimizer.step()

    if warm:
        step()
    timeline = sg.measure(step).timeline
    left = Counter()
    for event in timeline:
        left[event.layer, event.kind] += event.bytes
    expected = Counter()
    for name in ("fc1", "fc2", "head"):
        size = sum(p.nbytes for p in model.get_submodule(name).parameters())
        expected[name, "parameters"] = expected[name, "gradients"] = size
        expected[name, "optimizer state"] = 2 * size + 8  # two moments, two step counters
    assert +left == expected
    assert list(dict.fromkeys(e.phase for e in timeline)) == [
        "before",
        "forward",
        "backward",
        "update",
    ]
    assert any(
        (e.layer, e.kind, e.bytes) == ("act1", "activations", 4 * 16 * 256) for e in timeline
    )


def test_grid_mlp_peaks_eight_times_lower_and_grid_linear_saves_nothing():
    x, grid = torch.randn(4096, 128), sg.GridMLP(128, 4096, 256)
    tiled, plain, tiled_linear, linear = (
        trace_memory(lambda model=model: model(x).sum().backward())
        for model in (
            grid,
            grid.to_sequential(),
            sg.GridLinear(128, 64, 32, 32),
            nn.Linear(128, 64),
        )
    )
    assert plain.peak_bytes >= 8 * tiled.peak_bytes
    assert tiled_linear.saved_bytes == linear.saved_bytes == x.nbytes


@pytest.mark.parametrize(
    ("layer", "shape", "forward"),
    [
        (nn.Linear(10, 20), (8, 10), 2 * 8 * 10 * 20),
        (nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 2 * (2 * 6 * 3 * 3) * (2 * 3 * 3)),
        (nn.ConvTranspose1d(4, 6, 3), (2, 4, 5), 2 * (2 * 4 * 5) * (6 * 3)),
        (sg.SparseGradLinear(10, 20, policy=sg.Fixed(0.1)), (8, 10), 2 * 8 * 10 * 20),
    ],
)
def test_backward_costs_one_forward_per_gradient(layer, shape, forward):
    x = torch.randn(shape)
    assert sg.measure(step_of(layer, x)).flops == 2 * forward
    assert sg.measure(step_of(layer, x.requires_grad_())).flops == 3 * forward


def test_the_sparse_kernels_count_only_what_they_keep():
    layer, x, g = (
        sg.SparseGradLinear(300, 200, policy=sg.Fixed(0.1)),
        torch.randn(16, 300),
        torch.randn(16, 200),
    )
    assert sg.measure(lambda: layer(x).backward(g)).flops == 2 * 16 * 300 * (200 + 20)


def test_inference_mode_is_counted():
    layer, x = nn.Linear(10, 20), torch.randn(8, 10)
    assert sg.measure(torch.inference_mode()(lambda: layer(x))).flops == 2 * 8 * 10 * 20


def test_fused_kernels_are_counted():
    query, lstm = torch.randn(2, 4, 16, 8), nn.LSTM(8, 12)
    attention = sg.measure(lambda: nn.functional.scaled_dot_product_attention(query, query, query))
    assert attention.flops == 2 * 2 * (2 * 4) * 16 * 16 * 8
    assert sg.measure(lambda: lstm(query[0])).flops == 2 * (4 * 16) * (4 * 12) * (8 + 12)


def test_time_comes_from_untraced_runs(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    durations = iter([100, 100, 1, 9, 2])  # the two traced runs come first

    def step():
        clock[0] += next(durations)

    assert sg.measure(step).seconds == 2


def test_torch_func_steps_can_be_measured():
    x = torch.randn(100, 100)
    assert sg.measure(lambda: torch.func.grad(lambda t: t.sin().sum())(x)).peak_bytes >= x.nbytes


@pytest.mark.skipif(sys.platform == "win32", reason="the profiler's lines are not held back there")
def test_only_the_step_s_own_output_is_printed():
    program = (
        "import sys, torch, sparsegrad_lab as sg\n"
        "old = [torch.ones(1000)]\n"
        "sg.measure(lambda: (old.clear(), print('mine', file=sys.stderr)), repeats=1)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("", "mine\n" * 3)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failing_step_leaves_no_hooks(error):
    class Failing(nn.Module):
        def forward(self):
            raise error

    stderr = os.fstat(2).st_ino
    with pytest.raises(error):
        sg.measure(lambda: Failing()())
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
    assert os.fstat(2).st_ino == stderr
    assert sg.measure(lambda: torch.empty(10)).peak_bytes == 40


def test_bad_calls_are_explained():
    with pytest.raises(TypeError, match=r"step must be a function.*Linear"):
        sg.measure(nn.Linear(2, 2))
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="outside"):
        sg.measure(lambda: None)


@pytest.mark.parametrize("without", [torch.no_grad, torch.inference_mode])
def test_fused_ops_count_as_their_products(without):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), torch.randn(5, 2, 8)
    attention = 2 * 10 * 8 * 4 * 8 + 2 * 2 * 10 * 8 * 2
    with without():
        assert sg.measure(lambda: layer.eval()(x)).flops == attention + 2 * 2 * 10 * 8 * 16 == 10880
        assert sg.measure(lambda: layer.self_attn(x, x, x)).flops == attention
        weight = torch.randn(3, 8, 8)
        assert sg.measure(lambda: torch.bilinear(x[0], x[0], weight)).flops == 2 * 2 * 3 * 8 * 8


def test_the_growth_of_the_process_has_what_is_no_tensor_and_what_the_first_run_left():
    kept = []

    def step():
        kept[:] = kept or [torch.ones(2**23)]  # 32 MiB, which stay
        outside = bytearray(b"1") * 2**26
        torch.ones(2**24).sum()
        time.sleep(0.02)
        return outside

    report = sg.measure(step, repeats=1)
    assert report.peak_bytes // 2**20 == 96
    assert 96 <= report.process_bytes / 2**20 < 180
    assert "process +" in str(report)
