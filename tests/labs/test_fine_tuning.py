"""The labs that train, on what a real fine-tune brings, and the claims of lesson 13."""

import copy
import random
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab.labs import ModelLab, RaceLab, SpeedLab, SweepLab
from sparsegrad_lab.labs._shared.recipe import with_frozen_body
from sparsegrad_lab.labs.race.view import RaceView
from sparsegrad_lab.labs.sweep.view import SweepView
from sparsegrad_lab.meters.flops import count_flops

ONE = {"seeds": 1, "top": False, "sampled": False}
SMALL = {"shares": [0.2, 0.5], "zetas": [1]}
LABS = [(RaceLab, ONE), (SweepLab, SMALL)]


def network(outputs=2, first=nn.Linear):
    sizes = (6, 30) if first is nn.Linear else (30,)
    return nn.Sequential(first(*sizes), nn.Tanh(), nn.Linear(30, 20), nn.Linear(20, outputs))


def samples(count=320):
    x = torch.randn(count, 6)
    return list(zip(x, (x[:, 0] > x[:, 1]).long().tolist(), strict=True))


def final_accuracies(lab):
    runs = lab.result.runs if isinstance(lab, RaceLab) else lab.result.trials
    return [f"{np.ravel(run.accuracy)[-1]:.1%}" for (run,) in runs.values()]


def ragged_loader():
    """Its samples differ in length, so only its collator can batch them."""
    rows = [(torch.cat([x, torch.zeros(i % 3)]), y) for i, (x, y) in enumerate(samples())]

    def cut(rows):
        noise = 0.2 * (random.random() - np.random.rand())
        return torch.stack([x[:6] + noise for x, _ in rows]), torch.tensor([y for _, y in rows])

    sampler = RandomSampler(rows, generator=torch.Generator().manual_seed(1))
    return DataLoader(rows, batch_sampler=BatchSampler(sampler, 20, False), collate_fn=cut)


@pytest.mark.parametrize(("kind", "settings"), LABS)
@pytest.mark.parametrize("form", ["loaders", "samples", "batches", "lazy"])
def test_every_form_of_data_trains_and_the_script_repeats_it(kind, settings, form, capsys):
    make = {"loaders": ragged_loader, "batches": lambda: [*ragged_loader()]}.get(form, samples)
    yours = {"model": network(first=nn.LazyLinear if form == "lazy" else nn.Linear)}
    yours["data"] = data = make(), make()
    states = [
        part.batch_sampler.sampler.generator.get_state() for part in data if form == "loaders"
    ]
    python_state = random.getstate()
    lab = kind(**yours, lr=0.02, **settings).run()
    assert random.getstate() == python_state
    assert float(final_accuracies(lab)[0][:-1]) > 85
    assert re.findall(r"test accuracy (\S+%)", lab.summary) == final_accuracies(lab)
    exec(lab.code(), dict(yours))
    assert re.findall(r"test accuracy (\S+%)", capsys.readouterr().out) == final_accuracies(lab)
    assert_close(
        states,
        [part.batch_sampler.sampler.generator.get_state() for part in data if form == "loaders"],
    )


@pytest.mark.parametrize(("kind", "settings"), LABS)
@pytest.mark.parametrize("loss_fn", [None, F.l1_loss])
def test_real_targets_are_scored_by_the_loss_that_is_gone(kind, settings, loss_fn, tmp_path):
    x, model = torch.randn(320, 6), network(3)
    data = TensorDataset(x, y := x[:, :3] - x[:, 3:])
    lab = kind(model, (data, data), loss_fn, lr=0.02, **settings).run()
    dense = (
        lab.result.runs["dense"][0].tests[-1]
        if kind is RaceLab
        else lab.result.trials[None][0].test
    )
    before = (loss_fn or F.mse_loss)(model(x), y).item()
    assert dense.first_loss == pytest.approx(before, rel=1e-4)
    assert dense.loss < before / 2
    assert f"dense: test loss removed {1 - dense.loss / before:.1%}" in lab.summary
    assert "test loss removed" in lab.save(tmp_path / "runs.csv").read_text()
    assert "test loss removed" in lab._picture.export("svg").decode()


@pytest.mark.parametrize(("kind", "settings"), LABS)
def test_a_lab_says_when_dense_training_has_learned_nothing(kind, settings):
    lab = kind(network(), (samples(), samples()), lr=1e-7, **settings).run()
    assert "Dense training learned nothing" in lab.summary
    assert "Try another lr" in (RaceView if kind is RaceLab else SweepView)().notes(lab.result)
    assert not getattr(lab.result, "front", None)
    lab.set(lr=0.01)
    assert "learned nothing" not in lab.run().summary


@pytest.mark.parametrize("kind", [RaceLab, SweepLab])
@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"lr": 0}, ValueError, "lr must be a number above 0"),
        ({"lr": "fast"}, TypeError, "lr must be"),
        ({"data": (iter([]), [])}, ValueError, "length of at least 1"),
        ({"model": nn.LazyBatchNorm1d()}, ValueError, "call it on one batch first"),
        ({"loss_fn": "mse"}, TypeError, "loss_fn must be a function"),
    ],
)
def test_bad_arguments_are_named(kind, given, error, message):
    with pytest.raises(error, match=message):
        kind(**given)


def test_the_race_takes_the_whole_rule_and_starts_a_deep_model_gently():
    lab = RaceLab(network(), (samples(), samples()), S_min=0.07, S_max=0.33, zeta=0.982, **ONE)
    (run,) = lab.run().result.runs["TinyProp 7%–33%, zeta 0.982"]
    assert run.way.policy == sg.TinyProp(0.07, 0.33, 0.982)
    assert SweepLab(S_min=0.07, S_max=0.33, zeta=0.982).policy == run.way.policy
    deep = sg.models.mlp([8] * 40)
    assert RaceLab(deep).controls["zeta"].value ** 40 == pytest.approx(0.5, abs=0.02)
    assert SweepLab(deep, pick="sampled", decay=0.9).policy == sg.TinyProp(
        0.1, 0.8, 0.983, pick="sampled", decay=0.9
    )


def test_a_frozen_body_and_bfloat16_are_those_of_a_plain_loop():
    model, data = network(), samples(64)
    batches = [*DataLoader(data, 8)]
    rivals = {"frozen": True, "bfloat16": True, "tinyprop": False, "optimizer": "SGD", "lr": 0.1}
    runs = RaceLab(model, (batches, data), **rivals, **ONE).run().result.runs
    for label, (run,) in runs.items():
        twin = copy.deepcopy(model)
        twin[:-1].requires_grad_(label != "frozen body")
        optimizer, flops = torch.optim.SGD(twin.parameters(), 0.1), 0
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        precision = torch.autocast("cpu", enabled=label == "bfloat16")
        for x, y in batches:
            flops += count_flops(precision(lambda: F.cross_entropy(twin(x), y))().backward)  # noqa: B023
            optimizer.step(), optimizer.zero_grad(), cosine.step()
        assert run.flops[-1] == flops
        assert run.tests[-1].loss == pytest.approx(
            precision(sg.evaluate)(twin, data).loss, rel=1e-5
        )


def test_the_body_is_what_runs_first_whatever_was_defined_first():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(64, 10), sg.models.transformer(depth=1)[:-2]

        def forward(self, x):
            return self.head(self.body(x).mean(1))

    frozen = with_frozen_body(Backwards(), (torch.rand(2, 1, 28, 28), None), 0.1)
    assert [n for n, p in frozen.named_parameters() if p.requires_grad] == [
        "head.weight",
        "head.bias",
    ]


def test_a_frozen_body_includes_a_tied_head_and_needs_no_matrix():
    tied, ids = sg.models.decoder(16, 8, 2), torch.randint(16, (2, 4))
    tied.head.weight = tied.words.weight
    names = [
        n for n, p in with_frozen_body(tied, (ids, None), 0.2).named_parameters() if p.requires_grad
    ]
    assert {name.rpartition(".")[0] for name in names} == {"blocks.1.mlp.2", "norm"}
    norms = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4))
    frozen = with_frozen_body(norms, (torch.rand(2, 4), None), 0.33)
    assert [layer.weight.requires_grad for layer in frozen] == [False, True]


def test_the_survey_measures_both_rivals_and_its_summary_has_the_figures(monkeypatch):
    name = "sparsegrad_lab.labs.model.techniques.multiplies_bfloat16"
    monkeypatch.setattr(name, lambda device: False)
    assert "no instructions" in ModelLab("MLP").result.rows["bfloat16"].note
    monkeypatch.setattr(name, lambda device: True)
    lab = ModelLab("MLP", batch_size=8).run()
    frozen, halved = (lab.result.rows[name].cost for name in ("frozen body", "bfloat16"))
    forward, head = 784 * 256 + 256 * 256 + 2560, 2560
    assert frozen.flops == pytest.approx((forward + head) / (3 * forward - 784 * 256))
    assert not halved.exact
    assert halved.cosine > 0.99
    assert f"({frozen.memory:.2f}×), {1e3 * frozen.seconds:,.1f} ms" in lab.summary


def test_speed_is_measured_in_the_chosen_precision():
    lab, seen = SpeedLab(width=128, batch_size=8, precision="bfloat16"), set()
    with nn.modules.module.register_module_forward_hook(lambda *call: seen.add(call[2].dtype)):
        lab.run()
    assert seen == {torch.bfloat16}
    assert lab.result.points[0].path == "kernel"


@pytest.fixture(scope="module")
def lesson():
    """Returns a function that runs the cell with this text in it, after the lesson's first."""
    path = Path(__file__).parents[2] / "notebooks" / "13_fine_tuning.ipynb"
    cells, names = [c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code"], {}

    def run(text, replacement=None):
        (cell,) = (cell for cell in cells if text in cell)
        exec(cell.replace(text, replacement or text).replace("plt.show()", "plt.close()"), names)
        return names

    run("upright = ")
    exec(re.split(r"\nshown = ", next(c for c in cells if "race = " in c))[0], names)
    return run


def test_13_tinyprop_nearly_equals_dense_and_a_frozen_body_does_not(lesson):
    lab = lesson("race = ")["race"]
    dense, frozen, halved, tinyprop = map(lab.result.accuracy, lab.result.runs)
    assert max(abs(dense - tinyprop), abs(dense - halved)) < 0.012
    assert 0.09 < lab.result.work("TinyProp 1%–80%") < 0.13
    assert 0.025 < dense - frozen < 0.05
    lab.controls["trained"].index += 1
    assert lab.controls["trained"].value == 0.5
    assert frozen < lab.run().result.accuracy("frozen body") < (frozen + dense) / 2


def test_13_right_digits_cost_little_and_an_untrained_network_s_all_the_same(lesson):
    untrained = lesson("untrained = ")["shares"]
    assert 60 < untrained.mean() < 72
    assert untrained.std() < 8
    groups = lesson("(model, untrained)", "(model, model)")["groups"]
    assert groups["read correctly"].median() < 5
    assert 50 < groups["read wrongly"].mean() < 70


def test_13_a_high_s_max_matters_and_a_high_s_min_does_not(lesson):
    lab = lesson("rule = ")["rule"]

    def tinyprop(**settings):
        lab.set(**settings)
        _, label, _ = lab.run().result.runs
        return lab.result.accuracy(label), lab.result.work(label)

    accuracy, work = tinyprop()
    assert lab.result.accuracy("fixed 10%") < accuracy
    assert lab.result.work("fixed 10%") == pytest.approx(work, rel=0.2)
    assert tinyprop(S_max=0.1)[0] < accuracy - 0.015
    assert tinyprop(S_max=0.8, share=0.2) == (
        pytest.approx(accuracy, abs=0.012),
        pytest.approx(2.2 * work, rel=0.2),
    )


@pytest.mark.slow
def test_13_s_optional_part_fine_tunes_minilm_at_the_default_rate(lesson, unavailable):
    try:
        transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as error:
        unavailable(f"MiniLM cannot be loaded: {error}")
    result = lesson("DOWNLOAD = False", "DOWNLOAD = True")["text"].result
    dense, frozen, *_, tinyprop = result.runs
    assert not result.complaint
    assert min(result.accuracy(dense), result.accuracy(tinyprop)) > 0.5  # chance is a quarter
    assert result.work(tinyprop) < result.work(frozen) / 2
