import ast
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import sparsegrad_lab as sg
from sparsegrad_lab._internal.kernels import load

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="no mprotect")]
SCRIPT = Path(__file__).with_name("hostile_kernels.py")


def test_no_kernel_leaves_its_arrays():
    done = subprocess.run([sys.executable, SCRIPT, "0", "100"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = ast.literal_eval(done.stdout)
    assert len(counts) == 10 + 2  # the kernels, the results compared and the refusals
    assert min(counts.values()) >= 20


def test_the_fence_stops_a_kernel_that_does():
    program = (
        f"import runpy, ctypes, numpy; fenced = runpy.run_path({str(SCRIPT)!r})['fenced']\n"
        "array = fenced(numpy.zeros(4)); print('made', flush=True)\n"
        "ctypes.string_at(array.ctypes.data - 1, array.nbytes + 2)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.returncode < 0) == ("made\n", True)


def test_no_kernel_returns_an_array():
    """Numba would run Python to make it, and turn a Ctrl+C there into a SystemError."""
    from numba import types
    from numba.core.dispatcher import Dispatcher

    for package in ("sparse", "blocksparse"):
        load(f"sparsegrad_lab.{package}.kernels")
    results = [
        signature.return_type
        for name, module in [*sys.modules.items()]
        if name.startswith("sparsegrad_lab.")
        for value in vars(module).values()
        if isinstance(value, Dispatcher) and value.targetoptions.get("nogil")
        for signature in value.nopython_signatures
    ]
    assert len(results) == 11
    for result in results:
        for part in result if isinstance(result, types.BaseTuple) else [result]:
            assert isinstance(part, types.Number | types.Boolean | types.NoneType)


@pytest.fixture
def alarm():
    """Set a timer of CPU time that does what Ctrl+C does."""
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    yield partial(signal.setitimer, signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: sg.SparseGradLinear(16, 1024, policy=sg.TinyProp(0.05, 0.1, 1)), (64, 16)),
        (lambda: sg.SparseGradConv1d(8, 32, 3, policy=sg.Fixed(0.1, pick="sampled")), (8, 8, 200)),
        (lambda: sg.BlockSparseLinear(sg.layouts.random(16, 16, 0.5), 16), (64, 256)),
    ],
    ids=["linear", "convolution", "blocks"],
)
def test_ctrl_c_in_a_step_is_a_keyboard_interrupt(make, shape, alarm):
    layer, x = make(), torch.randn(shape, requires_grad=True)
    g = torch.randn_like(layer(x))

    def train():
        alarm(0.001)
        for _ in range(10_000):
            layer(x).backward(g)

    layer(x).backward(g)
    for _ in range(60):
        with pytest.raises(KeyboardInterrupt):
            train()


def test_ctrl_c_while_kernels_load_leaves_the_import_whole(alarm, tmp_path, monkeypatch):
    """The module swallows an interrupt, as the compiler's callbacks do."""
    (tmp_path / "slow_kernels.py").write_text(
        "import contextlib, signal\n"
        "with contextlib.suppress(KeyboardInterrupt):\n"
        "    signal.setitimer(signal.ITIMER_PROF, 0.001)\n"
        "    while signal.getitimer(signal.ITIMER_PROF)[0]:\n"
        "        pass\n"
        "    is_whole = True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        load("slow_kernels")
    assert load("slow_kernels").is_whole
