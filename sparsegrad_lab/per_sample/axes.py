"""Following the batch through a forward pass.

A rule holds only if row b of an op's input and output belongs to sample b alone. Shapes cannot
tell: a sequence may be as long as the batch, a model may transpose, and `x - x.mean(0)` keeps its
shape. So we follow the batch through every primitive op. For each storage we note the *step*, in
elements, from one sample to the next, and then every view can work out its own batch axis from its
strides. An op that mixes samples, or that we do not know, leaves its name on its result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegrad_lab import _ops
from sparsegrad_lab._ops import facts, storage_of, written
from sparsegrad_lab._torch_private import (
    OpWatcher,
    argument_names,
    saves_are_hooked,
    tensors_in,
)
from sparsegrad_lab._undo import WhileAlive


class Axis(NamedTuple):
    """Along `dim`, index i belongs to sample (i // inner) % B."""

    dim: int
    inner: int = 1


Where = Axis | str | None  # a string says why samples may be mixed; None is "the same for all"
BATCH_NORM = "batch norm in training mode"


def _moved(op: Any, args: Any, kwargs: Any, x: Tensor, dim: int, out: Tensor) -> int | None:
    """Where `dim` of the input x ends up in the output, if the op keeps its slices apart."""
    about = facts(op)
    match about.mixing:
        case _ops.ELEMENTWISE:
            return dim + out.dim() - x.dim()
        case _ops.MASKED if args[2].dim() == 0 and args[1][0] is not None:
            return dim if args[1][0].dtype == torch.bool and args[1][0].dim() > dim else None
        case _ops.PRODUCT:
            *inputs, output = about.subscripts.split(",")
            letters = (s[dim - x.dim()] for s, a in zip(inputs, args, strict=False) if a is x)
            found = set(map(output.find, letters))
            return found.pop() if len(found) == 1 else None
        case _ops.ALONG:
            return _beside(
                about.name, dict(zip(argument_names(op), args, strict=False)) | kwargs, x, dim, out
            )
        case _ops.LOOKUP if x is args[1]:
            return dim
        case _ops.FIRST if dim == 0:
            return 0
        case _ops.CONVOLUTION if dim == 0 and x is args[0]:
            return 0
        case _ops.BATCH_NORM if x is args[0]:  # instance norm calls it with samples as channels
            return dim if dim == 1 or args[5] is False else None
        case _ops.LAST if x is args[0] and dim < x.dim() - 1:
            return dim
        case _ops.TRAILING | _ops.PADDING if x is args[0]:
            mixed = len(args[1]) // (2 if about.mixing == _ops.PADDING else 1)
            return dim if dim < x.dim() - mixed else None
    return None


def _beside(name: str, given: dict[str, Any], x: Tensor, dim: int, out: Tensor) -> int | None:
    """`_moved` for an op that works along some dimensions, and may add or remove them."""
    dims = given.get("dim", given.get("dims", 0 if name in ("cat", "stack") else None))
    dims = [d % max(x.dim(), out.dim()) for d in ([dims] if isinstance(dims, int) else dims or ())]
    if name == "stack":
        return dim + (dims[0] <= dim)
    if not dims or dim in dims:
        return None
    return dim - (out.dim() < x.dim()) * sum(d < dim for d in dims)


class InputOverwritten(Exception):
    """An op was about to write to a storage in `Tracker.read_only`."""


class Tracker(OpWatcher):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.B = batch_size
        self.read_only: list[Any] = []
        self.may_replay = False  # an op ran under a checkpoint, so backward may rerun it
        self.steps: WhileAlive[int | str] = WhileAlive()

    def enter(self, x: Tensor, dim: int) -> Tensor:
        """Declare an input's batch dimension. A view may come back as a copy."""
        where = self.where(x)
        if where is None or (isinstance(where, str) and not x.requires_grad):
            if where or not x.is_contiguous() or x.storage_offset() % x.numel():
                x = x.clone(memory_format=torch.contiguous_format)
            self.steps[x.untyped_storage()] = x.stride(dim)
        return x

    def where(self, x: Tensor) -> Where:
        step = self.steps.get(storage_of(x))
        if not isinstance(step, int):
            return step
        # Within the view, only the batch axis may lead from one sample's part to another's.
        axis, reach, whole = None, x.storage_offset() % (step * self.B), step * self.B
        for dim, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
            if size > 1 and stride % whole:
                if axis is None and step % stride == 0 and size * stride % whole == 0:
                    axis, size = Axis(dim, step // stride), step // stride
                reach += (size - 1) * stride
        return axis if axis and reach < step else "a slice or a reshape that cuts across the batch"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.follow(op, args, kwargs or {})

    def follow(self, op: Any, args: Any, kwargs: Any) -> Any:
        about, given = facts(op), tensors_in((args, *kwargs.values()))
        if about.mixing == _ops.VIEW and all(x.layout == torch.strided for x in given):
            return op(*args, **kwargs)
        targets = written(op, args, kwargs)
        if any(storage_of(target) is s for target in targets for s in self.read_only):
            raise InputOverwritten
        result = op(*args, **kwargs)
        self.may_replay |= saves_are_hooked() or not torch.is_grad_enabled()
        inputs = [(x, where) for x in given if (where := self.where(x)) is not None]
        if about.shape_only:
            inputs = [(x, where) for x, where in inputs if isinstance(where, Axis)]
        for out in (tensors_in([result]) or targets) if inputs else ():
            if out.numel():
                strided = out.layout == torch.strided and not out.is_nested
                step = self._step(op, args, kwargs, inputs, out) if strided else about.name
                before = self.steps.get(storage := storage_of(out))
                if before is None or (step != before and isinstance(before, int)):
                    is_new = before is None or isinstance(step, str)
                    self.steps[storage] = step if is_new else about.name
        return result

    def _step(self, op: Any, args: Any, kwargs: Any, inputs: list[Any], out: Tensor) -> int | str:
        about, axes = facts(op), set()
        for x, where in inputs:
            if isinstance(where, str):
                return where
            dim = _moved(op, args, kwargs, x, where.dim, out)
            if dim is None or not 0 <= dim < out.dim() or out.shape[dim] != x.shape[where.dim]:
                return BATCH_NORM if about.mixing == _ops.BATCH_NORM else about.name
            axes.add(out.stride(dim) * where.inner)
        return axes.pop() if len(axes) == 1 and 0 not in axes else about.name
