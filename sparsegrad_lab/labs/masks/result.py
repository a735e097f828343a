"""What one backward pass kept, layer by layer, as arrays, as text and as a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sparsegrad_lab.labs._shared.rules import name_of
from sparsegrad_lab.sparse.policies import Policy, TinyProp

MOST_LINES = 12


@dataclass(frozen=True)
class MaskSettings:
    policy: Policy
    layer: str
    step: int
    sample: int
    dense_head: bool
    source: Any  # the call that gave the policy

    @property
    def line(self) -> TinyProp | None:
        """The policy, if the three sliders set it."""
        return self.policy if type(self.policy) is TinyProp else None

    @property
    def pick(self) -> str:
        return self.policy.pick if isinstance(self.policy.pick, str) else name_of(self.policy.pick)


@dataclass(frozen=True, eq=False)
class LayerResult:
    name: str
    depth: int
    dense: bool
    N: int
    K: np.ndarray  # (rows,), like the other arrays; a sequence has a row for each position
    Y: np.ndarray
    sample: np.ndarray
    position: np.ndarray
    Y_max: float
    ratio: np.ndarray
    line: tuple[float, ...]  # TinyProp's share at Y = 0 and at Y = Y_max; empty for another rule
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
        layer, policy = self.chosen, self.settings.line
        whose, K = f"{layer.whose(self.row).capitalize()} at {layer.name}", layer.K[self.row]
        if layer.dense:
            return f"{whose}:\nthe head is dense, so\nK = N = {layer.N:,}"
        exact = layer.N * layer.ratio[self.row]
        rounded, Y = np.clip(np.rint(exact), 1, layer.N), layer.Y[self.row]
        if policy:
            rule = "(S_min + (S_max − S_min) × Y / Y_max) × zeta^depth"
            numbers = (
                f"({policy.S_min:g} + ({policy.S_max:g} − {policy.S_min:g}) × "
                f"{Y:.4g} / {layer.Y_max:.4g}) × {policy.zeta:g}^{layer.depth}"
            )
        else:
            arguments = f"Y={Y:.4g}, Y_max={layer.Y_max:.4g}, depth={layer.depth}"
            rule = f"{type(self.settings.policy).__name__}.share({arguments})"
            numbers = f"{layer.ratio[self.row]:.4g}"
        return (
            f"{whose}:\nK = round(N × {rule})\n  = round({layer.N:,} × {numbers}) = "
            + (f"{rounded:,.0f}" if np.rint(exact) else "0, and K is at least 1")
            + (f"; `{self.settings.pick}` kept {K:,} here" if rounded != K else "")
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
        line, width = self.settings.line, max(len(layer.name) for layer in self.layers)
        rows = (
            f"  {layer.name:{width}}  depth {layer.depth}  work {layer.work:4.0%}  "
            f"cosine {layer.cosine:.2f}{'  (dense)' if layer.dense else ''}"
            for layer in self.near(MOST_LINES)
        )
        title = type(self.settings.policy).__name__
        if line:
            title = f"S_min {line.S_min:g}, S_max {line.S_max:g}, zeta {line.zeta:g}"
        title += "" if self.settings.pick == "top" else f", pick {self.settings.pick}"
        more = [f"  and {len(self.layers) - MOST_LINES} more"] * (len(self.layers) > MOST_LINES)
        return "\n".join([f"{title} at step {self.settings.step}", *rows, *more])
