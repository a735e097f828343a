"""Where one primitive op takes the batch, going by its row in the table of `_ops`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegrad_lab._internal import ops
from sparsegrad_lab._internal.ops import facts
from sparsegrad_lab._internal.torch_private import argument_names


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
        case ops.MASKED if args[2].dim() == 0 and args[1][0] is not None:
            return dim if args[1][0].dtype == torch.bool and args[1][0].dim() > dim else None
        case ops.PRODUCT:
            *inputs, output = about.subscripts.split(",")
            letters = (s[dim - x.dim()] for s, a in zip(inputs, args, strict=False) if a is x)
            found = set(map(output.find, letters))
            return found.pop() if len(found) == 1 else None
        case ops.ALONG:
            return _beside(
                about.name, dict(zip(argument_names(op), args, strict=False)) | kwargs, x, dim, out
            )
        case ops.LOOKUP if x is args[1]:
            return dim
        case ops.TILED:
            return dim + out.dim() - x.dim()
        case ops.INDEX if about.name == "index":
            return _indexed(args[0], args[1], x, dim)
        case ops.INDEX if args[2].dim():
            return _indexed(args[0], [None] * (args[1] % out.dim()) + [args[2]], x, dim)
        case ops.MATRICES if dim < x.dim() - 2:
            return dim
        case ops.FIRST if dim == 0:
            return 0
        case ops.CONVOLUTION if dim == 0 and x is args[0]:
            return 0
        case ops.BATCH_NORM if x is args[0]:  # instance norm calls it with samples as channels
            return dim if dim == 1 or args[5] is False else None
        case ops.LAST if x is args[0] and dim < x.dim() - 1:
            return dim
        case ops.TRAILING | ops.PADDING if x is args[0]:
            mixed = len(args[1]) // (2 if about.mixing == ops.PADDING else 1)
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


def _indexed(source: Tensor, indices: list[Any], x: Tensor, dim: int) -> int | None:
    """`_moved` for `source[indices]`, where x is the source or one of the indices."""
    places = [place for place, index in enumerate(indices) if index is not None]
    if any(indices[place].dtype in (torch.bool, torch.uint8) for place in places):
        return None
    if x is source and any(x is index for index in indices):
        return None
    # The indices are broadcast together. Their dimensions come first, unless they were neighbours.
    count = max(indices[place].dim() for place in places)
    start = places[0] if places[-1] - places[0] < len(places) else 0
    if x is source and dim not in places:
        return dim if dim < start else dim + count - sum(place < dim for place in places)
    if x is source:  # the batch itself is indexed, so each sample must stay in its place
        size, x = x.shape[dim], indices[dim]
        if size not in x.shape or x.flatten().tolist() != [*range(size)]:
            return None
        dim = x.shape.index(size)
    return start + count - x.dim() + dim


def result_axis(
    about: ops.Facts, op: Any, args: Any, kwargs: Any, inputs: list[Any], out: Tensor
) -> Any:
    """The one axis that all of `inputs` take their batch to, or else why samples may be mixed."""
    if out.layout is not torch.strided or out.is_nested:
        return about.name
    axis, shape = None, out.shape
    for x, where in inputs:
        if type(where) is str:
            return where
        sizes = x.shape
        if about.mixing is ops.ELEMENTWISE:
            dim = where.dim + len(shape) - len(sizes)
        else:
            dim = _moved(op, args, kwargs, x, where.dim, out)
        if dim is None or not 0 <= dim < len(shape) or shape[dim] != sizes[where.dim]:
            return BATCH_NORM if about.mixing == ops.BATCH_NORM else about.name
        moved = where if dim == where.dim else Axis(dim, where.inner)
        if axis is not None and moved != axis:
            return about.name
        axis = moved
    return axis
