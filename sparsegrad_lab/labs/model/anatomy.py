"""What a model is made of, as far as the techniques care. It is learnt from one forward pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._state import mode, private_rng, untouched
from sparsegrad_lab._torch_private import members
from sparsegrad_lab.batches import forward
from sparsegrad_lab.checkpointing.budget import MOST_MODULES, is_chain
from sparsegrad_lab.checkpointing.grid_mlp import GridMLP
from sparsegrad_lab.labs._shared.recipe import first


class Anatomy:
    def __init__(self, model: nn.Module, batch: Any) -> None:
        self.model, self.inputs, self.modules = model, batch[0], dict(model.named_modules())
        order: list[tuple[str, int, int]] = []  # each call, with its input's and output's rank
        with ExitStack() as stack:
            for name, module in self.modules.items():

                def note(_: Any, inputs: Any, output: Any, name: str = name) -> None:
                    order.append((name, _rank(inputs[0] if inputs else None), _rank(output)))

                stack.enter_context(module.register_forward_hook(note))
            output = self._output(model)
        self.calls = Counter(name for name, _, _ in order)
        self.blocks = [name for name in _blocks(model) if self.calls[name]]
        self.chain = self._chain(order, output)
        # A copy would untie a shared weight, and torch's encoder layer reads its layers' weights.
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        self.replaceable = {
            name
            for name in self.calls
            if name
            and all(uses[p] == 1 for p in self.modules[name].parameters())
            and not isinstance(self.modules[name.rpartition(".")[0]], nn.TransformerEncoderLayer)
        }
        self.wide_mlps = [
            n for n, m in self.modules.items() if n in self.replaceable and _is_wide_mlp(m)
        ]

    @torch.no_grad()
    @private_rng(0)
    def _output(self, module: nn.Module) -> Any:
        with untouched(self.model):
            return forward(module, first(self.inputs))

    def _chain(self, order: list[tuple[str, int, int]], output: Any) -> list[str | None] | None:
        """Submodules that give the model's output when run in a row; None stands for a Flatten.

        An empty list says that the model is such a row already, and None that there is none.
        """
        model: Any = self.model
        if not (isinstance(self.inputs, Tensor) and isinstance(output, Tensor)):
            return None
        if is_chain(model) and len(model) <= MOST_MODULES and (len(model) >= 8 or not self.blocks):
            return []
        units, rank = set(_units(model)), self.inputs.dim()
        names: list[str | None] = []
        for name, before, after in (each for each in order if each[0] in units):
            names += [None, name] if before == 2 < rank else [name]
            rank = after
        chain = nn.Sequential(*(self.modules[name] if name else nn.Flatten() for name in names))
        try:
            for training in (True, False):  # it is to take the place of forward in both modes
                with mode(model, training=training):
                    torch.testing.assert_close(self._output(chain), self._output(model))
        except Exception:  # the model's own forward does more than call them
            return None
        return names if 1 < len(names) <= MOST_MODULES else None


def _is_wide_mlp(module: nn.Module) -> bool:
    if type(module) is not nn.Sequential or [type(m) for m in module[::2]] != [nn.Linear] * 2:
        return False
    try:
        grid = GridMLP.from_sequential(module, 1)
    except ValueError:
        return False
    return grid.hidden >= 2 * grid.features


def _rank(value: Any) -> int:
    return value.dim() if isinstance(value, Tensor) else 0


def _units(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The children, with plain containers opened up."""
    for name, child in module.named_children():
        if is_chain(child) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _units(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The members of containers that are made of layers, and not of further such blocks."""
    for name, child in module.named_children():
        inner = list(_blocks(child, f"{prefix}{name}."))
        if isinstance(module, nn.Sequential | nn.ModuleList) and members(child) and len(inner) < 2:
            yield prefix + name
        else:
            yield from inner
