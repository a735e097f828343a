import numpy as np
import pytest

from sparsegrad_lab.labs import GridLab, MemoryLab
from sparsegrad_lab.meters.memory import KINDS


def test_the_three_variants_fail_as_the_lesson_says():
    lab = GridLab(variant="closure bug")
    *others, last = lab.result.tile_errors.ravel()
    assert np.isnan(others).all()
    assert last > 0.5

    lab.set(variant="silent bug")
    assert lab.result.output_error < 1e-12
    assert lab.result.tile_errors.max() < 1e-12
    assert lab.result.input_errors.min() > 0.1

    lab.set(in_segment=5)
    assert lab.result.raised

    lab.set(variant="fix")
    assert max(lab.result.tile_errors.max(), lab.result.input_errors.max()) < 1e-12


def test_only_the_tiled_mlp_saves_memory():
    result = GridLab().result
    (linear, grid), (plain, whole, tiled) = result.linear_bars, result.mlp_bars
    assert grid.saved_bytes == linear.saved_bytes
    assert whole.peak_bytes == pytest.approx(plain.peak_bytes, rel=0.01)
    assert tiled.peak_bytes < plain.peak_bytes / 5


@pytest.mark.parametrize(("optimizer", "copies"), [("SGD", 0), ("SGD + momentum", 1), ("Adam", 2)])
def test_the_bands_have_the_sizes_that_the_shapes_give(optimizer, copies):
    timeline = MemoryLab(depth=2, width=64, batch_size=64, optimizer=optimizer).result.timeline
    parameters = 4 * (785 * 64 + 65 * 64 + 65 * 10)
    end = dict(zip(KINDS, timeline.by_kind[:, -1], strict=True))
    assert end["parameters"] == end["gradients"] == parameters
    assert end["optimizer state"] == pytest.approx(copies * parameters, abs=100)


def test_checkpoints_lower_the_peak_and_the_code_agrees():
    lab, names = MemoryLab(segments=5), {}
    result = lab.result
    assert result.timeline.total.max() < 0.7 * result.plain.total.max()
    assert 0.1 < result.extra_flops < 1 / 3
    exec(lab.code(), names)
    assert max(e.live_bytes for e in names["report"].timeline) == result.timeline.total.max()


@pytest.mark.parametrize("shown", [["zoom", "depth"], ["depth"]])
def test_the_hint_to_zoom_needs_that_control(shown):
    lab = MemoryLab(depth=1, batch_size=32, show=shown)
    assert (b"zoom to fit" in lab._picture.export("svg")) == ("zoom" in shown)
