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

from sparsegrad_lab._graph import leaves_among, nodes_under
from sparsegrad_lab._ops import assigns_data
from sparsegrad_lab._state import set_gradients_aside, untouched
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.per_sample.problem import Problem
from sparsegrad_lab.per_sample.refusals import refuse_hooks


def is_whole(nodes: set[Any]) -> bool:
    """A reentrant checkpoint hides its part of the graph."""
    return not any(node.name() == "CheckpointFunctionBackward" for node in nodes)


def differentiate(loss: Tensor, leaves: list[Any]) -> list[Any]:
    """`autograd.grad`, except that it also sees into reentrant checkpoints."""
    if not loss.requires_grad:
        return [None] * len(leaves)
    if is_whole(nodes := nodes_under([loss.grad_fn])):
        # Part of the graph may be older than this sample, and needed by the next.
        return list(torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True))
    with Undo() as undo, undo:
        set_gradients_aside(undo, {*leaves, *leaves_among(nodes)})
        loss.backward()
        return [leaf.grad for leaf in leaves]


class _Guard(TorchFunctionMode):
    """Stops vmap where it would be silently wrong, or crash."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        risky = kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq")
        if op in (F.embedding, F.embedding_bag) and risky:  # it looks all samples up in one table
            raise NotImplementedError("an embedding with padding_idx or scale_grad_by_freq")
        if assigns_data(op, getattr(op, "__name__", "")):
            raise NotImplementedError("an assignment to .data")  # which ends the interpreter
        return op(*args, **kwargs)


def by_vmap(problem: Problem, first: int, count: int) -> dict[str, Tensor]:
    inputs, targets = problem.part(first, count)
    parameters = {name: parameter.detach() for name, parameter in problem.parameters.items()}
    dims = None, 0, None if targets is None else 0
    one = torch.func.grad_and_value(problem.loss_of_one)
    refuse_hooks(problem.parameters.values())
    # Fused attention has no batching rule, and the plain form has.
    with Undo() as undo, undo, sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        undo.enter(untouched(problem.model))
        undo.push(_Guard())
        gradients, losses = torch.func.vmap(one, dims, randomness="different")(
            parameters, inputs, targets
        )
    if {*leaves_among(nodes_under([losses.grad_fn]))} & {*problem.parameters.values()}:
        raise NotImplementedError("the model reaches a parameter from outside its modules")
    return {name: gradient.detach() for name, gradient in gradients.items()}


def by_loop(problem: Problem, first: int, count: int) -> dict[str, Tensor]:
    (inputs, targets), parameters = problem.part(first, count), problem.parameters
    gradients = {name: p.new_zeros(len(inputs[0]), *p.shape) for name, p in parameters.items()}
    for i in range(len(inputs[0])):
        with Undo() as undo, undo:
            undo.enter(untouched(problem.model))
            set_gradients_aside(undo, parameters.values())  # the model may call backward itself
            target = None if targets is None else targets[i]
            loss = problem.loss_of_one({}, [x[i] for x in inputs], target)
            found = differentiate(loss, list(parameters.values()))
        for name, gradient in zip(gradients, found, strict=True):
            if gradient is not None:
                gradients[name][i] = gradient.to_dense()
    return gradients
