import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsegrad_lab as sg
from sparsegrad_lab.meters.flops import count_flops


@pytest.fixture(params=["linear", "blocks", "gated"])
def cell(request, path):
    if request.param == "linear":
        return nn.Linear(16, 16)
    cell = sg.BlockSparseLinear(sg.layouts.random(4, 4, 0.5), 4, gated=request.param == "gated")
    if cell.gate is not None:
        nn.init.normal_(cell.gate)
    return cell


def unroll(cell, x, steps=5):
    for _ in range(steps):
        x = cell(x).tanh()
    return x.square().sum()


def gradients(cell, x, loss, **options):
    return torch.autograd.grad(loss, [x, *cell.parameters()], **options)


def group_sizes(trace):
    """Plain autograd gives the same gradients, so only these show that a pass was grouped."""
    return [len(group.steps) for group in trace.groups]


@given(
    st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=12),
    st.integers(1, 13),
)
def test_any_batches_and_unused_steps_accumulate_as_in_plain_autograd(cell, steps, size):
    inputs = [torch.randn(samples, 16, requires_grad=True) for samples, _ in steps]
    leaves = [*inputs, *cell.parameters()]

    def two_batches():
        for leaf in leaves:
            leaf.grad = None
        for scale in (1, -2):
            outputs = [cell(scale * x).sin().sum() for x in inputs]
            used = [y for y, (_, use) in zip(outputs, steps, strict=True) if use]
            sum(used or outputs).backward()
        return [leaf.grad for leaf in leaves]

    expected = two_batches()
    with sg.group_param_grads(cell, size) as trace:
        assert_close(two_batches(), expected, atol=1e-4, rtol=1e-4)
    used = [i for i, (_, use) in enumerate(steps) if use][::-1] or list(range(len(steps)))[::-1]
    first_pass = [tuple(used[i : i + size]) for i in range(0, len(used), size)]
    assert [group.steps for group in trace.groups[: len(first_pass)]] == first_pass


def test_a_full_group_is_multiplied_before_backward_moves_on(cell):
    x, seen = torch.randn(3, 16, requires_grad=True), []
    plain = count_flops(lambda: unroll(cell, x, 7).backward())
    with sg.group_param_grads(cell, 3) as trace:
        h = x
        for _ in range(7):
            h = cell(h)
            h.register_hook(lambda _: seen.append(len(trace.groups)))
        h.sum().backward()
        assert [group.steps for group in trace.groups] == [(6, 5, 4), (3, 2, 1), (0,)]
        assert trace.groups[0][3:] == (9, 2 * 9 * 16 * 4)
        assert seen == [0, 0, 0, 1, 1, 1, 2]
        assert count_flops(lambda: unroll(cell, x, 7).backward()) == plain


def test_one_use_changes_nothing(cell):
    x = torch.randn(2, 3, 16, requires_grad=True)
    expected = gradients(cell, x, unroll(cell, x, 1))
    with sg.group_param_grads(cell) as trace:
        assert_close(gradients(cell, x, unroll(cell, x, 1)), expected)
    assert group_sizes(trace) == [1]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 4), st.booleans())
def test_no_group_crosses_a_gate_segment(path, lengths, size, from_the_state):
    cell = sg.BlockSparseLinear(sg.layouts.random(4, 4, 0.5), 4)
    x, logits = torch.randn(3, 16, requires_grad=True), torch.randn(4, 8, requires_grad=True)
    closed = torch.rand(4, 8) < 0.3

    def run(call):
        h, gates = x, []
        for i, length in enumerate(lengths):
            gates.append((logits[i] + from_the_state * h[0, :8]).masked_fill(closed[i], 0))
            for _ in range(length):
                h = call(h, gates[-1]).tanh()
        return torch.autograd.grad(h.square().sum(), [x, logits, *gates, *cell.parameters()])

    expected = run(lambda h, gate: F.linear(h, cell.to_dense(gate), cell.bias))
    with sg.group_param_grads(cell, size) as trace:
        assert_close(run(cell), expected, atol=1e-4, rtol=1e-4)
    sizes = [(i, n) for i in range(len(lengths))[::-1] for n in sg.segments(lengths[i], size)]
    assert [(group.segment, len(group.steps)) for group in trace.groups] == sizes


def test_rows_of_a_constant_table_of_gates_form_segments(path):
    cell = sg.BlockSparseLinear(sg.layouts.random(4, 4, 0.5), 4)
    gates, x = torch.rand(2, 8) < 0.5, torch.randn(6, 3, 16)

    def gradient():
        loss = sum(cell(x[t], gates[t // 3]).square().sum() for t in range(6))
        return torch.autograd.grad(loss, cell.weight)

    expected = gradient()
    with sg.group_param_grads(cell) as trace:
        assert_close(gradient(), expected)
    assert [group.steps for group in trace.groups] == [(5, 4, 3), (2, 1, 0)]


def test_autograd_grad_retained_graphs_and_second_derivatives(cell):
    x = torch.randn(3, 16, requires_grad=True)

    def everything():
        loss = unroll(cell, x)
        only_x = torch.autograd.grad(loss, x, retain_graph=True)
        first = gradients(cell, x, loss, retain_graph=True)
        slopes = gradients(cell, x, loss, create_graph=True)
        return only_x, first, gradients(cell, x, sum(slope.square().sum() for slope in slopes))

    expected = everything()
    with sg.group_param_grads(cell, 2) as trace:
        torch.autograd.grad(unroll(cell, x), x)
        assert trace.groups == []
        assert_close(everything(), expected, atol=1e-4, rtol=1e-4)
        assert group_sizes(trace)[:3] == [2, 2, 1]
        late = unroll(cell, x)
    assert_close(gradients(cell, x, late), expected[1])
    assert cell.weight.grad is None


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_backward_leaves_no_pairs(cell, error):
    x, held, failing = torch.randn(3, 16, requires_grad=True), [], [True]
    expected = gradients(cell, x, unroll(cell, cell(x)))

    def fail_once(_):
        if failing and failing.pop():
            raise error

    with sg.group_param_grads(cell, 4) as trace:
        h = cell(x)
        h.register_hook(fail_once)
        last = cell(h)
        last.register_hook(lambda g: held.append(weakref.ref(g.untyped_storage())))
        loss = unroll(cell, last.tanh(), 4)
        with pytest.raises(error):
            gradients(cell, x, loss, retain_graph=True)
        gc.collect()
        assert group_sizes(trace) == [4]
        assert held[0]() is None  # the pair that was waiting
        assert_close(gradients(cell, x, loss), expected)
    assert "forward" not in vars(cell)


def test_training_inside_one_context_takes_the_same_steps(cell):
    twin, x = copy.deepcopy(cell), torch.randn(3, 16)
    with sg.group_param_grads(cell, 2) as trace:
        for model in (cell, twin):
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            for _ in range(3):
                optimizer.zero_grad()
                unroll(model, x).backward()
                optimizer.step()
        assert group_sizes(trace) == [2, 2, 1] * 3
        copies = copy.deepcopy(cell), pickle.loads(pickle.dumps(cell))
        loss = unroll(cell, x)
        with torch.no_grad():
            cell.weight.mul_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
    for model in (cell, *copies):
        assert_close(model.state_dict(), twin.state_dict())
        assert_close(model(x), twin(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_torch_s_checkpoints(cell, reentrant):
    x = torch.randn(3, 16, requires_grad=True)
    expected = gradients(cell, x, unroll(cell, cell(cell(x))))
    with sg.group_param_grads(cell, 3) as trace:
        middle = checkpoint(lambda x: cell(cell(x)), x, use_reentrant=reentrant)
        unroll(cell, middle).backward()
    assert_close([x.grad, *(p.grad for p in cell.parameters())], list(expected))
    assert sorted(group_sizes(trace)) == ([2, 2, 3] if reentrant else [1, 3, 3])


def test_a_replay_outside_the_context_is_refused(cell):
    with sg.group_param_grads(cell):
        loss = checkpoint(unroll, cell, torch.randn(16, 16), use_reentrant=False)
    with pytest.raises(RuntimeError, match="different number of tensors"):
        loss.backward()


def test_under_autocast(cell, device):
    cell, x = cell.to(device), torch.randn(3, 16, device=device, requires_grad=True)
    expected = gradients(cell, x, unroll(cell, x))
    with sg.group_param_grads(cell, 2) as trace:
        with torch.autocast(device.type, torch.bfloat16):
            loss = unroll(cell, x)
        found = gradients(cell, x, loss)
    assert_close(found, expected, atol=0.05, rtol=0.05)
    for ours, exact in zip(found, expected, strict=True):  # the input's is far below that atol
        assert (ours - exact).norm() < 0.1 * exact.norm()
    assert group_sizes(trace) == [2, 2, 1]


def test_tied_frozen_and_parametrized_weights_and_other_forwards():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)))
    model[1].weight = model[0].weight
    model[2].weight.requires_grad_(False)
    nn.utils.parametrizations.weight_norm(model[3])
    sg.sparsify(model[4], sg.Fixed(0.5), dense_head=False)
    x, leaves = torch.randn(3, 16), [p for p in model.parameters() if p.requires_grad]
    expected = torch.autograd.grad(unroll(model, x), leaves)
    with sg.group_param_grads(model) as trace:
        assert_close(torch.autograd.grad(unroll(model, x), leaves), expected)
    assert {group.layer for group in trace.groups} == {"0", "1"}


def test_bad_input_is_named():
    for size in (0, 2.5):
        with (
            pytest.raises((ValueError, TypeError), match=f"group_size.*{size}"),
            sg.group_param_grads(nn.Linear(1, 1), size),
        ):
            pass
    with pytest.warns(UserWarning, match="no nn.Linear"), sg.group_param_grads(nn.LSTMCell(1, 1)):
        pass


def test_the_recurrent_model_learns_with_blocks_and_groups():
    train, test = sg.load_dataset("mnist")
    model = sg.models.rnn(128, density=0.25, block_size=16)
    with sg.group_param_grads(model) as trace:
        history = sg.fit(model, train, test, epochs=2, progress=False)
    assert history.test[-1].accuracy > 0.8
    assert [len(g.steps) for g in trace.groups if g.layer == "cell"][:4] == [8, 8, 8, 3]


@pytest.mark.parametrize("blocks", [False, True])
def test_a_parametrized_weight_is_computed_once_a_call(blocks):
    layer = sg.BlockSparseLinear(torch.ones(2, 2) > 0, 2) if blocks else nn.Linear(4, 4)
    nn.utils.parametrize.register_parametrization(layer, "weight", dropout := nn.Dropout())
    masks, x = [], torch.randn(3, 4)
    dropout.register_forward_hook(lambda _, __, weight: masks.append(weight != 0))
    with sg.group_param_grads(layer):
        layer(x).sum().backward()
    (mask,) = masks
    assert torch.equal(layer.parametrizations.weight.original.grad != 0, mask)
