"""The user's own policies and picks in the labs, and the race at equal seconds."""

import itertools
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sparsegrad_lab as sg
from sparsegrad_lab import training
from sparsegrad_lab.labs import MaskLab, RaceLab
from sparsegrad_lab.labs.race.view import RaceView


def keep_largest(g, K):
    return g * (g.abs().argsort(dim=1, descending=True, stable=True).argsort(1) < K[:, None])


class Root(sg.Policy):
    def share(self, Y, Y_max, depth):
        return 0.3 * np.sqrt(Y / Y_max)


class Fading(sg.Policy):
    calls = 0

    def share(self, Y, Y_max, depth):
        self.calls += 1
        return 1 / (1 + self.calls)


def test_a_pick_of_your_own_drives_the_mask_lab(capsys):
    settings = {"S_min": 0.02, "S_max": 0.1}
    lab, top = MaskLab(pick=keep_largest, **settings), MaskLab(**settings)
    assert "pick keep_largest" in lab.summary
    assert np.array_equal(lab.result.mask, top.result.mask)
    assert MaskLab(policy=sg.TinyProp(0.02, 0.1, 0.9, pick=keep_largest)).png == lab.png
    exec(lab.code(), {"pick": keep_largest})
    exec(top.code(), {})
    printed = capsys.readouterr().out.splitlines()
    assert printed[:3] == printed[3:]
    lab.set(pick="top")
    assert lab.png == top.png


def test_a_policy_of_your_own_takes_the_sliders_place(capsys):
    lab = MaskLab(policy=Root(), step=5)
    assert not {"S_min", "S_max", "zeta"} & set(lab.controls)
    for layer in lab.result.layers[:-1]:
        assert pytest.approx(layer.N * 0.3 * np.sqrt(layer.error), abs=0.51) == layer.K
    assert "Root.share(Y=" in lab.result.formula
    lab.set(pick="sampled")
    exec(lab.code(), {"policy": Root()})
    assert f"fc1: {lab.result.layers[0].work:.0%} kept" in capsys.readouterr().out
    assert MaskLab(policy=sg.Fixed(0.25)).result.chosen.K.tolist() == [64] * 32


def test_a_rule_with_a_memory_starts_afresh_each_time_and_is_left_alone(few_images):
    policy = Fading()
    lab = MaskLab(policy=policy)
    first = lab.png
    for step in (0, 2, 5, 10):
        lab.set(step=step)
    assert lab.png == first
    race = RaceLab(data=few_images, policies={"fading": policy}, seeds=2, tinyprop=False).run()
    one, other = race.result.runs["fading"]
    assert one.flops[-1] == other.flops[-1]
    assert policy.calls == 0


def test_a_race_of_your_own_rules(few_images, capsys, tmp_path):
    policies = {
        "=$x^{2$ <b>": Root(),
        "by hand": sg.Fixed(0.05, pick=keep_largest),
        "ours": sg.Fixed(0.05),
    }
    lab = RaceLab(data=few_images, policies=policies, seeds=1).run()
    result = lab.result
    assert list(result.runs) == ["dense", "TinyProp 5%–80%", *policies]
    assert result.accuracy("by hand") == result.accuracy("ours")
    assert result.work("by hand") == pytest.approx(result.work("ours"))
    assert "'=$x^{2$ <b>" in lab.save(tmp_path / "race.csv").read_text(encoding="utf-8")
    assert "policies['by hand']" in re.search("# These names are yours.*", lab.code())[0]
    exec(lab.code(), {"data": few_images, "policies": policies})
    assert re.findall(r"accuracy (\S+)", capsys.readouterr().out) == [
        f"{result.accuracy(label):.1%}" for label in result.runs
    ]


def test_a_rule_that_keeps_nearly_all_is_drawn_so_even_in_a_run_of_three_steps():
    data = [torch.utils.data.Subset(part, range(96)) for part in sg.load_dataset("fashion-mnist")]
    lab = RaceLab(data=tuple(data), policies={"most": sg.Fixed(0.875)}, seeds=1, tinyprop=False)
    view = RaceView()
    view.render(lab.result)
    view.render(lab.run().result)
    assert lab.result.runs["most"][0].kept["fc1"].tolist() == 10 * [0.875]
    assert view.share.get_ylim()[1] > 0.875


def test_a_faulty_rule_is_named_in_both_labs(few_images):
    class Greedy(sg.Policy):
        def share(self, Y, Y_max, depth):
            return 1 + Y

    with pytest.raises(ValueError, match=r"Greedy\.share must return"):
        MaskLab(policy=Greedy())
    lab = RaceLab(data=few_images, policies={"mine": Greedy()}, seeds=1, tinyprop=False)
    with pytest.raises(ValueError, match=r"Greedy\.share must return"):
        lab.run()
    assert "Greedy.share" in lab._message.value
    assert "1 of 2 runs done" in lab.summary


@pytest.mark.parametrize(
    ("policies", "error", "message"),
    [
        (Root(), TypeError, "policies must be like"),
        ({"mine": keep_largest}, TypeError, "policy must be a policy"),
        ({"dense": Root()}, ValueError, "'dense'"),
        ({str(i): Root() for i in range(7)}, ValueError, "at most 6, got 7"),
    ],
)
def test_bad_policies_are_named(policies, error, message):
    with pytest.raises(error, match=message):
        RaceLab(policies=policies)


def test_at_equal_seconds_each_run_has_its_own_steps_and_its_whole_decay(few_images, monkeypatch):
    """On a clock by which a dense step takes 1/16 of a second, and a sparse one 1/64."""
    clock, rates, step = SimpleNamespace(now=0.0), [], torch.optim.Adam.step

    def timed(optimizer):
        is_dense = optimizer.param_groups[0]["params"][0].grad.any(1).sum() > 40
        clock.now += 1 / 16 if is_dense else 1 / 64
        rates.append(optimizer.param_groups[0]["lr"])
        return step(optimizer)

    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(torch.optim.Adam, "step", timed)
    model = sg.models.mlp([64], activation=torch.nn.Tanh)
    ticks = {"top": False, "sampled": False, "tinyprop": False, "shared": True}
    lab = RaceLab(model, few_images, seconds=2, seeds=1, **ticks).run()
    assert "2 seconds each" in lab.summary
    assert lab.controls["epochs"].disabled
    runs = list(itertools.chain(*lab.result.runs.values()))
    assert [(run.steps[-1], run.seconds[-1]) for run in runs] == [(32, 2), (128, 2)]
    cosines = [1.5e-3 * (1 + math.cos(math.pi * i / n)) for n in (32, 128) for i in range(n)]
    assert rates == pytest.approx(cosines)
    assert runs[1].seconds == pytest.approx(np.linspace(0, 2, 11), abs=1 / 64)
