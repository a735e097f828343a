"""The costs of per-sample gradients, as the batch grows."""

from sparsegrad_lab.labs._shared.calls import Cache, Each, call
from sparsegrad_lab.labs._shared.results import SlowResult, Table
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, fashion
from sparsegrad_lab.labs.per_sample_cost.recipe import measure_costs

BATCH_SIZES = (4, 16, 64, 128)


class CostResult(SlowResult):
    """Each method's `seconds` and `peak_bytes`, for the batch sizes that were measured so far."""

    def __init__(self, model: str, found: Cache) -> None:
        network, batch = CLASSIFIERS[model].named("model").kept(8), fashion(BATCH_SIZES[-1])
        self.job = job = call(measure_costs, network, batch, Each("samples", BATCH_SIZES))
        self.model, self.calls = model, [job]
        self.seconds = tuple(costs.seconds for costs in found.of(job))
        self.peak_bytes = tuple(costs.peak_bytes for costs in found.of(job))

    def table(self) -> Table:
        yield "batch", "method", "seconds", "peak_bytes"
        for size, seconds, peaks in zip(BATCH_SIZES, self.seconds, self.peak_bytes, strict=False):
            yield from ((size, method, seconds[method], peaks[method]) for method in seconds)

    def __str__(self) -> str:
        return f"{self.model}: measured at batch sizes {list(BATCH_SIZES[: len(self.seconds)])}"
