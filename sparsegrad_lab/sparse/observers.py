"""Looking inside sparse backward passes.

Observers are kept here and not on the layers, so a layer holds no tensors of its own and can
be copied or pickled while it is being watched.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.sparse.picks import Selection
from sparsegrad_lab.sparse.selection import Rule

# Of the gradient, what was kept, the path, and the multiply-adds that one entry costs.
Observer = Callable[[Tensor, Selection, str, int], None]
_observers: dict[Rule, list[Observer]] = {}


def notify(rule: Rule, g: Tensor, kept: Selection, path: str, cost: int) -> None:
    for observer in _observers.get(rule, ()):
        observer(g, kept, path, cost)


@contextmanager
def _observe(model: nn.Module, observer: Callable[..., None]) -> Iterator[list[str]]:
    """Call an `Observer`, with a name first, in each backward pass. Yields the layers' names."""
    checks.module("model", model)
    layers: dict[str, Rule] = {n: m for n, m in model.named_modules() if isinstance(m, Rule)}
    attached = {layer: partial(observer, name) for name, layer in layers.items()}
    with ExitStack() as stack:
        for layer, callback in attached.items():
            stack.callback(_detach, layer, callback)
            _observers.setdefault(layer, []).append(callback)
        yield list(layers)


def _detach(layer: Rule, callback: Observer) -> None:
    if others := [each for each in _observers.get(layer, ()) if each is not callback]:
        _observers[layer] = others
    else:
        _observers.pop(layer, None)


@dataclass(frozen=True)
class SeenMask:
    """One backward pass through one layer."""

    gradient: Tensor  # before masking: (samples, out) or (samples, channels, *positions)
    mask: Tensor  # the same shape, True where kept
    K: Tensor  # (samples,) entries kept
    ratio: Tensor  # (samples,) the policy's share, before rounding
    Y: Tensor  # (samples,) sum |gradient|
    Y_max: float
    path: str  # how the products were computed: "masked", "narrow" or "kernel"


@contextmanager
def record(model: nn.Module) -> Iterator[dict[str, list[SeenMask]]]:
    """Collect what each sparse layer keeps in the backward passes run inside the context.

    Yields {layer name: [SeenMask, ...]}, with one for each use of the layer in the order that
    backward reaches them. Each holds a copy of the gradient, so keep the context short.
    """
    seen: dict[str, list[SeenMask]] = {}

    def keep(name: str, g: Tensor, kept: Selection, path: str, cost: int) -> None:
        K, ratio = torch.tensor(kept.K), torch.tensor(kept.budget.ratio)
        Y = torch.tensor(kept.budget.Y, dtype=torch.float64)
        gradient, mask = g.detach().clone(), kept.mask.contiguous()
        seen[name].append(SeenMask(gradient, mask, K, ratio, Y, kept.budget.Y_max, path))

    with _observe(model, keep) as names:
        seen.update({name: [] for name in names})
        yield seen


@dataclass
class Tally:
    """Sums over the samples that a layer has masked."""

    samples: int = 0
    ratio: float = 0.0
    K: int = 0
    N: int = 0
    products: int = 0  # multiply-adds of the kept entries
    dense_products: int = 0

    def mean(self, total: float) -> float:
        return total / self.samples if self.samples else float("nan")


@contextmanager
def tally(model: nn.Module) -> Iterator[dict[str, Tally]]:
    """Like `record`, but keeps only running sums, so it can stay on for a whole epoch."""
    tallies: dict[str, Tally] = {}

    def add(name: str, g: Tensor, kept: Selection, path: str, cost: int) -> None:
        sums = tallies[name]
        sums.samples += len(kept.K)
        sums.ratio += sum(kept.budget.ratio.tolist())
        sums.K += kept.count
        sums.N += g.numel()
        sums.products += kept.count * cost
        sums.dense_products += g.numel() * cost

    with _observe(model, add) as names:
        tallies.update({name: Tally() for name in names})
        yield tallies
