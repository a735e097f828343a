"""A call of a function, kept as data. It is what a lab runs, remembers and hands out.

An argument of a `Call` may be another call, whose result takes its place. Since `run` and the
script (see `script`) read the same tree, they cannot disagree. All of the labs' caching is here:
a call is its own key, so a recipe must depend on nothing but its arguments, and change none.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Generic, TypeVar

import torch

from sparsegrad_lab._internal.state import private_rng

Value = TypeVar("Value", covariant=True)
Kind = TypeVar("Kind")


class Cache:
    """Results by their call. Each function has a table of its own, in the order of their use."""

    def __init__(self) -> None:
        self._tables: dict[object, OrderedDict[Call[object], Any]] = defaultdict(OrderedDict)

    def __contains__(self, call: "Call[object]") -> bool:
        return call in self._tables[call.function]

    def __getitem__(self, call: "Call[Value]") -> Value:
        self._tables[call.function].move_to_end(call)
        return self._tables[call.function][call]

    def get(self, call: "Call[object]") -> Any:
        """Returns what was stored for this call, or None."""
        return self._tables[call.function].get(call)

    def put(self, call: "Call[object]", value: object) -> None:
        """Stores a result. Beyond `call.most` results, the one used longest ago is forgotten."""
        table = self._tables[call.function]
        table[call] = value
        while call.most and len(table) > call.most:
            table.popitem(last=False)

    def of(self, call: "Call[Value]") -> list[Value]:
        """Returns the results that there are for the turns of a call."""
        return [self[turn] for turn in call.turns() if turn in self]


_BUILT_IN = Cache()  # shared by all labs, for calls that involve nothing of the user's


@dataclass(eq=False)
class Yours(Generic[Value]):
    """Something that the user gave a lab. A script refers to it by `name`.

    Results that depend on it go into `cache`, which belongs to that lab alone.
    """

    name: str
    value: Value
    cache: Cache

    def run(self) -> Value:
        return self.value


@dataclass(frozen=True)
class Each:
    """An argument that takes each of these values in turn. In a script, it is a loop."""

    name: str
    values: tuple[object, ...]


@dataclass(frozen=True)
class Call(Generic[Value]):
    """A function with its arguments. Make one with `call`."""

    function: Callable[..., Value]
    args: tuple[object, ...]
    keywords: tuple[tuple[str, object], ...]
    name: str = field(default="", compare=False)  # see `named`
    most: int = field(default=0, compare=False)  # see `kept`

    def named(self, name: str) -> "Call[Value]":
        """Returns the same call, whose result a script assigns to this name."""
        return replace(self, name=name)

    def kept(self, most: int = 64) -> "Call[Value]":
        """Returns the same call, whose result is remembered among `most` of its function's."""
        return replace(self, most=most)

    def having(self, **keywords: object) -> "Call[Value]":
        """Returns the call with these keywords added or replaced."""
        return replace(self, keywords=tuple((dict(self.keywords) | keywords).items()))

    def leaves(self, kind: type[Kind]) -> list[Kind]:
        """Returns the arguments of this kind, at any depth and each once."""
        return list(dict.fromkeys(_leaves((*self.args, *dict(self.keywords).values()), kind)))

    def turns(self) -> Iterator["Call[Value]"]:
        """Yields the call for every combination of its `Each` arguments, the last one fastest."""
        loops = self.leaves(Each)
        for values in product(*(loop.values for loop in loops)):
            yield _filled(self, dict(zip(loops, values, strict=True)))

    @property
    def cache(self) -> Cache:
        return next((yours.cache for yours in self.leaves(Yours)), _BUILT_IN)

    def run(self, **shortcuts: object) -> Value:
        """Returns the function's result.

        `shortcuts` are keywords that only save time or report progress. They must not change the
        result, since neither the cache nor the script knows of them.
        """
        if self.most and self in (cache := self.cache):
            return cache[self]
        args = list(map(value_of, self.args))
        keywords = {key: value_of(value) for key, value in self.keywords if key not in shortcuts}
        with private_rng(0), torch.enable_grad():
            result = self.function(*args, **keywords, **shortcuts)
        if self.most:
            cache.put(self, result)
        return result


Source = Call[Value] | Yours[Value]  # where a model, a batch or a data set comes from


def call(function: Callable[..., Value], /, *args: object, **keywords: object) -> Call[Value]:
    """Returns the call `function(*args, **keywords)`, without running it."""
    return Call(function, args, tuple(keywords.items()))


def value_of(argument: object) -> object:
    """Returns what a function receives for this argument of its call."""
    return argument.run() if isinstance(argument, Call | Yours) else argument


def _leaves(arguments: Iterable[object], kind: type[Kind]) -> Iterator[Kind]:
    for value in arguments:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, Call):
            yield from value.leaves(kind)
        elif isinstance(value, Each):
            yield from _leaves(value.values, kind)


def _filled(argument: object, values: dict[Each, object]) -> Any:
    """Returns the argument with every `Each` in it replaced by its entry in `values`."""
    if isinstance(argument, Call):
        args = tuple(_filled(value, values) for value in argument.args)
        keywords = tuple((key, _filled(value, values)) for key, value in argument.keywords)
        return replace(argument, args=args, keywords=keywords)
    return values[argument] if isinstance(argument, Each) else argument
