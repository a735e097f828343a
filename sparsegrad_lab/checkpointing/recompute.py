"""`recompute`: replay the results of cheap ops in backward, and store only the others.

A *memory-bound* op, such as GELU, does a few operations for each number, so running it again costs
little. Its result can be kept as a *recipe*: the op and its inputs. An input may be a recipe too.

    in forward    `Tracer`, a dispatch mode, gives each result a `Node` and each cheap one a recipe
    at a save     a saved-tensor hook hands autograd a `Use`, which holds the recipe if there is one
    in backward   the first `Use` that is read replays its recipe, parents first

Only a `Use` keeps a tensor or a recipe alive, so Python frees each value after its last reader.
That is why `retain_graph=True` and a forward pass with no backward need no code of their own. The
`Trace` follows these lifetimes for the user to look at, and has no say in them.

The strategy is that of Burn's autodiff (tracel-ai/burn, pull request 1239), which calls a recipe a
retro forward. Our counts differ from Burn's for two reasons. A view shares the node of its base,
and PyTorch saves the *output* of relu, exp and tanh where Burn asks for the input.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Facts, facts, storage_of, written
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab.checkpointing.replay.snapshot import require_unchanged

STRATEGIES = "balanced", "none"
CLASSES = "compute-bound", "memory-bound"
COMPUTED, RECOMPUTE = "Computed", "Recompute"


@contextmanager
def recompute(
    strategy: str = "balanced", *, overrides: Mapping[Any, str] | None = None
) -> Iterator["Trace"]:
    """Keeps the results of cheap ops as recipes, and yields the `Trace` of what happens to them.

    Run a forward pass inside, and call backward inside or afterwards. The strategy "balanced"
    replays memory-bound ops, and "none" stores everything. `overrides` maps an op's name or a
    node's id to "compute-bound" or "memory-bound".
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
    tracer = Tracer(strategy, overrides)
    try:
        with saved_tensors_hooks(tracer.pack, Use.unpack), tracer:
            yield tracer.trace
    finally:
        tracer.origins.clear()  # this frees the recipes that backward has no use for
    if unused := set(overrides) - {key for n in tracer.trace.nodes for key in (n.id, n.op)}:
        ran = ", ".join(sorted({node.op for node in tracer.trace.nodes}))
        warnings.warn(f"overrides names {unused}, but the ops that ran are {ran}", stacklevel=3)


@dataclass(eq=False, slots=True)
class Node:
    """A node of the graph stands for one result of an op, and for every view of that result."""

    id: int
    op: str  # It is "input" or "parameter" for a tensor that was there before.
    parents: tuple[int, ...]
    bytes: int
    state: str  # A Computed node is stored. A Recompute node is a recipe until it is replayed.
    trace: "Trace" = field(repr=False)
    count: int = field(default=0, repr=False)  # This is `n_required` at the last `catch_up`.

    @property
    def n_required(self) -> int:
        """Returns the number of its readers: backward steps, and the recipes of needed children."""
        self.trace.catch_up()
        return self.count

    @n_required.setter
    def n_required(self, count: int) -> None:
        self.count = count

    def __copy__(self) -> "Node":
        """Returns a node that keeps the state and the count that this one has now."""
        return replace(self, count=self.n_required)


class Event(NamedTuple):
    """The kind is "compute" or "require" in forward, and "replay", "release" or "drop" after it."""

    kind: str
    node: int
    n_required: int  # This is the count after the event.


class Trace:
    """The nodes of a forward pass, and what happens to them in order. It holds no tensors.

    A node is released when autograd deletes what it saved. Python ignores a Ctrl+C that arrives
    in code run by a deletion, so a deletion only joins a queue, and `catch_up` counts it later.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._events: list[Event] = []
        self._saved: dict[weakref.ref[Use], int] = {}  # Each has the id of its node.
        self._deleted: deque[weakref.ref[Use]] = deque()

    @property
    def events(self) -> list[Event]:
        """Returns everything that has happened so far."""
        self.catch_up()
        return self._events

    @property
    def needed(self) -> list[Node]:
        """Returns the nodes that backward still needs. None is left after it has run."""
        return [node for node in self.nodes if node.n_required]

    @property
    def stored_bytes(self) -> int:
        """Returns the bytes of the needed nodes that are Computed, without the parameters."""
        return sum(n.bytes for n in self.needed if n.state == COMPUTED and n.op != "parameter")

    @property
    def replayed(self) -> list[Node]:
        """Returns the nodes that have been replayed so far, in order."""
        return [self.nodes[event.node] for event in self.events if event.kind == "replay"]

    def add(self, op: str, parents: tuple[int, ...], size: int, state: str) -> Node:
        """Returns a new node, which nothing needs yet."""
        self.nodes.append(node := Node(len(self.nodes), op, parents, size, state, self))
        self.events.append(Event("compute", node.id, 0))
        return node

    def note_saved(self, use: "Use") -> None:
        """Counts a backward step as a reader of the node, for as long as `use` lives."""
        self.catch_up()
        self._saved[weakref.ref(use, self._deleted.append)] = use.node.id
        self._count([use.node.id], +1)

    def note_replayed(self, node: Node) -> None:
        """Marks the node as Computed, after which it no longer needs its parents."""
        self.events.append(Event("replay", node.id, node.count))
        node.state = COMPUTED
        self._count([*reversed(node.parents)], -1)

    def catch_up(self) -> None:
        """Releases the nodes of all that autograd has deleted since the last call."""
        while self._deleted:
            self._count([self._saved.pop(self._deleted.popleft())], -1)

    def _count(self, waiting: list[int], change: int) -> None:
        """Changes some counts. A Recompute node needs its parents while it is needed itself."""
        while waiting:
            node = self.nodes[waiting.pop()]
            node.count += change
            kind = "require" if change > 0 else "release" if node.count else "drop"
            self._events.append(Event(kind, node.id, node.count))
            is_first_or_last_reader = node.count == max(change, 0)
            if node.state == RECOMPUTE and is_first_or_last_reader:
                waiting += reversed(node.parents)


class Origin(NamedTuple):
    """What the tracer knows about the values that a storage holds at present."""

    node: Node
    recipe: "Recipe | None"
    readers: list["weakref.ref[Use]"]  # These are inputs of recipes, and hold this very storage.

    def read_by_recipe(self, tensor: Tensor) -> "Use":
        """Returns what a recipe is to hold for this input."""
        if (use := Use(self, tensor)).recipe is None:
            self.readers.append(weakref.ref(use))
        return use


class Use:
    """What a backward step or a recipe holds in place of a tensor.

    That is the tensor's recipe and its place in the recipe's result, or else the tensor itself.
    """

    def __init__(self, origin: Origin, tensor: Tensor) -> None:
        self.node, self.recipe = origin.node, origin.recipe
        if self.recipe and tensor.dtype == self.recipe.dtype and _is_plain(tensor):
            self.view = tensor.shape, tensor.stride(), tensor.storage_offset()
        else:
            self.recipe = None
            self.tensor, self.version = private.alias(tensor), private.version(tensor)

    def unpack(self) -> Tensor:
        """Returns the tensor, after a replay if it needs one."""
        if self.recipe is None:
            return require_unchanged(self.tensor, self.version)
        if self.recipe.result is None:
            with torch.no_grad(), private.without_autocast():
                self.recipe.replay()
        return self.recipe.result.as_strided(*self.view)

    def keep_a_copy(self) -> None:
        """Copies the tensor, which is about to be overwritten."""
        self.tensor = self.unpack().clone()
        self.version = private.version(self.tensor)


class Recipe:
    """A call of an op that can make its result again. After that it holds only the result."""

    def __init__(self, node: Node, call: tuple, parents: list[Use], result: Tensor) -> None:
        op, args, kwargs = call
        self.call = op, _replaced(args, Tensor, iter(parents)), kwargs
        self.node, self.parents = node, parents
        self.dtype, self.shape, self.strides = result.dtype, result.shape, result.stride()
        self.result: Any = None

    def replay(self) -> None:
        """Runs this recipe after those that it waits for. Recursion would fail on a long chain."""
        waiting = [self]
        while waiting:
            parents = waiting[-1].parents
            if missing := [p.recipe for p in parents if p.recipe and p.recipe.result is None]:
                waiting += reversed(missing)
            elif (recipe := waiting.pop()).result is None:
                recipe._run()

    def _run(self) -> None:
        op, args, kwargs = self.call
        result = op(*_replaced(args, Use, map(Use.unpack, self.parents)), **kwargs)
        if result.stride() != self.strides:  # Its views count on the first layout.
            result = result.new_empty_strided(self.shape, self.strides).copy_(result)
        self.result = result
        args.clear()
        self.parents.clear()
        self.node.trace.note_replayed(self.node)


def _replaced(args: Iterable[object], kind: type, values: Iterator[object]) -> list[object]:
    """Returns the arguments, with the next of `values` in place of each one of that kind."""
    new = list(args)
    for i, arg in enumerate(new):
        if isinstance(arg, kind):
            new[i] = next(values)
        elif type(arg) is list:
            new[i] = _replaced(arg, kind, values)
    return new


class Tracer(private.DispatchMode):
    """A dispatch mode that builds the graph of a forward pass, and decides what is replayed."""

    makes_recipes = True  # `fit_budget` wants only the graph, to learn what would be stored.

    def __init__(self, strategy: str, overrides: Mapping[int | str, str]) -> None:
        super().__init__()
        self.strategy, self.overrides = strategy, overrides
        self.trace = Trace()
        self.origins: WeakIdDict[Origin] = WeakIdDict()  # The keys are storages.

    def __torch_dispatch__(
        self, op: Any, types: object, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        is_tracked = torch.is_grad_enabled()  # It is off in backward and in an autograd.Function.
        inputs = private.tensors_in([*args, *kwargs.values()]) if is_tracked else []
        origins = [self.origin(tensor) for tensor in inputs]
        for target in (targets := written(op, args, kwargs)):
            self.forget(target)
        result = op(*args, **kwargs)
        if not is_tracked:
            return result

        about, parents = facts(op), tuple([origin.node.id for origin in origins])
        is_replayed = (
            self._is_cheap(about, inputs)
            and isinstance(result, Tensor)
            and not (about.random or targets or (kwargs and private.tensors_in(kwargs.values())))
            and all(map(_is_plain, inputs))
        )
        for output in private.tensors_in([result]):
            if _is_plain(output) and not self.origins.get(storage := output.untyped_storage()):
                state = RECOMPUTE if is_replayed else COMPUTED
                node, recipe = self.trace.add(about.name, parents, storage.nbytes(), state), None
                if is_replayed and self.makes_recipes:
                    uses = [*map(Origin.read_by_recipe, origins, inputs)]
                    recipe = Recipe(node, (op, args, kwargs), uses, output)
                self.remember(output, Origin(node, recipe, []))
        return result

    def _is_cheap(self, about: Facts, inputs: list[Tensor]) -> bool:
        """Returns whether a recipe is better than storing the result of this op."""
        if self.strategy == "none":
            return False
        if chosen := self.overrides.get(len(self.trace.nodes)) or self.overrides.get(about.name):
            return chosen == "memory-bound"
        # As in Burn: an input that needs no gradient would be kept for the recipe alone.
        return bool(about.cheap) and all(tensor.requires_grad for tensor in inputs)

    def origin(self, tensor: Tensor) -> Origin:
        """Returns the tensor's origin. One that we have not seen before gets a new node."""
        if known := self.origins.get(storage_of(tensor)):
            return known
        kind = "parameter" if isinstance(private.view_base(tensor), nn.Parameter) else "input"
        node = self.trace.add(kind, (), tensor.numel() * tensor.element_size(), COMPUTED)
        self.remember(tensor, origin := Origin(node, None, []))
        return origin

    def remember(self, tensor: Tensor, origin: Origin) -> None:
        """Notes where the values in the tensor's storage come from."""
        self.origins[storage_of(tensor)] = origin

    def forget(self, tensor: Tensor) -> None:
        """Drops the origin of a tensor that is about to be overwritten. Its readers get copies."""
        if old := self.origins.pop(storage_of(tensor)):
            for reader in old.readers:
                if (use := reader()) is not None:
                    use.keep_a_copy()

    def pack(self, tensor: Tensor) -> Use:
        """Returns what autograd is to save in place of the tensor."""
        self.trace.note_saved(use := Use(self.origin(tensor), tensor))
        return use


def _is_plain(tensor: Tensor) -> bool:
    """Returns whether a storage, a shape and strides say all that there is to say about it."""
    return (
        type(tensor) in (Tensor, nn.Parameter, private.FakeTensor)
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
    )
