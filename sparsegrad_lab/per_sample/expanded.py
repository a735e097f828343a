"""Expanded weights, and what happens when a torch function is given one.

There are four cases, which `ExpandedWeight.__torch_function__` tries in this order:

1. No sample takes part, as in `1 + scale`, a transpose or a lookup of positions. The result is the
   same for all samples, so it becomes one more expanded weight: a *computed* weight. Its per-sample
   gradients will go back to the parameters through the small graph that made it.
2. The function has a rule (see `rules`).
3. It can be rewritten with functions that have one. `x @ w` is a linear layer, and `w[ids]` is an
   embedding.
4. It broadcasts the weight, as `x * scale` does. Then each sample is given a copy of its own, and
   the ordinary gradient of the copies is the per-sample gradient.

Anything else is refused.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal import ops
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Kwargs
from sparsegrad_lab.batches import each_tensor
from sparsegrad_lab.per_sample import rules
from sparsegrad_lab.per_sample.axes import Axis
from sparsegrad_lab.per_sample.grad_sample import Dense, GradSample, regroup, transposed
from sparsegrad_lab.per_sample.refusals import HOOKED_WEIGHT, OUTSIDE_ANY_RULE, Unsupported

if TYPE_CHECKING:
    from sparsegrad_lab.per_sample.session import Session

_ARITHMETIC = (
    "add sub rsub subtract mul multiply div idiv rdiv divide truediv true_divide pow rpow addcmul "
    "addcdiv lerp where clamp clip max min maximum minimum logaddexp copy"
)
# Ops that broadcast all their arguments, with how many last dimensions take no part in that.
BROADCASTING = dict.fromkeys(_ARITHMETIC.split(), 0)
BROADCASTING |= {"matmul": 2, "scaled_dot_product_attention": 2}
EXPANDING, REPEATING = ("expand", "expand_as", "broadcast_to"), ("repeat", "tile")


class Call(NamedTuple):
    """A call of a torch function from Python."""

    name: str
    op: Callable[..., Any]
    args: Args
    kwargs: Kwargs

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(self.name, self.op, *each_tensor(change, (self.args, self.kwargs)))

    def written(self) -> Sequence[Tensor]:
        """Returns the tensors that the call changes in place, or sets a property of."""
        if self.op.__name__ == "__set__":
            return self.args[:1]
        return ops.written_by_call(self.op, self.op.__name__, self.args, self.kwargs)


class ExpandedWeight(Tensor):
    """Stands in for a parameter, or for a tensor that is computed from parameters alone."""

    session: "Session"
    plain: Tensor  # its values, with no graph
    parameter: nn.Parameter | None = None  # None if it is computed
    shortcut: "Shortcut | None" = None
    is_leaf = True  # for a checkpoint, which hands its replay a leaf as it is and detaches the rest

    @classmethod
    def __torch_function__(
        cls, op: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        call = Call(ops.op_name(op), op, args, kwargs or {})
        tensors = private.tensors_in((*args, *call.kwargs.values()))
        session = next(x.session for x in tensors if isinstance(x, ExpandedWeight))
        with private.without_subclasses():
            _refuse_what_needs_the_parameter(call)
            read = ops.read_by_call(call.name, tensors)
            others = [x for x in read if not isinstance(x, ExpandedWeight)]
            if len(others) == len(read) or not torch.is_grad_enabled():
                return call.run()  # no weight gets a gradient from this call
            batch = [x for x in others if session.has_samples(x)]
            if others and not batch and not call.written():
                call, batch = _guess_batch(session, call, others)
            if not batch:
                return _compute_weight(session, call, tensors)
            if op in rules.RULES:
                return _run_with_rule(session, call, batch)
            if (rewritten := _rewrite(call)) is None:
                return _run_with_copies(session, call, batch[0])
        return rewritten()  # out here, the functions that it calls are intercepted in their turn


def _refuse_what_needs_the_parameter(call: Call) -> None:
    if ops.assigns_data(call.op, call.op.__name__) and isinstance(call.args[0], ExpandedWeight):
        raise Unsupported("the forward pass assigns to a weight's .data")
    if call.op is Tensor.register_hook:
        raise Unsupported(HOOKED_WEIGHT)
    if call.op in (torch.autograd.grad, torch.autograd.backward):
        raise Unsupported(f"autograd.{call.name} is called on a weight inside expand_weights")


def _guess_batch(session: "Session", call: Call, others: list[Tensor]) -> tuple[Call, list[Tensor]]:
    """Returns the call and its batch, taking each tensor that has B equal slices for a batch.

    Token types and a first hidden state of zeros are such tensors, though they do not come from the
    inputs. The guess is a safe one: if it is wrong, the tracker will see the samples mix.
    """

    def as_batch(x: Tensor) -> Tensor | None:
        if call.op in rules.RULES and not session.depth and session.fits(x):
            return session.as_batch(x)  # the user calls a layer by itself, and not the model
        is_constant = x.layout == torch.strided and not x.requires_grad
        for dim in range(min(x.dim() - 1, 2) if is_constant else 0):
            if x.shape[dim] == session.B and torch.equal(x, x.narrow(dim, 0, 1).expand_as(x)):
                return session.tracker.enter(x.clone(), dim)
        return None

    found = {id(x): batch for x in others if (batch := as_batch(x)) is not None}
    return call.map_tensors(lambda x: found.get(id(x), x)), [*found.values()]


# Case 1: computed weights


class Shortcut(NamedTuple):
    """Takes a transposed or looked-up weight's gradients to its source, and keeps them small."""

    source: ExpandedWeight
    convert: Callable[[GradSample], GradSample]
    version: int  # it holds only until the computed weight is changed in place


def _compute_weight(session: "Session", call: Call, tensors: list[Tensor]) -> object:
    """Runs a call that has no samples. Each new result that needs a gradient becomes a weight."""
    # Under a checkpoint's saved-tensor hooks, every pass back through this graph would replay it.
    is_hooked = private.saves_are_hooked()
    with saved_tensors_hooks(Tensor.detach, lambda x: x) if is_hooked else nullcontext():
        result = call.run()
    for made in private.tensors_in([result]):
        if made.grad_fn is None:
            continue
        if isinstance(made, ExpandedWeight):  # it was changed in place, perhaps in its shape
            made.plain = made.detach()
        elif type(made) is Tensor and not any(made is x for x in tensors):
            if made.layout != torch.strided or made.is_nested or made.is_complex():
                raise Unsupported(f"{call.name} makes a weight that is sparse, nested or complex")
            plain, shortcut = made.detach(), _find_shortcut(call, made)
            made.__class__ = ExpandedWeight
            vars(made).update(session=session, plain=plain, shortcut=shortcut)
    if call.name in EXPANDING + REPEATING and call.args and session.B > 1:
        return _expand_over_batch(session, call.name, call.args[0], result)
    return result


def _find_shortcut(call: Call, made: Tensor) -> Shortcut | None:
    if call.op is F.embedding:
        ids, table, options = call.args[0].clone().flatten(), call.args[1].plain, call.kwargs

        def as_lookup(grad: GradSample) -> GradSample:  # as if every sample had looked these ids up
            g = grad.dense()
            g = g.reshape(len(g), len(ids), table.shape[1])
            return rules.embedding(g, ids.expand(len(g), -1), table, **options)["weight"]

        return Shortcut(call.args[1], as_lookup, private.version(made))
    source = call.args[0] if call.args else None
    if isinstance(source, ExpandedWeight) and made.dim() == source.dim() == 2:
        is_swapped = made.shape == source.shape[::-1] and made.stride() == source.stride()[::-1]
        if is_swapped and made.data_ptr() == source.data_ptr():
            return Shortcut(source, partial(transposed, shape=made.shape), private.version(made))
    return None


def to_parameters(
    weight: ExpandedWeight, grad: GradSample
) -> Iterator[tuple[nn.Parameter, GradSample]]:
    """Yields the parameters behind a weight, each with its share of the weight's gradients."""
    while (shortcut := weight.shortcut) and shortcut.version == private.version(weight.plain):
        weight, grad = shortcut.source, shortcut.convert(grad)
    if weight.parameter is not None:
        yield weight.parameter, grad
        return
    with private.without_subclasses():
        nodes = ops.nodes_under([weight.grad_fn])
        leaves = ops.leaves_among(nodes)
        is_foreign = any(getattr(leaf, "session", None) is not weight.session for leaf in leaves)
        # A custom backward need not be linear, and so could not be given each use apart.
        if is_foreign or any(isinstance(node, BackwardCFunction) for node in nodes):
            raise Unsupported(OUTSIDE_ANY_RULE)
        g = grad.dense()
        found = _backward_for_each(weight, leaves, g.reshape(len(g), *weight.shape))
    for leaf, values in zip(leaves, found, strict=True):
        if values is not None:  # it is copied, since a sum's backward gives both terms one tensor
            yield vars(leaf)["parameter"], Dense(values.to_dense().clone())


def _backward_for_each(output: Tensor, leaves: list[Tensor], g: Tensor) -> Sequence[Tensor | None]:
    """Returns the gradients of the leaves, as (B, *shape), for each row of g as the output's."""
    backward = partial(torch.autograd.grad, output, leaves, retain_graph=True, allow_unused=True)
    with suppress(RuntimeError):  # not every backward formula can be vectorised
        return backward(g, is_grads_batched=True)
    by_leaf = zip(*map(backward, g), strict=True)
    return [None if rows[0] is None else torch.stack(rows) for rows in by_leaf]


# Case 2: functions that have a rule


def _run_with_rule(session: "Session", call: Call, batch: list[Tensor]) -> Tensor:
    """Runs the call on plain weights, and arranges for its rule to see the output's gradient."""
    name, op, B, tracker = call.name, call.op, session.B, session.tracker
    rule = rules.RULES[op]
    names = _argument_names(rule)
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    x = given.pop(names[0])
    if B < 2 and isinstance(x, ExpandedWeight):
        x = _copies(session, name, x, x.shape, None)
    axis = _check_arguments(session, name, x, given)
    weights = {key: value for key, value in given.items() if isinstance(value, ExpandedWeight)}
    given |= {key: weight.plain for key, weight in weights.items()}
    positional = [given[key] for key in names[1 : len(call.args)]]
    keywords = {key: given[key] for key in call.kwargs if key != names[0]}

    if op is F.linear and B > 1 and len(batch) == 1 and x.numel() and axis.dim < x.dim() - 1:
        # The commonest op is four primitive ones, and is known to leave the batch in its place.
        with tracker.paused(x, given["weight"]):
            output = op(x, *positional, **keywords)
        tracker.declare(output, output_axis := axis)
    else:
        output = op(x, *positional, **keywords)
        output_axis = session.batch_axis(output, name)
    if not weights:
        return output
    shape, dtype = output.shape, next(iter(weights.values())).plain.dtype

    def grads_of(g: Tensor, x: Tensor) -> dict[str, GradSample]:
        if not g.numel():  # a sequence of no tokens
            return {key: Dense(w.plain.new_zeros(B, *w.plain.shape)) for key, w in weights.items()}
        if g.dtype != dtype or x.dtype != dtype:  # as under autocast
            x, g = x.to(dtype) if x.is_floating_point() else x, g.to(dtype)
        g = g if g.shape == shape else g.reshape(shape)
        if axis.dim or output_axis.dim:  # it is swapped and not moved, which would shift channels
            x, g = x.transpose(axis.dim, 0), g.transpose(output_axis.dim, 0)
        if B == 1 and _lacks_batch_dimension(name, x, given):
            x, g = x[None], g[None]
        found = rule(g, x, **given)
        return {key: regroup(found[key], x.shape[0], B, axis.inner) for key in weights}

    # Capturing counts as an in-place op. On a view, that would make autograd copy the gradient
    # twice, so we capture the view's base or a copy.
    if (base := private.view_base(output)) is not output:
        is_reshaped = op is F.linear and output.is_contiguous() and base.is_contiguous()
        base = base if is_reshaped else output.clone()
    with tracker.paused(x, base):
        captured = session.capture(name, base, x.detach(), weights, grads_of)
        return captured if captured.shape == shape else captured.view(shape)


@cache
def _argument_names(rule: rules.Rule) -> list[str]:
    """Returns the names of the op's arguments, which are those of its rule after g."""
    return list(inspect.signature(rule).parameters)[1:]


def _check_arguments(session: "Session", name: str, x: object, given: Kwargs) -> Axis:
    """Returns the batch axis of the input x, or refuses a call that its rule does not cover."""
    if not isinstance(x, Tensor) or isinstance(x, ExpandedWeight) or x.dim() == 0:
        kind = "0-dimensional" if type(x) is Tensor else f"a {type(x).__name__}"
        raise Unsupported(f"the input of {name} must be a batch of samples, but is {kind}")
    for key, value in given.items():
        if isinstance(value, ExpandedWeight):
            if value.session is not session:
                raise Unsupported(f"{name} uses weights from two different expand_weights blocks")
        elif isinstance(value, Tensor) and value.requires_grad:
            raise Unsupported(f"{name} uses a trainable {key} that is not a parameter of the model")
    if x.is_complex() or given.get("max_norm") or x.layout != torch.strided:
        raise Unsupported(f"the rule for {name} does not support max_norm, complex or sparse input")
    axis = session.batch_axis(x, f"the input of {name}")
    if name == "batch_norm" and axis.dim == 1:
        raise Unsupported("the samples are in dimension 1, which batch_norm treats as channels")
    bias = given.get("bias") if name == "linear" else None
    if bias is not None and bias.shape != given["weight"].shape[:-1]:
        raise Unsupported("the rule for linear needs a bias with one entry for each output")
    if given.get("scale_grad_by_freq") and x.shape[axis.dim] != session.B:
        raise Unsupported("scale_grad_by_freq needs the samples in a dimension of their own")
    return axis


def _lacks_batch_dimension(name: str, x: Tensor, given: Kwargs) -> bool:
    """Returns whether a single sample, which is not tracked, came to the op without its axis."""
    if name.startswith("conv"):
        return x.dim() < given["weight"].dim()
    return x.dim() <= (1 if name == "linear" else len(given.get("normalized_shape", ())))


# Case 3: functions that can be rewritten


def _rewrite(call: Call) -> Callable[[], Tensor] | None:
    """Returns a function that does the same by way of ops that have a rule, if there is one."""
    if isinstance(call.op, FunctionType) and call.op.__module__ == F.__name__:
        # A function such as multi-head attention is Python code that calls linear layers.
        return partial(private.without_override_check(call.op), *call.args, **call.kwargs)
    if call.kwargs:
        return None
    match call.name.strip("_"), call.args:
        case "addmm", (bias, x, ExpandedWeight() as w) if bias.shape == w.shape[1:]:
            return lambda: F.linear(x, w.T, bias)
        case "addmm", (bias, a, b):
            return lambda: bias + a @ b
        case "mm" | "mv" | "matmul", (x, ExpandedWeight() as w) if w.dim() <= 2:
            return lambda: F.linear(x, w.T) if w.dim() == 2 else F.linear(x, w[None])[..., 0]
        case "mm" | "matmul", (ExpandedWeight() as w, x) if w.dim() == 2 <= x.dim():
            return lambda: F.linear(x.mT, w).mT
        case "getitem", (ExpandedWeight() as w, Tensor(dtype=torch.int64) as ids) if w.dim() == 2:
            return lambda: F.embedding(ids.where(ids >= 0, ids + len(w)), w)
        case "einsum", (str(equation), a, b):  # one is a weight, and the other has the samples
            return _einsum_as_linear(equation, a, b)
    return None


def _einsum_as_linear(equation: str, x: Tensor, w: Tensor) -> Callable[[], Tensor] | None:
    """Rewrites an einsum as a linear layer, if each letter of the weight is summed or is new."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    of_x, of_w = operands.split(",")
    if isinstance(x, ExpandedWeight):  # the weight came first
        x, w, of_x, of_w = w, x, of_w, of_x
    summed = "".join(c for c in of_w if c in of_x)
    new = "".join(c for c in of_w if c not in of_x)
    kept = "".join(c for c in of_x if c not in summed)
    has_diagonal = any(letters.count(c) > 1 for letters in (of_x, of_w) for c in {*letters} - {"."})
    if not (arrow and summed and new and of_w.isalpha()) or has_diagonal or {*summed} & {*result}:
        return None

    def product() -> Tensor:
        matrix = torch.einsum(f"{of_w}->{new}{summed}", w)
        rows = torch.einsum(f"{of_x}->{kept}{summed}", x).flatten(-len(summed))
        y = F.linear(rows, matrix.flatten(len(new)).flatten(0, len(new) - 1))
        return torch.einsum(f"{kept}{new}->{result}", y.unflatten(-1, matrix.shape[: len(new)]))

    return product


# Case 4: a copy of the weight for each sample


def _run_with_copies(session: "Session", call: Call, x: Tensor) -> object:
    """Runs a call that broadcasts its weights against x, which holds samples. Refuses others."""
    name = call.name.strip("_")

    def copy_for_each_sample(weight: Tensor) -> Tensor:
        if not isinstance(weight, ExpandedWeight):
            return weight
        if session.B < 2:
            return _copies(session, name, weight, weight.shape, None)
        dim, inner = session.batch_axis(x, f"the input of {name}")
        dim -= x.dim()  # broadcasting counts dimensions from the end
        shape = [1] * (x.dim() - weight.dim()) + [*weight.shape]
        if shape[dim] != 1 or dim >= -BROADCASTING[name]:
            raise Unsupported(f"a weight in {name} is not the same for all samples")
        shape[dim] = x.shape[dim]
        copies = _copies(session, name, weight, shape, Axis(dim + len(shape), inner))
        # A tensor with no dimensions gives way to the other's dtype, and its copies must too.
        return copies if weight.dim() else copies.to(x.device, torch.result_type(x, weight))

    # With one sample any op will do, since the ordinary gradient is that sample's.
    is_covered = session.B < 2 or (name in BROADCASTING and x.numel())
    if is_covered and not any(isinstance(target, ExpandedWeight) for target in call.written()):
        return call.map_tensors(copy_for_each_sample).run()
    result = call.run()  # it does no harm if it only reads the weight's shape, say
    if any(tensor.grad_fn is not None for tensor in private.tensors_in([result])):
        raise Unsupported(f"there is no per-sample rule for a weight in {call.name}")
    return result


def _expand_over_batch(
    session: "Session", name: str, weight: ExpandedWeight, result: Tensor
) -> Tensor:
    """Returns the result of expanding or repeating a weight, as a batch if that was B times.

    That is how a class token joins the batch. It is a guess, like that of `_guess_batch`.
    """
    shape = [1] * (result.dim() - weight.dim()) + [*weight.shape]
    counts = [new // (old or 1) for new, old in zip(result.shape, shape, strict=True)]
    if session.B not in counts:
        return result
    dim = counts.index(session.B)
    copies = _copies(session, name, weight, [session.B, *shape], Axis(0))
    copies, counts[dim] = copies.movedim(0, dim).flatten(dim, dim + 1), 1
    return copies.repeat(counts) if name in REPEATING else copies.expand(result.shape)


def _copies(
    session: "Session", name: str, weight: ExpandedWeight, shape: Sequence[int], axis: Axis | None
) -> Tensor:
    """Returns the weight, copied along `axis` to fill `shape`. A single sample needs no axis."""

    def grads_of(g: Tensor, _: None) -> dict[str, GradSample]:
        g = g.to_dense().clone()  # other weights may be given the same tensor
        if axis is None:
            return {"weight": Dense(g[None])}
        return {"weight": regroup(g.movedim(axis.dim, 0), shape[axis.dim], session.B, axis.inner)}

    with session.tracker.paused(weight.plain):
        copies = weight.plain.expand(shape).clone(memory_format=torch.contiguous_format)
        if axis is not None:
            session.tracker.declare(copies, axis)
        return session.capture(name, copies, None, {"weight": weight}, grads_of)
