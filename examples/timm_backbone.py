"""Patch Tanimoto Attention after a stage of a timm backbone, at 224 px."""

import timm
import torch
from torch import Tensor, nn

import ssg2_kernels as sk


class Gate(nn.Module):
    """x·(1 + A(x)). A is within ±0.1, so a pretrained network changes little."""

    def __init__(self, channels: int, patches: tuple[int, int, int]) -> None:
        super().__init__()
        self.attention = sk.PatchTanimotoAttention(channels, patches, heads=channels // 4)

    def forward(self, x: Tensor) -> Tensor:
        # In bfloat16, 1 + A would round to 1.
        return x * (1 + self.attention(x).float())


def gated_resnet(pretrained: bool = False) -> nn.Module:
    model = timm.create_model("resnet18", pretrained)
    # The second stage gives 128 channels of 28 × 28: 128 patches of 16 × 7 × 7.
    model.get_submodule("layer2").add_module("gate", Gate(128, patches=(8, 4, 4)))
    return model


if __name__ == "__main__":
    print(gated_resnet(pretrained=True)(torch.randn(2, 3, 224, 224)).shape)
