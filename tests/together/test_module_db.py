"""Every module in torch's own test database, with its sample inputs, under each technique."""

import copy
import os
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import sparsegrad_lab as sg
from sparsegrad_lab.checkpointing.budget.fitted import fitted

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
MOST_SAMPLES = int(
    os.environ.get("MODULE_SAMPLES", 4)
)  # of each module in each mode, spread over its list


@pytest.fixture(scope="module")
def database():
    """Importing it freezes torch's global flags, which later tests must find as they were."""
    from torch.testing._internal.common_modules import module_db

    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    return module_db


def samples(database):
    for info in database:
        for training in (True, False)[: 1 + info.train_and_eval_differ]:
            options = {"device": "cpu", "dtype": torch.float64, "training": training}
            found = info.module_inputs_func(info, requires_grad=False, **options)
            found = [sample for sample in found if sample.forward_input is not None]
            for sample in found[:: -(-len(found) // MOST_SAMPLES)]:
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).double().train(training)
                yield f"{info.name} {sample.desc} {training=}", module, (given.args, given.kwargs)


def is_real(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class Around(nn.Module):
    """Takes one tensor and returns one, whatever the module does: the first real argument."""

    def __init__(self, module, arguments):
        super().__init__()
        self.module, self.arguments = module, arguments
        self.first = next(
            filter(is_real, tree_leaves(arguments)), torch.ones(1, dtype=torch.float64)
        )

    def forward(self, x):
        def given(value):
            return x.clone() if value is self.first else value

        args, kwargs = tree_map(given, self.arguments)
        outputs = filter(is_real, tree_leaves(self.module(*args, **kwargs)))
        return torch.cat([x.flatten().sin(), *(y.flatten() for y in outputs)])


def step(forward, model, x):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    y = forward(model)(x)
    (y.sin() * torch.rand_like(y)).sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()], model.state_dict(), torch.rand(1)


def scheduled(x):
    """A schedule that replays the module twice: small inputs would fit any budget unreplayed."""

    def fit(model):
        plan = sg.fit_budget(model, x.clone().requires_grad_(), 2**40).plan
        schedule = sg.revolve(len(plan.bounds) - 1, 1)
        assert schedule.forward_calls >= 6 or not x.numel()  # where there is nothing to store
        return fitted(model, replace(plan, moves=schedule.actions))

    return fit


TECHNIQUES = {
    "checkpoint": lambda x: lambda model: lambda x: sg.checkpoint(model, x),
    "recompute": lambda x: sg.recompute(),
    "fit_budget": scheduled,
}


@pytest.mark.parametrize("technique", TECHNIQUES)
def test_the_step_is_the_plain_one(database, technique):
    count = 0
    for name, module, arguments in samples(database):
        around = Around(module, arguments)
        with torch.no_grad():
            around(around.first)  # a lazy module cannot be copied before it has run
        model, x = nn.Sequential(around, nn.Tanh(), nn.Softsign()), around.first
        try:
            ours = step(TECHNIQUES[technique](x), copy.deepcopy(model), x)
            assert_close(ours, step(lambda plain: plain, model, x), equal_nan=True)
        except Exception as error:
            error.add_note(name)
            raise
        count += 1
    assert count > 300


class Each(nn.Module):
    """Scales a batch, and runs the module on all of it."""

    def __init__(self, module):
        super().__init__()
        self.module, self.scale = module, nn.Linear(1, 1, dtype=torch.float64)

    def forward(self, *inputs):
        scaled = [self.scale(x[..., None])[..., 0] if is_real(x) else x for x in inputs]
        return next(filter(is_real, tree_leaves(self.module(*scaled))))


def test_per_sample_gradients_are_the_loop_s(database):
    """Its samples have batches anywhere or nowhere, so the loop decides which can be used."""
    routes = []
    for name, module, (args, kwargs) in samples(database):
        if kwargs or not all(isinstance(x, torch.Tensor) and x.dim() and x.numel() for x in args):
            continue
        model, size = Each(module), len(args[0])
        try:
            with torch.no_grad():
                model(*args)  # a lazy module cannot be copied before it has run
            before, twin = torch.get_rng_state(), copy.deepcopy(model)
            whole, one = twin(*args), twin(*(x[:1] for x in args))
            assert whole.dim() and (len(whole), len(one)) == (size, 1)  # noqa: PT018
            assert torch.equal(before, torch.get_rng_state())
            assert all(len(x) == size for x in args)
        except (AssertionError, RuntimeError, ValueError, IndexError):
            continue

        def loss_fn(outputs, _):
            return outputs.sin().reshape(len(outputs), -1).sum(1)

        try:
            found = sg.per_sample_grads(model, loss_fn, args, None, verify=True)
            norms = sg.per_sample_norms(model, loss_fn, args, None)
        except ValueError as error:
            assert "BatchNorm" in name and "normalises over the batch" in str(error)  # noqa: PT017, PT018
            continue
        except RuntimeError as error:  # it is given its random numbers by a sample's place
            assert "FractionalMaxPool" in name and "sample's place" in str(error)  # noqa: PT017, PT018
            continue
        for b in range(size):
            twin = copy.deepcopy(model)
            loss = loss_fn(twin(*(x[b : b + 1] for x in args)), None).sum()
            exact = torch.autograd.grad(loss, [*twin.parameters()], materialize_grads=True)
            ours = tuple(g[b] for g in found.values()), norms[b]
            norm = torch.cat([g.flatten() for g in exact]).norm()
            assert_close(ours, (exact, norm), equal_nan=True, msg=lambda m, n=name: f"{n}: {m}")
        routes.append(found.route)
    assert routes.count("rules") > 100
    assert {"vmap", "loop"} < set(routes)
