"""`measure`: the three meters on one step, each in a run of its own so none disturbs another."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.units import format_bytes
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import Memory, trace_memory
from sparsegrad_lab.meters.timing import seconds


@dataclass(frozen=True)
class Report(Memory):
    flops: int
    seconds: float

    def __str__(self) -> str:
        return (
            f"saved {format_bytes(self.saved_bytes)}, peak {format_bytes(self.peak_bytes)}, "
            f"{self.flops / 1e6:,.1f} MFLOP, {self.seconds * 1e3:.2f} ms on {self.device}"
        )


def measure(step: Callable[[], object], *, repeats: int = 3) -> Report:
    """Run a no-argument training step, and report its memory, FLOPs and time.

    The step really runs, 2 + `repeats` times: first for memory, then for FLOPs, then untraced
    for the median time. If it updates weights, they are updated that often. Memory is that of
    the first run, so an optimizer that has never stepped is seen creating its state.
    `report.live()` lists the tensors at the peak, or at any other moment of the timeline.
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            "step must be a function of no arguments, such as "
            f"lambda: model(x).sum().backward(), got a {type(step).__name__}"
        )
    repeats = checks.integer("repeats", repeats, 1)
    memory = trace_memory(step, describe=True)
    flops = count_flops(step)
    time = statistics.median(seconds(step) for _ in range(repeats))
    return Report(**vars(memory), flops=flops, seconds=time)
