"""Wall-clock time, with nothing traced."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")


def seconds(work: Callable[[], object]) -> float:
    """The time of one call, including any GPU work that it queues."""
    start = _now()
    work()
    return _now() - start


def side_by_side(
    works: Mapping[Key, Callable[[], object]],
    rounds: int,
    typical: Callable[[Any], float] = statistics.median,
) -> dict[Key, float]:
    """Typical seconds of each, after a warm-up. They take turns, so drift hits all alike."""
    times = [[seconds(work) for work in works.values()] for _ in range(rounds + 1)]
    return dict(zip(works, map(typical, zip(*times[1:], strict=True)), strict=True))


def _now() -> float:
    for gpu in (torch.cuda, torch.xpu):
        if gpu.is_initialized():
            gpu.synchronize()
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()
