import csv
import re
from collections import OrderedDict
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from sparsegrad_lab import labs


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("lab_class", labs.ALL)
def test_every_lab_saves_in_every_format_and_goes_on(lab_class, tmp_path, pointer):
    lab = lab_class()
    light = lab.png
    pointer(lab).picture.screen = [592, 2, True]
    assert lab.save(tmp_path / "a.PNG").read_bytes() == light
    assert ElementTree.parse(lab.save(str(tmp_path / "a.svg"))).getroot().get("width") == "648pt"
    assert lab.save(tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert all(None not in (*row, *row.values()) for row in read(lab.save(tmp_path / "a.csv")))
    lab.set()
    assert lab.png == light


def test_a_csv_holds_the_lab_s_numbers_and_names_stay_text(tmp_path, pointer):
    names = ['=SUM(1,"é")', "<b>{0}$x$"]
    model = nn.Sequential(
        OrderedDict(zip(names, [nn.Linear(5, 30), nn.Linear(30, 2)], strict=True))
    )
    batch = torch.randn(6, 5), torch.randint(2, (6,))
    lab = labs.MaskLab(model, batch)
    rows = read(lab.save(tmp_path / "masks.csv"))
    assert [row["layer"] for row in rows] == 6 * ["'" + names[0]] + 6 * [names[1]]
    assert [int(row["K"]) for row in rows[:6]] == lab.result.mask.sum(1).tolist()
    assert [float(row["Y"]) for row in rows[:6]] == pytest.approx(lab.result.gradient.sum(1))

    lab.set(layer=names[1])
    assert pointer(lab).text("layers", 1).startswith(names[1])
    for each in (lab, labs.MemoryLab(model, batch)):
        assert "&lt;b&gt;{0}" in each._picture.frame["notes"]
        assert "<b>{0}" not in each._still._bundle()["text/html"]


def test_nothing_is_overwritten_and_a_bad_path_is_named(tmp_path):
    lab, mine = labs.PebbleLab(), tmp_path / "mine.csv"
    mine.write_text("mine")
    with pytest.raises(FileExistsError, match=re.escape(str(mine))):
        lab.save(mine)
    with pytest.raises(ValueError, match=r"path must end in one of .png, .svg, .pdf, .csv.*a\.jpg"):
        lab.save(tmp_path / "a.jpg")
    with pytest.raises(TypeError, match=r"path must be.*got 3"):
        lab.save(3)
    with pytest.raises(FileNotFoundError, match="missing"):
        lab.save(tmp_path / "missing" / "a.png")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(mine, "mine")]
