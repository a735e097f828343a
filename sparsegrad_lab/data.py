"""Loading MNIST and Fashion-MNIST: a bundled part that works offline, or the whole data set."""

import gzip
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch.utils.data import TensorDataset

from sparsegrad_lab._internal import checks


def bundled(folder: Literal["data", "notebooks"]) -> Path:
    """Returns where the bundled notebooks or data are, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_bundled" / folder
    return installed if installed.is_dir() else package.parent / folder


_TORCHVISION_NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
# The whole data set comes as four files in the IDX format.
_IDX_FILES = [
    f"{split}-{part}-ubyte"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]


def load_dataset(
    name: str, *, full: bool = False, root: str | os.PathLike[str] | None = None
) -> tuple[TensorDataset, TensorDataset]:
    """Returns (train, test) of "mnist" or "fashion-mnist".

    An image is (1, 28, 28) floats from 0 to 1, and its label is an int64. Bundled are 4,000 +
    1,000 digits and 10,000 + 2,000 garments. `full=True` gives 60,000 + 10,000 from `root` (by
    default ~/.cache/sparsegrad-lab), and downloads them there if they are missing. `root` may be
    a torchvision root, or a folder that holds the four IDX files, gzipped or not.
    """
    checks.one_of("name", name, _TORCHVISION_NAMES)
    if full:
        return _load_full(name, Path(root or "~/.cache/sparsegrad-lab").expanduser())
    with np.load(bundled("data") / f"{name}.npz") as arrays:
        train = _as_dataset(arrays["train_images"], arrays["train_labels"])
        return train, _as_dataset(arrays["test_images"], arrays["test_labels"])


def _as_dataset(images: np.ndarray, labels: np.ndarray) -> TensorDataset:
    if labels.ndim != 1 or images.shape != (len(labels), 28, 28):
        raise ValueError(f"labels of shape {labels.shape} come with images of shape {images.shape}")
    if not len(labels):
        raise ValueError("the files hold no images")
    pixels = torch.from_numpy(images.astype(np.float32)).unsqueeze(1).div_(255)
    return TensorDataset(pixels, torch.from_numpy(labels.astype(np.int64)))


def _load_full(name: str, root: Path) -> tuple[TensorDataset, TensorDataset]:
    raw = Path(_TORCHVISION_NAMES[name], "raw")  # where torchvision keeps the files, under a root
    files = _find(root / raw) or _find(root) or _download(name, root, raw)
    try:
        train_images, train_labels, test_images, test_labels = map(_read_idx, files)
        return _as_dataset(train_images, train_labels), _as_dataset(test_images, test_labels)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise ValueError(
            f"root={str(root)!r} holds {name} files that cannot be read ({error}). "
            "Move them away to download them again, or drop full=True for the bundled set."
        ) from error


def _find(folder: Path) -> list[Path]:
    """Returns the four IDX files in the folder, gzipped or not, or [] if any is missing."""
    paths = [folder / (file if (folder / file).is_file() else f"{file}.gz") for file in _IDX_FILES]
    return paths if all(path.is_file() for path in paths) else []


def _read_idx(path: Path) -> np.ndarray:
    """Returns the array in an IDX file.

    The file holds the bytes 0, 0 and 8, then the number of dimensions, then the size of each as a
    big-endian int32, and then one byte for each value.
    """
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if len(content) < 4 or content[:3] != bytes([0, 0, 8]):
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _download(name: str, root: Path, raw: Path) -> list[Path]:
    """Downloads the four IDX files into `root / raw`, and returns them."""
    import torchvision  # slow to import, and needed only here

    # torchvision replaces any archive whose checksum it does not know, so it works elsewhere.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            getattr(torchvision.datasets, _TORCHVISION_NAMES[name])(scratch, download=True)
        except (RuntimeError, OSError) as error:
            raise ConnectionError(
                f"The whole of {name} is not in root={str(root)!r} and could not be downloaded. If "
                f"you are offline, load_dataset({name!r}) gives the bundled part with no network."
            ) from error
        (root / raw).mkdir(parents=True, exist_ok=True)
        for target in (root / raw / f"{file}.gz" for file in _IDX_FILES):
            if not target.exists():  # renamed into place, so an interrupt leaves no half archive
                partial = target.with_suffix(f".{os.getpid()}.part")
                shutil.copyfile(Path(scratch, raw, target.name), partial)
                partial.replace(target)
    return _find(root / raw)
