"""What a model is made of, as far as the techniques care. It is learnt from forward passes."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from sparsegrad_lab._internal.state import dry_run
from sparsegrad_lab.batches import LossFn, forward
from sparsegrad_lab.checkpointing.budget.blocks import find_blocks
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.checkpointing.grid import GridMLP
from sparsegrad_lab.labs._shared.recipe import Batch, first


class Anatomy:
    """Facts about a model's modules, which go by their names.

    `calls` counts how often each runs in a forward pass. `blocks` are worth a checkpoint, unless
    the model `is_a_row` of bare layers. `replaceable` are those that another layer can stand in
    for, and `wide_mlps` are those of them that a GridMLP can.
    """

    def __init__(self, model: nn.Module, batch: Batch, loss_fn: LossFn) -> None:
        self.model, self.modules, self.calls = model, dict(model.named_modules()), Counter[str]()
        inputs, targets = batch
        with dry_run(model), ExitStack() as hooks:
            for name, module in self.modules.items():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_forward_hook(partial(self._count, name)))
            forward(model, first(inputs))
        self.blocks = find_blocks(model, inputs, lambda output: loss_fn(output, targets))
        # In a row of bare layers, those that pass for blocks (a pooling, a dropout) save little.
        nested = [name for name in self.blocks if list(self.modules[name].children())]
        self.is_a_row = is_chain(model) and len(nested) < 2
        # A copy would untie a shared weight, and torch's encoder layer reads its layers' weights.
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        self.replaceable = {
            name: module
            for name, module in self.modules.items()
            if name
            and self.calls[name]
            and all(uses[p] == 1 for p in module.parameters())
            and not isinstance(self.modules[name.rpartition(".")[0]], nn.TransformerEncoderLayer)
        }
        self.wide_mlps = [name for name, module in self.replaceable.items() if _is_wide_mlp(module)]

    def _count(self, name: str, *_: object) -> None:
        self.calls[name] += 1


def _is_wide_mlp(module: nn.Module) -> bool:
    if type(module) is not nn.Sequential or [type(m) for m in module[::2]] != [nn.Linear] * 2:
        return False
    try:
        grid = GridMLP.from_sequential(module, 1)
    except ValueError:
        return False
    return grid.hidden >= 2 * grid.features
