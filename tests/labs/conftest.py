import base64
import io

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset

import sparsegrad_lab as sg
from sparsegrad_lab.labs import blocks, per_sample_cost, speed
from sparsegrad_lab.labs._shared.picture import Picture
from sparsegrad_lab.labs._shared.view import STANDARD


@pytest.fixture(scope="session")
def mnist():
    return sg.load_dataset("mnist")


@pytest.fixture
def few_images(mnist):
    return Subset(mnist[0], range(70)), Subset(mnist[1], range(20))


@pytest.fixture
def short_sweeps(monkeypatch):
    """The timing labs stop after their first point."""
    monkeypatch.setattr(speed.experiment, "SHARES", speed.experiment.SHARES[:1])
    monkeypatch.setattr(blocks.experiment, "DENSITIES", blocks.experiment.DENSITIES[:1])
    monkeypatch.setattr(per_sample_cost.experiment, "BATCH_SIZES", (4,))


@pytest.fixture
def undrawn(monkeypatch):
    """No frame is drawn unless `png` is read, which saves a third of a lab's time."""
    monkeypatch.setattr(Picture, "show", lambda picture, *_: picture._pngs.clear())


class Pointer:
    """Stands in for the browser: it reads a lab's frames, and sends what picture.js would."""

    def __init__(self, lab):
        self.picture = lab._picture

    def region(self, name):
        return next(each for each in self.picture.frame["regions"] if each["name"] == name)

    def text(self, name, row, column=0):
        region, values = self.region(name), []
        for field in region["fields"]:
            numbers = np.frombuffer(field["numbers"], "<f4").reshape(field["shape"])
            number = np.broadcast_to(numbers, region["shape"])[row, column]
            if field["texts"] is not None and number < 0:
                return ""
            values.append(
                f"{number:.6g}" if field["texts"] is None else field["texts"][int(number)]
            )
        return region["text"].format(*values)

    def texts(self, name):
        return [self.text(name, *place) for place in np.ndindex(*self.region(name)["shape"])]

    def centre(self, name, row, column):
        """In shares of the picture's width and height."""
        region = self.region(name)
        if region["dots"]:
            return region["x"][column], region["y"][column]
        return np.mean(region["x"][column : column + 2]), np.mean(region["y"][row : row + 2])

    def image(self):
        return Image.open(io.BytesIO(base64.b64decode(self.picture.frame["png"])))

    def colour(self, *place):
        image, (x, y) = self.image(), self.centre(*place)
        return image.getpixel((int(x * image.width), int(y * image.height)))[:3]

    def click(self, name, row, column):
        self.send(click=name, place=row * self.region(name)["shape"][1] + column)

    def send(self, **message):
        self.picture._handle_custom_msg(message, [])


@pytest.fixture
def pointer(monkeypatch):
    monkeypatch.setattr(Picture, "_last_screen", STANDARD)  # so that no screen outlasts the test
    return Pointer
