"""Interactive labs. Put one on the last line of a notebook cell to show it.

Each lab is a folder: `recipe` (what runs, and what `code()` hands out), `experiment` (settings in,
result out), `view` (the picture) and `lab` (the controls). The rest is in `_shared`.
"""

from sparsegrad_lab.labs._shared.script import show_source
from sparsegrad_lab.labs.blocks.lab import BlockSparseLab
from sparsegrad_lab.labs.grid.lab import GridLab
from sparsegrad_lab.labs.grouping.lab import GroupingLab
from sparsegrad_lab.labs.language.lab import LanguageLab
from sparsegrad_lab.labs.masks.lab import MaskLab
from sparsegrad_lab.labs.memory.lab import MemoryLab
from sparsegrad_lab.labs.model.lab import ModelLab
from sparsegrad_lab.labs.pebbles.lab import PebbleLab
from sparsegrad_lab.labs.per_sample.lab import PerSampleLab
from sparsegrad_lab.labs.per_sample_cost.lab import PerSampleCostLab
from sparsegrad_lab.labs.race.lab import RaceLab
from sparsegrad_lab.labs.recompute.lab import RecomputeLab
from sparsegrad_lab.labs.schedules.lab import ScheduleLab
from sparsegrad_lab.labs.speed.lab import SpeedLab
from sparsegrad_lab.labs.sweep.lab import SweepLab

ALL = [
    MemoryLab,
    MaskLab,
    RaceLab,
    SpeedLab,
    GridLab,
    RecomputeLab,
    ScheduleLab,
    PebbleLab,
    PerSampleLab,
    PerSampleCostLab,
    BlockSparseLab,
    GroupingLab,
    ModelLab,
    LanguageLab,
    SweepLab,
]

__all__ = [
    "ALL",
    "BlockSparseLab",
    "GridLab",
    "GroupingLab",
    "LanguageLab",
    "MaskLab",
    "MemoryLab",
    "ModelLab",
    "PebbleLab",
    "PerSampleCostLab",
    "PerSampleLab",
    "RaceLab",
    "RecomputeLab",
    "ScheduleLab",
    "SpeedLab",
    "SweepLab",
    "show_source",
]
