"""Finding a model's blocks: the module calls that are worth forgetting and replaying.

A block that is replayed holds its arguments from forward to backward, and all that it saves during
its own backward. Large blocks are few, but each is large when its turn comes. Small ones hold many
arguments. So we start from the model's children, keep opening the kind of block that saves most,
and take the cut at which the sum is least. No name plays a part.

A row of bare layers in an `nn.Sequential` has no such blocks, so there we halve the row instead.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

from torch import nn

from sparsegrad_lab.checkpointing.budget.example_step import OutputLoss, example_step
from sparsegrad_lab.checkpointing.budget.recording import (
    Call,
    Piece,
    Recording,
    overwritten,
    size_of,
)

BETTER, MUCH_BETTER = 1.1, 1.4  # A finer cut has to lower the activations by such a factor.
NEGLIGIBLE = 0.02  # A block that saves this share of what the largest saves is left out.


def _halved(chain: Call, first: int, last: int, depth: int) -> Call:
    """Returns those children as one block, whose own children are its two halves."""
    row = chain.children[first:last]
    if len(row) == 1:
        return row[0]
    whole = Call(chain.name, chain.number, (slice, depth), row[0].arguments, row[0].start)
    whole.end, whole.part, whole.children = row[-1].end, (first, last), row
    whole.saves, whole.work = set().union(*(c.saves for c in row)), sum(c.work for c in row)
    before = [0, *accumulate(size_of(call.saves) for call in row)]
    safe = [i for i in range(1, len(row)) if not overwritten(row[i].arguments, row[i].start)]
    if safe:
        middle = first + min(safe, key=lambda i: abs(2 * before[i] - before[-1]))
        halves = (first, middle), (middle, last)
        whole.children = [_halved(chain, *ends, depth + 1) for ends in halves]
    return whole


def _group_rows(call: Call) -> None:
    for child in call.children:
        _group_rows(child)
    if call.chain == len(call.children):
        grouped, first = list[Call](), 0
        for is_bare, row in groupby(call.children, lambda c: not (c.children or c.holds_the_head)):
            last = first + len(members := [*row])
            grouped += [_halved(call, first, last, call.kind[1])] if is_bare else members
            first = last
        call.children = grouped


def _leaves(block: Call) -> list[Call]:
    """Returns the real calls that a block stands for."""
    return [leaf for child in block.children for leaf in _leaves(child)] if block.part else [block]


def _open(call: Call, kinds: set[Any]) -> Iterator[Call]:
    for child in call.children:
        if child.kind in kinds or child.holds_the_head or overwritten(child.arguments, child.end):
            yield from _open(child, kinds)
        elif child.inner:
            yield child


class Cut:
    """Some blocks, and what a step holds when all of them are replayed."""

    def __init__(self, recording: Recording, calls: list[Call]) -> None:
        self.recording, self.blocks = recording, calls
        least = NEGLIGIBLE * max((call.inner for call in calls), default=0)
        self._account()
        self.blocks = [call for call in calls if self._gain(call) > least]
        self._account()

    def _account(self) -> None:
        starts = [block.start for block in self.blocks]
        blocks, saves = {c for block in self.blocks for c in _leaves(block)}, self.recording.saves
        self.between = [(when, piece) for when, piece, inside in saves if blocks.isdisjoint(inside)]
        holds = [(block.start, piece) for block in self.blocks for piece in block.arguments]
        self.held: dict[Piece, int] = {}  # Each piece is held from this moment on.
        for moment, piece in sorted(holds + self.between, key=lambda pair: pair[0]):
            self.held.setdefault(piece, moment)
        self.following = dict(zip(self.blocks, [*starts[1:], self.recording.now], strict=False))

    def _gain(self, block: Call) -> int:
        """Returns what a replay saves. It holds arguments that autograd may have had no use for."""
        unsaved = block.arguments - self.recording.root.saves - self.recording.lasting
        own = (piece for piece in unsaved if self.held[piece] == block.start)
        copies = overwritten(block.arguments, block.start)
        return self.kept(block, block.saves) - size_of(own) - size_of(copies)

    def kept(self, block: Call, pieces: set[Piece]) -> int:
        """Returns how much more is held if this block keeps `pieces`, and is not replayed."""
        end, more = self.following[block], pieces - self.recording.lasting
        copies = overwritten(block.arguments & pieces, block.start)  # The replay holds one too.
        return size_of(p for p in more if self.held.get(p, end + 1) > end) + size_of(copies)

    def activations(self, until: int) -> int:
        """Returns the activations' peak, in a replay or at the moment `until` before the output."""
        held = _held_by(self.held)
        return max([held(until), *(held(block.start) + block.inner for block in self.blocks)])

    @cached_property
    def estimate(self) -> int:
        """Returns about the step's peak, without scratch space."""
        held = _held_by(self.held | dict.fromkeys(self.recording.lasting, 0))
        gradients = _running_total(self.recording.gradients.values())
        places = [(block.start, block.inner, block.saves) for block in self.blocks]
        places += [(0, 0, set()), *((moment, 0, {piece}) for moment, piece in self.between)]
        every = gradients(self.recording.now)
        return max(
            held(moment) + inner + every - gradients(moment) + max([0, *(p.bytes for p in saves)])
            for moment, inner, saves in places  # The last term is a gradient on its way.
        )


def _running_total(amounts: Iterable[tuple[int, int]]) -> Callable[[int], int]:
    """Returns a function that sums the (moment, bytes) pairs up to a moment."""
    ordered = sorted(amounts)
    moments, totals = [m for m, _ in ordered], [0, *accumulate(size for _, size in ordered)]
    return lambda moment: totals[bisect_right(moments, moment)]


def _held_by(since: dict[Piece, int]) -> Callable[[int], int]:
    """Returns a function that gives the bytes of the pieces that are held at a moment."""
    return _running_total((moment, piece.bytes) for piece, moment in since.items())


def cuts(recording: Recording, *, rows: bool = True) -> list[Cut]:
    """Returns the cuts of the model, coarse to fine. Without `rows`, every block is a module."""
    if rows:
        _group_rows(recording.root)
    kinds, found = set[Any](), list[Cut]()
    while True:
        calls = [*_open(recording.root, kinds)]
        found.append(Cut(recording, calls))
        closed = [call for call in calls if any(_open(call, set()))]
        if not closed:
            return found
        kinds.add(max(closed, key=lambda call: call.inner).kind)


def natural(found: list[Cut]) -> Cut:
    """Returns the cut that one would make by hand: a finer one has to earn its place."""
    until = max((block.end for cut in found for block in cut.blocks), default=0)
    best, *finer = [cut for cut in found if cut.blocks] or found
    for cut in finer:
        gain = best.activations(until) / max(cut.activations(until), 1)
        if gain > MUCH_BETTER or (gain > BETTER and cut.estimate <= best.estimate):
            best = cut
    return best


def find_blocks(model: nn.Module, inputs: Any, loss_fn: OutputLoss | None = None) -> list[str]:
    """Returns the names of the modules that are worth a checkpoint, in the order they run."""
    with example_step(model, inputs, loss_fn) as step:
        blocks = natural(cuts(Recording(step), rows=False)).blocks
    return list(dict.fromkeys(block.name for block in blocks))
