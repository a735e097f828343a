"""`recompute`: a watcher that gives cheap ops a recipe, and a hook that saves it for backward.

The strategy is that of Burn's autodiff (tracel-ai/burn, pull request 1239). There each op declares
what it needs. Here a watcher notes where every tensor comes from, and a saved-tensor hook swaps a
tensor for its recipe. Two departures: a view shares its base's node, and PyTorch saves the
*output* of relu, exp and tanh where Burn asks for the input, so the counts differ from Burn's.
"""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._ops import facts, storage_of, written
from sparsegrad_lab._torch_private import OpWatcher, tensors_in, view_base
from sparsegrad_lab._undo import Undo, WhileAlive
from sparsegrad_lab.checkpointing.recompute.retro import Request, Retro, Use
from sparsegrad_lab.checkpointing.recompute.trace import Node, Trace

STRATEGIES = ("balanced", "none")
CLASSES = ("compute-bound", "memory-bound")


@contextmanager
def recompute(
    strategy: str = "balanced", *, overrides: Mapping[Any, str] | None = None
) -> Iterator[Trace]:
    """Run a forward pass inside; call backward inside or after. Yields the `Trace`.

    strategy: "balanced" replays memory-bound ops, and "none" stores everything.
    overrides: {an op's name or a node's id: "compute-bound" or "memory-bound"}.
    """
    _checks.one_of("strategy", strategy, STRATEGIES)
    overrides = dict(overrides or {})
    for key, value in overrides.items():
        _checks.one_of(f"overrides[{key!r}]", value, CLASSES)
        if not (isinstance(key, int) or (isinstance(key, str) and hasattr(torch.ops.aten, key))):
            raise ValueError(
                f"a key of overrides must be a node's id or an op's name in the trace, such as "
                f"'gelu' or 'addmm', got {key!r}"
            )
    tracer = _Tracer(strategy == "balanced", overrides)
    with Undo() as undo, undo:
        undo.add(tracer.origins.clear)  # parents that nobody came to need are released here
        undo.hook_saves(tracer.pack, Request.retrieve)
        undo.push(tracer)
        yield tracer.trace
    if unused := set(overrides) - {key for n in tracer.trace.nodes for key in (n.id, n.op)}:
        ran = ", ".join(sorted({node.op for node in tracer.trace.nodes}))
        warnings.warn(f"overrides names {unused}, but the ops that ran are {ran}", stacklevel=3)


class _Origin(NamedTuple):
    node: Node
    retro: Retro | None
    dtype: torch.dtype
    pins: list[weakref.ref[Use]]  # retro forwards that read this storage


class _Tracer(OpWatcher):
    def __init__(self, balanced: bool, overrides: dict[Any, str]) -> None:
        super().__init__()
        self.balanced, self.overrides = balanced, overrides
        self.trace = Trace()
        self.origins: WhileAlive[_Origin] = WhileAlive()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        about = facts(op)
        tracked = torch.is_grad_enabled()  # off in backward, and inside an autograd.Function
        inputs = tensors_in([*args, *kwargs.values()]) if tracked else []
        origins = [self.origin(tensor) for tensor in inputs]
        targets = written(op, args, kwargs)
        for target in targets:
            self.forget(target)
        result = op(*args, **kwargs)
        if not tracked:
            return result

        chosen = self.overrides.get(len(self.trace.nodes)) or self.overrides.get(about.name)
        replayable = (
            self.balanced
            and (chosen == "memory-bound" if chosen else about.cheap)
            and can_replay(op, kwargs, inputs, targets, result, insist=bool(chosen))
        )
        parents = tuple([origin.node.id for origin in origins])
        for output in tensors_in([result]):
            if _is_plain(output) and not self.origins.get(storage := output.untyped_storage()):
                retro = None
                if replayable:
                    retro = Retro(op, args, kwargs, list(map(_pin, inputs, origins)), output)
                self.origins[storage] = self.add(
                    about.name, parents, storage.nbytes(), output, retro
                )
        return result

    def forget(self, tensor: Tensor) -> None:
        """It is about to be overwritten, so neither its old value nor its recipe describes it."""
        if _is_plain(tensor) and (old := self.origins.pop(tensor.untyped_storage())):
            for pin in old.pins:
                if (use := pin()) is not None:
                    use.keep_a_copy()

    def add(
        self, op: str, parents: tuple[int, ...], size: int, like: Tensor, retro: Retro | None
    ) -> _Origin:
        reads = [use.count for use in retro.parents] if retro else None
        return _Origin(self.trace.add(op, parents, size, reads), retro, like.dtype, [])

    def origin(self, tensor: Tensor) -> _Origin:
        storage = storage_of(tensor)
        if storage is not tensor and (known := self.origins.get(storage)):
            return known
        kind = "parameter" if isinstance(view_base(tensor), nn.Parameter) else "input"
        origin = self.add(kind, (), tensor.numel() * tensor.element_size(), tensor, None)
        if storage is not tensor:
            self.origins[storage] = origin
        return origin

    def pack(self, tensor: Tensor) -> Request:
        origin = self.origin(tensor)
        rebuildable = origin.retro and tensor.dtype == origin.dtype and _is_plain(tensor)
        return Request(Use(origin.node, origin.retro if rebuildable else None, tensor), self.trace)


def can_replay(
    op: Any, kwargs: Any, inputs: list[Tensor], targets: Any, result: Any, insist: bool = False
) -> bool:
    return (
        not (facts(op).random or targets or (kwargs and tensors_in([*kwargs.values()])))
        and isinstance(result, Tensor)
        # As in Burn: replaying on an untracked operand would pin a value nobody else needs.
        and all(_is_plain(tensor) and (insist or tensor.requires_grad) for tensor in inputs)
    )


def _pin(tensor: Tensor, origin: _Origin) -> Use:
    use = Use(origin.node, origin.retro if tensor.dtype == origin.dtype else None, tensor)
    if use.retro is None:
        origin.pins.append(weakref.ref(use))
    return use


def _is_plain(tensor: Any) -> bool:
    """A storage, a shape and strides say all there is to say about it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
    )
