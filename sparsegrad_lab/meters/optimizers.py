"""What training takes beside its forward and backward pass: the weights, and the optimizer."""

import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsegrad_lab.meters.memory import trace_memory


class Footprint(NamedTuple):
    """The bytes that an optimizer adds to a step. With no optimizer they are all 0."""

    state: int = 0  # It includes any weights that the optimizer trains outside the model.
    update: int = 0  # These are the temporary tensors of `optimizer.step()`.
    trainable: int = 0  # These are the model's weights that needed a gradient.
    can_fuse: bool = False

    def bytes_with(self, model: nn.Module) -> int:
        """Returns the weights and the state, which grows if more weights are trained by now."""
        if not self.trainable:
            return 0
        weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        return weights + self.state * max(trainable_bytes(model), self.trainable) // self.trainable


def trainable_bytes(model: nn.Module) -> int:
    return sum(p.nbytes for p in model.parameters() if p.requires_grad)


def footprint(model: nn.Module, optimizer: Optimizer) -> Footprint:
    """Returns what the optimizer needs. A new one of its class steps a dummy of each shape."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {optimizer!r:.80}")
    kind: Any = type(optimizer)
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"optimizer must step without a closure, as AdamW does, got {kind.__name__}, which "
            "runs the model itself and keeps a history; leave optimizer= out"
        )

    @cache
    def needs(group: int, shape: torch.Size, dtype: torch.dtype, device: Any) -> tuple[int, int]:
        weight = nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        weight.grad = weight.detach().clone()
        if issubclass(kind, torch.optim.SparseAdam):
            weight.grad = weight.grad.to_sparse(1)
        options = {k: v for k, v in optimizer.param_groups[group].items() if k != "param_names"}
        trial = kind([options | {"params": [weight]}])
        trial.step()
        state = trial.state[weight]
        state["step"] = state.get("step", 0) + 10  # RAdam's first steps are simpler.
        held = sum(x.nbytes for x in state.values() if isinstance(x, Tensor))
        return held, trace_memory(trial.step).peak_bytes

    own, state, update = set(model.parameters()), 0, 0
    for i, group in enumerate(optimizer.param_groups):
        each = [needs(i, p.shape, p.dtype, p.device) for p in group["params"] if p.requires_grad]
        state += sum(held for held, _ in each) + sum(p.nbytes for p in {*group["params"]} - own)
        # Under `foreach`, a GPU's default, all are updated at once. A loop overlaps only two.
        at_once = group.get("foreach") or not all(p.is_cpu for p in group["params"])
        update = max(update, sum(sorted(size for _, size in each)[0 if at_once else -2 :]))
    return Footprint(state, update, max(trainable_bytes(model), 1), "fused" in optimizer.defaults)
