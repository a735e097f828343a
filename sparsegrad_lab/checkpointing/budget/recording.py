"""One forward pass as data: which modules it calls, and what memory each makes and saves.

The graph of ops is the one that `recompute` builds, by the same tracer and so by the same rules.
Its nodes are values, and an in-place op makes a new one. A budget counts memory, which such an op
uses again, so each storage also has a `Piece` that names the node of its present values.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.objects import tensors_inside
from sparsegrad_lab._internal.ops import storage_of
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import (
    has_plain_memory,
    tensors_in,
    without_function_modes,
)
from sparsegrad_lab.batches import tensors
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.checkpointing.budget.fitted import around_forward
from sparsegrad_lab.checkpointing.head.deferred import Head, Logits
from sparsegrad_lab.checkpointing.recompute import COMPUTED, Node, Origin, Tracer
from sparsegrad_lab.meters.flops import counting_flops

# Work is counted and not timed, so that the same model always gets the same plan.
# On a CPU, making a byte takes about as long as this many FLOPs of a product.
FLOPS_PER_BYTE = 16


@dataclass(eq=False)
class Piece:
    """The memory of one storage. A moment is the number of ops that have run before it."""

    bytes: int = 0  # A storage that was there before the step takes none of the step's memory.
    born: int = -1
    node: Node | None = None
    written: int = -1  # This is the last moment at which it is overwritten.


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.bytes for piece in pieces)


def overwritten(pieces: Iterable[Piece], since: int) -> list[Piece]:
    """Returns the pieces that are overwritten at that moment or later."""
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
        """Returns the bytes that it saves, apart from its arguments."""
        return size_of(self.saves - self.arguments)


def _length(module: Any) -> int:
    return len(module) if is_chain(module) else 0


class Recording(Tracer):
    """Runs one forward pass with `keywords` added and the head in tiles, and notes what it does."""

    makes_recipes = False

    def __init__(self, step: ExampleStep, **keywords: object) -> None:
        super().__init__("balanced", {})
        self.keywords = keywords
        self.loss = step.forward(partial(self._prepare, step), self._finish, **keywords)

    def cheap(self, call: Call) -> tuple[set[Piece], set[Piece]]:
        """Returns what `recompute` around this call would store, and what it would replay."""
        stored, replayed, waiting = set[Piece](), set[Piece](), [*call.saves]
        while waiting:
            piece = waiting.pop()
            if piece.node is None or piece.node.state == COMPUTED or piece.born < call.start:
                stored.add(piece)
            elif piece not in replayed:
                replayed.add(piece)
                waiting += [self._piece_of_node[parent] for parent in piece.node.parents]
        return stored, replayed

    def _prepare(self, step: ExampleStep, stack: ExitStack) -> Callable[[Tensor], None]:
        model, self.now, self.made = step.model, 0, 0
        self.root = Call("", 0, (type(model), 0), set(), 0, chain=_length(model))
        self.saves: list[tuple[int, Piece, list[Call]]] = []  # when, what, and inside which calls
        self.gradients: dict[int, tuple[int, int]] = {}  # by weight: its last use, and its bytes
        self._pieces: WeakIdDict[Piece] = WeakIdDict()
        self._piece_of_node: dict[int, Piece] = {}
        self._open, self.calls = [(self.root, 0.0)], Counter[str]()
        stack.callback(self._pieces.clear)
        stack.callback(self.origins.clear)
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                around_forward(
                    stack, module, partial(self._call, name, type(module), _length(module))
                )
        if step.head is not None:
            stack.enter_context(step.head.deferred(model)).on_product = self._note_the_head
        self._counter = stack.enter_context(counting_flops())
        stack.enter_context(self)
        return self._save

    def _finish(self, output: Any) -> None:
        self.root.end = self.now
        self.lasting = {piece for piece, _ in self._pieces.entries.values() if piece.bytes}
        self.returns_logits = any(isinstance(tensor, Logits) for tensor in tensors(output))
        with without_function_modes():
            inside = tensors_inside(output)
        self.has_a_cache = bool({*map(id, inside)} - {*map(id, tensors(output))})  # in some object

    def untiled_peak(self, head: Head) -> float:
        """Returns a little under the plain step's peak. Its loss needs the logits three times."""
        copies = 3 + self.returns_logits
        return 0.98 * (size_of(self.root.saves) + copies * head.bytes)

    def _work(self) -> float:
        return self._counter.flops + FLOPS_PER_BYTE * self.made

    def _piece(self, tensor: Tensor) -> Piece:
        """Returns the piece of the tensor's storage."""
        with without_function_modes():
            storage = storage_of(tensor)
        if (piece := self._pieces.get(storage)) is None:
            piece = self._pieces[storage] = Piece()
        return piece

    def _call(
        self, name: str, kind: type, chain: int, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with without_function_modes():
            given = tensors_inside((args, kwargs))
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

    def _note_the_head(self) -> None:
        for call, _ in self._open:
            call.holds_the_head = True

    def remember(self, tensor: Tensor, origin: Origin) -> None:
        super().remember(tensor, origin)
        piece = self._piece_of_node[origin.node.id] = self._piece(tensor)
        piece.node = origin.node

    def forget(self, tensor: Tensor) -> None:
        super().forget(tensor)
        piece = self._piece(tensor)
        if piece.node is not None:  # The recipes that read the old values would need new memory.
            self._piece_of_node[piece.node.id] = Piece(piece.bytes, piece.born, piece.node)
        piece.node, piece.written = None, self.now

    def __torch_dispatch__(
        self, op: Any, types: object, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        inputs = tensors_in([args, kwargs])
        given = {*map(self._piece, inputs)}
        with without_function_modes():
            for output in filter(has_plain_memory, tensors_in([result])):
                if (piece := self._piece(output)).born < 0 and piece not in given:
                    piece.bytes, piece.born = output.untyped_storage().nbytes(), self.now
                    self.made += piece.bytes
        self.now += 1
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                self.gradients[id(tensor)] = self.now, tensor.nbytes
        return result
