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
from sparsegrad_lab.sparse.selection import Selection, Selector

# An observer is given the gradient, what was kept of it, the name of the path, and the
# multiply-adds that one entry costs.
Observer = Callable[[Tensor, Selection, str, int], None]
_observers: dict[Selector, list[Observer]] = {}


def notify(layer: Selector, g: Tensor, kept: Selection, path: str, cost: int) -> None:
    """Tells the observers of this layer what its backward pass kept."""
    for observer in _observers.get(layer, ()):
        observer(g, kept, path, cost)


@contextmanager
def _observe(model: nn.Module, observer: Callable[..., None]) -> Iterator[list[str]]:
    """Calls an `Observer`, with the layer's name first, in each backward. Yields all the names."""
    checks.module("model", model)
    layers: dict[str, Selector] = {
        n: m for n, m in model.named_modules() if isinstance(m, Selector)
    }
    with ExitStack() as stack:
        for name, layer in layers.items():
            callback = partial(observer, name)
            stack.callback(_detach, layer, callback)
            _observers.setdefault(layer, []).append(callback)
        yield list(layers)


def _detach(layer: Selector, callback: Observer) -> None:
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
    """Collects what each sparse layer keeps in the backward passes run inside the context.

    Yields {layer name: [SeenMask, ...]}, with one for each use of the layer in the order that
    backward reaches them. Each holds a copy of the gradient, so keep the context short.
    """
    seen: dict[str, list[SeenMask]] = {}

    def keep(name: str, g: Tensor, kept: Selection, path: str, cost: int) -> None:
        K, ratio = torch.tensor(kept.K), torch.tensor(kept.shares.ratio)
        Y = torch.tensor(kept.shares.Y, dtype=torch.float64)
        gradient, mask = g.detach().clone(), kept.mask.contiguous()
        seen[name].append(SeenMask(gradient, mask, K, ratio, Y, kept.shares.Y_max, path))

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
    """Yields running sums for each layer. Unlike `record`, it can stay on for a whole epoch."""
    tallies: dict[str, Tally] = {}

    def add(name: str, g: Tensor, kept: Selection, path: str, cost: int) -> None:
        sums = tallies[name]
        sums.samples += len(kept.K)
        sums.ratio += sum(kept.shares.ratio.tolist())
        sums.K += kept.count
        sums.N += g.numel()
        sums.products += kept.count * cost
        sums.dense_products += g.numel() * cost

    with _observe(model, add) as names:
        tallies.update({name: Tally() for name in names})
        yield tallies
