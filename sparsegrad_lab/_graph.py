"""Reading autograd's graph."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def nodes_under(roots: Iterable[Any], enter: Callable[[Any], bool] = bool) -> set[Any]:
    """The nodes that these lead to, by way of those that `enter` accepts."""
    seen, waiting = set[Any](), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and enter(node):
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def leaves_among(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if node.name().endswith("::AccumulateGrad")]
