"""The LoRA example, on short texts. `test_combinations` runs the distributed one."""

import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import transformers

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
