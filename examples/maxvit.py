"""Trains timm's MaxViT-T beside a twin with Patch Tanimoto Attention (the SSG2 paper's §3.1).

FOLDER holds a folder of pictures for each class. A fifth of them is held out.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from torchvision import datasets
from torchvision.transforms import v2

import ssg2_kernels as sk

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class PatchUnit(nn.Module):
    """One patch attention in place of the block and grid attentions, on [B, H, W, C]."""

    def __init__(self, original: Any, patches: tuple[int, int, int]) -> None:
        super().__init__()
        self.norm, self.perceptron = original.norm1, nn.Sequential(original.norm2, original.mlp)
        channels = original.mlp.fc1.in_features
        self.attention = sk.PatchTanimotoAttention(channels, patches, heads=channels // 4)

    def forward(self, x: Tensor) -> Tensor:
        attended = self.attention(self.norm(x).movedim(-1, 1)).movedim(1, -1)
        x = x * (1 + attended.float())
        return x + self.perceptron(x)


def maxvit(classes: int, size: int, patched: bool) -> nn.Module:
    model: Any = timm.create_model("maxvit_tiny_tf_224", num_classes=classes, img_size=size)
    for level, stage in enumerate(model.stages if patched else []):
        across = max(4 >> level, 1)
        for block in stage.blocks:
            block.attn_block = None
            block.attn_grid = PatchUnit(block.attn_grid, (8 << level, across, across))
    return model.to(DEVICE)


def batches(data: Any, size: int, shuffle: bool = False) -> Iterator[list[Tensor]]:
    order = torch.Generator().manual_seed(0)
    while True:
        # BatchNorm cannot train on a last batch of one.
        for batch in DataLoader(data, size, shuffle, generator=order, drop_last=shuffle):
            yield [x.to(DEVICE) for x in batch]
        if not shuffle:
            return


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda")


def train(model: nn.Module, data: Any, options: argparse.Namespace) -> float:
    """Returns the images a second, without their loading."""
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, options.rate, options.steps)
    seconds, stream = [], batches(data, options.batch, shuffle=True)
    for _ in range(options.steps):
        images, labels = next(stream)
        start = time.perf_counter()
        with mixed_precision():
            loss = nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        loss.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
    return options.batch / statistics.median_low(seconds)


@torch.no_grad()
def accuracy(model: nn.Module, data: Any, batch: int) -> float:
    model.eval()
    return sum(int((model(x).argmax(1) == y).sum()) for x, y in batches(data, batch)) / len(data)


def activation_bytes(model: nn.Module, images: Tensor) -> int:
    """What a forward pass keeps for the backward pass, beside the weights."""
    kept = {}

    def note(x: Tensor) -> Tensor:
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), mixed_precision():
        model(images)
    weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
    return sum(size for address, size in kept.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--size", type=int, default=224, help="a multiple of 32; default: 224")
    parser.add_argument("--batch", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--rate", type=float, default=5e-4, help="default: %(default)s")
    options = parser.parse_args()
    if options.size < 32 or options.size % 32 or options.batch < 2 or options.steps < 2:
        parser.error("--size must be a multiple of 32, and --batch and --steps at least 2")
    resized = [v2.ToImage(), v2.Resize(options.size), v2.CenterCrop(options.size)]
    scaled = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])]
    try:
        data = datasets.ImageFolder(options.folder, v2.Compose([*resized, *scaled]))
    except OSError as error:
        parser.error(str(error))
    training, held = random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))
    if len(training) < options.batch or not len(held):
        parser.error(f"{len(data)} pictures are too few to hold some out and fill a batch")
    print(f"{'model':10} {'parameters':>11} {'images/s':>9} {'activation MiB':>15} {'accuracy':>9}")
    for name, patched in ("MaxViT-T", False), ("PTA-ViT-T", True):
        torch.manual_seed(0)
        model = maxvit(len(data.classes), options.size, patched)
        memory = activation_bytes(model, next(batches(training, options.batch))[0]) / 2**20
        speed, score = train(model, training, options), accuracy(model, held, options.batch)
        count = sum(x.numel() for x in model.parameters())
        print(f"{name:10} {count:11,} {speed:9.1f} {memory:15.0f} {score:9.3f}", flush=True)


if __name__ == "__main__":
    main()
