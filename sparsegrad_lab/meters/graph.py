"""The memory that a piece of an autograd graph has needed, worked out after its backward pass.

By then its tensors are gone. But the nodes are still there, with the shape of each result and the
names of what each had saved. Tensors that need no gradient do not show. A budget judges the user's
loss in this way.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

from sparsegrad_lab._internal.torch_private import node_number, result_bytes, saved_names

# Nodes go by their op's name. Those in PARTS have a result that takes no new memory, and those in
# HAND_ON pass their gradient on as it is.
VIEWS = "View UnsafeView ReshapeAlias T Transpose Permute Squeeze Unsqueeze Alias"
HAND_ON = {*VIEWS.split(), "Add", "Sum", "Clone", "Cat", "Stack", "_DDPSink"}
PARTS = {*VIEWS.split(), "Slice", "Select", "Expand", "Split", "Unbind", "Diagonal"}
PRODUCTS = {"Mul", "Mm", "Bmm", "Mv", "Dot", "Addmm"}  # Each factor is saved for the other.
# SCRATCH says how many tensors as large as its input a backward formula makes on the way.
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


def graph_bytes(found: Iterable[Any]) -> int:
    """Returns the most memory that these autograd nodes have needed at once."""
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
        return {e for e in map(memory, [(node, 0)] * result + edges) if e[0] in own}

    saved = {node: saves(node) for node in nodes}
    holders = Counter(edge for edges in saved.values() for edge in edges)
    kept = peak = sum(result_bytes(*edge) for edge in holders)
    waiting: dict[Any, int] = {}  # These are gradients that a later node will take.
    for node in nodes:
        name = _about(node.__class__)[0]
        arrived = sum(waiting.pop(edge) for edge in [*waiting] if edge[0] is node)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        sizes = [result_bytes(*edge) for edge in edges]
        scratch = SCRATCH.get(name, 0) * max(sizes, default=0)
        if name == "Div" and len(edges) < 2:  # Only the divisor's gradient needs scratch space.
            scratch = 0
        made = 0 if name in HAND_ON else sum(sizes)
        peak = max(peak, kept + sum(waiting.values()) + arrived + made + scratch)
        for edge, size in zip(edges, sizes, strict=True):
            size = min(size, arrived) if name in HAND_ON else size
            waiting[edge] = max(waiting.get(edge, 0), size)
        holders.subtract(saved[node])
        kept -= sum(result_bytes(*edge) for edge in saved[node] if not holders[edge])
    return peak
