"""The routes for a model that the rules do not cover: run it on one sample at a time.

`torch.func.vmap` does that for many samples at once. Where it cannot (recurrent layers,
checkpoints, control flow that depends on the data), or would need too much memory, a loop does.
Only `per_sample_grads` has memory to spare for vmap, so for norms and clipping all but the smallest
models take the loop.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsegrad_lab import batches
from sparsegrad_lab._internal import state
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Kwargs, assigns_data, leaves_among, nodes_under
from sparsegrad_lab.per_sample.grad_sample import Dense, GradSamples
from sparsegrad_lab.per_sample.objective import Objective
from sparsegrad_lab.per_sample.refusals import refuse_hooks

LEAST_VMAP_BYTES = 2**18  # vmap may always use this much, however little a loop would need


def by_fallback(
    objective: Objective, spare_bytes: int
) -> Iterator[tuple[str, range, GradSamples, Tensor]]:
    """Yields the route, a few samples, their gradients and their losses, until the batch is done.

    The first sample shows how much memory each one needs. Then vmap takes as many at a time as fit
    in `spare_bytes`. If those are very few, a loop is quicker.
    """
    objective, B, done = objective.with_shared_inputs(), objective.batch_size, 1
    grads, losses, activation_bytes = next(by_loop(objective, [0]))
    yield "loop", range(1), grads, losses
    sample_bytes = activation_bytes + sum(p.nbytes for p in objective.parameters.values())
    chunk = max(spare_bytes, LEAST_VMAP_BYTES) // sample_bytes
    while chunk > 3 and done < B:
        samples = range(done, min(done + chunk, B))
        try:
            grads, losses = _by_vmap(objective, samples)
        except Exception:  # if the model itself is at fault, the loop will say so
            break
        yield "vmap", samples, grads, losses
        done = samples.stop
    for b, (grads, losses, _) in enumerate(by_loop(objective, range(done, B)), done):
        yield "loop", range(b, b + 1), grads, losses


def by_loop(
    objective: Objective, samples: Iterable[int]
) -> Iterator[tuple[GradSamples, Tensor, int]]:
    """Yields each sample's gradients and loss, and about how many bytes its activations took."""
    model, parameters = objective.model, objective.parameters.values()
    before = state.snapshot_of(model)
    for b in samples:
        try:  # every sample starts from the same model, which may even call backward itself
            with state.scratch_buffers(model), state.gradients_set_aside(parameters):
                found = _differentiate_one(objective, b)
        finally:
            before.restore()
        yield found


def _differentiate_one(objective: Objective, b: int) -> tuple[GradSamples, Tensor, int]:
    first_node = private.next_node_number()
    try:
        loss = objective.take(b, 1).losses().sum()
        nodes = nodes_under([loss.grad_fn])
        ops = [node for node in nodes if not hasattr(node, "variable")]
        activation_bytes = sum(private.result_bytes(node, 0) for node in ops)
        # A part of the graph that is older than this sample is needed by the next one too.
        retain = any(private.node_number(node) < first_node for node in ops)
        found = differentiate(loss, [*objective.parameters.values()], nodes, retain)
    except Exception as error:
        objective.explain_failure(error)
        raise
    pairs = zip(objective.parameters, found, strict=True)
    grads: GradSamples = {name: Dense(g.to_dense()[None]) for name, g in pairs if g is not None}
    return grads, loss.detach()[None], activation_bytes


def has_reentrant_checkpoint(nodes: set[Node]) -> bool:
    """Returns whether one of these nodes hides a part of the graph, which it builds in backward."""
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes)


def differentiate(
    loss: Tensor, leaves: Sequence[Tensor], nodes: set[Node], retain: bool
) -> Sequence[Tensor | None]:
    """Returns what `autograd.grad` would, if it could see into reentrant checkpoints."""
    if not loss.requires_grad:
        return [None] * len(leaves)
    if not has_reentrant_checkpoint(nodes):
        return torch.autograd.grad(loss, leaves, retain_graph=retain, allow_unused=True)
    with state.gradients_set_aside({*leaves, *leaves_among(nodes)}):
        loss.backward()
        return [leaf.grad for leaf in leaves]


def _by_vmap(objective: Objective, samples: range) -> tuple[GradSamples, Tensor]:
    """Returns these samples' gradients and losses. It raises where vmap cannot be used."""
    parameters = {name: p.detach() for name, p in objective.parameters.items()}
    # These are the tensors that hold samples, in the order in which `map_samples` visits them.
    inputs = filter(objective.has_samples, batches.tensors(objective.inputs))
    tensors = [x.movedim(objective.batch_dim, 0) for x in inputs]
    if objective.targets is not None:
        tensors.append(objective.targets.movedim(objective.target_dim, 0))

    def gradients_and_loss(rows: list[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        def loss_at(values: dict[str, Tensor]) -> Tensor:
            def model(*args: object, **kwargs: object) -> object:
                return torch.func.functional_call(objective.model, values, args, kwargs)

            row = iter(rows)
            sample = objective.map_samples(lambda _, dim: next(row).unsqueeze(dim), batch_size=1)
            return sample.losses(model).sum()

        # `torch.func.grad` would keep the graph and build a second one, at twice the memory.
        loss, backward, *_ = torch.func.vjp(loss_at, parameters)
        return backward(torch.ones_like(loss), retain_graph=False, create_graph=False)[0], loss

    refuse_hooks(objective.parameters.values())
    vmapped = torch.func.vmap(gradients_and_loss, randomness="different")
    # Fused attention has no batching rule, and the plain form has.
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        with state.untouched(objective.model), _VmapGuard():
            gradients, losses = vmapped([x[samples.start : samples.stop] for x in tensors])
    if {*leaves_among(nodes_under([losses.grad_fn]))} & {*objective.parameters.values()}:
        raise NotImplementedError("the model reaches a parameter from outside its modules")
    return {name: Dense(g.detach()) for name, g in gradients.items()}, losses.detach()


class _VmapGuard(private.FunctionMode):
    """Stops vmap where it would be silently wrong, or crash."""

    def __torch_function__(
        self,
        op: Callable[..., object],
        types: Args,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        risky = kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq")
        if op in (F.embedding, F.embedding_bag) and risky:  # it looks all samples up in one table
            raise NotImplementedError("an embedding with padding_idx or scale_grad_by_freq")
        if assigns_data(op, getattr(op, "__name__", "")):
            raise NotImplementedError("an assignment to .data")  # which ends the interpreter
        return op(*args, **kwargs)
