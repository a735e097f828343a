"""Lesson 04 asks for a checkpoint around each tile of a layer, and each slice of an MLP."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from sparsegrad_lab.exercises.exercise import USE_TORCH, Exercise, Observed, gradient, numbers
from sparsegrad_lab.exercises.verdict import Function, Wrong
from sparsegrad_lab.exercises.work import Work, watch
from sparsegrad_lab.meters.memory import trace_memory

CLOSURE = (
    "A replay used other values than the first run did. This is the closure bug. Pass "
    "everything that changes in the loop to the checkpoint as an argument."
)


def _step(function: Function, *arguments: object) -> Tensor:
    """Runs the function and a backward pass through it, and returns its output."""
    y = function(*arguments)
    if not (isinstance(y, Tensor) and y.requires_grad):
        raise Wrong(f"must return one tensor that requires a gradient, got {y!r:.80}\n{USE_TORCH}")
    y.backward(torch.linspace(-1, 2, y.numel()).view_as(y))
    return y


def _work(function: Function, *arguments: object) -> Work:
    with set_checkpoint_early_stop(False):  # or a replay would stop just before its last product
        return watch(partial(_step, function, *arguments))


def sum_of_checkpoints(
    term: Function, pieces: Iterable[Sequence[Tensor]], late: Sequence[int], reentrant: bool
) -> Tensor | int:
    """Returns the sum of `term(*piece)` over the pieces, with a checkpoint around each.

    The arguments at the places `late` have the closure bug: a replay gets the last piece's.
    """

    def looking_up(*given: Tensor) -> Tensor:
        return term(*(piece[i] if i in late else value for i, value in enumerate(given)))

    y: Tensor | int = 0
    for piece in pieces:
        y = y + checkpoint(looking_up, *piece, use_reentrant=reentrant)
    return y


def tiled_linear(x: Tensor, tiles: Sequence[Tensor]) -> Tensor | int:
    y: Tensor | int = 0
    for x_slice, weight in zip(x.chunk(len(tiles), dim=1), tiles, strict=True):
        y = y + checkpoint(F.linear, x_slice, weight, use_reentrant=False)
    return y


def _tiles_closing_over(*late: int, reentrant: bool) -> Function:
    """Returns `tiled_linear` with the closure bug in x_slice (0), in the weight (1) or in both."""
    return lambda x, tiles: sum_of_checkpoints(
        F.linear, zip(x.chunk(len(tiles), dim=1), tiles, strict=True), late, reentrant
    )


def _tiles_gradients(function: Function, x: Tensor, tiles: list[Tensor]) -> Observed:
    y = _step(function, x.requires_grad_(), [tile.requires_grad_() for tile in tiles])
    weight = torch.cat([gradient(tile) for tile in tiles], dim=1)
    return {"the output": y, "the gradient of the tiles": weight, "the gradient of x": gradient(x)}


def _replays_each_tile(function: Function) -> None:
    # More tiles than outputs, so that no other way of cutting the layer gives as many replays.
    x, *tiles = (leaf.requires_grad_() for leaf in (numbers(2, 15), *numbers(5, 2, 3)))
    work, advice = _work(function, x, tiles), "Keep a checkpoint around each tile's product"
    if not work.replays:
        raise Wrong(f"it replays nothing. {advice}, and fix its arguments.")
    if len(work.replays) < len(tiles):
        raise Wrong(
            f"its number of replays is {len(work.replays)} for {len(tiles)} tiles. {advice}, so "
            "that the backward pass replays one tile at a time."
        )
    if sum(work.replays) < sum(work.products):
        raise Wrong(f"some of its products are never replayed. {advice}.")


TILED_LINEAR = Exercise(
    solution=tiled_linear,
    observe=_tiles_gradients,
    rule=_replays_each_tile,
    cases=lambda: [
        (numbers(batch, count * width), list(numbers(count, out, width)))
        for batch, count, out, width in [(2, 3, 2, 2), (5, 2, 4, 3), (3, 4, 3, 3)]
    ],
    hints=(
        "The backward pass calls the function `tile` again, after the loop has ended. Which value "
        "does `weight` have then?",
        "A checkpoint saves its *arguments* for the replay. Pass the weight as one of them.",
    ),
    mistakes={
        "This is the silent bug: every replay uses the loop's last weight. So the gradient of x is "
        "wrong in every slice except the last. Pass the weight to the checkpoint as an argument.": (
            _tiles_closing_over(1, reentrant=False)
        ),
        "This is the original bug: every replay uses the loop's last weight, so that weight "
        "receives the gradients of all the tiles. Pass it to the checkpoint as an argument.": (
            _tiles_closing_over(1, reentrant=True)
        ),
        "Every replay uses the loop's last x_slice. This is the closure bug again. Pass both "
        "x_slice and the weight to the checkpoint as arguments.": [
            _tiles_closing_over(*late, reentrant=reentrant)
            for late in [(0,), (0, 1)]
            for reentrant in (False, True)
        ],
        "Only the last tile is in your output. Add the products of all the tiles.": (
            lambda x, tiles: tiled_linear(x.chunk(len(tiles), dim=1)[-1], tiles[-1:])
        ),
        "A transpose is missing. A tile has a row for each output, so multiply by weight.T, as "
        "F.linear does.": lambda x, tiles: tiled_linear(x, [tile.T for tile in tiles]),
    },
    errors={"ReplayMismatch": CLOSURE, "call numpy()": USE_TORCH},
)


def sliced_mlp(x: Tensor, U: Tensor, c: Tensor, D: Tensor, size: int) -> Tensor | int:
    def one_slice(x: Tensor, U: Tensor, c: Tensor, D: Tensor) -> Tensor:
        return F.linear(F.gelu(F.linear(x, U, c)), D)

    slices = zip(U.split(size), c.split(size), D.split(size, dim=1), strict=True)
    return sum(checkpoint(one_slice, x, *weights, use_reentrant=False) for weights in slices)


def _slices_but(
    term: Function = lambda x, U, c, D: F.gelu(x @ U.T + c) @ D.T,
    late: Sequence[int] = (),
    reentrant: bool = False,
    kept: Function = list,
) -> Function:
    """Returns `sliced_mlp` with another `term`, a closure bug, or only the slices in `kept`."""

    def mlp(x: Tensor, U: Tensor, c: Tensor, D: Tensor, size: int) -> Tensor | int:
        slices = [*zip(U.split(size), c.split(size), D.split(size, dim=1), strict=True)]
        return sum_of_checkpoints(partial(term, x), kept(slices), late, reentrant)

    return mlp


def _mlp_gradients(
    function: Function, x: Tensor, U: Tensor, c: Tensor, D: Tensor, size: int
) -> Observed:
    leaves = {"x": x, "U": U, "c": c, "D": D}
    y = _step(function, *(leaf.requires_grad_() for leaf in leaves.values()), size)
    return {"the output": y} | {
        f"the gradient of {name}": gradient(t) for name, t in leaves.items()
    }


def _mlp(batch: int, features: int, hidden: int) -> list[Tensor]:
    shapes = (batch, features), (hidden, features), (hidden,), (features, hidden)
    return [numbers(*shape) for shape in shapes]


def _holds_one_slice(function: Function) -> None:
    batch, features, size, widths = 512, 8, 60, [60] * 16 + [6]
    arguments = *(leaf.requires_grad_() for leaf in _mlp(batch, features, sum(widths))), size
    advice = "Put each slice in its own checkpoint, with both of its products inside."
    if trace_memory(partial(_step, function, *arguments)).peak_bytes > 4 * batch * sum(widths):
        raise Wrong(f"the whole hidden layer is in memory at its peak. {advice}")
    work = _work(function, *arguments)
    if set(work.products) - {2 * batch * features * width for width in widths}:
        raise Wrong(
            "its slices do not have `size` hidden units each. Use split on U, c and D. Its "
            "argument is the size of a piece, while that of chunk or tensor_split is the number of "
            "pieces."
        )
    if 0 < len(work.replays) < len(widths):  # a backward pass written by hand needs none
        raise Wrong(
            f"its number of replays is {len(work.replays)} for {len(widths)} slices. {advice}"
        )


SLICED_MLP = Exercise(
    solution=sliced_mlp,
    observe=_mlp_gradients,
    rule=_holds_one_slice,
    # The first has square and equal slices, where a slip gives wrong numbers and no error.
    cases=lambda: [(*_mlp(3, 2, 4), 2), (*_mlp(4, 3, 11), 4), (*_mlp(6, 5, 24), 3)],
    hints=(
        "Each hidden unit has a *row* of `U`, an entry of `c` and a *column* of `D`. Cut all three "
        "into slices with `split`.",
        "Write a function of `(x, U, c, D)` for one slice. Call it through `checkpoint` for each "
        "slice, and add the results. Pass the slices as arguments, to avoid the closure bug.",
    ),
    mistakes={
        "This is the closure bug: every replay uses the loop's last slice. Pass the slices of U, c "
        "and D to the checkpoint as arguments.": [
            _slices_but(late=late, reentrant=reentrant)
            for count in (3, 2, 1)
            for late in combinations(range(3), count)
            for reentrant in (False, True)
        ],
        "The last slice is missing when it has fewer than `size` hidden units. Include it too.": (
            _slices_but(
                kept=lambda slices: [each for each in slices if len(each[0]) == len(slices[0][0])]
            )
        ),
        "Only the last slice is in your output. Add the results of all the slices.": _slices_but(
            kept=lambda slices: slices[-1:]
        ),
        "U is not transposed. A slice of U has the shape (size, features), so use x @ U.T.": (
            _slices_but(lambda x, U, c, D: F.gelu(x @ U + c) @ D.T)
        ),
        "D is not transposed. A slice of D has the shape (features, size), so multiply by D.T.": (
            _slices_but(lambda x, U, c, D: F.gelu(x @ U.T + c) @ D)
        ),
        "Both transposes are missing. Multiply by U.T and by D.T, as F.linear does.": _slices_but(
            lambda x, U, c, D: F.gelu(x @ U + c) @ D
        ),
        "The bias c is missing. Add it before GELU.": (
            _slices_but(lambda x, U, c, D: F.gelu(x @ U.T) @ D.T)
        ),
        "The bias c is added after GELU. Add it before GELU.": _slices_but(
            lambda x, U, c, D: (F.gelu(x @ U.T) + c) @ D.T
        ),
        "That is GELU's approximation by tanh. Use the exact one, F.gelu.": _slices_but(
            lambda x, U, c, D: F.gelu(x @ U.T + c, approximate="tanh") @ D.T
        ),
        "GELU is missing. Apply F.gelu between the two products.": _slices_but(
            lambda x, U, c, D: (x @ U.T + c) @ D.T
        ),
    },
    errors={
        "call numpy()": USE_TORCH,
        "CheckpointError": CLOSURE,
        "ReplayMismatch": CLOSURE,
        "cannot be multiplied": "A slice of U must have the shape (size, features), and a slice of "
        "D (features, size). So split D along dim=1, and multiply by U.T and by D.T.",
    },
)
