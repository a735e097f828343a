"""Counting the bytes of a step's tensors while it runs, which is quick enough for every step.

A dispatch mode sees the result of every op, and a weak reference tells when its memory is freed.
The scratch space that an op allocates for itself does not show there. So each kind of call runs
once under the profiler, and a table keeps the bytes of its result and of its scratch space.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.profiler import profile

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Kwargs, storage_of

Ops = dict[tuple, tuple[int, int]]  # It maps a kind of call to its result's and scratch bytes.


class Live:
    """Adds up the bytes of the tensors that it was given and that have not been freed yet."""

    def __init__(self) -> None:
        self.sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self.dead: deque[weakref.ref[torch.UntypedStorage]] = deque()
        self.total = 0

    def add(self, tensors: Iterable[Tensor]) -> int:
        """Adds the tensors' storages, and returns the bytes that are new."""
        before = self.total
        for tensor in tensors:
            if private.has_plain_memory(tensor):
                key = weakref.ref(storage := tensor.untyped_storage(), self.dead.append)
                size = storage.nbytes()
                size += 0 if tensor.is_cpu else -size % 512  # A GPU's allocator rounds up.
                self.total += size - self.sizes.get(key, 0)
                self.sizes[key] = size
            elif tensor.layout != torch.strided:
                self.add(private.sparse_parts(tensor) or ())
        return self.total - before

    def __contains__(self, tensor: Tensor) -> bool:
        return weakref.ref(storage_of(tensor)) in self.sizes

    @property
    def bytes(self) -> int:
        while self.dead:
            self.total -= self.sizes.pop(self.dead.popleft(), 0)
        return self.total


def _described(value: Any) -> object:
    """Returns what an op's memory can depend on in one of its arguments."""
    if type(value) in (int, bool):
        return value
    if isinstance(value, Tensor):
        is_strided = value.layout is torch.strided and not value.is_nested
        return is_strided and (*value.shape, *value.stride(), value.itemsize)
    return tuple(map(_described, value)) if type(value) is list else getattr(value, "itemsize", 0)


def _family(kind: tuple) -> tuple:
    """Returns what a call shares with the same layer's at other sizes: its op and its channels."""
    return None, kind[0], *(part[1:2] for part in kind[1:] if type(part) is tuple)


class MemoryCounter(private.DispatchMode):
    """A dispatch mode that counts the tensors that ops make on one device.

    `peak` is the most bytes that were in use, and `largest` the most that one op has taken.
    `history` is a hash of all the calls. With `profiles`, new kinds of call are added to `ops`.
    Without it, their scratch space is scaled from a similar call's.
    """

    profiles = False

    def __init__(self, device: torch.device, ops: Ops) -> None:
        super().__init__()
        self.device, self.ops, self.live = device, ops, Live()
        self.peak = self.largest = self.history = 0

    def __torch_dispatch__(self, op: Any, _: object, args: Args = (), kwargs: Any = None) -> object:
        call, kwargs = private.unwrap_op(op)[0], kwargs or {}
        if op.is_view:
            return call(*args, **kwargs)
        kind = op.__name__, *map(_described, args), *map(_described, kwargs.values())
        self.before_op(sum(known) if (known := self.ops.get(kind)) else self.largest)
        before, is_new = self.live.bytes, self.profiles and not known
        result = self._profiled(kind, call, args, kwargs) if is_new else call(*args, **kwargs)
        results = private.tensors_in([result])
        if not (known and known[0] and len(results) == 1):  # It may return what it was given.
            old = {*map(storage_of, private.tensors_in([args, kwargs]))}
            results = [x for x in results if storage_of(x) not in old or x in self.live]
        made = self.count(results)
        usual, scratch = known or self.ops.get(kind) or self.ops.get(_family(kind), (0, 0))
        taken = made + (scratch * made // usual if usual else scratch)
        self.largest = max(self.largest, taken)
        self.history = hash((self.history, kind, made, torch.is_grad_enabled()))
        self.note(before + taken)
        return result

    def _profiled(self, kind: tuple, call: Callable, args: Args, kwargs: Kwargs) -> object:
        """Returns the op's result, and adds what it has allocated to the table."""
        with profile(profile_memory=True) as profiler:
            result = call(*args, **kwargs)
        found = (e for e, _ in private.profiler_events(profiler) if type(e) is private.Allocation)
        totals = [0, *accumulate(e.bytes for e in sorted(found) if e.device == self.device)]
        self.ops[kind] = sizes = totals[-1], max(totals) - totals[-1]
        self.ops[_family(kind)] = max(self.ops.get(_family(kind), sizes), sizes)
        return result

    def before_op(self, size: int) -> None:
        """Is told about how many bytes the next op will take. A subclass may act on that."""

    def before_update(self, parameter: Tensor) -> None:
        """Is told of each update inside backward, whose ops it does not see."""

    def count(self, tensors: Sequence[Tensor | None]) -> int:
        """Adds the tensors that are on its device, and returns the bytes that are new."""
        return self.live.add([x for x in tensors if x is not None and x.device == self.device])

    def note(self, size: int) -> None:
        """Notes that this many bytes are in use."""
        self.peak = max(self.peak, size)
