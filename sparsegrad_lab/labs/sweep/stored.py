"""The sweep that the lab opens on, as one file of arrays. `data/rebuild_sweep.py` writes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparsegrad_lab.data import bundled
from sparsegrad_lab.labs._shared.recipe import Tested
from sparsegrad_lab.labs.sweep.recipe import Masks, PolicyRun
from sparsegrad_lab.sparse.policies import Policy

FILE = "sweep.npz"
Trials = Mapping[Policy | None, Sequence[PolicyRun]]  # each policy's runs, by seed


def write(path: Path, sweeps: Mapping[str, Trials]) -> None:
    """Writes each model's runs. Masks are kept for the first seed, which is the one on show."""
    arrays: dict[str, Any] = {}
    for model, trials in sweeps.items():
        masks = [by_seed[0].masks for by_seed in trials.values() if by_seed[0].masks]
        columns = {
            "policies": list(map(repr, trials)),
            "scores": [[(t.accuracy, t.work) for t in by_seed] for by_seed in trials.values()],
            "layers": [each.layer for each in masks[0]],
            "N": [each.N for each in masks[0]],
            "shares": [[each.shares.astype(np.float32) for each in layers] for layers in masks],
            "marks": [[each.marks for each in layers] for layers in masks],
        }
        arrays |= {f"{model}: {name}": np.array(column) for name, column in columns.items()}
    np.savez_compressed(path, **arrays)


def read(model: str, policies: Sequence[Policy | None]) -> Trials:
    """Returns a model's stored runs. `policies` are those of the default grid, dense first."""
    with np.load(bundled("data") / FILE) as arrays:
        names, scores, layers, N, shares, marks = (
            arrays[f"{model}: {name}"]
            for name in ("policies", "scores", "layers", "N", "shares", "marks")
        )
    trials = {}
    for policy in policies:
        i = names.tolist().index(repr(policy))
        masks = tuple(map(Masks, layers.tolist(), N.tolist(), shares[i - 1], marks[i - 1]))
        trials[policy] = [
            PolicyRun(policy, Tested(accuracy, np.nan), work, masks if i else ())
            for accuracy, work in scores[i].tolist()
        ]
    return trials
