"""`fit_budget` in the RAM of the process and in seconds, with each contender in a fresh process.

python benchmarks/process.py [growth] [smollm] [updates] [head] [watching] [chain]

It needs Linux, and downloads the pretrained models at first (about 1 GB). A peak is the kernel's
own record of resident memory. Steps are timed after one that warms up.
"""

import json
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import allocator_peak, describe_machine, gelu_chain, table
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import sparsegrad_lab as sg

MIB = 2**20
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMIZERS = {
    "default": torch.optim.AdamW,
    "fused": partial(torch.optim.AdamW, fused=True),
    "Adafactor": torch.optim.Adafactor,
}


def status(key):
    """In MiB: VmRSS is the process's resident memory, and VmHWM the most that it has been."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def language_model(name, samples, tokens, lora=False):
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    ids = torch.randint(model.config.vocab_size, (samples, tokens))
    return model, {"input_ids": ids, "labels": ids}, lambda output: output.loss


def image_model(name, samples):
    import timm
    import transformers

    images, labels = torch.rand(samples, 3, 224, 224), torch.randint(1000, (samples,))
    if name.startswith("timm/"):
        return (
            timm.create_model(f"hf-hub:{name}", pretrained=True),
            {"x": images},
            partial(F.cross_entropy, target=labels),
        )
    model = transformers.AutoModelForImageClassification.from_pretrained(name, num_labels=1000)
    return model, {"pixel_values": images, "labels": labels}, lambda output: output.loss


def deep_decoder():
    ids = torch.randint(64, (8, 32))
    return sg.models.decoder(64, 16, 300, 32), {"ids": ids, "labels": ids}, lambda y: y["loss"]


def bundled_decoder():
    ids = torch.randint(4096, (8, 128))
    return sg.models.decoder(), {"ids": ids, "labels": ids}, lambda y: y["loss"]


def chain_model(width, samples):
    model, x = gelu_chain(width=width, samples=samples)
    return model, {"input": x}, torch.mean


MODELS = {  # how to make each, and its budget in MiB
    "DistilGPT-2 with LoRA, 4 × 128": (
        partial(language_model, "distilbert/distilgpt2", 4, 128, True),
        120,
    ),
    "SmolLM2-135M, 4 × 256": (partial(language_model, SMOLLM, 4, 256), 800),
    "ResNet-50, 16 images": (partial(image_model, "timm/resnet50.a1_in1k", 16), 700),
    "DINOv2-small, 8 images": (partial(image_model, "facebook/dinov2-small", 8), 200),
    "300 small blocks": (deep_decoder, 28),
    "The bundled decoder": (bundled_decoder, 24),
    "64 × (Linear 128, GELU), batch 2048": (partial(chain_model, 128, 2048), 0),
    "64 × (Linear 512, GELU), batch 1024": (partial(chain_model, 512, 1024), 0),
}
DISTIL, SMOL, RESNET, DINO, DEEP, BUNDLED, *CHAINS = MODELS


def unwatched(fitted):
    """Returns a forward with the same plan, whose tensors nobody counts or hands back."""
    from sparsegrad_lab.checkpointing.budget.fitted import own

    watch = own(fitted)["follower"].watch
    watch.counting, watch.around = nullcontext, lambda _, call, *a, **k: call(*a, **k)
    watch.arrive = lambda *_: None
    return fitted


def step_alone(optimizer, _):
    optimizer.step()
    optimizer.zero_grad()


def train(name, how, mib=None, optimizer=None, steps=2, in_backward=False):
    """Runs in a process of its own."""
    torch.manual_seed(0)
    model, inputs, loss_fn = MODELS[name][0]()
    model.train()
    sum(p.detach().sum() for p in model.parameters())  # which reads mapped weights into memory
    update = optimizer and OPTIMIZERS[optimizer](model.parameters(), 1e-5)
    inside = partial(sg.step_in_backward, update) if in_backward else nullcontext
    found, forward = {"loaded": status("VmRSS")}, model
    if how.startswith("fit_budget"):
        start, example = time.perf_counter(), inputs.get("input", inputs)
        with inside():
            forward = sg.fit_budget(model, example, mib * MIB, loss_fn=loss_fn, optimizer=update)
        found["planning"] = time.perf_counter() - start
        forward = unwatched(forward) if how.endswith("unwatched") else forward
    elif how.startswith("own"):
        model.gradient_checkpointing_enable()
        for p in model.parameters() if how.endswith("hooks") else ():
            p.register_post_accumulate_grad_hook(
                partial(step_alone, OPTIMIZERS[optimizer]([p], 1e-5))
            )
    elif how == "sequential":
        forward = partial(checkpoint_sequential, model, 8, use_reentrant=False)

    def step():
        loss = loss_fn(forward(**inputs))
        with inside():
            loss.backward()
        if update and not in_backward:
            update.step()
        model.zero_grad()

    times = [sg.meters.timing.seconds(step) for _ in range(1 + steps)]
    found |= {"seconds": statistics.median(times[1:]), "peak": status("VmHWM")}
    found["growth"] = found["peak"] - found["loaded"]
    return found | ({"tensors": allocator_peak(step) / MIB} if name in CHAINS else {})


def head(how, trains, rows=1024, features=576, classes=49152):
    """SmolLM2's output layer and its loss alone. Runs in a process of its own."""
    layer, x = nn.Linear(features, classes, bias=False), torch.randn(rows, features)
    targets, options = torch.randint(classes, (rows,)), {}
    layer.requires_grad_(trains)
    x.requires_grad_()
    loss_fn, forward = partial(F.cross_entropy, target=targets), layer
    if how == "tiled":
        forward = sg.fit_budget(layer, x, (300 if trains else 100) * MIB, loss_fn=loss_fn)
    elif how != "plain":
        options = {"options": nn.LinearCrossEntropyOptions(**how)}

    def step():
        if options:
            F.linear_cross_entropy(x, layer.weight, targets, **options).backward()
        else:
            loss_fn(forward(x)).backward()
        x.grad = layer.weight.grad = None

    times = [sg.meters.timing.seconds(step) for _ in range(6)]
    return {"seconds": statistics.median(times[1:]), "tensors": allocator_peak(step) / MIB}


def fresh(function, *args, **kwargs):
    call = json.dumps([function.__name__, args, kwargs])
    run = subprocess.run([sys.executable, __file__, call], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr)
    return json.loads(run.stdout.splitlines()[-1])


def in_turns(*calls, rounds=3):
    """Returns the medians of each call's results, over processes that take turns."""
    runs = zip(*([call() for call in calls] for _ in range(rounds)), strict=True)
    return [{key: statistics.median(x[key] for x in r) for key in r[0]} for r in runs]


def growth():
    for name in DISTIL, SMOL, RESNET, DINO, DEEP:
        mib = MODELS[name][1]
        plain, ours = (fresh(train, name, how, mib) for how in ("plain", "fit_budget"))
        sizes = (f"{run['growth']:.0f}" for run in (plain, ours))
        ratios = ours["seconds"] / plain["seconds"], ours["planning"] / ours["seconds"]
        yield name, mib, *sizes, f"{1.25 * mib + 64:.0f}", "{:.2f}× | {:.1f}".format(*ratios)


def smollm():
    for optimizer, mib in ("default", 2400), ("fused", 2170):
        run_as = partial(fresh, train, SMOL, mib=mib, optimizer=optimizer)
        runs = run_as("plain"), *in_turns(partial(run_as, "own"), partial(run_as, "fit_budget"))
        labels = "plain", "transformers' own checkpointing", f"**`fit_budget`, {mib} MiB**"
        for label, run in zip(labels, runs, strict=True):
            ratios = (f"{run[key] / runs[1][key]:.2f}×" for key in ("peak", "seconds"))
            yield optimizer, label, f"{run['peak']:.0f}", f"{run['seconds']:.1f}", *ratios


def updates():
    """The best peer is transformers' checkpointing, with the hooks of torch's tutorial."""
    contenders = {
        "plain, AdamW": ("plain", None, "default", 2, False),
        "plain, Adafactor": ("plain", None, "Adafactor", 2, False),
        "own checkpointing, Adafactor": ("own", None, "Adafactor", 2, False),
        "own checkpointing, Adafactor in hooks": ("own, hooks", None, "Adafactor", 2, False),
        "`step_in_backward`, Adafactor": ("plain", None, "Adafactor", 2, True),
        "**the same with `fit_budget`, 900 MiB**": ("fit_budget", 900, "Adafactor", 2, True),
        "the same with AdamW, 2050 MiB": ("fit_budget", 2050, "default", 2, True),
    }
    runs = in_turns(*(partial(fresh, train, SMOL, *each) for each in contenders.values()), rounds=2)
    for label, run in zip(contenders, runs, strict=True):
        ratios = (f"{run[key] / runs[3][key]:.2f}×" for key in ("peak", "seconds"))
        yield label, f"{run['peak']:.0f}", f"{run['seconds']:.1f}", *ratios


def llama_7b():
    """Runs in a process of its own. transformers' default Llama has 6.7 billion parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM  # torch 2.6 cannot load them on "meta"

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    ids, start = torch.randint(32000, (4, 2048)), time.perf_counter()
    optimizer = torch.optim.AdamW(model.parameters())
    found = sg.estimate(model, {"input_ids": ids, "labels": ids}, optimizer=optimizer)
    middle, samples = time.perf_counter(), found.largest_batch("640 GiB")
    times = f"{middle - start:.1f}", f"{time.perf_counter() - middle:.1f} ({samples} samples)"
    return f"{found.total_bytes / 2**30:.1f}", f"{status('VmHWM'):.0f}", *times


def heads():
    ways = {
        "plain": "plain",
        "`F.linear_cross_entropy`": {},
        "`F.linear_cross_entropy`, 128 rows": {"batch_chunk_size": 128, "chunking_method": None},
        "**the tiled head**": "tiled",
    }
    for label, how in ways.items():
        runs = [fresh(head, how, trains) for trains in (True, False)]
        yield label, *(f"{run['tensors']:.0f} | {run['seconds']:.2f}" for run in runs)


def watching():
    for name, steps in (DISTIL, 5), (SMOL, 2), (RESNET, 2), (BUNDLED, 30):
        hows = "fit_budget", "fit_budget, unwatched"
        ours, bare = in_turns(
            *(partial(fresh, train, name, how, MODELS[name][1], None, steps) for how in hows),
            rounds=2,
        )
        sizes = (f"{run['growth']:.0f}" for run in (bare, ours))
        yield name, *sizes, f"{bare['seconds']:.2f}", f"{ours['seconds'] / bare['seconds']:.2f}×"


def chain():
    """One budget is the rival's peak of tensors, and one is for the growth of its process."""
    for name in CHAINS:
        run_as = partial(fresh, train, name, steps=9)
        first = run_as("sequential")
        budgets = 1.001 * first["tensors"], (first["growth"] - 64) / 1.25
        ours = (partial(run_as, "fit_budget", mib) for mib in budgets)
        runs = in_turns(partial(run_as, "sequential"), *ours)
        labels = "`checkpoint_sequential`", *(f"`fit_budget`, {mib:.0f} MiB" for mib in budgets)
        for label, run in zip(labels, runs, strict=True):
            sizes = (f"{run[key]:.0f}" for key in ("tensors", "growth"))
            yield name, label, *sizes, f"{run['seconds'] / runs[0]['seconds']:.2f}×"


TABLES = {
    "growth": (
        growth,
        "Model | Budget | Plain grows by | `fit_budget` | Target | Time ÷ plain | Planning, steps",
    ),
    "smollm": (
        smollm,
        "AdamW | SmolLM2-135M | Process | Step, s | Process ÷ its own | Time ÷ its own",
    ),
    "updates": (updates, "SmolLM2-135M | Process | Step, s | Process ÷ the hooks' | Time ÷ theirs"),
    "head": (heads, "Output layer | Trained: MiB | s | Frozen: MiB | s"),
    "watching": (
        watching,
        "Model | Unwatched grows by | Watched | Its step, s | Watched ÷ it",
    ),
    "chain": (chain, "Chain | Contender | Peak of the tensors | The process grows by | Time"),
}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        warnings.filterwarnings("error", ".*exceeds its budget")
        function, args, kwargs = json.loads(sys.argv[1])
        print(json.dumps(globals()[function](*args, **kwargs)))
    else:
        describe_machine()
        for rows, header in (TABLES[name] for name in sys.argv[1:] or TABLES):
            table(header.split(" | "), rows())
