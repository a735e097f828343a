"""A plan is plain data, which a fitted model follows in every training step.

A chain's plan is a schedule, whose replays may be nested. Any other model keeps its own forward,
and the plan says what each block does when that calls it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Kwargs
from sparsegrad_lab._internal.units import format_bytes
from sparsegrad_lab.batches import scores
from sparsegrad_lab.checkpointing.budget.assumptions import Assumptions, by_name, warn
from sparsegrad_lab.checkpointing.budget.executor import ScheduledPass, in_turn
from sparsegrad_lab.checkpointing.budget.fitted import around_forward
from sparsegrad_lab.checkpointing.head.deferred import Head
from sparsegrad_lab.checkpointing.recompute import recompute
from sparsegrad_lab.checkpointing.replay.checkpoint import checkpoint
from sparsegrad_lab.checkpointing.schedule import Schedule, unfold

Forward = Callable[..., Any]

STORE, CHEAP, REPLAY = "store", "replay cheap ops", "replay all"
MAY_EXCEED = "so the step may exceed its budget"
MADE_WHOLE = (
    "the plan tiles the logits with their cross-entropy, but something else has read them, so the "
    "step may exceed its budget; give fit_budget the labels and the loss_fn that you train with"
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    head: Head | None = None  # if it is tiled
    keywords: dict[str, Any] = field(default_factory=dict)  # added to a call that leaves them out
    predicted_peak_bytes: int = 0
    assumed: Assumptions | None = None  # None while the plan is being measured

    def run(self, model: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        assumed, inputs = self.assumed, by_name(forward, args, kwargs)
        if assumed is not None and not (
            private.backward_pass() is None and assumed.check(model, inputs)
        ):
            assumed = None  # it has warned, or this is a replay
        if model.training or inputs.get("labels") is not None:  # and not in a decoding loop
            for key, value in self.keywords.items():
                if inputs.get(key) is None:
                    kwargs[key] = value
                elif inputs[key] != value and assumed:
                    warn(
                        f"the plan counts on {key}={value}, {MAY_EXCEED}; put {key} in its example"
                    )
        with ExitStack() as stack:
            if self.head is not None:
                on_read = partial(warn, MADE_WHOLE) if assumed else tuple
                stack.enter_context(self.head.deferred(model, on_read))
            output = self.forward(stack, model, forward, args, kwargs)
        if assumed is not None and type(found := scores(output)) is Tensor:
            assumed.watch_loss(found)
        return output

    def forward(
        self, stack: ExitStack, model: nn.Module, plain: Forward, args: Args, kwargs: Kwargs
    ) -> Any:
        raise NotImplementedError

    def rows(self) -> Iterator[tuple[str, str]]:
        raise NotImplementedError

    def __str__(self) -> str:
        rows = [*self.rows(), *([(self.head.weight, str(self.head))] if self.head else [])]
        rows += [(f"{key}={value}", "in a training step") for key, value in self.keywords.items()]
        width = max((len(name) for name, _ in rows), default=0)
        lines = (f"  {name:{width}}  {what}" for name, what in rows)
        return "\n".join(
            [f"Plan for a peak of {format_bytes(self.predicted_peak_bytes, 2)}", *lines]
        )

    __repr__ = __str__


def _only(input: Tensor) -> Tensor:
    return input


@dataclass(frozen=True, kw_only=True, repr=False)
class ChainPlan(Plan):
    names: tuple[str, ...]  # of the modules
    bounds: tuple[int, ...]  # stage i is modules[bounds[i] : bounds[i + 1]]; the rest just run
    schedule: Schedule
    example_shape: torch.Size

    def forward(
        self, stack: ExitStack, model: nn.Module, plain: Forward, args: Args, kwargs: Kwargs
    ) -> Any:
        modules, x = list(private.members(model).values()), _only(*args, **kwargs)
        stages = [in_turn(modules[a:b]) for a, b in pairwise(self.bounds)]
        return in_turn(modules[self.bounds[-1] :])(ScheduledPass(stages, self.schedule).forward(x))

    def rows(self) -> Iterator[tuple[str, str]]:
        runs = Counter(i for kind, i in self.schedule.actions if kind in ("forward", "record"))
        for i, (a, b) in enumerate(pairwise(self.bounds)):
            name = self.names[a] + f" to {self.names[b - 1]}" * (b - a > 1)
            yield name, {1: STORE, 2: REPLAY}.get(runs[i], f"{REPLAY}, {runs[i] - 1} times")


class Block(NamedTuple):
    name: str  # of a module
    number: int  # among that module's calls
    part: tuple[int, int] | None  # of its members, if it is a chain and the block is only those
    action: str

    def __str__(self) -> str:
        return (self.name or "model") + ("[{}:{}]".format(*self.part) if self.part else "")


def _cheaply(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with recompute():
        return forward(*args, **kwargs)


@dataclass(frozen=True, kw_only=True, repr=False)
class BlockPlan(Plan):
    blocks: tuple[Block, ...]
    calls: dict[str, int]  # how often each of their modules ran, with 0 for one that was skipped
    spans: dict[Block, range] | None = None  # if given, it gets each one's autograd nodes

    def forward(
        self, stack: ExitStack, model: nn.Module, plain: Forward, args: Args, kwargs: Kwargs
    ) -> Any:
        blocks, calls = defaultdict[tuple[str, int], list[Block]](list), Counter[str]()
        for block in self.blocks:
            if block.action != STORE:
                blocks[block[:2]].append(block)
        outside, hooks = [private.backward_pass()], private.innermost_pack_hook()

        def call(name: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if private.backward_pass() not in outside:  # in a replay
                return forward(*args, **kwargs)
            found = blocks.get((name, calls[name]))
            calls[name] += 1
            if calls[name] > self.calls.get(name, 1):
                found = [Block(name, 0, None, REPLAY)]
                warn(f"{name!r} runs more often than it did on the example, {MAY_EXCEED}")
            # Another checkpoint, such as the model's own, would replay the block without us.
            if not found or private.innermost_pack_hook() is not hooks:
                return forward(*args, **kwargs)
            if found[0].part is None:
                return self._follow(found[0], forward, args, kwargs)
            return self._in_parts(found, modules[name], _only(*args, **kwargs))

        modules = dict(model.named_modules())
        stack.callback(outside.clear)
        stack.enter_context(private.without_compiler())
        for name in (self.calls.keys() & modules.keys()) - {""}:
            around_forward(stack, modules[name], partial(call, name))
        return call("", plain, *args, **kwargs)

    def _follow(self, block: Block, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        first = private.next_node_number()
        if "verify" in kwargs:  # the block's, and not checkpoint's
            forward = partial(forward, verify=kwargs.pop("verify"))
        how: Any = _cheaply if block.action == CHEAP else checkpoint
        output = how(forward, *args, **kwargs)
        if self.spans is not None:
            self.spans[block] = range(first, private.next_node_number())
        return output

    def _in_parts(self, blocks: list[Any], chain: nn.Module, x: Any) -> Any:
        modules, done = [*private.members(chain).values()], 0
        for block in blocks:
            x = in_turn(modules[done : block.part[0]])(x)
            x = self._follow(block, in_turn(modules[slice(*block.part)]), (x,), {})
            done = block.part[1]
        return in_turn(modules[done:])(x)

    def rows(self) -> Iterator[tuple[str, str]]:
        again = {block.name for block in self.blocks if block.number}
        for block in self.blocks:
            yield f"{block}" + f", call {block.number + 1}" * (block.name in again), block.action

    @property
    def schedule(self) -> Schedule:
        """Returns the blocks as a chain's stages. Cheap ops do not show in it."""
        replays = [block.action == REPLAY for block in self.blocks] or [False]
        return unfold(len(replays), lambda i, j, _: (i + replays[i], None, None), None)
