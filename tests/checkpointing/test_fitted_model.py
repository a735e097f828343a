"""What `fit_budget` returns is the user's model, wherever they take it."""

import ast
import copy
import gc
import inspect
import io
import pickle
import weakref
from functools import partial

import pytest
import real_models
import timm
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.meters.memory import trace_memory

pytestmark = pytest.mark.filterwarnings("error:.*exceeds its budget")


def tight(model, inputs, room=1.0):
    with pytest.raises(ValueError, match="smallest") as caught:
        sg.fit_budget(model, inputs, 0)
    return sg.fit_budget(model, inputs, room * caught.value.smallest)


@pytest.fixture(scope="module", params=["GPT-2", "Llama with LoRA"])
def trio(request):
    model, inputs, _ = real_models.build(request.param)
    return model, tight(model, inputs), inputs


def gradients(model, inputs):
    def step():
        torch.manual_seed(1)
        model(**inputs).loss.backward()

    model.zero_grad()
    return trace_memory(step).peak_bytes, [p.grad for p in model.parameters()]


def test_it_has_the_same_members_and_the_given_model_has_no_plan(trio):
    model, fitted, inputs = trio
    for kind in (nn.Module.parameters, nn.Module.buffers):
        assert [*map(id, kind(fitted))] == [*map(id, kind(model))]
    assert [*fitted.state_dict()] == [*model.state_dict()]
    assert inspect.signature(fitted.forward) == inspect.signature(model.forward)
    assert gradients(model, inputs)[0] > 3 * gradients(fitted, inputs)[0]
    assert not any("forward" in vars(module) for module in model.modules())
    assert "replay all" in repr(fitted)
    assert "replay all" not in repr(model)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, copy.copy])
def test_a_copy_keeps_the_plan(trio, duplicate):
    model, fitted, inputs = trio
    twin = duplicate(fitted)
    assert isinstance(twin, type(model))
    assert (next(twin.parameters()) is next(model.parameters())) == (duplicate is copy.copy)
    peak, found = gradients(twin, inputs)
    assert peak <= fitted.predicted_peak_bytes
    assert_close(found, gradients(model, inputs)[1])


def test_it_generates_and_evaluates_as_before(trio):
    model, fitted, inputs = trio
    options = {"input_ids": inputs["input_ids"][:1, :5], "max_new_tokens": 6, "pad_token_id": 0}
    try:
        assert torch.equal(fitted.eval().generate(**options), model.generate(**options))
        with torch.no_grad():
            output = fitted(**inputs)
            assert type(fitted(inputs["input_ids"]).logits) is torch.Tensor
            assert_close(output.logits + 0, model(**inputs).logits)
        assert output.past_key_values is not None
    finally:
        fitted.train()


def test_save_pretrained_writes_the_plain_model(tmp_path):
    model, inputs, _ = real_models.build("GPT-2")
    tight(model, inputs).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, {"bf16": True}, {"gradient_checkpointing": True}],
    ids=str,
)
def test_the_trainer_takes_it_to_the_same_weights(tmp_path, options):
    if "gradient_checkpointing" in options and torch.__version__ < "2.8":
        pytest.skip("this torch does not tell whose saved-tensor hooks are on")
    model, inputs, _ = real_models.build("GPT-2")
    samples = [{key: values[i] for key, values in inputs.items()} for i in range(4)] * 2
    twin = copy.deepcopy(model)
    with torch.autocast("cpu", enabled="bf16" in options):
        fitted = tight(model, inputs, 1.5)
    arguments = {"per_device_train_batch_size": 4, "max_steps": 2, "optim": "sgd"} | options
    for module in (fitted, twin):
        given = transformers.TrainingArguments(
            tmp_path, learning_rate=1, use_cpu=True, report_to=[], disable_tqdm=True, **arguments
        )
        trainer = transformers.Trainer(module, given, train_dataset=samples)
        trainer.train()
        assert trainer.evaluate(samples)["eval_loss"] < 7.6
    loosely = {"atol": 2e-3, "rtol": 0} if "bf16" in options else {}
    assert_close(fitted.state_dict(), twin.state_dict(), **loosely)


@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.filterwarnings("ignore:.*find_unused_parameters")
def test_under_ddp(trio, tmp_path, find_unused):
    model, fitted, inputs = trio
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = DistributedDataParallel(copy.deepcopy(fitted), find_unused_parameters=find_unused)
        for _ in range(3):  # it lays its buckets out anew in the second step
            peak, found = gradients(wrapped, dict(inputs))
    finally:
        dist.destroy_process_group()
    assert peak <= 1.01 * fitted.predicted_peak_bytes
    assert_close(found, gradients(model, inputs)[1])


def test_a_plan_is_pickled_as_plain_data_with_a_version():
    model, ids = sg.models.decoder(500, 16, 3), torch.randint(500, (4, 64))
    chain = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    for plan in tight(model, {"ids": ids, "labels": ids}).plan, tight(chain, torch.ones(9, 8)).plan:
        load, (version, data) = plan.__reduce__()
        assert ast.literal_eval(repr(data)) == data
        assert load(version, data) == plan
        with pytest.raises(ValueError, match="upgrade sparsegrad-lab"):
            load(version + 1, data)


def test_a_part_of_a_model_can_be_fitted_and_stays_what_it_was():
    model = timm.create_model("vit_tiny_patch16_224", depth=4, img_size=64)
    images, twin = torch.randn(2, 3, 64, 64), copy.deepcopy(model)
    model.blocks = sg.fit_budget(model.blocks, torch.randn(2, 17, 192, requires_grad=True), 2**24)
    assert_close(*(m.forward_intermediates(images, indices=1) for m in (model, twin)))
    whole = sg.fit_budget(model, images, 2**24)
    assert_close(whole(images), twin(images))


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.schedule = nn.Linear(4, 4), "the model's own"
        self.inner.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.features = output

    def forward(self, x):
        return self.inner(x).tanh() * self.features


def test_its_own_attributes_and_hooks_still_reach_it():
    model, x = Hooked(), torch.randn(8, 4)
    fitted = sg.fit_budget(sg.fit_budget(model, x, 2**20), x, 2**19)
    assert not hasattr(model, "features")
    assert fitted.schedule == "the model's own"
    for module in (copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted)), fitted):
        assert_close(module(x), (y := model.inner.forward(x)).tanh() * y)


def test_a_forward_that_is_assigned_stays_with_its_owner():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(8, 4)
    model.forward = lambda x: 2 * model[0](x)
    fitted = sg.fit_budget(model, x, 2**20)
    planned = fitted.forward
    fitted.forward = lambda x: planned(x) + 1
    assert_close((model(x), fitted(x)), (2 * model[0](x), 2 * model[0](x) + 1))


def test_nothing_waits_for_the_garbage_collector(trio):
    _, fitted, inputs = trio
    fitted.zero_grad()
    head, made = fitted.get_output_embeddings(), []
    gc.disable()
    try:
        with head.register_forward_pre_hook(lambda _, x: made.append(weakref.ref(x[0]))):
            fitted(**inputs)
            output = fitted(**inputs)
        output.loss.backward()
        made.append(weakref.ref(output.logits.view(-1, 2000).actual()))
        del output
        assert [each() for each in made] == [None] * len(made)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: partial(sg.checkpoint, model),
        lambda model: partial(sg.checkpoint, model, verify=True),
        lambda model: sg.recompute()(model.forward),
        lambda model: torch.compile(model, backend="aot_eager"),
    ],
    ids=["checkpoint", "a verifying checkpoint", "recompute", "compile"],
)
def test_inside_another_technique(wrap):
    model, ids = sg.models.decoder(500, 16, 3), torch.randint(500, (4, 64))
    fitted = tight(model, inputs := {"ids": ids, "labels": ids})
    assert fitted.plan.head
    found, exact = (
        torch.autograd.grad(module(**inputs)["loss"], [*model.parameters()])
        for module in (wrap(fitted), model)
    )
    torch.compiler.reset()
    assert_close(found, exact)
