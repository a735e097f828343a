import gzip
import runpy
import shutil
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


@pytest.mark.parametrize("layout", ["flat", "torchvision", "unpacked"])
def test_full_sets_load_without_touching_the_files(layout, debian, tmp_path):
    folder = tmp_path if layout == "flat" else tmp_path / "FashionMNIST" / "raw"
    shutil.copytree(debian, folder, dirs_exist_ok=True)
    if layout == "unpacked":
        for archive in list(folder.iterdir()):
            archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes()))
            archive.unlink()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    train, test = sg.load_dataset("fashion-mnist", full=True, root=tmp_path)
    assert (len(train), len(test)) == (60_000, 10_000)
    torch.testing.assert_close(train[:100], sg.load_dataset("fashion-mnist")[0][:100])
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_download_is_kept_for_next_time(debian, tmp_path, monkeypatch):
    fetched = []

    def serve(url, download_root, filename, md5):
        fetched.append(filename)
        torchvision.datasets.utils.extract_archive(shutil.copy(debian / filename, download_root))

    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", serve)
    for _ in range(2):
        assert len(sg.load_dataset("fashion-mnist", full=True, root=tmp_path / "new")[1]) == 10_000
    assert len(fetched) == 4


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_offline_points_to_the_bundled_set(name, tmp_path):
    with pytest.raises(ConnectionError, match=rf"offline, load_dataset\('{name}'\).*bundled"):
        sg.load_dataset(name, full=True, root=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", gzip.compress(b"\0\0\x08\x01\0\0\0\x05ab")],
    ids=["empty", "a web page", "cut short"],  # gzip stamps the time, and workers must agree on ids
)
def test_a_damaged_file_is_reported_and_kept(content, debian, tmp_path):
    shutil.copytree(debian, tmp_path, dirs_exist_ok=True)
    damaged = tmp_path / "train-labels-idx1-ubyte.gz"
    damaged.write_bytes(content)
    with pytest.raises(ValueError, match="cannot be read"):
        sg.load_dataset("fashion-mnist", full=True, root=tmp_path)
    assert damaged.read_bytes() == content


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"'mnist', 'fashion-mnist'.*'cifar'"):
        sg.load_dataset("cifar")
