"""One forward pass as data: which modules it calls, and what memory each makes and saves."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.objects import Objects
from sparsegrad_lab._internal.ops import facts, storage_of, written
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import (
    DispatchMode,
    has_plain_memory,
    tensors_in,
    without_function_modes,
)
from sparsegrad_lab.batches import tensors
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.checkpointing.budget.fitted import around_forward
from sparsegrad_lab.checkpointing.budget.rehearsal import Rehearsal
from sparsegrad_lab.checkpointing.head.deferred import Head, Logits
from sparsegrad_lab.checkpointing.recompute import can_replay
from sparsegrad_lab.meters.flops import counting_flops

# Work is counted and not timed, so that the same model always gets the same plan.
# On a CPU, making a byte takes about as long as this many FLOPs of a product.
FLOPS_PER_BYTE = 16


@dataclass(eq=False)
class Piece:
    """The memory of one op's result. Moments are counted in ops."""

    bytes: int
    born: int
    parents: list["Piece"] | None  # if `recompute` would make it again from these
    written: int = -1  # the last moment at which it is overwritten
    readers: list[list["Piece"]] = field(default_factory=list)  # the `parents` that it is among

    def overwrite(self, moment: int) -> None:
        """What was to be made from it gets a copy of the old values, or their recipe."""
        old = Piece(self.bytes, self.born, self.parents)
        for parents in self.readers:
            parents[:] = [old if parent is self else parent for parent in parents]
        self.parents, self.readers = None, []
        self.written = moment


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.bytes for piece in pieces)


def overwritten(pieces: Iterable[Piece], since: int) -> list[Piece]:
    return [piece for piece in pieces if piece.written >= since]


@dataclass(eq=False)
class Call:
    """One call of a module."""

    name: str
    number: int  # among the calls of that module
    kind: tuple[type, int]  # its class, and how deep it lies among the calls
    arguments: set[Piece]
    start: int
    end: int = 0
    work: float = 0  # up to its last save, where a replay ends
    saves: set[Piece] = field(default_factory=set)  # its children's too
    children: list["Call"] = field(default_factory=list)
    holds_the_head: bool = False
    chain: int = 0  # the module's length, if it only calls its members in turn
    part: tuple[int, int] | None = None  # if this is no call, but those members of such a chain

    @cached_property
    def inner(self) -> int:
        return size_of(self.saves - self.arguments)

    def cheap(self) -> tuple[set[Piece], set[Piece]]:
        """What `recompute` around this call would store, and what it would replay."""
        stored, replayed, waiting = set[Piece](), set[Piece](), [*self.saves]
        while waiting:
            if (piece := waiting.pop()).parents is None or piece.born < self.start:
                stored.add(piece)
            elif piece not in replayed:
                replayed.add(piece)
                waiting += piece.parents
        return stored, replayed


def _length(module: Any) -> int:
    return len(module) if is_chain(module) else 0


class Recording(DispatchMode):
    """Of the rehearsal's forward pass, with these keywords added, and its head in tiles."""

    def __init__(self, rehearsal: Rehearsal, **keywords: Any) -> None:
        super().__init__()
        self.keywords = keywords
        self.loss = rehearsal.forward(partial(self._prepare, rehearsal), self._finish, **keywords)

    def _prepare(self, rehearsal: Rehearsal, stack: ExitStack) -> Callable[[Tensor], None]:
        model, self.now, self.made = rehearsal.model, 0, 0
        self.root = Call("", 0, (type(model), 0), set(), 0, chain=_length(model))
        self.saves: list[tuple[int, Piece, list[Call]]] = []  # when, what, and inside which calls
        self.gradients: dict[int, tuple[int, int]] = {}  # by weight: its last use, and its bytes
        self._pieces: WeakIdDict[Piece] = WeakIdDict()
        self._open, self.calls = [(self.root, 0.0)], Counter[str]()
        stack.callback(self._pieces.clear)
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                around_forward(
                    stack, module, partial(self._call, name, type(module), _length(module))
                )
        if rehearsal.head is not None:
            rehearsal.head.defer(stack, model).on_product = self._meet_the_head
        self._counter = stack.enter_context(counting_flops())
        stack.enter_context(self)
        return self._save

    def _finish(self, output: Any) -> None:
        self.root.end = self.now
        self.lasting = {piece for piece, _ in self._pieces.entries.values() if piece.bytes}
        self.returns_logits = any(isinstance(tensor, Logits) for tensor in tensors(output))
        inside: list[Tensor] = []
        with without_function_modes():
            Objects().note_arguments(output, inside.append)
        self.has_a_cache = bool({*map(id, inside)} - {*map(id, tensors(output))})  # in some object

    def untiled_peak(self, head: Head) -> float:
        """A little under that of the plain step, whose loss needs three copies of the logits."""
        copies = 3 + self.returns_logits
        return 0.98 * (size_of(self.root.saves) + copies * head.bytes)

    def _work(self) -> float:
        return self._counter.flops + FLOPS_PER_BYTE * self.made

    def _piece(self, tensor: Tensor) -> Piece:
        """One that was there before the step takes none of its memory."""
        with without_function_modes():
            storage = storage_of(tensor)
        if (piece := self._pieces.get(storage)) is None:
            piece = self._pieces[storage] = Piece(0, -1, None)
        return piece

    def _call(
        self, name: str, kind: type, chain: int, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        given: list[Tensor] = []
        with without_function_modes():
            Objects().note_arguments((args, kwargs), given.append)
        arguments, number = {*map(self._piece, given)}, self.calls[name]
        del given
        self.calls[name] += 1
        call = Call(name, number, (kind, len(self._open)), arguments, self.now, chain=chain)
        self._open[-1][0].children.append(call)
        self._open.append((call, self._work()))
        try:
            return forward(*args, **kwargs)
        finally:
            call.end = self.now
            self._open.pop()

    def _save(self, tensor: Tensor) -> None:
        piece, work = self._piece(tensor), self._work()
        self.saves.append((self.now, piece, [call for call, _ in self._open]))
        for call, before in self._open:
            call.saves.add(piece)
            call.work = work - before

    def _meet_the_head(self) -> None:
        for call, _ in self._open:
            call.holds_the_head = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs, targets = tensors_in([args, kwargs]), written(op, args, kwargs)
        result = op(*args, **kwargs)
        self.now += 1
        parents = [*map(self._piece, inputs)]
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                self.gradients[id(tensor)] = self.now, tensor.nbytes
        for piece in map(self._piece, targets):
            piece.overwrite(self.now - 1)
        cheap = facts(op).cheap and can_replay(op, kwargs, inputs, targets, result)
        for parent in parents if cheap else ():
            parent.readers.append(parents)
        with without_function_modes():
            for storage in (
                t.untyped_storage() for t in tensors_in([result]) if has_plain_memory(t)
            ):
                if self._pieces.get(storage) is None:
                    self.made += (size := storage.nbytes())
                    self._pieces[storage] = Piece(size, self.now - 1, parents if cheap else None)
        return result
