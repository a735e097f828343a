"""A checkpoint whose gradients, buffers and random state are those of the plain run.

Torch's non-reentrant checkpoint does the work of dropping and refilling saved tensors. By itself
it updates batch norm twice, replays spectral norm from the wrong vectors, misses a weight that
changed before backward, and fails on an in-place first op. `Snapshot` closes those gaps.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import checkpoint as torch_checkpoint

from sparsegrad_lab._torch_private import tree_flatten, tree_unflatten
from sparsegrad_lab.checkpointing.replay import Snapshot, writable

Output = TypeVar("Output")


def checkpoint(
    fn: Callable[..., Output], /, *args: Any, verify: bool = False, **kwargs: Any
) -> Output:
    """`fn(*args, **kwargs)`, keeping only the arguments. Backward runs it again for the rest.

    With `verify=True` the replay is compared with the first run, op by op, and a difference raises
    `ReplayMismatch`. That reads every tensor twice more, so use it in tests.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r:.80}")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    call = _Call(fn, args, kwargs, verify)
    # Torch is given empty stand-ins, from which it learns whose autocast state to restore.
    devices = {tensor.device for tensor in call.tensors}
    stand_ins = [torch.empty(0, device=device) for device in devices]
    output = torch_checkpoint.checkpoint(
        call, *stand_ins, use_reentrant=False, preserve_rng_state=False
    )
    call.save_arguments()
    return output


class _Saved(torch.autograd.Function):
    """Holds tensors the way autograd does, so an enclosing checkpoint can drop them in turn."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")


def _save(*tensors: Tensor) -> Tensor:
    return _Saved.apply(torch.empty(0, device="cpu", requires_grad=True), *tensors)


def _is_plain(value: Any) -> bool:
    """A weight of a special class (an expanded one) must reach the replay as itself."""
    return type(value) in (Tensor, nn.Parameter) or (
        isinstance(value, Tensor) and not (value.is_leaf and value.requires_grad)
    )


class _Call:
    """One call of a function: the first time for real, and after that as a replay."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any, verify: bool) -> None:
        self.fn, self.snapshot = fn, Snapshot(verify)
        self.first: Any = args, kwargs
        leaves, self.structure = tree_flatten(self.first)
        # A tensor passed twice stays one tensor: attention, for one, tests `query is key`.
        self.tensors = list({id(t): t for t in leaves if _is_plain(t)}.values())
        places = {id(tensor): place for place, tensor in enumerate(self.tensors)}
        self.leaves = [(places[id(v)], None) if id(v) in places else (None, v) for v in leaves]
        self.needs_grad = [tensor.requires_grad for tensor in self.tensors]

    def save_arguments(self) -> None:
        """Only after the first run do we know which arguments it overwrote."""
        old = [self.snapshot.old_values.pop(tensor, None) for tensor in self.tensors]
        self.overwritten = [values is not None for values in old]
        for tensor, overwritten in zip(self.tensors, self.overwritten, strict=True):
            if overwritten:
                del self.snapshot.versions[tensor]
        self.saved = _save(
            *(t.detach() if v is None else v for t, v in zip(self.tensors, old, strict=True))
        )
        self.tensors = []

    def __call__(self, *stand_ins: Tensor) -> Any:
        if self.first is None:
            output = self._replay()
        else:
            (args, kwargs), self.first = self.first, None
            with self.snapshot.watching(self.fn):
                output = self.fn(*args, **kwargs)
        # Torch ends a replay at the last tensor saved. RReLU saves its noise before drawing it,
        # and `verify` needs the whole run, so for those save one more.
        if self.snapshot.generators or self.snapshot.log is not None:
            _save(torch.empty(0, device="cpu"))
        return output

    def _replay(self) -> Any:
        saved: Any = self.saved.grad_fn
        tensors = [
            writable(tensor, needs) if overwritten else tensor.detach().requires_grad_(needs)
            for tensor, needs, overwritten in zip(
                saved.saved_tensors, self.needs_grad, self.overwritten, strict=True
            )
        ]
        leaves = [value if place is None else tensors[place] for place, value in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        with self.snapshot.replaying():
            return self.fn(*args, **kwargs)
