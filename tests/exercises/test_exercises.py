"""The answers here are written apart from the library's solutions and its lists of mistakes."""

import ast
import html
from functools import cache, partial
from pathlib import Path

import nbformat
import peft
import pytest
import torch
import torch.nn.functional as F
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.checkpointing.schedule import Chain, Machine, Stage
from sparsegrad_lab.exercises import NAMES, check, hint, solution
from sparsegrad_lab.handouts.course import HIDDEN_SEEDS
from sparsegrad_lab.labs._shared.recipe import with_frozen_body
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.reference.tiled_loss import TiledLoss
from sparsegrad_lab.sparse.paths import force_path

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))[1:]
each_exercise = pytest.mark.parametrize("name", NAMES)


@cache
def lesson_at(path):
    return nbformat.read(path, 4)


def cells(path):
    return [cell.source for cell in lesson_at(path).cells if cell.cell_type == "code"]


def exercises_in(path):
    return [name for name in NAMES if any(f"\ncheck({name})" in cell for cell in cells(path))]


def as_in_the_lesson(name, edit=None):
    """The stub, or `edit` of the solution as it is shown, with only the lesson's own imports."""
    (lesson,) = (cells(path) for path in LESSONS if name in exercises_in(path))
    names = {}
    for node in ast.parse(lesson[0]).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node), names)
    assert "torch" in names
    (stub,) = (cell for cell in lesson if f"\ncheck({name})" in cell)
    shown = solution(name).data.removeprefix("```python\n").removesuffix("```")
    assert stub.splitlines()[0] == shown.splitlines()[0]
    exec(edit(shown) if edit else stub.replace(f"check({name})", ""), names)
    return names[name]


def test_each_lesson_has_two_or_three_or_else_the_challenge():
    found = [*map(exercises_in, LESSONS)]
    assert found.pop(8) == ["challenge"]
    assert [len(names) in (2, 3) for names in found] == [True] * 12


@each_exercise
def test_the_solution_passes_when_pasted_in(name):
    rng = torch.get_rng_state()
    with torch.no_grad():
        verdict = check(as_in_the_lesson(name, edit=str))
    assert verdict.passed, verdict.message
    assert verdict.png.startswith(b"\x89PNG")
    assert torch.equal(torch.get_rng_state(), rng)


@each_exercise
def test_no_lesson_stores_the_solution(name):
    body = [line.strip() for line in solution(name).data.splitlines()[2:-1]]
    longest = max(body, key=len)
    notebooks = map(lesson_at, LESSONS)
    # The whole method, which follows the exercises on purpose, may share a line with an answer.
    cells = [c for book in notebooks for c in book.cells if not c.source.startswith("show_source(")]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    texts = [text for output in outputs for text in output.get("data", {}).values()]
    assert any(hint(name).data in text for text in texts)
    assert not any(longest in text for text in texts)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "challenge"])
def test_the_hidden_seeds_pass_the_solution_and_not_an_answer_learnt_by_heart(name):
    right, learnt = as_in_the_lesson(name, edit=str), {}

    def by_heart(*case):
        """The result for the first case that had these sizes."""
        sizes = repr([x if isinstance(x, int) else getattr(x, "shape", None) for x in case])
        return learnt.setdefault(sizes, right(*case)) if learning else learnt[sizes]

    learning = True
    check(by_heart, name)
    learning = False
    assert [check(right, name, seed=seed).passed for seed in HIDDEN_SEEDS] == [True, True]
    assert not all(check(by_heart, name, seed=seed) for seed in HIDDEN_SEEDS)


@each_exercise
def test_the_stub_fails_and_still_draws_what_is_wanted(name):
    verdict = check(as_in_the_lesson(name))
    started = {"tiled_linear": "silent bug", "challenge": "peak is too high"}
    assert not verdict.passed
    assert started.get(name, "not written yet") in verdict.message
    assert verdict.png


# One slip in the solution each: (exercise, old text, new text, part of the message).
SLIPS = [
    ("saved_bytes", "4 * (", "(", "4 bytes"),
    ("saved_bytes", "images + ", "", "images are missing"),
    ("saved_bytes", "2 * batch", "batch", "right for ReLU"),
    ("saved_bytes", "784", "28", "gives 912, and should give 3936"),
    ("saved_bytes", "images + ", "images + batch * width + ", "too many"),
    ("saved_bytes", "images + ", "images + batch * 10 + ", "head's output"),
    ("saved_bytes", "return 4", "return 4 / batch", "one sample"),
    ("replay", "backward(g)", "backward(g, inputs=[x, segment[0].weight])", "'0.bias'"),
    ("replay", "with torch.enable_grad():", "if True:", "Use torch.enable_grad"),
    ("replay", "backward(g)", "sum().backward()", "ignores g"),
    ("replay", "backward(g)", "backward()", "needs the output gradient"),
    (
        "replay",
        "segment(x).backward(g)",
        "return torch.autograd.grad(segment(x), x, g)[0]",
        "parameters got no",
    ),
    ("replay", "return x.grad", "", "returned None"),
    ("replay", "x = x.detach().requires_grad_()", "x.retain_grad()", "Detach x"),
    ("tiled_linear", "F.linear, x_slice, weight", "lambda x: x @ weight.T, x_slice", "silent bug"),
    (
        "tiled_linear",
        "F.linear, x_slice, weight, use_reentrant=False",
        "lambda x: x @ weight.T, x_slice, use_reentrant=True",
        "original bug",
    ),
    ("tiled_linear", "F.linear, x_slice,", "lambda w: x_slice @ w.T,", "last x_slice"),
    ("tiled_linear", "F.linear, x_slice, weight", "lambda: x_slice @ weight.T", "last x_slice"),
    ("tiled_linear", "F.linear", "torch.mm", "multiply by weight.T"),
    ("tiled_linear", "y = y + ", "y = ", "Add the products"),
    ("sliced_mlp", "F.linear(x, U, c)", "x @ U + c", "x @ U.T"),
    ("sliced_mlp", ", D)\n", ", D.T)\n", "D is not transposed"),
    ("sliced_mlp", "F.gelu", "", "GELU is missing"),
    ("sliced_mlp", "U, c)), D", "U)) + c, D", "after GELU"),
    ("sliced_mlp", "in slices", "in [*slices][-1:]", "Only the last slice"),
    ("sliced_mlp", ", dim=1), strict=True", ")", "split D along dim=1"),
    ("sliced_mlp", "return sum", "return list", "must return one tensor"),
    ("sliced_mlp", "F.linear(x, U, c)", "x @ U.T", "bias c"),
    ("sliced_mlp", "in slices)", "in slices if len(weights[0]) == size)", "last slice is missing"),
    ("sliced_mlp", "U, c)), D", 'U, c), approximate="tanh"), D', "approximation by tanh"),
    ("sliced_mlp", "return sum", "with torch.no_grad(): return sum", "or detach()"),
    ("sliced_mlp", "F.gelu", "F.relu", "outlined entries of the output"),
    ("logit_bytes", "3 * 4", "4", "one tensor"),
    ("logit_bytes", "3 * 4", "16", "four tensors"),
    ("logit_bytes", "3 * 4", "3", "4 bytes"),
    ("tiled_loss", "(targets != -100).sum()", "len(h)", "Padding is counted"),
    ("tiled_loss", " / (targets != -100).sum()", "", "This is the sum"),
    ("tiled_loss", "(targets != -100).sum()", "(len(h) - 1)", "is wrong on 2 of 3"),
    ("tiled_loss", "targets != -100", "targets > 0", "an ordinary token"),
    ("tiled_loss", ', reduction="sum")', ") * (targets >= 0).sum()", "all padding has no mean"),
    ("tiled_loss", "total = total", "if wanted.max() < 0: break\n        total = total", "stops"),
    ("tiled_loss", "h @ W.T", "h.numpy() @ W.numpy().T", "do not use NumPy"),
    ("loss_shares", "part != -100", "part > 0", "an ordinary token"),
    ("loss_shares", "-100).sum()", "-100).cumprod(1).sum()", "Padding may come first"),
    ("loss_shares", "split(size)", "chunk((len(targets) + size - 1) // size)", "Use split"),
    ("tiled_loss", ', reduction="sum"', "", "a mean in each tile"),
    ("tiled_loss", "total + ", "", "Only the last tile"),
    ("tiled_loss", "W.T", "W", "h @ W.T"),
    ("tiled_loss", "W.T, targets,", "W.T, wanted,", "closure bug"),
    (
        "tiled_loss",
        "checkpoint(one_tile, rows, W, wanted, use_reentrant=False)",
        "one_tile(rows, W, wanted)",
        "too much memory",
    ),
    ("tiled_loss", ".split(size)", ".chunk(size)", "do not have `size` rows"),
    ("loss_shares", "(part != -100).sum()", "torch.tensor(len(part))", "counts samples"),
    ("loss_shares", "counts.sum()", "targets.numel()", "do not add up to 1"),
    ("loss_shares", " / counts.sum()", "", "These are the counts"),
    ("keep_largest", "g.abs()", "g", "largest values"),
    ("keep_largest", "return g", "return g.abs()", "signs"),
    ("keep_largest", ", descending=True", "", "smallest"),
    ("keep_largest", "rank <", "rank <=", "too many"),
    ("keep_largest", ".argsort(dim=1) ", " ", "One argsort"),
    ("keep_largest", "g * (", "g.mul_(", "overwrote its argument g"),
    ("keep_largest", "K[:, None]", "K[0]", "same number of entries"),
    ("tinyprop_K", ".round()", ".ceil()", "rounds up"),
    ("tinyprop_K", ".round().clamp(1, N).long()", ".clamp(1, N)", "so round it"),
    ("tinyprop_K", "(S_max - S_min)", "S_max", "by S_max - S_min"),
    ("tinyprop_K", ".sum(dim=1)", ".mean(dim=1)", "not their mean"),
    ("tinyprop_K", "g.abs()", "g", "magnitudes"),
    ("tinyprop_K", "Y.max().clamp(min=Y_max)", "Y_max", "include this batch"),
    ("tinyprop_K", "Y.max()", "Y.cummax(0).values", "share one Y_max"),
    ("tinyprop_K", "Y.max()", "Y[0]", "is wrong on"),
    ("tinyprop_K", ".clamp(min=Y_max)", "", "earlier batches"),
    ("tinyprop_K", ".round()", "", "rounds down"),
    ("tinyprop_K", ".clamp(1, N)", "", "at least 1"),
    ("tinyprop_K", "zeta**depth", "zeta", "exactly once"),
    ("sampled", "g / p", "g * p", "multiplied by p"),
    ("sampled", "g / p", "g.abs() / p", "signs"),
    ("sampled", "u < p", "torch.rand(len(g)) < p", "Use the given u"),
    ("sampled", "g / p", "g", "are not divided"),
    ("sampled", ".clamp(max=1)", "", "are above 1"),
    ("sampled", "K * ", "", "Multiply them by K"),
    ("sampled", "torch.where(u < p, g / p, 0)", "(u < p) * g / p", "division by zero"),
    ("backward_work", "K.shape[1] * ", "", "of a single sample"),
    ("backward_work", " * cost", "", "their cost differs"),
    ("pareto_front", "return ~", "return ", "runs that are beaten"),
    ("pareto_front", "dim=0", "dim=1", "beat no other"),
    ("pareto_front", "no_worse & better", "no_worse", "beats itself"),
    (
        "pareto_front",
        "= work) & (accuracy[:, None] >=",
        " work) & (accuracy[:, None] >",
        "also beaten",
    ),
    ("sum_of_rows", "values[:, :, None] * ", "", "multiplied by its value"),
    ("sum_of_rows", ".sum(dim=1)", "[:, -1]", "replaces the one before"),
    ("sum_of_rows", "dim=1)", "dim=1).squeeze()", "is (2,), and should be (1, 2)"),
    ("sum_of_rows", "dim=1", "dim=0", "sums over the samples"),
    ("sum_of_rows", "* weight[units]", "* weight.T[units]", "a row of it"),
    ("sum_of_rows", ".sum(dim=1)", "", "shape of the result is (2, 2, 3), and should be (2, 3)"),
    ("retro_forward", "stored[name] = op", "return op", "replayed 'a' 2 times"),
    (
        "retro_forward",
        "retro_forward(parent, recipes, stored)",
        "stored[parent]",
        "not be stored yet",
    ),
    ("retro_forward", "name not in stored", "name in recipes", "replayed 'a'"),
    ("retro_forward", "in parents", "in parents[::-1]", "wrong order"),
    ("retro_forward", "in parents", "in sorted(parents)", "wrong order"),
    ("retro_forward", "in parents", "in dict.fromkeys(parents)", "the same one twice"),
    ("retro_forward", "in parents", "in parents[:2]", "any number of parents"),
    ("n_required", "counts[node] and ", "", "nothing reads"),
    ("n_required", " and recompute[node]", "", "Computed node"),
    ("n_required", "+= 1", "+= counts[node]", "replayed once"),
    ("n_required", "requests.count(node)", "int(node in requests)", "requested twice"),
    ("n_required", "reversed", "list", "last to the first"),
    ("T", "c - 1", "c", "one slot less"),
    ("T", "T(m, c)", "T(m, c - 1)", "all c slots"),
    ("T", "m + ", "", "costs m calls"),
    ("T", "return 1", "return 0", "T(1, c) is 1"),
    ("T", "range(1, n)", "range(1, n + 1)", "which is range(1, n)"),
    ("T", "range(1, n)", "range(1, n - 1)", "which is range(1, n)"),
    ("T", "range(1, n)", "range(n)", "which is range(1, n)"),
    ("T", "range(1, n)", "range(2, n)", "which is range(1, n)"),
    ("T", "if n == 1:", "if n == 1 and c > 0:", "test n == 1 before"),
    ("T", "c == 0", "c <= 1", "one slot too few"),
    ("T", "c == 0", "c < 0", "one slot too many"),
    ("stored_bytes", "sizes[0], []", "0, []", "from the start"),
    ("stored_bytes", '"free"', '"free" and i', "x_0 is never released"),
    ("stored_bytes", '== "store"', 'in ("store", "record")', "`record` move too"),
    ("stored_bytes", "after.append", "kind in ('store', 'free') and after.append", "every move"),
    ("stored_bytes", "held -= sizes[i]", "pass", "Nothing is ever released"),
    ("stored_bytes", "return after", "return max(after)", "shape of the result"),
    ("outer_products", "len(x) * ", "", "Multiply by that number"),
    ("outer_products", "g[:, :, None] * x[:, None, :]", "g[:, None] * x[..., None]", "transposed"),
    ("outer_products", "g[:, :, None] * x[:, None, :]", "g.T @ x", "sum over the samples"),
    ("outer_products", "len(x) * ", "-len(x) * ", "-1 times"),
    ("sample_norms", " + 1", "", "bias"),
    ("sample_norms", " + 1))", ") + 1)", "and not 1"),
    ("sample_norms", " + 1)).sqrt()", "))", "weight alone"),
    ("sample_norms", "return ", "return len(x) * ", "a summed loss"),
    ("sample_norms", ".sqrt()", "", "squared"),
    (
        "sample_norms",
        "(g.square().sum(1) * (x.square().sum(1) + 1)).sqrt()",
        "g.norm(dim=1) * x.norm(dim=1) + g.norm(dim=1)",
        "Add their squares",
    ),
    ("clipped_sum", ".clamp(max=1)", "", "small gradients larger"),
    ("clipped_sum", "@ x", "@ (scale[:, None] * x)", "twice"),
    ("clipped_sum", "(max_norm / norms).clamp(max=1)", "norms <= max_norm", "leave out"),
    ("clipped_sum", "(max_norm / norms).clamp(max=1)", "norms.clamp(max=max_norm) / norms", "of 0"),
    ("clipped_sum", "max=1", "min=1", "at least 1"),
    ("clipped_sum", "max_norm / norms", "norms / max_norm", "is norm / max_norm"),
    ("clipped_sum", "/ norms", "/ g.norm(dim=1) / x.norm(dim=1)", "include the bias"),
    ("clipped_sum", "@ x", "@ x / len(x)", "the mean"),
    ("clipped_sum", "(scale[:, None] * g).T @ x", "x.T @ (scale[:, None] * g)", "transposed"),
    ("block_product", "layout.nonzero()", "layout.T.nonzero().flip(1)", "row by row"),
    ("block_product", "len(layout)", "(layout.nonzero()[-1, 0] + 1)", "an empty one at the end"),
    ("grouped_gradient", "total = 0", "total = torch.zeros(3)", "must match"),
    ("block_product", "W.T", "W", "multiply by W.T"),
    ("block_product", "+=", "=", "Add the products"),
    ("block_product", "(k, c)", "(c, k)", "rows are the output's slices"),
    ("gate_gradient", "(U * W)", "gate * (U * W)", "a gate of 0"),
    ("gate_gradient", "g.T @ x", "x.T @ g", "transposed"),
    ("gate_gradient", "U * W", "U", "W is missing"),
    ("gate_gradient", "U * W", "U @ W", "not as matrices"),
    ("grouped_gradient", "len(pairs), ", "len(pairs) - group_size + 1, ", "last group is missing"),
    ("grouped_gradient", "total + ", "", "replaces the total"),
    (
        "grouped_gradient",
        "torch.cat(gs).T @ torch.cat(xs)",
        "sum(g.T @ x for g, x in zip(gs, xs))",
        "products is 4",
    ),
    ("step_bytes", "frozen + trained *", "(frozen + trained) *", "only their weights"),
    ("step_bytes", "frozen + ", "", "in memory too"),
    ("step_bytes", "2 + states", "1 + states", "both a weight and a gradient"),
    ("step_bytes", "size *", "4 *", "`size` is not used"),
    ("lora", " / len(A)", "", "alpha / rank"),
    ("lora", "len(A)", "len(B)", "alpha / rank"),
    ("lora", "x @ W.T + ", "", "own output is missing"),
    ("lora", "x @ W.T", "x.detach() @ W.T", "still need the gradient"),
    ("lora", "(x @ A.T) @ B.T", "x @ (B @ A).T", "as large as W"),
    ("sgd_in_backward", "p -=", "p +=", "increases the loss"),
    ("sgd_in_backward", "p.grad = None", "pass", "The gradients stay"),
    ("sgd_in_backward", "p.grad = None", "p.grad.zero_()", "gradient of zeros"),
    ("sgd_in_backward", "p -= lr * p.grad", "p = p - lr * p.grad", "in place"),
    ("lora", "len(A)", "8", "rank is len(A)"),
    ("sgd_in_backward", "p.requires_grad", "p.grad is not None", "has `requires_grad`"),
    ("sgd_in_backward", "return [", "[", "Return the list"),
    ("sgd_in_backward", " if p.requires_grad", "", "cannot have a hook"),
    ("sgd_in_backward", "torch.no_grad()", "torch.enable_grad()", "with torch.no_grad()"),
    ("sgd_in_backward", "for p in trained]", "for p in trained][0]", "list of the hooks' handles"),
    ("freeze_body", "requires_grad_(False)", "requires_grad = False", "final underscore"),
    ("freeze_body", "in layers[", "in model[", "ReLUs were counted"),
    ("freeze_body", "[:-count]", "[-count:]", "should learn"),
    ("freeze_body", "layer.requires", "layer.weight.requires", "biases still learn"),
    ("mean_share", "cummax(dim=0).values", "max()", "largest so far"),
    ("mean_share", "(S_max - S_min)", "S_max", "exactly S_max"),
    ("mean_share", "S_min + ", "", "still gets S_min"),
    ("mean_share", "mean()", "sum()", "Divide by the number"),
    ("update_rows", "return grad_x", "return g[kept] @ W[kept]", "old weights"),
    ("update_rows", "-=", "+=", "increases the loss"),
    ("update_rows", "W[kept] -=", "rows = W[kept] -", "is a copy"),
    ("update_rows", "g[kept]", "g[kept].abs()", "lost their signs"),
    ("update_rows", ".abs()", "", "Choose by g.abs()"),
    ("challenge", '0.2, pick="sampled"', "0.05", "accuracy is too low"),
    ("challenge", "3.5 *", "5 *", "a smaller budget"),
    ("challenge", "return sg", "return model\n    sg", "return its result"),
    ("challenge", "Fixed(0.2", "Fixed(0.9", "work is too high"),
    ("challenge", "return sg", "return model[:2].append(model[-1])\n    sg", "all the parameters"),
]


@pytest.mark.parametrize(("name", "old", "new", "message"), SLIPS)
def test_a_slip_fails_and_is_named(name, old, new, message):
    verdict = check(as_in_the_lesson(name, edit=lambda code: code.replace(old, new)))
    assert not verdict.passed
    assert message in verdict.message


class RealThing:
    """Each exercise answered by the library or by plain autograd, so the solutions are true."""

    def saved_bytes(batch, width, depth):
        model, x = sg.models.mlp([width] * depth, activation=nn.GELU), torch.rand(batch, 784)
        return sg.measure(lambda: model(x).sum().backward(), repeats=1).saved_bytes

    @torch.enable_grad()
    def replay(segment, x, g):
        grad_x, *grads = torch.autograd.grad(segment(x), [x, *segment.parameters()], g)
        for parameter, grad in zip(segment.parameters(), grads, strict=True):
            parameter.grad = grad
        return grad_x

    def tiled_linear(x, tiles):
        return sg.checkpoint(F.linear, x, torch.cat(tiles, dim=1))

    def sliced_mlp(x, U, c, D, size):
        weights = {"up_weight": U, "up_bias": c, "down_weight": D, "down_bias": torch.zeros(len(D))}
        return torch.func.functional_call(sg.GridMLP(len(D), len(U), size), weights, x)

    def logit_bytes(samples, tokens, vocabulary):
        W = torch.randn(vocabulary, 1, requires_grad=True)
        h, targets = torch.randn(samples * tokens, 1), torch.zeros(samples * tokens).long()
        live = sg.measure(lambda: F.cross_entropy(h @ W.T, targets).backward(), repeats=1).live()
        return sum(tensor.bytes for tensor in live if tensor.shape == (len(h), vocabulary))

    def tiled_loss(h, W, targets, size):
        return TiledLoss.apply(h, W, targets, size)

    @torch.enable_grad()
    def loss_shares(targets, size):
        """One sample's gradient from the whole batch, over that from its own micro-batch."""
        logits = torch.randn(
            len(targets), 9, targets.shape[1], dtype=torch.float64
        ).requires_grad_()
        parts = sum(map(F.cross_entropy, logits.split(size), targets.split(size)))
        whole, own = (
            torch.autograd.grad(y, logits)[0] for y in (F.cross_entropy(logits, targets), parts)
        )
        return (whole / own)[::size, 0].nanmean(1).float()

    def step_bytes(frozen, trained, size, states):
        dtype = {4: torch.float32, 2: torch.bfloat16}[size]
        weights = [torch.ones(count, dtype=dtype) for count in (frozen, trained)]
        weights[1].grad = weights[1].clone()
        kind = torch.optim.Adam if states == 2 else partial(torch.optim.SGD, momentum=states / 2)
        (optimizer := kind(weights)).step()
        state = [x for x in optimizer.state[weights[1]].values() if x is not None and x.dim()]
        return sum(x.nbytes for x in (*weights, weights[1].grad, *state))

    def lora(x, W, A, B, alpha):
        """peft's layer, with these weights."""
        config = peft.LoraConfig(r=len(A), lora_alpha=alpha, target_modules=["0"])
        layer = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(1, 1, False)))
        names = "base_layer", "lora_A.default", "lora_B.default"
        weights = {f"{name}.weight": w for name, w in zip(names, (W, A, B), strict=True)}
        return torch.func.functional_call(layer[0], weights, x)

    def sgd_in_backward(model, lr):
        def step(optimizer, _):
            optimizer.step()
            optimizer.zero_grad()

        hooks = {p: partial(step, torch.optim.SGD([p], lr)) for p in model.parameters()}
        return [p.register_post_accumulate_grad_hook(hooks[p]) for p in hooks if p.requires_grad]

    def freeze_body(model, trained):
        share = (trained - 0.5) / len(model[::2])
        twin = with_frozen_body(model, (torch.ones(1, 3), None), share)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.requires_grad_(theirs.requires_grad)
        return model

    def mean_share(Y, S_min, S_max):
        layer = sg.SparseGradLinear(1, 1, policy=sg.TinyProp(S_min, S_max, 1))
        with sg.record(layer) as records:
            for error in Y:
                layer(torch.ones(1, 1)).backward(error.view(1, 1))
        return torch.cat([use.ratio for use in records[""]]).mean()

    def update_rows(layer, x, g, K, lr):
        sg.sparsify(layer, sg.Fixed(K / len(g)), dense_head=False)
        with sg.step_in_backward(torch.optim.SGD(layer.parameters(), lr)):
            layer(x.requires_grad_()).backward(g)
        return x.grad

    def keep_largest(g, K):
        rows = []
        for row, count in zip(g, K.tolist(), strict=True):
            layer = sg.SparseGradLinear(1, len(row), policy=sg.Fixed(count / len(row)))
            layer(torch.ones(1)).backward(row)
            rows.append(layer.weight.grad[:, 0])
        return torch.stack(rows)

    def tinyprop_K(g, Y_max, S_min, S_max, zeta, depth):
        policy = sg.TinyProp(S_min, S_max, zeta)
        layer = sg.SparseGradLinear(1, g.shape[1], policy=policy, depth=depth)
        layer.Y_max = Y_max
        with sg.record(layer) as records:
            layer(torch.ones(len(g), 1)).backward(g)
        return records[""][0].K

    def sampled(g, K, u):
        chances = [min(K * abs(entry) / sum(map(abs, g.tolist())), 1) for entry in g.tolist()]
        return [float(v / p) if r < p else 0.0 for v, p, r in zip(g, chances, u, strict=True)]

    def backward_work(K, N, cost):
        """By the FLOPs that the kernels really do, for a weight gradient with these K."""
        flops = {"sparse": 0, "dense": 0}
        for counts, units, inputs in zip(K, N.tolist(), cost.tolist(), strict=True):
            x, g = torch.randn(len(counts), inputs), torch.randn(len(counts), units)
            for count, row in zip(counts, g, strict=True):
                row[count:] = 0
            sparse = sg.SparseGradLinear(inputs, units, policy=sg.Fixed(1.0))
            for name, layer in (("sparse", sparse), ("dense", nn.Linear(inputs, units))):
                with force_path("kernel"):
                    flops[name] += count_flops(partial(layer(x).backward, g))
        return flops["sparse"] / flops["dense"]

    def pareto_front(work, accuracy):
        runs = list(zip(work.tolist(), accuracy.tolist(), strict=True))
        return [all(w > W or a < A or (w, a) == (W, A) for w, a in runs) for W, A in runs]

    def sum_of_rows(values, units, weight):
        return torch.zeros(len(values), len(weight)).scatter(1, units, values) @ weight

    def retro_forward(name, recipes, stored):
        todo = [name]
        while name not in stored:
            op, parents = recipes[todo[-1]]
            if missing := [parent for parent in parents if parent not in stored]:
                todo.append(missing[0])
            else:
                stored[todo.pop()] = op(*map(stored.get, parents))
        return stored[name]

    def n_required(parents, recompute, requests):
        reads, todo = [0] * len(parents), list(requests)
        while todo:
            reads[node := todo.pop()] += 1
            todo += parents[node] if recompute[node] and reads[node] == 1 else []
        return reads

    def T(n, c):
        return sg.revolve(n, c).forward_calls

    def stored_bytes(actions, sizes):
        machine, totals = Machine(Chain([Stage()] * len(sizes))), []
        for action in actions:
            machine.play(*action)
            totals.append(sum(sizes[i] for i in machine.stored))
        return totals

    def outer_products(g, x):
        return len(x) * sg.per_sample_grads(*linear_problem(g, x))["weight"]

    def sample_norms(g, x):
        return sg.per_sample_norms(*linear_problem(g, x))

    def clipped_sum(g, x, norms, max_norm):
        return sg.clipped_grads(*linear_problem(g, x), max_norm)["weight"]

    def block_product(x, weight, layout):
        layer = sg.BlockSparseLinear(layout, weight.shape[1], bias=False)
        layer.weight.data = weight
        return layer(x)

    def gate_gradient(g, x, W, gate):
        gate = torch.tensor(gate, requires_grad=True)
        return torch.autograd.grad(gate * x @ W.T, gate, g)[0]

    def grouped_gradient(pairs, group_size):
        total = torch.zeros([tensor.shape[1] for tensor in pairs[0]])
        while group := pairs[-group_size:]:
            total.addmm_(torch.vstack([g for g, _ in group]).T, torch.vstack([x for _, x in group]))
            pairs = pairs[:-group_size]
        return total


def linear_problem(g, x):
    return nn.Linear(x.shape[1], g.shape[1]), lambda y, g: (y * g).sum(1), x, g


@pytest.mark.parametrize("name", [name for name in NAMES if name != "challenge"])
def test_the_real_thing_has_the_right_numbers(name):
    verdict = check(getattr(RealThing, name))
    if name in ("saved_bytes", "tiled_linear", "sum_of_rows"):  # in a way that the lesson forbids
        assert not verdict.passed
        assert "gets the right numbers, but" in verdict.message
    else:
        assert verdict.passed, verdict.message


def test_a_plan_made_before_sparsify_is_told_about_the_order():
    def challenge(model, images, loss_fn):
        planned = sg.fit_budget(model, images, 3.5 * 2**20, loss_fn=loss_fn)
        return sg.sparsify(planned, sg.Fixed(0.2, pick="sampled"))

    verdict = check(challenge)
    assert not verdict.passed
    assert "Call sparsify first" in verdict.message
    assert "must be replayed" not in verdict.message


@pytest.mark.parametrize(
    ("share", "pick", "dense_head", "advice"),
    [
        (0.5, "sampled", True, "keeps 50% of its gradient. Keep at most 20%."),
        (0.02, "sampled", True, "keeps only 2%. Up to 20% still saves work."),
        (0.1, "top", True, "Give the policy another `pick`."),
        (0.1, "top", False, "Leave dense_head=True."),
    ],
)
def test_the_challenge_advises_the_one_thing_that_is_not_in_use(share, pick, dense_head, advice):
    def challenge(model, images, loss_fn):
        sg.sparsify(model, sg.Fixed(share, pick=pick), dense_head=dense_head)
        return sg.fit_budget(model, images, 3.5 * 2**20, loss_fn=loss_fn)

    _, line = check(challenge).message.splitlines()
    assert line.endswith(advice)


def test_training_ahead_of_the_challenge_s_count_is_refused():
    def challenge(model, images, loss_fn):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(10):
            optimizer.zero_grad()
            loss_fn(model(images)).backward()
            optimizer.step()
        return model

    assert "must not train the model itself" in check(challenge).message


def test_an_error_is_shown_as_text_with_its_line_and_help_comes_in_stages():
    def T(n, c):
        raise ValueError("<img src=x> $1$")

    InteractiveShell.instance()
    with capture_output() as captured:
        check(T)._ipython_display_()
    InteractiveShell.clear_instance()
    box, picture, help = (output.data for output in captured.outputs)
    assert "<img" not in box["text/html"]
    assert 'ValueError at `raise ValueError("<img' in html.unescape(box["text/html"])
    assert "image/png" in picture
    stages = [hint("T", 1).data, hint("T", 2).data, 'solution("T")', "</details>"]
    places = [help["text/markdown"].index(stage) for stage in stages]
    assert places == sorted(places)
    assert "min(" not in help["text/markdown"]


def test_an_interrupt_gets_through_and_bad_arguments_are_named():
    def T(n, c):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(T)
    with pytest.raises(ValueError, match=r"keep_largest.*got '<lambda>'"):
        check(lambda: 1)
    with pytest.raises(TypeError, match="function must be"):
        check(None)
    with pytest.raises(ValueError, match="stage must be from 1 to 2, got 3"):
        hint("T", 3)
    assert "must return a number" in check(lambda n, c: "five", "T").message
