"""Meters for the memory, the FLOPs and the time of a training step. `measure` runs all three.

`flops` and `timing` each stand alone. Memory takes three files, to be read in this order:

    tracing    runs the step under torch's profiler, and returns what happened as a list of events
    ledger     reads the events, and works out what each block of memory is for
    memory     sums the blocks up as a timeline, and lists the tensors at any moment of it
"""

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
    """The memory of one step, together with its FLOPs and its time."""

    flops: int
    seconds: float

    def __str__(self) -> str:
        return (
            f"saved {format_bytes(self.saved_bytes)}, peak {format_bytes(self.peak_bytes)}, "
            f"{self.flops / 1e6:,.1f} MFLOP, {self.seconds * 1e3:.2f} ms on {self.device}"
        )


def measure(step: Callable[[], object], *, repeats: int = 3) -> Report:
    """Runs a training step that takes no arguments, and returns its memory, FLOPs and time.

    The step really runs, 2 + `repeats` times: first for memory, then for FLOPs, then untraced
    for the median time. So no meter disturbs another, but a step that updates weights updates
    them that often. Memory is that of the first run, so an optimizer that has never stepped is
    seen creating its state. `report.live()` lists the tensors at the peak, or at any other moment.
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
