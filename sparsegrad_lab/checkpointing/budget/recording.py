"""One forward pass as data: which modules it calls, and what memory each makes and saves.

The graph of ops is the one that `recompute` builds, by the same tracer and so by the same rules.
Its nodes are values, and an in-place op makes a new one. A budget counts memory, which such an op
uses again, so each storage also has a `Piece` that names the node of its present values.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.objects import tensors_inside
from sparsegrad_lab._internal.ops import storage_of
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import members, tensors_in, without_function_modes
from sparsegrad_lab.batches import tensors
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep, cache_bytes
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.checkpointing.budget.follower import around_forward
from sparsegrad_lab.checkpointing.head.deferred import Logits
from sparsegrad_lab.checkpointing.recompute import COMPUTED, Node, Origin, Trace, Tracer
from sparsegrad_lab.meters.counting import Live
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
    number: int  # It counts the earlier calls of that module.
    kind: tuple[type, int]  # These are its class, and its depth among the calls.
    arguments: set[Piece]
    start: int
    end: int = 0
    work: float = 0  # It is counted up to the last save, where a replay ends.
    saves: set[Piece] = field(default_factory=set)  # They include its children's.
    children: list["Call"] = field(default_factory=list)
    holds_the_head: bool = False
    chain: int = 0  # This is the module's length, if it only calls its members in turn.
    part: tuple[int, int] | None = None  # With this, it stands for a slice of such a chain.

    @cached_property
    def inner(self) -> int:
        """Returns the bytes that it saves, apart from its arguments."""
        return size_of(self.saves - self.arguments)


class Link(NamedTuple):
    """What one module of a chain hands to the next, and how far the pass had come by then."""

    piece: Any  # It is False if what is handed on is no tensor.
    has_grad: bool
    moment: int
    saves: int
    work: float


class Recording(Tracer):
    """Runs one forward pass with the head in tiles, and notes what it does.

    A KV cache in the output lasts through backward, and training has no use for it. Unless
    `use_cache`, the model is asked to leave it out, if it can and if that keeps the loss.
    """

    makes_recipes = False

    def __init__(self, step: ExampleStep, use_cache: bool = True) -> None:
        super().__init__("balanced", {})
        run = partial(step.forward, partial(self._prepare, step), self._finish)
        self.keywords = {} if use_cache else {"use_cache": False}
        with suppress(TypeError) if self.keywords else nullcontext():
            loss = run(**self.keywords)
            if use_cache or (math.isclose(loss, step.loss, rel_tol=1e-6) and not self.cache):
                return
        self.keywords, step.cache = {}, 0
        run()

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
        model, self.freed, self.now, self.made = step.model, step.freed, 0, 0
        self.chains = Counter({n: len(members(m)) for n, m in model.named_modules() if is_chain(m)})
        self.root = Call("", 0, (type(model), 0), set(), 0, chain=self.chains[""])
        self.saves: list[tuple[int, Piece, list[Call]]] = []  # Each has its moment and its calls.
        self.gradients: dict[int, tuple[int, int]] = {}  # Each weight has its last use and bytes.
        self.links: list[Link] = []  # Only a chain has these.
        self._pieces: WeakIdDict[Piece] = WeakIdDict()
        self._piece_of_node: dict[int, Piece] = {}
        self._open, self.calls = [(self.root, 0.0)], Counter([""])
        self.trace = Trace()
        for table in self._pieces, self.origins, vars(self.trace):  # Only the pieces are to last.
            stack.callback(table.clear)
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                around_forward(stack, module, partial(self._call, name, module))
        if self.root.chain and isinstance(step.example, Tensor):
            around_forward(stack, model, partial(self._chain, [*members(model).values()]))
        if step.head is not None:
            deferring = stack.enter_context(step.head.deferred(model, step.limiter))
            deferring.on_product = self._note_the_head
        self._counter = stack.enter_context(counting_flops())
        stack.enter_context(self)
        return self._save

    def _finish(self, output: Any) -> None:
        self.root.end = self.now
        self.lasting = {piece for piece, _ in self._pieces.entries.values() if piece.bytes}
        self.returns_logits = any(isinstance(tensor, Logits) for tensor in tensors(output))
        self.cache = cache_bytes(output)

    def _chain(self, modules: list[nn.Module], forward: object, x: Any) -> Any:
        for module in (None, *modules):
            x = x if module is None else module(x)
            piece: Any = isinstance(x, Tensor) and self._piece(x)
            so_far = self.now, len(self.saves), self._work()
            self.links.append(Link(piece, piece and x.requires_grad, *so_far))
        return x

    def _work(self) -> float:
        return self._counter.flops + FLOPS_PER_BYTE * self.made

    def _piece(self, tensor: Tensor) -> Piece:
        """Returns the piece of the tensor's storage."""
        with without_function_modes():
            storage = storage_of(tensor)
        if (piece := self._pieces.get(storage)) is None:
            piece = self._pieces[storage] = Piece()
        return piece

    def _call(self, name: str, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with without_function_modes():
            arguments = {*map(self._piece, tensors_inside((args, kwargs)))}
        kind, chain = (type(module), len(self._open)), self.chains[name]
        call = Call(name, self.calls[name], kind, arguments, self.now, chain=chain)
        self.calls[name] += 1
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

    def __torch_dispatch__(self, op: Any, _: object, args: tuple = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, _, args, kwargs)
        inputs = tensors_in([args, kwargs])
        given = {*map(self._piece, inputs)}
        with without_function_modes():
            for output in filter(private.has_plain_memory, tensors_in([result])):
                if (piece := self._piece(output)).born < 0 and piece not in given:
                    piece.bytes, piece.born = Live().add([output]), self.now
                    self.made += piece.bytes
        self.now += 1
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                # An update inside backward frees a gradient at once, unless more is to be added.
                lasts = id(tensor) not in self.freed or id(tensor) in self.gradients
                self.gradients[id(tensor)] = self.now, tensor.nbytes * lasts
        return result
