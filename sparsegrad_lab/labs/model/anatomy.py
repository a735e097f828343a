"""What a model is made of, as far as the techniques care. It is learnt from forward passes."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from sparsegrad_lab._internal.state import replaced, untouched
from sparsegrad_lab._internal.torch_private import FORWARD_HOOKS, members
from sparsegrad_lab.batches import forward
from sparsegrad_lab.checkpointing.budget.blocks import find_blocks
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.checkpointing.grid import GridMLP
from sparsegrad_lab.labs._shared.recipe import first


class Anatomy:
    def __init__(self, model: nn.Module, batch: Any, loss_fn: Any) -> None:
        self.model, self.modules, self.calls = model, dict(model.named_modules()), Counter[str]()
        inputs, targets = batch
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(untouched(model))
            for name, module in self.modules.items():
                stack.enter_context(
                    replaced(getattr(module, FORWARD_HOOKS), id(self), partial(self._count, name))
                )
            forward(model, first(inputs))
        self.blocks = find_blocks(model, inputs, lambda output: loss_fn(output, targets))
        # In a row of bare layers, those that pass for blocks (a pooling, a dropout) save little.
        self.is_a_row = (
            is_chain(model) and sum(bool(members(self.modules[name])) for name in self.blocks) < 2
        )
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

    def _count(self, name: str, *_: Any) -> None:
        self.calls[name] += 1


def _is_wide_mlp(module: nn.Module) -> bool:
    if type(module) is not nn.Sequential or [type(m) for m in module[::2]] != [nn.Linear] * 2:
        return False
    try:
        grid = GridMLP.from_sequential(module, 1)
    except ValueError:
        return False
    return grid.hidden >= 2 * grid.features
