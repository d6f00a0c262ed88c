"""Patch Tanimoto Attention in each block of a segmentation-models-pytorch decoder, at 224 px."""

from typing import Any

import segmentation_models_pytorch as smp
import torch

from timm_backbone import Gate


def gated_unet(classes: int, pretrained: bool = False) -> torch.nn.Module:
    model: Any = smp.Unet("tu-resnet18", encoder_weights=pretrained or None, classes=classes)
    # The blocks' maps have sides from 14 to 224, and each ends with a slot for an attention.
    for block in model.decoder.blocks:
        block.attention2 = Gate(block.conv2[0].out_channels, patches=(4, 7, 7))
    return model


if __name__ == "__main__":
    print(gated_unet(5, pretrained=True)(torch.randn(2, 3, 224, 224)).shape)
