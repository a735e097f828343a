import gzip
import runpy
import shutil
import struct
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import sparsegrad_lab as sg

DATA = Path(__file__).parents[2] / "data"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*arguments, **keywords):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", refuse)


@pytest.fixture
def debian(unavailable):
    if not DEBIAN.is_dir():
        unavailable("needs Debian's dataset-fashion-mnist")
    return DEBIAN


IMAGES = np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8)
LABELS = np.arange(5, dtype=np.uint8)


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return gzip.compress(header + array.tobytes())


@pytest.fixture
def small(tmp_path_factory):
    """A folder with the four IDX files, of three training images and two test images."""
    folder = tmp_path_factory.mktemp("idx")
    for split, rows in (("train", slice(3)), ("t10k", slice(3, 5))):
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(idx(IMAGES[rows]))
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(idx(LABELS[rows]))
    return folder


def assert_is_small(train, test):
    images, labels = torch.tensor(IMAGES)[:, None] / 255, torch.tensor(LABELS).long()
    torch.testing.assert_close(train.tensors, (images[:3], labels[:3]))
    torch.testing.assert_close(test.tensors, (images[3:], labels[3:]))


@pytest.mark.parametrize(("name", "sizes"), [("mnist", (400, 100)), ("fashion-mnist", (1000, 200))])
def test_bundled_sets_are_balanced_mixed_and_disjoint(name, sizes):
    train, test = sg.load_dataset(name)
    for data, per_class in zip((train, test), sizes, strict=True):
        images, labels = data.tensors
        assert (images.shape[1:], images.dtype, labels.dtype) == (
            (1, 28, 28),
            torch.float32,
            torch.int64,
        )
        assert (images.min(), images.max()) == (0, 1)
        assert labels.bincount().tolist() == [per_class] * 10
        assert len(labels[:100].unique()) == 10
    seen = {image.numpy().tobytes() for image in train.tensors[0]}
    assert not any(image.numpy().tobytes() in seen for image in test.tensors[0])


def test_the_bundle_is_small():
    assert 0 < sum(file.stat().st_size for file in DATA.glob("*.*")) < 8_000_000


def test_the_rebuild_script_gives_the_bundled_arrays(debian):
    rebuilt = runpy.run_path(DATA / "rebuild.py")["fashion_mnist"](debian)
    with np.load(DATA / "fashion-mnist.npz") as bundled:
        np.testing.assert_equal(dict(bundled), rebuilt)


def test_the_bundled_set_is_the_start_of_the_full_one(debian):
    train, test = sg.load_dataset("fashion-mnist", full=True, root=debian)
    assert (len(train), len(test)) == (60_000, 10_000)
    torch.testing.assert_close(train[:100], sg.load_dataset("fashion-mnist")[0][:100])


@pytest.mark.parametrize("layout", ["flat", "torchvision", "unpacked"])
def test_full_sets_load_without_touching_the_files(layout, small, tmp_path):
    folder = tmp_path if layout == "flat" else tmp_path / "FashionMNIST" / "raw"
    shutil.copytree(small, folder, dirs_exist_ok=True)
    if layout == "unpacked":
        for archive in list(folder.iterdir()):
            archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes()))
            archive.unlink()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert_is_small(*sg.load_dataset("fashion-mnist", full=True, root=tmp_path))
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_download_is_kept_for_next_time(small, tmp_path, monkeypatch):
    fetched = []

    def serve(url, download_root, filename, md5):
        fetched.append(filename)
        torchvision.datasets.utils.extract_archive(shutil.copy(small / filename, download_root))

    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", serve)
    for _ in range(2):
        assert_is_small(*sg.load_dataset("fashion-mnist", full=True, root=tmp_path / "new"))
    assert len(fetched) == 4


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_offline_points_to_the_bundled_set(name, tmp_path):
    with pytest.raises(ConnectionError, match=rf"offline, load_dataset\('{name}'\).*bundled"):
        sg.load_dataset(name, full=True, root=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", gzip.compress(b"\0\0\x08\x01\0\0\0\x05ab"), idx(LABELS), idx(IMAGES[:3])],
    # gzip stamps the time, and workers must agree on ids
    ids=["empty", "a web page", "cut short", "too many labels", "images for labels"],
)
def test_a_damaged_file_is_reported_and_kept(content, small, tmp_path):
    shutil.copytree(small, tmp_path, dirs_exist_ok=True)
    damaged = tmp_path / "train-labels-idx1-ubyte.gz"
    damaged.write_bytes(content)
    with pytest.raises(ValueError, match="cannot be read"):
        sg.load_dataset("fashion-mnist", full=True, root=tmp_path)
    assert damaged.read_bytes() == content


def test_files_with_no_images_are_reported(small, tmp_path):
    shutil.copytree(small, tmp_path, dirs_exist_ok=True)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(idx(IMAGES[:0]))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(idx(LABELS[:0]))
    with pytest.raises(ValueError, match=r"cannot be read.*no images"):
        sg.load_dataset("fashion-mnist", full=True, root=tmp_path)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"'mnist', 'fashion-mnist'.*'cifar'"):
        sg.load_dataset("cifar")
