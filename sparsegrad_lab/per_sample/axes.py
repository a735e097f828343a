"""Following the batch through a model.

A rule holds only if row b of an op's input and output belongs to sample b alone. Shapes cannot
tell: a sequence may be as long as the batch, a model may transpose, and `x - x.mean(0)` keeps its
shape. So we follow the batch through every primitive op. For each storage we note the *batch
stride*, which is the number of elements from one sample to the next. Then every view can work out
its own batch axis from its strides. An op that mixes samples, or that we do not know, leaves its
name on its result.

In backward, torch's formulas keep samples apart wherever their ops did. The user's hooks and custom
Functions need not, as in `h.register_hook(lambda g: g / g.norm())`, so we follow the batch through
those as well. A gradient has the shape of the tensor that it belongs to, so the shapes that we saw
in the forward pass say where its batch is.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import ops
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Facts, Kwargs, facts, storage_of, written
from sparsegrad_lab._internal.state import WeakIdDict, replaced
from sparsegrad_lab._internal.torch_private import OpOverload, tensors_in
from sparsegrad_lab.batches import each_tensor


class Axis(NamedTuple):
    """Along `dim`, index i belongs to sample (i // inner) % B.

    `inner` is above 1 if the batch was merged with later dimensions, as by `x.flatten(0, 1)`.
    """

    dim: int
    inner: int = 1


# Where a tensor has its samples. A string names what may have mixed them, and None means that the
# tensor is the same for all samples.
Location = Axis | str | None
MIXED_BY_BATCH_NORM = "batch norm in training mode"


class InputOverwritten(Exception):
    """An op was about to write to a storage in `Tracker.read_only`."""


class Tracker(private.DispatchMode):
    """A dispatch mode that can say, by `locate`, where any tensor has its samples."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.B = batch_size
        self.strides: WeakIdDict[int | str] = WeakIdDict()  # by storage; a string as in `Location`
        self.shapes: dict[torch.Size, set[Axis]] = defaultdict(set)  # as seen in the forward pass
        self.gradients: WeakIdDict[bool] = WeakIdDict()  # the storages that hold gradients
        self.in_forward = self.in_rule = False  # whether the model, or a rule, is running
        # It sees every op anyway, so it also keeps watch for others.
        self.read_only: list[torch.UntypedStorage] = []
        self.may_replay = False  # whether an op ran under a checkpoint, which backward may rerun
        self.ops: list[str] | None = None  # a list gets the name of each op that has samples
        self.on_item: Callable[[Tensor], None] | None = None  # it is told what `item` reads
        self.notes_scalars = False
        # For each scalar that was made from the batch: the call, and the versions of its tensors.
        self.scalars: WeakIdDict[tuple[OpOverload, Args, Kwargs, list[int]]] = WeakIdDict()

    def forget(self) -> None:
        for table in (self.strides, self.gradients, self.scalars):
            table.clear()

    def locate(self, x: Tensor) -> Location:
        stride = self.strides.get(storage_of(x))
        if stride is None or isinstance(stride, str):
            return stride
        return _axis_of_view(x.shape, x.stride(), x.storage_offset(), stride, self.B)

    def mixed_by(self, g: Tensor) -> str | None:
        """Returns what may have mixed the samples of a gradient, or None if nothing has."""
        where = self.gradients.get(storage_of(g)) and self.locate(g)
        return where if isinstance(where, str) else None

    def enter(self, x: Tensor, dim: int) -> Tensor:
        """Notes that an input has its samples along `dim`. Returns it, or a copy of a view."""
        where = self.locate(x)
        if where is None or (isinstance(where, str) and not x.requires_grad):
            if where or not x.is_contiguous() or x.storage_offset() % x.numel():
                x = x.clone(memory_format=torch.contiguous_format)
            self.declare(x, Axis(dim))
        return x

    def declare(self, x: Tensor, axis: Axis) -> None:
        """Notes the batch axis of a tensor that the tracker did not see being made."""
        self.strides[x.untyped_storage()] = x.stride(axis.dim) * axis.inner
        self.shapes[x.shape].add(axis)

    def paused(self, *operands: Tensor) -> AbstractContextManager[object]:
        """Returns a context for ops of our own, since to watch a small op costs more than the op.

        If another mode, or a subclass among the operands, has to see those ops, they only stay out
        of `ops`. Otherwise a model would seem to have changed as soon as it is measured.
        """
        are_plain = {*map(type, operands)} <= {Tensor, nn.Parameter}
        is_safe = are_plain and private.is_the_only_mode(self)
        return private.without_dispatch_modes() if is_safe else replaced(vars(self), "ops", None)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if private.backward_pass() is None:
            return self.follow(op, args, kwargs)
        if self.in_rule:
            return op(*args, **kwargs)
        if not self.in_forward and private.called_from_python():
            return self._follow_user_backward(op, args, kwargs)
        result = op(*args, **kwargs)  # in a helper, another tracker would take it for Python code
        self._follow_torch_backward(facts(op), (*args, *kwargs.values()), result)
        return result

    def follow(self, op: OpOverload, args: Args, kwargs: Kwargs, note_shapes: bool = True) -> Any:
        """Runs an op, notes where its results have their samples, and returns those results.

        This is most of the time that per-sample gradients add to a small model, so it is written
        for speed.
        """
        about, run, may_write, _ = _known_ops.get(id(op)) or _look_up(op)
        if about.mixing is ops.VIEW and args[0].layout is torch.strided:
            result = run(*args, **kwargs)
            for out in result if type(result) is list else (result,):
                if note_shapes and type(where := self.locate(out)) is Axis:
                    self.shapes[out.shape].add(where)
            return result

        targets = written(op, args, kwargs) if may_write else []
        if targets and any(storage_of(x) is kept for x in targets for kept in self.read_only):
            raise InputOverwritten
        result = run(*args, **kwargs)
        if not self.may_replay:
            self.may_replay = private.saves_are_hooked() or not torch.is_grad_enabled()
        inputs = []  # those that have samples
        for x in tensors_in((*args, kwargs) if kwargs else args):
            if (where := self.locate(x)) and not (about.shape_only and type(where) is str):
                inputs.append((x, where))
        if not inputs:
            return result

        if self.ops is not None:  # `0 * x` counts as another op, since it hides what made x
            is_zero = about.name == "mul" and type(args[1]) in (int, float) and not args[1]
            self.ops.append("" if is_zero else about.name)
        if self.on_item and about.name == "_local_scalar_dense" and type(result) is not bool:
            self.on_item(args[0])
        for out in (result,) if type(result) is Tensor else tensors_in([result]) or targets:
            if not out.numel():
                continue
            where, storage = _output_axis(about, op, args, kwargs, inputs, out), storage_of(out)
            stride = where if isinstance(where, str) else out.stride(where.dim) * where.inner
            if (before := self.strides.get(storage)) is None:
                self.strides[storage] = stride or about.name
            elif stride != before and type(before) is int:  # written to, and not sample by sample
                self.strides[storage] = stride if type(stride) is str else about.name
            if type(where) is Axis and note_shapes:
                self.shapes[out.shape].add(where)
            elif self.notes_scalars and not out.dim() and torch.is_grad_enabled():
                self._note_scalar(op, args, kwargs, result)
        return result

    def _note_scalar(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        given = tensors_in(args)
        for scalar in tensors_in([result])[:1]:
            if not any(scalar is x for x in given):  # or else it would keep itself alive
                self.scalars[scalar] = op, args, kwargs, [*map(private.version, given)]

    def _follow_torch_backward(self, about: Facts, arguments: Args, result: object) -> None:
        """Notes that the results of a backward formula are gradients, mixed if an input was."""
        if about.mixing != ops.VIEW or about.name == "expand":  # which spreads a sum's gradient
            causes = map(self.mixed_by, tensors_in(arguments))
            inner = "a gradient that the forward pass takes itself" if self.in_forward else None
            cause = next(filter(None, causes), inner)
            for out in tensors_in([result]):
                self.gradients[storage_of(out)] = True
                if cause and about.mixing != ops.VIEW:
                    self.strides[storage_of(out)] = cause

    def _follow_user_backward(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Runs an op of a hook, a custom Function or a checkpoint's replay, and follows it."""
        given, targets = tensors_in((args, *kwargs.values())), written(op, args, kwargs)
        mixing = facts(op).mixing
        has_gradient = any(self.gradients.get(storage_of(x)) for x in given)
        entry_by_entry = mixing == ops.ELEMENTWISE and all(x.dim() == 0 for x in given[1:])
        if has_gradient and not entry_by_entry:
            args = each_tensor(lambda x: self._enter_gradient(x, targets), args)
        result = self.follow(op, args, kwargs, note_shapes=False)
        for out in tensors_in([result]) or targets:
            # A mixed result may become a gradient, unless it is a replay's, which has grad mode on.
            is_mixed = not torch.is_grad_enabled() and isinstance(self.locate(out), str)
            if has_gradient or (is_mixed and mixing != ops.VIEW):
                self.gradients[storage_of(out)] = True
        return result

    def _enter_gradient(self, x: Tensor, targets: list[Tensor]) -> Tensor:
        """Notes the batch axis of x by its shape, if it is a gradient. Returns it or a copy."""
        is_gradient = self.gradients.get(storage_of(x)) and x.layout == torch.strided
        if is_gradient and self.locate(x) is None and (axes := self.shapes.get(x.shape)):
            (dim, inner), *other_axes = axes
            if not x.stride(dim) and not any(x is target for target in targets):
                x = x.contiguous()  # the gradient of a sum is one number, repeated
            stride = 0 if other_axes else x.stride(dim) * inner
            self.strides[storage_of(x)] = stride or "code on a gradient of unknown batch dimension"
        return x


# What `follow` needs to know of each op: its facts, how to run it and whether it may write.
# The key is the op's id, since its hash is computed in Python. Keeping the op keeps that id taken.
_known_ops: dict[int, tuple[Facts, Callable[..., Any], bool, OpOverload]] = {}


def _look_up(op: OpOverload) -> tuple[Facts, Callable[..., Any], bool, OpOverload]:
    about, (run, may_write) = facts(op), private.unwrap_op(op)
    _known_ops[id(op)] = about, run, may_write or about.mixing == ops.BATCH_NORM, op
    return _known_ops[id(op)]


@lru_cache(4096)
def _axis_of_view(
    shape: torch.Size, strides: tuple[int, ...], offset: int, batch_stride: int, B: int
) -> Axis | str:
    """Returns the batch axis of a view, if no other axis leads from one sample's part to another.

    The storage is made of blocks, each of which has `batch_stride` elements for every sample.
    """
    block = batch_stride * B
    axis, reach = None, offset % block  # how far into a block the first sample's elements go
    for dim, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if length > 1 and stride % block:
            if axis is None and batch_stride % stride == 0 and length * stride % block == 0:
                axis = Axis(dim, inner=batch_stride // stride)
                length = axis.inner
            reach += (length - 1) * stride
    if axis and reach < batch_stride:
        return axis
    return "a slice or a reshape that does not keep the batch in one dimension"


def _output_axis(
    about: Facts,
    op: OpOverload,
    args: Args,
    kwargs: Kwargs,
    inputs: list[tuple[Tensor, Axis | str]],
    out: Tensor,
) -> Axis | str:
    """Returns the one axis that all inputs take their samples to, or else what may mix them."""
    if out.layout is not torch.strided or out.is_nested:
        return about.name
    axis, shape = None, out.shape
    for x, where in inputs:
        if isinstance(where, str):
            return where
        sizes = x.shape
        if about.mixing is ops.ELEMENTWISE:
            dim: int | None = where.dim + len(shape) - len(sizes)
        else:
            dim = _output_dim(op, args, kwargs, x, where.dim, out)
        if dim is None or not 0 <= dim < len(shape) or shape[dim] != sizes[where.dim]:
            return MIXED_BY_BATCH_NORM if about.mixing == ops.BATCH_NORM else about.name
        moved = where if dim == where.dim else Axis(dim, where.inner)
        if axis is not None and moved != axis:
            return about.name
        axis = moved
    return axis or about.name


def _output_dim(
    op: OpOverload, args: Args, kwargs: Kwargs, x: Tensor, dim: int, out: Tensor
) -> int | None:
    """Returns where `dim` of the input x ends up in the output, or None if the op may mix along it.

    The kinds of op are explained in `_internal.ops`.
    """
    about = facts(op)
    match about.mixing:
        case ops.MASKED if args[2].dim() == 0 and (mask := args[1][0]) is not None:
            return dim if mask.dtype == torch.bool and mask.dim() > dim else None
        case ops.PRODUCT:
            *operands, output = about.subscripts.split(",")
            letters = (s[dim - x.dim()] for s, a in zip(operands, args, strict=False) if a is x)
            found = set(map(output.find, letters))
            return found.pop() if len(found) == 1 else None
        case ops.ALONG:
            given = dict(zip(private.argument_names(op), args, strict=False)) | kwargs
            return _dim_after_reduction(about.name, given, x, dim, out)
        case ops.LOOKUP if x is args[1]:
            return dim
        case ops.TILED:
            return dim + out.dim() - x.dim()
        case ops.INDEX if about.name == "index":
            return _dim_after_indexing(args[0], args[1], x, dim)
        case ops.INDEX if args[2].dim():  # index_select
            return _dim_after_indexing(args[0], [None] * (args[1] % out.dim()) + [args[2]], x, dim)
        case ops.FIRST if dim == 0:
            return 0
        case ops.CONVOLUTION if dim == 0 and x is args[0]:
            return 0
        case ops.BATCH_NORM if x is args[0]:  # instance norm calls it with samples as channels
            return dim if dim == 1 or args[5] is False else None
        case ops.LAST if x is args[0] and dim < x.dim() - 1:
            return dim
        case ops.TRAILING if about.trailing and dim < x.dim() - about.trailing(args):
            return dim
    return None


def _dim_after_reduction(name: str, given: Kwargs, x: Tensor, dim: int, out: Tensor) -> int | None:
    """Returns `_output_dim` for an op that works along some dimensions, and may remove them."""
    dims = given.get("dim", given.get("dims", 0 if name in ("cat", "stack") else None))
    dims = [d % max(x.dim(), out.dim()) for d in ([dims] if isinstance(dims, int) else dims or ())]
    if name == "stack":  # which adds one instead
        return dim + (dims[0] <= dim)
    if not dims or dim in dims:
        return None
    return dim - sum(d < dim for d in dims) if out.dim() < x.dim() else dim


def _dim_after_indexing(
    source: Tensor, indices: Sequence[Tensor | None], x: Tensor, dim: int
) -> int | None:
    """Returns `_output_dim` for `source[indices]`, where x is the source or one of the indices."""
    by_dim = {d: index for d, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in by_dim.values()):
        return None
    if x is source and any(x is index for index in indices):
        return None
    # The indices are broadcast together. Their dimensions come first, unless they were neighbours.
    count = max(index.dim() for index in by_dim.values())
    start = min(by_dim) if max(by_dim) - min(by_dim) < len(by_dim) else 0
    if x is source and dim not in by_dim:
        return dim if dim < start else dim + count - sum(d < dim for d in by_dim)
    if x is source:  # the batch itself is indexed, so each sample must stay in its place
        size, x = x.shape[dim], by_dim[dim]
        if size not in x.shape or x.flatten().tolist() != [*range(size)]:
            return None
        dim = x.shape.index(size)
    return start + count - x.dim() + dim
