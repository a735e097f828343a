"""The private and the LoRA example. `test_combinations` runs the distributed one."""

import copy
import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from opacus import GradSampleModule
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer

import sparsegrad_lab as sg

EXAMPLE = Path(__file__).parents[2] / "examples" / "lora_finetune.py"
TOKENS, MIB = 32, 355  # a quarter of the example's tokens, and less than a plain step needs


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*exceeds its budget")
def test_distilgpt2_learns_within_its_budget_and_no_folder_is_overwritten(
    tmp_path, unavailable, monkeypatch, capsys
):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        unavailable(f"distilgpt2 cannot be loaded: {error}")
    options = [f"--mib={MIB}", "--steps=4", f"--save={tmp_path / 'adapter'}"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *options])
    main = runpy.run_path(str(EXAMPLE))["main"]
    main.__globals__["TOKENS"] = TOKENS
    main()
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before
    assert float(re.search(r"a peak of ([\d.]+) MiB, with the weights", printed)[1]) <= MIB
    assert "replay" in printed
    assert int(re.search(r"process peaked at (\d+) MiB", printed)[1]) > MIB
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert all(p.any() for name, p in tuned.named_parameters() if "lora_B" in name)

    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "not there yet" in capsys.readouterr().err


PRIVATE = str(EXAMPLE.with_name("private_training.py"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Optimal order")
def test_private_training_learns_and_states_the_epsilon_of_its_noise(capsys):
    runpy.run_path(PRIVATE, run_name="__main__")
    found = re.search(r"accuracy (\S+)%, epsilon (\S+),", capsys.readouterr().out)
    accuracy, epsilon = map(float, found.groups())
    assert accuracy > 60
    run = {"target_delta": 1e-5, "sample_rate": 256 / 10_000, "steps": 200}
    assert get_noise_multiplier(target_epsilon=epsilon, **run) == pytest.approx(1.1, abs=0.01)


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:Full backward hook")
def test_private_steps_are_those_of_opacus_with_the_same_random_numbers():
    example, ours = runpy.run_path(PRIVATE), sg.models.cnn2d()
    images, labels = sg.load_dataset("mnist")[0][:600]
    theirs = GradSampleModule(copy.deepcopy(ours), loss_reduction="mean")
    options = {"noise_multiplier": 1.1, "max_grad_norm": 1.0, "expected_batch_size": 256}
    optimizer = DPOptimizer(torch.optim.SGD(theirs.parameters(), 1.0), **options)
    torch.manual_seed(3)
    example["train_privately"](ours, images, labels, steps=2)
    torch.manual_seed(3)
    for _ in range(2):
        drawn = torch.rand(600) < 256 / 600
        optimizer.zero_grad()
        example["losses"](theirs(images[drawn]), labels[drawn]).mean().backward()
        optimizer.step()
    torch.testing.assert_close([*ours.parameters()], [*theirs.parameters()], atol=1e-4, rtol=1e-3)


def test_a_poisson_batch_may_be_empty():
    example, (images, labels) = runpy.run_path(PRIVATE), sg.load_dataset("mnist")[0][:0]
    sums = sg.clipped_grads(sg.models.cnn2d(), example["losses"], images, labels, 1.0)
    assert sums.losses.shape == sums.norms.shape == (0,)
    assert not any(total.any() for total in sums.values())
