"""The tensors that are in memory at one moment, and their table."""

import html
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, SupportsIndex, overload

import torch

from sparsegrad_lab._internal.units import format_bytes

_SHOWN = 15  # rows, before the line for the rest


@dataclass(frozen=True)
class LiveTensor:
    """One block of memory. Its views share it, and are not listed."""

    bytes: int
    shape: tuple[int, ...] | None  # None if no tensor was seen that fills the block
    dtype: torch.dtype | None
    kind: str  # one of KINDS
    layer: str  # "" for none
    op: str  # that made it; "" if it is older than the step
    waiting: str  # the backward node that reads it next, "" for none, "?" if unknown


class Life(NamedTuple):
    """A block from start to end, in moments of the timeline."""

    born: int
    end: int  # the first moment without it
    changes: tuple[int, ...]  # the moments from which another node is waiting, or none
    states: tuple[LiveTensor, ...]  # before the first change, and after each

    def at(self, moment: int) -> LiveTensor:
        return self.states[bisect_right(self.changes, moment)]


class LiveTensors(tuple[LiveTensor, ...]):
    """A tuple that shows as a table, as do its slices."""

    __slots__ = ()
    COLUMNS: ClassVar = ("size", "shape", "dtype", "kind", "layer", "made by", "waiting for it")

    @overload
    def __getitem__(self, index: SupportsIndex) -> LiveTensor: ...
    @overload
    def __getitem__(self, index: slice) -> "LiveTensors": ...
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return LiveTensors(found) if isinstance(index, slice) else found

    def rows(self) -> list[tuple[str, ...]]:
        """Every tensor's cells, under `COLUMNS`."""
        return [_cells(tensor) for tensor in self]

    def _rest(self) -> tuple[str, str] | None:
        """The size and the number of those that a table leaves out."""
        if not (rest := self[_SHOWN:]):
            return None
        count = f"{len(rest):,} more tensor{'s' * (len(rest) > 1)}"
        return format_bytes(sum(tensor.bytes for tensor in rest)), f"in {count}"

    def __repr__(self) -> str:
        rows, rest = [self.COLUMNS, *self[:_SHOWN].rows()], self._rest()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if rest:
            widths[0] = max(widths[0], len(rest[0]))
            rows.append(rest)
        return "\n".join(
            "  ".join([size.rjust(widths[0]), *map(str.ljust, others, widths[1:])]).rstrip()
            for size, *others in rows
        )

    def _repr_html_(self) -> str:
        lines = [_html_row("th", self.COLUMNS)]
        lines += [_html_row("td", row) for row in self[:_SHOWN].rows()]
        if rest := self._rest():
            lines.append(_html_row("td", rest, span=len(self.COLUMNS) - 1))
        # Without these classes, MathJax would typeset a layer's name from one $ to the next.
        return (
            '<table class="mathjax_ignore tex2jax_ignore">'
            f"<thead>{lines[0]}</thead><tbody>{''.join(lines[1:])}</tbody></table>"
        )


def _cells(tensor: LiveTensor) -> tuple[str, ...]:
    shape = "?" if tensor.shape is None else str(tensor.shape)
    dtype = "?" if tensor.dtype is None else str(tensor.dtype).removeprefix("torch.")
    return (
        format_bytes(tensor.bytes),
        shape,
        dtype,
        tensor.kind,
        tensor.layer,
        tensor.op,
        tensor.waiting,
    )


def _html_row(tag: str, cells: tuple[str, ...], span: int = 1) -> str:
    size, *others = map(html.escape, cells)
    start = f'<{tag} colspan="{span}"' if span > 1 else f"<{tag}"
    texts = "".join(f'{start} style="text-align: left">{text}</{tag}>' for text in others)
    return f'<tr><{tag} style="text-align: right">{size}</{tag}>{texts}</tr>'
