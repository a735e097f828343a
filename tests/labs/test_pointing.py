"""What the pictures say under the pointer, and what a click does, without a browser."""

import html
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab import labs

SCREENS = [(1200, 1, False), (592, 2, True)]


def numbers(text):
    return [float(x.replace(",", "")) for x in re.findall(r"-?\d[\d,]*\.?\d*(?:e-?\d+)?", text)]


@pytest.mark.parametrize("lab_class", labs.ALL)
def test_every_place_lies_in_the_picture_and_can_be_clicked(lab_class, pointer):
    lab, chooser = lab_class(), np.random.default_rng(0)
    mouse, light = pointer(lab), lab.png
    mouse.picture.screen = [592, 2, True]
    frame = mouse.image()
    assert (frame.width, frame.getpixel((0, 0)), lab.png) == (1184, (17, 17, 17), light)
    assert lab.summary in mouse.picture.frame["alt"]
    for region in mouse.picture.frame["regions"]:
        assert all(-0.01 <= share <= 1.01 for share in region["x"] + region["y"])
        for _ in range(3 * (region["action"] == "click")):
            mouse.click(region["name"], *chooser.integers(mouse.region(region["name"])["shape"]))
    assert lab._message.value == ""


@pytest.mark.parametrize("screen", SCREENS)
def test_an_entry_tells_plain_autograd_s_value_and_has_the_colour_of_its_fate(screen, pointer):
    model = nn.Sequential(nn.Linear(7, 40), nn.Tanh(), nn.Linear(40, 3))
    x, y = torch.randn(9, 7), torch.randint(3, (9,))
    mouse = pointer(labs.MaskLab(model, (x, y), S_min=0.25, S_max=0.25, zeta=1))
    mouse.picture.screen = list(screen)
    hidden = model[0](x)
    (g,) = torch.autograd.grad(F.cross_entropy(model[1:](hidden), y), hidden)
    for (sample, unit), value in np.ndenumerate(g):
        text, rank = mouse.text("entries", sample, unit), int((g[sample].abs() >= abs(value)).sum())
        assert numbers(text) == pytest.approx([sample, unit, value, rank, 40], rel=1e-4)
        assert text.endswith("kept" if rank <= 10 else "dropped")
        red, _, blue = mouse.colour("entries", sample, unit)
        assert (blue > red + 20) == (rank <= 10)


@pytest.mark.parametrize(("model", "rank"), [("1-D CNN", 2), ("2-D CNN", 3)])
def test_a_feature_map_s_entry_is_named_by_channel_and_place(model, rank, pointer):
    lab = labs.MaskLab(model, sample=5)
    mouse, found = pointer(lab), 0
    for place in np.random.default_rng(0).integers(mouse.region("entries")["shape"], size=(99, 2)):
        if text := mouse.text("entries", *place):
            sample, *index, value, _, _ = numbers(text.rpartition("\n")[0].replace(", ", " "))
            assert (sample, len(index)) == (5, rank)
            assert value == pytest.approx(lab.result.signed[5, *map(int, index)], rel=1e-4)
            assert ("kept" in text) == lab.result.mask[5, *map(int, index)]
            found += 1
    assert found > 50


def test_a_row_a_dot_and_a_bar_select_and_the_formula_follows(pointer):
    lab = labs.MaskLab(show=["zeta"])
    mouse = pointer(lab)
    mouse.click("entries", 17, 100)
    assert lab.controls["sample"].value == 17
    mouse.click("samples", 0, 32 + 4)
    assert (lab.result.settings.layer, lab.result.settings.sample) == ("fc2", 4)
    formula = html.unescape(mouse.picture.frame["notes"])
    arithmetic, K = re.search(r"  = (.*) = (\d+)", formula).groups()
    python = arithmetic.translate(str.maketrans({"×": "*", "−": "-", "^": "**"}))
    assert eval(python) == int(K) == lab.result.mask[4].sum()
    mouse.click("layers", 2, 0)
    assert "all 10 of its entries" in mouse.picture.frame["notes"]


def test_the_line_s_ends_follow_the_pointer(pointer):
    lab = labs.MaskLab(S_min=0.2, S_max=0.6, zeta=0.5)
    mouse = pointer(lab)
    mouse.picture.screen = [900, 2, False]
    (x, high), (_, low) = mouse.centre("S_max", 0, 0), mouse.centre("S_min", 0, 0)
    for y, expected in [((low + high) / 2, (0.2, 0.4)), (-5, (0.2, 1)), (5, (0, 0))]:
        mouse.picture.dragged = ["S_max", x, y]
        assert (lab.controls["S_min"].value, lab.controls["S_max"].value) == expected


def test_a_drag_gets_drafts_and_its_rest_a_sharp_frame(pointer):
    lab = labs.MaskLab()
    mouse = pointer(lab)

    def width():
        return mouse.image().width

    mouse.picture.screen = [840, 2, False]
    lab.controls["S_max"].value = 0.3
    assert (width(), mouse.picture.frame["regions"]) == (840, [])
    mouse.send(rest=True)
    assert (width(), mouse.text("S_max", 0, 0)[:11]) == (1680, "S_max = 0.3")
    assert lab.png == labs.MaskLab(S_max=0.3).png


def test_a_moment_lists_its_tensors_and_a_click_pins_it(pointer):
    lab = labs.MemoryLab(depth=2, width=64, batch_size=512, optimizer="SGD")
    mouse, timeline = pointer(lab), lab.result.timeline
    assert timeline.total[lab.result.pinned] == timeline.total.max()
    row = "128.0 KiB\t(512, 64)\tfloat32\tfc1\tlinear\tbackward of act1"
    texts = mouse.texts("moments")
    first = next(i for i, text in enumerate(texts) if row in text)
    assert "during forward" in texts[first]
    assert row not in texts[-1]
    assert "(64, 784)\tfloat32\tfc1\t(parameters)" in texts[first]
    mouse.click("moments", 0, first)
    assert lab.controls["moment"].value < 0
    assert texts[first].splitlines()[0] in mouse.picture.frame["notes"]
    assert lab.png == labs.MemoryLab(**vars(lab._values)).png


def test_a_tile_shows_its_gradient_beside_the_true_one(pointer):
    lab = labs.GridLab(in_segment=4, out_segment=4)
    mouse, true = pointer(lab), 0
    for row, column in np.ndindex(2, 3):
        mouse.click("tiles", row, column)
        assert f"x[{4 * column}:{4 * column + 4}] to y[{4 * row}:" in mouse.text(
            "tiles", row, column
        )
        assert lab.controls["tile"].value == 2 * column + row
        true += numbers(mouse.text("gradient", 1, 2))[-1]
    assert numbers(mouse.text("gradient", 1, 2))[0] == pytest.approx(true, abs=1e-3)  # their sum


def test_a_node_switches_and_a_moment_moves_the_step(pointer):
    lab = labs.RecomputeLab(function="three parents")
    mouse, before = pointer(lab), lab.png
    mouse.click("nodes", 0, 6)
    assert lab.png == labs.RecomputeLab(function="three parents", replay_6=False).png
    mouse.click("nodes", 0, 6)
    mouse.click("nodes", 0, 0)  # the input is no op
    assert lab.png == before
    mouse.click("steps", 0, 11)
    assert lab.controls["step"].value == 11


def test_a_plan_on_the_frontier_gets_a_budget_that_it_fits(pointer):
    lab = labs.ScheduleLab()
    mouse = pointer(lab)
    for column, text in list(enumerate(mouse.texts("plans")))[::5]:
        mouse.click("plans", 0, column)
        point = lab.result.chosen[lab.result.strategy]
        assert text.startswith(lab.result.strategy)
        assert point.work <= numbers(text)[0] + 0.005
        assert (point.work < numbers(text)[0] - 0.005) == ("cheaper plan" in text)
        assert point.peak_bytes <= lab.result.budget_bytes
    # Of dots in one place the browser takes the first, and these two lie on `optimal`.
    assert [text.split("\n")[0] for text in mouse.texts("plans")[:2]] == [
        "store all",
        "square root",
    ]
    mouse.click("budgets", 0, 3)
    assert f"of {lab.controls['budget'].value}%" in mouse.text("budgets", 0, 3)


def test_revolve_s_game_can_be_played_on_the_board(pointer):
    game = labs.PebbleLab(steps=6, slots=3)
    mouse, rows = pointer(game), {"store": "values"}
    assert ["Then" in text for text in mouse.texts("forward")] == [True] + 5 * [False]
    for kind, stage in sg.revolve(6, 3).actions:
        if kind not in ("record", "free"):  # a player records in backward, and frees after it
            assert re.match(
                rf"{kind} (x|stage ){stage}\nThen", mouse.text(rows.get(kind, kind), 0, stage)
            )
            mouse.click(rows.get(kind, kind), 0, stage)
            if kind == "backward" and stage and stage in game.result.machine.stored:
                mouse.click("values", 0, stage)
    assert game.summary.endswith("That is optimal.")


def test_an_image_or_a_bar_selects_a_sample(pointer):
    lab = labs.PerSampleLab()
    mouse = pointer(lab)
    mouse.click("images", 1, 2)
    assert lab.controls["rank"].value == 13
    assert sum(numbers(text)[2] for text in mouse.texts("bars") if text) == 1000
    for column in (0, 7, 39):
        mouse.click("bars", 0, column)
        low, high = numbers(mouse.text("bars", 0, column))[:2]
        assert low <= lab.result.norms[lab.result.rank - 1] <= high * 1.005


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.usefixtures("short_sweeps")
def test_a_block_switches_and_the_script_has_it(screen, pointer):
    lab = labs.BlockSparseLab(pattern="banded", block_size=128, density=0.12)
    mouse, before = pointer(lab), lab.png
    mouse.picture.screen = list(screen)
    mouse.click("blocks", 1, 6)
    mouse.click("blocks", 4, 4)
    expected = np.eye(8, dtype=bool)
    expected[1, 6], expected[4, 4] = True, False
    exec(lab.code(), names := {})
    assert np.array_equal(names["layout"], expected)
    assert ["present" in text for text in mouse.texts("blocks")] == expected.ravel().tolist()
    assert (lab.controls["row"].value, lab.result.entries) == (4, [])
    lab._bar.children[0].click()
    lab.set(row=3)
    assert lab.png == before


def test_a_layout_can_be_emptied(pointer):
    lab = labs.BlockSparseLab(block_size=128, density=0.01)
    for block in np.argwhere(lab.result.blocks.layout).tolist():
        pointer(lab).click("blocks", *block)
    assert "0 of 64 blocks" in lab.summary


def test_measured_labs_show_their_figures(pointer, few_images):
    race = labs.RaceLab(data=few_images, seeds=1, top=False, sampled=False).run()
    seconds = race.result.runs["dense"][0].seconds[-1]
    assert f"{seconds:.2f} seconds" in "".join(pointer(race).texts("time"))
    speed = labs.SpeedLab(width=128, batch_size=1).run()
    assert f"sparse\t{speed.result.points[4].speed:.2f}×" in pointer(speed).text("points", 0, 4)
    survey = labs.ModelLab("MLP", batch_size=8).run()
    assert f"{survey.result.rows['recompute'].cost.time:.2f}×" in pointer(survey).text("rows", 2)
    pointer(survey).click("rows", 2, 0)
    assert survey.controls["technique"].value == "recompute"


def test_a_click_on_an_older_frame_is_ignored(pointer):
    lab = labs.GridLab(in_segment=12, out_segment=8)
    before = lab.png
    pointer(lab).send(click="tiles", place=5)
    pointer(lab).send(click="gone", place=0)
    assert lab.png == before


class Sequences(nn.Module):
    """Its head is defined first, and sees every position."""

    def __init__(self, order):
        super().__init__()
        self.head, self.body, self.order = nn.Linear(16, 3), nn.Linear(6, 16), order

    def forward(self, x):
        self.hidden = self.body(x.permute(self.order))
        return self.head(self.hidden.tanh()).permute(self.order).mean(1)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["batch first", "positions first"])
def test_a_sequence_s_entry_is_named_by_sample_and_position(order, pointer):
    model, x, y = Sequences(order), torch.randn(4, 5, 6), torch.randint(3, (4,))
    lab = labs.MaskLab(model, (x, y), layer="body")
    g = torch.autograd.grad(F.cross_entropy(model(x), y), model.hidden)[0].permute(order).numpy()
    mouse = pointer(lab)
    for row in range(20):
        sample, position, unit, value, _, _ = numbers(mouse.text("entries", row, 9))
        assert value == pytest.approx(g[int(sample), int(position), int(unit)], rel=1e-4)
    mouse.click("entries", 19, 0)
    assert lab.result.formula.startswith("At body, sample 3, position 0 keeps")
    assert lab.result.chosen.Y[lab.result.row] == pytest.approx(abs(g[3, 0]).sum(), rel=1e-4)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["batch first", "positions first"])
def test_a_head_s_product_is_the_largest_term_of_the_sample_s_gradient(order):
    model, x, y = Sequences(order), torch.randn(4, 5, 6), torch.randint(3, (4,))
    result = labs.PerSampleLab(model, (x, y), rank=2).result
    i = result.order[1]
    g = (model(x)[i].softmax(0) - F.one_hot(y[i], 3)) / 5
    term = max((torch.outer(g, h) for h in model.body(x[i]).tanh()), key=torch.norm)
    assert result.terms == 5
    assert np.outer(result.gradient, result.activation) == pytest.approx(
        term.detach().numpy(), abs=1e-6
    )


def test_a_head_s_gradient_is_taken_before_an_op_overwrites_its_output():
    model = nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True)).bfloat16()
    x, y = torch.randn(1, 6).bfloat16(), torch.tensor([2])
    (bias,) = torch.autograd.grad(F.cross_entropy(model(x), y), model[0].bias)
    assert (bias == 0).any()
    assert labs.PerSampleLab(model, (x, y)).result.gradient == pytest.approx(
        bias.tolist(), abs=0.01
    )


def test_a_gradient_that_is_not_a_number_is_called_so(pointer):
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
    batch = torch.randn(8, 6), torch.randint(3, (8,))
    batch[0][2, 1] = torch.nan
    text = pointer(labs.MaskLab(model, batch)).text("entries", 2, 0)
    assert ("gradient nan" in text, text.endswith("kept")) == (True, True)
    assert pointer(labs.MaskLab(model, batch)).colour("entries", 2, 0) == (213, 94, 0)
    with pytest.raises(ValueError, match=r"finite gradients.*samples \[2\]"):
        labs.PerSampleLab(model, batch)


def test_every_plan_of_a_tiny_chain_is_on_the_chart(pointer):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    lab = labs.ScheduleLab(model, (torch.randn(8, 6), torch.randint(3, (8,))))
    assert max(pointer(lab).region("plans")["x"]) < 1
    assert " 0.0 " not in lab.summary


def test_a_remedy_is_followed_and_the_timeline_sets_the_budget(pointer):
    lab = labs.LanguageLab()
    assert pointer(lab).text("steps", 0).splitlines()[2] == "logits\t48.0 MiB"
    pointer(lab).click("steps", 2, 0)
    pointer(lab).click("budgets", 9, 0)
    assert (lab.result.chosen, lab.result.percent) == ("tiled loss", 50)
    assert pointer(lab).texts("plan")[-2:] == ["blocks.5\nstore", "head\nin tiles"]


def test_a_click_makes_a_change_and_a_bar_gives_its_parts(pointer):
    lab = labs.FitLab(size="775M", batch_size=1)
    assert pointer(lab).text("phases", 2).splitlines()[2] == "parameters\t2.89 GiB"
    pointer(lab).click("changes", 2, 0)
    for row in 5, 8, 5:  # The second click on LoRA undoes the first.
        pointer(lab).click("changes", row, 0)
    assert lab.controls["trained"].value == "all"
    assert (lab.controls["optimizer"].value, lab.controls["in_backward"].value) == (
        "Adafactor",
        True,
    )


def test_only_a_slider_on_show_has_a_handle_and_no_dot_lies_under_one(pointer):
    def names(lab):
        return {region["name"] for region in pointer(lab).picture.frame["regions"]}

    assert names(labs.MaskLab(show=["S_max"])) & {"S_min", "S_max"} == {"S_max"}
    mouse = pointer(labs.MaskLab(step=300))
    for screen in SCREENS:
        mouse.picture.screen = list(screen)
        handles = [mouse.centre(name, 0, 0)[0] for name in ("S_min", "S_max")]
        gaps = np.subtract.outer(handles, mouse.region("samples")["x"])
        assert abs(gaps).min() * mouse.picture.frame["width"] > 10


def test_a_step_with_other_settings_starts_at_its_peak(pointer):
    lab = labs.MemoryLab(depth=4, segments=2, show=["segments", "zoom"])
    pointer(lab).click("moments", 0, 3)
    chosen = lab.result.pinned
    lab.controls["zoom"].value = True
    assert lab.result.pinned == chosen != lab.result.timeline.peak
    lab.controls["segments"].value = 3
    assert lab.result.pinned == lab.result.timeline.peak
    lab.set(segments=4, moment=-2)
    assert lab.result.pinned == lab.result.timeline.moments[-2 - lab.result.timeline.offsets[0]]


def test_an_image_s_rows_have_class_names_and_a_planted_one_its_true_label(pointer):
    lab, labels = labs.PerSampleLab(), sg.load_dataset("fashion-mnist")[0].tensors[1]
    assert pointer(lab).text("product", 9, 0).startswith("boot, input 0")
    for i, text in enumerate(pointer(lab).texts("images")):
        really = re.findall(r"really: (.*)", text)
        truth = lab.result.classes[labels[lab.result.order[i]]]
        assert really == [truth] * (truth != lab.result.labels[i])


def test_a_drag_of_the_budget_plans_and_runs_nothing_until_it_rests(pointer, monkeypatch):
    lab = labs.ScheduleLab(sg.models.mlp([32] * 20, activation=nn.GELU))  # too long to plan ahead
    mouse = pointer(lab)
    mouse.picture.screen = [900, 1, False]
    with monkeypatch.context() as patch:
        patch.setattr(labs.schedules.recipe, "prepared", None)
        patch.setattr(sg.checkpointing.budget.chains, "optimal", None)
        frames = set()
        for percent in (100, 88, 76):
            lab.controls["budget"].value = percent
            frames.add(mouse.picture.frame["png"])
    assert len(frames) == 3
    mouse.send(rest=True)
    assert lab.summary in mouse.picture.frame["alt"]
    assert lab.result.measured["optimal"] <= lab.result.budget_bytes
