"""What does a backward pass cost, and what do you give up to make it cheaper?

This is the library. The interactive labs are in `sparsegrad_lab.labs`, and are imported only
when asked for, so a training script never loads matplotlib or ipywidgets.
"""

from sparsegrad_lab import _stored, models  # noqa: F401 (old pickles need `_stored`)
from sparsegrad_lab.blocksparse import layouts
from sparsegrad_lab.blocksparse.grouping import group_param_grads
from sparsegrad_lab.blocksparse.layer import BlockSparseLinear
from sparsegrad_lab.checkpointing.budget.fit import fit_budget
from sparsegrad_lab.checkpointing.grid import GridLinear, GridMLP, segments
from sparsegrad_lab.checkpointing.recompute import recompute
from sparsegrad_lab.checkpointing.replay.checkpoint import checkpoint
from sparsegrad_lab.checkpointing.replay.checks import ReplayMismatch
from sparsegrad_lab.checkpointing.schedule import revolve
from sparsegrad_lab.data import load_dataset
from sparsegrad_lab.estimating import estimate
from sparsegrad_lab.meters import measure
from sparsegrad_lab.per_sample.gradients import clipped_grads, per_sample_grads, per_sample_norms
from sparsegrad_lab.per_sample.rules import register_rule
from sparsegrad_lab.per_sample.session import expand_weights
from sparsegrad_lab.sparse.convert import densify, sparsify
from sparsegrad_lab.sparse.layers import SparseGradConv1d, SparseGradConv2d, SparseGradLinear
from sparsegrad_lab.sparse.observers import record
from sparsegrad_lab.sparse.policies import Fixed, Policy, TinyProp
from sparsegrad_lab.training import evaluate, fit
from sparsegrad_lab.updates import step_in_backward

__version__ = "0.3.0"

__all__ = [
    "BlockSparseLinear",
    "Fixed",
    "GridLinear",
    "GridMLP",
    "Policy",
    "ReplayMismatch",
    "SparseGradConv1d",
    "SparseGradConv2d",
    "SparseGradLinear",
    "TinyProp",
    "checkpoint",
    "clipped_grads",
    "densify",
    "estimate",
    "evaluate",
    "expand_weights",
    "fit",
    "fit_budget",
    "group_param_grads",
    "layouts",
    "load_dataset",
    "measure",
    "models",
    "per_sample_grads",
    "per_sample_norms",
    "recompute",
    "record",
    "register_rule",
    "revolve",
    "segments",
    "sparsify",
    "step_in_backward",
]
