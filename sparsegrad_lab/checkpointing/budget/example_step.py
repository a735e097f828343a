"""Running the user's training step on the example, as often as needed, and leaving no trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.objects import ObjectSnapshot, tensors_inside
from sparsegrad_lab._internal.ops import Args, Kwargs, nodes_under
from sparsegrad_lab._internal.state import (
    initialize_lazy_layers,
    other_rngs_kept,
    replaced,
    train_mode,
    untouched,
)
from sparsegrad_lab.batches import arguments, count, each_tensor, own_loss, tensors
from sparsegrad_lab.checkpointing.budget.follower import by_name
from sparsegrad_lab.checkpointing.budget.watch import Limiter
from sparsegrad_lab.checkpointing.head.deferred import Deferring, Logits
from sparsegrad_lab.checkpointing.replay.snapshot import Snapshot, writable_copy
from sparsegrad_lab.meters.counting import Live, Ops
from sparsegrad_lab.meters.optimizers import Footprint, footprint, trained_by
from sparsegrad_lab.meters.tracing import check_metered
from sparsegrad_lab.updates import optimizer_in_use, updaters

OutputLoss = Callable[[Any], Tensor]

WORTH_TILING = 1 / 20  # Logits smaller than this share of the gradients are not the peak.


def usual_loss(output: Any) -> Tensor:
    """Returns the model's own loss, or else a mean square, which stands for the user's."""
    if (loss := own_loss(output)) is not None:
        return loss
    rest = [y for y in tensors(output) if y.requires_grad]
    if (loss := own_loss(output, anywhere=True)) is not None:  # It may be only a penalty.
        reached = nodes_under([loss.grad_fn])
        rest = [
            y for y in rest if not (y.product.scored if type(y) is Logits else y.grad_fn in reached)
        ]
    squares = tensors(loss) + [y.square().mean() for y in rest]
    if not squares:
        raise ValueError(
            "model must return a tensor that has a gradient, alone or in a tuple or a mapping, or "
            f"else loss_fn must be given; got {output!r:.80}"
        )
    return sum(squares[1:], squares[0])


def checked(loss: Any) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError(f"loss_fn must return one number that has a gradient, got {loss!r:.80}")
    return loss


class _Forgotten(Exception):
    """The forward pass, or the loss, calls autograd itself."""


def _unpack(kept: Tensor | None) -> Tensor:
    if kept is None:
        raise _Forgotten
    return kept


def check_step(model: nn.Module, example: object) -> None:
    """Checks a model and its example, and gives any lazy layers their weights."""
    checks.module("model", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model must not be a ScriptModule; pass the Python module it was made from")
    if not tensors(example):
        wanted = "one input: a tensor, or a tuple or a mapping with tensors in it"
        raise TypeError(f"example must be {wanted}, got {example!r:.80}")
    initialize_lazy_layers(model, example)
    if not any(t.requires_grad for t in (*model.parameters(), *tensors(example))):
        raise ValueError("model must have a parameter that requires a gradient, got none")


@contextmanager
def in_training(model: nn.Module, example: object) -> Iterator[None]:
    """Inside, the model trains and is not compiled."""
    # A pretrained model comes in evaluation mode, even inside a wrapper that is not.
    norms = [m for m in model.modules() if isinstance(m, private.BatchNorm) and not m.training]
    with torch.enable_grad(), private.without_compiler(), train_mode(model, training=True):
        for norm in norms if count(example) == 1 else ():  # One sample may have no statistics.
            norm.eval()
        yield


@contextmanager
def example_step(
    model: nn.Module,
    example: object,
    loss_fn: OutputLoss | None,
    budget: int = 2**30,
    optimizer: torch.optim.Optimizer | None = None,
) -> Iterator["ExampleStep"]:
    """Yields the model's step on the example. Under `step_in_backward`, no weight is updated."""
    check_step(model, example)
    for tensor in (*model.parameters(), *tensors(example)):
        check_metered(tensor)
    with in_training(model, example), ExitStack() as stack:
        stepped, in_backward = optimizer_in_use(optimizer)
        needs = footprint(model, stepped, in_backward) if stepped else Footprint()
        if optimizer is None:  # The budget then leaves out the weights and the state.
            needs = needs._replace(state=0, trainable=0)

        def stand_in(p: Tensor) -> None:
            p.new_empty(round(needs.per_byte * p.numel()))

        for updater in updaters():
            stack.enter_context(replaced(vars(updater), "stand_in", stand_in))
        yield ExampleStep(model, example, loss_fn or usual_loss, budget, needs)


def cache_bytes(output: object) -> int:
    """Returns the bytes of the tensors inside some object in the output, such as a KV cache."""
    with private.without_function_modes():
        plain = {*map(id, tensors(output))}
        return Live().add(x for x in tensors_inside(output) if id(x) not in plain)


class ExampleStep:
    """A model, an example and a loss, whose runs all start from the same state.

    A first forward pass finds these, of which the sizes are in bytes:

        head          the output layer, if tiling it would pay
        cache         the KV cache in the output, unless the example says whether to have one
        inputs        the names of the arguments with which the model returns a loss
        overwritten   the buffers and inputs whose old values a replay needs
        freed         the ids of the parameters that `step_in_backward` updates
        held          the weights and the optimizer's state, if the budget covers them
        uncounted     what a `MemoryCounter` misses in a step, at most
    """

    def __init__(
        self, model: nn.Module, example: object, loss_fn: OutputLoss, budget: int, needs: Footprint
    ) -> None:
        self.model, self.example, self.loss_fn, self.optimizer = model, example, loss_fn, needs
        self.freed = {id(p) for each in updaters() for p in trained_by(each.optimizer)}
        sizes = [p.nbytes for p in model.parameters() if p.requires_grad]
        self.held, gradients = needs.bytes_with(model), (max if self.freed else sum)([0, *sizes])
        self.budget, self.ops = max(budget - self.held, gradients), Ops()
        device = next(model.parameters(), tensors(example)[0]).device
        self.limiter = Limiter(self.budget, device, {})
        self.limiter.expects_backward = False
        self.snapshot = Snapshot()  # It finds the generators and tensors that no module lists.
        self.keeps_saves, first = False, private.next_node_number()
        # Which product is the output layer's shows only at the loss, so all wide ones are put off.
        for weights in {id(p): name for name, p in model.named_parameters() if p.dim() == 2}, {}:
            finder = Deferring(weights, self.limiter)
            try:
                self.loss = self.forward(partial(self._watch, finder), self._note)
                break
            except Exception as error:
                if not weights:  # If the model is at fault, it will say so without the finder too.
                    error.add_note("This came from running the model and its loss on the example")
                    raise
        self.snapshot.objects = ObjectSnapshot()  # `untouched` has those, and they are many.
        old_values = (each.old_values for each in self.snapshot.external.values())
        self.overwritten = sum(x.nbytes for x in old_values if x is not None)
        # A count misses a generator's state, and the 8 bytes of each Python number in an op.
        self.uncounted = 5120 + 8 * (private.next_node_number() - first)
        heads = (head for name, head in finder.heads.items() if name not in finder.read)
        worthy = (head for head in heads if head.bytes >= WORTH_TILING * gradients)
        self.head = max(worthy, key=lambda head: head.bytes, default=None)

    def _watch(self, finder: Deferring, stack: ExitStack) -> None:
        """Watches the first run, so that whatever it changes can be rolled back."""
        stack.enter_context(self.snapshot.capture(self.model))
        stack.enter_context(finder)

    def _note(self, output: object) -> None:
        given = by_name(self.model.forward, *arguments(self.example))
        self.cache = cache_bytes(output) if given.get("use_cache") is None else 0
        has_a_loss = own_loss(output, anywhere=True) is not None
        self.inputs = tuple(name for name in given if tensors(given[name]) and has_a_loss)

    @contextmanager
    def fresh_inputs(self, **keywords: Any) -> Iterator[tuple[Args, Kwargs]]:
        """Yields fresh copies of the example's args and kwargs, and forgets what is done inside."""
        with ExitStack() as stack:
            stack.callback(self.snapshot.roll_back)
            stack.enter_context(other_rngs_kept())
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            for module in (self.model, self.loss_fn):
                if isinstance(module, nn.Module):
                    stack.enter_context(untouched(module))
            given = ObjectSnapshot()  # The example may have an object in it, such as a KV cache.
            given.record_arguments(arguments(self.example), lambda tensor: tensor)
            stack.callback(given.restore)
            copies = {id(x): writable_copy(x, x.requires_grad) for x in tensors(self.example)}
            args, kwargs = arguments(each_tensor(lambda x: copies[id(x)], self.example))
            yield args, kwargs | keywords

    def forward(
        self,
        prepare: Callable[[ExitStack], Callable[[Tensor], object] | None],
        at_the_end: Callable[[Any], object] = lambda output: None,
        **keywords: Any,
    ) -> float:
        """Returns the loss, from a pass that keeps nothing for backward and so needs little memory.

        `prepare(stack)` sets up whatever is to watch it, and may return a function to be shown
        each tensor that would have been kept.
        """
        try:
            with ExitStack() as stack:
                args, kwargs = stack.enter_context(self.fresh_inputs(**keywords))
                stack.enter_context(self.limiter)
                see = prepare(stack) or id

                def pack(tensor: Tensor) -> Tensor | None:
                    see(tensor)
                    return tensor.detach() if self.keeps_saves else None

                stack.enter_context(saved_tensors_hooks(pack, _unpack))
                output = self.model(*args, **kwargs)
                loss = checked(self.loss_fn(output))
                at_the_end(output)
                return float(loss.detach().real)
        except _Forgotten:
            self.keeps_saves = True
        return self.forward(prepare, at_the_end, **keywords)
