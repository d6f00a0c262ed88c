"""Wide 3×3 convolutions for inference on a CPU, in a quarter of the multiplications."""

import torch
from torch import Tensor

from . import backends
from .backends.cpu import CpuBackend
from .backends.program import Program
from .ops.operator import is_ordinary, needs_plain_pytorch
from .ops.planning import layouts

# The channels of the widest vector.
CHANNEL_STEP = 16
# With fewer, the transforms cost more than they save.
LEAST_CHANNELS, LEAST_PIXELS = 32, 4096


def convolve(x: Tensor, weight: Tensor, groups: int = 1) -> Tensor:
    """`torch.conv2d` for a square kernel of odd size, with same padding and no bias."""
    if groups != 1 or not _filters(x, weight):
        return torch.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=groups)
    backend = backends.resolve("cpu", x.device)
    assert isinstance(backend, CpuBackend)
    tensors = x, weight.detach().permute(2, 3, 1, 0).contiguous()
    program = Program(x.device, backend.frame)
    images, taps = map(program.argument, layouts(tensors))
    assert images is not None and taps is not None
    like = images.new_empty(len(x), *x.shape[2:], len(weight)).movedim(-1, 1)
    backend.convolve(program, images, taps, program.result(like))
    return program(tensors)[0]


def _filters(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or needs_plain_pytorch():
        return False
    return (
        x.is_cpu
        and weight.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.is_contiguous(memory_format=torch.channels_last)
        and weight.shape[1:] == (x.shape[1], 3, 3)
        and all(n >= LEAST_CHANNELS and n % CHANNEL_STEP == 0 for n in weight.shape[:2])
        and x.numel() >= LEAST_PIXELS * x.shape[1]
        and is_ordinary((x, weight))
        and (choice := backends.current_backend()) in ("auto", "cpu")
        and backends.can_fuse(choice, x.device, True, None)
    )
