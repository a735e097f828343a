"""The published TinyProp and segment-grid interfaces, as thin adapters over this library.

A program written for them runs after changing its import to `sparsegrad_lab.compat`. The names
keep their published spelling. docs/compat.md lists where the results differ, and why.
"""

from sparsegrad_lab.compat.grid import GradCheckpoint_Linear, get_segments
from sparsegrad_lab.compat.layers import (
    TinyPropConv1d,
    TinyPropConv2d,
    TinyPropLayer,
    TinyPropLinear,
    TinyPropParams,
)
from sparsegrad_lab.compat.loops import evaluate, trainOneEpoch

__all__ = [
    "GradCheckpoint_Linear",
    "TinyPropConv1d",
    "TinyPropConv2d",
    "TinyPropLayer",
    "TinyPropLinear",
    "TinyPropParams",
    "evaluate",
    "get_segments",
    "trainOneEpoch",
]
