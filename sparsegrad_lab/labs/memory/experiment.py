"""The memory timeline of one training step, beside that of the step with no checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsegrad_lab.checkpointing.budget.blocks import find_blocks
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.recipe import first
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.memory import recipe
from sparsegrad_lab.meters.memory import KINDS, Memory

PHASES = ("forward", "backward", "update")


@dataclass(frozen=True)
class MemorySettings:
    batch_size: int
    optimizer: str
    segments: int = 1
    depth: int = 0  # 0 for the workload's own model
    width: int = 0


@dataclass(frozen=True, eq=False)
class Timeline:
    """Bytes in use by kind, after each allocation or release."""

    progress: np.ndarray  # (events,) the phase's index, plus how far through it the event is
    by_kind: np.ndarray  # (KINDS, events)
    peak: int  # the index of the highest total
    peak_phase: str
    peak_layer: str
    saved_bytes: int
    moments: np.ndarray  # the indices of the events that take room on the axis, and of the peak
    memory: Memory

    @property
    def total(self) -> np.ndarray:
        return self.by_kind.sum(0)

    @staticmethod
    def of(memory: Memory) -> "Timeline":
        events = memory.timeline
        changes = np.zeros((len(KINDS), len(events)), np.int64)
        changes[[KINDS.index(e.kind) for e in events], range(len(events))] = [
            e.bytes for e in events
        ]
        # Scalars come and go by the hundred and would stretch the axis, so they take no room.
        room = np.array([e.phase != "before" and abs(e.bytes) > 64 for e in events]) + 1e-9
        phase = np.maximum.accumulate(
            [PHASES.index(e.phase) if e.phase in PHASES else 0 for e in events]
        )
        progress = np.cumsum(room / np.bincount(phase, room)[phase]) + phase[0]
        peak = int(np.argmax([e.live_bytes for e in events]))
        where = events[peak].phase, events[peak].layer
        moments = np.union1d(np.flatnonzero(room > 0.5), [peak])
        return Timeline(
            progress, changes.cumsum(1), peak, *where, memory.saved_bytes, moments, memory
        )

    @property
    def offsets(self) -> np.ndarray:
        """How many moments each of them comes after the peak."""
        return np.arange(len(self.moments)) - np.searchsorted(self.moments, self.peak)


@dataclass(frozen=True, eq=False)
class MemoryResult:
    settings: MemorySettings
    timeline: Timeline
    plain: Timeline  # the same step with no checkpoints
    extra_flops: float  # as a share of the plain step's
    axis_bytes: int  # the top of the picture
    figures: str
    pinned: int = 0  # an index into the timeline
    can_zoom: bool = False  # whether that control is on show

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "moment", "phase", "layer", "kind", "bytes", "live bytes"
        for moment, event in enumerate(self.timeline.memory.timeline):
            yield moment, event.phase, event.layer, event.kind, event.bytes, event.live_bytes

    def __str__(self) -> str:
        settings = self.settings
        size = f"depth {settings.depth}, width {settings.width}, " if settings.depth else ""
        return (
            f"{size}batch {settings.batch_size}, {settings.optimizer}, "
            f"segments {settings.segments}\n  {self.figures}"
        )


def _blocks(model: Any, batch: Any, loss_fn: Any) -> tuple[str, ...]:
    if is_chain(model):
        return ()
    inputs, targets = first(batch)
    return tuple(find_blocks(model, inputs, lambda output: loss_fn(output, targets)))


def blocks(work: Workload) -> tuple[str, ...]:
    """What there is to checkpoint in a model that is no chain."""
    return call(_blocks, *work[work.name]).kept().run()


def _report(work: Workload, settings: MemorySettings) -> Call[Any]:
    model, batch, loss_fn = work[work.name]
    if settings.depth:
        model = call(recipe.mlp, depth=settings.depth, width=settings.width).named("model")
    step = call(recipe.measure_step, model, batch, loss_fn).kept()
    step = step.having(samples=settings.batch_size, optimizer=settings.optimizer)
    if names := blocks(work):
        return step.having(blocks=names[: settings.segments - 1])
    return step.having(segments=settings.segments)


def figures(work: Workload, settings: MemorySettings) -> Call[str]:
    report = _report(work, settings).named("report")
    plain = _report(work, replace(settings, segments=1)).named("plain")
    return call(recipe.describe, report, report if plain == report else plain)


def timeline_of(work: Workload, settings: MemorySettings) -> Timeline:
    return call(Timeline.of, _report(work, settings)).kept().run()


def run(work: Workload, settings: MemorySettings, tallest: MemorySettings) -> MemoryResult:
    """The picture is high enough for the settings `tallest` too."""
    both = settings, replace(settings, segments=1)
    timeline, plain, top = (timeline_of(work, each) for each in (*both, tallest))
    extra = recipe.extra_flops(timeline.memory, plain.memory)
    height = int(max(top.total.max(), timeline.total.max()))
    return MemoryResult(settings, timeline, plain, extra, height, figures(work, settings).run())
