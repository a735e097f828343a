"""What `live` says of each tensor, against the model, forward hooks and autograd's own graph."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import sparsegrad_lab as sg
from sparsegrad_lab._internal.torch_private import Allocation, Op, TensorInfo
from sparsegrad_lab.meters.ledger import DescribingLedger
from sparsegrad_lab.meters.memory import summed_up, trace_memory

BATCH = 24


def mlp(dtype=torch.float32):
    model = sg.models.mlp([64, 48, 40], activation=nn.GELU).to(dtype)
    return model, torch.randn(BATCH, 1, 28, 28, dtype=dtype)


def resnet():
    return pytest.importorskip("torchvision").models.resnet18(), torch.randn(2, 3, 64, 64)


def describe(step):
    return trace_memory(step, describe=True)


def last(memory, phase):
    return max(i for i, event in enumerate(memory.timeline) if event.phase == phase)


def births(memory, kind):
    """Each tensor of this kind as it appears, with all that is live then."""
    before = Counter()
    for moment, event in enumerate(memory.timeline):
        live = memory.live(moment)
        now = Counter((t.bytes, t.shape, t.dtype, t.kind, t.layer, t.op) for t in live)
        if event.kind == kind and event.bytes > 0:
            [new] = now - before
            yield (new[4], new[5], new[1], new[2]), live
        before = now


def saved_by_autograd(model, x):
    """Of each storage in the graph but the model's: bytes, shape, dtype and its first reader."""
    layers, shapes = {}, {x.data_ptr(): x.shape}
    outputs = []  # held, so that no address is used twice

    def note(name):
        def hook(module, inputs, output):
            layers.setdefault(output.grad_fn, name)
            shapes.setdefault(output.data_ptr(), output.shape)
            outputs.append(output)

        return hook

    handles = [module.register_forward_hook(note(name)) for name, module in model.named_modules()]
    nodes, pending = set(), [model(x).grad_fn]
    for handle in handles:
        handle.remove()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [parent for parent, _ in node.next_functions]
    found, own = {}, {tensor.data_ptr() for tensor in model.state_dict().values()}
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):  # the last runs first
        for name in dir(node):
            t = getattr(node, name) if name.startswith("_saved_") else None
            if isinstance(t, torch.Tensor) and t.numel() and t.data_ptr() not in own:
                shape = tuple(shapes.get(t.data_ptr(), t.shape))
                found[t.data_ptr()] = t.nbytes, shape, t.dtype, f"{node.name()} of {layers[node]}"
    return Counter(found.values())


MODELS = {"mlp": mlp, "bfloat16": lambda: mlp(torch.bfloat16), "resnet18": resnet}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_training_step_agrees_with_the_graph_and_the_model(make):
    model, x = make()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step()
    report = sg.measure(step, repeats=1)
    kept = [t for t in report.live(last(report, "forward")) if t.kind == "activations"]
    assert Counter(
        (t.bytes, t.shape, t.dtype, t.waiting) for t in kept if t.shape != ()
    ) == saved_by_autograd(model, x)
    assert [t.shape for t in kept if not t.op] == [x.shape]

    expected = Counter()
    for layer, module in model.named_modules():
        state = []
        for p in module.parameters(recurse=False):
            state += [("parameters", p), ("gradients", p.grad)]
            state += [("optimizer state", each) for each in optimizer.state[p].values()]
        state += [("parameters", buffer) for buffer in module.buffers(recurse=False)]
        expected.update((kind, layer, tuple(t.shape), t.dtype) for kind, t in state)
    left = [t for t in report.live(-1) if t.kind != "activations"]
    assert Counter((t.kind, t.layer, t.shape, t.dtype) for t in left) == expected
    assert {t.waiting for t in left} == {""}
    assert {t.kind for t in left if t.op} == {"gradients"}

    for moment, event in enumerate(report.timeline):
        live = report.live(moment)
        sizes = [t.bytes for t in live]
        assert (sum(sizes), sizes) == (event.live_bytes, sorted(sizes, reverse=True))
        assert {t.kind for t in live if t.shape is None} <= {"scratch"}
    plain = trace_memory(step)
    assert (plain.timeline, plain.saved_bytes) == (report.timeline, report.saved_bytes)


def test_each_node_waits_until_it_has_read():
    model, x = mlp()
    memory = describe(lambda: model(x).sum().backward())
    moments = {new[:3]: live for new, live in births(memory, "gradients")}

    def waiting(live):
        return {(t.kind, t.layer, t.shape): t.waiting for t in live}

    flowing = waiting(moments["fc3", "mm", (BATCH, 48)])
    assert flowing["gradients", "fc3", (BATCH, 48)] == "GeluBackward0 of act2"
    assert flowing["gradients", "act3", (BATCH, 40)] == "AddmmBackward0 of fc3"
    assert flowing["parameters", "fc3", (40, 48)] == "AddmmBackward0 of fc3"
    assert flowing["parameters", "fc1", (64, 784)] == ""  # the batch needs no gradient
    weight = waiting(moments["fc3", "mm", (40, 48)])
    assert weight["gradients", "fc3", (40, 48)] == "TBackward0 of fc3"
    assert weight["activations", "act2", (BATCH, 48)] == "AddmmBackward0 of fc3"
    assert weight["parameters", "fc3", (40, 48)] == ""
    bias = waiting(moments["fc3", "sum", (40,)])
    assert bias["gradients", "fc3", (40,)] == "AccumulateGrad"
    assert bias["activations", "act2", (BATCH, 48)] == ""


def test_a_tensor_that_two_nodes_saved_passes_from_one_to_the_other():
    model, x = sg.models.mlp([32]), torch.randn(BATCH, 784)
    memory = describe(lambda: model(x).sum().backward())
    labels = [
        t.waiting for i in range(len(memory.timeline)) for t in memory.live(i) if t.op == "relu"
    ]
    assert [*dict.fromkeys(labels)] == ["AddmmBackward0 of head", "ReluBackward0 of act1", ""]


class Halves(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.net = nn.Sequential(
            nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4), nn.Tanh()
        )

    def forward(self, x):
        return self.run(self.net, x)


CHECKPOINTS = {
    "torch": lambda net, x: checkpoint_sequential(net, 2, x, use_reentrant=False),
    "reentrant": lambda net, x: checkpoint_sequential(net, 2, x, use_reentrant=True),
    "ours": lambda net, x: net[3:](sg.checkpoint(lambda x: net[2](net[1](net[0](x))), x)),
}


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_checkpoint_s_input_waits_for_the_replay(way):
    model, x = Halves(CHECKPOINTS[way]), torch.randn(5, 7, 8, requires_grad=True)

    def step():
        model.zero_grad()
        x.grad = None
        model(x).sum().backward()

    memory = describe(step)
    assert memory == trace_memory(step)
    kept = {t.shape: t for t in memory.live(last(memory, "forward")) if t.kind == "activations"}
    assert (5, 7, 16) not in kept
    starter = "CheckpointFunctionBackward of Halves"
    assert kept[5, 7, 8].waiting == (starter if way == "reentrant" else "AddmmBackward0 of net.2")
    replayed = [new for new, _ in births(memory, "recomputed")]
    assert ("net.0", "linear", (5, 7, 16), torch.float32) in replayed
    assert ("net.1", "gelu", (5, 7, 16), torch.float32) in replayed
    live = next(live for new, live in births(memory, "gradients") if new[:2] == ("net.2", "mm"))
    assert {
        (t.layer, t.waiting) for t in live if (t.kind, t.shape) == ("recomputed", (5, 7, 16))
    } == {
        ("net.0", "GeluBackward0 of net.1"),
        ("net.1", "AddmmBackward0 of net.2"),
    }


def test_autocast_s_copy_of_a_weight_is_not_shown_as_the_transpose_that_was_saved():
    model, x = mlp()
    memory = describe(lambda: torch.autocast("cpu")(model)(x).sum().backward())
    kept = [t for t in memory.live(last(memory, "forward")) if t.layer == "fc2" and t.op]
    assert {(t.shape, t.dtype, t.waiting) for t in kept} == {
        ((48, 64), torch.bfloat16, "AddmmBackward0 of fc2"),
        ((BATCH, 48), torch.bfloat16, "GeluBackward0 of act2"),
    }


def test_tensors_that_take_turns_at_an_address_keep_their_own_shapes():
    shapes = [(2, 48), (96,), (8, 12), (4, 4, 6)] * 5

    def step():
        for shape in shapes:
            torch.zeros(shape).transpose(0, -1)
        torch.empty(96)

    made = [new[1:3] for new, _ in births(describe(step), "activations")]
    assert made == [*(("zeros", shape) for shape in shapes), ("empty", None)]


def test_an_output_that_no_op_takes_has_a_shape():
    layer, x = nn.GELU(), torch.randn(3, 5)
    [output] = [t for t in describe(lambda: layer(x)).live() if t.kind == "activations"]
    assert (output.shape, output.op, output.waiting) == ((3, 5), "gelu", "")


@pytest.mark.parametrize(("starts", "shape"), [([8], (8, 10)), ([8, 24], None)])
def test_a_batch_is_not_shown_as_the_data_set_that_it_is_cut_from(starts, shape):
    layer, data = nn.Linear(10, 3), torch.randn(100, 10)
    memory = describe(lambda: [layer(data[i : i + 8]).sum().backward() for i in starts])
    batch = memory.live()[0]
    assert (batch.bytes, batch.shape, batch.dtype) == (320 * len(starts), shape, torch.float32)


def test_a_numpy_kernel_reads_until_its_node_ends():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            values, out = ctx.saved_tensors[0].detach().numpy(), torch.empty(3, 5)
            out.numpy()[:] = 2 * values * grad.numpy()
            return out

    x = torch.randn(3, 5, requires_grad=True)
    [(_, live)] = births(describe(lambda: Square.apply(x).sum().backward()), "gradients")
    waiting = {t.op: t.waiting for t in live if t.shape == (3, 5)}
    assert waiting == {"": "SquareBackward", "empty": "AccumulateGrad"}


@pytest.mark.parametrize(
    ("name", "size", "shape"), [("cuda", 512, (3, 5)), ("cuda", 1024, None), ("cpu", 512, None)]
)
def test_a_gpu_s_rounded_block_keeps_its_shape(name, size, shape):
    device, address = torch.device(name), 64
    x = TensorInfo(device, address, (3, 5), (5, 1), torch.float32)
    events = Allocation(0, address, size, device), Op("aten::sum", 1, 2, -1, False, (x,))
    ledger = DescribingLedger(device, ops_have_inputs=True)
    ledger.read([(event, ()) for event in events])
    [tensor] = summed_up(ledger).live()
    assert (tensor.shape, tensor.dtype) == (shape, torch.float32)
