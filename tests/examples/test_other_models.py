"""The layer inside networks that are not ours."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

import maxvit
import smp_decoder
import ssg2_kernels as sk
import timm_backbone


@pytest.mark.parametrize(
    ("build", "shape", "layers"),
    [
        (timm_backbone.gated_resnet, (1, 1000), 1),
        (lambda: smp_decoder.gated_unet(5), (1, 5, 224, 224), 5),
    ],
    ids=["timm", "smp"],
)
def test_the_layer_runs_and_learns_as_the_reference_does(build, shape, layers):
    torch.manual_seed(0)
    model, image, upstream = build().eval(), torch.randn(1, 3, 224, 224), torch.randn(shape)
    weights = [x.weight for x in model.modules() if isinstance(x, sk.PatchTanimotoAttention)]
    results = []
    for backend in "cpu", "reference":
        with sk.use_backend(backend):
            out = model(image)
            results.append([out, *torch.autograd.grad(out, weights, upstream)])
    assert len(weights) == layers
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-2 * theirs.norm()


def test_both_maxvits_train_and_are_reported(tmp_path, monkeypatch, capsys):
    for name, level in ("dark", 40), ("light", 200):
        (tmp_path / name).mkdir()
        for seed in range(3):
            noise = np.random.default_rng(seed).integers(30, size=(40, 50, 3), dtype=np.uint8)
            Image.fromarray(noise + level).save(tmp_path / name / f"{seed}.png")
    arguments = ["maxvit", str(tmp_path), "--size", "32", "--steps", "2", "--batch"]
    monkeypatch.setattr(sys, "argv", [*arguments, "2"])
    maxvit.main()
    rows = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["MaxViT-T", "PTA-ViT-T"]
    original, patched = (np.array(row[1:], float) for row in rows)
    assert 30e6 < original[0] < 31e6 and patched[0] < 0.7 * original[0]
    assert (original[1:3] > 0).all() and (patched[1:3] > 0).all()
    monkeypatch.setattr(sys, "argv", [*arguments, "64"])
    with pytest.raises(SystemExit):
        maxvit.main()
    assert "too few" in capsys.readouterr().err
