"""`recompute`: a watcher that gives cheap ops a recipe, and a hook that saves it for backward.

The strategy is that of Burn's autodiff (tracel-ai/burn, pull request 1239). There each op declares
what it needs. Here a watcher notes where every tensor comes from, and a saved-tensor hook swaps a
tensor for its recipe. Two departures: a view shares its base's node, and PyTorch saves the
*output* of relu, exp and tanh where Burn asks for the input, so the counts differ from Burn's.

The trace that `recompute` yields: the graph's nodes, and what happened to them in order.

It holds no tensors, so keeping it keeps nothing alive.

Values that backward needs, each either stored or kept as a *retro forward*.

A retro forward is an op, its constants and its parents. Every holder of a value (a backward step,
or a needed child's retro forward) counts once in its n_required. The walks use a stack, since
recursion would overflow on a long chain, and stop at whatever is already there, so a stack of
diamonds costs no more than a chain.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.ops import facts, storage_of, written
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import (
    DispatchMode,
    alias,
    tensors_in,
    version,
    view_base,
    without_autocast,
)
from sparsegrad_lab.checkpointing.replay.snapshot import unchanged

COMPUTED, RECOMPUTE = "Computed", "Recompute"


@dataclass(eq=False, slots=True)
class Node:
    """One block of memory: an op's result, and every view of it."""

    id: int
    op: str  # "input" or "parameter" for a tensor that was there before
    parents: tuple[int, ...]
    bytes: int
    state: str  # Computed: stored. Recompute: kept as its op and parents, until it is replayed
    count: int = field(default=0, repr=False)
    # What its retro forward reads, until it is replayed.
    reads: list["Hold"] = field(default_factory=list, repr=False)
    trace: Any = field(default=None, repr=False)

    @property
    def n_required(self) -> int:
        """Requests from backward, plus an edge from each needed Recompute child."""
        self.trace.settle()
        return self.count

    @n_required.setter
    def n_required(self, count: int) -> None:
        self.count = count

    def __copy__(self) -> "Node":
        """As it is now."""
        return replace(self, count=self.n_required)


Hold = tuple[Node, bool]  # a node, and whether its holder goes by the retro forward


class Event(NamedTuple):
    """Kinds: "compute" and "require" in forward; "replay", "release" and "drop" in backward."""

    kind: str
    node: int
    n_required: int  # afterwards


class Trace:
    """A request is released when autograd deletes it. That only joins a queue, which is worked off
    at the next look: Python would swallow an interrupt that landed in code run by a deletion.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._events: list[Event] = []
        self._requests: dict[weakref.ref[Any], Hold] = {}
        self._deleted: deque[weakref.ref[Any]] = deque()

    @property
    def events(self) -> list[Event]:
        self.settle()
        return self._events

    @property
    def needed(self) -> list[Node]:
        """The nodes that backward still needs, in either state. Empty once it has run."""
        return [node for node in self.nodes if node.n_required]

    @property
    def stored_bytes(self) -> int:
        """Of the needed nodes that are Computed, parameters apart."""
        return sum(n.bytes for n in self.needed if n.state == COMPUTED and n.op != "parameter")

    @property
    def replayed(self) -> list[Node]:
        return [self.nodes[event.node] for event in self.events if event.kind == "replay"]

    def add(self, op: str, parents: tuple[int, ...], size: int, reads: list[Hold] | None) -> Node:
        state = COMPUTED if reads is None else RECOMPUTE
        node = Node(len(self.nodes), op, parents, size, state, reads=reads or [], trace=self)
        self.nodes.append(node)
        self.events.append(Event("compute", node.id, 0))
        return node

    def require(self, request: object, hold: Hold) -> None:
        self.settle()
        self._requests[weakref.ref(request, self._deleted.append)] = hold
        self._count([hold], +1)

    def replay(self, node: Node) -> None:
        self.events.append(Event("replay", node.id, node.count))
        node.state, parents, node.reads = COMPUTED, node.reads, []
        self._count(parents[::-1], -1)

    def settle(self) -> None:
        while self._deleted:
            self._count([self._requests.pop(self._deleted.popleft())], -1)

    def _count(self, holds: list[Hold], change: int) -> None:
        """A Recompute node needs its parents for as long as it is needed itself."""
        while holds:
            node, by_retro = holds.pop()
            node.count += change
            kind = "require" if change > 0 else "release" if node.count else "drop"
            self._events.append(Event(kind, node.id, node.count))
            if by_retro and node.count == max(change, 0):
                holds += reversed(node.reads)


class Retro:
    """A Recompute node. After its one replay it holds the result, and lets its parents go."""

    def __init__(self, op: Any, args: Any, kwargs: Any, parents: list["Use"], like: Tensor) -> None:
        self.call: Any = op, _replaced(args, Tensor, iter(parents)), kwargs
        self.parents = parents
        self.layout = like.shape, like.stride()
        self.result: Any = None

    def replay(self) -> None:
        op, args, kwargs = self.call
        result = op(*_replaced(args, Use, map(Use.fetch, self.parents)), **kwargs)
        if result.stride() != self.layout[1]:  # views of it count on the original layout
            result = result.new_empty_strided(*self.layout).copy_(result)
        self.result, self.call, self.parents = result, None, []


class Use:
    """One holder's view of a node: the tensor itself if Computed, else where to find it."""

    def __init__(self, node: Node, retro: Retro | None, tensor: Tensor) -> None:
        self.node, self.retro = node, retro
        self.count = node, retro is not None  # what the trace knows of it
        if retro is None:
            self.tensor, self.version = alias(tensor), version(tensor)
        else:
            self.view = tensor.shape, tensor.stride(), tensor.storage_offset()

    def fetch(self) -> Tensor:
        if self.retro is not None:
            return self.retro.result.as_strided(*self.view)
        return unchanged(self.tensor, self.version)

    def keep_a_copy(self) -> None:
        """The tensor is about to be overwritten."""
        self.tensor = self.fetch().clone()
        self.version = version(self.tensor)


def _replaced(args: Any, kind: type, values: Iterator[Any]) -> list[Any]:
    """The arguments, with the next of `values` in place of each one of that kind."""
    return [
        next(values)
        if isinstance(a, kind)
        else _replaced(a, kind, values)
        if type(a) is list
        else a
        for a in args
    ]


class Request:
    """What autograd saves in place of a tensor.

    Autograd deletes it after the backward step, or with the graph. That is the release, so
    `retain_graph=True` and a forward pass with no backward need no code of their own.
    """

    def __init__(self, use: Use, trace: Trace) -> None:
        self.use, self.trace = use, trace
        trace.require(self, use.count)

    def retrieve(self) -> Tensor:
        """Replay whatever is missing, parents first."""
        if self.use.retro is None or self.use.retro.result is not None:
            return self.use.fetch()
        waiting = [self.use]
        with torch.no_grad(), without_autocast():
            while waiting:
                node, retro = waiting[-1].node, waiting[-1].retro
                if retro is None or retro.result is not None:
                    waiting.pop()
                elif missing := [p for p in retro.parents if p.retro and p.retro.result is None]:
                    waiting += reversed(missing)
                else:
                    retro.replay()
                    self.trace.replay(node)
            return self.use.fetch()


STRATEGIES = ("balanced", "none")
CLASSES = ("compute-bound", "memory-bound")


@contextmanager
def recompute(
    strategy: str = "balanced", *, overrides: Mapping[Any, str] | None = None
) -> Iterator[Trace]:
    """Run a forward pass inside; call backward inside or after. Yields the `Trace`.

    strategy: "balanced" replays memory-bound ops, and "none" stores everything.
    overrides: {an op's name or a node's id: "compute-bound" or "memory-bound"}.
    """
    checks.one_of("strategy", strategy, STRATEGIES)
    overrides = dict(overrides or {})
    for key, value in overrides.items():
        checks.one_of(f"overrides[{key!r}]", value, CLASSES)
        if not (isinstance(key, int) or (isinstance(key, str) and hasattr(torch.ops.aten, key))):
            raise ValueError(
                f"a key of overrides must be a node's id or an op's name in the trace, such as "
                f"'gelu' or 'addmm', got {key!r}"
            )
    tracer = _Tracer(strategy == "balanced", overrides)
    with ExitStack() as stack:
        stack.callback(tracer.origins.clear)  # parents that nobody came to need are released here
        stack.enter_context(saved_tensors_hooks(tracer.pack, Request.retrieve))
        stack.enter_context(tracer)
        yield tracer.trace
    if unused := set(overrides) - {key for n in tracer.trace.nodes for key in (n.id, n.op)}:
        ran = ", ".join(sorted({node.op for node in tracer.trace.nodes}))
        warnings.warn(f"overrides names {unused}, but the ops that ran are {ran}", stacklevel=3)


class _Origin(NamedTuple):
    node: Node
    retro: Retro | None
    dtype: torch.dtype
    pins: list[weakref.ref[Use]]  # retro forwards that read this storage


class _Tracer(DispatchMode):
    def __init__(self, balanced: bool, overrides: dict[Any, str]) -> None:
        super().__init__()
        self.balanced, self.overrides = balanced, overrides
        self.trace = Trace()
        self.origins: WeakIdDict[_Origin] = WeakIdDict()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        about = facts(op)
        tracked = torch.is_grad_enabled()  # off in backward, and inside an autograd.Function
        inputs = tensors_in([*args, *kwargs.values()]) if tracked else []
        origins = [self.origin(tensor) for tensor in inputs]
        targets = written(op, args, kwargs)
        for target in targets:
            self.forget(target)
        result = op(*args, **kwargs)
        if not tracked:
            return result

        chosen = self.overrides.get(len(self.trace.nodes)) or self.overrides.get(about.name)
        replayable = (
            self.balanced
            and (chosen == "memory-bound" if chosen else about.cheap)
            and can_replay(op, kwargs, inputs, targets, result, insist=bool(chosen))
        )
        parents = tuple([origin.node.id for origin in origins])
        for output in tensors_in([result]):
            if _is_plain(output) and not self.origins.get(storage := output.untyped_storage()):
                retro = None
                if replayable:
                    retro = Retro(op, args, kwargs, list(map(_pin, inputs, origins)), output)
                self.origins[storage] = self.add(
                    about.name, parents, storage.nbytes(), output, retro
                )
        return result

    def forget(self, tensor: Tensor) -> None:
        """It is about to be overwritten, so neither its old value nor its recipe describes it."""
        if _is_plain(tensor) and (old := self.origins.pop(tensor.untyped_storage())):
            for pin in old.pins:
                if (use := pin()) is not None:
                    use.keep_a_copy()

    def add(
        self, op: str, parents: tuple[int, ...], size: int, like: Tensor, retro: Retro | None
    ) -> _Origin:
        reads = [use.count for use in retro.parents] if retro else None
        return _Origin(self.trace.add(op, parents, size, reads), retro, like.dtype, [])

    def origin(self, tensor: Tensor) -> _Origin:
        storage = storage_of(tensor)
        if storage is not tensor and (known := self.origins.get(storage)):
            return known
        kind = "parameter" if isinstance(view_base(tensor), nn.Parameter) else "input"
        origin = self.add(kind, (), tensor.numel() * tensor.element_size(), tensor, None)
        if storage is not tensor:
            self.origins[storage] = origin
        return origin

    def pack(self, tensor: Tensor) -> Request:
        origin = self.origin(tensor)
        rebuildable = origin.retro and tensor.dtype == origin.dtype and _is_plain(tensor)
        return Request(Use(origin.node, origin.retro if rebuildable else None, tensor), self.trace)


def can_replay(
    op: Any, kwargs: Any, inputs: list[Tensor], targets: Any, result: Any, insist: bool = False
) -> bool:
    return (
        not (facts(op).random or targets or (kwargs and tensors_in([*kwargs.values()])))
        and isinstance(result, Tensor)
        # As in Burn: replaying on an untracked operand would pin a value nobody else needs.
        and all(_is_plain(tensor) and (insist or tensor.requires_grad) for tensor in inputs)
    )


def _pin(tensor: Tensor, origin: _Origin) -> Use:
    use = Use(origin.node, origin.retro if tensor.dtype == origin.dtype else None, tensor)
    if use.retro is None:
        origin.pins.append(weakref.ref(use))
    return use


def _is_plain(tensor: Any) -> bool:
    """A storage, a shape and strides say all there is to say about it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
    )
