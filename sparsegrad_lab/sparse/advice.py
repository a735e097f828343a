"""What `sparsify` has to tell: which layers it left and why, and whether zeta starves the rest."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Self

import numpy as np
from torch import nn

from sparsegrad_lab.sparse.policies import Policy, TinyProp

STARVED_SHARE, STARVING_FACTOR = 0.01, 0.1  # it takes both: a small share, and zeta to blame


def other_matrices(model: nn.Module, known: Collection[nn.Module]) -> Iterator[tuple[str, str]]:
    """Yields the name of whatever else holds a matrix, and why it has no sparse form."""
    inside = {module for layer in known for module in layer.modules()}
    for name, module in model.named_modules():
        matrices = [
            key
            for key, p in module.named_parameters(name, recurse=False)
            if not nn.parameter.is_lazy(p) and sum(size > 1 for size in p.shape) > 1
        ]
        if module in inside or not matrices:
            continue
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            yield name, "an embedding has no matrix product to make sparse"
        elif [*module.children()] or not name:  # its other parts may well be converted
            yield from ((key, "a matrix outside any layer that can be sparse") for key in matrices)
        else:
            yield name, f"there is no sparse {type(module).__name__}"


def listing(reasons: Mapping[str, str]) -> str:
    """Returns the names by their reason. Three that differ only in numbers become one pattern."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, reason in reasons.items():
        groups[reason][re.sub(r"\d+", "*", name)].append(repr(name))
    return "; ".join(
        ", ".join(
            f"{len(names)} of {pattern!r}" if len(names) > 2 else ", ".join(names)
            for pattern, names in patterns.items()
        )
        + f" ({reason})"
        for reason, patterns in groups.items()
    )


class UncalledLayers:
    """The converted layers that have not run yet, which `sparsify` cannot tell without an example.

    All of a model's sparse layers share one, and each takes its own name out when it runs.
    """

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # by the depth that `sparsify` gave
        self.has_warned = False

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a layer's copy may run in its place, as peft's `modules_to_save` do

    def count_below(self, depth: int) -> int:
        """Returns how many of them lie nearer the output. The first call warns of them all."""
        if self.names and not self.has_warned:
            self.has_warned = True
            why = "they were not called before the first backward pass"
            warnings.warn(
                "These layers save no work, and do not count towards depth, until they run: "
                f"{listing(dict.fromkeys(reversed(self.names.values()), why))}. "
                "Pass example= to sparsify to leave them out",
                stacklevel=1,
            )
        return sum(other < depth for other in self.names)


def gentle_zeta(depth: int) -> float:
    """Returns the zeta that halves the share at this depth."""
    return math.ceil(1000 * 0.5 ** (1 / depth)) / 1000


def starvation(policy: Policy, name: str, depth: int, units: int | None) -> str | None:
    """Returns a warning if zeta leaves the layer at this depth next to nothing.

    `units` is the layer's N, which a convolution does not know before it runs.
    """
    if not isinstance(policy, TinyProp) or type(policy).share is not TinyProp.share:
        return None
    low, high = policy.share(np.array([0.0, 1.0]), 1.0, depth)
    if low >= STARVED_SHARE or policy.zeta**depth >= STARVING_FACTOR:
        return None
    kept = f"{100 * low:.2g}% to {100 * high:.2g}% of its entries"
    if units:
        counts = sorted({max(round(share * units), 1) for share in (low, high)})
        kept = f"{' to '.join(map(str, counts))} of its {units} entries"
    return (
        f"zeta={policy.zeta:g} leaves the early layers very little gradient: at depth {depth}, "
        f"{name!r} keeps {kept}. Try zeta={gentle_zeta(depth):g}, which only halves the share there"
    )
