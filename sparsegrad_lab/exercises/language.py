"""Lesson 10 asks for the logits' size, a loss in tiles, and the weights of micro-batches."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparsegrad_lab.exercises.exercise import (
    USE_TORCH,
    Case,
    Exercise,
    Observed,
    between,
    gradient,
    numbers,
)
from sparsegrad_lab.exercises.grid import sum_of_checkpoints
from sparsegrad_lab.exercises.verdict import Function, Wrong
from sparsegrad_lab.exercises.work import watch
from sparsegrad_lab.meters.memory import trace_memory

WORD_0 = "You treat a target of 0 as padding, but it is an ordinary token. Only -100 is padding."


def logit_bytes(samples: int, tokens: int, vocabulary: int) -> int:
    return 3 * 4 * samples * tokens * vocabulary


def _bytes_at(each: int) -> Function:
    return lambda samples, tokens, vocabulary: each * samples * tokens * vocabulary


LOGIT_BYTES = Exercise(
    solution=logit_bytes,
    cases=lambda: [(1, 2, 5), *((*size, between(6, 30)) for size in [(2, 3), (3, 2), (2, 4)])],
    hints=(
        "For each token of each sample, the logits have `vocabulary` numbers.",
        "A float32 takes 4 bytes, and three tensors of the logits' shape are in memory at the "
        "peak.",
    ),
    mistakes={
        "You count one tensor, but there are three: the log-probabilities, their gradient, and the "
        "gradient of the logits.": _bytes_at(4),
        "You count two tensors, but there are three. The backward pass reads the log-probabilities "
        "and their gradient while it writes the gradient of the logits.": _bytes_at(8),
        "You count four tensors, but there are three. The logits themselves are released before "
        "the peak, unless a variable still refers to them.": _bytes_at(16),
        "You count numbers, and not bytes. Each float32 takes 4 bytes, and there are three "
        "tensors.": [_bytes_at(1), _bytes_at(3)],
    },
)


def tiled_loss(h: Tensor, W: Tensor, targets: Tensor, size: int) -> Tensor:
    def one_tile(h: Tensor, W: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(h @ W.T, targets, reduction="sum")

    total: Tensor | int = 0
    for rows, wanted in zip(h.split(size), targets.split(size), strict=True):
        total = total + checkpoint(one_tile, rows, W, wanted, use_reentrant=False)
    return total / (targets != -100).sum()


def _real(targets: Tensor) -> Tensor:
    """Returns how many targets are not padding."""
    return (targets != -100).sum()


def _tiles_but(
    divisor: Function = lambda targets, tiles: _real(targets),
    tile_loss: Function = lambda y, t: F.cross_entropy(y, t, reduction="sum"),
    kept: Function = list,
    late: Sequence[int] = (),
) -> Function:
    """Returns `tiled_loss` with one of its steps replaced, or with a closure bug."""

    def loss(h: Tensor, W: Tensor, targets: Tensor, size: int) -> Tensor:
        tiles = kept([*zip(h.split(size), targets.split(size), strict=True)])
        total = sum_of_checkpoints(lambda rows, t: tile_loss(rows @ W.T, t), tiles, late, False)
        return total / divisor(targets, tiles)

    return loss


def _loss_case(rows: int, width: int, vocabulary: int, size: int) -> Case:
    targets = torch.randperm(rows) % vocabulary
    targets[1::3] = targets[4 * size : 5 * size] = -100  # a fifth tile is all padding
    targets[0] = 0  # a word like any other
    return numbers(rows, width), numbers(vocabulary, width), targets, size


def _loss_and_gradients(function: Function, h: Tensor, W: Tensor, *rest: object) -> Observed:
    loss = function(h.requires_grad_(), W.requires_grad_(), *rest)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise Wrong(
            f"must return one number that requires a gradient, got {loss!r:.80}\n{USE_TORCH}"
        )
    loss.backward()
    gradients = {"the gradient of h": gradient(h), "the gradient of W": gradient(W)}
    return gradients | {"the loss": loss.reshape(())}


def _holds_one_tile(function: Function) -> None:
    rows, width, vocabulary, size = 500, 4, 400, 32
    h, W, targets, _ = _loss_case(rows, width, vocabulary, size)
    # No row is padding, since an answer may leave such rows out of its products.
    step = partial(_loss_and_gradients, function, h, W, targets.abs(), size)
    if trace_memory(step).peak_bytes > 3 * rows * vocabulary:
        raise Wrong(
            "it uses too much memory at its peak, because cross_entropy saves every tile's "
            "log-probabilities for the backward pass. Put each tile in its own checkpoint, with "
            "both the product and the loss inside."
        )
    largest_tile = max(watch(step).products, default=0) / (2 * width * vocabulary)  # in rows
    if largest_tile and not size - 1 <= largest_tile <= size:
        raise Wrong(
            "its tiles do not have `size` rows each. Use split, whose argument is the size of a "
            "piece."
        )


TILED_LOSS = Exercise(
    solution=tiled_loss,
    observe=_loss_and_gradients,
    rule=_holds_one_tile,
    # The first has equal tiles, where the closure bug gives wrong numbers and no error.
    cases=lambda: [_loss_case(4, 2, 5, 2), _loss_case(11, 3, 7, 4), _loss_case(20, 4, 9, 3)],
    hints=(
        "Split `h` and `targets` into tiles of `size` rows. Do not split `W`, because the softmax "
        "of a row needs the logits of the whole vocabulary.",
        'Compute each tile\'s cross-entropy inside a checkpoint, with `reduction="sum"`, and add '
        "the results. At the end, divide by the number of targets that are not -100.",
    ),
    mistakes={
        "You take a mean in each tile, but the tiles have different numbers of targets. Use "
        'reduction="sum", and divide only once, at the end.': [
            _tiles_but(lambda _, tiles: len(tiles), F.cross_entropy),
            _tiles_but(lambda *_: 1, F.cross_entropy),
            _tiles_but(tile_loss=F.cross_entropy),
        ],
        "A tile that is all padding has no mean: 0 / 0 is NaN, and then the total is NaN too. Use "
        'reduction="sum".': _tiles_but(tile_loss=lambda y, t: _real(t) * F.cross_entropy(y, t)),
        "Your loop stops at a tile that is all padding, but later tiles may have targets. Go "
        "through all the tiles.": _tiles_but(
            kept=lambda tiles: [*takewhile(lambda tile: _real(tile[1]), tiles)]
        ),
        WORD_0: _tiles_but(lambda targets, _: (targets > 0).sum()),
        "Padding is counted when you divide. Count only the targets that are not -100.": (
            _tiles_but(lambda targets, _: len(targets))
        ),
        "This is the sum of the losses. Divide it by the number of targets that are not -100.": (
            _tiles_but(lambda *_: 1)
        ),
        "The last tile is missing when it has fewer than `size` rows. Include it too.": _tiles_but(
            kept=lambda tiles: [tile for tile in tiles if len(tile[1]) == len(tiles[0][1])]
        ),
        "Only the last tile is in your loss. Add the losses of all the tiles.": _tiles_but(
            kept=lambda tiles: tiles[-1:]
        ),
        "This is the closure bug: every replay uses the targets of the loop's last tile. Pass the "
        "targets to the checkpoint as an argument.": _tiles_but(late=[1]),
    },
    errors={
        "cannot be multiplied": "W has the shape (vocabulary, width), so the logits are h @ W.T.",
        "call numpy()": USE_TORCH,
    },
)


def loss_shares(targets: Tensor, size: int) -> Tensor:
    counts = torch.stack([(part != -100).sum() for part in targets.split(size)])
    return counts / counts.sum()


def _padded(*lengths: int) -> Tensor:
    """Returns the targets of texts that have these lengths, with padding after each."""
    targets = torch.randint(9, (len(lengths), max(lengths)))
    targets[0, 0] = 0  # a word like any other
    return targets.masked_fill(torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None], -100)


def _shares_by(count: Function, total: Function = lambda counts, _: counts.sum()) -> Function:
    """Returns `loss_shares` with another count for a micro-batch, or with another total."""

    def shares(targets: Tensor, size: int) -> Tensor:
        counts = torch.tensor([float(count(part)) for part in targets.split(size)])
        return counts / total(counts, targets)

    return shares


LOSS_SHARES = Exercise(
    solution=loss_shares,
    cases=lambda: [
        (_padded(4, 3, 1, 2), 2),
        *(
            (_padded(*(torch.randperm(7)[:samples] + 1).tolist()), size)
            for samples, size in [(5, 2), (3, 1), (6, 4)]
        ),
        (_padded(2, 5, 3).flip(1), 2),
    ],
    hints=(
        "A micro-batch's loss is a sum divided by its own number of targets. Which factor changes "
        "that to the same sum divided by the whole batch's number of targets?",
        "In each part of `targets.split(size)`, count the targets that are not -100. Divide each "
        "count by the total.",
    ),
    mistakes={
        "Your factors are all equal, but a micro-batch with more targets needs a larger factor. "
        "Count the targets that are not -100.": _shares_by(lambda _: 1),
        "This counts samples, or it includes padding. Count only the targets that are not -100.": (
            _shares_by(len)
        ),
        WORD_0: _shares_by(lambda part: (part > 0).sum()),
        "You stop counting at a text's first -100. Padding may come first in a text, so count "
        "every target that is not -100.": _shares_by(lambda part: (part != -100).cumprod(1).sum()),
        "Your micro-batches have the wrong sizes. Each must have `size` samples, and only the last "
        "may have fewer. Use split.": (
            lambda targets, size: loss_shares(
                targets, len(targets.chunk(len(targets.split(size)))[0])
            )
        ),
        "These are the counts of targets. Divide them by their sum.": (
            _shares_by(_real, lambda *_: 1)
        ),
        "You divide by a count that includes padding, so the factors do not add up to 1. Count "
        "only the targets that are not -100.": _shares_by(
            _real, lambda _, targets: targets.numel()
        ),
    },
)
