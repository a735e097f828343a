"""For whatever has no rule: run the model on one sample at a time.

`torch.func.vmap` does that for many samples at once. Where it cannot (recurrent layers,
checkpoints, control flow that depends on the data), a plain loop does.
"""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sparsegrad_lab._state import untouched
from sparsegrad_lab._torch_private import tensors_in
from sparsegrad_lab.per_sample.problem import Problem


def leaves_of(loss: Tensor) -> list[Tensor] | None:
    """The leaves of its graph, or None if a reentrant checkpoint hides part of it."""
    seen, waiting = set[Any](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    if any(node.name() == "CheckpointFunctionBackward" for node in seen):
        return None
    return [node.variable for node in seen if hasattr(node, "variable")]


def differentiate(loss: Tensor, leaves: list[Any]) -> list[Any]:
    """`autograd.grad`, except that it also sees into reentrant checkpoints."""
    if leaves_of(loss) is not None:
        return list(torch.autograd.grad(loss, leaves, allow_unused=True))
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        loss.backward()
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad


class _Guard(TorchFunctionMode):
    """Stops vmap where it would be silently wrong."""

    def __init__(self, parameters: Any) -> None:
        super().__init__()
        self.originals = set(map(id, parameters))

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        risky = kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq")
        if op in (F.embedding, F.embedding_bag) and risky:  # it looks all samples up in one table
            raise NotImplementedError("an embedding with padding_idx or scale_grad_by_freq")
        if any(id(t) in self.originals for t in tensors_in((args, *kwargs.values()))):
            raise NotImplementedError("the model holds a parameter outside its modules")
        return op(*args, **kwargs)


def by_vmap(problem: Problem, first: int, count: int) -> dict[str, Tensor]:
    inputs, targets = problem.part(first, count)
    parameters = {name: parameter.detach() for name, parameter in problem.parameters.items()}
    dims = None, 0, None if targets is None else 0
    gradients = torch.func.vmap(torch.func.grad(problem.loss_of_one), dims, randomness="different")
    guard = _Guard(problem.parameters.values())
    # Fused attention has no batching rule, and the plain form has.
    with untouched(problem.model), sdpa_kernel(SDPBackend.MATH), guard, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return gradients(parameters, inputs, targets)


def by_loop(problem: Problem, first: int, count: int) -> dict[str, Tensor]:
    (inputs, targets), parameters = problem.part(first, count), problem.parameters
    gradients = {name: p.new_zeros(len(inputs[0]), *p.shape) for name, p in parameters.items()}
    for i in range(len(inputs[0])):
        with untouched(problem.model):
            target = None if targets is None else targets[i]
            loss = problem.loss_of_one({}, [x[i] for x in inputs], target)
            found = differentiate(loss, list(parameters.values()))
        for name, gradient in zip(gradients, found, strict=True):
            if gradient is not None:
                gradients[name][i] = gradient.to_dense()
    return gradients
