"""The memory of a step as the user sees it: a timeline, and the tensors at any moment of it."""

import html
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import ClassVar, SupportsIndex, overload

import torch

from sparsegrad_lab._internal.torch_private import Allocation
from sparsegrad_lab._internal.units import format_bytes
from sparsegrad_lab.meters.ledger import DescribingLedger, Ledger, Life, LiveTensor
from sparsegrad_lab.meters.tracing import Event, trace

KINDS = ("parameters", "optimizer state", "gradients", "activations", "recomputed", "scratch")
_ROWS_SHOWN = 15  # in a table, before the line that sums up the rest


@dataclass(frozen=True)
class MemoryEvent:
    """A block of memory was allocated or released."""

    phase: str  # "before", "forward", "backward" or "update"
    layer: str  # the layer that the block belongs to, "" for none
    kind: str  # one of KINDS, which `ledger` explains
    bytes: int  # negative for a release
    live_bytes: int  # the total after this event, with what was there before the step


@dataclass(frozen=True)
class Memory:
    """The memory of one step on one device."""

    saved_bytes: int  # kept for backward: each storage once, and no parameters
    peak_bytes: int  # the most that the step's own allocations held at once
    timeline: tuple[MemoryEvent, ...] = field(repr=False)
    device: torch.device
    # Largest first, or None if the tensors were not described.
    lives: tuple[Life, ...] | None = field(default=None, repr=False, compare=False, kw_only=True)

    def live(self, moment: int | None = None) -> "LiveTensors":
        """Returns the tensors just after `timeline[moment]`, or at the peak, largest first."""
        if self.lives is None:
            raise RuntimeError(
                "the tensors of this step were not described; measure it again, with "
                "measure(step) or trace_memory(step, describe=True)"
            )
        if moment is None:
            totals = [event.live_bytes for event in self.timeline]
            moment = totals.index(max(totals)) if totals else 0
        else:
            moment = _checked_moment(moment, len(self.timeline))
        return LiveTensors(life.at(moment) for life in self.lives if life.born <= moment < life.end)


def trace_memory(step: Callable[[], object], *, describe: bool = False) -> Memory:
    """Runs `step` once, and returns its memory on the GPU that it uses most, or else on the CPU.

    `describe` makes `live` work. It takes longer, and changes no figure.
    """
    events, ops_have_inputs = trace(step, describe=describe)
    device = busiest_device(events)
    ledger = DescribingLedger(device, ops_have_inputs) if describe else Ledger(device)
    ledger.read(events)
    return summed_up(ledger)


def busiest_device(events: list[Event]) -> torch.device:
    """Returns the GPU on which the most bytes were allocated, or the CPU if there is none."""
    allocated: Counter[torch.device] = Counter({torch.device("cpu"): 0})
    for event, _ in events:
        if isinstance(event, Allocation):
            allocated[event.device] += max(event.bytes, 0)
    return max(allocated, key=lambda device: (device.type != "cpu", allocated[device]))


def summed_up(ledger: Ledger) -> Memory:
    """Returns the timeline and the peaks of the entries in a ledger."""
    timeline, total, saved = [], 0, []
    for phase, block, sign in ledger.timeline():
        total += sign * block.size
        timeline.append(MemoryEvent(phase, block.layer, block.kind, sign * block.size, total))
        if block.saved and block.kind == "activations":
            saved.append(sign * block.size)
    saved_bytes = max(accumulate(saved, initial=0))
    peak_bytes = max(accumulate((sign * b.size for _, b, sign in ledger.entries), initial=0))
    lives = ledger.lives() if isinstance(ledger, DescribingLedger) else None
    return Memory(saved_bytes, peak_bytes, tuple(timeline), ledger.device, lives=lives)


def _checked_moment(moment: int, count: int) -> int:
    """Returns `moment` as an index from 0 into a timeline of `count` events."""
    indices = f"an integer from {-count} to {count - 1}, or None for the peak"
    wanted = indices if count else "None, as the timeline is empty"
    message = f"moment must be {wanted}, got {moment!r}"
    if isinstance(moment, bool) or not hasattr(moment, "__index__"):
        raise TypeError(message)
    if not -count <= moment < count:
        raise ValueError(message)
    return operator.index(moment) % count


class LiveTensors(tuple[LiveTensor, ...]):
    """A tuple of tensors that shows as a table, in print and in a notebook. So do its slices."""

    __slots__ = ()
    COLUMNS: ClassVar = ("size", "shape", "dtype", "kind", "layer", "made by", "needed by")

    @overload
    def __getitem__(self, index: SupportsIndex) -> LiveTensor: ...
    @overload
    def __getitem__(self, index: slice) -> "LiveTensors": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "LiveTensor | LiveTensors":
        found = super().__getitem__(index)
        return LiveTensors(found) if isinstance(found, tuple) else found

    def rows(self) -> list[tuple[str, ...]]:
        """Returns the cells of every tensor, in the order of `COLUMNS`."""
        return [_cells(tensor) for tensor in self]

    def _table(self) -> list[tuple[str, ...]]:
        """Returns the header and the first rows. A last row of two cells sums up any others."""
        table = [self.COLUMNS, *self[:_ROWS_SHOWN].rows()]
        if rest := self[_ROWS_SHOWN:]:
            size, noun = sum(x.bytes for x in rest), "tensors" if len(rest) > 1 else "tensor"
            table.append((format_bytes(size), f"in {len(rest):,} more {noun}"))
        return table

    def __repr__(self) -> str:
        table = self._table()
        size_width = max(len(row[0]) for row in table)
        _, *widths = (max(map(len, cells)) for cells in zip(*table[: 1 + _ROWS_SHOWN], strict=True))
        return "\n".join(
            "  ".join([size.rjust(size_width), *map(str.ljust, others, widths)]).rstrip()
            for size, *others in table
        )

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        head, body = _html_row("th", header), "".join(_html_row("td", row) for row in rows)
        # Without these classes, MathJax would typeset a layer's name from one $ to the next.
        classes = "mathjax_ignore tex2jax_ignore"
        return f'<table class="{classes}"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _cells(x: LiveTensor) -> tuple[str, ...]:
    shape = "?" if x.shape is None else str(x.shape)
    dtype = "?" if x.dtype is None else str(x.dtype).removeprefix("torch.")
    node, _, layer = x.waiting.partition(" of ")  # such as "AddmmBackward0 of fc2"
    reader = f"backward of {layer or node.partition('Backward')[0]}" if node.strip("?") else node
    return format_bytes(x.bytes), shape, dtype, x.kind, x.layer, x.op, reader


def _html_row(tag: str, cells: tuple[str, ...]) -> str:
    """Returns a row with its size on the right. A lone cell after that spans all other columns."""
    size, *others = map(html.escape, cells)
    span = f' colspan="{len(LiveTensors.COLUMNS) - 1}"' if len(others) == 1 else ""
    texts = "".join(f'<{tag}{span} style="text-align: left">{text}</{tag}>' for text in others)
    return f'<tr><{tag} style="text-align: right">{size}</{tag}>{texts}</tr>'
