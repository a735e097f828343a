"""Whole answers as students write them: which pass, and what the others are told."""

import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

import sparsegrad_lab as sg
from sparsegrad_lab.exercises import NAMES, check, solution

checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
reentrant = partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
each_checkpoint = pytest.mark.parametrize("wrap", [checkpoint, reentrant, sg.checkpoint])


def passes(answer, name):
    verdict = check(answer, name)
    assert verdict.passed, verdict.message


def fault(answer, name):
    verdict = check(answer, name)
    assert not verdict.passed
    return verdict.message


def broken_rule(answer, name):
    message = fault(answer, name)
    assert message.startswith(f"{name} gets the right numbers, but ")
    return message


# Errors and usual mistakes


@pytest.mark.parametrize("name", [name for name in NAMES if name != "challenge"])
def test_an_error_on_a_later_case_is_shown_rather_than_a_guess_from_the_first(name):
    names, calls = {"torch": torch, "F": F, "checkpoint": torch.utils.checkpoint.checkpoint}, []
    exec(solution(name).data.removeprefix("```python\n").removesuffix("```"), names)

    def answer(*arguments):
        calls.append(arguments)
        if len(calls) > 1:
            raise LookupError("on a later case")
        return 2 * names[name](*arguments)

    assert "raised LookupError" in fault(answer, name)


def test_a_mistake_is_not_named_if_it_explains_only_the_cases_that_ran():
    def clipped_sum(g, x, norms, max_norm):
        return g.T @ x.view(len(x), 3)  # unclipped, and the first case alone has three inputs

    message = fault(clipped_sum, "clipped_sum")
    assert "raised RuntimeError" in message
    assert "Nothing is clipped" not in message


@pytest.mark.parametrize("moves", [lambda n: range(1, n - 1), lambda n: range(2, n)])
def test_a_loop_that_misses_a_move_is_told_the_range(moves):
    def T(n, c):
        best = 1 if n == 1 else math.inf
        for m in moves(n) if c else ():
            best = min(best, m + T(n - m, c - 1) + T(m, c))
        return best

    assert "range(1, n)" in fault(T, "T")


@pytest.mark.parametrize(
    ("kind", "add", "remove"),
    [(set, set.add, set.discard), (set, set.add, set.remove), (list, list.append, list.remove)],
)
def test_slots_that_start_without_x_0(kind, add, remove):
    def stored_bytes(actions, sizes):
        slots, totals = kind(), []
        for move, i in actions:
            if move in ("store", "free"):
                (add if move == "store" else remove)(slots, i)
            totals.append(sum(sizes[slot] for slot in slots))
        return totals

    assert "x_0 is stored from the start" in fault(stored_bytes, "stored_bytes")


def test_an_error_s_cause_is_not_guessed_from_the_line_that_raised():
    def T(n, c):
        return torch.empty(n)[n]

    message = fault(T, "T")
    assert "raised IndexError" in message
    assert "range(1, n)" not in message


def test_a_replay_behind_a_stored_node_is_needless():
    def retro_forward(name, recipes, stored):
        if name in recipes:
            op, parents = recipes[name]
            tensors = [retro_forward(parent, recipes, stored) for parent in parents]
            if name not in stored:
                stored[name] = op(*tensors)
        return stored[name]

    assert "'a', which 'd' does not need" in fault(retro_forward, "retro_forward")


def test_slots_that_are_kept_as_a_stack():
    def stored_bytes(actions, sizes):
        stack, totals = sizes[:1], []
        for move, i in actions:
            stack = (
                [*stack, sizes[i]] if move == "store" else stack[:-1] if move == "free" else stack
            )
            totals.append(sum(stack))
        return totals

    assert "may be an older one" in fault(stored_bytes, "stored_bytes")


@pytest.mark.parametrize("tie", [lambda i, a: i, lambda i, a: -i, lambda i, a: -a])
def test_a_front_by_sorting_must_put_the_more_accurate_of_two_runs_first(tie):
    def pareto_front(work, accuracy):
        runs = list(zip(work.tolist(), accuracy.tolist(), strict=True))
        front, best = [False] * len(runs), (0, 0)
        for i in sorted(range(len(runs)), key=lambda i: (runs[i][0], tie(i, runs[i][1]))):
            if runs[i][1] > best[1] or runs[i] == best:
                front[i], best = True, runs[i]
        return front

    by_accuracy = tie(0, 1) == -1
    assert ("is right" if by_accuracy else "whichever comes first") in check(pareto_front).message


# Other types, and rounding


@pytest.mark.parametrize(
    "convert",
    [
        list,
        torch.Tensor.double,
        torch.Tensor.tolist,
        torch.Tensor.to_sparse,
        lambda y: y.flip(0).numpy()[::-1],
        lambda y: tuple(y.numpy()),
        lambda y: [[[*map(Fraction, row)] for row in matrix] for matrix in y.tolist()],
    ],
)
def test_a_result_may_have_any_type_that_holds_its_numbers(convert):
    passes(lambda g, x: convert(torch.einsum("bo,bi->boi", g, x) * len(g)), "outer_products")
    assert "Multiply by that number" in fault(
        lambda g, x: convert(torch.einsum("bo,bi->boi", g, x)), "outer_products"
    )


def K_by_floats(g, Y_max, S_min, S_max, zeta, depth):
    Y = [math.fsum(map(abs, row)) for row in g.tolist()]
    shares = (np.interp(y, [0, max(Y_max, *Y)], [S_min, S_max]) * zeta**depth for y in Y)
    return [max(1, int(share * g.shape[1] + 0.5)) for share in shares]


def guarded_sampler(g, K, u):
    p = (K * F.normalize(g.abs(), 1, 0)).clamp(max=1)
    return g * (u < p) / (p + 1e-6)


@pytest.mark.parametrize(
    ("name", "answer", "seeds"),
    [
        ("gate_gradient", lambda g, x, W, _: (g * (x @ W.T)).sum(), [31, 456]),
        ("gate_gradient", lambda g, x, W, _: np.einsum("bo,bi,oi", g, x, W), [31, 372]),
        ("gate_gradient", lambda g, x, W, _: (g.T @ x).view(1, -1) @ W.flatten(), [0]),
        ("tinyprop_K", K_by_floats, range(100)),
        ("sampled", guarded_sampler, range(100)),
    ],
)
def test_a_right_answer_passes_where_a_sum_cancels_or_a_guard_shows(name, answer, seeds):
    assert [seed for seed in seeds if not check(answer, name, seed=seed)] == []


# tiled_loss


def summed(h, W, targets):
    return F.cross_entropy(h @ W.T, targets, reduction="sum")


@pytest.mark.parametrize(
    "tile",
    [
        lambda h, W, t: summed(h[t >= 0], W, t[t >= 0]),
        lambda h, W, t: summed(h.double(), W.double(), t),
        lambda h, W, t: F.cross_entropy((h[:, None] * W).sum(-1), t, reduction="sum"),
        lambda h, W, t: F.cross_entropy(h @ W.T, t) * (t >= 0).sum() if t.max() >= 0 else 0,
    ],
)
def test_a_loss_that_copes_with_a_tile_of_padding_passes(tile):
    def tiled_loss(h, W, targets, size):
        tiles = zip(h.split(size), targets.split(size), strict=True)
        return sum(checkpoint(tile, rows, W, t) for rows, t in tiles) / (targets >= 0).sum()

    passes(tiled_loss, "tiled_loss")


# tiled_linear


def tiled(product):
    return lambda x, tiles: sum(map(product, x.split(tiles[0].shape[1], dim=1), tiles))


@each_checkpoint
@pytest.mark.parametrize(
    "product",
    [F.linear, partial(torch.einsum, "bi,oi->bo"), lambda x, w: (x[:, None] * w).sum(-1)],
)
def test_a_checkpoint_for_each_tile_passes(wrap, product):
    passes(tiled(partial(wrap, product)), "tiled_linear")


@pytest.mark.parametrize("wrap", [checkpoint, sg.checkpoint])
def test_a_closure_that_binds_its_tile_passes(wrap):
    passes(tiled(lambda x, w: wrap(lambda x: x @ w.T, x)), "tiled_linear")


@each_checkpoint
def test_tiles_that_share_a_checkpoint_or_have_none_fail(wrap):
    def joined(x, tiles):
        return wrap(F.linear, x, torch.cat(tiles, dim=1))

    def around_the_loop(x, tiles):
        return wrap(lambda x, *tiles: tiled(F.linear)(x, tiles), x, *tiles)

    def first_only(x, tiles):
        return tiled(lambda x, w: wrap(F.linear, x, w) if w is tiles[0] else x @ w.T)(x, tiles)

    for answer in (joined, around_the_loop, first_only):
        assert "replays is 1 for 5 tiles" in broken_rule(answer, "tiled_linear")
    assert "replays nothing" in broken_rule(tiled(F.linear), "tiled_linear")
    beside = tiled(lambda x, w: wrap(torch.mul, x, torch.ones_like(x)) @ w.T)
    assert "never replayed" in broken_rule(beside, "tiled_linear")


def test_the_library_s_checkpoint_is_told_about_a_tile_s_closure():
    def tiled_linear(x, tiles):
        slices = zip(x.chunk(len(tiles), dim=1), tiles, strict=True)
        return sum(sg.checkpoint(lambda x: x @ w.T, part) for part, w in slices)  # noqa: B023

    assert "closure bug" in fault(tiled_linear, "tiled_linear")


# sliced_mlp


def term(x, U, c, D):
    return F.gelu(x @ U.T + c) @ D.T


def by_einsum(x, U, c, D):
    h = torch.einsum("bf,hf->bh", x, U) + c
    return torch.einsum("bh,fh->bf", h * (1 + torch.erf(h / 2**0.5)) / 2, D)


def sliced(one, cut=torch.split):
    return lambda x, U, c, D, size: sum(
        map(partial(one, x), cut(U, size, 0), cut(c, size, 0), cut(D, size, 1))
    )


def by_indices(tensor, size, dim):
    return [tensor.index_select(dim, i) for i in torch.arange(tensor.shape[dim]).split(size)]


@each_checkpoint
@pytest.mark.parametrize(("one", "cut"), [(term, torch.split), (by_einsum, by_indices)])
def test_a_checkpoint_for_each_slice_passes(wrap, one, cut):
    passes(sliced(partial(wrap, one), cut), "sliced_mlp")


@pytest.mark.parametrize(
    "cut",
    [
        torch.chunk,
        torch.tensor_split,
        lambda t, size, dim: t.chunk(t.shape[dim] // size, dim),
        lambda t, size, dim: t.chunk(math.ceil(t.shape[dim] / size), dim),
        lambda t, size, dim: t.split(32, dim),
    ],
)
def test_slices_of_another_size_fail(cut):
    assert "Use split" in broken_rule(sliced(partial(checkpoint, term), cut), "sliced_mlp")


@each_checkpoint
def test_slices_without_a_checkpoint_of_their_own_fail(wrap):
    def around_the_loop(x, U, c, D, size):
        return wrap(sliced(term), x, U, c, D, size)

    def in_pairs(x, U, c, D, size):
        return sliced(lambda *pair: wrap(sliced(term), *pair, size))(x, U, c, D, 2 * size)

    first_product = sliced(lambda x, U, c, D: F.gelu(wrap(F.linear, x, U, c)) @ D.T)
    for answer in (sliced(term), around_the_loop, first_product):
        assert "whole hidden layer" in broken_rule(answer, "sliced_mlp")
    assert "replays is 9 for 17 slices" in broken_rule(in_pairs, "sliced_mlp")


@each_checkpoint
@pytest.mark.parametrize("looked_up", ["start", "slices", "bias"])
def test_the_closure_bug_in_a_slice_is_named(wrap, looked_up):
    def sliced_mlp(x, U, c, D, size):
        def by_start(x, U, c, D):
            units = slice(start, start + size)
            return term(x, U[units], c[units], D[:, units])

        y = 0
        for start in range(0, len(U), size):
            u, b, d = U[start : start + size], c[start : start + size], D[:, start : start + size]
            if looked_up == "start":
                y = y + wrap(by_start, x, U, c, D)
            elif looked_up == "slices":
                y = y + wrap(lambda x: term(x, u, b, d), x)  # noqa: B023
            else:
                y = y + wrap(lambda x, u, d: term(x, u, b, d), x, u, d)  # noqa: B023
        return y

    assert "closure bug" in fault(sliced_mlp, "sliced_mlp")


# sum_of_rows


def dense(values, units, weight):
    return torch.zeros(len(values), len(weight)).scatter(1, units, values)


def gathered(units, weight):
    index = units[:, :, None].expand(-1, -1, weight.shape[1])
    return weight.expand(len(units), -1, -1).gather(1, index)


def row_by_row(values, units, weight):
    total = torch.zeros(len(values), weight.shape[1])
    for i, row in enumerate(units):
        for k, unit in enumerate(row):
            total[i] += values[i, k] * weight[unit]
    return total


@pytest.mark.parametrize(
    "answer",
    [
        row_by_row,
        lambda v, u, w: torch.einsum("bk,bki->bi", v, w[u]),
        lambda v, u, w: (v[:, None] @ gathered(u, w))[:, 0],
        lambda v, u, w: torch.stack([v[i] @ w.index_select(0, u[i]) for i in range(len(v))]),
        lambda v, u, w: F.embedding_bag(u, w, per_sample_weights=v, mode="sum"),
        lambda v, u, w: (F.embedding(u, w) * v[..., None]).sum(1).tolist(),
        lambda v, u, w: torch.sparse.mm(dense(v, u, w).to_sparse(), w),
        lambda v, u, w: dense(v, u, w)[:, u.unique()] @ w[u.unique()],
    ],
)
def test_a_sum_of_the_kept_rows_passes(answer):
    passes(answer, "sum_of_rows")


@pytest.mark.parametrize(
    "answer",
    [
        lambda v, u, w: dense(v, u, w) @ w,
        lambda v, u, w: dense(v, u, w).numpy() @ w.numpy(),
        lambda v, u, w: (dense(v, u, w)[:, :, None] * w).sum(1),
        lambda v, u, w: torch.einsum("bk,bko,oi->bi", v, F.one_hot(u, len(w)).float(), w),
        lambda v, u, w: sum(map(torch.outer, dense(v, u, w).T, w)),
        lambda v, u, w: (v[:, :, None] * gathered(u, w.clone())).sum(1),
    ],
)
def test_reading_all_the_rows_fails(answer):
    assert "rows of weight that were not kept" in broken_rule(answer, "sum_of_rows")


# block_product


def all_blocks_at_once(x, weight, layout):
    rows, columns = layout.nonzero().T
    parts = torch.einsum("snc,noc->sno", x.view(len(x), -1, weight.shape[1])[:, columns], weight)
    return torch.zeros(len(x), len(layout), weight.shape[1]).index_add(1, rows, parts).flatten(1)


def padded_blocks(x, weight, layout):
    b = weight.shape[1]
    return sum(
        F.pad(F.linear(x.split(b, 1)[c], W.clone()), (k * b, (len(layout) - k - 1) * b))
        for W, (k, c) in zip(weight, layout.nonzero().tolist(), strict=True)
    )


def filled_in(weight, layout):
    blocks = torch.zeros(*layout.shape, *weight.shape[1:]).index_put((layout,), weight)
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)


def by_a_sparse_tensor(x, weight, layout):
    rows, size = layout.to_sparse_csr(), (len(layout) * weight.shape[1], x.shape[1])
    return (torch.sparse_bsr_tensor(rows.crow_indices(), rows.col_indices(), weight, size) @ x.T).T


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("answer", [all_blocks_at_once, padded_blocks, by_a_sparse_tensor])
def test_a_product_of_the_stored_blocks_passes(answer):
    passes(answer, "block_product")


@pytest.mark.parametrize("multiply", [F.linear, lambda x, W: x.numpy() @ W.numpy().T])
def test_a_dense_weight_with_zero_blocks_fails(multiply):
    message = broken_rule(lambda x, w, layout: multiply(x, filled_in(w, layout)), "block_product")
    assert "fills in the missing blocks" in message


# sample_norms and clipped_sum


@pytest.mark.parametrize(
    "answer",
    [
        lambda g, x: g.norm(dim=1) * F.pad(x, (0, 1), value=1).norm(dim=1),
        lambda g, x: [math.hypot(a.norm() * b.norm(), a.norm()) for a, b in zip(g, x, strict=True)],
        lambda g, x: (torch.einsum("bo,bi,bo,bi->b", g, x, g, x) + (g * g).sum(1)).sqrt(),
        lambda g, x: (g @ g.T * (x @ x.T + 1)).diag().sqrt(),
        lambda g, x: np.linalg.norm(g, axis=1) * np.sqrt(np.einsum("bi,bi->b", x, x) + 1),
    ],
)
@pytest.mark.parametrize("optimized", [False, True])
def test_norms_from_the_factors_pass(answer, optimized):
    with torch.backends.opt_einsum.flags(optimized and torch.backends.opt_einsum.is_available()):
        passes(answer, "sample_norms")


def clipped(total):
    return lambda g, x, norms, max_norm: total((max_norm / norms).clamp(max=1), g, x)


@pytest.mark.parametrize(
    "total",
    [
        lambda c, g, x: torch.einsum("bo,bi,b->oi", g, x, c),
        lambda c, g, x: g.T @ c.diag() @ x,
        lambda c, g, x: torch.stack([c[b] * g[b] for b in range(len(g))], dim=1) @ x,
        lambda c, g, x: torch.stack([(c * column) @ x for column in g.T]),
        lambda c, g, x: ((g.numpy().T * c.numpy()) @ x.double().numpy()).tolist(),
    ],
)
def test_a_clipped_sum_from_the_factors_passes(total):
    passes(clipped(total), "clipped_sum")


@pytest.mark.parametrize(
    "outer",
    [
        lambda g, x: g[:, :, None] * x[:, None],
        lambda g, x: g[:, :, None] @ x[:, None],
        partial(torch.einsum, "bo,bi->boi"),
        torch.vmap(torch.outer),
        lambda g, x: torch.from_numpy(np.einsum("bo,bi->boi", g, x)),
        partial(map, torch.outer),  # one at a time
    ],
)
def test_building_the_outer_products_fails(outer):
    def sample_norms(g, x):
        return torch.stack([each.norm() for each in outer(g, x)]).hypot(g.norm(dim=1))

    assert "builds the outer products" in broken_rule(sample_norms, "sample_norms")
    answer = clipped(lambda c, g, x: sum(map(torch.mul, c, outer(g, x))))
    assert "builds the outer products" in broken_rule(answer, "clipped_sum")


# grouped_gradient


def grouped(product, cut=torch.split):
    def answer(pairs, size):
        groups = ([pairs[i] for i in group] for group in cut(torch.arange(len(pairs)), size))
        return sum(product(*map(torch.cat, zip(*group, strict=True))) for group in groups)

    return answer


@pytest.mark.parametrize(
    "product",
    [
        partial(torch.einsum, "bo,bi->oi"),
        partial(torch.tensordot, dims=([0], [0])),
        lambda g, x: F.linear(x.T, g.T).T,
    ],
)
def test_one_product_for_each_group_passes(product):
    passes(grouped(product), "grouped_gradient")


def test_products_that_cannot_be_counted_are_told_to_use_torch():
    in_numpy = grouped(lambda g, x: g.numpy().T @ x.numpy())
    assert "Use torch's @" in broken_rule(in_numpy, "grouped_gradient")


def test_an_answer_may_use_up_its_list_of_pairs():
    def grouped_gradient(pairs, size):
        taken = [pairs.pop(0) for _ in range(len(pairs))]
        return grouped(lambda g, x: g.T @ x)(taken, size)

    passes(grouped_gradient, "grouped_gradient")


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (lambda steps, size: [steps], "products is 1"),
        (torch.chunk, "products is 1"),
        (lambda steps, size: steps.tensor_split(math.ceil(len(steps) / size)), "wrong sizes"),
    ],
)
def test_other_groups_fail(cut, reason):
    assert reason in broken_rule(grouped(lambda g, x: g.T @ x, cut), "grouped_gradient")
