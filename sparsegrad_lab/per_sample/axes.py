"""Following the batch through a forward pass.

A rule holds only if row b of an op's input and output belongs to sample b alone. Shapes cannot
tell: a sequence may be as long as the batch, a model may transpose, and `x - x.mean(0)` keeps its
shape. So we follow the batch through every primitive op. For each storage we note the *step*, in
elements, from one sample to the next, and then every view can work out its own batch axis from its
strides. An op that mixes samples, or that we do not know, leaves its name on its result.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import ops
from sparsegrad_lab._internal.ops import facts, storage_of, written
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import (
    DispatchMode,
    is_the_only_watcher,
    runner,
    saves_are_hooked,
    tensors_in,
    version,
    without_dispatch_modes,
)
from sparsegrad_lab.per_sample.moves import Axis, Where, result_axis


@lru_cache(4096)
def _axis(shape: Any, strides: Any, offset: int, step: int, size: int) -> Axis | str:
    """Within a view, only the batch axis may lead from one sample's part to another's."""
    axis, reach, whole = None, offset % (step * size), step * size
    for dim, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if length > 1 and stride % whole:
            if axis is None and step % stride == 0 and length * stride % whole == 0:
                axis, length = Axis(dim, step // stride), step // stride
            reach += (length - 1) * stride
    return axis if axis and reach < step else "a slice or a reshape that cuts across the batch"


_KNOWN: dict[int, tuple[Any, ...]] = {}  # by an op's id, since its hash is computed in Python


def _learn(op: Any) -> tuple[Any, ...]:
    about, (run, may_write) = facts(op), runner(op)
    _KNOWN[id(op)] = about, run, may_write or about.mixing == ops.BATCH_NORM, op
    return _KNOWN[id(op)]


class InputOverwritten(Exception):
    """An op was about to write to a storage in `Tracker.read_only`."""


class Tracker(DispatchMode):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.B = batch_size
        self.read_only: list[Any] = []
        self.may_replay = False  # an op ran under a checkpoint, so backward may rerun it
        self.steps: WeakIdDict[int | str] = WeakIdDict()
        self.shapes: dict[torch.Size, set[Axis]] = defaultdict(set)  # as seen in forward
        self.keeps_numbers = False  # the calls that reduced the batch to one, for `own_loss`
        self.numbers: WeakIdDict[Any] = WeakIdDict()
        self.on_item: Callable[[Tensor], None] | None = None  # is told what `item` reads
        self.ops: list[str] | None = None  # if it is a list, it gets the names of the batch's ops

    def forget(self) -> None:
        self.steps.clear()
        self.numbers.clear()

    def looking_away(self, *operands: Tensor) -> Any:
        """A context for ops of our own, since watching an op costs more than a small op does."""
        is_safe = is_the_only_watcher(self) and {*map(type, operands)} <= {Tensor, nn.Parameter}
        return without_dispatch_modes() if is_safe else nullcontext()

    def declare(self, x: Tensor, axis: Axis) -> None:
        self.steps[x.untyped_storage()] = x.stride(axis.dim) * axis.inner
        self.shapes[x.shape].add(axis)

    def enter(self, x: Tensor, dim: int) -> Tensor:
        """Declare an input's batch dimension. A view may come back as a copy."""
        where = self.where(x)
        if where is None or (isinstance(where, str) and not x.requires_grad):
            if where or not x.is_contiguous() or x.storage_offset() % x.numel():
                x = x.clone(memory_format=torch.contiguous_format)
            self.declare(x, Axis(dim))
        return x

    def where(self, x: Tensor) -> Where:
        step = self.steps.get(storage_of(x))
        if step is None or isinstance(step, str):
            return step
        return _axis(x.shape, x.stride(), x.storage_offset(), step, self.B)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.follow(op, args, kwargs or {})

    def follow(self, op: Any, args: Any, kwargs: Any, in_forward: bool = True) -> Any:
        """This runs for every op, and is most of what per-sample gradients add to a small model."""
        about, run, may_write, _ = _KNOWN.get(id(op)) or _learn(op)
        if about.mixing is ops.VIEW and args[0].layout is torch.strided:
            result = run(*args, **kwargs)
            for out in result if type(result) is list else (result,):
                if in_forward and type(where := self.where(out)) is Axis:
                    self.shapes[out.shape].add(where)
            return result
        targets = written(op, args, kwargs) if may_write else []
        if targets and any(storage_of(x) is s for x in targets for s in self.read_only):
            raise InputOverwritten
        result = run(*args, **kwargs)
        self.may_replay = self.may_replay or saves_are_hooked() or not torch.is_grad_enabled()
        inputs = []
        for x in tensors_in((*args, kwargs) if kwargs else args):
            if (where := self.where(x)) and not (about.shape_only and type(where) is str):
                inputs.append((x, where))
        if not inputs:
            return result
        if self.ops is not None:  # `0 * x` counts as another op, since it hides what made x
            is_off = about.name == "mul" and type(args[1]) in (int, float) and not args[1]
            self.ops.append("" if is_off else about.name)
        if self.on_item and about.name == "_local_scalar_dense" and type(result) is not bool:
            self.on_item(args[0])
        for out in (result,) if type(result) is Tensor else tensors_in([result]) or targets:
            if not out.numel():
                continue
            where, storage = result_axis(about, op, args, kwargs, inputs, out), storage_of(out)
            step = where if type(where) is str else out.stride(where[0]) * where[1]
            if (before := self.steps.get(storage)) is None:
                self.steps[storage] = step or about.name
            elif step != before and type(before) is int:  # written to, and not sample by sample
                self.steps[storage] = step if type(step) is str else about.name
            if type(where) is Axis and in_forward:
                self.shapes[out.shape].add(where)
            elif self.keeps_numbers and not out.dim() and torch.is_grad_enabled():
                self._keep_number(op, args, kwargs, result)
        return result

    def _keep_number(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Not a result that is also an argument, which would keep itself alive."""
        given = tensors_in(args)
        for number in tensors_in([result])[:1]:
            if not any(number is x for x in given):
                self.numbers[number] = op, args, kwargs, [*map(version, given)]
