"""Putting Python objects back as they were at an earlier moment.

Everything that can change in an object lies in *containers*: its `__dict__` or its slots, and the
lists, dicts, sets and deques that those lead to. A snapshot records which objects each container
holds, and copies nothing else. To restore it is to fill the same containers again. A module is
such an object, so its mode, hooks, counters and caches need no code of their own.

The values of tensors are not recorded here. Instead the caller may give a function that exchanges
each tensor for a `StandIn`, and decide later which tensor is to take its place.
"""

import copy
import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.torch_private import members

# An object may lead to a whole data set, so the search has to end somewhere.
MAX_DEPTH, MAX_ITEMS = 5, 1000

_BUILT_IN = OrderedDict, dict, list, set, deque
_HOOK_TABLES = {OrderedDict, dict, set}  # a module has a dozen of these, and most are empty
_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size, nn.Parameter}
_GLOBALS = type, ModuleType, Enum, logging.Logger
_LOCKS = {type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event}
_CALLABLES = nn.Module, FunctionType, MethodType, partial
_UNSET = object()  # the content of a slot that has no value

Container = Any  # one of the built-in containers, or an object with slots
OnTensor = Callable[[Tensor], object]  # returns what to record: the tensor, or a `StandIn`


class StandIn:
    """Is recorded in place of a tensor, and exchanged for `self.tensor` on restoring."""

    tensor: Tensor | None = None


class _ToRebuild(NamedTuple):
    """Stands for a tuple, list or dict that is built anew, rather than filled again."""

    kind: Any
    items: list[object]


class ObjectSnapshot:
    """Records objects, and restores them. `on_tensor` is asked about each tensor in a module."""

    def __init__(self, on_tensor: OnTensor | None = None) -> None:
        self.on_tensor = on_tensor
        # By id: an object, which is kept so that its id stays taken, and what is recorded for it.
        self.visited: dict[int, tuple[object, object]] = {}
        self.filled: list[tuple[Container, list[object]]] = []
        self.empty: list[Container] = []  # these are so many that they are dealt with in bulk
        self.stand_ins = 0

    def finish(self) -> None:
        """Lets go of what was only needed for recording."""
        self.on_tensor, self.visited = None, {}

    def record_module(self, module: nn.Module) -> None:
        """Records a module and its children, whose weights it may read without calling them."""
        for each in (module, *members(module).values()):
            if each is not None and id(each) not in self.visited:
                self._record_containers(each)

    def record_again(self, module: nn.Module) -> None:
        """Records the module as it is now, in place of how it was when it was first recorded."""
        own = {id(vars(module)), *map(id, vars(module).values())}
        self.filled = [entry for entry in self.filled if id(entry[0]) not in own]
        self.empty = [container for container in self.empty if id(container) not in own]
        self.visited = {key: entry for key, entry in self.visited.items() if key not in own}
        self._record_containers(module)

    def record_arguments(self, value: Any, on_tensor: OnTensor) -> object:
        """Returns what `rebuild` turns into `value` again. Lists and dicts come back as copies."""
        if type(value) in (tuple, list, dict):
            items = value if type(value) is tuple else _contents(value)
            return _ToRebuild(type(value), [self.record_arguments(x, on_tensor) for x in items])
        return self._record(value, MAX_DEPTH, on_tensor)

    def record_callable(self, value: object) -> None:
        """Records the modules and objects that calling `value` may change."""
        if isinstance(value, nn.Module):
            self.record_module(value)
        elif isinstance(value, MethodType):
            self.record_callable(value.__self__)
        elif isinstance(value, partial):
            for each in (value.func, *value.args, *value.keywords.values()):
                self.record_callable(each)
        elif isinstance(value, FunctionType):  # it may call a module's method, which runs no hook
            for each in (*_closure(value), *(value.__defaults__ or ())):
                if isinstance(each, nn.Module):
                    self.record_module(each)
        elif not isinstance(value, _GLOBALS) and id(value) not in self.visited:
            self._record_containers(value, may_copy=False)

    def _record(self, value: object, depth: int, on_argument: OnTensor | None) -> object:
        """Returns what to record for `value`.

        `on_argument` is given if it is part of an argument. Otherwise it is part of a module, and
        the search does not go on to other modules or functions.
        """
        if type(value) in _ATOMS:
            return value
        if id(value) in self.visited:
            return self.visited[id(value)][1]
        if isinstance(value, Tensor):
            on_tensor = on_argument or self.on_tensor
            recorded = on_tensor(value) if on_tensor else value
            self.stand_ins += recorded is not value
            return recorded
        if isinstance(value, tuple) and len(value) <= MAX_ITEMS:
            items = [self._record(item, depth, on_argument) for item in value]
            return value if _same_objects(items, value) else _ToRebuild(type(value), items)
        if not depth or isinstance(value, _GLOBALS):
            return value
        if not isinstance(value, _CALLABLES):
            return self._record_containers(value, depth, on_argument)
        if on_argument is not None:
            self.record_callable(value)
        return value

    def _record_containers(
        self,
        value: object,
        depth: int = MAX_DEPTH,
        on_argument: OnTensor | None = None,
        may_copy: bool = True,
    ) -> object:
        """Records what an object holds. Returns the object, or a copy that is to stand for it."""
        self.visited[id(value)], stand_ins_before = (value, value), self.stand_ins
        is_module, containers = isinstance(value, nn.Module), _containers(value)
        contents = [*map(_contents, containers)]
        if not is_module and any(_LOCKS.intersection(map(type, items)) for items in contents):
            return value  # other threads use it, and would lose what they add during a replay
        for items in contents:
            for i, item in enumerate(items):
                if (kind := type(item)) in _ATOMS:
                    continue
                if kind in _HOOK_TABLES and not item:
                    self.empty.append(item)
                else:
                    items[i] = self._record(item, depth - 1, on_argument)
        # A module may collect results in a list or a dict. To hold that one would keep the results'
        # graph alive, so a copy stands for it.
        may_hold_results = self.stand_ins > stand_ins_before or (type(value) is list and not value)
        is_inside_a_module = on_argument is None and not is_module
        if may_hold_results and may_copy and is_inside_a_module and self.on_tensor is not None:
            twin = _emptied_copy(value)
            self.visited[id(value)] = value, twin
            value, containers = twin, _containers(twin)
        self.filled += zip(containers, contents, strict=False)
        return value

    def restore(self) -> None:
        """Puts every recorded object back as it was."""
        for container in filter(None, self.empty):
            container.clear()
        for container, items in self.filled:
            _fill(container, items)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the objects are as they were recorded. Afterwards they are as they are now."""
        present = ObjectSnapshot()
        present.empty = [container for container in self.empty if not container]
        containers = chain(filter(None, self.empty), (container for container, _ in self.filled))
        present.filled = [(container, _contents(container)) for container in containers]
        try:
            self.restore()
            yield
        finally:
            present.restore()


def tensors_inside(value: object) -> list[Tensor]:
    """Returns the tensors in containers and objects of any kind, without the parameters."""
    found: list[Tensor] = []
    ObjectSnapshot().record_arguments(value, found.append)
    return found


def rebuild(recorded: object) -> Any:
    """Returns the value that was recorded, with a tensor for each `StandIn`."""
    if isinstance(recorded, StandIn):
        return recorded.tensor
    if type(recorded) is not _ToRebuild:
        return recorded
    kind, items = recorded.kind, [*map(rebuild, recorded.items)]
    if kind is dict:
        return dict(_pairs(items))
    # A named tuple's constructor takes fields, and a list's or a C struct's takes one sequence.
    return kind(items) if kind is list or hasattr(kind, "n_fields") else tuple.__new__(kind, items)


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


@lru_cache(256)
def _slots(kind: type) -> list[MemberDescriptorType]:
    fields = (f for base in kind.__mro__ if "__slots__" in vars(base) for f in vars(base).values())
    return [field for field in fields if isinstance(field, MemberDescriptorType)]


def _containers(value: Any) -> list[Container]:
    """Returns the object's `__dict__` if it has one, and the object itself if it holds items."""
    attributes = getattr(value, "__dict__", None)
    found: list[Container] = [attributes] if isinstance(attributes, dict) else []
    is_built_in = isinstance(value, _BUILT_IN)
    holds_items = len(value) <= MAX_ITEMS if is_built_in else bool(_slots(value.__class__))
    return [*found, value] if holds_items else found


def _emptied_copy(value: object) -> object:
    """Returns a copy that holds nothing, or the object itself if it cannot safely be copied."""
    try:
        twin = value if hasattr(value, "__del__") else copy.copy(value)
    except Exception:
        return value
    for container in _containers(twin) if twin is not value else ():
        slots = [] if isinstance(container, _BUILT_IN) else _slots(container.__class__)
        _fill(container, [_UNSET] * len(slots))
    return twin


def _contents(container: Container) -> list[object]:
    """Returns what a container holds. For a dict, that is the keys and then the values."""
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    if isinstance(container, _BUILT_IN):
        return [*container]
    return [getattr(container, slot.__name__, _UNSET) for slot in _slots(container.__class__)]


def _pairs(contents: list[object]) -> Iterator[tuple[object, object]]:
    return zip(contents, contents[len(contents) // 2 :], strict=False)


def _same_objects(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _fill(container: Container, recorded: list[object]) -> None:
    """Gives a container its recorded contents.

    This calls the built-in type's methods, since a subclass may forbid a change or react to it.
    """
    if _same_objects(present := _contents(container), recorded):
        return
    items = [*map(rebuild, recorded)]
    base: Any = next((kind for kind in _BUILT_IN if isinstance(container, kind)), None)
    if base is None:
        for slot, item, now in zip(_slots(container.__class__), items, present, strict=True):
            if item is not now:
                slot.__delete__(container) if item is _UNSET else slot.__set__(container, item)
        return
    base.clear(container)
    if isinstance(container, dict):
        for key, item in _pairs(items):
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)
