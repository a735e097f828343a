"""A step like the example stays within its budget, or a warning says why it did not."""

import gc
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.meters.memory import trace_memory

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mlp(depth=6):
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(depth)))


def tightest(model, x, loss_fn=None):
    with pytest.raises(ValueError, match="smallest") as caught:
        sg.fit_budget(model, x, 0, loss_fn=loss_fn)
    return sg.fit_budget(model, x, caught.value.smallest, loss_fn=loss_fn), caught.value.smallest


def peak(fitted, x, loss_fn):
    def step():
        output = fitted(x)
        loss_fn(output).backward()

    fitted.zero_grad()
    return trace_memory(step).peak_bytes


def tied():
    model = nn.Sequential(nn.Embedding(2000, 128), mlp(1), nn.Linear(128, 2000, bias=False))
    model[2].weight, x = model[0].weight, torch.arange(8)
    return model, x, lambda y: F.cross_entropy(y, x)


def one_layer_again_and_again():
    return nn.Sequential(*[nn.Linear(256, 256), nn.Tanh()] * 5), torch.randn(16, 256), torch.sum


def a_penalty_on_the_weights():
    model = mlp()
    return (
        model,
        torch.randn(32, 128),
        lambda y: y.mean() + sum(p.square().sum() for p in model.parameters()),
    )


def a_head_in_the_loss():
    head, labels = nn.Linear(128, 1000), torch.arange(64)
    return mlp(), torch.randn(64, 128), lambda y: F.cross_entropy(head(y), labels)


class SideResult(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = y.square().mean()
        return y.tanh()


def a_side_result_in_the_loss():
    model = nn.Sequential(mlp(2), SideResult(128, 128), *mlp(3))
    return model, torch.randn(256, 128), lambda y: y.mean() + model[1].penalty


class Force(nn.Linear):
    def forward(self, x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(super().forward(x).sin().sum(), x, create_graph=True)[0]


def autograd_in_a_stage():
    return nn.Sequential(*mlp(2), Force(128, 128), *mlp(3)), torch.randn(256, 128), torch.mean


def pruned():
    model = mlp(10)
    for block in model:
        prune.random_unstructured(block[0], "weight", 0.5)
    return model, torch.randn(64, 128), torch.mean


def layers_that_keep_their_output():
    model = mlp(10)
    for block in model:
        block.register_forward_hook(lambda module, _, y: setattr(module, "last", y.detach()))
    return model, torch.randn(512, 128), torch.mean


def dropout_that_is_off_before_an_in_place_op():
    layers = (
        f() for _ in range(5) for f in (lambda: nn.Linear(8, 8), nn.Dropout, lambda: nn.ReLU(True))
    )
    return nn.Sequential(*layers).eval(), torch.randn(4096, 8, requires_grad=True), torch.mean


@pytest.mark.parametrize(
    "make",
    [
        tied,
        one_layer_again_and_again,
        a_penalty_on_the_weights,
        a_head_in_the_loss,
        a_side_result_in_the_loss,
        autograd_in_a_stage,
        pruned,
        layers_that_keep_their_output,
        dropout_that_is_off_before_an_in_place_op,
    ],
)
def test_the_smallest_budget_holds_with_plain_gradients(make):
    model, x, loss_fn = make()
    fitted, budget = tightest(model, x, loss_fn)
    assert 0.5 * budget < peak(fitted, x, loss_fn) <= budget
    exact = torch.autograd.grad(loss_fn(model(x)), [*model.parameters()])
    assert_close(tuple(p.grad for p in model.parameters()), exact)


def test_autocast_s_copies_of_the_weights_are_counted():
    model, x = mlp(12), torch.randn(256, 128)
    with torch.autocast("cpu"):
        fitted, budget = tightest(model, x)
        assert peak(fitted, x, torch.mean) <= budget
    model.zero_grad()
    forward = torch.autocast("cpu")(fitted)
    assert trace_memory(lambda: forward(x).mean().backward()).peak_bytes <= budget


def test_hooks_on_the_sequential_itself_are_kept():
    model, x = mlp(2), torch.randn(4, 128)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    assert_close(sg.fit_budget(model, x, 2**20)(x), model(x))


def test_planning_moves_no_state_of_the_model_s_or_the_loss_s():
    draws, other, count = torch.Generator(), torch.Generator(), torch.zeros(())

    class Noisy(nn.Linear):
        def forward(self, x):
            self.seen.append(count.add_(1))
            return super().forward(x) + torch.randn(1, generator=draws)

    layer, before = Noisy(2, 2), draws.get_state()
    layer.seen = []
    sg.fit_budget(
        nn.Sequential(layer),
        torch.ones(1, 2),
        2**20,
        loss_fn=lambda y: y.sum() * torch.rand((), generator=other),
    )
    assert_close([draws.get_state(), other.get_state()], [before, before])
    assert (count, layer.seen) == (0, [])


def test_lazy_layers_get_their_weights_as_in_a_first_call():
    model, x = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh()), torch.randn(9, 3)
    twin = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh())
    torch.manual_seed(1)
    fitted = sg.fit_budget(model, x, 2**20)
    torch.manual_seed(1)
    assert_close((twin(x), twin.state_dict()), (fitted(x), fitted.state_dict()))


def test_a_part_that_came_in_evaluation_mode_is_planned_for_training():
    model, x = nn.Sequential(mlp(2), nn.Dropout().eval(), mlp(2)), torch.randn(512, 128)
    fitted = sg.fit_budget(model, x, 2**30)
    assert not model[1].training
    assert peak(fitted.train(), x, torch.mean) <= fitted.predicted_peak_bytes
    model = nn.Sequential(nn.Linear(128, 8), nn.BatchNorm1d(8).eval())
    assert_close(sg.fit_budget(model, x[:1], 2**30)(x[:1]), model(x[:1]))


def test_changes_that_take_less_are_silent():
    model, x = mlp(), torch.randn(256, 128)
    fitted, budget = tightest(model, x)
    assert peak(fitted, x[:100], torch.mean) <= budget
    model[:2].requires_grad_(False)
    assert peak(fitted.eval(), x, torch.mean) <= budget


LABELS, TARGETS = torch.arange(512) % 128, torch.linspace(0, 1, 512 * 128).view(512, 128)
WIDE = torch.ones(128, 2000)


def smoothed_by_hand(y):
    shifted = y[:-1].contiguous() / 2
    surprise = -shifted.log_softmax(1)
    return surprise.gather(1, LABELS[1:, None]).mean() + 0.1 * surprise.sum()


def step_by_step(y):
    scaled = 2 * y
    moved = scaled + 1
    error = moved - TARGETS
    weighted = error * TARGETS
    masked = weighted * (LABELS > 5)[:, None]
    return masked.sum()


LOSSES = {
    "smoothed by hand": smoothed_by_hand,
    "step by step": step_by_step,
    "mse by hand": lambda y: (y - TARGETS).pow(2).mean(),
    "distilled": lambda y: F.kl_div((y / 2).log_softmax(1), TARGETS.softmax(1), reduction="sum"),
    "sum": torch.sum,
    "mean square": lambda y: y.square().mean(),
    "mse": lambda y: F.mse_loss(y, TARGETS),
    "l1": lambda y: F.l1_loss(y, TARGETS),
    "cross-entropy": lambda y: F.cross_entropy(y, LABELS),
    "smoothed": lambda y: F.cross_entropy(y, LABELS, label_smoothing=0.1),
    "logistic": lambda y: F.binary_cross_entropy_with_logits(y, TARGETS),
    "norm": lambda y: y.norm(dim=1).mean(),
    "normalised": lambda y: (F.normalize(y) * TARGETS).sum(),
    "first token": lambda y: y[:, 0].exp().sum(),
    "contrastive": lambda y: F.cross_entropy(y @ y.T, torch.arange(512)),
    "wide head": lambda y: (y @ WIDE).logsumexp(1).mean(),
    "long": lambda y: y.sin().cos().sin().cos().sin().cos().sin().cos().sin().cos().sin().mean(),
    "repeated": lambda y: y.repeat(1, 6).square().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("mib", [2.2, 4, 20])
def test_an_untold_loss_warns_if_it_is_too_large_and_not_if_it_has_room(name, mib):
    model, x = mlp(4), torch.randn(512, 128)
    fitted = sg.fit_budget(model, x, mib * 2**20)
    with warnings.catch_warnings(record=True, action="always") as caught:
        room = mib * 2**20 - peak(fitted, x, LOSSES[name])
    said = ["pass loss_fn=" in str(warning.message) for warning in caught]
    # The estimate may be one output too high, as backward formulas differ between torch's versions.
    assert said in ([True] * (room < 0), [True] * (room < x.nbytes))


def told(step):
    """Returns the step's peak, the warnings that it gave, and the budget that the last names."""
    gc.collect()  # Python then keeps the step's tensors among its young objects.
    with warnings.catch_warnings(record=True, action="always") as caught:
        used = trace_memory(step).peak_bytes
    said = " ".join(str(warning.message) for warning in caught)
    return used, said, said and re.findall('"(.+?)" would be enough', said)[-1]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("share", [1, 1.1, 1.25, 1.5])
def test_an_output_that_is_gone_before_backward_still_counts_for_the_loss(name, share):
    model, x, loss_fn = (
        nn.Sequential(mlp(2), nn.Linear(128, 128)),
        torch.randn(512, 128),
        LOSSES[name],
    )
    budget = int(share * tightest(model, x)[1])
    fitted = sg.fit_budget(model, x, budget)
    used, said, enough = told(lambda: loss_fn(fitted(x)).backward())
    assert used <= budget or "pass loss_fn=" in said
    if said:
        model.zero_grad()
        fitted = sg.fit_budget(model, x, enough, loss_fn=loss_fn)
        used, said, _ = told(lambda: loss_fn(fitted(x)).backward())
        assert (used <= fitted.plan.budget, said) == (True, "")


@pytest.mark.parametrize("share", [1, 1.2, 1.4, 1.6, 1.8, 2, 3])
def test_results_that_the_loop_holds_in_its_variables_are_counted(share):
    def step():
        output = fitted(x)
        scaled = 2 * output
        moved = scaled + 1
        flat = (moved * TARGETS).flatten()  # Only this view holds the product.
        flat.mean().backward()

    model, x, loss_fn = mlp(4), torch.randn(512, 128), lambda y: ((2 * y + 1) * TARGETS).mean()
    budget = int(share * tightest(model, x, loss_fn)[1])
    fitted = sg.fit_budget(model, x, budget, loss_fn=loss_fn)
    used, said, _ = told(step)
    assert ("your variables still hold" in said) == (used > budget)
    assert used > budget if share == 1 else share < 3 or used <= budget


def test_a_penalty_that_the_planner_was_not_told_warns():
    model, x, loss_fn = a_penalty_on_the_weights()
    fitted, budget = tightest(model, x)
    with pytest.warns(UserWarning, match="pass loss_fn="):
        assert peak(fitted, x, loss_fn) > budget


def test_a_loss_must_be_one_number():
    with pytest.raises(ValueError, match="loss_fn must return one number"):
        sg.fit_budget(mlp(1), torch.ones(2, 128), 2**20, loss_fn=lambda y: y.sum(1))
