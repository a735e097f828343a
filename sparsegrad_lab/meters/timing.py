"""Measuring wall-clock time, with nothing traced."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Key = TypeVar("Key")


def seconds(work: Callable[[], object]) -> float:
    """Returns the time of one call, including any GPU work that it queues."""
    start = _now()
    work()
    return _now() - start


def side_by_side(
    works: Mapping[Key, Callable[[], object]],
    rounds: int,
    typical: Callable[[Sequence[float]], float] = statistics.median,
) -> dict[Key, float]:
    """Returns the typical seconds of each function over `rounds` calls, after one to warm up.

    The functions take turns, so a machine that slows down or speeds up affects them all alike.
    """
    _, *timed = [{key: seconds(work) for key, work in works.items()} for _ in range(1 + rounds)]
    return {key: typical([times[key] for times in timed]) for key in works}


def _now() -> float:
    """Returns the time, once every GPU has finished its work."""
    for gpu in (torch.cuda, torch.xpu):
        if gpu.is_initialized():
            gpu.synchronize()
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()
