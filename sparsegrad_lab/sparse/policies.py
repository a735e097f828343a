"""Policies: what share of a sample's output gradient a layer keeps.

`TinyProp` is the rule of Rüb, Maier, Mueller-Gritschneder and Sikora (arXiv 2308.09201), as in
the authors' code; `decay` is our addition. `Fixed` is meProp (Sun et al., ICML 2017).

Layers share a policy, so these two are immutable values. What changes during training, the
running maximum Y_max, belongs to the layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from sparsegrad_lab._internal import checks

PICKS = ("top", "random", "sampled", "shared")
Pick = str | Callable[[Tensor, Tensor], Tensor]


class Policy(ABC):
    """The base of `TinyProp`, of `Fixed` and of your own rule, which needs only `share`.

    pick: which entries to keep: "top", "random", "sampled", "shared" (see `selection`), or a
        function(g, K) of a (samples, N) gradient and each sample's K, which returns g with the
        dropped entries zero.
    decay: multiplies Y_max before each update, so that an outlier is forgotten.
    """

    pick: Pick = "top"
    decay: float = 1.0

    def __init__(self, *, pick: Pick | None = None, decay: float | None = None) -> None:
        given = {"pick": pick, "decay": decay}  # what is left out stays as the class has it
        vars(self).update({name: value for name, value in given.items() if value is not None})
        check_policy(self)

    @abstractmethod
    def share(self, Y: np.ndarray, Y_max: float, depth: int) -> ArrayLike:
        """Returns the share kept of each sample, from 0 to 1, or one share for them all.

        Y is each sample's error, sum |g|, and Y_max the largest that the layer has seen, these
        included, scaled to this batch's size. `depth` counts the layers between this one and the
        output.
        """

    def __repr__(self) -> str:
        settings = (
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in vars(self).items()
        )
        return f"{type(self).__name__}({', '.join(settings)})"


@dataclass(frozen=True)
class TinyProp(Policy):
    """Keeps more of the gradient for samples with a large error, and less far from the output.

    S_min: the share kept of a sample with no error.
    S_max: the share kept of a sample with the largest error the layer has seen.
    zeta: multiplies the share once for each layer between this one and the output.
    """

    S_min: float
    S_max: float
    zeta: float
    _: KW_ONLY
    pick: Pick = "top"
    decay: float = 1.0

    def __post_init__(self) -> None:
        for name in ("S_min", "S_max", "zeta", "decay"):
            value = checks.fraction(name, getattr(self, name), allow_zero=name != "decay")
            object.__setattr__(self, name, value)
        if self.S_min > self.S_max:
            raise ValueError(f"S_min must be at most S_max={self.S_max}, got {self.S_min}")
        check_policy(self)

    def share(self, Y: np.ndarray, Y_max: float, depth: int) -> np.ndarray:
        """Returns the share kept of each sample, from its error Y = sum |g|."""
        rise = (self.S_max - self.S_min) * Y / (Y_max or 1.0)  # Y_max = 0 means every Y is 0
        return (self.S_min + rise) * self.zeta**depth


@dataclass(frozen=True)
class Fixed(Policy):
    """Keeps the same share, `ratio`, of every sample in every layer."""

    ratio: float
    _: KW_ONLY
    pick: Pick = "top"

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", checks.fraction("ratio", self.ratio, allow_zero=False))
        check_policy(self)

    def share(self, Y: np.ndarray, Y_max: float, depth: int) -> np.ndarray:
        return np.full(np.shape(Y), self.ratio)


def check_policy(policy: object) -> Policy:
    """Returns the policy, or raises an error that says what is wrong with it."""
    if not isinstance(policy, Policy):
        raise TypeError(
            "policy must be a policy such as TinyProp(0.1, 0.8, 0.9), Fixed(0.1) or an instance "
            f"of your own subclass of Policy, got {policy!r}"
        )
    if not (callable(pick := policy.pick) or (isinstance(pick, str) and pick in PICKS)):
        names = ", ".join(map(repr, PICKS))
        raise ValueError(f"pick must be one of {names} or a function(g, K), got {pick!r}")
    checks.fraction("decay", policy.decay, allow_zero=False)
    return policy
