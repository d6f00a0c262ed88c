"""The example, on pictures of bright squares."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples/train_small_network.py"


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for index, (suffix, white) in enumerate([("", 1), ("_mask", 255), ("", 255)]):
        mask = np.zeros((40, 50), np.uint8)
        mask[5 * index : 5 * index + 20, 10:30] = 1
        pixels = random.integers(100, size=(40, 50, 3), dtype=np.uint8) + 150 * mask[..., None]
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.jpg")
        Image.fromarray(white * mask).save(tmp_path / f"masks/{index}{suffix}.png")
    (tmp_path / "images/0.jpg.aux.xml").touch()
    return tmp_path


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(folder), "--steps", "12", "--compare"])
    return lambda: runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_loss_falls_and_follows_the_references(run, capsys):
    run()
    _, fused, reference = np.loadtxt(capsys.readouterr().out.splitlines(), skiprows=1).T
    assert fused[-1] < fused[0] / 2
    np.testing.assert_allclose(fused, reference, rtol=1e-4)


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (Path.unlink, r"0\.jpg needs one mask, but has 0"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), r"cannot read .*0\.png"),
        (Image.new("RGB", (50, 40), "red").save, r"0\.png has colours"),
        (Image.new("I;16", (50, 40)).save, "more than 8 bits"),
    ],
    ids=["missing", "truncated", "coloured", "16-bit"],
)
def test_a_bad_mask_is_named(spoil, says, folder, run):
    spoil(folder / "masks/0.png")
    with pytest.raises(SystemExit, match=says):
        run()
