"""Timing one layer's backward pass at one share kept, on this machine."""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.recipe import seed
from sparsegrad_lab.meters.timing import side_by_side
from sparsegrad_lab.sparse.paths import fastest_products, force_path


def sparse_twin(plain: nn.Module, policy: sg.Policy) -> nn.Module:
    """Returns a sparse layer on the very same parameters."""
    twin = copy.deepcopy(plain, {id(parameter): parameter for parameter in plain.parameters()})
    return sg.sparsify(twin, policy, dense_head=False)


def backward_of(layer: nn.Module, x: Tensor, g: Tensor) -> Callable[[], object]:
    """Runs forward once, and returns a function that runs backward."""
    return partial(torch.autograd.grad, layer(x), [x, *layer.parameters()], g, retain_graph=True)


class SpeedPoint(NamedTuple):
    share: float
    speed: float  # as a multiple of the fastest dense speed
    masked_speed: float  # with plain torch selection and dense products
    path: str
    dense_seconds: float
    plain_seconds: float  # of torch's own layer

    def __str__(self) -> str:
        return (
            f"{self.share:.0%} {self.path}: {self.speed:.2f} times the speed of dense, "
            f"and {self.masked_speed:.2f} times with a mask in plain torch"
        )


def time_backward(
    shape: tuple[int, ...], pick: str, share: float, dtype: str = "float32"
) -> SpeedPoint:
    """Times a linear layer if `shape` is (samples, width), and else a convolution.

    The dense time is that of the plain layer, or of oneDNN's products if they are faster.
    """
    seed()
    width = shape[1]
    plain = nn.Linear(width, width) if len(shape) == 2 else nn.Conv2d(width, width, 3, padding=1)
    precision = getattr(torch, dtype)
    x, g = torch.randn(shape, dtype=precision).requires_grad_(), torch.randn(shape, dtype=precision)
    layer = sparse_twin(plain, sg.Fixed(share, pick=pick))
    with torch.autocast("cpu", enabled=dtype == "bfloat16", cache_enabled=False):
        dense, sparse = backward_of(plain, x, g), backward_of(layer, x, g)
    with sg.record(layer) as records:
        sparse()
    rounds = int(np.clip(0.12 / side_by_side({0: dense}, 1, min)[0], 3, 40))
    works = {"dense": dense, "sparse": sparse, "masked": force_path("masked")(sparse)}
    if len(shape) == 2 and dtype == "float32":
        works["oneDNN"] = torch.no_grad()(lambda: (fastest_products(g, x, plain.weight), g.sum(0)))
    times = side_by_side(works, rounds, min)  # the best time: a laptop has other work to do
    best = min(times["dense"], times.get("oneDNN", np.inf))
    speeds = best / times["sparse"], best / times["masked"]
    return SpeedPoint(share, *speeds, records[""][0].path, best, times["dense"])
