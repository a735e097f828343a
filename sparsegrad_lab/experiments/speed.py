"""Timing one layer's backward pass against the share kept, on this machine."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab.meters.timing import side_by_side
from sparsegrad_lab.sparse.convert import sparsify
from sparsegrad_lab.sparse.observers import record
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.policies import Fixed, Policy

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
KINDS = ("linear", "convolution")
SIDE = 16  # of a convolution's feature maps


def sparse_twin(plain: nn.Module, policy: Policy) -> nn.Module:
    """A sparse layer on the very same parameters."""
    twin = copy.deepcopy(plain, {id(parameter): parameter for parameter in plain.parameters()})
    return sparsify(twin, policy, dense_head=False)


def backward_of(layer: nn.Module, x: Tensor, g: Tensor) -> Callable[[], object]:
    """Runs forward once, and returns a function that runs backward."""
    return partial(torch.autograd.grad, layer(x), [x, *layer.parameters()], g, retain_graph=True)


def break_even(shares: Sequence[float], speeds: Sequence[float]) -> float | None:
    """The share at which sparse stops being faster, between the points on either side."""
    i = next((i for i, speed in enumerate(speeds) if speed < 1), 0)
    if not i:
        return None
    pair = np.log([[speeds[i], speeds[i - 1]], [shares[i], shares[i - 1]]])
    return float(np.exp(np.interp(0, *pair)))


@dataclass(frozen=True)
class SpeedSettings:
    kind: str
    width: int
    batch_size: int
    pick: str

    @property
    def layer_code(self) -> str:
        if self.kind == "linear":
            return f"Linear({self.width}, {self.width})"
        return f"Conv2d({self.channels}, {self.channels}, 3, padding=1)"

    @property
    def channels(self) -> int:
        return self.width // 16

    @property
    def shape(self) -> tuple[int, ...]:
        sample = (self.width,) if self.kind == "linear" else (self.channels, SIDE, SIDE)
        return self.batch_size, *sample


@dataclass(frozen=True)
class SpeedPoint:
    share: float
    speed: float  # as a multiple of the plain layer's
    masked_speed: float  # with plain torch selection and dense products
    path: str
    dense_seconds: float


@dataclass(frozen=True)
class SpeedResult:
    settings: SpeedSettings
    points: tuple[SpeedPoint, ...] = ()

    @property
    def break_even(self) -> float | None:
        return break_even([p.share for p in self.points], [p.speed for p in self.points])

    def __str__(self) -> str:
        settings = self.settings
        title = f"{settings.layer_code} on {settings.shape}, pick {settings.pick}"
        paths = ", ".join(f"{point.share:.0%} {point.path}" for point in self.points)
        return f"{title}\n  {paths or 'not measured yet'}"


def measure_speed(settings: SpeedSettings) -> Iterator[tuple[float, SpeedResult]]:
    """Yields the share of the work done, and the result so far."""
    width, channels = settings.width, settings.channels
    linear = settings.kind == "linear"
    plain = nn.Linear(width, width) if linear else nn.Conv2d(channels, channels, 3, padding=1)
    x, g = torch.randn(settings.shape, requires_grad=True), torch.randn(settings.shape)
    dense = backward_of(plain, x, g)
    rounds = int(np.clip(0.12 / side_by_side({0: dense}, 2, min)[0], 3, 40))
    points: list[SpeedPoint] = []
    for share in SHARES:
        layer = sparse_twin(plain, Fixed(share, pick=settings.pick))
        sparse = backward_of(layer, x, g)
        with record(layer) as records:
            sparse()
        works = {"dense": dense, "sparse": sparse, "masked": force_path("masked")(sparse)}
        times = side_by_side(works, rounds, min)  # the best time: a laptop has other work to do
        speeds = times["dense"] / times["sparse"], times["dense"] / times["masked"]
        points.append(SpeedPoint(share, *speeds, records[""][0].path, times["dense"]))
        yield len(points) / len(SHARES), SpeedResult(settings, tuple(points))
