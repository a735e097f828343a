"""What training takes beside its forward and backward pass: the weights, and the optimizer."""

import inspect
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from operator import truediv
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsegrad_lab.batches import each_tensor
from sparsegrad_lab.meters.memory import trace_memory


class Footprint(NamedTuple):
    """The bytes that an optimizer adds to a step. With no optimizer they are all 0."""

    state: int = 0  # It includes any weights that the optimizer trains outside the model.
    update: int = 0  # These are the temporary tensors of `optimizer.step()`.
    trainable: int = 0  # These are the model's weights that needed a gradient.
    can_fuse: bool = False
    per_byte: float = 0  # The update of one parameter takes this many times its size.

    def bytes_with(self, model: nn.Module) -> int:
        """Returns the weights and the state, which grows if more weights are trained by now."""
        if not self.trainable:
            return 0
        weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        return weights + self.state * max(trainable_bytes(model), self.trainable) // self.trainable


def trainable_bytes(model: nn.Module) -> int:
    return sum(p.nbytes for p in model.parameters() if p.requires_grad)


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def check_optimizer(optimizer: object, remedy: str = "leave optimizer= out") -> None:
    """Raises unless this is an optimizer that needs nothing but the gradients."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {optimizer!r:.80}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"optimizer must step without a closure, as AdamW does, got {type(optimizer).__name__}"
            f", which runs the model itself and keeps a history; {remedy}"
        )


def group_like(group: dict[str, Any], parameters: list[Tensor]) -> dict[str, Any]:
    """Returns a group of these parameters, with a copy of the options. A step may change those."""
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    return each_tensor(Tensor.clone, options) | {"params": parameters}


def twin_of(optimizer: Optimizer, groups: Iterable[tuple[dict[str, Any], list[Tensor]]]) -> Any:
    """Returns a new optimizer of the same class. Each of its groups has other parameters."""
    kind: Any = type(optimizer)
    try:
        twin = kind([group_like(group, parameters) for group, parameters in groups])
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"optimizer must be of a class that can be built from parameter groups alone, got a "
            f"{kind.__name__}. If it wraps another optimizer, pass that one"
        ) from error
    # An optimizer may keep some of its options outside the groups.
    simple = {k: v for k, v in vars(optimizer).items() if type(v) in (bool, int, float, str)}
    vars(twin).update(simple, defaults=dict(optimizer.defaults))
    return twin


def give_gradient(optimizer: Optimizer, p: Tensor, gradient: Tensor) -> None:
    """Sets `p.grad`, in the layout that the optimizer takes."""
    p.grad = gradient.to_sparse(1) if isinstance(optimizer, torch.optim.SparseAdam) else gradient


def skip_warm_up(state: dict[str, Any]) -> None:
    """Moves a parameter's state ten steps on, since the first steps of RAdam take less memory."""
    state["step"] = state.get("step", 0) + 10


def footprint(model: nn.Module, optimizer: Optimizer, in_backward: bool = False) -> Footprint:
    """Returns what the optimizer needs. A new one of its class steps a dummy of each shape."""
    check_optimizer(optimizer)

    @cache
    def needs(group: int, shape: torch.Size, dtype: torch.dtype, device: Any) -> tuple[int, int]:
        weight = nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        give_gradient(optimizer, weight, weight.detach().clone())
        trial = twin_of(optimizer, [(optimizer.param_groups[group], [weight])])
        trial.step()
        skip_warm_up(state := trial.state[weight])
        held = sum(x.nbytes for x in state.values() if isinstance(x, Tensor))
        return held, trace_memory(trial.step).peak_bytes

    own, state, update, largest = set(model.parameters()), 0, 0, (0, 1)
    for i, group in enumerate(optimizer.param_groups):
        trained = [p for p in group["params"] if p.requires_grad]
        each = [needs(i, p.shape, p.dtype, p.device) for p in trained]
        state += sum(held for held, _ in each) + sum(p.nbytes for p in {*group["params"]} - own)
        sizes = [size for _, size in each]
        largest = max([largest, *zip(sizes, (p.nbytes or 1 for p in trained), strict=True)])
        # Under `foreach`, a GPU's default, all are updated at once. A loop overlaps two neighbours.
        at_once = group.get("foreach") or not all(p.is_cpu for p in group["params"])
        update = max([update, sum(sizes) * at_once, *map(sum, pairwise([0, *sizes]))])
    can_fuse, trainable = "fused" in optimizer.defaults, max(trainable_bytes(model), 1)
    return Footprint(
        state, largest[0] if in_backward else update, trainable, can_fuse, truediv(*largest)
    )
