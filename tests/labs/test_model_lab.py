import copy
import io
import re
from functools import partial

import numpy as np
import pytest
import real_models
import torch
import torch.nn.functional as F
from common import HAS_BFLOAT16
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, models, transforms

import sparsegrad_lab as sg
from sparsegrad_lab import batches, labs
from sparsegrad_lab._internal.torch_private import backward_pass
from sparsegrad_lab.labs import ModelLab
from sparsegrad_lab.labs.model import experiment as survey
from sparsegrad_lab.labs.model import reasons
from sparsegrad_lab.labs.model.recipe import micro_backward
from sparsegrad_lab.labs.model.techniques import TECHNIQUES

TAKE_A_MODEL = [labs.MaskLab, labs.MemoryLab, labs.ScheduleLab, labs.PerSampleLab, ModelLab]


def costs(lab):
    return {name: row.cost for name, row in lab.result.rows.items() if row.cost}


def regression(samples=8, features=32):
    return torch.randn(samples, features), torch.randn(samples, features)


@pytest.fixture
def folder(tmp_path):
    for number in range(8):
        (tmp_path / str(number // 4)).mkdir(exist_ok=True)
        image = transforms.ToPILImage()(torch.rand(3, 30 + number, 30))
        image.save(tmp_path / str(number // 4) / f"{number}.png")
    return tmp_path


@pytest.mark.filterwarnings("ignore:sparsify left")
def test_figures_equal_those_of_the_code_that_it_gives_and_the_model_is_left_alone():
    model, batch = sg.models.transformer(32, 2), sg.load_dataset("mnist")[0][:16]
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    lab = ModelLab(model, batch).run()
    assert torch.equal(torch.get_rng_state(), rng)
    assert [name for name, cost in costs(lab).items() if cost.exact] == [
        "plain",
        "checkpoint",
        "recompute",
        "fit_budget",
        "micro-batches",
        "GridMLP",
    ]
    exact = torch.autograd.grad(F.cross_entropy(model(batch[0]), batch[1]), model.parameters())
    assert len(costs(lab)) == 10 + HAS_BFLOAT16
    for name, cost in costs(lab).items():
        lab.set(technique=name)
        exec(lab.code(), names := {"model": model, "batch": batch})
        assert names["after"].peak_bytes == cost.peak_bytes
        if name in ("sparsify", "clipped_grads"):
            ours = (p.grad for p in names["changed"].parameters())
            flat = map(nn.utils.parameters_to_vector, (ours, exact))
            assert F.cosine_similarity(*flat, dim=0).item() == pytest.approx(cost.cosine, abs=1e-4)
    assert_close(model.state_dict(), state)
    assert all(p.grad is None for p in model.parameters())


def test_resnet_18_on_an_image_folder(folder):
    data = datasets.ImageFolder(
        folder, transforms.Compose([transforms.Resize((40, 40)), transforms.ToTensor()])
    )
    model = models.resnet18(num_classes=2)
    lab = ModelLab(model, data=data, batch_size=4, technique="fit_budget").run()
    assert costs(lab)["fit_budget"].exact
    assert "Batch norm, dropout or" in lab.result.rows["micro-batches"].note
    either = "optimizer's state are most of the peak|scratch, from convolution"  # by processor
    assert re.search(either, lab.result.rows["checkpoint"].note)
    assert "batch norm" in lab.result.rows["clipped_grads"].note
    assert model.bn1.num_batches_tracked == 0


@pytest.mark.parametrize("transform", [None, transforms.ToTensor()])
def test_images_that_make_no_batch_are_told_the_transform(folder, transform):
    with pytest.raises(ValueError, match=r"data must give.*Resize"):
        ModelLab(models.resnet18(), data=datasets.ImageFolder(folder, transform))


class Reused(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.drop, self.head = nn.Linear(32, 32), nn.Dropout(0.3), nn.Linear(32, 32)

    def forward(self, x, shift):
        for _ in range(3):
            x = self.drop(self.cell(x.add_(shift))).tanh().clone()
        return {"state": self.head(x)}


@pytest.mark.parametrize("pack", [list, lambda pair: dict(zip(("x", "shift"), pair, strict=True))])
def test_several_inputs_a_dict_for_output_dropout_and_an_overwritten_input(pack):
    (x, shift), targets = regression(), torch.randn(8, 32)
    before = x.clone()
    batch, loss_fn = (pack((x, shift)), targets), lambda y, t: F.l1_loss(y["state"], t)
    lab = ModelLab(Reused(), batch, loss_fn).run()
    assert costs(lab)["group_param_grads"].exact
    assert costs(lab)["recompute"].exact
    assert "reduction" in lab.result.rows["clipped_grads"].note
    assert "sparsify" in costs(lab)
    lab.set(batch_size=4, technique="sparsify")
    exec(lab.code(), names := {"model": Reused(), "batch": batch, "loss_fn": loss_fn})
    assert len(names["part"][1]) == 4
    assert torch.equal(x, before)


def test_a_skip_connection_is_not_taken_for_a_chain_and_tied_layers_are_not_replaced():
    class Skip(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = Skip(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    model[2].weight = model[0].weight
    rows = ModelLab(model, data=DataLoader(TensorDataset(*regression()), 4)).result.rows
    assert rows["checkpoint"].recipe is rows["BlockSparseLinear"].recipe is None


def test_a_technique_that_fails_gives_its_reason_as_text_and_the_rest_go_on():
    class Fussy(nn.Tanh):
        def forward(self, x):
            if backward_pass() is not None:  # a replay
                raise RuntimeError("<b>not like this</b>")
            return x.tanh()

    model = nn.Sequential(nn.Linear(32, 32), Fussy(), nn.Linear(32, 32))
    lab = ModelLab(model, regression(), nn.HuberLoss(), technique="checkpoint").run()
    assert "Does not run: RuntimeError: <b>" in lab.result.rows["checkpoint"].note
    assert "<b>not" not in lab._picture.frame["notes"]
    assert costs(lab)["recompute"].exact
    assert "clipped_grads" in costs(lab)


def test_an_interrupt_keeps_what_was_measured_and_only_changed_rows_run_again(monkeypatch):
    lab, timed, real = (
        ModelLab(sg.models.mlp([32]), sg.load_dataset("mnist")[0][:8]),
        [],
        survey.Measurement.against,
    )

    def against(ours, plain):
        timed.append(ours.recipe.about)
        if len(timed) == 3:
            raise KeyboardInterrupt
        return real(ours, plain)

    monkeypatch.setattr(survey.Measurement, "against", against)
    with pytest.raises(KeyboardInterrupt):
        lab.run()
    assert list(costs(lab)) == ["plain", "checkpoint"]
    count = len(lab.run() and timed)
    lab.set(pick="shared")
    lab.run()
    assert timed[count:] == ["Keeps a shared 10% of the gradient in 1 layer"]


@pytest.mark.parametrize("lab_class", TAKE_A_MODEL)
def test_a_hundred_layers_still_fit_the_picture_and_the_summary(lab_class):
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(100)]
    lab = lab_class(
        model=nn.Sequential(*blocks), batch=(torch.randn(64, 8), torch.randint(8, (64,)))
    )
    pixels = np.asarray(Image.open(io.BytesIO(lab.png)))
    assert all((edge == 255).all() for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]))
    assert len(lab.summary.splitlines()) < 15


@pytest.mark.parametrize("lab_class", TAKE_A_MODEL)
def test_too_much_is_refused_before_it_is_run(lab_class):
    huge = nn.Sequential(nn.Linear(20_000, 20_000, device="meta"))
    with pytest.raises(ValueError, match=r"at most [\d,]+ parameters.*400,020,000.*narrower"):
        lab_class(model=huge, batch=regression())
    deep = nn.Sequential(nn.Sequential(*(nn.Linear(32, 32) for _ in range(1001))))
    with pytest.raises(ValueError, match=r"layers with parameters.*1,001"):
        lab_class(model=deep, batch=regression())
    images = torch.zeros(1).expand(100_000, 1, 224, 224)  # 19 GiB, if anything were to copy it
    wide = nn.Sequential(nn.Conv2d(1, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(ValueError, match=r"MiB of activations.*use at most \d+ samples"):
        lab_class(model=wide, batch=(images, torch.zeros(100_000).long()))


def test_why_a_technique_does_not_pay_is_measured():
    stem = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).requires_grad_(False)
    model = nn.Sequential(stem, *(nn.LayerNorm(64) for _ in range(6)), nn.Linear(64, 2))
    rows = ModelLab(model, (torch.randn(512, 64), torch.randint(2, (512,)))).run().result.rows
    assert re.search(
        r"no memory: \d+% of the peak is still stored, from layer_norm", rows["recompute"].note
    )
    assert not any("ReLU" in row.note for row in rows.values())
    wide = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    rows = (
        ModelLab(wide, (torch.randn(2, 256), torch.randn(2, 256)), optimizer="SGD")
        .run()
        .result.rows
    )
    assert "gradients are most of the peak" in rows["checkpoint"].note


def test_the_reason_for_no_gain_in_time_is_where_the_time_goes():
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2))

    def reason(layers, forward_too, time=1.5):
        def step():
            model(torch.ones(4, 8)).sum().backward()

        return reasons.for_time(step, layers, forward_too, time)

    assert reason(["0"], False) == "backward never reaches those layers"
    share, factor = map(float, re.findall(r"[\d.]+", reason(["0", "1"], True)))
    assert share / 100 * (factor - 1) == pytest.approx(0.5, abs=0.06)
    assert "the whole step by only 4%" in reason(["0", "1"], True, 0.96)


def test_the_optimizer_s_state_is_counted():
    model, batch = sg.models.mlp([64]), sg.load_dataset("mnist")[0][:8]
    lab, size = ModelLab(model, batch), sum(p.nbytes for p in model.parameters())
    for optimizer, copies in {"none": 0, "SGD + momentum": 1, "Adam": 2}.items():
        lab.set(optimizer=optimizer)
        plain, other = (costs(lab.run())[name] for name in ("plain", "micro-batches"))
        assert plain.optimizer_bytes == pytest.approx(copies * size, abs=100)
        state = plain.optimizer_bytes
        assert other.memory == (other.peak_bytes + state) / (plain.peak_bytes + state)


def test_the_batch_grows_past_the_one_given_as_far_as_the_limits_allow():
    model, batch = nn.Sequential(nn.Linear(32, 32), nn.Tanh()), regression(600)
    lab = ModelLab(model, batch, nn.MSELoss(reduction="sum"), optimizer="none")
    small = costs(lab.run())["plain"].peak_bytes
    lab.set(batch_size=4800)
    assert costs(lab.run())["plain"].peak_bytes == pytest.approx(8 * small, rel=0.05)
    assert costs(lab)["micro-batches"].exact
    wide = nn.Sequential(nn.Conv2d(1, 400, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    lab = ModelLab(wide, (torch.zeros(8, 1, 224, 224), torch.arange(8)))  # 612 MiB
    assert lab.controls["batch_size"].options == (2, 4, 8, 16)


def test_a_language_model_with_a_tokenizer_s_batch():
    model, batch, _ = real_models.llama(depth=3)
    lab = ModelLab(model, batch, budget=40).run()
    found = costs(lab)
    assert [name for name in found if found[name].exact][:4] == [*TECHNIQUES][:4]
    assert found["fit_budget"].peak_bytes <= 0.4 * found["plain"].peak_bytes
    assert found["micro-batches"].exact  # though one text is padded
    assert {"sparsify", "clipped_grads"} <= {*found}
    assert "Replays each of 4 blocks" in lab.result.rows["checkpoint"].note  # the last is a norm


def test_repeated_samples_do_not_hide_what_micro_batches_do_to_batch_norm():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
    assert not costs(ModelLab(model, regression(8), batch_size=32).run())["micro-batches"].exact


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 5.0])),
        nn.CrossEntropyLoss(ignore_index=0),
        nn.CrossEntropyLoss(reduction="sum"),
        lambda scores, labels: scores.gather(1, labels[:, None]).square().sum() / 2,
    ],
)
def test_micro_batches_add_the_whole_batch_s_gradient_to_what_is_there(loss_fn):
    model, x = nn.Linear(5, 3), torch.randn(10, 5)
    labels = torch.tensor([0, 0, 0, 1, 2, 0, 2, 2, 1, 1])
    (loss := loss_fn(model(x), labels)).backward()
    expected = [2 * p.grad for p in model.parameters()]
    torch.testing.assert_close(micro_backward(model, x, labels, loss_fn), loss.detach())
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


def awkward():
    """It has sparse gradients, a lazy layer, batch norm, and names that must not be broken."""
    model = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Flatten(), nn.LazyLinear(32))
    for i in range(6):
        model.add_module(f"it's FORWARD-block {i}", nn.Sequential(nn.Linear(32, 32), nn.GELU()))
    return model.extend([nn.BatchNorm1d(32), nn.Linear(32, 5)])


def own_models():
    text, tokens, _ = real_models.llama(depth=2)
    pairs, l1 = (regression(), torch.randn(8, 32)), lambda y, t: F.l1_loss(y["state"], t)
    images = TensorDataset(*sg.load_dataset("mnist")[0][:24])
    return {
        "built in": {"model": "transformer", "batch_size": 8},
        "reused": {"model": Reused(), "batch": pairs, "loss_fn": l1},
        "own loss": {"model": text, "batch": tokens, "optimizer": "SGD + momentum"},
        "data set": {"model": sg.models.cnn2d(), "data": images, "batch_size": 24},
        "awkward": {"model": awkward(), "batch": (torch.randint(9, (32, 2)), torch.arange(32) % 5)},
    }


@pytest.mark.filterwarnings("ignore:sparsify left")
@pytest.mark.parametrize("case", ["built in", "reused", "own loss", "data set", "awkward"])
def test_each_row_s_training_step_trains_and_costs_what_the_row_says(case):
    given = own_models()[case]
    lab = ModelLab(**given).run()
    plain, flops = costs(lab)["plain"], {}
    for name, cost in costs(lab).items():
        assert cost.seconds == pytest.approx(cost.time * plain.seconds)
        lab.set(technique=name)
        exec(code := lab.training_step(), names := copy.deepcopy(given))
        assert len(code.splitlines()) < 60
        step = partial(names["train_step"], names["inputs"], names["targets"])
        before = copy.deepcopy([*names["model"].parameters()])
        assert step().isfinite()
        assert not all(map(torch.equal, before, names["model"].parameters()))
        report = sg.measure(step, repeats=1)
        flops[name] = report.flops
        copies = 2048  # of inputs that the model overwrites, which only the lab makes
        assert report.peak_bytes == pytest.approx(cost.peak_bytes, rel=0.03, abs=copies), name
        assert flops[name] / flops["plain"] == pytest.approx(cost.flops, rel=0.03), name
        last = batches.take((names["inputs"], names["targets"]), slice(3))
        assert names["train_step"](*last).isfinite()


def test_the_step_for_a_budget_also_starts_from_a_longer_batch_of_the_loader():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(6)))
    short, long = ([(torch.randn(4, n, 32), torch.randn(4, n, 32))] for n in (50, 400))
    lab = ModelLab(model, data=DataLoader(short, None), technique="fit_budget", budget=30).run()
    exec(lab.training_step(), names := {"model": model, "data": DataLoader(long, None)})
    assert names["train_step"](*long[0]).isfinite()
