"""Running the user's training step on the example, as often as needed, and leaving no trace."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal.objects import ObjectSnapshot
from sparsegrad_lab._internal.ops import Args, Kwargs, nodes_under
from sparsegrad_lab._internal.state import initialize_lazy_layers, train_mode, untouched
from sparsegrad_lab._internal.torch_private import BatchNorm, without_compiler
from sparsegrad_lab.batches import arguments, count, each_tensor, own_loss, tensors
from sparsegrad_lab.checkpointing.head.deferred import Deferring, Logits
from sparsegrad_lab.checkpointing.replay.snapshot import Snapshot, writable_copy
from sparsegrad_lab.meters.tracing import check_metered

OutputLoss = Callable[[Any], Tensor]

WORTH_TILING = 1 / 20  # logits smaller than this share of the gradients are not the peak


def usual_loss(output: Any) -> Tensor:
    """Returns the model's own loss, or else a mean square, which stands for the user's."""
    if (loss := own_loss(output)) is not None:
        return loss
    rest = [y for y in tensors(output) if y.requires_grad]
    if (loss := own_loss(output, anywhere=True)) is not None:  # or is it only a penalty?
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


def _refuse(_: Any) -> Tensor:
    raise _Forgotten


@contextmanager
def example_step(
    model: nn.Module, example: object, loss_fn: OutputLoss | None
) -> Iterator["ExampleStep"]:
    """Yields the model's step on the example. Inside, the model trains and is not compiled."""
    for tensor in tensors(example):
        check_metered(tensor)
    initialize_lazy_layers(model, example)
    if not any(t.requires_grad for t in (*model.parameters(), *tensors(example))):
        raise ValueError("model must have a parameter that requires a gradient, got none")
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(without_compiler())
        # A pretrained model comes in evaluation mode, even inside a wrapper that is not.
        norms = [m for m in model.modules() if isinstance(m, BatchNorm) and not m.training]
        stack.enter_context(train_mode(model, training=True))
        for norm in norms if count(example) == 1 else ():  # one sample may have no statistics
            norm.eval()
        yield ExampleStep(model, example, loss_fn or usual_loss)


class ExampleStep:
    """A model, an example and a loss, whose runs all start from the same state.

    `head` is the output layer, if tiling it would pay.
    """

    def __init__(self, model: nn.Module, example: object, loss_fn: OutputLoss) -> None:
        self.model, self.example, self.loss_fn = model, example, loss_fn
        self.snapshot = Snapshot()  # finds the generators and tensors that no module lists
        self.keeps_saves = False
        # Which product is the output layer's shows only at the loss, so all wide ones are put off.
        finder = Deferring({id(p): name for name, p in model.named_parameters() if p.dim() == 2})
        try:
            self.forward(partial(self._watch, finder))
        except Exception:  # if the model is at fault, it will say so without the finder too
            finder = Deferring({})
        if not finder.weights:
            try:
                self.forward(partial(self._watch, finder))
            except Exception as error:
                error.add_note("This came from running the model and its loss on the example")
                raise
        gradients = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        heads = (head for name, head in finder.heads.items() if name not in finder.read)
        worthy = (head for head in heads if head.bytes >= WORTH_TILING * gradients)
        self.head = max(worthy, key=lambda head: head.bytes, default=None)

    def _watch(self, finder: Deferring, stack: ExitStack) -> None:
        """Watches the first run, so that whatever it changes can be rolled back."""
        stack.enter_context(self.snapshot.capture(self.model))
        stack.enter_context(finder)

    @contextmanager
    def fresh_inputs(self, **keywords: Any) -> Iterator[tuple[Args, Kwargs]]:
        """Yields fresh copies of the example's args and kwargs, and forgets what is done inside."""
        with ExitStack() as stack:
            stack.callback(self.snapshot.roll_back)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            for module in (self.model, self.loss_fn):
                if isinstance(module, nn.Module):
                    stack.enter_context(untouched(module))
            given = ObjectSnapshot()  # such as a KV cache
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
                see = prepare(stack) or id

                def pack(tensor: Tensor) -> Tensor | None:
                    see(tensor)
                    return tensor.detach() if self.keeps_saves else None

                stack.enter_context(
                    saved_tensors_hooks(
                        pack, (lambda tensor: tensor) if self.keeps_saves else _refuse
                    )
                )
                output = self.model(*args, **kwargs)
                loss = checked(self.loss_fn(output))
                at_the_end(output)
                return float(loss.detach().real)
        except _Forgotten:
            self.keeps_saves = True
        return self.forward(prepare, at_the_end, **keywords)
