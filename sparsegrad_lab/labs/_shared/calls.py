"""A call of a function, kept as data. It is what a lab runs, remembers and hands out.

An argument of a `Call` may be another call, whose result takes its place. Since `run` and the
script (see `script`) read the same tree, they cannot disagree. All of the labs' caching is here:
a call is its own key, so a recipe must depend on nothing but its arguments, and change none.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Generic, TypeVar

import torch

from sparsegrad_lab._internal.state import private_rng

Value = TypeVar("Value", covariant=True)


class Cache:
    """Results by their call. Each function has a shelf, which forgets what was used longest ago."""

    def __init__(self) -> None:
        self._shelves: dict[Any, OrderedDict[Call[Any], Any]] = defaultdict(OrderedDict)

    def __contains__(self, call: "Call[Any]") -> bool:
        return call in self._shelves[call.function]

    def __getitem__(self, call: "Call[Value]") -> Value:
        self._shelves[call.function].move_to_end(call)
        return self._shelves[call.function][call]

    def put(self, call: "Call[Any]", value: Any, most: int | None = None) -> None:
        shelf = self._shelves[call.function]
        shelf[call] = value
        while most is not None and len(shelf) > most:
            shelf.popitem(last=False)

    def of(self, call: "Call[Value]") -> list[Value]:
        """The results that there are for the turns of a call."""
        return [self[turn] for turn in call.turns() if turn in self]


_BUILT_IN = Cache()  # shared by all labs, for calls that involve nothing of the user's


@dataclass(eq=False)
class Yours:
    """What the user gave a lab. A script calls it by `name`, and its results die with the lab."""

    name: str
    value: Any
    cache: Cache

    def run(self) -> Any:
        return self.value


@dataclass(frozen=True)
class Each:
    """An argument that takes each of these values in turn. In a script, it is a loop."""

    name: str
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Call(Generic[Value]):
    function: Callable[..., Value]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    name: str = field(default="", compare=False)
    most: int = field(default=0, compare=False)

    def named(self, name: str) -> "Call[Value]":
        """In a script, its result is assigned to this name."""
        return replace(self, name=name)

    def kept(self, most: int = 64) -> "Call[Value]":
        """Its result is remembered, among at most this many of its function's."""
        return replace(self, most=most)

    def having(self, **keywords: Any) -> "Call[Value]":
        return replace(self, keywords=tuple((dict(self.keywords) | keywords).items()))

    def leaves(self, kind: type[Any]) -> list[Any]:
        """The arguments of this kind, at any depth and each once."""
        return list(dict.fromkeys(_leaves((*self.args, *dict(self.keywords).values()), kind)))

    def turns(self) -> Iterator["Call[Value]"]:
        """The call for every combination of its `Each` arguments. The last one changes fastest."""
        loops = self.leaves(Each)
        for values in product(*(loop.values for loop in loops)):
            yield _filled(self, dict(zip(loops, values, strict=True)))

    @property
    def cache(self) -> Cache:
        return next((yours.cache for yours in self.leaves(Yours)), _BUILT_IN)

    def run(self, **shortcuts: Any) -> Value:
        """`shortcuts` are keywords that save time or watch, and must not change the result."""
        if self.most and self in (cache := self.cache):
            return cache[self]
        args = list(map(_value, self.args))
        keywords = {key: _value(value) for key, value in self.keywords if key not in shortcuts}
        with private_rng(0), torch.enable_grad():
            result = self.function(*args, **keywords, **shortcuts)
        if self.most:
            cache.put(self, result, self.most)
        return result


Source = Call[Any] | Yours  # of a model, a batch or a loss


def call(function: Callable[..., Value], /, *args: Any, **keywords: Any) -> Call[Value]:
    return Call(function, args, tuple(keywords.items()))


def _leaves(arguments: tuple[Any, ...], kind: type[Any]) -> Iterator[Any]:
    for value in arguments:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, Call):
            yield from value.leaves(kind)
        elif isinstance(value, Each):
            yield from _leaves(value.values, kind)


def _value(argument: Any) -> Any:
    return argument.run() if isinstance(argument, Call | Yours) else argument


def _filled(argument: Any, values: dict[Each, Any]) -> Any:
    if isinstance(argument, Call):
        args = tuple(_filled(value, values) for value in argument.args)
        keywords = tuple((key, _filled(value, values)) for key, value in argument.keywords)
        return replace(argument, args=args, keywords=keywords)
    return values[argument] if isinstance(argument, Each) else argument
