"""A checkpoint whose gradients, buffers and random state are those of the plain run.

Torch's own updates batch norm twice, replays spectral norm from the wrong vectors, misses a weight
that changed before backward, and fails on an in-place first op. `replay` has none of those gaps,
and all that is left to do here is to keep the arguments.

The one way in which tensors are forgotten and made again.

A `Run` calls a function and builds the ordinary autograd graph, but each tensor that is saved for
backward gives way to an empty placeholder. A replay calls the function again, and fills them in
the same order. Since the graph is the real one, `autograd.grad`, hooks and `retain_graph` work as
usual. The idea is that of torch's non-reentrant checkpoint. We add a `Snapshot`, which makes the
replay equal to the first run, and `checks` that it was.

Who keeps the arguments, and when a replay happens, is up to the owner: `checkpoint` or `executor`.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal.objects import Objects
from sparsegrad_lab._internal.state import gradients_set_aside, replaced, scratch_buffers
from sparsegrad_lab._internal.torch_private import (
    graph_is_retained,
    replays_run_to_the_end,
    uncompiled,
    version,
    view_base,
    without_compiler,
    without_dispatch_modes,
    without_function_modes,
)
from sparsegrad_lab.checkpointing.replay.checks import (
    Digest,
    OpLog,
    ReplayMismatch,
    differences,
    digest,
    place,
)
from sparsegrad_lab.checkpointing.replay.contexts import around_modules
from sparsegrad_lab.checkpointing.replay.snapshot import Snapshot, Watcher, unchanged, watch

Output = TypeVar("Output")


@uncompiled
def checkpoint(
    fn: Callable[..., Output], /, *args: Any, verify: bool = False, **kwargs: Any
) -> Output:
    """`fn(*args, **kwargs)`, keeping only the arguments. Backward runs it again for the rest.

    A replay that differs from the first run raises `ReplayMismatch`. That is judged by every entry
    that backward reads, up to rounding. `verify=True` compares every bit of every op, and is slow.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r:.80}")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    run, whole = Run(fn, verify=verify, forgets_again=True), replays_run_to_the_end()
    output, arguments = run.first(
        lambda: run.replay(saved.grad_fn.saved_tensors, whole=whole), args, kwargs
    )
    saved: Any = _Saved.apply(torch.empty(0, device="cpu", requires_grad=True), *arguments)
    return output


class _Saved(torch.autograd.Function):
    """Holds tensors the way autograd does, so an enclosing checkpoint can drop them in turn."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")


class _Placeholder:
    """Autograd deletes it after the backward step that reads it, and its tensor goes with it."""

    saved: Any = None  # a tensor and its version, once a replay has supplied it

    def __init__(self, run: "Run", refill: Callable[[], object]) -> None:
        self.run, self.refill = run, refill

    @uncompiled
    def fetch(self) -> Tensor:
        if self.saved is None:
            self.run.replay_so_far() if self.run.watcher else self.refill()
        tensor = unchanged(*self.saved)
        if self.run.forgets_again and not self.run.watcher and graph_is_retained():
            self.saved = None
        return tensor


class _Save(NamedTuple):
    placeholder: weakref.ref[_Placeholder]
    op: str | None
    modules: tuple[nn.Module, ...]
    # Otherwise it is an op's own aid: a mask, but maybe a workspace with unwritten parts.
    has_meaning: bool


class _Enough(Exception):
    """Ends a replay at the last tensor that is wanted of it."""


class Run:
    """One call of a function. With `forgets_again`, a retained graph does not keep its tensors."""

    def __init__(
        self, function: Callable[..., Any], *, verify: bool = False, forgets_again: bool = False
    ) -> None:
        self.function, self.forgets_again = function, forgets_again
        self.snapshot, self.log = Snapshot(), OpLog() if verify else None
        self.threads = torch.get_num_threads()  # with another number, sums round differently
        self.saves: list[_Save] = []
        self.digests: list[Digest] = []  # one for each save
        self.returned: list[Digest] = []
        self.watcher: Watcher | None = None  # during the first run
        self.differentiates = False  # the function reads what it saved, by autograd.grad

    def first(self, refill: Callable[[], object], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The result, and the tensors that `replay` needs. `refill()` has to call that."""

        def pack(tensor: Tensor) -> _Placeholder:
            placeholder, watcher = _Placeholder(self, refill), self.watcher
            assert watcher is not None
            with without_function_modes():
                has_meaning = tensor.requires_grad or watcher.knows(view_base(tensor))
                self.digests.append(digest(tensor))
            where = watcher.op, tuple(watcher.modules)
            self.saves.append(_Save(weakref.ref(placeholder), *where, has_meaning))
            return placeholder

        with ExitStack() as stack:
            stack.callback(setattr, self, "watcher", None)
            stack.enter_context(without_compiler())
            self.watcher = watch(stack, self.snapshot, self.function, args, kwargs)
            self.called, self.scripted = self.watcher.names, self.watcher.scripted
            stack.enter_context(saved_tensors_hooks(pack, _Placeholder.fetch))
            if self.log is not None:
                stack.enter_context(self.log)
            output = self.function(*args, **kwargs)
        self.returned = _digests_of(output, [])
        if self.differentiates:
            self.forget()
        if self.saves and self.snapshot.written_unseen():
            raise ReplayMismatch(
                "The function overwrote an argument inside TorchScript or an extension, where its "
                "old values cannot be put aside for a replay. Let it clone that argument first."
            )
        return output, self.snapshot.hand_over(with_graph="grad" in self.called)

    def state_bytes(self) -> int:
        """What it holds for a replay, apart from the arguments."""
        old = [known.old for known in self.snapshot.outside.values()]
        held = [*old, *(each.sums for each in self.digests + self.returned)]
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    def forget(self) -> None:
        for save in self.saves:
            if (placeholder := save.placeholder()) is not None:
                placeholder.saved = None

    def replay_so_far(self) -> None:
        """The function calls autograd itself, so its first run has to wait for a replay."""
        self.differentiates = True
        with ExitStack() as stack:
            stack.enter_context(replaced(vars(self.watcher), "is_on", False))
            if self.log is not None:
                stack.enter_context(replaced(vars(self.log), "paused", True))
            self.replay([known.values("grad" in self.called) for known in self.snapshot.arguments])

    def replay(self, arguments: list[Tensor], *, fill: bool = True, whole: bool = False) -> Any:
        """Returns the function's result if `whole`. Otherwise it may end at the last save."""
        unfinished, digests, found = self.watcher is not None, list[Digest](), list[Any]()
        log = None if self.log is None or unfinished else OpLog(self.log.entries)
        # What is saved may change afterwards: through `.data`, or as RReLU's noise is drawn.
        changes_later = not self.called.isdisjoint((".data", "rrelu", "rrelu_"))
        whole |= not unfinished and (log is not None or changes_later)
        stopped: list[bool] = []

        def pack(tensor: Tensor) -> Tensor | None:
            if stopped:  # the function caught the exception
                raise _Enough
            tensor = redirect.copies.get(id(tensor), tensor)
            with without_function_modes():
                digests.append(digest(tensor, *self.digests[len(digests) : len(digests) + 1]))
            kept = None
            if fill or self.differentiates:  # as autograd does, it holds a leaf itself
                kept = tensor if tensor.is_leaf else tensor.detach()
            if fill and len(digests) <= len(self.saves):
                wanted = self.saves[len(digests) - 1].placeholder() is not None
                found.append((kept, version(tensor)) if wanted else None)
            is_last = len(digests) == len(self.saves) and not whole
            if is_last and (not self._compare(digests) or unfinished):
                stopped.append(True)
                raise _Enough
            return kept if self.differentiates else None

        output = None
        with ExitStack() as stack:
            stack.enter_context(without_compiler())
            if torch.get_num_threads() != self.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            args, kwargs, redirect = self.snapshot.rewind(stack, arguments)
            for module in self.scripted:
                stack.enter_context(scratch_buffers(module))
            if "backward" in self.called:  # which must not add to a `.grad` twice
                stack.enter_context(gradients_set_aside(self.snapshot.leaves()))
            if redirect.copies:
                stack.enter_context(redirect)
                around_modules(stack)
            stack.enter_context(saved_tensors_hooks(pack, lambda tensor: tensor))
            if log is not None:
                stack.enter_context(log)
            try:
                output = self.function(*args, **kwargs)
                # The output is read now, before the objects in it are put back.
                returned = _digests_of(output, self.returned)
            except (ReplayMismatch, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if not stopped:
                    self._compare(digests)
                    raise ReplayMismatch(
                        f"The replay failed near {self._place(len(digests))}, with {error!r}."
                    ) from error
        if log is not None:
            log.finish()
        if not stopped:
            self._compare_ends(digests, returned)
        for save, saved in zip(self.saves, found, strict=False):
            if (placeholder := save.placeholder()) is not None:
                placeholder.saved = saved
        found.clear()
        return output

    def _place(self, i: int) -> str:
        if not self.saves:
            return getattr(self.function, "__name__", type(self.function).__name__)
        save = self.saves[min(i, len(self.saves) - 1)]
        return place(save.op, save.modules)

    def _compare(self, digests: list[Digest]) -> list[int]:
        """Raises on a sure difference. Returns those on which the function's result must decide."""
        with without_function_modes(), without_dispatch_modes():
            doubts = list(differences(self.digests, digests))
        for i in doubts:
            if digests[i][:2] != self.digests[i][:2]:
                raise ReplayMismatch(
                    f"The replay saved {digests[i]} where {self._place(i)} saved {self.digests[i]}."
                )
            if self.saves[i].has_meaning:
                raise ReplayMismatch(f"The replay gave {self._place(i)} other values.")
        return doubts

    def _compare_ends(self, digests: list[Digest], returned: list[Digest]) -> None:
        doubts = self._compare(digests)
        if len(digests) != len(self.saves):
            raise ReplayMismatch(
                f"The replay saved {len(digests)} tensors for backward, and the first run "
                f"{len(self.saves)}. They part at {self._place(len(digests))}."
            )
        with without_function_modes(), without_dispatch_modes():
            wrong = differences(self.digests + self.returned, digests + returned)
            same = len(returned) == len(self.returned) and all(i < len(digests) for i in wrong)
        if not same or (doubts and not returned):
            where = self._place(doubts[0] if doubts else len(digests))
            raise ReplayMismatch(f"The replay returned other values, from {where} on.")


def _digests_of(output: Any, first: list[Digest]) -> list[Digest]:
    """The digests of the output's tensors that take part in the gradient."""
    tensors: list[Tensor] = []
    with without_function_modes():
        Objects().note_arguments(output, tensors.append)
        tensors = [tensor for tensor in tensors if tensor.requires_grad]
        return [digest(tensor, *first[i : i + 1]) for i, tensor in enumerate(tensors)]
