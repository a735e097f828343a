"""`FitLab`'s scaled figures against whole estimates, and those against a real step."""

import copy
import io
from contextlib import redirect_stdout

import pytest
import real_models
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.labs import FitLab
from sparsegrad_lab.labs.fit import experiment, recipe

pytestmark = pytest.mark.usefixtures("undrawn")
methods = st.builds(
    recipe.Method, *map(st.sampled_from, experiment.OPTIONS.values()), *[st.booleans()] * 3
)


def printed(code, **yours):
    with redirect_stdout(io.StringIO()) as text:
        exec(code, yours)
    return text.getvalue().splitlines()


def whole_estimate(width, depth, samples, tokens, method):
    with torch.device("meta"):
        model = recipe.decoder(width, depth, method)
    timeline = recipe.estimated(model, torch.zeros(samples, tokens, dtype=torch.long), method)
    return max(event.live_bytes for event in timeline)


@settings(max_examples=20)
@given(methods, st.sampled_from([768, 1600, 4096]), st.integers(4, 9), st.integers(1, 5))
def test_scaling_up_agrees_with_a_whole_estimate(method, width, depth, samples):
    sizes = width, depth, samples, 256 * (1 + depth % 3)
    scaled = recipe.scaled_up(recipe.small_timelines(method), *sizes)
    assert scaled.total == pytest.approx(whole_estimate(*sizes, method), rel=0.02)


def test_the_largest_size_and_the_change_that_saves_most():
    lab = FitLab(size="6.7B", batch_size=4, length=2048)
    result = lab.result
    whole = whole_estimate(4096, 32, 4, 2048, recipe.Method())
    assert result.peaks.total == pytest.approx(whole, rel=0.01)
    assert printed(lab.code()) == [str(result.peaks)]
    totals = {label: peaks.total for label, peaks in result.after.items()}
    assert totals[result.best] == min(totals.values())
    lab.set(**result.changes[result.best])
    assert lab.result.peaks.total == totals[result.best]


def test_the_sizes_are_named_after_their_parameters():
    for name, sizes in experiment.SIZES.items():
        with torch.device("meta"):
            count = sum(p.numel() for p in recipe.decoder(*sizes, recipe.Method()).parameters())
        named = float(name[:-1]) * {"M": 1e6, "B": 1e9}[name[-1]]
        assert count == pytest.approx(named, rel=0.03)


@pytest.mark.parametrize(
    "changes",
    [{}, {"optimizer": "Adafactor", "checkpoints": True, "tiles": True, "in_backward": True}],
    ids=["plain", "lean"],
)
def test_the_button_measures_a_real_step(changes):
    lab = FitLab(batch_size=1, **changes)
    before = lab.png
    assert lab.result.measured is None
    result = lab.run().result
    for phase, parts in result.peaks.parts.items():
        assert sum(result.measured.parts[phase]) == pytest.approx(sum(parts), rel=0.02)
    assert lab.png != before
    assert "print(measured(" in lab.code()
    lab.set(batch_size=2)
    assert lab.result.measured is None


def test_a_real_step_that_is_too_large_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"must have 125M parameters .* got 355M"):
        FitLab(size="355M").run()
    monkeypatch.setattr(experiment, "MOST_REAL_BYTES", 2**30)
    with pytest.raises(ValueError, match=r"must fit in 1.0 GiB .* got 2.2 GiB"):
        FitLab().run()


@pytest.mark.parametrize("name", ["Llama", "U-Net"])
def test_your_model_is_estimated_behind_the_button(name):
    model, batch, _ = real_models.build(name)
    example, loss_fn = batch, None
    if name == "U-Net":
        batch = example, torch.randint(10, (4, 64, 64))
        loss_fn = lambda y: torch.nn.functional.cross_entropy(y, batch[1])  # noqa: E731
    before = copy.deepcopy(model.state_dict())
    lab = FitLab(model, batch)
    assert "Press Run" in lab.summary
    result = lab.run().result
    optimizer = torch.optim.AdamW(model.parameters())
    whole = sg.estimate(model, example, loss_fn=loss_fn, optimizer=optimizer)
    assert result.peaks.total == pytest.approx(whole.total_bytes, rel=0.01)
    assert result.after["checkpoints"].total < 0.9 * result.peaks.total
    assert result.best in result.after
    assert printed(lab.code(), model=model, batch=batch) == [str(result.peaks)]
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    lab.set(**result.changes["Adafactor"])
    assert lab.result.peaks == result.after["Adafactor"]


def test_a_batch_needs_a_model_and_a_model_a_batch():
    with pytest.raises(ValueError, match="got model=None"):
        FitLab(batch=torch.ones(2, 3))
    with pytest.raises(TypeError, match="batch must be"):
        FitLab(sg.models.mlp())


def test_a_change_that_your_model_cannot_take_hides_no_other():
    class OnlyFloat32(torch.nn.Linear):
        def forward(self, x):
            assert self.weight.dtype == torch.float32, "float32, please"
            return super().forward(x)

    lab = FitLab(OnlyFloat32(512, 512), (torch.randn(4, 512), torch.randn(4, 512))).run()
    assert lab.result.changes.keys() - lab.result.after.keys() == {"bfloat16 weights"}
    assert (lab.result.best, "2.0 MiB" in lab.summary, bool(lab.png)) == ("SGD", True, True)
    lab.set(precision="bfloat16 weights")
    with pytest.raises(AssertionError, match="float32, please"):
        lab.run()
