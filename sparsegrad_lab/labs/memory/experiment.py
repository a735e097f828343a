"""The memory timeline of one training step, beside that of the step with no checkpoints."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.checkpointing.budget.blocks import find_blocks
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.recipe import Batch, first
from sparsegrad_lab.labs._shared.results import Result, Table
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.memory import recipe
from sparsegrad_lab.meters.memory import KINDS, Memory

PHASES = ("forward", "backward", "update")
MOST_DEPTH, MOST_WIDTH = 16, 256  # of the built-in MLP


@dataclass(frozen=True)
class MemorySettings:
    """The controls' values. The last three have no control where the model does not allow it."""

    batch_size: int
    optimizer: str
    zoom: bool = False
    moment: int = 0
    segments: int = 1
    depth: int = 0  # 0 for the workload's own model
    width: int = 0


class Timeline:
    """The bytes in use after each event, which is an allocation or a release.

    `by_kind` has a row for each of KINDS. `progress` is an event's place on the axis: the index of
    its phase, plus how far through the phase it is. `peak` is the index of the highest `total`.
    `moments` are the indices of the events that can be pinned, and `offsets` says how many moments
    each of them comes after the peak.
    """

    def __init__(self, memory: Memory) -> None:
        events, self.memory, self.saved_bytes = memory.timeline, memory, memory.saved_bytes
        changes = np.zeros((len(KINDS), len(events)), np.int64)
        for index, event in enumerate(events):
            changes[KINDS.index(event.kind), index] = event.bytes
        self.by_kind = changes.cumsum(1)
        self.total = self.by_kind.sum(0)
        self.peak = int(np.argmax([event.live_bytes for event in events]))
        self.peak_phase, self.peak_layer = events[self.peak].phase, events[self.peak].layer

        # Scalars come and go by the hundred and would stretch the axis, so they take no room.
        room = np.array([e.phase != "before" and abs(e.bytes) > 64 for e in events]) + 1e-9
        phases = [PHASES.index(e.phase) if e.phase in PHASES else 0 for e in events]
        phase = np.maximum.accumulate(phases)
        self.progress = np.cumsum(room / np.bincount(phase, room)[phase]) + phase[0]
        self.moments = np.union1d(np.flatnonzero(room > 0.5), [self.peak])
        self.offsets = np.arange(len(self.moments)) - np.searchsorted(self.moments, self.peak)


def _blocks(model: nn.Module, batch: Batch, loss_fn: LossFn) -> tuple[str, ...]:
    if is_chain(model):
        return ()
    inputs, targets = first(batch)
    return tuple(find_blocks(model, inputs, lambda output: loss_fn(output, targets)))


def blocks(work: Workload) -> tuple[str, ...]:
    """Returns the names of the blocks to checkpoint. A chain has none: it is cut into segments."""
    return call(_blocks, *work[work.name]).kept().run()


def _report(work: Workload, settings: MemorySettings) -> Call[Memory]:
    """Returns the call that measures a step with these settings."""
    model, batch, loss_fn = work[work.name]
    if settings.depth:
        model = call(recipe.mlp, depth=settings.depth, width=settings.width).named("model")
    step = call(recipe.measure_step, model, batch, loss_fn).kept()
    step = step.having(samples=settings.batch_size, optimizer=settings.optimizer)
    if names := blocks(work):
        return step.having(blocks=names[: settings.segments - 1])
    return step.having(segments=settings.segments)


def timeline_of(work: Workload, settings: MemorySettings) -> Timeline:
    return call(Timeline, _report(work, settings)).kept().run()


class MemoryResult(Result):
    """The step's `timeline`, and the `plain` one of the same step with no checkpoints.

    `axis_bytes` is the top of the picture, and `pinned` is the index of the pinned event.
    `can_zoom` tells whether that control is on show.
    """

    def __init__(self, work: Workload, settings: MemorySettings, can_zoom: bool) -> None:
        self.settings, self.can_zoom, unsplit = settings, can_zoom, replace(settings, segments=1)
        self.timeline, self.plain = timeline_of(work, settings), timeline_of(work, unsplit)
        self.extra_flops = recipe.extra_flops(self.timeline.memory, self.plain.memory)
        self.pinned = int(self.timeline.moments[settings.moment - self.timeline.offsets[0]])

        largest = MemorySettings(work.samples, "Adam")
        if settings.depth:
            largest = replace(largest, depth=MOST_DEPTH, width=MOST_WIDTH)
        tallest = self.plain if settings.zoom else timeline_of(work, largest)
        self.axis_bytes = int(max(tallest.total.max(), self.timeline.total.max()))

        report, plain = _report(work, settings).named("report"), _report(work, unsplit)
        figures = call(recipe.describe, report, report if plain == report else plain.named("plain"))
        self.calls, self.figures = [figures], figures.run()

    def table(self) -> Table:
        yield "moment", "phase", "layer", "kind", "bytes", "live bytes"
        for moment, event in enumerate(self.timeline.memory.timeline):
            yield moment, event.phase, event.layer, event.kind, event.bytes, event.live_bytes

    def __str__(self) -> str:
        settings = self.settings
        size = f"depth {settings.depth}, width {settings.width}, " if settings.depth else ""
        step = f"batch {settings.batch_size}, {settings.optimizer}, segments {settings.segments}"
        return f"{size}{step}\n  {self.figures}"
