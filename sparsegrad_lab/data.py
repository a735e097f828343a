"""MNIST and Fashion-MNIST: a bundled part that works offline, or the whole through torchvision."""

import gzip
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from sparsegrad_lab._internal import checks


def bundled(folder: Literal["data", "notebooks"]) -> Path:
    """Returns where the bundled notebooks or data are, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_bundled" / folder
    return installed if installed.is_dir() else package.parent / folder


_TORCHVISION_NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
_IDX_FILES = [
    f"{split}-{part}-ubyte"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]


def load_dataset(
    name: str, *, full: bool = False, root: str | os.PathLike[str] | None = None
) -> tuple[TensorDataset, TensorDataset]:
    """(train, test) of "mnist" or "fashion-mnist": (1, 28, 28) floats in 0..1, and int64 labels.

    Bundled are 4,000 + 1,000 digits and 10,000 + 2,000 garments. `full=True` gives 60,000 +
    10,000 from `root` (default ~/.cache/sparsegrad-lab), downloading them there if need be.
    `root` may be a torchvision root, or a folder that holds the four IDX files, gzipped or not.
    """
    checks.one_of("name", name, _TORCHVISION_NAMES)
    if full:
        return _load_full(name, Path(root or "~/.cache/sparsegrad-lab").expanduser())
    with np.load(bundled("data") / f"{name}.npz") as arrays:
        train, test = (
            _as_dataset(
                *(torch.from_numpy(arrays[f"{split}_{part}"]) for part in ("images", "labels"))
            )
            for split in ("train", "test")
        )
    return train, test


def _as_dataset(images: Tensor, labels: Tensor) -> TensorDataset:
    if images.shape != (len(labels), 28, 28):
        raise ValueError(f"{len(labels)} labels come with images of shape {tuple(images.shape)}")
    return TensorDataset(images.unsqueeze(1).float().div_(255), labels.long())


def _load_full(name: str, root: Path) -> tuple[TensorDataset, TensorDataset]:
    import torchvision  # slow to import, and needed only here

    source = getattr(torchvision.datasets, _TORCHVISION_NAMES[name])
    raw = Path(source.__name__, "raw")
    # torchvision unpacks next to its archives and replaces any whose checksum it does not know,
    # so it works in a folder of its own and the user's files are only read.
    with tempfile.TemporaryDirectory() as scratch:
        files = _find(root / raw) or _find(root)
        if not files:
            _download(name, source, Path(scratch, "download"), raw, root)
            files = _find(root / raw)
        try:
            Path(scratch, raw).mkdir(parents=True)
            for file, path in files.items():
                with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as content:
                    Path(scratch, raw, file).write_bytes(content.read())
            train, test = (source(scratch, train=is_train) for is_train in (True, False))
            return _as_dataset(train.data, train.targets), _as_dataset(test.data, test.targets)
        except (OSError, EOFError, zlib.error, AssertionError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"root={str(root)!r} holds {name} files that cannot be read ({error}). "
                "Move them away to download them again, or drop full=True for the bundled set."
            ) from error


def _find(folder: Path) -> dict[str, Path]:
    """All four IDX files in the folder, or nothing."""
    found = {
        file: path
        for file in _IDX_FILES
        for path in (folder / f"{file}.gz", folder / file)
        if path.is_file()
    }
    return found if len(found) == len(_IDX_FILES) else {}


def _download(name: str, source: Any, scratch: Path, raw: Path, root: Path) -> None:
    try:
        source(scratch, download=True)
    except (RuntimeError, OSError) as error:
        raise ConnectionError(
            f"The whole of {name} is not in root={str(root)!r} and could not be downloaded. "
            f"If you are offline, load_dataset({name!r}) gives the bundled part with no network."
        ) from error
    (root / raw).mkdir(parents=True, exist_ok=True)
    for file in _IDX_FILES:
        target = root / raw / f"{file}.gz"
        if not target.exists():  # renamed into place, so an interrupt leaves no half archive
            partial = target.with_suffix(f".{os.getpid()}.part")
            shutil.copyfile(scratch / raw / target.name, partial)
            partial.replace(target)
