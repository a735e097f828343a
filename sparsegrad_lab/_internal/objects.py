"""Putting Python objects back as they were at an earlier moment.

All that can change in an object lies in *boxes*: its `__dict__` or its slots, and the lists, dicts,
sets and deques that those lead to. We note which objects each box holds, and copy nothing else. A
module is such an object, and so its mode, hooks, counters and caches need no code of their own.
"""

import copy
import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.torch_private import members

# An object may lead to a whole data set, so the search ends somewhere.
DEPTH, MOST_ITEMS = 5, 1000

_CONTAINERS = OrderedDict, dict, list, set, deque
_TABLES = {OrderedDict, dict, set}  # of which a module has many
_FIXED = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size, nn.Parameter}
_SHARED = type, ModuleType, Enum, logging.Logger
_LOCKS = {type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event}
_CODE = nn.Module, FunctionType, MethodType, partial
_UNSET = object()

Hold = Callable[[Tensor], Any]


class StandIn:
    """Noted in place of a tensor, and exchanged for `tensor` when the objects are put back."""

    tensor: Any = None


class _Rebuilt(NamedTuple):
    """A container that is made anew, and not filled again."""

    kind: Any
    items: list[Any]


class Objects:
    """`hold(tensor)` says what to note for a tensor in a module: itself, or a `StandIn`."""

    def __init__(self, hold: Hold | None = None) -> None:
        self.hold = hold
        self.known: dict[int, tuple[Any, Any]] = {}  # by id: an object, and what is noted for it
        self.filled: list[tuple[Any, list[Any]]] = []
        self.empty: list[Any] = []  # most of a module's boxes, so they are dealt with in bulk
        self.stand_ins = 0  # met so far

    def close(self) -> None:
        """Nothing more is to be noted."""
        self.hold, self.known = None, {}

    def note_module(self, module: nn.Module) -> None:
        """With its children, whose weights it may read without calling them."""
        for each in (module, *members(module).values()):
            if each is not None and id(each) not in self.known:
                self._open(each, DEPTH, None)

    def note_again(self, module: nn.Module) -> None:
        """Go back to the module as it is now, and not as it was when first noted."""
        own = {id(vars(module)), *map(id, vars(module).values())}
        self.filled = [(box, items) for box, items in self.filled if id(box) not in own]
        self.empty = [box for box in self.empty if id(box) not in own]
        self.known = {key: value for key, value in self.known.items() if key not in own}
        self._open(module, DEPTH, None)

    def note_arguments(self, value: Any, hold: Hold) -> Any:
        """Returns what `thaw` turns into `value` again. Lists and dicts come back as copies."""
        if type(value) in (tuple, list, dict):
            items = value if type(value) is tuple else _contents(value)
            return _Rebuilt(type(value), [self.note_arguments(item, hold) for item in items])
        return self.note(value, DEPTH, hold)

    def note(self, value: Any, depth: int = DEPTH, hold: Hold | None = None) -> Any:
        """With no `hold` it is part of a module, and does not lead to other modules or code."""
        if type(value) in _FIXED:
            return value
        if id(value) in self.known:
            return self.known[id(value)][1]
        if isinstance(value, Tensor):
            noted = (hold or self.hold or (lambda same: same))(value)
            self.stand_ins += noted is not value
            return noted
        if isinstance(value, tuple) and len(value) <= MOST_ITEMS:
            items = [self.note(item, depth, hold) for item in value]
            return value if _same(items, value) else _Rebuilt(type(value), items)
        if not depth or isinstance(value, _SHARED):
            return value
        if not isinstance(value, _CODE):
            return self._open(value, depth, hold)
        if hold is not None:
            self.note_callable(value)
        return value

    def note_callable(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            self.note_module(value)
        elif isinstance(value, MethodType):
            self.note_callable(value.__self__)
        elif isinstance(value, partial):
            for each in (value.func, *value.args, *value.keywords.values()):
                self.note_callable(each)
        elif isinstance(value, FunctionType):  # it may call a method of a module, past any hook
            for each in (*_enclosed(value), *(value.__defaults__ or ())):
                if isinstance(each, nn.Module):
                    self.note_module(each)
        elif not isinstance(value, _SHARED) and id(value) not in self.known:
            self._open(value, DEPTH, None, may_copy=False)

    def _open(self, value: Any, depth: int, hold: Hold | None, may_copy: bool = True) -> Any:
        self.known[id(value)], before = (value, value), self.stand_ins
        is_module, boxes = isinstance(value, nn.Module), _boxes(value)
        contents = [*map(_contents, boxes)]
        if not is_module and any(_LOCKS.intersection(map(type, items)) for items in contents):
            return value  # other threads use it, and would lose what they add during a replay
        for items in contents:
            for i, item in enumerate(items):
                if (kind := type(item)) in _FIXED:
                    continue
                if kind in _TABLES and not item:
                    self.empty.append(item)
                else:
                    items[i] = self.note(item, depth - 1, hold)
        # A module's list or dict of results would keep their graph alive, so replays get a copy.
        has_results = self.stand_ins > before or (type(value) is list and not value)
        if has_results and self.hold and may_copy and not (hold or is_module):
            twin = _blank_copy(value)
            self.known[id(value)], value, boxes = (value, twin), twin, _boxes(twin)
        self.filled += zip(boxes, contents, strict=False)
        return value

    def put_back(self) -> None:
        for box in filter(None, self.empty):
            box.clear()
        for box, items in self.filled:
            _fill(box, items)

    def visit(self, stack: ExitStack) -> None:
        """Go back to the noted moment, until `stack` returns to this one."""
        now = Objects()
        now.empty = [box for box in self.empty if not box]
        boxes = chain(filter(None, self.empty), (box for box, _ in self.filled))
        now.filled = [(box, _contents(box)) for box in boxes]
        stack.callback(now.put_back)
        self.put_back()


def thaw(noted: Any) -> Any:
    if isinstance(noted, StandIn):
        return noted.tensor
    if type(noted) is not _Rebuilt:
        return noted
    kind, items = noted.kind, [*map(thaw, noted.items)]
    if kind is dict:
        return dict(_pairs(items))
    # A named tuple's constructor takes fields, and a list's or a C struct's takes one sequence.
    return kind(items) if kind is list or hasattr(kind, "n_fields") else tuple.__new__(kind, items)


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a name that is not bound yet
            yield cell.cell_contents


@lru_cache(256)
def _slots(kind: type) -> list[Any]:
    fields = (f for base in kind.__mro__ if "__slots__" in vars(base) for f in vars(base).values())
    return [field for field in fields if isinstance(field, MemberDescriptorType)]


def _boxes(value: Any) -> list[Any]:
    if type(value) in _CONTAINERS:
        return [value] if len(value) <= MOST_ITEMS else []
    attributes = getattr(value, "__dict__", None)
    is_box = len(value) <= MOST_ITEMS if isinstance(value, _CONTAINERS) else _slots(value.__class__)
    return [attributes] * isinstance(attributes, dict) + [value] * bool(is_box)


def _blank_copy(value: Any) -> Any:
    """Or the object itself, if it cannot safely have one."""
    try:
        twin = value if hasattr(value, "__del__") else copy.copy(value)
    except Exception:
        return value
    for box in _boxes(twin) if twin is not value else ():
        _fill(box, [] if isinstance(box, _CONTAINERS) else [_UNSET] * len(_contents(box)))
    return twin


def _contents(box: Any) -> list[Any]:
    """Of a dict, the keys and then the values."""
    if isinstance(box, dict):
        return [*box.keys(), *box.values()]
    if isinstance(box, _CONTAINERS):
        return [*box]
    return [getattr(box, slot.__name__, _UNSET) for slot in _slots(box.__class__)]


def _pairs(contents: list[Any]) -> Any:
    return zip(contents, contents[len(contents) // 2 :], strict=False)


def _same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _fill(box: Any, noted: list[Any]) -> None:
    """Through the built-in type's methods, since a subclass may forbid a change or react to it."""
    if _same(now := _contents(box), noted):
        return
    items = [*map(thaw, noted)]
    base: Any = next((kind for kind in _CONTAINERS if isinstance(box, kind)), None)
    if base is None:
        for slot, item, present in zip(_slots(box.__class__), items, now, strict=True):
            if item is not present:
                slot.__delete__(box) if item is _UNSET else slot.__set__(box, item)
        return
    base.clear(box)
    if isinstance(box, dict):
        for key, item in _pairs(items):
            base.__setitem__(box, key, item)
    else:
        (base.update if base is set else base.extend)(box, items)
