"""Interactive labs. Put one on the last line of a notebook cell to show it.

Each lab is a folder. Read its files in this order, and start with `grouping`, which is short:

recipe       the torch code that runs, which `code()` hands out as a script
experiment   the result, which is made from the settings by calling the recipe
view         the picture of a result
lab          the controls

What the labs have in common is in `_shared`.
"""

from sparsegrad_lab.labs._shared.script import show_source
from sparsegrad_lab.labs.blocks.lab import BlockSparseLab
from sparsegrad_lab.labs.fit.lab import FitLab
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

__all__ = [  # noqa: RUF022 (the labs are in the order of the lessons)
    "MemoryLab",
    "MaskLab",
    "RaceLab",
    "SpeedLab",
    "GridLab",
    "RecomputeLab",
    "ScheduleLab",
    "PebbleLab",
    "PerSampleLab",
    "PerSampleCostLab",
    "BlockSparseLab",
    "GroupingLab",
    "ModelLab",
    "LanguageLab",
    "SweepLab",
    "FitLab",
    "ALL",
    "show_source",
]
ALL = [globals()[name] for name in __all__ if name.endswith("Lab")]
