"""What we know about torch's primitive (ATen) ops, in one table.

A row states facts, and what to do about them is its reader's business: `recompute` asks what is
cheap, per-sample gradients ask what keeps samples apart, and the meter asks for FLOPs. An op that
is not listed is costly to replay, may mix samples, and has torch's own count of FLOPs if any.

After the table come the questions that it answers, and two helpers for reading autograd's graph.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sparsegrad_lab._internal.torch_private import (
    OpOverload,
    declared_writes,
    overloads_of,
    tensors_in,
)

Args = tuple[Any, ...]  # the arguments of any call
Kwargs = dict[str, Any]

# How an op's result depends on its input's dimensions:
VIEW = "view"  # no values are read
ELEMENTWISE = "elementwise"  # torch's own pointwise ops are this without being listed
ALONG = "along"  # it mixes along the dimensions in its `dim` argument
FIRST = "first"  # it works on each slice along the first dimension of its inputs
CONVOLUTION = "convolution"  # the same, but of its first argument only
LAST = "last"  # it mixes the last dimension of its first argument
TRAILING = "trailing"  # it mixes the last dimensions of each argument, as many as `trailing` says
MASKED = "masked"  # elementwise, if it puts one number where a mask of the same shape says
LOOKUP = "lookup"  # the result has the dimensions of its second argument, and one more
TILED = "tiled"  # elementwise along each dimension that keeps its size
INDEX = "index"  # as `x[rows, columns]`
BATCH_NORM = "batch norm"
PRODUCT = "product"  # as its subscripts say


class Facts(NamedTuple):
    """One row of the table."""

    name: str = ""
    # An op is cheap if it does a few operations per number, so a replay is one pass over memory.
    cheap: str = ""  # the group of cheap ops that it belongs to, if any
    mixing: str = ""  # one of the constants above
    subscripts: str = ""  # of a product's arguments and result, as in einsum
    trailing: Callable[[Args], int] | None = None  # how many dimensions, from its arguments
    flops: Callable[[Args, Tensor], int] | None = None  # from its arguments and its result
    copies: bool = False  # the result has its input's values
    shape_only: bool = False  # its first argument lends its shape or type, and may hold anything
    random: bool = False


def _product(first: int, subscripts: str = "") -> Facts:
    """Returns the row of a matrix product, whose two factors begin at argument `first`."""

    def flops(args: Args, result: Tensor) -> int:
        a, b = args[first : first + 2]
        return 2 * a.numel() * (b.shape[-1] if b.dim() > 1 else 1)

    return Facts(mixing=PRODUCT if subscripts else "", subscripts=subscripts, flops=flops)


def _convolution(x: Tensor, weight: Tensor, y: Tensor, transposed: bool) -> int:
    """Returns its FLOPs: each output entry (input entry, if transposed) takes one filter."""
    return 2 * (x if transposed else y).numel() * math.prod(weight.shape[1:])


def _attention(query: Tensor, key: Tensor) -> int:
    """Returns the FLOPs of one product. Forward has two of that size, and backward five."""
    return 2 * query.numel() * key.shape[-2]


def _lstm(x: Tensor, input_weight: Tensor, hidden_weight: Tensor) -> int:
    return 2 * math.prod(x.shape[:-1]) * (input_weight.numel() + hidden_weight.numel())


def _trilinear(factors: Sequence[Tensor], added: Sequence[list[int]]) -> int:
    """Returns the number of terms that `bilinear` sums. Each factor gains the `added` dims."""
    shapes = [list(factor.shape) for factor in factors]
    for shape, dims in zip(shapes, added, strict=True):
        for dim in sorted(dims):
            shape.insert(dim, 1)
    return math.prod(torch.broadcast_shapes(*shapes))


# Names, with * for any text. The first row that matches holds, also for the in-place form.
TABLE = {
    "add sub rsub mul div neg reciprocal pow sqrt rsqrt abs addcmul addcdiv lerp": Facts(
        cheap="arithmetic", mixing=ELEMENTWISE
    ),
    "exp expm1 exp2 log log1p log2 sin cos tan sinh cosh erf erfc": Facts(
        cheap="functions", mixing=ELEMENTWISE
    ),
    "relu gelu silu mish elu celu leaky_relu sigmoid tanh softplus hardtanh hardswish hardsigmoid "
    "threshold": Facts(cheap="activations", mixing=ELEMENTWISE),
    "glu": Facts(cheap="activations", mixing=ALONG),
    "clamp clamp_min clamp_max maximum minimum": Facts(cheap="limits", mixing=ELEMENTWISE),
    "clone _to_copy": Facts(cheap="copies", mixing=ELEMENTWISE, copies=True),
    "cat stack flip roll": Facts(cheap="copies", mixing=ALONG),
    "constant_pad_nd": Facts(cheap="copies", mixing=TRAILING, trailing=lambda a: len(a[1]) // 2),
    "_unsafe_view": Facts(mixing=VIEW),
    "new_*": Facts(mixing=VIEW, shape_only=True),
    "*_like": Facts(mixing=ELEMENTWISE, shape_only=True),
    "repeat": Facts(mixing=TILED),
    "copy fill zero masked_fill where bernoulli uniform normal native_dropout rrelu_with_noise "
    "_prelu_kernel log_sigmoid_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits": Facts(mixing=ELEMENTWISE),
    "sum mean prod amax amin max min argmax argmin any all var std var_mean logsumexp "
    "linalg_vector_norm _softmax _safe_softmax _log_softmax cumsum cumprod sort topk gather "
    "scatter": Facts(mixing=ALONG),
    "tril triu": Facts(mixing=TRAILING, trailing=lambda _: 2),
    "index index_select": Facts(mixing=INDEX),
    "mm": _product(0, "ik,kj,ij"),
    "bmm": _product(0, "bik,bkj,bij"),
    "mv": _product(0, "ik,k,i"),
    "dot vdot _int_mm": _product(0),
    "addmm": _product(1, "ij,ik,kj,ij"),
    "baddbmm": _product(1, "bij,bik,bkj,bij"),
    "addbmm addmv _addmm_activation": _product(1),
    "addr": Facts(flops=lambda _, y: 2 * y.numel()),
    "_trilinear": Facts(flops=lambda a, _: 2 * _trilinear(a[:3], a[3:6])),
    # In one piece on an Apple GPU. Elsewhere they are split into the products above.
    "linear": Facts(mixing=LAST, flops=lambda a, y: 2 * y.numel() * a[1].shape[-1]),
    "linear_backward": Facts(flops=lambda a, _: 2 * sum(a[3][:2]) * a[1].numel() * a[2].shape[-1]),
    "conv_tbc": Facts(flops=lambda a, y: 2 * y.numel() * math.prod(a[1].shape[:2])),
    "convolution": Facts(mixing=CONVOLUTION, flops=lambda a, y: _convolution(a[0], a[1], y, a[6])),
    "convolution_backward": Facts(
        flops=lambda a, _: sum(a[10][:2]) * _convolution(a[1], a[2], a[0], a[7])
    ),
    "_scaled_dot_product_flash_attention_for_cpu": Facts(
        mixing=FIRST, flops=lambda a, _: 2 * _attention(a[0], a[1])
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": Facts(
        mixing=FIRST, flops=lambda a, _: 5 * _attention(a[1], a[2])
    ),
    "mkldnn_rnn_layer": Facts(flops=lambda a, _: _lstm(*a[:3])),
    "mkldnn_rnn_layer_backward": Facts(flops=lambda a, _: 2 * _lstm(*a[:3])),
    "*pool* *upsample* *_pad[123]d* *nll_loss* *scaled_dot_product* *native_group_norm* "
    "*im2col* _native_multi_head_attention _transformer_encoder_layer_fwd": Facts(mixing=FIRST),
    "native_layer_norm _fused_rms_norm": Facts(mixing=TRAILING, trailing=lambda a: len(a[1])),
    "index_put": Facts(mixing=MASKED),
    "embedding": Facts(mixing=LOOKUP),
    "*batch_norm": Facts(mixing=BATCH_NORM),
}


@cache
def facts(op: OpOverload) -> Facts:
    """Returns the op's row, with what torch itself says about it."""
    name = op.overloadpacket.__name__
    rows = (
        row
        for names, row in TABLE.items()
        for pattern in names.split()
        if fnmatchcase(name.removesuffix("_"), pattern)
    )
    row = next(rows, Facts())
    if op.is_view or torch.Tag.pointwise in op.tags:  # `max` is, when it is given two tensors
        row = row._replace(mixing=VIEW if op.is_view else ELEMENTWISE)
    return row._replace(name=name, random=torch.Tag.nondeterministic_seeded in op.tags)


def written(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Returns the tensors that this call of a primitive op changes in place."""
    if facts(op).mixing == BATCH_NORM and len(args) > 5 and args[5] is True:
        return tensors_in(args[3:5])  # it updates the running statistics, undeclared
    return declared_writes(op, args, kwargs)


_IN_PLACE = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _IN_PLACE.split())}


def op_name(func: Any) -> str:
    """Returns the name of a function that a mode sees, or of a property such as `weight.T`."""
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name in ("__get__", "__set__") else name)


def assigns_data(func: Any, name: str) -> bool:
    """Returns whether this call is `tensor.data = ...`."""
    return name == "__set__" and func.__self__.__name__ == "data"


def written_by_call(func: object, name: str, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Returns the tensors that a call from Python changes in place, going by its name."""
    if overloads := overloads_of(func):
        return [tensor for op in overloads for tensor in written(op, args, kwargs)]
    if (
        (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
        or name in _OPERATORS
        or kwargs.get("inplace")
        or assigns_data(func, name)
    ):
        return tensors_in((*args, *kwargs.values())[:1])
    # The exceptions: running statistics, and the rows that an embedding rescales.
    if "batch_norm" in name or name in ("instance_norm", "fused_moving_avg_obs_fake_quant"):
        others = tensors_in((*args, *kwargs.values())[1:]) if kwargs.get("training", True) else []
        return [tensor for tensor in others if not tensor.requires_grad]
    if name.startswith("embedding") and kwargs.get("max_norm") is not None:
        return [args[1]]
    return tensors_in([kwargs["out"]]) if "out" in kwargs else []


def read_by_call(name: str, operands: list[Tensor]) -> list[Tensor]:
    """Returns the operands whose values are read. In `ones_like`, one only lends its shape."""
    if name.endswith("_like") or name.startswith("new_"):
        return operands[1:]
    return operands[:1] if name.endswith("_as") or name == "to" else operands


def storage_of(tensor: Tensor) -> Any:
    """Returns what all views of a tensor share. A tensor with no storage stands for itself."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor


def nodes_under(roots: Iterable[Node | None], enter: Callable[[Node], bool] = bool) -> set[Node]:
    """Returns the autograd nodes that the roots lead to, through those that `enter` accepts."""
    seen, waiting = set[Node](), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and enter(node):
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def leaves_among(nodes: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors whose `.grad` these nodes add to."""
    return [node.variable for node in nodes if node.name().endswith("::AccumulateGrad")]
