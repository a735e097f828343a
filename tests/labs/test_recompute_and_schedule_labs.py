import copy
import math

import pytest
import torch
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.labs import PebbleLab, RecomputeLab, ScheduleLab
from sparsegrad_lab.labs.pebbles.experiment import MOVES, Game
from sparsegrad_lab.labs.recompute.experiment import FUNCTIONS


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_frames_agree_with_the_meter_and_end_empty(function):
    lab, names = RecomputeLab(function=function), {}
    playback = lab.result.playback
    assert not any(node.n_required for node in playback.frames[-1].nodes)
    exec(lab.code(), names)
    assert {node.id for node in names["traced"].trace.replayed} == playback.frames[-1].replayed

    held = f"saved {playback.saved_bytes >> 20} MiB (plain {lab.result.plain.saved_bytes >> 20})"
    assert f"{held}, at most {playback.peak_bytes >> 20} MiB held" in lab.summary
    scope = {name: torch.nn.Parameter(torch.randn(512, 512)) for name in "ABC"}
    scope["x"] = torch.randn(512, 512)
    exec(lab.result.formula, drawn := {"torch": torch, "F": torch.nn.functional, **scope})
    assert torch.equal(drawn["y"].nan_to_num(), FUNCTIONS[function](**scope).nan_to_num())

    def plain_step():
        FUNCTIONS[function](**scope).sum().backward()

    saved = sg.measure(plain_step, repeats=1).saved_bytes
    assert saved == pytest.approx(
        lab.result.plain.saved_bytes, abs=8
    )  # the meter sees a scalar too


def test_a_switch_changes_what_is_kept_and_play_moves_the_step():
    lab = RecomputeLab(function="three parents")
    assert lab.result.playback.saved_bytes == 2 * lab.result.plain.saved_bytes
    lab.controls["replay_6"].value = False
    assert lab.result.playback.saved_bytes == lab.result.plain.saved_bytes
    lab.player.value = lab.player.max
    assert lab.result.step == len(lab.result.playback.frames) - 1


@pytest.mark.parametrize("chain", ["equal", "uneven"])
def test_the_optimal_plan_fits_and_nothing_that_fits_beats_it(chain):
    lab = ScheduleLab(chain=chain)
    for percent in range(lab.controls["budget"].min, 101, 20):
        lab.set(budget=percent)
        result = lab.result
        assert result.measured["optimal"] <= result.budget_bytes
        for name, point in result.chosen.items():
            assert result.measured[name] == pytest.approx(point.peak_bytes, rel=0.05)
            assert (
                point.peak_bytes > result.budget_bytes
                or point.work >= result.chosen["optimal"].work
            )


def test_your_own_chain_is_planned_and_left_alone():
    model, batch = sg.models.cnn2d(), sg.load_dataset("mnist")[0][:32]
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    lab = ScheduleLab(model=model, batch=batch)
    assert lab.result.measured["optimal"] <= lab.result.budget_bytes
    exec(lab.code(), {"model": model, "batch": batch})
    assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), rng)


def test_revolve_s_moves_win_the_game_and_a_wasteful_game_is_told_so():
    game = PebbleLab(steps=5, slots=2)
    for kind, stage in sg.revolve(5, 2).actions:
        if kind in ("forward", "store"):
            game.move(kind, stage)
        elif kind == "backward":
            game.move("backward", stage)
            if stage in game.result.machine.stored:
                game.move("free", stage)
    assert game.summary == "Done in 11 forward calls. That is optimal."

    game.undo(None)
    for last in range(4, -1, -1):
        for stage in range(last):
            game.move("forward", stage)
        game.move("backward", last)
    assert game.summary == "Done in 15 forward calls. The optimum is 11."


def test_an_illegal_move_is_explained_and_not_made():
    game = PebbleLab()
    game.move("backward", 0)
    assert "stage 4 is next" in game.summary
    assert game.result.moves == ()
    game.move("free", 0)
    assert "x0 must stay" in game.summary
    assert "Stored: x0" in game.summary


def test_refusals_give_true_reasons_and_a_win_stands():
    game = PebbleLab(steps=2, slots=1)
    game.move("forward", 0)
    assert "1 forward call so far" in game.summary
    game.move("store", 1)
    assert "the only slot holds x0" in game.summary
    game.move("backward", 1)
    game.move("backward", 1)
    assert "stage 1 is reversed already" in game.summary
    game.move("backward", 0)
    won = game.result.moves
    for kind in ("forward", "store", "free", "backward"):
        game.move(kind, 0)
        assert game.result.moves == won
        assert game.summary.startswith("Done in 3 forward calls. That is optimal.")


@pytest.mark.parametrize(("steps", "slots"), [(2, 1), (5, 1), (5, 2), (6, 3), (8, 3)])
def test_every_move_on_offer_leaves_a_game_that_can_be_finished_and_one_the_best(steps, slots):
    """A search through all positions, which follows only the moves that the game accepts."""
    fewest, queue = {}, [Game(steps, slots)]
    for game in queue:
        machine = game.machine
        position = machine.next_backward, machine.in_hand, frozenset(machine.stored)
        if game.schedule.forward_calls >= fewest.get(position, math.inf):
            continue
        fewest[position] = game.schedule.forward_calls
        tried = (game.after(kind, stage) for kind in MOVES for stage in range(steps))
        offered = [after for after in tried if not after.refusal]
        runs = [after.moves[-1] for after in offered if after.moves[-1].kind in MOVES[::3]]
        assert len(runs) == (machine.next_backward >= 0)  # the only choices are what to store
        queue += offered
    best = min(calls for (turn, *_), calls in fewest.items() if turn < 0)
    assert best == sg.revolve(steps, slots).forward_calls


def test_the_move_under_the_pointer_is_not_called_wrong_once_it_is_made(pointer):
    mouse = pointer(PebbleLab(steps=2))
    for kind, stage in ("forward", 0), ("backward", 1), ("backward", 0):
        mouse.click(kind, 0, stage)
        assert mouse.text(kind, 0, stage).endswith("You have just made this move.")


@pytest.mark.parametrize("chain", ["equal", "uneven"])
def test_every_ring_is_on_the_chart_at_the_lowest_budget(chain):
    lab = ScheduleLab(chain=chain, strategy="Revolve")
    lab.set(budget=lab.controls["budget"].min)
    (view,) = lab._picture._views.values()
    low, high = view.frontier.get_ylim()
    assert all(low < point.work < high for point in lab.result.chosen.values())
    assert f"Revolve: work {lab.result.chosen['Revolve'].work:.2f}" in str(
        lab._picture.export("svg")
    )


def test_a_loss_without_a_model_is_refused():
    with pytest.raises(ValueError, match="loss_fn need a model"):
        ScheduleLab(loss_fn=torch.dist)
