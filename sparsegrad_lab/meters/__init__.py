"""Meters for the memory, the FLOPs and the time of a training step. `measure` runs all three.

`flops` and `timing` each stand alone. Memory takes three files, to be read in this order:

    tracing    runs the step under torch's profiler, and returns what happened as a list of events
    ledger     reads the events, and works out what each block of memory is for
    memory     sums the blocks up as a timeline, and lists the tensors at any moment of it

A budget has meters of its own, since it cannot run every step under the profiler:

    counting     counts the tensors that are alive while a step runs
    graph        works out from its autograd nodes what a loss has needed
    optimizers   measures an optimizer's state and its update

`fakes` fills a ledger from a step on tensors that have no data, for `estimate`.
"""

import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.process import growth_during
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.units import format_bytes
from sparsegrad_lab.meters.flops import counting_flops
from sparsegrad_lab.meters.memory import Memory, trace_memory
from sparsegrad_lab.meters.timing import seconds

# While `measure` repeats a step, `repeat.seen_by` is a new set each time. A budget then leaves out
# the gradients of the run before, so that every run follows the same plan.
repeat = threading.local()


@dataclass(frozen=True)
class Report(Memory):
    """The memory of one step, together with its FLOPs and its time."""

    flops: int
    seconds: float
    process_bytes: int = 0  # by how much the step makes the RAM of the whole process grow

    def __str__(self) -> str:
        return (
            f"saved {format_bytes(self.saved_bytes)}, peak {format_bytes(self.peak_bytes)}, "
            f"process +{format_bytes(self.process_bytes)}, "
            f"{self.flops / 1e6:,.1f} MFLOP, {self.seconds * 1e3:.2f} ms on {self.device}"
        )


def measure(step: Callable[[], object], *, repeats: int = 3) -> Report:
    """Runs a training step that takes no arguments, and returns its memory, FLOPs and time.

    The step really runs, 2 + `repeats` times: first for the memory of its tensors, then for its
    FLOPs and the growth of the process, then untraced for the median time. So no meter disturbs
    another, but a step that updates weights updates them that often. An optimizer that has never
    stepped is seen creating its state. `report.live()` lists the tensors at any moment.
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            "step must be a function of no arguments, such as "
            f"lambda: model(x).sum().backward(), got a {type(step).__name__}"
        )
    repeats = checks.integer("repeats", repeats, 1)
    memory = trace_memory(step, describe=True)

    def again() -> None:
        with replaced(vars(repeat), "seen_by", set()):
            step()

    with counting_flops() as counter:
        growth = growth_during(again)
    # What the first run has left, such as gradients, was in the process before the second began.
    if memory.device.type == "cpu":
        growth += sum(event.bytes for event in memory.timeline if event.phase != "before")
    time = statistics.median(seconds(again) for _ in range(repeats))
    return Report(**vars(memory), flops=counter.flops, seconds=time, process_bytes=growth)
