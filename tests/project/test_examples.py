"""The LoRA example, as a user runs it. `test_combinations` runs the distributed one."""

import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples" / "lora_finetune.py"


@pytest.mark.slow
def test_distilgpt2_learns_within_its_budget_and_no_folder_is_overwritten(tmp_path, unavailable):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        unavailable(f"distilgpt2 cannot be loaded: {error}")
    command = [sys.executable, EXAMPLE, "--mib=150", "--steps=4", f"--save={tmp_path / 'adapter'}"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "may exceed" not in run.stderr
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", run.stdout).groups())
    assert after < before
    assert int(re.search(r"peaks at (\d+) MiB", run.stdout)[1]) <= 150
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert all(p.any() for name, p in tuned.named_parameters() if "lora_B" in name)

    again = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (again.returncode, "not there yet" in again.stderr) == (2, True)
