"""The labs on language models, with a tokenizer's batch."""

import io
import warnings
from contextlib import redirect_stdout

import pytest
import real_models
import torch
import transformers
from torch.testing import assert_close

from sparsegrad_lab.labs import FitLab, MaskLab, MemoryLab, ModelLab
from sparsegrad_lab.labs.masks.map import brief

pytestmark = pytest.mark.filterwarnings("ignore:sparsify left")


def printed(lab, model, batch):
    with redirect_stdout(io.StringIO()) as text:
        exec(lab.code(), {"model": model, "batch": batch})
    return text.getvalue().strip()


def gradient_at(name, model, batch):
    outputs = []
    with model.get_submodule(name).register_forward_hook(lambda _, x, y: outputs.append(y)):
        loss = model(**batch).loss
    return torch.autograd.grad(loss, outputs)[0].flatten(0, 1).numpy()


def test_each_segment_checkpoints_one_more_block():
    model, batch, _ = real_models.gpt2(depth=3, words=50, tokens=32)
    lab, saved = MemoryLab(model, batch), []
    for segments in range(1, lab.controls["segments"].max + 1):
        lab.set(segments=segments)
        saved.append(lab.result.timeline.saved_bytes)
    assert len(saved) >= 4
    assert saved == sorted(set(saved), reverse=True)
    assert 0 < lab.result.extra_flops < 1 / 3
    assert printed(lab, model, batch) == lab.summary.splitlines()[1].strip()


def test_masks_of_a_deep_and_wide_gpt2(pointer):
    model, batch, _ = real_models.gpt2(depth=6, width=96, words=50, tokens=9)
    batch["labels"][2, :4] = -100  # so that its first three positions predict nothing
    last = "transformer.h.5.mlp.c_fc"
    lab = MaskLab(model.eval(), batch, layer=last, sample=2)
    result = lab.result
    assert (len(result.layers), result.settings.policy.zeta) == (25, 0.97)
    assert result.chosen.whose(result.row) == "sample 2, position 3"
    assert_close(result.dense_gradient, abs(gradient_at(last, model, batch)))

    sums = [result.dense_gradient[:32, unit : unit + 345].sum() for unit in range(384 - 344)]
    unit = sums.index(max(sums))
    assert f"unit {unit}\ngradient {result.signed[0, unit]:.6g}" in pointer(lab).text(
        "entries", 0, 0
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lab.set(zeta=0.5, step=1)
    assert f"{last}: {lab.result.chosen.work:.0%} kept" in printed(lab, model, batch)


def test_a_short_name_keeps_its_block_s_number():
    names = "fc1", "transformer.h.11.mlp.c_fc", "encoder.feed_forward", "layer1.0.conv1"
    assert [brief(n, 11) for n in names] == ["fc1", "11…mlp.c_fc", "…ed_forward", "1…1.0.conv1"]


@pytest.mark.slow
def test_they_open_pretrained_distilgpt2(unavailable):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        unavailable(f"distilgpt2 cannot be loaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["It rained all day.", "Hello there"], padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    lab = MaskLab(model, batch)
    expected = gradient_at(lab.result.settings.layer, model, batch)
    assert_close(lab.result.dense_gradient, abs(expected))
    assert not lab.controls["zeta"].continuous_update
    lab = MemoryLab(model, batch, optimizer="SGD", zoom=True)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert lab.result.timeline.by_kind[0].max() == pytest.approx(weights, rel=0.01)
    assert lab.controls["segments"].max > 6
    rows = ModelLab(model, batch).result.rows
    assert all(rows[name].recipe for name in ("checkpoint", "fit_budget", "sparsify"))
    fits = FitLab(model, batch).run().result
    assert fits.after["Adafactor"].total < 0.6 * fits.peaks.total


def test_memory_lab_takes_an_output_that_only_the_loss_can_read():
    class Gaussian(torch.nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0)

    x, y = torch.randn(16, 4), torch.randn(16, 2)
    lab = MemoryLab(Gaussian(4, 2), (x, y), lambda normal, y: -normal.log_prob(y).mean())
    assert lab.result.timeline.saved_bytes >= x.nbytes
