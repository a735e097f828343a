"""Nine architectures that others wrote, small and with random weights, each with a padded batch.

Every maker returns (model, inputs, loss_fn). `loss_fn(output)` is None where the model computes
its own loss. BLOCKS names the modules that one would checkpoint by hand.
"""

import peft
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

WORDS = 2000


def text(samples=4, tokens=96, words=WORDS):
    ids = torch.randint(2, words, (samples, tokens))
    mask = torch.ones_like(ids)
    mask[1, tokens * 2 // 3 :] = 0
    labels = ids.masked_fill(mask == 0, -100)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": labels})


def gpt2(depth=4, width=64, words=WORDS, **batch):
    config = transformers.GPT2Config(
        vocab_size=words,
        n_positions=256,
        n_embd=width,
        n_layer=depth,
        n_head=4,
        bos_token_id=1,
        eos_token_id=1,
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # which it would choose anyway, with a warning
    return model, text(words=words, **batch), None


def llama(depth=4, width=64, words=WORDS, **batch):
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config), text(words=words, **batch), None


def llama_with_lora(**sizes):
    model, inputs, _ = llama(**sizes)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["q_proj", "v_proj"],
        lora_dropout=0.1,
        init_lora_weights=False,  # so that both factors have a gradient
    )
    return peft.get_peft_model(model, config), inputs, None


def distilbert():
    config = transformers.DistilBertConfig(
        vocab_size=WORDS, dim=64, hidden_dim=256, n_layers=4, n_heads=4, num_labels=3
    )
    inputs = {**text(), "labels": torch.tensor([2, 0, 1, 2])}
    return transformers.DistilBertForSequenceClassification(config), inputs, None


def t5():
    config = transformers.T5Config(
        vocab_size=WORDS,
        d_model=64,
        d_kv=16,
        d_ff=256,
        num_layers=3,
        num_heads=4,
        decoder_start_token_id=0,
    )
    inputs = {**text(), "labels": text(tokens=64)["labels"]}
    return transformers.T5ForConditionalGeneration(config), inputs, None


def _classifier(model, samples, side):
    labels = torch.randint(10, (samples,))
    return model, torch.randn(samples, 3, side, side), lambda y: F.cross_entropy(y, labels)


def vit():
    sizes = {"img_size": 64, "patch_size": 8, "embed_dim": 96, "depth": 4, "num_classes": 10}
    return _classifier(
        timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.1, **sizes), 8, 64
    )


def resnet18():
    return _classifier(torchvision.models.resnet18(num_classes=10), 8, 128)


def mobilenet():
    return _classifier(torchvision.models.mobilenet_v3_small(num_classes=10), 8, 96)


def _two_convolutions(before, after):
    def one(channels):
        return nn.Conv2d(channels, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True)

    return nn.Sequential(*one(before), *one(after))


class UNet(nn.Module):
    """After Ronneberger et al. (2015)."""

    def __init__(self, widths=(8, 16, 32, 64)):
        super().__init__()
        self.down = nn.ModuleList(map(_two_convolutions, (3, *widths), widths))
        self.up = nn.ModuleList(_two_convolutions(3 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 10, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def unet():
    labels = torch.randint(10, (4, 64, 64))
    return UNet(), torch.randn(4, 3, 64, 64), lambda y: F.cross_entropy(y, labels)


MODELS = {
    "GPT-2": gpt2,
    "Llama": llama,
    "Llama with LoRA": llama_with_lora,
    "DistilBERT": distilbert,
    "T5": t5,
    "ViT": vit,
    "ResNet-18": resnet18,
    "MobileNetV3": mobilenet,
    "U-Net": unet,
}
BLOCKS = {
    "GPT-2": lambda model: model.transformer.h,
    "Llama": lambda model: model.model.layers,
    "Llama with LoRA": lambda model: model.get_base_model().model.layers,
    "DistilBERT": lambda model: model.distilbert.transformer.layer,
    "T5": lambda model: [*model.encoder.block, *model.decoder.block],
    "ViT": lambda model: model.blocks,
    "ResNet-18": lambda model: [*model.layer1, *model.layer2, *model.layer3, *model.layer4],
    "MobileNetV3": lambda model: model.features,
    "U-Net": lambda model: [*model.down, *model.up],
}


def build(name):
    torch.manual_seed(0)
    model, inputs, loss_fn = MODELS[name]()
    return model.train(), inputs, loss_fn
