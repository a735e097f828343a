"""The costs of per-sample gradients, as the batch grows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparsegrad_lab.labs._shared.calls import Call, Each, Source, call
from sparsegrad_lab.labs._shared.workload import fashion
from sparsegrad_lab.labs.per_sample_cost import recipe

BATCH_SIZES = (4, 16, 64, 128)


@dataclass(frozen=True)
class CostResult:
    model: str
    seconds: tuple[dict[str, float], ...] = ()  # one for each batch size measured so far
    peak_bytes: tuple[dict[str, int], ...] = ()

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "batch", "method", "seconds", "peak_bytes"
        for size, seconds, peaks in zip(BATCH_SIZES, self.seconds, self.peak_bytes, strict=False):
            yield from ((size, method, seconds[method], peaks[method]) for method in seconds)

    def __str__(self) -> str:
        return f"{self.model}: measured at batch sizes {list(BATCH_SIZES[: len(self.seconds)])}"


def job(model: Source) -> Call[recipe.Costs]:
    return call(recipe.measure_costs, model, fashion(BATCH_SIZES[-1]), Each("samples", BATCH_SIZES))


def so_far(name: str, costs: list[recipe.Costs]) -> CostResult:
    return CostResult(name, tuple(c.seconds for c in costs), tuple(c.peak_bytes for c in costs))
