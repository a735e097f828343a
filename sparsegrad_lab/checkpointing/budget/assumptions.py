"""What a plan counted on, and warnings for a step that asks for more.

One thing that it counted on is the memory of the loss, which is judged afterwards from its graph.
A fitted model never sees the loss being computed. But when the gradient reaches its output, the
loss's nodes are still there, with the shape of each result and the names of what each had saved.
So we follow its backward pass on paper. Tensors that need no gradient do not show.
"""

import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from itertools import takewhile
from traceback import walk_stack
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparsegrad_lab._internal.layers import autocast_dtype
from sparsegrad_lab._internal.ops import leaves_among, nodes_under
from sparsegrad_lab._internal.torch_private import (
    next_node_number,
    node_number,
    result_bytes,
    roots_of_backward,
    saved_names,
)
from sparsegrad_lab._internal.units import format_bytes
from sparsegrad_lab.batches import arguments, tensors

# Nodes by their op's name. A view's result takes no memory, and these also hand a gradient on.
VIEWS = "View UnsafeView ReshapeAlias T Transpose Permute Squeeze Unsqueeze Alias"
HAND_ON = {*VIEWS.split(), "Add", "Sum", "Clone", "Cat", "Stack"}
PARTS = {*VIEWS.split(), "Slice", "Select", "Expand", "Split", "Unbind", "Diagonal"}
PRODUCTS = {"Mul", "Mm", "Bmm", "Mv", "Dot", "Addmm"}  # each factor is saved for the other's sake
# How many tensors as large as its input a backward formula makes on the way.
ONE_MORE = (
    "Abs Sqrt Sin Var Std Amax Amin Clamp LinalgVectorNorm MseLoss SmoothL1Loss HuberLoss "
    "BinaryCrossEntropy BinaryCrossEntropyWithLogits"
)
SCRATCH = dict.fromkeys(ONE_MORE.split(), 1) | {"Pow": 2, "Cos": 2, "Logsumexp": 2, "Div": 2}


class Needs(NamedTuple):
    peak: float  # above the model's output
    lasting: float  # the gradients of the weights that it uses, which stay


@cache
def _about(kind: type) -> tuple[str, bool, bool]:
    """Returns the op's name, and whether it saves its result and its operands."""
    names = saved_names(kind)
    results = [name for name in names if name in ("result", "result0", "output")]
    operands = [name for name in names if not name.startswith(("result", "indices", "condition"))]
    return kind.__name__.partition("Backward")[0], bool(results), bool(operands)


def estimate(roots: Iterable[Any], first: int) -> Needs:
    """Returns what the nodes between `roots` and the model need. They count from `first` on."""
    found = nodes_under(roots, lambda node: node_number(node) >= first)
    nodes = sorted((n for n in found if n.next_functions), key=node_number, reverse=True)
    own = set(nodes)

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
    waiting: dict[Any, int] = {}  # gradients
    for node in nodes:
        name = _about(node.__class__)[0]
        arrived = sum(waiting.pop(edge) for edge in [*waiting] if edge[0] is node)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        sizes = [result_bytes(*edge) for edge in edges]
        scratch = SCRATCH.get(name, 0) * max(sizes, default=0)
        if name == "Div" and len(edges) < 2:  # the work is in the divisor's gradient
            scratch = 0
        made = 0 if name in HAND_ON else sum(sizes)
        peak = max(peak, kept + sum(waiting.values()) + arrived + made + scratch)
        for edge, size in zip(edges, sizes, strict=True):
            size = min(size, arrived) if name in HAND_ON else size
            waiting[edge] = max(waiting.get(edge, 0), size)
        holders.subtract(saved[node])
        kept -= sum(result_bytes(*edge) for edge in saved[node] if not holders[edge])
    return Needs(peak, sum(leaf.nbytes for leaf in leaves_among(found)))


THE_INPUT = "the input"


def by_name(forward: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns a call's arguments by name, whether they came by position or by keyword."""
    try:
        found = inspect.signature(forward).parameters.values() if args else ()
    except ValueError:  # a built-in function does not tell
        found = ()
    names = [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | kwargs


def tensor_facts(model: nn.Module, inputs: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Returns the shape, dtype and `requires_grad` of each input and parameter.

    It leaves out a bare number, such as the Trainer's count of labels, which takes little memory.
    """
    found = {}
    for name, value in inputs.items():
        label = THE_INPUT if name == "input" else f"{THE_INPUT} {name!r}"
        for i, x in enumerate(x for x in tensors(value) if x.dim()):
            found[label + f", tensor {i + 1}" * bool(i)] = x
    found |= {f"{name!r}": p for name, p in model.named_parameters()}
    return {name: (tuple(t.shape), t.dtype, t.requires_grad) for name, t in found.items()}


def _classes(model: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in model.named_modules() if name}


def _autocast(inputs: dict[str, Any]) -> Any:
    return next(filter(None, (autocast_dtype(x.device.type) for x in tensors(inputs))), "off")


def in_training(model: nn.Module) -> frozenset[int]:
    return frozenset(i for i, module in enumerate(model.modules()) if module.training)


def warn(message: str) -> None:
    """Warns at the user's line, which lies under a varying number of torch's frames and ours."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe()))
    inner = takewhile(lambda name: name.startswith(("torch.", "sparsegrad_lab.")), names)
    warnings.warn(message, stacklevel=1 + len([*inner]))


class Assumptions(NamedTuple):
    """What a plan counted on. It holds only plain values, since it is pickled with the model."""

    tensors: dict[str, tuple[Any, ...]]  # shape, dtype, and whether it needs a gradient
    autocast: Any
    training: frozenset[int]
    loss_room: tuple[float, float]  # as in `Needs`
    classes: tuple[tuple[str, str], ...] = ()  # each module's name, and that of its class

    @staticmethod
    def of(model: nn.Module, example: Any, room: Needs, training: frozenset[int]) -> "Assumptions":
        inputs = by_name(model.forward, *arguments(example))
        facts, classes = tensor_facts(model, inputs), tuple(_classes(model).items())
        return Assumptions(facts, _autocast(inputs), training, (room[0], room[1]), classes)

    def changes(self, model: nn.Module, inputs: dict[str, Any]) -> list[str]:
        """Returns the changes that may take more memory, which a smaller batch does not."""
        found = []
        for name, (shape, dtype, needs_grad) in tensor_facts(model, inputs).items():
            if name not in self.tensors:
                found.append(f"{name} is new")
                continue
            planned_shape, planned_dtype, needed_grad = self.tensors[name]
            if len(shape) != len(planned_shape) or any(map(int.__gt__, shape, planned_shape)):
                found.append(f"{name} of shape {shape} is larger than the example, {planned_shape}")
            if dtype != (planned_dtype or dtype):
                found.append(f"the dtype of {name} is {dtype} and not {planned_dtype}")
            if needs_grad > needed_grad:
                found.append(f"{name} now needs a gradient")
        if self.autocast not in (None, autocast := _autocast(inputs)):
            found.insert(0, f"autocast is {autocast} and not {self.autocast}")
        now = _classes(model)
        for name, planned in self.classes:
            if now.get(name, planned) != planned:
                found.append(f"{name!r} is now a {now[name]} and not a {planned}")
        for i, (name, module) in enumerate(model.named_modules()):
            if module.training and i not in self.training:
                found.append(f"{name!r} is now in training mode")
        return found

    def check(self, model: nn.Module, inputs: dict[str, Any]) -> bool:
        if changes := self.changes(model, inputs):
            more = f" (and {len(changes) - 3} more)" if len(changes) > 3 else ""
            warn(
                f"{'; '.join(changes[:3])}{more}. So the step may exceed its budget: call "
                "fit_budget again, with the model and the largest input as they will be trained"
            )
        return not changes

    def watch_loss(self, output: Tensor) -> None:
        if output.grad_fn is not None:
            where = next_node_number(), threading.get_ident()
            output.grad_fn.register_prehook(partial(_check_loss, Needs(*self.loss_room), *where))


def _check_loss(room: Needs, first: int, thread: int, gradients: Any) -> None:
    needs = estimate(roots_of_backward(thread), first)
    for need, left, why in zip(needs, room, ("", " for weights' gradients"), strict=True):
        if need > left:
            warn(
                f"the loss needs about {format_bytes(need, 2)}{why}, and "
                f"{format_bytes(left, 2)} were left for it, so "
                "the step may exceed its budget; pass loss_fn= to fit_budget"
            )
            return
