"""What one backward pass kept, layer by layer, as arrays, as text and as a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sparsegrad_lab.sparse.policies import TinyProp

MOST_LINES = 12


@dataclass(frozen=True)
class MaskSettings:
    policy: TinyProp
    layer: str
    step: int
    sample: int
    dense_head: bool = True


@dataclass(frozen=True, eq=False)
class LayerResult:
    name: str
    depth: int
    dense: bool
    N: int
    K: np.ndarray  # (rows,), like the next three; a sequence has a row for each position
    Y: np.ndarray
    sample: np.ndarray
    position: np.ndarray
    Y_max: float
    line: tuple[float, float]  # the policy's share at Y = 0 and at Y = Y_max
    cosine: float  # between this weight gradient and the dense one

    @property
    def error(self) -> np.ndarray:
        return self.Y / (self.Y_max or 1)

    @property
    def work(self) -> float:
        return float(self.K.mean() / self.N)

    def whose(self, row: int) -> str:
        return f"sample {self.sample[row]}" + f", position {self.position[row]}" * self.is_sequence

    @cached_property
    def is_sequence(self) -> bool:
        return bool(self.position.any())


@dataclass(frozen=True, eq=False)
class MaskResult:
    settings: MaskSettings
    layers: tuple[LayerResult, ...]  # from the input to the output
    image: np.ndarray  # the chosen sample's input
    row: int  # in the arrays below, the chosen sample's first row that has a gradient
    signed: np.ndarray  # the gradient at the chosen layer, before masking
    mask: np.ndarray
    dense_gradient: np.ndarray  # what `gradient` would be if no later layer masked

    @cached_property
    def gradient(self) -> np.ndarray:
        """The magnitudes of `signed`."""
        return np.abs(np.nan_to_num(self.signed))

    @property
    def formula(self) -> str:
        """The rule for K, and then again with the chosen sample's numbers."""
        layer, policy = self.chosen, self.settings.policy
        whose, K = f"{layer.whose(self.row).capitalize()} at {layer.name}", layer.K[self.row]
        if layer.dense:
            return f"{whose}:\nthe head is dense, so\nK = N = {layer.N:,}"
        exact = layer.N * policy.share(layer.Y[self.row], layer.Y_max, layer.depth)
        rounded = np.clip(np.rint(exact), 1, layer.N)
        return (
            f"{whose}:\nK = round(N × (S_min + (S_max − S_min) × Y / Y_max) × zeta^depth)\n"
            f"  = round({layer.N:,} × ({policy.S_min:g} + ({policy.S_max:g} − {policy.S_min:g}) × "
            f"{layer.Y[self.row]:.4g} / {layer.Y_max:.4g}) × {policy.zeta:g}^{layer.depth}) = "
            + (f"{rounded:,.0f}" if np.rint(exact) else "0, and K is at least 1")
            + (f"; `{policy.pick}` kept {K:,} here" if rounded != K else "")
        )

    @property
    def chosen(self) -> LayerResult:
        return next(layer for layer in self.layers if layer.name == self.settings.layer)

    def near(self, count: int) -> tuple[LayerResult, ...]:
        """The chosen layer among its neighbours."""
        first = min(self.layers.index(self.chosen) - count // 2, len(self.layers) - count)
        return self.layers[max(first, 0) :][:count]

    def table(self) -> Iterator[tuple[Any, ...]]:
        of_layer = "Y_max", "N", "layer's work", "layer's cosine"
        yield "layer", "depth", "sample", "position", "Y", "K", *of_layer
        for x in self.layers:
            for row in zip(x.sample, x.position, x.Y, x.K, strict=True):
                yield x.name, x.depth, *row, x.Y_max, x.N, x.work, x.cosine

    def __str__(self) -> str:
        policy, width = self.settings.policy, max(len(layer.name) for layer in self.layers)
        rows = (
            f"  {layer.name:{width}}  depth {layer.depth}  work {layer.work:4.0%}  "
            f"cosine {layer.cosine:.2f}{'  (dense)' if layer.dense else ''}"
            for layer in self.near(MOST_LINES)
        )
        title = f"S_min {policy.S_min:g}, S_max {policy.S_max:g}, zeta {policy.zeta:g}"
        title += "" if policy.pick == "top" else f", pick {policy.pick}"
        more = [f"  and {len(self.layers) - MOST_LINES} more"] * (len(self.layers) > MOST_LINES)
        return "\n".join([f"{title} at step {self.settings.step}", *rows, *more])
