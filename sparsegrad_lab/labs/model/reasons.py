"""Why a technique did not pay, from measurements of the model at hand."""

from collections import Counter
from collections.abc import Callable, Collection

import torch

from sparsegrad_lab._internal.torch_private import Op
from sparsegrad_lab.labs.model.recipe import optimizer_bytes
from sparsegrad_lab.meters.ledger import Ledger
from sparsegrad_lab.meters.memory import Memory
from sparsegrad_lab.meters.tracing import trace

WORTH_IT = 0.9  # of the plain step's memory or time
FATES = {"activations": "is still stored", "recomputed": "is replayed at once"}


def for_memory(report: Memory) -> str:
    """Returns the reason why memory was not saved: what the technique's peak is made of."""
    kinds, ops = Counter[str](), Counter[tuple[str, str]]()
    for tensor in report.live():
        if tensor.op:  # the others were there before the step
            kinds[tensor.kind] += tensor.bytes
            ops[tensor.kind, tensor.op] += tensor.bytes
    state = optimizer_bytes(report)
    kinds["gradients"] += state  # neither depends on the batch
    kind, size = kinds.most_common(1)[0]
    share = size / kinds.total()
    if kind == "gradients":
        what = "gradients and the optimizer's state" if state else "gradients"
        return f"{what} are {'most' if share > 0.5 else f'{share:.0%}'} of the peak"
    what = FATES.get(kind, "is scratch")
    makers = [op for (each, op), part in ops.most_common() if each == kind and part >= size / 5]
    return f"{share:.0%} of the peak {what}" + f", from {' and '.join(makers[:2])}" * bool(makers)


class _Clock(Ledger):
    """Adds up the time of each layer's ops, by phase."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.times = Counter[tuple[str, bool]]()

    def run(self, op: Op, parents: tuple[Op, ...]) -> None:
        super().run(op, parents)
        if not parents:
            layer = self.layer_of_node.get(op.sequence, "") if op.is_backward else self.place.layer
            self.times[layer, op.is_backward] += op.end - op.start


def for_time(
    plain_step: Callable[[], object], layers: Collection[str], forward_too: bool, time: float
) -> str:
    """Returns the reason why time was not saved: what share of the step the layers take.

    `time` is the changed step's, as a multiple of the plain one's. They differ only in the layers.
    """
    clock = _Clock()
    clock.read(trace(plain_step)[0])
    times = clock.times
    theirs = sum(times[layer, True] + forward_too * times[layer, False] for layer in layers)
    share, work = theirs / times.total(), "those layers" if forward_too else "their backward passes"
    if not theirs:
        return "backward never reaches those layers"
    if share <= 1 - WORTH_IT:
        return f"{work} are only {share:.0%} of the plain step's time"
    if time < 1:
        return f"{work} get faster, but the whole step by only {1 - time:.0%}"
    return (
        f"{work} took {share:.0%} of the step, and now take {1 + (time - 1) / share:.1f}× as long"
    )
