"""The segment grid's published interface (pytorch/pytorch issue 11944), with its bug fixed."""

from collections.abc import Mapping
from typing import Any

import torch

from sparsegrad_lab._internal import checks
from sparsegrad_lab.checkpointing.grid import GridLinear, segments

_KEYS = ("in_max_segment", "out_max_segment", "initializer")


def get_segments(total: int, max_length: int) -> list[int]:
    """Returns the tiles' lengths. As published, a remainder joins the last: (5, 2) is [2, 3]."""
    lengths = segments(total, max_length) or [0]
    return [*lengths[:-2], sum(lengths[-2:])] if total % max_length else lengths


class GradCheckpoint_Linear(GridLinear):
    """`GridLinear`, configured by a dict.

    `initializer(rows, columns)` returns each (out, in) tile, and each bias as (1, out).
    """

    def __init__(
        self, in_features: int, out_features: int, cpc_specs: Mapping[str, Any] | None = None
    ) -> None:
        specs = {} if cpc_specs is None else cpc_specs
        if not isinstance(specs, Mapping):
            raise TypeError(f"cpc_specs must be a dict with keys from {_KEYS}, got {specs!r}")
        for key, value in specs.items():
            checks.one_of("a key of cpc_specs", key, _KEYS)
            if key != "initializer":
                checks.integer(key, value, 1)
            elif not callable(value):
                raise TypeError(f"initializer must be a function of (rows, columns), got {value!r}")
        sizes = specs.get("in_max_segment"), specs.get("out_max_segment")
        super().__init__(in_features, out_features, *sizes)
        if "initializer" in specs:
            for parameter in self.parameters():
                shape = tuple(torch.atleast_2d(parameter).shape)
                values = torch.as_tensor(specs["initializer"](*shape)).detach()
                if values.shape != shape:
                    raise ValueError(
                        f"initializer{shape} must return the shape {shape}, got {(*values.shape,)}"
                    )
                dtype = values.dtype if values.is_floating_point() else parameter.dtype
                parameter.data = values.reshape(parameter.shape).to(dtype, copy=True)
