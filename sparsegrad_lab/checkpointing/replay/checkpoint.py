"""A checkpoint whose gradients, buffers and random state are those of a run without it.

The forward pass builds the ordinary autograd graph. But each time that an op saves a tensor for
backward, a saved-tensor hook hands autograd an empty placeholder instead, and the tensor is freed.
When backward first asks a placeholder for its tensor, the function is called again on the same
arguments. This *replay* saves the same tensors in the same order, so the n-th one fills the n-th
placeholder. Since the graph is the real one, `autograd.grad`, hooks and `retain_graph` all work.

So far this is the idea of torch's non-reentrant checkpoint. That one updates batch norm twice,
replays spectral norm from the wrong vectors, misses a weight that changed before backward, and
fails if the first op works in place. So we add two things:

- A `Snapshot` of the arguments, the modules and torch's random state. The replay runs inside it,
  which makes it equal to the forward pass and leaves the model unchanged.
- A `ReplayCheck`, which compares the two. It raises `ReplayMismatch` if they differ because of
  something that no snapshot holds, such as a global variable or NumPy's random numbers.

`Run` does this for one call of a function. Who keeps the arguments, and when the replay happens,
is up to its owner: `checkpoint` here, or a schedule in `budget/executor.py`.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from operator import call
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Parameter

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Kwargs
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.torch_private import uncompiled, version, without_compiler
from sparsegrad_lab.checkpointing.replay.checks import Digest, OpLog, ReplayCheck, ReplayMismatch
from sparsegrad_lab.checkpointing.replay.snapshot import Snapshot, Watcher, require_unchanged
from sparsegrad_lab.updates import READERS

Output = TypeVar("Output")


@uncompiled
def checkpoint(
    fn: Callable[..., Output], /, *args: object, verify: bool = False, **kwargs: object
) -> Output:
    """Returns `fn(*args, **kwargs)`, and forgets its activations. Backward runs `fn` again.

    It keeps the arguments, and a little state with which to repeat the call and to check it.
    A replay that differs from the forward pass raises `ReplayMismatch`. That is judged by every
    entry that backward reads, up to rounding. `verify=True` compares every bit that every op
    reads, and is slow.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r:.80}")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    return Run(fn, verify=verify).call(args, kwargs)


def as_it_is(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that gives the tensor back. This is the plainest `keep` for a `Run`."""
    with private.without_dispatch_modes():
        kept = tensor if tensor.is_leaf else tensor.detach()
    return partial(require_unchanged, kept, version(tensor))


def _empty_tensor() -> Tensor:
    """Returns an empty tensor. A budget does not see the op, or it might evict a block for it."""
    with private.without_dispatch_modes():
        return torch.empty(0, device="cpu")


class _SaveArguments(torch.autograd.Function):
    """Saves tensors as any op does, so that an enclosing checkpoint can forget them in turn.

    Its backward never runs. The first argument is only there to make autograd build a node.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, needs_a_gradient: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return _empty_tensor()


class _Placeholder:
    """Is what autograd keeps in place of a saved tensor.

    Autograd deletes it after the backward step that reads it, and so frees the replayed tensor.
    """

    filling: tuple[Tensor, int] | None = None  # the tensor and its version, after a replay
    kept: Callable[[], Tensor] | None = None  # It gives the tensor, until the run is evicted.

    def __init__(self, run: "Run[Any]", refill: Callable[[], object]) -> None:
        self.run, self.refill = run, refill

    @uncompiled
    def unpack(self) -> Tensor:
        """Returns the saved tensor. If it is missing, a replay first fills all the placeholders."""
        run = self.run
        if self.kept is not None:
            run.keep = None  # Backward has begun here, so an eviction would gain nothing.
            return self.kept()
        if self.filling is None:
            refill = run.replay_so_far if run.in_forward else self.refill
            refill()
        assert self.filling is not None
        tensor = require_unchanged(*self.filling)
        if run.refills_each_time and not run.in_forward and private.graph_is_retained():
            self.filling = None
        return tensor


class _StopReplay(Exception):
    """Ends a replay after the last tensor that backward needs from it."""


class Run(Generic[Output]):
    """One call of a function, whose saved tensors are forgotten by `forward` and made by `replay`.

    Under `retain_graph=True` autograd keeps the placeholders. With `refills_each_time` they are
    emptied once they have been read, so that the next backward pass replays again.

    With `keep`, nothing is forgotten until `evict` is called, which may be never. `keep(tensor)`
    returns a function that gives the tensor back.
    """

    def __init__(
        self,
        function: Callable[..., Output],
        *,
        verify: bool = False,
        refills_each_time: bool = True,
        keep: Callable[[Tensor], Callable[[], Tensor]] | None = None,
    ) -> None:
        self.function, self.refills_each_time, self.keep = function, refills_each_time, keep
        self.snapshot, self.check = Snapshot(), ReplayCheck(function)
        self.log = OpLog() if verify else None
        self.placeholders: list[weakref.ref[_Placeholder]] = []  # in the order of saving
        self.watcher: Watcher | None = None  # it is there while the forward pass runs
        self.calls_autograd = False  # does the function itself read what it has saved?

    @property
    def in_forward(self) -> bool:
        return self.watcher is not None

    def call(self, args: Args, kwargs: Kwargs) -> Output:
        """Returns the function's output. The graph keeps the arguments for the replay."""
        to_the_end = private.replays_run_to_the_end()

        # Each placeholder keeps `refill` alive, and so `holder`, whose node stores the arguments.
        def refill() -> None:
            self.replay(holder.grad_fn.saved_tensors, to_the_end=to_the_end)

        output, arguments = self.forward(args, kwargs, refill)
        holder = _SaveArguments.apply(_empty_tensor().requires_grad_(), *arguments)
        return output

    def forward(
        self, args: Args, kwargs: Kwargs, refill: Callable[[], object]
    ) -> tuple[Output, list[Tensor]]:
        """Returns the function's output, and the tensors that a replay needs as its arguments.

        Backward calls `refill()` when it finds a placeholder empty, and that has to call `replay`.
        """

        def pack(tensor: Tensor) -> _Placeholder:
            placeholder = _Placeholder(self, refill)
            with private.without_function_modes():
                placeholder.kept = keep and keep(tensor)
                # A buffer may change unseen after it was saved, so its digest cannot wait.
                is_steady = tensor.requires_grad or isinstance(private.view_base(tensor), Parameter)
                # On a GPU a digest needs memory, so it cannot wait until the budget is used up.
                reads = keep is not as_it_is or not (is_steady and tensor.is_cpu)
                is_workspace = watcher.may_be_a_workspace(tensor)
                self.check.note_saved(tensor, watcher.op, watcher.modules, is_workspace, reads)
            self.placeholders.append(weakref.ref(placeholder))
            return placeholder

        keep = self.keep
        with (
            without_compiler(),
            self.snapshot.capture(self.function, args, kwargs) as watcher,
            replaced(vars(self), "watcher", watcher),
            saved_tensors_hooks(pack, _Placeholder.unpack),
            self.log or nullcontext(),
        ):
            output = self.function(*args, **kwargs)
        self.check.returned = self.check.digests_of(output)
        if self.calls_autograd:
            self.forget()
        if self.placeholders and self.snapshot.missed_a_write():
            raise ReplayMismatch(
                "The function overwrote an argument inside TorchScript or an extension, where its "
                "old values cannot be saved for the replay. Make it clone that argument first."
            )
        arguments = self.snapshot.release_arguments()
        READERS[self] = tuple(self.snapshot.external)
        return output, arguments

    def may_read(self) -> bool:
        """Returns whether a replay may still come, which will read the weights again."""
        alive = filter(None, map(call, self.placeholders))
        return any(each.filling is None and (self.keep or not each.kept) for each in alive)

    def replay(
        self, arguments: Sequence[Tensor], *, fill: bool = True, to_the_end: bool = False
    ) -> Output | None:
        """Calls the function again, checks it, and with `fill` fills the placeholders.

        Returns the function's output with `to_the_end`. Otherwise the replay may stop at the last
        tensor that it saves, and return None.
        """
        log = None if self.log is None or self.in_forward else OpLog(expected=self.log.entries)
        if not self.in_forward and (log or self.snapshot.may_change_saved_tensors()):
            to_the_end = True
        digests: list[Digest] = []  # of the tensors that the replay has saved so far
        fillings: list[tuple[_Placeholder, Tensor, int]] = []
        has_stopped = False

        def pack(tensor: Tensor) -> Tensor | None:
            nonlocal has_stopped
            if has_stopped:  # the function has caught the exception
                raise _StopReplay
            tensor, n = copies.get(id(tensor), tensor), len(digests)
            digests.append(self.check.digest_again(n, tensor))
            # As autograd does, we keep a leaf itself, and any other tensor without its graph.
            kept = tensor if tensor.is_leaf else tensor.detach()
            if fill and n < len(self.placeholders) and (waiting := self.placeholders[n]()):
                fillings.append((waiting, kept, version(tensor)))
            if n + 1 == len(self.placeholders) and not to_the_end:
                # An op's scratch space may differ harmlessly. Then the output has to decide.
                differing_workspaces = self.check.require_same_saved(digests)
                has_stopped = self.in_forward or not differing_workspaces
                if has_stopped:
                    raise _StopReplay
            return kept if self.calls_autograd else None

        output = None
        with (
            without_compiler(),
            self.snapshot.restored(arguments) as (args, kwargs, copies),
            saved_tensors_hooks(pack, lambda tensor: tensor),
            log or nullcontext(),
        ):
            try:
                output = self.function(*args, **kwargs)
                returned = self.check.digests_of(output)  # before the objects in it are put back
            except (ReplayMismatch, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if not has_stopped:
                    raise self.check.explain_failure(digests, error) from error
        if log is not None:
            log.finish()
        if not has_stopped:
            self.check.require_same(digests, returned)
        for placeholder, tensor, seen in fillings:
            placeholder.filling = tensor, seen
        fillings.clear()
        return output

    def replay_so_far(self) -> None:
        """Replays the part that has run, for a function that calls autograd in its forward pass."""
        self.calls_autograd = True
        with ExitStack() as stack:
            for mode in filter(None, (self.watcher, self.log)):  # this is no part of that pass
                stack.enter_context(replaced(vars(mode), "is_paused", True))
            self.replay(self.snapshot.argument_values())

    def evict(self) -> None:
        """Forgets what it has kept. A tensor that was kept as it is gets its digest only now."""
        may_go = self.keep and not self.snapshot.may_change_saved_tensors()
        for n, reference in enumerate(self.placeholders if may_go else ()):
            if (placeholder := reference()) and (kept := placeholder.kept):
                if self.keep is as_it_is and self.check.saved[n].sums is None:
                    with private.without_function_modes():
                        self.check.saved[n] = self.check.digest_again(n, kept())
                placeholder.kept = None
        self.keep = None

    def forget(self) -> None:
        """Empties the placeholders."""
        for reference in self.placeholders:
            if placeholder := reference():
                placeholder.filling = None
