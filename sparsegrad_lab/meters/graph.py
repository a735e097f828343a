"""The memory that a piece of an autograd graph has needed, worked out after its backward pass.

By then its tensors are gone. But the nodes are still there, with the shape of each result and the
names of what each had saved. Tensors that need no gradient do not show. A budget judges the user's
loss in this way.
"""

import gc
from collections import Counter
from collections.abc import Container, Iterable
from functools import cache
from typing import Any

from torch import Tensor

from sparsegrad_lab._internal.torch_private import node_number, result_bytes, saved_names, view_base

# Nodes go by their op's name. Those in PARTS have a result that takes no new memory, and those in
# HAND_ON pass their gradient on as it is.
VIEWS = "View UnsafeView ReshapeAlias T Transpose Permute Squeeze Unsqueeze Alias"
HAND_ON = {*VIEWS.split(), "Add", "Sum", "Clone", "Cat", "Stack", "_DDPSink"}
PARTS = {*VIEWS.split(), "Slice", "Select", "Expand", "Split", "Unbind", "Diagonal"}
PRODUCTS = {"Mul", "Mm", "Bmm", "Mv", "Dot", "Addmm"}  # Each factor is saved for the other.
# SCRATCH says how many tensors as large as its input a backward formula makes on the way.
# The numbers are those of torch 2.14. Other versions make one more or one fewer for some ops.
ONE_MORE = (
    "Abs Sqrt Sin Var Std Amax Amin Clamp LinalgVectorNorm MseLoss SmoothL1Loss HuberLoss "
    "BinaryCrossEntropy BinaryCrossEntropyWithLogits"
)
SCRATCH = dict.fromkeys(ONE_MORE.split(), 1) | {"Pow": 2, "Cos": 2, "Logsumexp": 2, "Div": 2}


@cache
def _about(kind: type) -> tuple[str, bool, bool]:
    """Returns the op's name, and whether it saves its result and its operands."""
    names = saved_names(kind)
    results = [name for name in names if name in ("result", "result0", "output")]
    operands = [name for name in names if not name.startswith(("result", "indices", "condition"))]
    return kind.__name__.partition("Backward")[0], bool(results), bool(operands)


def _bytes(edge: Any) -> int:
    """Returns the size of a node's result. A single number counts for nothing."""
    return size if (size := result_bytes(*edge)) > 8 else 0


def recent_tensors() -> list[Tensor]:
    """Returns the tensors among Python's youngest objects, which are few enough to search."""
    young = gc.get_objects(generation=0) + gc.get_objects(generation=1)
    return [view_base(x) for x in young if type(x) is Tensor]


def graph_bytes(
    found: Iterable[Any], counted: Container[Any] = (), gone: int = 0
) -> tuple[int, tuple[str, ...]]:
    """Returns the most memory that these nodes have added at once, and the names of their ops.

    The results of the nodes in `counted` are left out. Of the graph's input, `gone` bytes were
    freed as soon as no node needed them. One loss has the same ops at any batch size, however often
    it is used, and whatever number it is multiplied by.
    """
    own = {node for node in found if node.next_functions}
    nodes = sorted(own, key=node_number, reverse=True)

    def memory(edge: Any) -> Any:
        while edge[0] in own and _about(edge[0].__class__)[0] in PARTS:
            edge = edge[0].next_functions[0]
        return edge

    def saves(node: Any) -> set[Any]:
        name, result, operands = _about(node.__class__)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if not operands or (name in PRODUCTS and len(edges) < 2):
            edges = []
        results = map(memory, [(node, 0)] * result + edges)
        return {e for e in results if e[0] and e[0].next_functions and e[0] not in counted}

    def bytes_of(edges: Iterable[Any]) -> int:
        return sum(_bytes(e) if e[0] in own else min(_bytes(e), gone) for e in edges)

    saved = {node: saves(node) for node in nodes}
    holders = Counter(edge for edges in saved.values() for edge in edges)
    kept, peak, results, constant, ops = bytes_of(holders), 0, 0, 0, set[str]()
    waiting: dict[Any, int] = {}  # These are gradients that a later node will take.
    for node in nodes:
        name = _about(node.__class__)[0]
        taken = [edge for edge in waiting if edge[0] is node]
        arrived = sum(map(waiting.pop, taken))
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        sizes = [*map(_bytes, edges)]
        if name not in PARTS:
            results += 0 if node in counted else bytes_of(taken)
            if name in ("Mul", "Sub") and len(edges) < 2:
                constant = max(constant, bytes_of(taken))
            ops.update([name] * any(sizes))
        scratch = SCRATCH.get(name, 0) * max(sizes, default=0)
        if name == "Div" and len(edges) < 2:  # Only the divisor's gradient needs scratch space.
            scratch = 0
        made = 0 if name in HAND_ON else sum(sizes)
        peak = max(peak, kept + sum(waiting.values()) + arrived + made + scratch)
        for edge, size in zip(edges, sizes, strict=True):
            size = min(size, arrived) if name in HAND_ON else size
            waiting[edge] = max(waiting.get(edge, 0), size)
        holders.subtract(saved[node])
        kept -= bytes_of(edge for edge in saved[node] if not holders[edge])
    # A function's variables may have held all of its results until it returned. We also allow for
    # one operand that it has made without a gradient, such as a teacher's probabilities.
    return max(peak - gone, results + constant), tuple(sorted(ops))
