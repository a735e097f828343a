"""Lesson 05 asks for the replay of a node, and for the number of reads that each node gets."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor

from sparsegrad_lab.exercises.exercise import Exercise, Observed, numbers
from sparsegrad_lab.exercises.verdict import Function, Wrong

Recipes = dict[str, tuple[Function, list[str]]]  # for each node, its op and its parents' names
Stored = dict[str, Tensor]


def retro_forward(name: str, recipes: Recipes, stored: Stored) -> Tensor:
    if name not in stored:
        op, parents = recipes[name]
        stored[name] = op(*(retro_forward(parent, recipes, stored) for parent in parents))
    return stored[name]


def _counting_replays(function: Function, name: str, recipes: Recipes, stored: Stored) -> Observed:
    """Returns the answer's result, and raises if it replays a node that it need not."""

    def counted(node: str, op: Function, *parents: Tensor) -> Tensor:
        runs[node] += 1
        return op(*parents)

    runs, there, needed = Counter[str](), set(stored), dict(stored)
    retro_forward(name, recipes, needed)
    watched = {node: (partial(counted, node, op), names) for node, (op, names) in recipes.items()}
    result = function(name, watched, stored)
    for node, count in runs.items():
        if node in there:
            raise Wrong(f"replayed {node!r}, which was already stored. Look in `stored` first.")
        if node not in needed:
            raise Wrong(
                f"replayed {node!r}, which {name!r} does not need. Compute a node's parents "
                "only if that node is needed and is not stored."
            )
        if count > 1:
            raise Wrong(f"replayed {node!r} {count} times. Put each result in `stored`.")
    return {"the result": result}


def _recipes() -> list[tuple[str, Recipes, Stored]]:
    x, y = numbers(2, 2, 4)
    chain: Recipes = {"a": (torch.neg, ["x"]), "b": (torch.relu, ["a"])}
    diamond: Recipes = {
        "a": (torch.sub, ["x", "y"]),
        "unread": (torch.exp, ["a"]),
        "b": (torch.sin, ["a"]),
        "c": (torch.cos, ["a"]),
        "d": (torch.sub, ["b", "c"]),
        "e": (torch.addcmul, ["d", "b", "d"]),
    }
    return [
        ("b", chain, {"x": x}),
        ("x", chain, {"x": x}),
        ("a", diamond, {"x": x, "y": y}),
        ("d", diamond, {"x": x, "y": y}),
        ("e", diamond, {"x": x, "y": y}),
        ("d", diamond, {"x": x, "y": y, "a": x - y}),
        ("d", diamond, {"x": x, "y": y, "b": (x - y).sin(), "c": (x - y).cos()}),
    ]


def _with_parents(order: Function) -> Function:
    """Returns `retro_forward` with each op's parents in another order."""
    return lambda name, recipes, stored: retro_forward(
        name, {node: (op, order(names)) for node, (op, names) in recipes.items()}, stored
    )


RETRO_FORWARD = Exercise(
    solution=retro_forward,
    observe=_counting_replays,
    cases=_recipes,
    hints=(
        "If `name` is in `stored`, return that tensor. If not, you need its parents' tensors, and "
        "they may be missing from `stored` too.",
        "Call `retro_forward` on each parent, and pass the results to the node's op. Put the op's "
        "result in `stored`, and return it.",
    ),
    mistakes={
        "The op gets its parents in the wrong order. Keep the order that the recipe gives.": [
            _with_parents(reversed),
            _with_parents(sorted),
        ]
    },
    errors={
        "KeyError": "A name was not found. A stored node may have no recipe, so look in stored "
        "first. A parent may not be stored yet, so compute it before you use it.",
        "not str": "A recipe lists the parents' names. Pass their tensors to the op instead.",
        "not list": "The op takes one argument for each parent, and not a list. Call op(*tensors).",
        "TypeError: addcmul": "An op may have any number of parents, and may have the same one "
        "twice. Pass all of them.",
    },
)


def n_required(parents: list[list[int]], recompute: list[bool], requests: list[int]) -> list[int]:
    counts = [requests.count(node) for node in range(len(parents))]
    for node in reversed(range(len(parents))):
        if counts[node] and recompute[node]:
            for parent in parents[node]:
                counts[parent] += 1
    return counts


def _counts_but(edges: Function, order: Function = reversed) -> Function:
    """Returns `n_required` where a node adds `edges(count, is_recompute)` to each parent."""

    def count(parents: list[list[int]], recompute: list[bool], requests: list[int]) -> list[int]:
        counts = [requests.count(node) for node in range(len(parents))]
        for node in order(range(len(parents))):
            for parent in parents[node]:
                counts[parent] += edges(counts[node], recompute[node])
        return counts

    return count


def _random_graph(size: int) -> tuple[list[list[int]], list[bool], list[int]]:
    parents = [[], *(torch.randperm(node)[:2].tolist() for node in range(1, size))]
    recompute = [False, *(torch.rand(size - 1) < 0.7).tolist()]
    return parents, recompute, torch.randint(size, (size // 2,)).tolist()


N_REQUIRED = Exercise(
    solution=n_required,
    cases=lambda: [
        ([[], [0], [1], [1], [2, 3]], [False, True, True, True, True], [1, 1, 2, 3]),
        ([[], [0], [1], [2], [3]], [False, False, True, True, True], [4]),
        *map(_random_graph, (6, 8, 10, 12)),
    ],
    hints=(
        "First count each node's requests. A node's count also depends on the later nodes that "
        "read it, so go from the last node to the first.",
        "Node i adds 1 to the count of each parent only if `recompute[i]` is true *and* its own "
        "count is above 0.",
    ),
    mistakes={
        "Only the requests are counted. A node that is replayed reads its parents, so add 1 to the "
        "count of each parent.": _counts_but(lambda *_: 0),
        "A Recompute node that nothing reads is never replayed. Add to a node's parents only if "
        "its own count is above 0.": _counts_but(lambda _, recompute: recompute),
        "A Computed node is stored, so it is never replayed. Add to the parents of node i only if "
        "recompute[i] is true.": _counts_but(lambda n, _: n > 0),
        "A node is replayed once, even if it is read many times. Add 1 to each parent, and not the "
        "node's whole count.": _counts_but(lambda n, recompute: n * recompute),
        "You go from the first node to the last, so you miss the nodes that only a later replay "
        "needs. Go from the last to the first.": (
            _counts_but(lambda n, recompute: n > 0 and recompute, order=iter)
        ),
        "A node that is requested twice is read twice. Count every request.": (
            lambda parents, recompute, requests: n_required(parents, recompute, [*{*requests}])
        ),
        "The requests themselves are not counted. Add 1 to a node's count for each request.": (
            lambda parents, recompute, requests: [
                count - requests.count(node)
                for node, count in enumerate(n_required(parents, recompute, requests))
            ]
        ),
    },
)
