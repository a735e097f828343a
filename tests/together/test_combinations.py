"""Every layer under every technique, and every technique inside every other.

The oracle is the same model run plainly, whose own gradients the layers' tests have checked.
`docs/combining.md` is the table of these results.
"""

import copy
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparsegrad_lab as sg

WIDTH = 128  # enough for the kernels
POLICY = sg.TinyProp(0.05, 0.15, 0.9, decay=0.9)  # with decay, a second update of Y_max would show


def convolution(kind, *shape):
    conv = kind(shape[0], shape[0], 3, padding=1, policy=POLICY)
    return nn.Sequential(nn.Unflatten(1, shape), conv, nn.Flatten())


LAYERS = {
    "Linear": lambda: nn.Linear(WIDTH, WIDTH),
    "SparseGradLinear": lambda: sg.SparseGradLinear(WIDTH, WIDTH, policy=POLICY),
    "sampled": lambda: sg.SparseGradLinear(WIDTH, WIDTH, policy=sg.Fixed(0.1, pick="sampled")),
    "sparse_grad": lambda: sg.SparseGradLinear(WIDTH, WIDTH, policy=POLICY, sparse_grad=True),
    "SparseGradConv1d": lambda: convolution(sg.SparseGradConv1d, 32, 4),
    "SparseGradConv2d": lambda: convolution(sg.SparseGradConv2d, 32, 2, 2),
    "GridLinear": lambda: sg.GridLinear(WIDTH, WIDTH, 96, 80),
    "GridMLP": lambda: sg.GridMLP(WIDTH, 200, 128),
    "BlockSparseLinear": lambda: sg.BlockSparseLinear(sg.layouts.random(8, 8, 0.5), 16, gated=True),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


def model_of(kind):
    """The layer is used three times, so that replays and groups have something to get wrong."""
    layer = LAYERS[kind]()
    uses = (module for _ in range(3) for module in (layer, nn.GELU()))
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), *uses, nn.Linear(WIDTH, 4))


class Through(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def recomputed(module, x):
    with sg.recompute():
        return module(x)


def least_budget(module, x):
    chain = module if type(module) is nn.Sequential else nn.Sequential(module)
    fit = partial(sg.fit_budget, chain, x, loss_fn=lambda y: y.square().mean())
    with pytest.raises(ValueError, match="cannot be met") as error:
        fit(0)
    return fit(error.value.smallest)


WRAPPERS = {
    "checkpoint": lambda module, x: Through(module, sg.checkpoint),
    "recompute": lambda module, x: Through(module, recomputed),
    "fit_budget": least_budget,
    "compile": lambda module, x: torch.compile(module, backend="aot_eager"),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def trained(model, module, x, context=nullcontext):
    """All that two steps leave behind: gradients, Y_max, each mask's K, and the random state."""
    x, g = x.clone().requires_grad_(), torch.linspace(-1, 1, 4 * len(x)).view(-1, 4)
    torch.manual_seed(1)
    with sg.record(model) as records:
        for scale in (1, 0.3):
            with context():
                module(x).backward(scale * g)
    return {
        "input": x.grad,
        "parameters": [p.grad.to_dense() for p in model.parameters()],
        "state": model.state_dict(),
        "K": [use.K for uses in records.values() for use in uses],
        "random": torch.get_rng_state(),
    }


def assert_close_at_any_scale(ours, exact):
    """Gradients shrink towards the input, until a zero would pass a fixed tolerance."""
    for found, wanted in zip(ours, exact, strict=True):
        assert_close(found, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


def assert_same_training(ours, exact):
    assert_close(ours, exact, rtol=1e-4, atol=1e-4)
    assert_close_at_any_scale(*([run["input"], *run["parameters"]] for run in (ours, exact)))


def assert_trains_alike(model, wrap, grouped=False):
    x, twin, groups = torch.randn(256, WIDTH), copy.deepcopy(model), []

    @contextmanager
    def grouping():
        with sg.group_param_grads(twin, 2) as trace:
            yield
        groups.extend(len(group.steps) for group in trace.groups if group.layer == "2")

    ours = trained(twin, wrap(twin, x), x, grouping if grouped else nullcontext)
    assert_same_training(ours, trained(model, model, x))
    can_group = type(model[2]) in (nn.Linear, sg.BlockSparseLinear)
    assert groups == ([2, 1, 2, 1] if grouped and can_group else [])


@each_layer
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_layer_under_a_technique(kind, wrapper):
    assert_trains_alike(model_of(kind), WRAPPERS[wrapper])


@pytest.mark.parametrize("kind", ["SparseGradLinear", "SparseGradConv1d", "SparseGradConv2d"])
def test_the_sparse_layers_here_reach_the_kernels(kind):
    model = model_of(kind)
    with sg.record(model) as records:
        trained(model, model, torch.randn(256, WIDTH))
    assert {use.path for uses in records.values() for use in uses} == {"kernel"}


@each_layer
def test_a_layer_under_grouping(kind):
    assert_trains_alike(model_of(kind), lambda model, _: model, grouped=True)


@pytest.mark.parametrize("kind", ["Linear", "BlockSparseLinear"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_grouping_around_a_technique(kind, wrapper):
    assert_trains_alike(model_of(kind), WRAPPERS[wrapper], grouped=True)


@pytest.mark.parametrize(("outer", "inner"), list(product(WRAPPERS, repeat=2)))
def test_a_technique_inside_another(outer, inner):
    def wrap(model, x):
        blocks = (WRAPPERS[inner](model[i : i + 4], x) for i in (0, 4))
        return WRAPPERS[outer](nn.Sequential(*blocks, model[8]), x)

    assert_trains_alike(model_of("SparseGradLinear"), wrap)


@each_layer
def test_a_schedule_keeps_its_budget_around_any_layer(kind):
    model = nn.Sequential(*(nn.Sequential(LAYERS[kind](), nn.GELU()) for _ in range(12)))
    x = torch.randn(1024, WIDTH)
    fitted = least_budget(model, x)
    assert fitted.schedule.forward_calls > 12
    step = sg.measure(lambda: fitted(x).sum().backward(), repeats=1)
    assert step.peak_bytes <= fitted.predicted_peak_bytes


def losses(outputs, targets):
    return (outputs - targets).square().sum(1)


def assert_per_sample_is_right(model, module, x):
    targets, state = torch.randn(len(x), 4), copy.deepcopy(model.state_dict())
    rows = []
    for i in range(len(x)):
        twin = copy.deepcopy(model)
        losses(twin(x[i, None]), targets[i, None]).sum().backward()
        rows.append(torch.cat([p.grad.to_dense().flatten() for p in twin.parameters()]))
    exact, problem = torch.stack(rows), (module, losses, x, targets)
    norms, close = exact.norm(dim=1), {"rtol": 1e-3, "atol": 1e-4}
    found = sg.per_sample_grads(*problem)
    assert_close(torch.cat([g.flatten(1) for g in found.values()], 1), exact, **close)
    sizes = [p.numel() for p in model.parameters()]
    assert_close_at_any_scale([g.flatten(1) for g in found.values()], exact.split(sizes, 1))
    assert_close(sg.per_sample_norms(*problem), norms, **close)
    clipped = sg.clipped_grads(*problem, norms.median())
    wanted = (norms.median() / norms).clamp(max=1) @ exact
    assert_close(torch.cat([g.flatten() for g in clipped.values()]), wanted, **close)
    assert_close_at_any_scale([g.flatten() for g in clipped.values()], wanted.split(sizes))
    assert_close(model.state_dict(), state)
    return found.route


@pytest.mark.parametrize("kind", [kind for kind in LAYERS if kind != "sampled"])
def test_per_sample_gradients_of_a_layer(kind):
    model, x = model_of(kind), torch.randn(5, WIDTH)
    route = assert_per_sample_is_right(model, model, x)
    assert route == ("rules" if kind == "Linear" else "loop")
    refusal = pytest.raises(RuntimeError, match=r"no per-sample rule for \w+ '2")
    with nullcontext() if route == "rules" else refusal, sg.expand_weights(model, 5):
        model(x).sum().backward()


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "grouping"])
def test_per_sample_gradients_under_a_technique(wrapper):
    model, x = model_of("Linear"), torch.randn(512, WIDTH)
    module = WRAPPERS[wrapper](model, x) if wrapper in WRAPPERS else model
    with sg.group_param_grads(model) if wrapper == "grouping" else nullcontext():
        route = assert_per_sample_is_right(model, module, x[:5])
        with sg.expand_weights(module, 5):
            module(x[:5]).sum().backward()
    assert route == "rules"
    exact = [torch.autograd.grad(model(row).sum(), model[2].weight)[0] for row in x[:5]]
    assert_close(model[2].weight.grad_sample, torch.stack(exact))


def test_per_sample_gradients_of_a_weight_that_is_an_argument_of_a_checkpoint():
    # With as many samples as outputs, a replay that swapped input and weight would not be noticed.
    layer, x = nn.Linear(4, 4), torch.randn(4, 4)
    model = Through(layer, lambda m, x: sg.checkpoint(nn.functional.linear, x, m.weight, m.bias))
    assert assert_per_sample_is_right(model, model, x) == "rules"


@pytest.mark.parametrize("kind", ["GridLinear", "GridMLP", "BlockSparseLinear"])
def test_sparsify_reports_the_layers_that_it_cannot_convert(kind):
    model = model_of(kind)
    with pytest.warns(UserWarning, match=f"'2' \\(there is no sparse {kind}"):
        sg.sparsify(model, POLICY)
    assert model[0].depth == 2


def two_processes(*arguments):
    """torchrun, with both its rendezvous and gloo on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, env=environment, text=True, timeout=600)


@pytest.mark.slow
def test_the_torchrun_example_learns_and_shares_Y_max():
    output = two_processes(Path(__file__).parents[2] / "examples" / "distributed.py")
    lines = re.findall(r"accuracy (\S+), own Y_max (\S+), shared (\S+)", output)
    accuracies, own, shared = (set(map(float, column)) for column in zip(*lines, strict=True))
    assert (len(accuracies), len(own), shared) == (1, 2, {max(own)})
    assert min(accuracies) > 0.7


DISTRIBUTED = [
    *((kind, None) for kind in LAYERS),
    *(("SparseGradLinear", wrapper) for wrapper in WRAPPERS),
    *((kind, "grouping") for kind in ("Linear", "BlockSparseLinear")),
]


@pytest.mark.slow
def test_distributed_gradients_are_the_mean_of_each_process_s_own():
    assert two_processes(__file__).count("agrees") == 2 * len(DISTRIBUTED)


def one_of_two_processes():
    dist.init_process_group("gloo")
    for kind, wrapper in DISTRIBUTED:
        torch.manual_seed(dist.get_rank())  # so weights, layouts and data all differ at first
        model, x = model_of(kind), torch.randn(256, WIDTH)
        parallel = DistributedDataParallel(WRAPPERS.get(wrapper, lambda m, _: m)(model, x))
        twin = copy.deepcopy(model)
        exact = trained(twin, twin, x)
        for gradient in exact["parameters"]:
            dist.all_reduce(gradient.div_(2))
        context = partial(sg.group_param_grads, model) if wrapper == "grouping" else nullcontext
        assert_same_training(trained(model, parallel, x, context), exact)
        print(kind, wrapper, "agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    one_of_two_processes()
