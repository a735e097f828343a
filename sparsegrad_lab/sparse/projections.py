"""Linear layers that keep their weight as (in, out), as GPT-2's do.

They share no base class, so we find them by trying: a layer is one if it gives x @ weight + bias,
and the gradients of that, for random weights and inputs.
"""

import inspect
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab._internal.torch_private import PARAMETERS
from sparsegrad_lab.sparse.layers import SETTINGS, SparseGradLayer, sparse_linear


class SparseGradProjection(SparseGradLayer):
    """`sparsify` mixes this into the layer's own class. It then acts as `SparseGradLinear` does."""

    __repr__ = nn.Module.__repr__  # the layer's own would hide the policy
    _runs_own_forward = False

    def __setattr__(self, name: str, value: Any) -> None:
        """Tests the layer again, since a new setting may change what its own forward computes."""
        before = vars(self).get(name, self)
        super().__setattr__(name, value)
        harmless = *SETTINGS, *self._factors, "policy", "training", "parametrizations", "__class__"
        if value is before or name in harmless:
            return
        self._factors = factors(self) or self._factors
        self._runs_own_forward = not _is_projection(self, self.plain)
        if self._runs_own_forward:
            warnings.warn(
                f"with {name}={value!r:.80}, this {self.plain.__name__} no longer computes "
                "x @ weight + bias, so it runs its own forward and its backward pass is dense",
                stacklevel=2,
            )

    def extra_repr(self) -> str:
        inputs, outputs = getattr(self, self._factors[0]).shape
        return f"{inputs} to {outputs}, policy={self.policy}, depth={self.depth}"

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        self._note_call()
        if self._runs_own_forward or not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        (x,) = *args, *kwargs.values()  # by whatever name the layer has for it
        weight, bias, *_ = *(getattr(self, name) for name in self._factors), None
        return sparse_linear(x, weight.T, bias, self)


def factors(layer: nn.Module) -> tuple[str, ...]:
    """Returns the names of the layer's matrix and vector, or none if it holds anything else."""
    own = dict(layer.named_parameters(recurse=False))
    if [*layer.children(), *layer.buffers()] or any(map(nn.parameter.is_lazy, own.values())):
        return ()
    names = tuple(sorted(own, key=lambda name: -own[name].dim()))
    return names if [own[name].dim() for name in names] in ([2], [2, 1]) else ()


def projections(model: nn.Module, known: tuple[type, ...]) -> set[nn.Module]:
    """Returns the projections among the layers that have none of the known classes.

    Of layers that differ only in their weights, just one is tested.
    """
    alike: dict[tuple[Any, ...], list[nn.Module]] = defaultdict(list)
    of_any_module = vars(nn.Module())
    for layer in model.modules():
        if not isinstance(layer, (*known, nn.Embedding, nn.EmbeddingBag)) and factors(layer):
            settings = (
                (name, value if isinstance(value, int | float | str) else id(value))
                for name, value in vars(layer).items()
                if name not in of_any_module
            )
            alike[type(layer), *(p.shape for p in layer.parameters()), *settings].append(layer)
    return {
        layer
        for (kind, *_), layers in alike.items()
        if _is_projection(layers[0], kind)
        for layer in layers
    }


def _is_projection(layer: nn.Module, kind: type[nn.Module]) -> bool:
    if len(inspect.signature(kind.forward).parameters) != 2:  # self and x, and no options
        return False
    with private_rng(0), torch.inference_mode(False), torch.enable_grad():
        try:
            return all(_projects(layer, kind, training) for training in (True, False))
        except Exception:  # whatever it does take, it is not a batch of features
            return False


def _projects(layer: nn.Module, kind: type[nn.Module], training: bool) -> bool:
    """Returns whether the class's forward gives x @ weight + bias, and the gradients of that.

    It runs on a stand-in with random weights, so that no hook runs, and zeros hide nothing.
    """

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, device="cpu")

    names = factors(layer)
    inputs, outputs = getattr(layer, names[0]).shape
    values = [noise(inputs, 2) @ noise(2, outputs), noise(outputs)][: len(names)]
    sizes = torch.logspace(-2, 6, 6, device="cpu").view(2, 3, 1)  # large rows bring out a clamp
    x = noise(2, 3, inputs) * sizes
    leaves = [tensor.requires_grad_() for tensor in (x, *values)]
    stand_in = object.__new__(kind)
    parameters = vars(layer)[PARAMETERS] | dict(zip(names, values, strict=True))
    vars(stand_in).update(vars(layer) | {PARAMETERS: parameters, "training": training})

    expected, g = x @ values[0] + sum(values[1:]), noise(2, 3, outputs)
    ours, theirs = (
        (y, *torch.autograd.grad(y, leaves, g)) for y in (expected, kind.forward(stand_in, x))
    )
    return all(
        a.shape == b.shape and a.dist(b) <= 1e-12 * a.norm()
        for a, b in zip(ours, theirs, strict=True)
    )
