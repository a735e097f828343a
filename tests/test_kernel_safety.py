import ast
import subprocess
import sys
from pathlib import Path

import pytest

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
