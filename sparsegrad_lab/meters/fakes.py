"""Running a step without data, and entering the memory that it would take in a ledger.

A *fake tensor* has a shape, strides, a dtype and a device, but no values and no memory. Torch works
out the result of each op from those alone, and autograd and autocast treat it like any other.

The weights are fake, and so is all that is computed from them. But a model may look at its input to
choose a path, as one does that skips a mask with no padding. So a small result that depends on no
weight is computed for real, and the model takes the path that it would take in training.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import ELEMENTWISE, Args, Kwargs, facts, storage_of, written
from sparsegrad_lab._internal.state import RandomState, WeakIdDict, random_state, replaced
from sparsegrad_lab._internal.units import KIB, MIB
from sparsegrad_lab.batches import each_tensor
from sparsegrad_lab.meters.counting import Live
from sparsegrad_lab.meters.ledger import Block, Ledger

# Beyond these sizes a result is fake, even if its values are known. Masks and ids are integers.
MOST_FLOATS, MOST_INTEGERS, MOST_IN_ALL = 4 * MIB, 64 * MIB, 256 * MIB
NEEDS_VALUES = (
    "estimate runs the model on tensors without values, but the op {} needs values to give a shape "
    "or a Python number, as .item(), sparse layers and sparse tensors do. Use sg.measure instead"
)


class WithoutData(private.DispatchMode):
    """A dispatch mode that runs ops on fake tensors, and enters each new storage in `ledger`."""

    updating = False  # Whoever runs an optimizer sets this.

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.ledger, self.fakes = Ledger(device), private.fake_mode()
        self.blocks: dict[weakref.ref[Any], Block] = {}  # The keys are the live storages.
        self.dead: deque[weakref.ref[Any]] = deque()
        self.unknown: WeakIdDict[bool] = WeakIdDict()  # A fake op has written to these storages.
        self.real = Live()  # These results were computed, and do take memory.
        self.random = RandomState()  # It has the first state of each generator that an op is given.
        self.operand: Block | None = None  # This is the gradient that the last op added to, if any.

    def fake(self, x: Tensor) -> Tensor:
        """Returns a fake tensor like this one. One on the meta device gets the ledger's device."""
        if isinstance(x, private.FakeTensor):
            return x
        with private.without_dispatch_modes():
            like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        return private.FakeTensor(self.fakes, like, self.ledger.device if x.is_meta else x.device)

    def block_of(self, x: Tensor) -> Block | None:
        """Returns the block of a tensor that was made inside the mode."""
        return self.blocks.get(weakref.ref(storage_of(x)))

    def __torch_dispatch__(self, op: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # It hands over the result of `torch.tensor`.
            op = torch.ops.aten.clone.default
        if op.is_view or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        self.catch_up()
        phase, kind = "forward", "activations"
        if self.updating:
            phase, kind = "update", "scratch"
        elif private.backward_pass() is not None:
            phase, kind = "backward", "recomputed" if torch.is_grad_enabled() else "gradients"
        self.ledger.phase, (result, given) = phase, self._run(op, args, kwargs or {})
        old = {*map(storage_of, given)}
        for x in private.tensors_in([result]):
            if x.layout != torch.strided:
                raise ValueError(NEEDS_VALUES.format(op))
            if (storage := x.untyped_storage()) not in old and not self.block_of(x):
                block = Block(storage.nbytes() * (x.device == self.ledger.device), kind, "", phase)
                self.blocks[weakref.ref(storage, self.dead.append)] = self._enter(block, +1)
        if self.ledger.device.type == "cpu" and (size := _scratch(op, args, result)):
            self._enter(self._enter(Block(size, "scratch", "", phase), +1), -1)
        if op is torch.ops.aten.add.Tensor and kind == "gradients":
            is_whole = private.view_base(args[0]) is args[0] and args[0].shape == result.shape
            self.operand = self.block_of(args[0]) if is_whole else None
        return result

    def _run(self, op: Any, args: Args, kwargs: Kwargs) -> tuple[Any, list[Tensor]]:
        """Returns the op's result, and the tensors that it ran on."""
        if op is torch.ops.aten.index.Tensor:  # A mask with values tells the shape of the result.
            args = args[0], [part for index in args[1] for part in self._as_integers(index)]
        given, targets = private.tensors_in([args, kwargs]), written(op, args, kwargs)
        if any(x.layout != torch.strided for x in given):
            raise ValueError(NEEDS_VALUES.format(op))
        is_known = all(map(self._has_values, given))
        is_known &= all(map(self.block_of, targets))  # Nothing of the user's is overwritten.
        if not is_known and targets and targets[0] is args[0] and facts(op).mixing == ELEMENTWISE:
            self.unknown[storage_of(args[0])] = True  # Nothing else changes, so it need not run.
            return args[0], given
        fake_args, fake_kwargs = each_tensor(self.fake, (args, kwargs))
        try:
            with self.fakes, replaced(vars(private.FAKE_LOGGER), "disabled", True):
                result = _with_workspace(facts(op).name, args, op(*fake_args, **fake_kwargs))
            if not (is_known and all(map(self._is_small, private.tensors_in([result])))):
                for target in targets:
                    self.unknown[storage_of(target)] = True
                return result, private.tensors_in([fake_args, fake_kwargs])
        except private.NEEDS_VALUES:
            if not is_known and self.updating and facts(op).name == "_local_scalar_dense":
                return 0.5, []  # An optimizer reads a norm, on which no shape depends.
            if not is_known:
                raise ValueError(NEEDS_VALUES.format(op)) from None
        except RuntimeError as error:
            raise ValueError(f"the op {op} fails on tensors without data: {error}") from error
        if (generator := kwargs.get("generator")) is not None:
            self.random = random_state(generator) | self.random
        self.real.add(private.tensors_in([result := op(*args, **kwargs)]))
        return result, given

    def _is_small(self, x: Tensor) -> bool:
        most = MOST_FLOATS if x.is_floating_point() else MOST_INTEGERS
        return x.nbytes <= max(min(most, MOST_IN_ALL - self.real.bytes), KIB)

    def _as_integers(self, index: Any) -> Sequence[Any]:
        is_a_mask = index is not None and index.dtype is torch.bool and self._has_values(index)
        return index.nonzero(as_tuple=True) if is_a_mask else [index]

    def _has_values(self, x: Tensor) -> bool:
        return private.has_plain_memory(x) and not self.unknown.get(x.untyped_storage())

    def _enter(self, block: Block, sign: int, place: int | None = None) -> Block:
        entries = self.ledger.entries
        entries.insert(len(entries) if place is None else place, (self.ledger.phase, block, sign))
        return block

    def catch_up(self) -> None:
        """Enters the end of each block that was freed since the last op.

        Autograd adds to a gradient in place if nothing else holds it, but never under a dispatch
        mode. So an operand that ends right after such a sum is entered as ending just before it.
        """
        last = len(self.ledger.entries) - 1
        while self.dead:
            block = self.blocks.pop(self.dead.popleft())
            self._enter(block, -1, last if block is self.operand else None)
        self.operand = None


def _with_workspace(name: str, args: Args, result: Any) -> Any:
    """Returns the result. oneDNN's LSTM also keeps gates and states, which a fake op leaves out."""
    if name != "mkldnn_rnn_layer" or not args[-1]:
        return result
    size = 9 * result[0].nbytes + 6 * max(args[0].nbytes, result[0].nbytes)
    return *result[:3], result[3].new_empty(size)


def _scratch(op: Any, args: Args, result: Any) -> int:
    """Returns about the bytes that an op on a CPU takes for itself. Few take enough to matter.

    For a convolution, oneDNN copies the tensors into a layout with as many channels together as a
    vector register holds. Torch's own kernel instead lays out every patch of the input as a row.
    """
    if facts(op).cheap == "arithmetic" and isinstance(result, Tensor):  # It converts its operands.
        others = (x for x in private.tensors_in(args) if x.dtype != result.dtype)
        return sum(x.numel() * result.itemsize for x in others if x.dim())
    if (name := facts(op).name) == "mkldnn_rnn_layer_backward":
        return 5 * args[7].nbytes + 2 * (args[1].nbytes + args[2].nbytes)
    if name in ("bmm", "baddbmm") and result.itemsize == 2:  # It copies a factor that is broadcast.
        return sum(x.nbytes for x in args[-2:] if not x.stride(0))
    if name not in ("convolution", "convolution_backward"):
        return 0
    y, x, weight, _, *options = (result, *args) if name == "convolution" else args[:-1]
    is_transposed = options[3]
    if not private.runs_on_onednn(x, weight, options):
        patch, rows = math.prod(weight.shape[2:]), x if is_transposed else y
        return (patch > 1) * patch * weight.shape[1] * rows.nbytes // rows.shape[1]
    lanes = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    x_copy, y_copy = (t.nbytes // t.shape[1] * -(-t.shape[1] // lanes) * lanes for t in (x, y))
    if x.stride(1) == 1 and not x.is_contiguous():  # Its channels are last, and so together.
        x_copy = y_copy = 0
    elif x.shape[1] < lanes:
        x_copy = x.nbytes * (x.shape[1] > 3)  # It reads the colours of an image as they are.
    y_copy = y.nbytes if is_transposed and y.shape[1] <= 3 else y_copy
    if name == "convolution":
        return max(x_copy + weight.nbytes + y_copy - y.nbytes, y_copy + is_transposed * y.nbytes)
    sums = 4 * weight.numel() * (weight.itemsize < 4)  # It adds up narrow gradients in float32.
    return max(x_copy + y_copy + sums, weight.nbytes)
