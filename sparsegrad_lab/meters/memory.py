"""From a traced step to a memory timeline, and to the tensors that are live at any moment of it."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from sparsegrad_lab._internal.torch_private import Allocation
from sparsegrad_lab.meters.describing import Describer
from sparsegrad_lab.meters.ledger import Ledger
from sparsegrad_lab.meters.live import Life, LiveTensors
from sparsegrad_lab.meters.tracing import Event, trace

KINDS = ("parameters", "optimizer state", "gradients", "activations", "recomputed", "scratch")


@dataclass(frozen=True)
class MemoryEvent:
    """A block was allocated or released."""

    phase: str  # "before", "forward", "backward" or "update"
    layer: str  # the layer the block belongs to, "" for none
    kind: str  # one of KINDS
    bytes: int  # negative for a release
    live_bytes: int  # the total after this event, floor included


@dataclass(frozen=True)
class Memory:
    saved_bytes: int  # kept for backward: each storage once, parameters apart
    peak_bytes: int  # the most that the step's own allocations held at once
    timeline: tuple[MemoryEvent, ...] = field(repr=False)
    device: torch.device
    # Largest first. The default also serves reports that were pickled without this field.
    lives: tuple[Life, ...] | None = field(default=None, repr=False, compare=False, kw_only=True)

    def live(self, moment: int | None = None) -> LiveTensors:
        """The tensors in memory just after `timeline[moment]`, or at the peak, largest first."""
        if self.lives is None:
            raise RuntimeError(
                "the tensors of this step were not described; measure it again, with "
                "measure(step) or trace_memory(step, describe=True)"
            )
        if moment is None:
            totals = [event.live_bytes for event in self.timeline]
            moment = totals.index(max(totals)) if totals else 0
        else:
            moment = _position(moment, len(self.timeline))
        return LiveTensors(life.at(moment) for life in self.lives if life.born <= moment < life.end)


def _position(moment: int, count: int) -> int:
    indices = f"an integer from {-count} to {count - 1}" if count else ""
    wanted = f"{indices}, or None for the peak" if count else "None, as the timeline is empty"
    message = f"moment must be {wanted}, got {moment!r}"
    if isinstance(moment, bool) or not hasattr(moment, "__index__"):
        raise TypeError(message)
    if not -count <= moment < count:
        raise ValueError(message)
    return operator.index(moment) % count


def busiest_device(events: list[Event]) -> torch.device:
    allocated: Counter[torch.device] = Counter({torch.device("cpu"): 0})
    for event, _ in events:
        if isinstance(event, Allocation):
            allocated[event.device] += max(event.bytes, 0)
    return max(allocated, key=lambda device: (device.type != "cpu", allocated[device]))


def trace_memory(step: Callable[[], object], *, describe: bool = False) -> Memory:
    """Run `step` once. The figures are for the GPU it uses most, or else for the CPU.

    `describe` makes `live` work. It takes longer, and changes no figure.
    """
    events, has_inputs = trace(step, describe=describe)
    device = busiest_device(events)
    ledger = Describer(device, has_inputs) if describe else Ledger(device)
    ledger.read(events)

    entries = [("before", block, +1) for block in ledger.old.values()] + ledger.entries
    totals = list(accumulate(sign * block.size for _, block, sign in entries))
    timeline = tuple(
        MemoryEvent(phase, block.layer, block.kind, sign * block.size, total)
        for (phase, block, sign), total in zip(entries, totals, strict=True)
    )
    saved = (sign * b.size for _, b, sign in entries if b.saved and b.kind == "activations")
    floor = sum(block.size for block in ledger.old.values())
    peak = max(totals, default=0) - floor
    lives = ledger.lives() if isinstance(ledger, Describer) else None
    return Memory(max(accumulate(saved), default=0), peak, timeline, device, lives=lives)
