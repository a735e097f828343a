"""Fine-tuning DistilGPT-2 with LoRA in the Hugging Face Trainer, within a budget, on a CPU:

    pip install transformers peft accelerate
    python examples/lora_finetune.py --mib 450 --steps 30 --save adapter

The first run downloads the model, 350 MB. The text is the language reference that comes with
Python; put your own in `texts`.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import psutil
import torch
import transformers

import sparsegrad_lab as sg

MODEL, SAMPLES, TOKENS, MICRO_BATCHES = "distilbert/distilgpt2", 4, 128, 2


def texts() -> list[str]:
    return [" ".join(text.split()) for _, text in sorted(topics.items())]


def pieces_of(tokenizer) -> list[dict]:
    """All of one length, so that no batch is larger than the one that was planned for."""
    ids = torch.tensor([i for text in tokenizer(texts(), verbose=False).input_ids for i in text])
    return [{"input_ids": piece, "labels": piece} for piece in ids.split(TOKENS)[:-1]]


def highest_mib() -> float:
    """The most RAM that this process has held. Linux counts it in KiB, and macOS in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--mib", type=float, default=450, help="for weights, optimizer and step")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save", type=Path, help="a new folder for the adapter")
    options = parser.parse_args()
    if options.save and options.save.exists():
        parser.error(f"--save must be a folder that is not there yet, got {options.save}")

    transformers.set_seed(0)
    pieces = pieces_of(transformers.AutoTokenizer.from_pretrained(MODEL))
    train, test = pieces[: -2 * SAMPLES], pieces[-2 * SAMPLES :]
    imports = highest_mib()
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), adapters)

    example = transformers.default_data_collator(train[:SAMPLES])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    try:  # this call is the only line that is ours
        model = sg.fit_budget(model, example, f"{options.mib:f} MiB", optimizer=optimizer)
    except ValueError as error:
        parser.error(f"--mib {options.mib:g}: {error}")
    print(model.plan)

    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=options.steps,
            gradient_accumulation_steps=MICRO_BATCHES,
            per_device_train_batch_size=SAMPLES,
            per_device_eval_batch_size=SAMPLES,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=train, eval_dataset=test, optimizers=(optimizer, None)
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(
            f"Loss on unseen text: {before:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after"
        )

    print(
        f"The process peaked at {highest_mib():.0f} MiB, of which the libraries took {imports:.0f}"
    )
    if options.save:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
