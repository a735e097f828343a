"""Where a lesson says "try this, and you will see that", the learner does.

Each lab is built by its lesson's own cell. Claims about seconds are left to the benchmarks.
"""

import ast
import re
from pathlib import Path
from unittest.mock import Mock

import nbformat
import numpy as np
import pytest

import sparsegrad_lab as sg
from sparsegrad_lab import labs
from sparsegrad_lab.exercises import check
from sparsegrad_lab.exercises.sparse import keep_largest
from sparsegrad_lab.labs.model.techniques import TECHNIQUES, DoesNotApply

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def cells_of(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def opened(lesson, name):
    (path,) = NOTEBOOKS.glob(f"{lesson}_*.ipynb")
    cells, names = cells_of(path), {**vars(labs)}
    (cell,) = (cell for cell in cells if re.search(rf"^{name} = \w+Lab\(", cell, re.M))
    imports = re.findall(r"^(?:import|from) .*", cells[0], re.M)
    exec("\n".join([*imports, cell]), names)
    return names[name]


def notch(lab, name, by):
    """Move a control that the learner can see."""
    assert name in lab._shown
    control = lab.controls[name]
    if hasattr(control, "options"):
        control.index += by
    else:
        control.value += by * control.step
    return lab.result


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_no_cell_touches_another_s_lab_or_only_checks(path):
    shown = set()
    for cell in cells_of(path):
        nodes = list(ast.walk(ast.parse(cell)))
        assert not shown & {node.id for node in nodes if isinstance(node, ast.Name)}
        assert not any(isinstance(node, ast.Assert) for node in nodes)
        shown |= set(re.findall(r"^(\w+) = \w+Lab\(", cell, re.M))


def test_00_a_tenth_of_the_work_keeps_the_direction():
    lab = opened("00", "lab")
    before = lab.result.chosen
    assert (before.work, before.cosine) == pytest.approx((0.1, 0.83), abs=0.03)
    assert notch(lab, "S_max", 1).chosen.work > before.work
    g, mask = lab.result.gradient[0], lab.result.mask[0]
    assert g[mask].min() > g[~mask].max()


def test_01_forward_piles_up_and_the_batch_moves_only_activations(pointer):
    lab = opened("01", "lab")
    forward = [text for text in pointer(lab).texts("moments") if "during forward" in text]
    assert len(re.findall(r"\(1024, 256\).*backward of", forward[-1])) == 4
    assert lab.result.timeline.memory.live()[0].shape == (1024, 1, 28, 28)
    whole = lab.result.timeline.by_kind.max(1)
    half = notch(lab, "batch_size", -16).timeline.by_kind.max(1)
    assert (half / whole.clip(1))[[0, 1, 3]] == pytest.approx([1, 1, 0.5], abs=0.01)


def test_01_the_peak_moves_from_the_update_to_backward():
    lab = opened("01", "small")
    assert lab.result.timeline.peak_phase == "update"
    assert {tensor.shape for tensor in lab.result.timeline.memory.live()[:5]} == {(256, 784)}
    assert notch(lab, "optimizer", -2).timeline.peak_phase == "backward"
    notch(lab, "optimizer", 2)
    assert notch(lab, "batch_size", 12).timeline.peak_phase == "backward"


def test_01_more_segments_cost_more_and_a_small_batch_gains_nothing(pointer):
    lab = opened("01", "segmented")
    peaks = [notch(lab, "segments", by).timeline.total.max() for by in (0, 1, 1, 1, 1)]
    assert peaks == sorted(set(peaks), reverse=True)
    timeline = lab.result.timeline
    lab.set(moment=int(timeline.offsets[timeline.by_kind[4, timeline.moments].argmax()]))
    assert "recomputed" in pointer(lab).picture.frame["notes"]
    assert notch(lab, "segments", 1).timeline.total.max() > timeline.total.max()
    notch(lab, "segments", -1)
    small = notch(lab, "batch_size", -31)
    assert small.timeline.total.max() == small.plain.total.max()


def test_02_a_tenth_holds_half():
    lab = opened("02", "lab")
    lab.set(S_min=0.1, S_max=0.1, zeta=1)
    g, mask = lab.result.gradient[0], lab.result.mask[0]
    assert (mask.sum(), g[mask].sum() / g.sum()) == (26, pytest.approx(0.5, abs=0.1))


def test_02_work_falls_as_the_network_learns():
    lab = opened("02", "learning")
    first = lab.result.chosen.work
    assert notch(lab, "step", 1).chosen.work < first
    last = notch(lab, "step", 9).chosen
    assert last.work < first / 3
    assert last.K[last.error.argmax()] > 2 * last.K[last.error.argmin()]


def test_02_zeta_fades_the_first_layer_and_not_the_second(pointer):
    lab = opened("02", "damped")
    before, after = lab.result, notch(lab, "zeta", -1)
    assert [layer.work for layer in before.layers[:2]] == pytest.approx([0.1, 0.2], abs=0.005)
    falls = [a.line[0] / b.line[0] for a, b in zip(after.layers, before.layers, strict=True)]
    assert falls[0] < falls[1] < 1
    assert after.chosen.Y.mean() < before.chosen.Y.mean()
    assert notch(lab, "zeta", -9).chosen.Y[0] < before.chosen.Y[0]
    pointer(lab).click("layers", 1, 0)
    assert np.array_equal(lab.result.signed, notch(lab, "zeta", -10).signed)


def test_02_a_convolution_spends_places_on_zeros(pointer):
    lab = opened("02", "conv")
    assert (lab.result.gradient != 0).mean() <= 0.25

    def wasted(result):
        return (result.mask[0] & (result.gradient[0] == 0)).sum()

    assert wasted(lab.result) == 0
    assert wasted(notch(lab, "S_min", 28)) > 300


def test_02_a_right_keep_largest_drives_the_lab():
    (path,) = NOTEBOOKS.glob("02_*.ipynb")
    (cell,) = (cell for cell in cells_of(path) if "yours = MaskLab" in cell)
    exec(cell, names := {**vars(labs), "check": check, "keep_largest": keep_largest})
    lab = names["yours"]
    assert "pick keep_largest" in lab.summary
    own, top = lab.result, notch(lab, "pick", -4)
    assert top.settings.pick == "top"
    assert np.array_equal(own.mask, top.mask)
    assert [x.cosine for x in own.layers] == pytest.approx([x.cosine for x in top.layers])


def test_03_top_is_biased_and_catches_up():
    race = opened("03", "race")
    result = race.result
    assert result.accuracy("sampled 5%") > result.accuracy("top 5%") + 0.02
    assert result.accuracy("TinyProp 5%–80%") > result.accuracy("dense") - 0.03
    race.set(share=0.5, sampled=False, tinyprop=False)
    assert race.run().result.accuracy("top 50%") > result.accuracy("dense") - 0.01


def test_03_sampled_reaches_beyond_rank_k():
    lab = opened("03", "masks")

    def beyond(result):
        g, mask = result.gradient, result.mask
        return (mask & (g < np.where(mask, 0, g).max(1, keepdims=True))).sum() / mask.sum()

    assert beyond(lab.result) > 0.5
    assert beyond(notch(lab, "pick", -2)) == 0


def test_03_a_sparse_head_collapses_and_an_outlier_sticks():
    head = opened("03", "head")
    sparse = head.result.accuracy("top 10%")
    assert sparse < head.result.accuracy("dense") - 0.15
    (view,) = head._picture._views.values()
    assert head.result.runs["top 10%"][0].accuracy[1:].min() > view.work.get_ylim()[0]
    head.set(dense_head=True)
    assert head.run().result.accuracy("top 10%") > sparse + 0.1

    def kept(lab):
        return [*lab.result.runs.values()][-1][0].kept["fc1"]

    stuck = opened("03", "stuck")
    shares = kept(stuck)
    assert shares[4:].max() < 0.035 < shares[2] / 2
    notch(stuck, "decay", -1)
    assert kept(stuck.run())[-1] > 1.5 * shares[-1]


def test_03_a_narrow_layer_changes_path_sooner():
    wide, narrow = (labs.SpeedLab(width=width).run().result.points for width in (2048, 128))
    assert sum(p.path == "kernel" for p in narrow) < sum(p.path == "kernel" for p in wide)


def test_03_the_given_rule_does_not_beat_tinyprop_until_it_takes_the_hint():
    (path,) = NOTEBOOKS.glob("03_*.ipynb")
    (cell,) = (cell for cell in cells_of(path) if "duel = " in cell)
    for pick, wins in (("top", False), ("sampled", True)):
        exec(cell.replace('"top"', repr(pick)), names := {**vars(labs), "sg": sg, "np": np})
        result, rival = names["duel"].result, "TinyProp 2%–20%"
        assert (result.accuracy("mine") > result.accuracy(rival)) == wins
        assert result.work("mine") < result.work(rival)


def test_11_s_max_matters_most_and_adapting_pays_on_the_mlp():
    lab = opened("11", "sweep")
    scores = lab.result.scores
    start, low_min, low_max = (
        scores[p] for p in [(0.1, 0.8, 0.9), (0.01, 0.8, 0.9), (0.1, 0.3, 0.9)]
    )
    assert lab.result.chosen == (0.1, 0.8, 0.9)
    assert start.accuracy - low_min.accuracy < 0.01
    assert start.accuracy - low_max.accuracy == pytest.approx(0.04, abs=0.005)
    assert [s.work / start.work for s in (low_min, low_max)] == pytest.approx([2 / 3] * 2, abs=0.05)
    damped = scores[notch(lab, "zeta", -1).chosen]
    assert (damped.work < start.work, damped.accuracy < start.accuracy) == (True, True)
    assert max(gains(lab.result)) == pytest.approx(0.08, abs=0.005)


def gains(result):
    return np.array([gain for gain in map(result.gain, result.scores) if gain is not None])


def test_11_adapting_pays_less_on_the_cnns_and_the_default_is_safe():
    lab = opened("11", "cnn")
    result = lab.result
    assert "stored" in lab._shown
    assert abs(gains(result)).max() < 0.01
    assert np.median(gains(result)) < 0
    lucky = [abs(g) < s.spread for p, s in result.scores.items() if (g := result.gain(p))]
    assert np.mean(lucky) > 0.5
    assert result.dense.accuracy - result.scores[0.05, 0.05, 1].accuracy < 0.005
    assert np.median(gains(notch(lab, "model", -1))) == pytest.approx(0.01, abs=0.004)
    assert lab.result.front != notch(lab, "seeds", -2).front
    for model in lab.controls["model"].options:
        lab.set(model=model, seeds=3)
        default = lab.result.scores[0.1, 0.8, 0.9]
        assert default.work <= 0.25
        assert default.accuracy > lab.result.dense.accuracy - 0.002


def test_04_the_bug_vanishes_in_one_tile_and_raises_on_unequal_ones():
    lab = opened("04", "lab")
    lab.set(in_segment=12, out_segment=8)
    assert lab.result.verdict == "tiles: 1 right, 0 wrong, 0 None. The gradient of x is right"
    for variant in ("closure bug", "silent bug"):
        for width in lab.controls["in_segment"].options:
            for height in lab.controls["out_segment"].options:
                lab.set(variant=variant, in_segment=width, out_segment=height)
                assert lab.result.raised == bool(12 % width or 8 % height)


def test_04_silent_tiles_are_right_and_only_slices_of_the_mlp_save():
    silent = opened("04", "silent").result
    assert np.allclose(silent.gradients, silent.true_gradients)
    lab = opened("04", "memory")
    before = lab.result
    assert notch(lab, "in_segment", 1).linear_bars[1][1] == before.linear_bars[0].saved_bytes
    assert notch(lab, "hidden_segment", 1).mlp_bars[2][2] > before.mlp_bars[2].peak_bytes


def test_05_storing_exp_frees_neg_and_two_nodes_unpin_the_products(pointer):
    lab = opened("05", "lab")
    assert pointer(lab).text("nodes", 0, 2).startswith("node 2 (neg), 1 MiB: to be replayed")
    pointer(lab).click("nodes", 0, 3)
    assert pointer(lab).text("nodes", 0, 2).startswith("node 2 (neg), 1 MiB: not needed")

    playback = opened("05", "diamond").result.playback
    counts = [frame.nodes[2].n_required for frame in playback.frames[len(playback.ops) :]]
    assert list(dict.fromkeys(counts)) == [4, 3, 2, 1, 0]

    pinned, peaks = opened("05", "pinned"), []
    for node in range(1, 8):
        pointer(pinned).click("nodes", 0, node)
        if pinned.result.playback.saved_bytes == pinned.result.plain.saved_bytes:
            peaks.append(pinned.result.playback.peak_bytes)
        pointer(pinned).click("nodes", 0, node)
    assert len(peaks) == len(set(peaks)) == 2


def test_06_work_rises_ever_faster_and_two_strategies_cannot_follow():
    lab = opened("06", "lab")
    at_40 = lab.result.chosen["optimal"].work
    assert at_40 == pytest.approx(1.75)
    assert notch(lab, "budget", -1).chosen["optimal"].work > at_40
    assert notch(lab, "budget", -4).chosen["optimal"].work == pytest.approx(3.8, abs=0.05)
    assert [len(lab.result.frontiers[name]) for name in ("square root", "store all")] == [1, 1]


def test_06_only_revolve_replays_the_costliest_stage():
    chosen = opened("06", "uneven").result.chosen
    runs = {
        name: sum(move in [("forward", 1), ("record", 1)] for move in point.schedule.actions)
        for name, point in chosen.items()
    }
    assert (runs["optimal"], runs["Revolve"]) == (1, 2)


def test_07_orange_is_the_label_and_look_alikes_are_left(pointer):
    lab = opened("07", "lab")
    classes = labs.per_sample.experiment.CLASSES.split()
    for place in np.ndindex(2, 10):
        pointer(lab).click("images", *place)
        result = lab.result
        assert classes[result.gradient.argmin()] == result.labels[result.rank - 1]
    gallery = notch(lab, "planted", -2).labels[:20]
    assert sum(label in ("shirt", "T-shirt", "coat", "pullover") for label in gallery) > 10
    clipping = opened("07", "clipping")
    assert clipping.result.cosine < notch(clipping, "clip", -1).cosine < 0.9


def test_08_shortcuts_shorten_a_band(pointer):
    steps = {
        name: labs.BlockSparseLab(pattern=name).result.steps for name in ("small_world", "random")
    }
    lab = labs.BlockSparseLab(pattern="banded")
    assert (lab.result.steps, steps) == (16, {"small_world": 6, "random": 5})
    pointer(lab).click("blocks", 0, 31)
    assert lab.result.entries[-1][1] == 31
    pointer(lab).click("blocks", 31, 0)
    assert lab.result.steps < 12
    lab.set(pattern="by_magnitude")
    assert not lab.result.blocks.layout[:, [0, -1]].any()


def test_09_replays_save_memory_and_sparse_gradients_do_not():
    lab = opened("09", "lab")
    costs = {name: row.cost for name, row in lab.result.rows.items() if row.cost}
    assert max(costs["checkpoint"].memory, costs["fit_budget"].memory) <= 0.6
    assert min(costs, key=lambda name: costs[name].memory) == "micro-batches"
    assert costs["sparsify"].memory > 0.95
    flops = costs["sparsify"].flops, costs["BlockSparseLinear"].flops
    assert flops == pytest.approx((2 / 3, 1 / 2), abs=0.05)
    notch(lab, "budget", -2)
    assert [name for name in costs if not lab.result.rows[name].cost] == ["fit_budget"]


def test_09_resnet_saves_more_at_a_larger_batch(monkeypatch):
    def saving():
        return 1 - lab.run().result.rows["fit_budget"].cost.memory

    for name in TECHNIQUES.keys() - {"plain", "fit_budget"}:  # all would take minutes
        monkeypatch.setitem(TECHNIQUES, name, Mock(side_effect=DoesNotApply("not measured")))
    lab = opened("09", "resnet")
    small = saving()
    lab.set(batch_size=64)
    assert small < 0.15 < (large := saving())
    lab.set(optimizer="SGD")
    assert saving() > large


def test_10_the_logits_are_the_peak_and_each_remedy_has_its_part():
    def peaks():
        return {name: round(cost.peak_bytes / 2**20) for name, cost in lab.result.costs.items()}

    lab = opened("10", "lab")
    before, costs = peaks(), lab.result.costs
    assert (before["plain"], before["checkpoints"]) == (73, 50)
    assert costs["plain"].parts["logits"] == costs["checkpoints"].parts["logits"] == 48 * 2**20
    assert costs["checkpoints"].parts["activations"] < 0.1 * costs["plain"].parts["activations"]
    assert 0.75 < before["4 blocks frozen"] / before["plain"] < 0.9
    assert costs["4 micro-batches"].parts["logits"] == 12 * 2**20
    assert lab.result.work("4 micro-batches") == 1 >= lab.result.work("tiled loss")
    notch(lab, "vocabulary", 1)
    assert peaks()["plain"] == pytest.approx(120, abs=2)
    notch(lab, "vocabulary", -3)
    assert peaks()["tiled loss"] == peaks()["plain"]


def test_10_a_budget_takes_tiles_then_cheap_ops_then_whole_blocks():
    def at(percent):
        notch(lab, "budget", (percent - lab.controls["budget"].value) // 5)
        cost = lab.result.costs["fit_budget"]
        assert cost.plan.head is not None
        fits = cost.peak_bytes <= lab.result.budget_bytes
        return {block.action for block in cost.plan.blocks}, lab.result.work("fit_budget"), fits

    lab = opened("10", "planned")
    assert at(50) == at(100) == at(40) == ({"store"}, 1, True)
    assert at(35) == ({"store", "replay cheap ops"}, 1, True)
    actions, work, _ = at(30)
    assert ("replay all" in actions, work > 1) == (True, True)
    assert (at(15)[2], at(10)[2]) == (True, False)


def gib(peaks, phase=None, kind=None):
    if phase is None:
        return peaks.total / 2**30
    parts = dict(zip(labs.fit.recipe.KINDS, peaks.parts[phase], strict=True))
    return (parts[kind] if kind else sum(parts.values())) / 2**30


def test_12_sixteen_bytes_and_what_precision_and_adafactor_remove():
    lab = opened("12", "lab")
    peaks, after = lab.result.peaks, lab.result.after
    kinds = "parameters", "optimizer state", "gradients", "activations"
    assert [round(gib(peaks, "update", kind), 1) for kind in kinds] == [2.9, 5.8, 2.9, 0]
    assert round(gib(peaks)) == 12
    halves = [round(gib(after[change]) / gib(peaks), 1) for change in [*after][:4]]
    assert halves == [1, 0.5, 0.5, 0.5]
    assert gib(after["bfloat16 autocast"], "forward") > gib(peaks, "forward") + 1
    assert gib(notch(lab, "size", -1).peaks) < 8
    assert gib(notch(lab, "size", 4).peaks) == pytest.approx(100, abs=1)
    notch(lab, "size", -3)
    assert gib(notch(lab, "optimizer", 1).peaks, "update", "optimizer state") < 0.02


def test_12_lora_keeps_its_activations_and_adafactor_in_backward_takes_as_little():
    lab = opened("12", "fewer")
    plain, top, lora = (notch(lab, "trained", by).peaks for by in (0, 1, 1))
    kept = [gib(peaks, "forward", "activations") for peaks in (plain, lora, top)]
    assert kept[1] > 0.9 * kept[0] > 3 * kept[2]
    assert gib(lora, "update", "gradients") < 0.01 * gib(plain, "update", "gradients")
    notch(lab, "trained", -2)
    assert round(gib(notch(lab, "optimizer", 1).peaks), 1) == 6.3
    lab.controls["in_backward"].value = True
    assert round(gib(lab.result.peaks), 1) == 3.9
    assert gib(lab.result.peaks) == pytest.approx(gib(lora), rel=0.05)
    assert sum(gib(peaks) > 4 for peaks in lab.result.after.values()) == 2


def test_12_activations_take_over_at_a_batch_of_three():
    lab = opened("12", "larger")
    first = lab.result
    assert gib(first.after["checkpoints"]) == pytest.approx(gib(first.peaks), rel=0.001)
    lora = first.after["LoRA"]
    assert gib(lora, "backward") > gib(lora, "update")
    two, three, four = (notch(lab, "batch_size", 1).peaks for _ in range(3))
    assert gib(first.peaks) == pytest.approx(gib(two), rel=0.001)
    assert gib(two, "backward", "activations") < 0.01 < 0.5 < gib(three, "backward", "activations")
    assert round((gib(four) - gib(three)) * 1024 / 256, 1) == 1.1  # in MiB for each token
    notch(lab, "batch_size", 4)
    large = notch(lab, "length", 3)
    assert "more" in large.verdict
    for change in "Adafactor", "LoRA", "update in backward":
        assert gib(large.after[change]) > 0.85 * gib(large.peaks)
    assert min(gib(peaks) for peaks in large.after.values()) > 4
    lab.set(checkpoints=True, tiles=True)
    assert "free" in lab.result.verdict
