"""Estimates up to which share of kept entries the kernels beat dense products.

The costs follow from the processor and the threads, and are never timed. So a run repeats on one
machine, rounding and all. They count in the time of one dense float32 multiply-add, and are fitted
to the break-even table of `benchmarks/sparse_speed.py`.
"""

import torch

from sparsegrad_lab._internal.kernels import max_threads
from sparsegrad_lab._internal.kernels.runtime import ceil_div
from sparsegrad_lab._internal.kernels.simd import FEATURES, LANES

# What the kernels pay for a multiply-add, and for listing an entry. Lesson 09's challenge counts
# on them to take a fifth of a linear layer with 128 inputs, on any processor.
LINEAR = 2.5, 350
CONV = (2.3, 300) if LANES == 16 else (2.0, 200)
MASKING = 30  # what the masked path pays for each entry, kept or not
# A dense product gains this much more from bfloat16 than a kernel, given instructions for it.
BFLOAT16 = 6 if "+amx-bf16" in FEATURES else 1.6 if {"+avx512bf16", "+bf16"} & FEATURES else 0.25


def break_even(
    samples: int,
    fan_in: int,
    channels: int | None = None,
    groups: int = 1,
    dtype: torch.dtype = torch.float32,
) -> float:
    """Returns the share of kept entries below which the kernels are faster than the masked path.

    `fan_in` is the multiply-adds for one kept entry. A filter has `channels` input channels.
    """
    speed = BFLOAT16 if dtype is torch.bfloat16 else 1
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
    share = (dense / speed + MASKING) / (multiplying * fan_in + listing)
    return min(share * busy_threads / torch.get_num_threads(), 0.8)
