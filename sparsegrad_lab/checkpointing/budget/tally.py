"""Counting the tensors that a step holds, and keeping both them and the process within a budget.

A dispatch mode sees the result of every op, and a weak reference tells when its memory is freed.
What an op allocates for itself does not show there. So planning runs each kind of call once under
the profiler, and a table of `ops` has the bytes of that call's result and of its scratch space.

Before an op that would not fit, stored blocks *let go*: they free their saved tensors, the earliest
block first, and are replayed in backward. That is the idea of Dynamic Tensor Rematerialization
(Kirisame et al., arXiv 2006.09616), for whole blocks.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._internal import process
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Kwargs, storage_of
from sparsegrad_lab._internal.units import MIB
from sparsegrad_lab.checkpointing.head.deferred import Room
from sparsegrad_lab.checkpointing.replay.checkpoint import Run

Ops = dict[tuple, tuple[int, int]]  # by a kind of call: the bytes that it makes, and its scratch

# The process is looked at whenever this many bytes of tensors have come and gone.
LOOK_EVERY = 8 * MIB
SPARE = 32  # The process may exceed the budget by one part in this many.


class Live:
    """Adds up the bytes of the tensors that it was given and that have not been freed yet."""

    def __init__(self) -> None:
        self.sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self.dead: deque[weakref.ref[torch.UntypedStorage]] = deque()
        self.added = self.freed = 0

    def add(self, tensors: Iterable[Tensor]) -> int:
        """Adds the tensors' storages, and returns the bytes that are new."""
        before = self.added
        for tensor in tensors:
            if private.has_plain_memory(tensor):
                key = weakref.ref(storage := tensor.untyped_storage(), self.dead.append)
                self.added += storage.nbytes() - self.sizes.get(key, 0)
                self.sizes[key] = storage.nbytes()
            elif tensor.layout != torch.strided:
                self.add(private.sparse_parts(tensor) or ())
        return self.added - before

    def __contains__(self, tensor: Tensor) -> bool:
        return weakref.ref(storage_of(tensor)) in self.sizes

    @property
    def bytes(self) -> int:
        while self.dead:
            self.freed += self.sizes.pop(self.dead.popleft(), 0)
        return self.added - self.freed


def _described(value: Any) -> object:
    """Returns what an op's memory can depend on in one of its arguments."""
    if type(value) in (int, bool):
        return value
    if isinstance(value, Tensor):
        is_strided = value.layout is torch.strided and not value.is_nested
        return is_strided and (*value.shape, *value.stride(), value.itemsize)
    return tuple(map(_described, value)) if type(value) is list else getattr(value, "itemsize", 0)


def family_of(kind: tuple) -> tuple:
    """Returns what a call shares with the same layer's at other sizes: its op and its channels."""
    return None, kind[0], *(part[1:2] for part in kind[1:] if type(part) is tuple)


class Tally(Room, private.DispatchMode):
    """A dispatch mode that counts the tensors that ops make on one device."""

    def __init__(self, budget: float, device: torch.device, ops: Ops) -> None:
        super().__init__()
        self.budget, self.device, self.ops, self.live = budget, device, ops, Live()
        self.outputs = Live()  # those of `live` that the model has returned
        self.stored: deque[weakref.ref[Run[Any]]] = deque()  # those that could still let go
        self.peak = self.largest = 0  # the most bytes that were alive, and that one op has taken
        self.history, self.is_routine = 0, True  # a hash of the calls, and whether nothing let go
        self.next_look, self.overhead, self.spare = LOOK_EVERY, -math.inf, budget / SPARE
        self.lock = threading.RLock()  # a replay's snapshot leaves an object with a lock alone

    def counting(self) -> AbstractContextManager[object]:
        return nullcontext() if self in private.dispatch_modes() else self

    def __torch_dispatch__(self, op: Any, _: object, args: Args = (), kwargs: Any = None) -> object:
        call, kwargs = private.unwrap_op(op)[0], kwargs or {}
        if op.is_view:
            return call(*args, **kwargs)
        kind = op.__name__, *map(_described, args), *map(_described, kwargs.values())
        known, before = self.ops.get(kind), self.live.bytes
        coming = known[0] + known[1] if known else self.largest
        if before + coming > self.budget:
            self.make_room(coming)
            before = self.live.bytes
        if self.live.added + self.live.freed + coming >= self.next_look:
            self.tidy(min(self.budget, SPARE * self.spare) - before - coming)
        results = private.tensors_in([result := self.run(kind, call, args, kwargs)])
        if not (known and known[0] and len(results) == 1):  # it may return what it was given
            old = {*map(storage_of, private.tensors_in([args, kwargs]))}
            results = [x for x in results if storage_of(x) not in old or x in self.live]
        made = self.count(results)
        usual, scratch = known or self.ops.get(kind) or self.ops.get(family_of(kind), (0, 0))
        taken = made + (scratch * made // usual if usual else scratch)
        self.largest = max(self.largest, taken)
        self.history = hash((self.history, kind, made, torch.is_grad_enabled()))
        self.note(before + taken)
        return result

    def run(self, kind: tuple, call: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Returns the op's result. The measuring pass overrides this to profile the op."""
        return call(*args, **kwargs)

    def count(self, tensors: Sequence[Tensor | None]) -> int:
        """Adds the tensors that are on its device, and returns the bytes that are new."""
        return self.live.add([x for x in tensors if x is not None and x.device == self.device])

    def note_outputs(self, tensors: Iterable[Tensor]) -> None:
        """Notes which of the counted tensors the model has returned."""
        self.outputs.add(x for x in tensors if private.has_plain_memory(x) and x in self.live)

    def note(self, size: int) -> None:
        self.peak = max(self.peak, size)

    def may_take_from(self, run: Run[Any]) -> None:
        """Adds a stored block to those that `make_room` may tell to let go."""
        self.stored.append(weakref.ref(run))

    def make_room(self, size: float) -> bool:
        while self.live.bytes + size > self.budget and self.stored:
            if (run := self.stored.popleft()()) is not None:
                run.let_go()
                self.is_routine = False
        return self.live.bytes + size <= self.budget

    def tidy(self, unused: float = 0) -> None:
        """Hands freed memory back to the system, if the process holds too much of it.

        Memory that is handed back has to be mapped again when it is next used, which takes time.
        So the process may keep the `unused` part of the budget, and `spare` bytes more.
        """
        self.next_look = self.live.added + self.live.freed + LOOK_EVERY
        if self.device.type == "cpu":
            overhead = process.resident_bytes() - self.live.bytes
            if overhead > self.overhead + max(unused, 0) + self.spare + 3 * LOOK_EVERY:
                process.hand_back()
                overhead = self.overhead = process.resident_bytes() - self.live.bytes
            self.overhead = min(self.overhead, overhead)
