"""For whatever has no rule: run the model on one sample at a time.

`torch.func.vmap` does that for many samples at once. Where it cannot (recurrent layers,
checkpoints, control flow that depends on the data), a plain loop does.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsegrad_lab._internal.ops import assigns_data, leaves_among, nodes_under
from sparsegrad_lab._internal.state import (
    as_it_is_now,
    gradients_set_aside,
    scratch_buffers,
    untouched,
)
from sparsegrad_lab._internal.torch_private import (
    FunctionMode,
    next_node_number,
    node_number,
    result_bytes,
)
from sparsegrad_lab.per_sample.problem import Problem
from sparsegrad_lab.per_sample.refusals import refuse_hooks


def is_whole(nodes: set[Any]) -> bool:
    """A reentrant checkpoint hides its part of the graph."""
    return not any(node.name() == "CheckpointFunctionBackward" for node in nodes)


def differentiate(loss: Tensor, leaves: list[Any], nodes: set[Any], retain: bool) -> list[Any]:
    """`autograd.grad`, except that it also sees into reentrant checkpoints."""
    if not loss.requires_grad:
        return [None] * len(leaves)
    if is_whole(nodes):
        return list(torch.autograd.grad(loss, leaves, retain_graph=retain, allow_unused=True))
    with ExitStack() as stack:
        stack.enter_context(gradients_set_aside({*leaves, *leaves_among(nodes)}))
        loss.backward()
        return [leaf.grad for leaf in leaves]


class _Guard(FunctionMode):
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
    inputs, targets = problem.part(slice(first, first + count))
    parameters = {name: parameter.detach() for name, parameter in problem.parameters.items()}

    def one(sample: list[Tensor], target: Any) -> tuple[dict[str, Tensor], Tensor]:
        def loss_at(values: dict[str, Tensor]) -> Tensor:
            def model(*args: Any, **kwargs: Any) -> Any:
                return torch.func.functional_call(problem.model, values, args, kwargs)

            return problem.loss_of_one(model, sample, target)

        # `torch.func.grad` would keep the graph and build a second one, at twice the memory.
        loss, backward, *_ = torch.func.vjp(loss_at, parameters)
        return backward(torch.ones_like(loss), retain_graph=False, create_graph=False)[0], loss

    refuse_hooks(problem.parameters.values())
    # Fused attention has no batching rule, and the plain form has.
    with ExitStack() as stack, sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        stack.enter_context(untouched(problem.model))
        stack.enter_context(_Guard())
        dims = 0, None if targets is None else 0
        gradients, losses = torch.func.vmap(one, dims, randomness="different")(inputs, targets)
    if {*leaves_among(nodes_under([losses.grad_fn]))} & {*problem.parameters.values()}:
        raise NotImplementedError("the model reaches a parameter from outside its modules")
    return {name: gradient.detach() for name, gradient in gradients.items()}


def by_loop(problem: Problem, samples: Iterable[int]) -> Iterator[tuple[dict[str, Tensor], int]]:
    """Each sample's gradients, of (1, *shape), and about how many bytes its activations took."""
    before = as_it_is_now(problem.model)
    for b in samples:
        with ExitStack() as stack:
            stack.callback(before.put_back)
            stack.enter_context(scratch_buffers(problem.model))
            stack.enter_context(
                gradients_set_aside(problem.parameters.values())
            )  # the model may call backward
            try:
                found = _one_sample(problem, b)
            except Exception as error:
                problem.explain_failure(error)
                raise
        yield found


def _one_sample(problem: Problem, b: int) -> tuple[dict[str, Tensor], int]:
    start = next_node_number()
    loss = problem.loss_of_one(problem.model, *problem.part(b))
    nodes = nodes_under([loss.grad_fn])
    inner = [node for node in nodes if not hasattr(node, "variable")]
    size = sum(result_bytes(node, 0) for node in inner)
    # A part of the graph that is older than this sample is needed by the next.
    retain = any(node_number(node) < start for node in inner)
    found = differentiate(loss, [*problem.parameters.values()], nodes, retain)
    pairs = zip(problem.parameters, found, strict=True)
    return {name: g.to_dense()[None] for name, g in pairs if g is not None}, size
