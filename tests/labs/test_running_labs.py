import copy
import re
from types import SimpleNamespace

import ipykernel
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from torch.testing import assert_close
from torch.utils.data import Subset

import sparsegrad_lab as sg
from sparsegrad_lab.labs import BlockSparseLab, RaceLab, SpeedLab
from sparsegrad_lab.labs._shared import running
from sparsegrad_lab.labs._shared.calls import Call
from sparsegrad_lab.labs._shared.results import break_even
from sparsegrad_lab.labs.race.experiment import RaceResult
from sparsegrad_lab.labs.speed import recipe as speed_recipe
from sparsegrad_lab.labs.speed.experiment import SHARES


@pytest.fixture
def data(mnist):
    train, test = mnist
    return Subset(train, range(640)), Subset(test, range(100))


def test_a_race_counts_the_work_and_leaves_your_model_alone(data):
    model = sg.models.mlp([100])
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    lab = RaceLab(model, data, seeds=2, random=True, shared=True)
    empty = lab.png
    lab.button.click()
    result = lab.result
    assert "12 of 12 runs done" in lab.summary
    assert lab.png != empty
    first, head = 2 * 784 * 100, 2 * 2 * 100 * 10
    assert result.runs["dense"][0].flops[-1] == 640 * (first + head)
    assert result.work("top 5%") == pytest.approx((0.05 * first + head) / (first + head))
    assert result.accuracy("dense") > result.accuracy("random 5%")
    assert result.runs["shared 5%"][0].updated.mean() == pytest.approx(0.05)
    assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), rng)


def test_an_interrupted_race_keeps_its_runs_and_goes_on(data, monkeypatch):
    lab = RaceLab(data=data, seeds=1, sampled=False, tinyprop=False)
    step, calls = torch.optim.Adam.step, iter(range(25))

    def interrupted(optimizer):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return step(optimizer)

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            lab.run()
    assert "1 of 2 runs done" in lab.summary
    assert not lab.button.disabled
    dense = lab.result.runs["dense"][0]
    assert "2 of 2 runs done" in lab.run().summary
    assert lab.result.runs["dense"][0] is dense


@pytest.mark.parametrize(("frame", "frames"), [(0.01, 101), (1, 11)])
def test_costly_frames_are_drawn_less_often(frame, frames, monkeypatch):
    lab, work, drawn = RaceLab(), [], []
    clock = SimpleNamespace(monotonic=lambda: sum(work) + sum(drawn))

    def a_hundred_seconds(result, found, progress):
        for done in range(100):
            work.append(1)
            progress(done / 100)

    monkeypatch.setattr(running, "time", clock)
    monkeypatch.setattr(RaceResult, "measure", a_hundred_seconds)
    monkeypatch.setattr(lab, "_draw", lambda result: drawn.append(frame))
    lab.run()
    assert len(drawn) == frames  # with the one at the end


@pytest.mark.parametrize(("kind", "pick"), [("linear", "top"), ("convolution", "shared")])
def test_speed_is_measured_at_every_share_and_remembered(kind, pick):
    lab = SpeedLab(kind=kind, width=256, batch_size=8, pick=pick).run()
    assert [point.share for point in lab.result.points] == list(SHARES)
    assert (lab.result.points[0].path, lab.result.points[-1].path) == (
        "kernel" if pick == "top" else "narrow",
        "masked",
    )
    assert lab.result.break_even == break_even(SHARES, [p.speed for p in lab.result.points])
    measured = lab.png
    lab.set(width=128)
    assert not lab.result.points
    lab.set(width=256)
    assert lab.png == measured


def test_the_break_even_lies_between_the_points_around_it():
    assert break_even([0.1, 0.4], [2, 0.5]) == pytest.approx(0.2)
    assert break_even([0.1, 0.4], [0.9, 0.5]) is None
    assert break_even([0.1, 0.4], [3, 2]) is None


def test_a_noisy_dip_is_not_the_break_even():
    assert break_even([0.05, 0.1, 0.2, 0.4, 0.9], [3, 0.9, 2, 2, 0.5]) == pytest.approx(0.6)
    assert break_even([0.1, 0.2, 0.4], [0.9, 2, 0.5]) == pytest.approx(0.2 * 2**0.5)
    assert break_even([0.1, 0.2, 0.4], [2, 0.9, 1.5]) is None


def stop_after(turns, monkeypatch):
    run, calls = Call.run, iter(range(turns))

    def interrupted(self, **shortcuts):
        if self.function is speed_recipe.time_backward and next(calls, None) is None:
            raise KeyboardInterrupt
        return run(self, **shortcuts)

    monkeypatch.setattr(Call, "run", interrupted)


def test_a_stopped_curve_goes_on_and_a_finished_one_stays(monkeypatch):
    lab = SpeedLab(width=128, batch_size=1)
    with monkeypatch.context() as patch:
        stop_after(2, patch)
        with pytest.raises(KeyboardInterrupt):
            lab.run()
    begun = lab.result.points
    finished = lab.run().result.points
    assert (len(begun), finished[:2], len(finished)) == (2, begun, len(SHARES))
    with monkeypatch.context() as patch:
        stop_after(2, patch)
        with pytest.raises(KeyboardInterrupt):
            lab.run()
    assert lab.result.points == finished
    assert not {*lab.run().result.points} & {*finished}


def test_a_slider_s_rounding_in_the_browser_is_no_move(short_sweeps):
    lab = BlockSparseLab(density=0.15).run()
    result = lab.result
    lab.controls["density"].value = 0.15000000000000002
    assert (lab.result is result, lab._progress.value) == (True, 1)


@pytest.mark.slow
@pytest.mark.skipif(ipykernel.version_info < (7,), reason="older kernels have no subshells")
def test_a_stop_reaches_a_run_that_was_pressed_in_a_subshell():
    """JupyterLab can send widgets' messages to a subshell, which is a thread of the kernel."""
    manager, client = start_new_kernel()

    def press_in(subshell):
        request = client.session.msg("execute_request", {"code": "lab.button.click()", "silent": 1})
        request["header"]["subshell_id"] = subshell
        client.shell_channel.send(request)

    def wait_for(status):
        while status not in str(client.get_iopub_msg(timeout=180)["content"].get("data")):
            pass

    try:
        cell = "from sparsegrad_lab.labs import RaceLab; lab = RaceLab(epochs=3)"
        client.execute(cell, reply=True, timeout=180)
        client.control_channel.send(client.session.msg("create_subshell_request", {}))
        press_in(client.get_control_msg(timeout=180)["content"]["subshell_id"])
        wait_for("Running.")
        wait_for("runs done")  # its first frame
        manager.interrupt_kernel()
        wait_for("Stopped.")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_race_s_title_counts_the_seeds_that_were_run(data):
    lab = RaceLab(data=data, seeds=2, sampled=False, tinyprop=False).run()

    def texts():
        return re.findall("<!-- (.*) -->", lab._picture.export("svg").decode())

    assert "MLP, dense head, epochs 1, seeds 2" in texts()
    lab.set(seeds=3)
    assert "MLP, dense head, epochs 1, 2 of 3 seeds run" in texts()
    lab.set(seeds=1, random=True)
    lab.run().set(seeds=2)
    assert [text[:6] for text in texts() if text.endswith("(1 seed)")] == ["random"]
