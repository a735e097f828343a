"""Five small classifiers for (batch, 1, 28, 28) images, and a language model."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.blocksparse import layouts
from sparsegrad_lab.blocksparse.layer import BlockSparseLinear


def mlp(
    hidden: Sequence[int] = (256, 256), *, activation: Callable[[], nn.Module] = nn.ReLU
) -> nn.Sequential:
    """Returns an MLP for 784 pixels, with hidden layers fc1, fc2, ..., and a ten-class head."""
    layers: dict[str, nn.Module] = {}
    features = 28 * 28
    for number, width in enumerate(hidden, 1):
        layers[f"fc{number}"] = nn.Linear(features, checks.integer("a hidden width", width, 1))
        layers[f"act{number}"] = activation()
        features = width
    return _named(flatten=nn.Flatten(), **layers, head=nn.Linear(features, 10))


def cnn1d() -> nn.Sequential:
    """Returns a CNN that reads an image as a signal, with its 28 rows as the channels."""
    stages = _stages(nn.Conv1d, nn.MaxPool1d, (28, 32, 32))
    return _named(rows=nn.Flatten(1, 2), **stages, head=nn.Linear(32 * 7, 10))


def cnn2d() -> nn.Sequential:
    """Returns a CNN of two 3×3 convolutions, with 8 and 16 channels."""
    return _named(**_stages(nn.Conv2d, nn.MaxPool2d, (1, 8, 16)), head=nn.Linear(16 * 7 * 7, 10))


def rnn(hidden: int = 256, *, density: float | None = None, block_size: int = 32) -> nn.Module:
    """Returns an RNN that reads an image row by row. A `density` makes its `cell` block-sparse."""
    hidden = checks.integer("hidden", hidden, 1)
    if density is None:
        return _RowByRow(hidden, nn.Linear(hidden, hidden))
    side = layouts.count_blocks("hidden", hidden, block_size)
    layout = layouts.small_world(side, side, density)
    return _RowByRow(hidden, BlockSparseLinear(layout, block_size))


class _RowByRow(nn.Module):
    def __init__(self, hidden: int, cell: nn.Module) -> None:
        super().__init__()
        self.read, self.cell = nn.Linear(28, hidden), cell
        self.norm, self.head = nn.LayerNorm(hidden), nn.Linear(hidden, 10)

    def forward(self, images: Tensor) -> Tensor:
        state, *rows = self.read(images.flatten(1, -2)).unbind(1)
        for row in rows:  # the residual sum and the norm let a gradient last for 28 steps
            state = self.norm(state + (self.cell(state) + row).relu())
        return self.head(state)


def transformer(width: int = 64, depth: int = 4) -> nn.Sequential:
    """Returns a transformer of `depth` blocks, which reads an image as 49 patches of 4×4."""
    blocks = {f"block{i + 1}": block for i, block in enumerate(_blocks(width, depth))}
    ends = {"norm": nn.LayerNorm(width), "flatten": nn.Flatten()}
    return _named(patches=_Patches(width), **blocks, **ends, head=nn.Linear(49 * width, 10))


def decoder(
    vocabulary: int = 4096, width: int = 64, depth: int = 6, context: int = 128
) -> nn.Module:
    """Returns a language model, which predicts each next id from up to `context` earlier ones.

    `model(ids, labels=None)` takes ids of shape (batch, tokens). It returns a dict with "logits" of
    shape (batch, tokens, vocabulary), and with their "loss" if there are labels. The labels are the
    ids themselves, with -100 for padding. The model shifts them by one.
    """
    sizes = checks.integer("vocabulary", vocabulary, 1), checks.integer("context", context, 1)
    return _Decoder(*sizes, width, depth)


class _Decoder(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        blocks = _blocks(width, depth)
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks, self.norm = nn.ModuleList(blocks), nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def hidden(self, ids: Tensor) -> Tensor:
        """Runs all but the head, and returns a tensor of shape (batch, tokens, width)."""
        tokens, context = ids.shape[-1], self.places.num_embeddings
        checks.at_most("the tokens in ids", tokens, context, "use fewer, or a larger context=")
        x = self.words(ids) + self.places(torch.arange(tokens, device=ids.device))
        future = x.new_full((tokens, tokens), -torch.inf).triu(1)
        for block in self.blocks:
            x = block(x, future=future)
        return self.norm(x)

    def forward(self, ids: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        logits = self.head(self.hidden(ids))
        if labels is None:
            return {"logits": logits}
        targets = F.pad(labels[..., 1:], (0, 1), value=-100)  # the last token has no next
        return {"loss": F.cross_entropy(logits.flatten(0, -2), targets.flatten()), "logits": logits}


def _blocks(width: int, depth: int) -> list[nn.Module]:
    if checks.integer("width", width, 4) % 4:
        raise ValueError(f"width must be a multiple of 4 (for 4 attention heads), got {width}")
    return [_Block(width) for _ in range(checks.integer("depth", depth, 1))]


class _Patches(nn.Module):
    """Turns each image into 49 tokens, one for each patch, with its position added."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, 4, stride=4)
        self.positions = nn.Parameter(0.02 * torch.randn(49, width))

    def forward(self, images: Tensor) -> Tensor:
        return self.positions + self.embed(images).flatten(2).mT


class _Block(nn.Module):
    """A transformer block: attention with four heads, then an MLP, each after a layer norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, future: Tensor | None = None) -> Tensor:
        """Returns the new tokens. The mask `future` hides from each token the later ones."""
        h, causal = self.norm1(x), future is not None
        x = x + self.attention(h, h, h, need_weights=False, attn_mask=future, is_causal=causal)[0]
        return x + self.mlp(self.norm2(x))


def _stages(conv: type, pool: type, channels: tuple[int, int, int]) -> dict[str, nn.Module]:
    """Returns two stages of convolution, ReLU and max-pooling, and a flatten, by name."""
    layers = {}
    for number in (1, 2):
        layers[f"conv{number}"] = conv(channels[number - 1], channels[number], 3, padding=1)
        layers[f"act{number}"] = nn.ReLU()
        layers[f"pool{number}"] = pool(2)
    return {**layers, "flatten": nn.Flatten()}


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
