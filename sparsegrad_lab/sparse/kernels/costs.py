"""Estimates up to which share of kept entries the kernels beat dense products.

The costs follow from the processor and the threads, and are never timed. So a run repeats on one
machine, rounding and all. They count in the time of one dense multiply-add, and are fitted to
the break-even table of `benchmarks/sparse_speed.py`.
"""

import platform

import torch
from llvmlite.binding import get_host_cpu_name

from sparsegrad_lab._internal.kernels import max_threads
from sparsegrad_lab._internal.kernels.runtime import ceil_div
from sparsegrad_lab._internal.kernels.simd import LANES

# Torch's matrix product is MKL's on x86-64, which uses 512-bit registers on Intel's processors
# alone, and is then about twice as fast. We assume a fast product of other processors too.
_NARROW_PRODUCTS = platform.machine() in ("x86_64", "AMD64") and (
    LANES < 16 or get_host_cpu_name().startswith("znver")
)
# What the kernels pay for a multiply-add, and for listing an entry. Lesson 09's challenge counts
# on them to take a fifth of a linear layer with 128 inputs, on any processor.
LINEAR = (1.5, 400) if _NARROW_PRODUCTS else (2.5, 350)
CONV = (2.3, 300) if LANES == 16 else (2.0, 200)
MASKING = 30  # what the masked path pays for each entry, kept or not


def break_even(samples: int, fan_in: int, channels: int | None = None, groups: int = 1) -> float:
    """Returns the share of kept entries below which the kernels are faster than the masked path.

    `fan_in` is the multiply-adds for one kept entry. A filter has `channels` input channels.
    """
    if channels is None:
        (multiplying, listing), busy_threads = LINEAR, max_threads()
        dense = fan_in * (1 + 4 / samples)  # with few samples, a dense product waits for memory
    elif groups > 1 and channels < 4:  # the registers would be all but empty
        return 0.0
    else:
        registers = ceil_div(channels, LANES)
        multiplying, listing = CONV
        busy_threads = min(max_threads(), groups * registers * samples)
        dense = fan_in = fan_in // channels * registers * LANES  # both work on whole registers
    share = (dense + MASKING) / (multiplying * fan_in + listing)
    return min(share * busy_threads / torch.get_num_threads(), 0.8)
