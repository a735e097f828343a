"""Argument checks. Each error names the argument, its value and what would do."""

import operator
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn


def fraction(name: str, value: Any, *, allow_zero: bool = True) -> float:
    """Returns the value as a float, and raises unless it lies between 0 and 1."""
    wanted = "a number from 0 to 1" if allow_zero else "a number above 0 and at most 1"
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    number = float(value)
    if not 0 <= number <= 1 or (number == 0 and not allow_zero):  # NaN fails the first test
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return number


def integer(name: str, value: Any, minimum: int) -> int:
    """Returns the value as an int, and raises unless it is one of at least `minimum`."""
    wanted = f"{name} must be an integer of at least {minimum}, got {value!r}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(wanted)
    if value < minimum:
        raise ValueError(wanted)
    return operator.index(value)


def at_most(what: str, count: int, limit: int, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{what} may be at most {limit:,}, got {count:,}; {remedy}")


def one_of(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def optional_function(name: str, value: object) -> None:
    if not (value is None or callable(value)):
        raise TypeError(f"{name} must be a function or None, got {value!r:.80}")


def loss(value: object) -> Tensor:
    """Returns what a `loss_fn` returned, and raises unless that is one number in a tensor."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.80}"
        raise ValueError(f"loss_fn must return one number, as a tensor, got {got}")
    return value


def module(name: str, value: object, kind: type[nn.Module] = nn.Module) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an nn.{kind.__name__}, got a {type(value).__name__}")
