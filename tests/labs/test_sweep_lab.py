import copy
import csv
import html

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab.labs import SweepLab
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, FASHION
from sparsegrad_lab.labs.sweep.experiment import Grid, Point, SweepResult, job

SMALL = {"shares": [0.1, 0.5], "zetas": [0.5]}  # dense, two fixed shares and four others


@pytest.fixture
def yours():
    x = torch.randn(140, 3, 6)
    layers = nn.Conv1d(3, 10, 3), nn.Tanh(), nn.Flatten(), nn.Linear(40, 20), nn.Linear(20, 2)
    labels = (x[:, 0, 0] > 0).long()
    data = TensorDataset(x[:100], labels[:100]), TensorDataset(x[100:], labels[100:])
    return {"model": nn.Sequential(*layers), "data": data}


@pytest.mark.parametrize("model", CLASSIFIERS)
@pytest.mark.slow
def test_the_stored_sweep_is_what_training_gives(model):
    """Within what another processor's rounding grows to in an epoch."""
    result = SweepLab(model).result
    assert result.title.startswith("Stored sweep")
    turns = {
        (dict(turn.keywords)["policy"], dict(turn.keywords)["number"]): turn
        for turn in job(CLASSIFIERS[model], FASHION, Grid(), 1, 3).turns()
    }
    for policy, seed in [(None, 1), (sg.Fixed(0.1), 2), (sg.TinyProp(0.02, 0.8, 0.7), 0)]:
        kept, again = result.trials[policy][seed], turns[policy, seed].run()
        assert kept.accuracy == pytest.approx(again.accuracy, abs=0.02)
        assert kept.work == pytest.approx(again.work, rel=0.2)
    for old, new in zip(kept.masks, again.masks, strict=True):
        assert (old.layer, old.N, old.marks.shape) == (new.layer, new.N, new.marks.shape)
        assert old.shares.mean() == pytest.approx(new.shares.mean(), rel=0.3)


def test_a_sweep_of_your_model_counts_right_and_leaves_it_alone(yours, capsys):
    state, rng = copy.deepcopy(yours["model"].state_dict()), torch.get_rng_state()
    lab = SweepLab(**yours, **SMALL)
    assert "stored" not in lab.controls
    result = lab.run().result
    assert "Your sweep, 7 of 7 runs" in lab.summary
    conv, linear = 40 * 9, 2 * 20 * 40  # at depths 2 and 1
    assert result.dense.work == 1
    assert result.scores[Point(0.1, 0.1, 1)].work == pytest.approx(0.1)
    damped = (0.125 * conv + 0.25 * linear) / (conv + linear)
    assert result.scores[Point(0.5, 0.5, 0.5)].work == pytest.approx(damped)
    for masks in result.trials[sg.TinyProp(0.1, 0.5, 1)][0].masks:
        assert np.array_equal(masks.marks.mean(1), masks.shares)
        assert (np.diff(masks.shares) <= 0).all()
        assert masks.shares[0] > masks.shares[-1]
    assert_close(yours["model"].state_dict(), state)
    assert torch.equal(torch.get_rng_state(), rng)

    exec(lab.code(), dict(yours))
    assert capsys.readouterr().out.splitlines() == [str(t) for (t,) in result.trials.values()]


def test_a_stopped_sweep_shows_what_it_has_and_goes_on(yours, monkeypatch):
    lab, fit, calls = SweepLab(**yours, **SMALL), sg.fit, iter(range(7))  # two calls a run
    empty = lab.png

    def interrupted(*args, **keywords):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return fit(*args, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(sg, "fit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            lab.run()
    assert "3 of 7 runs" in lab.summary
    assert all(point.is_fixed for point in lab.result.scores)
    assert lab.png != empty
    (dense,) = lab.result.trials[None]
    assert "7 of 7 runs" in lab.run().summary
    assert lab.result.trials[None][0] is dense
    lab.set(seeds=2)
    assert "7 of 14 runs" in lab.summary


def test_another_rate_is_not_the_stored_sweep_s():
    lab = SweepLab(lr=0.01)
    assert not lab.result.is_stored
    lab.set(stored=True)
    assert lab.controls["lr"].value == 0.003


def test_running_turns_from_the_stored_sweep_to_yours_and_both_stay(monkeypatch):
    lab, before = SweepLab(), SweepLab().png
    monkeypatch.setattr(SweepResult, "measure", lambda *_: None)
    assert lab.run().summary.startswith("Your sweep, 0 of 255 runs")
    lab.set(epochs=2)
    lab.set(stored=True)
    assert lab.png == before
    lab.set(epochs=2)
    assert not lab.result.is_stored


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_the_front_is_what_nothing_beats_and_the_csv_says_so(model, tmp_path):
    lab = SweepLab(model)
    runs = {point: (score.work, score.accuracy) for point, score in lab.result.scores.items()}
    unbeaten = {
        (W, A)
        for W, A in runs.values()
        if all(w > W or a < A or (w, a) == (W, A) for w, a in runs.values())
    }
    assert {runs[point] for point in lab.result.front} == unbeaten
    with lab.save(tmp_path / "sweep.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), {row["sweep"] for row in rows}) == (255, {"stored"})
    on_it = {row["policy"] for row in rows if row["on the front"] == "True"}
    assert on_it == set(map(str, lab.result.front))
    paper = [
        float(row["test accuracy"]) for row in rows if row["policy"] == "TinyProp(0.1, 0.8, 0.9)"
    ]
    assert np.mean(paper) == pytest.approx(runs[0.1, 0.8, 0.9][1])


def test_a_click_gives_the_point_s_policy_and_masks(pointer):
    lab = SweepLab()
    mouse = pointer(lab)
    for index, point in list(enumerate(lab.result.scores))[::9]:
        mouse.click("points", 0, index)
        assert lab.policy == Grid().policy(point)
        assert str(point) in mouse.text("points", 0, index)
        code = html.unescape(lab._picture.frame["notes"].split(">", 1)[1].removesuffix("</pre>"))
        exec(code, names := {"sg": sg})
        assert names["policy"] == lab.policy
        share = lab.result.trials[lab.policy][0].masks[0].shares[0]
        assert f"keeps {share:.1%}" in mouse.text("masks 0", 0)
    lab.set(map="S_max × zeta", S_min=0.05)
    mouse.click("map", 3, 2)
    assert lab.policy == sg.Fixed(0.05)
    assert mouse.text("map", 0, 0) == ""  # S_max would be below S_min
    mouse.click("map", 0, 0)
    assert lab.policy == sg.Fixed(0.05)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"shares": 0.1}, TypeError, r"shares must be a list.*0\.1"),
        ({"zetas": []}, TypeError, "zetas must be a list"),
        ({"shares": [0.1, 10]}, ValueError, "each of shares.*got 10"),
        ({"shares": np.linspace(0.1, 1, 9)}, ValueError, "at most 7, got 9"),
        ({"model": sg.models.mlp([])}, ValueError, "layer before its head"),
        ({"data": [[], []]}, ValueError, "length of at least 1"),
    ],
)
def test_bad_arguments_are_named(given, error, message):
    with pytest.raises(error, match=message):
        SweepLab(**given)
